"""A node's snapshots, as its agent sees them."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from elastic.concurrency.threads import in_thread
from elastic.formatting import seconds
from elastic.net.rpc import AgentAddress, RpcConnection
from elastic.net.rpc_server import RpcServer
from elastic.rendezvous.protocol.messages import (
    Directive,
    Generation,
    JobState,
    NodeAssignment,
    Outcome,
    Urgency,
)
from elastic.snapshot.metadata import NO_SNAPSHOT, Inventory, SnapshotId
from elastic.snapshot.server.buffer_pool import BufferPool
from elastic.snapshot.server.checkpointer import Checkpointer
from elastic.snapshot.server.claim_process import ClaimProcess
from elastic.snapshot.server.config import ServerConfig
from elastic.snapshot.server.handlers import RequestHandler, WorkerGroupState
from elastic.snapshot.server.rescuer import Rescuer
from elastic.snapshot.server.writer_process import stall_limit

# MERGED
# How often this node has lately seen training lost, which sets the pace of snapshots.


_REMEMBERED = 8


class FailureRateEstimator:
    def __init__(self) -> None:
        # When it began to watch, and then each failure.
        self._times: deque[float] = deque(maxlen=_REMEMBERED + 1)
        self._generation = 0

    def watch(self, now: float) -> None:
        if not self._times:
            self._times.append(now)

    def note(self, generation: int, now: float) -> None:
        if generation > self._generation:
            self._generation = generation
            self._times.append(now)

    def rate(self, now: float) -> float:
        """In a second. It sinks for as long as nothing fails."""
        times = self._times
        return (len(times) - 1) / max(now - times[0], 1) if times else 0.0


log = logging.getLogger(__name__)

# For a look into a folder, and for tidying one, which are not worth a late exit.
_LOOK_TIMEOUT = 1.0
_TIDY_TIMEOUT = 2.0
# After so many seconds the user hears what the exit is waiting for.
_SILENT_WAIT = 3.0
_NO_TIME = "there was no time left to write it"
# All ranks finish a hand-over together, so the others are not far behind a node that has stopped.
_PARKING_SPREAD = 2.0
# Workers mostly exit within this, and the last checkpoint waits no longer for them.
_PROMPT_EXIT = 1.0
# A scribe takes about this long to start.
_LEAST_STALL = 1.0
_STALL_CHECK_INTERVAL = 0.25
# So many nodes at most hold the claim on the folder between generations.
_MOST_CLAIMANTS = 8

_T = TypeVar("_T")


class SnapshotServer:
    def __init__(
        self,
        config: ServerConfig,
        *,
        say: Callable[[str], None],
        event: Callable[[str, str, dict[str, object]], None],
        on_commit: Callable[[int, float | None], None],
    ) -> None:
        self.config = config
        self._say = say
        self._event = event
        self._on_commit = on_commit
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self.shelf, self.doors = BufferPool(), RpcServer(config.security, self._serve)
        self.saver = Checkpointer(config, self.shelf, self.doors.name, self.stored)
        self.rescuer = Rescuer(config, self.saver, time_left=self._time_left, run_id=self.run_id)
        self.shift = WorkerGroupState(0, 0, "", "")
        self.setbacks = FailureRateEstimator()
        self.contact = AgentAddress("", "", 0)
        # By generation, for those whose snapshots may still be here.
        self.peers: dict[int, list[AgentAddress]] = {}
        # Launchers with no seat that may hold snapshots. Only the node of rank 0 is told.
        self.holders: list[AgentAddress] = []
        self.is_leaving = False
        # `job.run_id`, once a worker has read it from the folder.
        self.known_run_id: str | None = None
        self._saves: list[Future[None]] = []
        # The snapshot being saved and the next, with their steps. A newer one replaces the next.
        self._due: list[tuple[SnapshotId, int]] = []
        self._queueing = threading.RLock()
        self._deadline: float | None = None
        self._said: set[str] = set()
        self._claim: ClaimProcess | None = None
        # The last generation that has been halted here.
        self._halted = 0
        self._mention = self._advise(self.rescuer.mention_earlier, once_for="earlier rescue")

    # For the agent

    @property
    def socket_name(self) -> str:
        return self.doors.name

    @property
    def address(self) -> AgentAddress:
        return self.contact

    @property
    def holds_snapshots(self) -> bool:
        return bool(self.shelf.labels())

    @property
    def has_workers_in_loop(self) -> bool:
        return bool(self.shift.looping)

    @property
    def all_nodes_leave(self) -> bool:
        return self.shift.all_leave

    def release_workers(self) -> None:
        self.shift.released.set()

    def set_shutdown_timeout(self, timeout: float) -> None:
        self.config = dataclasses.replace(self.config, shutdown_timeout=timeout)

    def start_generation(
        self, generation: Generation, seat: NodeAssignment, record: JobState, reached: int
    ) -> None:
        past = bool(record.tally and record.tally.step), record.has_snapshot, reached
        # Under etcd or a daemon, a job that is launched anew keeps `run`, but may have been edited.
        run = f"{record.run}-{generation.relaunched_at}" if generation.relaunched_at else record.run
        if run != self.shift.run:
            self._release_claim()
        self.shift = WorkerGroupState(generation.number, seat.first_rank, seat.address, run, *past)
        self.rescuer.follow(run)
        self.setbacks.watch(time.monotonic())

    def on_directive(self, directive: Directive) -> None:
        record = directive.record
        self.holders = [AgentAddress(**vars(holder)) for holder in directive.holders]
        if record.generation and record.generation.number > self.shift.generation:
            # The job has gone on, so how this node's last workers ended says nothing of its end.
            self.shift.skips_to = None
            self.shift.left_in = None
        is_broken = record.halt is not None and record.halt.urgency is Urgency.BROKEN
        if is_broken and self.shift.step_time:
            self.setbacks.note(self.shift.generation, time.monotonic())
        if directive.assignment is None or is_broken:
            self.abandon_hand_over_in(0)
        elif record.halt and record.some_stopped:
            self.abandon_hand_over_in(_PARKING_SPREAD)

    def abandon_hand_over_in(self, delay: float) -> None:
        """On the hand-over of the workers that are running."""
        self.shift.hopeless_at = min(self.shift.hopeless_at, time.monotonic() + delay)
        self._changed.set()

    def begin_leaving(self) -> None:
        """The grace period begins."""
        self.is_leaving = True
        self._deadline = time.monotonic() + self.config.shutdown_timeout
        self._release_claim()
        self._changed.set()

    def end_grace_period(self) -> None:
        self._deadline = 0.0
        self._changed.set()

    def hold_claim(self) -> None:
        """Answers for the job in --checkpoint-dir, until a later generation trains on this node."""
        self._halted = self.shift.generation
        directory = self.saver.policy.directory
        if not (directory and self.peers) or self.is_leaving or self._claim:
            return
        peers = self.peers[max(self.peers)]
        claimants = peers[:: math.ceil(len(peers) / _MOST_CLAIMANTS)]
        if any(contact.id == self.contact.id for contact in claimants):
            self._claim = ClaimProcess(
                directory, run=self.shift.run, environment=self.config.environment, say=self.say
            )

    def _release_claim(self) -> None:
        if self._claim:
            self._claim.stop()
        self._claim = None

    def _release_claim_after(self, trained: int) -> None:
        # Word of a generation's training may come after it has been halted.
        if trained > self._halted:
            self._release_claim()

    async def hand_over(self) -> bool:
        """Has the workers finish their step and snapshot it. Returns whether they have."""
        shift = self.shift
        grace = self.config.shutdown_timeout
        began = time.monotonic()
        workers = self.config.workers
        ends = shift.ends
        # Those that are still starting may need what only this node has.
        if len(shift.looping) < workers and (ends or not shift.had_snapshot):
            return False
        shift.stop_wanted = True

        def deadline() -> float:
            if self._deadline is None:
                return began + grace + 2 * shift.step_time
            # The rest is for a checkpoint of the last snapshot.
            if not (self.saver.policy.directory or self.rescuer.folders):
                return self._deadline
            writing = max(self.saver.seconds, self.rescuer.seconds)
            return self._deadline - min(max(2 * writing, grace / 4), grace / 2)

        await self._until(
            lambda: len(shift.parked) == workers or shift.ends > ends,
            lambda: min(deadline(), shift.hopeless_at),
        )
        if len(shift.parked) < workers and 0 < deadline() <= time.monotonic():
            self._say("the step did not finish in time, so the last snapshot serves")
        return len(shift.parked) == workers

    async def save_early(self) -> None:
        """Keeps workers that are slow to exit from using up the time of a node that leaves.

        The caller cancels it once they are gone. A write that has begun goes on.
        """
        await self._until(lambda: self.is_leaving, lambda: math.inf)
        await asyncio.sleep(min(_PROMPT_EXIT, self._time_left() / 8))
        await self.save_last()

    async def save_last(self, outcome: Outcome | None = None) -> str:
        """Sees to it that the newest snapshot is in --checkpoint-dir, or else rescued.

        Returns why that folder lacks it. With no `outcome`, the job may go on without this node.
        """
        own = (it for it in self.shelf.labels() if not (it.is_copy or it.is_base))
        name = max((it.snapshot for it in own), default=NO_SNAPSHOT)
        directory = self.saver.policy.directory
        rescuer = self.rescuer
        if self.shift.all_leave and not (directory or rescuer.folders):
            text = "every node is leaving, and with no --checkpoint-dir the state goes with them"
            self.say(text, once_for="all leave")
        if name == NO_SNAPSHOT:
            return ""
        peers = self.peers.get(name.generation, [])
        is_over = outcome is not None or self.shift.all_leave
        if not directory:
            if outcome is not Outcome.FINISHED:
                await self._rescue(name, peers, is_over=is_over)
            return ""
        if self.saver.has_saved(name):
            return ""

        last = self.in_background(lambda: self.saver.save_last(name, peers, self.contact.id))

        def is_saved() -> bool:
            return last.done() and not last.result()

        await self._await_unless_stalled(last)
        if not is_saved() and self._time_left():
            # A write that has stalled goes on beside it, and may yet come first.
            await self._rescue(name, peers, is_over=is_over, is_needless=is_saved)
        return last.result() if await self._before_exit(last.done) else _NO_TIME

    async def _await_unless_stalled(self, save: Future[str]) -> None:
        """Under a deadline, gives a write that makes no progress a third of the time left."""
        began = time.monotonic()
        while not save.done() and (left := self._time_left()):
            idle = self.saver.idle_seconds
            if idle is None:
                # Another node writes. If that one is staying, it has no deadline to go by.
                idle = 0 if self.shift.all_leave else (time.monotonic() - began) / 2
            if idle > max(left / 2, _LEAST_STALL):
                return
            await self._briefly(save, min(_STALL_CHECK_INTERVAL, left))

    async def _rescue(
        self,
        name: SnapshotId,
        peers: list[AgentAddress],
        *,
        is_over: bool,
        is_needless: Callable[[], bool] = lambda: False,
    ) -> None:
        own = self.contact.id
        if not self.rescuer.folders:
            return
        rescue = self.in_background(
            lambda: self.rescuer.request(name, peers=peers, own=own, is_over=is_over)
        )
        text = "waiting for a rescue checkpoint; a second Ctrl-C gives it up"
        notice = self._loop.call_later(_SILENT_WAIT, self.say, text, "rescuing")
        try:
            await self._before_exit(lambda: rescue.done() or is_needless())
        finally:
            notice.cancel()
        if rescue.done():
            rescue.result()
        elif not (is_needless() or self.rescuer.is_settled(name, asker=own, is_over=is_over)):
            self.rescuer.trouble = _NO_TIME

    async def close(self, outcome: Outcome | None) -> str:
        """Tells the user where the state is, and returns what `save_last` does."""
        self.shift.released.set()
        self._release_claim()
        self.saver.is_exiting = True
        trouble = await self.save_last(outcome)
        # Another node may have asked for one, or for a share of one.
        await self._before_exit(lambda: not self.is_saving)
        may_have_drafts = self.rescuer.is_writing or self.rescuer.has_failed_here
        self.saver.close()
        self.doors.close()
        self.shelf.close()

        await self._briefly(self._mention, _LOOK_TIMEOUT)
        if trouble:
            self._say(f"the last checkpoint is missing: {trouble}")
        if trouble or outcome is not Outcome.FINISHED:
            self._report_rescue()
        else:
            limit = min(stall_limit(self.config.shutdown_timeout), self._time_left())
            await self._briefly(self.in_background(lambda: self.rescuer.retire(limit)), limit)
        if may_have_drafts:
            tidying = self.in_background(lambda: self.rescuer.remove_drafts(_TIDY_TIMEOUT))
            await self._briefly(tidying, _TIDY_TIMEOUT)
        return trouble

    def _report_rescue(self) -> None:
        for line in self.rescuer.report():
            self._say(line)
        if rescue := self.rescuer.latest:
            fields = rescue._asdict() | {"checkpoint_dir": rescue.folder}
            self._event("rescue", f"{self.shift.run}/rescue/{rescue.path}", fields)

    def check_ending(self) -> str:
        """Of a script that has exited 0, which need not mean that its training is in storage."""
        shift = self.shift
        directory = self.saver.policy.directory
        if shift.skips_to is not None:
            return (
                f"the script ended before loop {shift.skips_to + 1} of job.steps, to which the "
                "saved state belongs, so nothing was restored or trained. Run the script that "
                "saved it, or give this one another --checkpoint-dir."
            )
        if directory and shift.left_in is not None:
            self._say(
                f"the loop was left in step {shift.left_in}, so the last checkpoint is of an "
                "earlier snapshot, from which the job would train on if it were run again"
            )
        elif directory and shift.generation and not self.contact.id:
            self._say(f"the script gave job.steps no state, so none is in {directory}")
        return ""

    # For visits, on their threads

    @property
    def is_saving(self) -> bool:
        return not all(save.done() for save in self._saves)

    def await_saves(self, timeout: float) -> None:
        wait(self._saves, timeout)

    def run_id(self) -> str:
        """Returns `job.run_id`, as far as this node knows what the folder has."""
        config = self.config
        proposed = (
            config.job_name if config.is_job_named else f"{config.job_name}-{self.shift.run[-8:]}"
        )
        return self.known_run_id or proposed

    def inventory(self) -> Inventory:
        shelf = self.shelf
        return Inventory(
            agent=self.contact,
            parts=shelf.labels(),
            committed=shelf.committed,
            committed_step=shelf.committed_step,
            is_leaving=self.is_leaving or self.saver.is_exiting,
        )

    def others(self, generation: int) -> list[AgentAddress]:
        return [it for it in self.peers.get(generation, ()) if it.id != self.contact.id]

    def commit(self, name: SnapshotId, step: int, taken: float | None, leads: bool) -> None:
        self.shelf.commit(name, step)
        self._call(self._on_commit, step, taken)
        self._call(self._release_claim_after, name.generation)
        earlier = [it for it in list(self.peers) if it < name.generation]
        if leads and (earlier or self.holders):
            # Those that are spares now have been keeping their parts for us.
            here = {it.id for it in self.peers[name.generation]}
            away = {it.id: it for old in earlier for it in self.others(old) if it.id not in here}
            away |= {holder.id: holder for holder in self.holders if holder.id not in here}
            self.holders = []
            news = {"name": name, "step": step}
            self.in_background(lambda: self.saver.tell_all([*away.values()], "superseded", news))
        if leads or self.shift.first_rank:
            self.peers = {it: peers for it, peers in self.peers.items() if it >= name.generation}

    def note_training(self) -> None:
        """With nothing to show for it, so that a restart is known to have lost it."""
        self._call(self._on_commit, 0, None)
        self._call(self._release_claim_after, self.shift.generation)
        self.rescuer.may_exist = True

    def begin_saving(self, name: SnapshotId, step: int) -> None:
        with self._queueing:
            self._due[1:] = [(name, step)]
            if len(self._due) == 1:
                self.while_saving(self._save_due)

    def while_saving(self, work: Callable[[], _T]) -> Future[_T]:
        """The agent waits for it before it exits."""
        future = self.in_background(work)
        done = Future[None]()
        with self._queueing:
            self._saves = [*(save for save in self._saves if not save.done()), done]
        done.add_done_callback(lambda _: self.notify())
        future.add_done_callback(lambda _: done.set_result(None))
        return future

    def in_background(self, work: Callable[[], _T]) -> Future[_T]:
        future = in_thread(work)
        future.add_done_callback(lambda _: self.notify())
        return future

    def check_grace(self, step_time: float, hand_over: float) -> None:
        grace = self.config.shutdown_timeout
        save = self.saver.seconds
        if step_time + hand_over + save > grace:
            costs = f"a step takes {seconds(step_time)}, a hand-over {seconds(hand_over)}"
            costs += f" and a checkpoint {seconds(save)}" * bool(save)
            self.say(
                f"{costs}, which is more than the {seconds(grace)} of --shutdown-timeout, so "
                "SIGTERM may lose steps. Raise it, and the scheduler's grace period with it",
                once_for="grace",
            )

    def check_rescue_fits(self, state_bytes: int, nodes: int) -> None:
        if self.rescuer.folders and not self.saver.policy.directory:
            self._advise(lambda: self.rescuer.check_fit(state_bytes, nodes), once_for="rescue fit")

    def stored(self, step: int, path: str) -> None:
        if self.rescuer.folder_of(path):
            self.rescuer.note_written(step, path)
        else:
            self.event("checkpoint", f"checkpoint/{path}", step=step, path=path)

    def event(self, kind: str, key: str, **fields: object) -> None:
        self._call(self._event, kind, f"{self.shift.run}/{key}", fields)

    def say(self, text: str, once_for: str = "") -> None:
        if once_for not in self._said:
            self._said.update(filter(None, [once_for]))
            self._call(self._say, text)

    def notify(self) -> None:
        self._call(self._changed.set)

    def _advise(self, look: Callable[[], str], once_for: str) -> Future[None]:
        """Says what `look` finds in storage, if anything, and if that ever answers."""

        def advise() -> None:
            try:
                if text := look():
                    self.say(text, once_for)
            except OSError as error:
                log.debug("no advice on %s: %s", once_for, error)

        return self.in_background(advise)

    def _save_due(self) -> None:
        name, step = self._due[0]
        try:
            if trouble := self.saver.lead(name, self.others(name.generation)):
                self.say(f"no checkpoint of step {step}: {trouble}")
        finally:
            with self._queueing:
                del self._due[0]
                if self._due:
                    self.while_saving(self._save_due)

    def _call(self, callback: Callable[..., object], *arguments: object) -> None:
        # A thread may outlive the loop by a moment.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _serve(self, line: RpcConnection) -> None:
        RequestHandler(self, line).serve()

    def _time_left(self) -> float:
        return math.inf if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    async def _before_exit(self, is_done: Callable[[], bool]) -> bool:
        """Waits until the deadline. Without one, a scribe ends the wait if its storage hangs."""
        return await self._until(
            is_done, lambda: math.inf if self._deadline is None else self._deadline
        )

    async def _briefly(self, errand: Future[_T], timeout: float) -> None:
        limit = time.monotonic() + timeout
        await self._until(errand.done, lambda: limit)

    async def _until(self, is_done: Callable[[], bool], deadline: Callable[[], float]) -> bool:
        while not is_done() and (left := deadline() - time.monotonic()) > 0:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), left)
        return is_done()
