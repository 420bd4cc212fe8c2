"""One host's term: the jobs that it coordinates, from its election until it steps down."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from elastic.concurrency.clock import PauseAwareClock
from elastic.rendezvous.coordinator import membership
from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol.admin import GenerationView, JobView, Overview
from elastic.rendezvous.protocol.messages import (
    Directive,
    FromNode,
    Heartbeat,
    Hello,
    JobSpec,
    JobState,
    Reconnect,
    Rejection,
    Status,
    ToNode,
)
from elastic.rendezvous.server.admin import describe_job
from elastic.rendezvous.server.storage import (
    JobStorage,
    LeaderAddress,
    LeadershipLostError,
    StorageError,
    StoredJob,
)

# MERGED
# One job on its host: a coordinator, its nodes' streams, and the rule that saving comes first.


REMEMBERED_GENERATIONS = 100
# Well above the joins of the largest job, which a new node's event log is sent at once.
MOST_QUEUED = 20_000
# An election in etcd is over before it is worth a line.
_QUIET_STALL = 2.0


@dataclass(eq=False)
class NodeStream:
    session: int
    # None ends the stream.
    outgoing: asyncio.Queue[ToNode | None] = field(default_factory=asyncio.Queue)
    on_end: Callable[[], object] | None = None
    ended: bool = False

    def send(self, message: ToNode | None) -> None:
        if self.ended:
            return
        self.ended = message is None or self.outgoing.qsize() >= MOST_QUEUED
        self.outgoing.put_nowait(None if self.ended else message)
        if self.ended and self.on_end:
            self.on_end()


Batch = list[tuple[NodeStream, ToNode]]


class JobSession:
    def __init__(self, coordinator: Coordinator, stored: StoredJob) -> None:
        self.coordinator = coordinator
        self.stored = stored
        self.streams: dict[str, NodeStream] = {}
        self.due = -math.inf
        # While its record is being saved the job takes events, and decides nothing.
        self.saving: asyncio.Task[None] | None = None
        self.saving_since = math.inf
        self.save_error = ""
        self.saved_ticket: str | None = None
        self.published_version = -1
        self.published = asyncio.Event()

    def stall(self, now: float) -> str:
        """Why the job has decided nothing for a while, if it has not."""
        if self.saving is None or now < self.saving_since + _QUIET_STALL:
            return ""
        why = self.save_error.rstrip(".") or "the write has not returned"
        return f"the job's record cannot be saved ({why})"

    def turn(self, now: float) -> tuple[Batch, bool]:
        """What to send, and whether `stored` has changed and must be saved before that."""
        coordinator = self.coordinator
        self.due = coordinator.advance(now)
        batch: Batch = []
        for node_id, message in coordinator.take_outbox():
            if not isinstance(message, Reconnect):
                if stream := self.streams.get(node_id):
                    batch.append((stream, message))
            elif stream := self.streams.pop(node_id, None):
                stream.send(message)
                stream.send(None)

        record = coordinator.record
        stored = self.stored
        if record is stored.record:
            return batch, False
        generations = stored.generations
        new = record.generation
        if new and not (generations and generations[-1].number == new.number):
            view = GenerationView(
                new.number, time.time(), new.nodes, new.world_size, new.mesh, new.reason
            )
            generations = (*generations, view)[-REMEMBERED_GENERATIONS:]
        self.stored = replace(
            stored,
            record=record,
            updated=time.time(),
            generations=generations,
            members=coordinator.members,
        )
        return batch, True

    def end_streams(self, *last_words: ToNode) -> None:
        while self.streams:
            _, stream = self.streams.popitem()
            for message in (*last_words, None):
                stream.send(message)


log = logging.getLogger(__name__)
# Only the daemon has a log of its own.
log.addHandler(logging.NullHandler())

REMEMBERED_JOBS = 1_000
_TICK = 0.2
_SAVE_RETRY = 0.2
_SHORT_TURN = 0.001
_REST_PER_TURN = 4


class JobRegistry:
    def __init__(
        self,
        host_id: str,
        ledger: JobStorage | None = None,
        *,
        contact: LeaderAddress | None = None,
        only_job: str | None = None,
        keep_past_for: float = math.inf,
    ) -> None:
        """`host_id` is the node whose launcher this is, and empty for the daemon."""
        self.jobs: dict[str, JobSession] = {}
        self._host_id = host_id
        self._ledger = ledger
        self._contact = contact
        self._only_job = only_job
        self._keep_past_for = keep_past_for
        # Jobs that ended or were abandoned, oldest first.
        self._past: OrderedDict[str, StoredJob] = OrderedDict()
        # By job and run. A node that missed the end of its run must not start the job over.
        self._ended: OrderedDict[tuple[str, str], JobState] = OrderedDict()
        self._clock = PauseAwareClock(longest_step=2 * _TICK)
        self._stirred = asyncio.Event()
        self._deposed = False
        self._deleting: set[asyncio.Task[None]] = set()

    @property
    def open(self) -> bool:
        """A host that may have been replaced says nothing: a heartbeat is a promise of time."""
        return not self._deposed and (self._ledger is None or self._ledger.in_office())

    def restore(self, jobs: Iterable[StoredJob], last_host_is_dead: bool = False) -> None:
        for stored in sorted(jobs, key=lambda job: job.updated):
            if stored.record.outcome is None:
                self._host(stored.name, stored.spec, stored, last_host_is_dead)
            else:
                self._remember(stored)

    async def run(self) -> None:
        """Drive the coordinators for as long as we are in office."""
        while self.open:
            self._stirred.clear()
            now = self._clock.tick()
            began = time.thread_time()
            for job in [job for job in self.jobs.values() if job.due <= now and not job.saving]:
                with self._contained(job):
                    self._turn(job, now)
            self._forget_old_jobs()
            # A turn can visit every node, so a turn for each of their messages would be quadratic.
            if (spent := time.thread_time() - began) > _SHORT_TURN:
                await asyncio.sleep(min(_REST_PER_TURN * spent, _TICK / 2))
                now = self._clock.tick()
            due = min((job.due for job in self.jobs.values() if not job.saving), default=math.inf)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(due - now, _TICK)):
                    await self._stirred.wait()

    async def close(self, patience: float) -> None:
        """Nodes see their streams end, which the jobs do not take for their loss."""
        jobs = list(self.jobs.values())
        if saves := [job.saving for job in jobs if job.saving and self.open]:
            await asyncio.wait(saves, timeout=patience)
        self._deposed = True
        for job in list(self.jobs.values()):
            self._drop(job)

    def overview(self) -> Overview:
        live = [self._describe(job) for job in self.jobs.values()]
        past = [describe_job(job, None) for job in reversed(self._past.values())]
        return Overview((*sorted(live, key=lambda view: view.name), *past))

    def _describe(self, job: JobSession) -> JobView:
        view = describe_job(job.stored, job.coordinator)
        if not (stall := job.stall(self._clock.now())):
            return view
        return replace(
            view, state="running" if view.state == "running" else "waiting", reason=stall
        )

    # Nodes

    def admit(self, hello: Hello, stream: NodeStream) -> JobSession | ToNode:
        """The node's job, or the one message that it gets instead."""
        if refusal := membership.find_malformed(hello):
            return Rejection(refusal)
        if self._only_job not in (None, hello.job):
            return Reconnect("it hosts another job")
        if hello.record and (ended := self._ended.get((hello.job, hello.record.run))):
            return Directive(ended)
        if hello.job not in self.jobs and len(self.jobs) >= membership.MAX_JOBS:
            return Rejection(
                f"this coordinator has {membership.MAX_JOBS} jobs, which is the limit."
            )
        if isinstance(job := self._job_for(hello), Reconnect):
            return job
        earlier = job.streams.get(hello.node.id)
        if earlier and earlier.session > hello.session:
            return Reconnect()
        with self._contained(job):
            if refusal := job.coordinator.hello(hello, self._clock.now()):
                return Rejection(refusal)
            if earlier:
                earlier.send(None)
            job.streams[hello.node.id] = stream
            self.stir(job)
            return job
        return Reconnect()

    def receive(self, job: JobSession, node_id: str, stream: NodeStream, message: FromNode) -> None:
        if job.streams.get(node_id) is not stream or not self.open:
            return
        if isinstance(message, Heartbeat):
            job.coordinator.heartbeat(node_id, self._clock.now())
            if message.progress:
                with self._contained(job):
                    if job.coordinator.observe(node_id, message.progress, self._clock.now()):
                        self.stir(job)
            if stream.outgoing.empty():
                stream.send(Heartbeat(job.stall(self._clock.now())))
        elif isinstance(message, Status):
            with self._contained(job):
                job.coordinator.update(node_id, message, self._clock.now())
            self.stir(job)

    def hang_up(self, job: JobSession, node_id: str, stream: NodeStream) -> None:
        stream.send(None)
        if job.streams.get(node_id) is stream:
            del job.streams[node_id]
            with self._contained(job):
                job.coordinator.disconnect(node_id, self._clock.now())
            self.stir(job)

    def stir(self, job: JobSession) -> None:
        job.due = -math.inf
        self._stirred.set()

    async def flush(self, job: JobSession, timeout: float) -> bool:
        """Returns whether the coordinator's record, as it is now, was saved in time."""
        self.stir(job)
        version = job.coordinator.record.version
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while job.published_version < version:
                    job.published.clear()
                    await job.published.wait()
        return job.published_version >= version

    def _job_for(self, hello: Hello) -> JobSession | Reconnect:
        job = self.jobs.get(hello.job)
        if job is None:
            past = self._past.pop(hello.job, None)
            return self._host_for(hello, past if past and past.record.outcome is None else None)
        coordinator = job.coordinator
        if hello.spec in (coordinator.launched_spec, coordinator.spec):
            return job
        # A job with no node may be launched anew with other settings. But a newcomer with a typo
        # that reaches a new host first must not lock the survivors out.
        is_survivor = hello.record is not None and hello.record.generation is not None
        if job.streams and (coordinator.established or not is_survivor):
            return job
        if coordinator.running and coordinator.running.unheard:
            return Reconnect("the job has other settings, and its nodes may yet come back")
        if job.saving:
            return Reconnect(job.stall(self._clock.now()) or "the job's record is being saved")
        why = membership.explain_disagreement(hello, coordinator.launched_spec, hello.spec)
        self._drop(job, Rejection(why))
        return self._host_for(hello, job.stored)

    def _host_for(self, hello: Hello, earlier: StoredJob | None) -> JobSession:
        """Under this node's settings."""
        if earlier is None or self._ledger is None:
            return self._host(hello.job, hello.spec, None)
        record = earlier.record
        brought = hello.record
        resized = replace(earlier.spec, **vars(record.resized)) if record.resized else None
        if hello.spec in (earlier.spec, resized):
            return self._host(hello.job, earlier.spec, earlier)
        # A resize belongs to the settings that it changed, so a survivor brings its own back.
        size = brought.resized if brought and brought.run == record.run else None
        earlier = replace(earlier, record=replace(record, resized=size))
        return self._host(hello.job, hello.spec, earlier)

    # Jobs

    def _host(
        self, name: str, spec: JobSpec, earlier: StoredJob | None, last_host_is_dead: bool = False
    ) -> JobSession:
        identity = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        coordinator = Coordinator(spec, identity, self._host_id, sole_host=self._ledger is None)
        stored = earlier or StoredJob(name, spec, coordinator.record, time.time())
        if earlier:
            coordinator.members = earlier.members
            coordinator.restore(earlier.record, last_host_is_dead, self._clock.now())
        job = self.jobs[name] = JobSession(
            coordinator, replace(stored, spec=spec, host=self._contact)
        )
        return job

    def _turn(self, job: JobSession, now: float) -> None:
        before = job.stored.record
        batch, changed = job.turn(now)
        if changed:
            _log_change(job.stored, before)
        if changed and self._ledger is not None:
            job.saving_since = now
            job.save_error = ""
            job.saving = asyncio.create_task(self._save(self._ledger, job, batch))
        else:
            self._publish(job, batch)

    async def _save(self, ledger: JobStorage, job: JobSession, batch: Batch) -> None:
        generation = job.stored.record.generation
        ticket = generation.ticket if generation else ""
        with self._contained(job):
            while self.open:
                try:
                    await ledger.save(job.stored, with_members=ticket != job.saved_ticket)
                    break
                except LeadershipLostError:
                    self._deposed = True
                except StorageError as error:
                    if job.save_error != str(error):
                        job.save_error = str(error)
                        log.warning(
                            "job %r waits, since it cannot be saved: %s", job.stored.name, error
                        )
                    await asyncio.sleep(_SAVE_RETRY)
            job.saving = None
            job.saved_ticket = ticket
            if self.open:
                self._publish(job, batch)
        self._stirred.set()

    def _publish(self, job: JobSession, batch: Batch) -> None:
        for stream, message in batch:
            stream.send(message)
        job.published_version = job.stored.record.version
        job.published.set()
        if job.stored.record.outcome is not None or job.coordinator.abandoned:
            self._drop(job)
            self._remember(job.stored)

    def _drop(self, job: JobSession, *last_words: ToNode) -> None:
        job.end_streams(*last_words)
        if job.saving and job.saving is not asyncio.current_task():
            job.saving.cancel()
        if self.jobs.get(job.stored.name) is job:
            del self.jobs[job.stored.name]

    @contextlib.contextmanager
    def _contained(self, job: JobSession) -> Iterator[None]:
        """Nonsense from one job's node must not reach the other jobs. Its own nodes reconnect."""
        try:
            yield
        except Exception as error:
            log.error("job %r is reloaded after an error: %r", job.stored.name, error)
            self._drop(job)
            self._remember(job.stored)

    def _remember(self, stored: StoredJob) -> None:
        self._past[stored.name] = stored
        if stored.record.outcome is not None:
            self._ended[stored.name, stored.record.run] = stored.record
            if len(self._ended) > REMEMBERED_JOBS:
                self._ended.popitem(last=False)

    def _forget_old_jobs(self) -> None:
        while oldest := next(iter(self._past.values()), None):
            if (
                len(self._past) <= REMEMBERED_JOBS
                and time.time() < oldest.updated + self._keep_past_for
            ):
                return
            del self._past[oldest.name]
            if self._ledger is not None:
                self._deleting.add(
                    task := asyncio.create_task(self._delete(self._ledger, oldest.name))
                )
                task.add_done_callback(self._deleting.discard)

    async def _delete(self, ledger: JobStorage, name: str) -> None:
        # If it fails, the next host finds the job as old as it is, and tries again.
        with contextlib.suppress(StorageError, LeadershipLostError):
            if name not in self.jobs:
                await ledger.delete(name)


def _log_change(job: StoredJob, before: JobState) -> None:
    record = job.record
    if record.outcome is not None:
        log.info("job %r %s", job.name, record.outcome.name.lower())
    elif (new := record.generation) and new != before.generation:
        log.info(
            "job %r: generation %d, on %d nodes: %r", job.name, new.number, new.nodes, new.reason
        )
