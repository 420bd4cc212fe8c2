"""Runs the jobs of one host, from its election until it steps down."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from elastic.concurrency.backoff import Backoff
from elastic.concurrency.clock import PauseAwareClock
from elastic.rendezvous.coordinator import membership
from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol.admin import JobView, Overview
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
from elastic.rendezvous.protocol.stored import LeaderAddress, StoredJob
from elastic.rendezvous.server.admin import describe_job
from elastic.rendezvous.server.session import Batch, JobSession, NodeStream
from elastic.rendezvous.server.storage import JobStorage, LeadershipLostError, StorageError

_log = logging.getLogger(__name__)

REMEMBERED_JOBS = 1_000
# The longest sleep of the main loop.
_TICK = 0.2
# A pass of the main loop can visit every node, so one for each of their messages would be
# quadratic. After a pass that took more CPU seconds than this, the loop rests so many times longer.
_SHORT_PASS = 0.001
_REST_PER_PASS = 4
_SAVE_RETRY = 0.2


class JobRegistry:
    """Routes nodes to their jobs, advances the coordinators, and saves before it sends.

    `host_id` is the node whose launcher this is, and empty for the daemon. `address` is stored
    with each job, so that the next host can tell this one that it has taken over. A job's figures
    are saved with each decision, and at least every `figures_interval` seconds.
    """

    def __init__(
        self,
        host_id: str,
        storage: JobStorage | None = None,
        *,
        address: LeaderAddress | None = None,
        only_job: str | None = None,
        keep_past_for: float = math.inf,
        figures_interval: float = math.inf,
    ) -> None:
        self.jobs: dict[str, JobSession] = {}
        self._host_id = host_id
        self._storage = storage
        self._address = address
        self._only_job = only_job
        self._keep_past_for = keep_past_for
        self._figures_interval = figures_interval
        # Jobs that ended or were abandoned, oldest first.
        self._past: OrderedDict[str, StoredJob] = OrderedDict()
        # By job and run. A node that missed the end of its run must not start the job over.
        self._ended: OrderedDict[tuple[str, str], JobState] = OrderedDict()
        self._clock = PauseAwareClock(longest_step=2 * _TICK)
        self._woken = asyncio.Event()
        self._stepped_down = False
        self._deletions: set[asyncio.Task[None]] = set()

    @property
    def is_leader(self) -> bool:
        """False if we may have been replaced. Then we say nothing: a heartbeat promises time."""
        if self._stepped_down:
            return False
        return self._storage is None or self._storage.is_leader()

    def restore(self, jobs: Iterable[StoredJob], last_host_is_dead: bool = False) -> None:
        """Takes over the jobs that storage holds."""
        for stored in sorted(jobs, key=lambda job: job.updated):
            if stored.record.outcome is None:
                self._start_session(
                    stored.name, stored.spec, stored, last_host_is_dead=last_host_is_dead
                )
            else:
                self._remember(stored)

    async def run(self) -> None:
        """Advances the coordinators for as long as this host leads."""
        while self.is_leader:
            self._woken.clear()
            now = self._clock.tick()
            began = time.thread_time()
            due_jobs = [job for job in self.jobs.values() if job.due <= now and not job.saving]
            for job in due_jobs:
                with self._isolate_errors(job):
                    self._advance(job, now)
            self._forget_old_jobs()

            spent = time.thread_time() - began
            if spent > _SHORT_PASS:
                await asyncio.sleep(min(_REST_PER_PASS * spent, _TICK / 2))
                now = self._clock.tick()
            due = min((job.due for job in self.jobs.values() if not job.saving), default=math.inf)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(due - now, _TICK)):
                    await self._woken.wait()

    async def close(self, timeout: float) -> None:
        """Waits for saves, and ends every stream. The jobs do not take that for a loss of nodes."""
        is_daemon = not self._host_id
        if is_daemon and self.is_leader:
            self._save_figures()
        saves = [job.saving for job in self.jobs.values() if job.saving]
        if saves and self.is_leader:
            await asyncio.wait(saves, timeout=timeout)
        self._stepped_down = True
        for job in list(self.jobs.values()):
            self._drop(job)

    def _save_figures(self) -> None:
        """Saves each job's step and goodput, since its nodes may be gone when a daemon is back."""
        for job in [job for job in self.jobs.values() if not job.saving]:
            job.figures_due = -math.inf
            with self._isolate_errors(job):
                self._advance(job, self._clock.now())

    def overview(self) -> Overview:
        """Describes the live jobs by name, and then the past ones, the newest first."""
        live = [self._describe(job) for job in self.jobs.values()]
        live.sort(key=lambda view: view.name)
        past = [describe_job(job, None) for job in reversed(self._past.values())]
        return Overview((*live, *past))

    def _describe(self, job: JobSession) -> JobView:
        view = describe_job(job.stored, job.coordinator)
        stall = job.stall(self._clock.now())
        if not stall:
            return view
        state = "running" if view.state == "running" else "waiting"
        return replace(view, state=state, reason=stall)

    def wake(self, job: JobSession) -> None:
        """Has the main loop advance this job soon."""
        job.due = -math.inf
        self._woken.set()

    async def flush(self, job: JobSession, timeout: float) -> bool:
        """Waits until the coordinator's record, as it is now, is saved. Returns whether it was."""
        self.wake(job)
        version = job.coordinator.record.version
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while job.published_version < version:
                    job.published.clear()
                    await job.published.wait()
        return job.published_version >= version

    # Nodes

    def admit(self, hello: Hello, stream: NodeStream) -> JobSession | ToNode:
        """Adds a node to its job. Returns the job, or the one message that it gets instead."""
        if why := membership.find_malformed(hello):
            return Rejection(why)
        if self._only_job not in (None, hello.job):
            return Reconnect("it hosts another job")
        if hello.record and (hello.job, hello.record.run) in self._ended:
            return Directive(self._ended[hello.job, hello.record.run])
        if hello.job not in self.jobs and len(self.jobs) >= membership.MAX_JOBS:
            why = f"this coordinator has {membership.MAX_JOBS} jobs, which is the limit."
            return Rejection(why)

        job = self._session_for(hello)
        if isinstance(job, Reconnect):
            return job
        if job.coordinator.is_other_run(hello.record):
            return Reconnect("it has started another run of this job")
        earlier = job.streams.get(hello.node.id)
        if earlier and earlier.session > hello.session:
            return Reconnect()
        with self._isolate_errors(job):
            if why := job.coordinator.hello(hello, self._clock.now()):
                return Rejection(why)
            if earlier:
                earlier.end()
            job.streams[hello.node.id] = stream
            self.wake(job)
            return job
        return Reconnect()

    def receive(self, job: JobSession, node_id: str, stream: NodeStream, message: FromNode) -> None:
        """Passes a node's message to its coordinator, unless a newer stream has replaced this."""
        if job.streams.get(node_id) is not stream or not self.is_leader:
            return
        now = self._clock.now()
        if isinstance(message, Heartbeat):
            job.coordinator.heartbeat(node_id, now)
            if message.progress:
                with self._isolate_errors(job):
                    if job.coordinator.observe(node_id, message.progress, now):
                        self.wake(job)
            if stream.outgoing.empty():
                stream.send(Heartbeat(job.stall(now)))
        elif isinstance(message, Status):
            with self._isolate_errors(job):
                job.coordinator.update(node_id, message, now)
            self.wake(job)

    def disconnect(self, job: JobSession, node_id: str, stream: NodeStream) -> None:
        """Ends a stream. Its node is lost, unless it has opened a newer one."""
        stream.end()
        if job.streams.get(node_id) is stream:
            del job.streams[node_id]
            with self._isolate_errors(job):
                job.coordinator.disconnect(node_id, self._clock.now())
            self.wake(job)

    # Starting a job's session

    def _session_for(self, hello: Hello) -> JobSession | Reconnect:
        """Finds or starts the session that is to judge this hello."""
        job = self.jobs.get(hello.job)
        if job is None:
            past = self._past.pop(hello.job, None)
            unfinished = past if past and past.record.outcome is None else None
            return self._start_session_for(hello, unfinished)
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
        _log.debug("job %r takes the settings of %s", hello.job, hello.node.name)
        why = membership.explain_disagreement(hello, coordinator.launched_spec, hello.spec)
        self._drop(job, Rejection(why))
        return self._start_session_for(hello, job.stored)

    def _start_session_for(self, hello: Hello, earlier: StoredJob | None) -> JobSession:
        """Starts a session with this node's settings."""
        if earlier is None or self._storage is None:
            return self._start_session(hello.job, hello.spec, None)
        record = earlier.record
        resized_spec = earlier.spec.with_size(record.resized) if record.resized else None
        if hello.spec in (earlier.spec, resized_spec):
            return self._start_session(hello.job, earlier.spec, earlier)
        # A resize belongs to the settings that it changed, so a survivor brings its own back.
        size = None
        if hello.record and hello.record.run == record.run:
            size = hello.record.resized
        earlier = replace(earlier, record=replace(record, resized=size))
        return self._start_session(hello.job, hello.spec, earlier)

    def _start_session(
        self,
        name: str,
        spec: JobSpec,
        earlier: StoredJob | None,
        *,
        last_host_is_dead: bool = False,
    ) -> JobSession:
        identity = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        coordinator = Coordinator(spec, identity, self._host_id, self._storage is not None)
        stored = earlier or StoredJob(name, spec, coordinator.record, updated=time.time())
        if earlier:
            coordinator.members = earlier.members
            coordinator.restore(earlier.record, last_host_is_dead, self._clock.now())
        stored = replace(stored, spec=spec, host=self._address)
        job = JobSession(coordinator, stored, self._figures_interval)
        self.jobs[name] = job
        return job

    # Deciding, saving and sending

    def _advance(self, job: JobSession, now: float) -> None:
        before = job.stored.record
        batch, changed = job.advance(now)
        if changed:
            _log_change(job.stored, before)
        if changed and self._storage is not None:
            job.saving_since = now
            job.save_error = ""
            job.saving = asyncio.create_task(self._save_and_publish(self._storage, job, batch))
        else:
            self._publish(job, batch)

    async def _save_and_publish(self, storage: JobStorage, job: JobSession, batch: Batch) -> None:
        generation = job.stored.record.generation
        ticket = generation.ticket if generation else ""
        with self._isolate_errors(job):
            await self._save(storage, job, with_members=ticket != job.saved_ticket)
            job.saving = None
            job.saved_ticket = ticket
            if self.is_leader:
                self._publish(job, batch)
        self._woken.set()

    async def _save(self, storage: JobStorage, job: JobSession, with_members: bool) -> None:
        """Tries until the job is saved, or this host no longer leads."""
        backoff = Backoff(_SAVE_RETRY / 4, _SAVE_RETRY, growth=2)
        while self.is_leader:
            try:
                await storage.save(job.stored, with_members)
                return
            except LeadershipLostError:
                _log.debug("another host has taken over")
                self._stepped_down = True
            except StorageError as error:
                if job.save_error != str(error):
                    job.save_error = str(error)
                    # Not a warning, which a launcher would print: its nodes are told of the stall.
                    _log.info("job %r waits, since it cannot be saved: %s", job.stored.name, error)
                await asyncio.sleep(backoff.next_delay())

    def _publish(self, job: JobSession, batch: Batch) -> None:
        for stream, message in batch:
            stream.send(message)
        job.published_version = job.stored.record.version
        job.published.set()
        if job.stored.record.outcome is not None or job.coordinator.abandoned:
            self._drop(job)
            self._remember(job.stored)

    @contextlib.contextmanager
    def _isolate_errors(self, job: JobSession) -> Iterator[None]:
        """Keeps nonsense from one job's node away from the other jobs. Its own nodes reconnect."""
        try:
            yield
        except Exception as error:
            _log.error("job %r is reloaded after an error: %r", job.stored.name, error)
            _log.debug("the error came from here", exc_info=True)
            self._drop(job)
            self._remember(job.stored)

    # Jobs that are over

    def _drop(self, job: JobSession, last_message: ToNode | None = None) -> None:
        job.end_streams(last_message)
        if job.saving and job.saving is not asyncio.current_task():
            job.saving.cancel()
        if self.jobs.get(job.stored.name) is job:
            del self.jobs[job.stored.name]

    def _remember(self, stored: StoredJob) -> None:
        self._past[stored.name] = stored
        if stored.record.outcome is not None:
            self._ended[stored.name, stored.record.run] = stored.record
            if len(self._ended) > REMEMBERED_JOBS:
                self._ended.popitem(last=False)

    def _forget_old_jobs(self) -> None:
        while self._past:
            oldest = next(iter(self._past.values()))
            has_expired = time.time() >= oldest.updated + self._keep_past_for
            if len(self._past) <= REMEMBERED_JOBS and not has_expired:
                return
            del self._past[oldest.name]
            if self._storage is not None:
                task = asyncio.create_task(self._delete(self._storage, oldest.name))
                self._deletions.add(task)
                task.add_done_callback(self._deletions.discard)

    async def _delete(self, storage: JobStorage, name: str) -> None:
        if name in self.jobs:
            return
        try:
            await storage.delete(name)
        except (StorageError, LeadershipLostError) as error:
            # The next host finds the job as old as it is, and tries again.
            _log.debug("job %r could not be deleted: %r", name, error)


def _log_change(job: StoredJob, before: JobState) -> None:
    record = job.record
    new = record.generation
    if record.outcome is not None:
        _log.info("job %r %s", job.name, record.outcome.name.lower())
    elif new and new != before.generation:
        _log.info(
            "job %r: generation %d, on %d nodes: %r", job.name, new.number, new.nodes, new.reason
        )
