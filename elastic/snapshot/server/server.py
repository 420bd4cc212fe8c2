"""What the agent asks of its snapshots: to follow generations, to hand over, and to save last."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from elastic.net.address import AgentAddress
from elastic.net.rpc import RpcConnection
from elastic.rendezvous.protocol.messages import (
    Directive,
    Generation,
    JobState,
    NodeAssignment,
    Outcome,
    Urgency,
)
from elastic.snapshot.metadata import NO_SNAPSHOT, SnapshotId
from elastic.snapshot.protocol.channel import Channel
from elastic.snapshot.protocol.messages import HoldClaim, RescueRequest, StopRequested
from elastic.snapshot.server.bridge import LoopBridge
from elastic.snapshot.server.claim_process import ClaimProcess
from elastic.snapshot.server.config import ServerConfig
from elastic.snapshot.server.handlers import RequestHandler
from elastic.snapshot.server.node_state import NodeState
from elastic.snapshot.server.worker_group import WorkerGroupState
from elastic.snapshot.server.writer_process import stall_limit

log = logging.getLogger(__name__)

# Times are in seconds.
# For a look into a folder, and for tidying one, which are not worth a late exit.
_LOOK_TIMEOUT = 1.0
_TIDY_TIMEOUT = 2.0
# After so long the user hears what the exit is waiting for.
_SILENT_WAIT = 3.0
# All ranks finish a hand-over together, so the others are not far behind a node that has stopped.
_STOP_SPREAD = 2.0
# Workers mostly exit within this, and the last checkpoint waits no longer for them.
_PROMPT_EXIT = 1.0
# A checkpoint writer takes about this long to start.
_LEAST_STALL = 1.0
_STALL_CHECK_INTERVAL = 0.25
# So many nodes at most hold the claim on the folder between generations.
_MOST_CLAIMANTS = 8
_NO_TIME = "there was no time left to write it"

_T = TypeVar("_T")


class SnapshotServer:
    """Only the agent's event loop may call it, and the callbacks run there.

    `on_commit` gets the step and the time of each snapshot that is committed.
    """

    def __init__(
        self,
        config: ServerConfig,
        *,
        say: Callable[[str], None],
        event: Callable[[str, str, dict[str, object]], None],
        on_commit: Callable[[int, float | None], None],
    ) -> None:
        self._config = config
        self._say = say
        self._event = event
        self._on_commit = on_commit
        self._changed = asyncio.Event()
        self._bridge = LoopBridge(
            say=say, event=event, on_trained=self._on_trained, on_change=self._changed.set
        )
        self._node = NodeState(config, self._bridge, self._serve)
        self._checkpointer = self._node.checkpointer
        self._rescuer = self._node.rescuer
        self._claim: ClaimProcess | None = None
        self._last_halted_generation = 0
        self._has_saved_while_waiting = False
        self._earlier_rescues = self._node.advise("earlier rescue", self._rescuer.mention_earlier)

    @property
    def socket_name(self) -> str:
        """The name by which this node's workers connect."""
        return self._node.rpc_server.name

    @property
    def address(self) -> AgentAddress:
        """Where other nodes connect, once a worker has joined."""
        return self._node.peers.own

    @property
    def holds_snapshots(self) -> bool:
        return bool(self._node.pool.parts())

    @property
    def has_workers_in_loop(self) -> bool:
        return self._node.group.has_workers_in_loop

    @property
    def is_leaving(self) -> bool:
        return self._node.is_leaving

    @property
    def all_nodes_leave(self) -> bool:
        """Whether the workers have stopped with no node staying to hold their last snapshot."""
        return self._node.group.all_leave

    def _serve(self, connection: RpcConnection) -> None:
        """Runs on the connection's thread."""
        RequestHandler(self._node, Channel(connection)).serve()

    # Following the job

    def start_generation(
        self, generation: Generation, assignment: NodeAssignment, job: JobState, reached: int
    ) -> None:
        """Prepares for a generation's workers. `reached` is as the progress page has it."""
        run = job.run
        if generation.relaunched_at:
            # Under etcd or a daemon, a job launched anew keeps its run, but may have been edited.
            run = f"{run}-{generation.relaunched_at}"
        is_first_node = self._node.group.is_first_node
        if run != self._node.group.run:
            self._release_claim()
            is_first_node = generation.restart_count == 0
        self._node.group = WorkerGroupState(
            generation=generation.number,
            first_rank=assignment.first_rank,
            address=assignment.address,
            run=run,
            record=job.run,
            is_first_node=is_first_node,
            had_stepped=bool(job.tally and job.tally.step),
            had_snapshot=job.has_snapshot,
            reached=reached,
        )
        self._rescuer.set_run(run)
        self._node.failure_rate.start(time.monotonic())

    def on_directive(self, directive: Directive) -> None:
        """Takes in what the coordinator says of the job."""
        job = directive.record
        group = self._node.group
        self._node.peers.set_holders([AgentAddress(**vars(held)) for held in directive.holders])
        if self._has_saved_while_waiting and not (directive.wait and directive.wait.lacks_quorum):
            # The nodes that were out of reach may be back, with the rest of the state.
            self._has_saved_while_waiting = False
            self._checkpointer.forget_failure()
            self._rescuer.forget_failure()
        if job.generation and job.generation.number > group.generation:
            # The job has gone on, so how this node's last workers ended says nothing of its end.
            group.forget_ending()
        is_broken = job.halt is not None and job.halt.urgency is Urgency.BROKEN
        if is_broken and group.step_time:
            self._node.failure_rate.record_failure(group.generation, time.monotonic())
        if directive.assignment is None or is_broken:
            self.abandon_hand_over_in(0)
        elif job.halt and job.some_stopped:
            self.abandon_hand_over_in(_STOP_SPREAD)

    def _on_trained(self, generation: int, step: int, taken_at: float | None) -> None:
        self._on_commit(step, taken_at)
        # Word of a generation's training may come after it has been halted.
        if generation > self._last_halted_generation:
            self._release_claim()

    # The claim on --checkpoint-dir

    def hold_claim(self) -> None:
        """Answers for the job in --checkpoint-dir, until a later generation trains on this node."""
        node = self._node
        self._last_halted_generation = node.group.generation
        directory = node.directory
        agents = node.peers.newest()
        if not (directory and agents) or node.is_leaving or self._claim:
            return
        stride = math.ceil(len(agents) / _MOST_CLAIMANTS)
        if any(agent.id == node.peers.own.id for agent in agents[::stride]):
            log.debug("holding the claim on the folder until the next generation trains")
            claim = HoldClaim(directory, node.group.run)
            self._claim = ClaimProcess(claim, self._config, self._bridge.say)

    def _release_claim(self) -> None:
        if self._claim:
            self._claim.stop()
        self._claim = None

    # Stopping the workers

    async def hand_over(self) -> bool:
        """Has the workers finish their step and snapshot it. Returns whether they have."""
        group = self._node.group
        workers = self._config.workers
        grace = self._node.shutdown_timeout
        began = time.monotonic()
        if not group.request_stop(workers):
            log.debug("no hand-over, since not all workers are in a loop")
            return False
        group.push(StopRequested(leaving=self.is_leaving))

        def deadline() -> float:
            if self._node.deadline == math.inf:
                return began + grace + 2 * group.step_time
            return self._node.deadline - self._time_for_last_save(grace)

        await self._wait_until(
            lambda: group.have_stopped(workers) or group.has_stop_failed,
            lambda: min(deadline(), group.abandon_at),
        )
        have_stopped = group.have_stopped(workers)
        log.debug("the hand-over has %s", "succeeded" if have_stopped else "failed")
        if not have_stopped and 0 < deadline() <= time.monotonic():
            self._say("the step did not finish in time, so the last snapshot serves")
        return have_stopped

    def abandon_hand_over_in(self, delay: float) -> None:
        """Limits the wait for the running workers' hand-over to `delay` seconds from now."""
        self._node.group.abandon_stop_in(delay)
        self._changed.set()

    def release_workers(self) -> None:
        """Lets the workers that have handed over exit."""
        self._node.group.release()

    def _time_for_last_save(self, grace: float) -> float:
        """Returns the seconds of the grace period that are kept for a last checkpoint."""
        if not (self._node.directory or self._rescuer.folders):
            return 0.0
        write_seconds = max(self._checkpointer.seconds, self._rescuer.seconds)
        return min(max(2 * write_seconds, grace / 4), grace / 2)

    # Leaving the job

    def set_shutdown_timeout(self, timeout: float) -> None:
        """Changes the length of a grace period that has yet to begin."""
        self._node.shutdown_timeout = timeout

    def begin_leaving(self) -> None:
        """Starts the grace period."""
        self._node.is_leaving = True
        self._node.deadline = time.monotonic() + self._node.shutdown_timeout
        self._release_claim()
        self._changed.set()

    def end_grace_period(self) -> None:
        """Stops every wait for workers and storage."""
        self._node.deadline = 0.0
        self._changed.set()

    async def save_early(self) -> None:
        """Begins the last checkpoint of a node that leaves, while its workers are slow to exit.

        The caller cancels it once they are gone. A write that has begun goes on.
        """
        await self._wait_until(lambda: self.is_leaving, lambda: math.inf)
        await asyncio.sleep(min(_PROMPT_EXIT, self._node.time_left() / 8))
        await self.save_last()

    async def save_last(self, outcome: Outcome | None = None) -> str:
        """Sees to it that the newest snapshot is in --checkpoint-dir, or else rescued.

        Returns why that folder lacks it. With no `outcome`, the job may go on without this node.
        """
        node = self._node
        if self.all_nodes_leave and not (node.directory or self._rescuer.folders):
            text = "every node is leaving, and with no --checkpoint-dir the state goes with them"
            self._bridge.say_once("all leave", text)
        own = [part.snapshot for part in node.pool.parts() if not (part.is_copy or part.is_base)]
        snapshot = max(own, default=NO_SNAPSHOT)
        if snapshot == NO_SNAPSHOT:
            return ""
        is_over = outcome is not None or self.all_nodes_leave
        if not node.directory:
            if outcome is not Outcome.FINISHED:
                await self._rescue(snapshot, is_over=is_over)
            return ""
        if self._checkpointer.has_saved(snapshot):
            return ""

        log.debug("saving %s before the exit", snapshot)
        save = self._bridge.in_background(lambda: self._checkpointer.save_last(snapshot))

        def is_saved() -> bool:
            return save.done() and not save.result()

        await self._wait_unless_stalled(save)
        if not is_saved() and node.time_left():
            # A write that has stalled goes on beside it, and may yet come first.
            await self._rescue(snapshot, is_over=is_over, is_needless=is_saved)
        await self._wait_before_exit(save.done)
        return save.result() if save.done() else _NO_TIME

    async def save_while_waiting(self) -> str:
        """Saves as `save_last` does for a job that was stopped, and tells the user of it."""
        generation = self._node.group.generation
        error = await self.save_last(Outcome.STOPPED)
        self._has_saved_while_waiting = True
        # A node that leaves reports as it exits.
        if self._node.group.generation == generation and not self.is_leaving:
            if error:
                self._say(f"the state could not be saved from here: {error}")
            self._report_rescue()
        return error

    async def _wait_unless_stalled(self, save: Future[str]) -> None:
        """Waits for a save. Under a deadline, one that stalls gets a third of the time left."""
        began = time.monotonic()
        while not save.done():
            time_left = self._node.time_left()
            idle = self._checkpointer.idle_seconds
            if idle is None:
                # Another node writes. If that one is staying, it has no deadline to go by.
                idle = 0 if self.all_nodes_leave else (time.monotonic() - began) / 2
            if not time_left or idle > max(time_left / 2, _LEAST_STALL):
                log.debug("the last checkpoint has stalled, with %.1f s left", time_left)
                return
            await self._wait_for(save, min(_STALL_CHECK_INTERVAL, time_left))

    async def _rescue(
        self,
        snapshot: SnapshotId,
        *,
        is_over: bool,
        is_needless: Callable[[], bool] = lambda: False,
    ) -> None:
        if not self._rescuer.folders:
            return
        request = RescueRequest(snapshot, asker=self.address.id, is_over=is_over)
        log.debug("asking for a rescue checkpoint of %s", snapshot)
        rescue = self._bridge.in_background(lambda: self._rescuer.request(request))
        text = "waiting for a rescue checkpoint"
        if self.is_leaving:
            text += "; a second Ctrl-C gives it up"
        loop = asyncio.get_running_loop()
        notice = loop.call_later(_SILENT_WAIT, self._bridge.say_once, "rescuing", text)
        try:
            await self._wait_before_exit(lambda: rescue.done() or is_needless())
        finally:
            notice.cancel()
        if rescue.done():
            rescue.result()
        elif not (is_needless() or self._rescuer.is_settled(request)):
            self._rescuer.note_failed(_NO_TIME)

    async def close(self, outcome: Outcome | None) -> str:
        """Saves the state, and tells the user where it is. Returns what `save_last` does."""
        node = self._node
        rescuer = self._rescuer
        self.release_workers()
        self._release_claim()
        self._checkpointer.begin_exit()
        error = await self.save_last(outcome)
        # Another node may have asked for a checkpoint, or for a share of one.
        await self._wait_before_exit(lambda: not self._checkpointer.is_saving)
        may_have_drafts = rescuer.may_have_drafts
        self._checkpointer.close()
        node.rpc_server.close()
        node.pool.close()

        await self._wait_for(self._earlier_rescues, _LOOK_TIMEOUT)
        if error:
            self._say(f"the last checkpoint is missing: {error}")
        if error or outcome is not Outcome.FINISHED:
            self._report_rescue()
        else:
            timeout = min(stall_limit(node.shutdown_timeout), node.time_left())
            retired = self._bridge.in_background(lambda: rescuer.retire(timeout))
            await self._wait_for(retired, timeout)
        if may_have_drafts:
            tidied = self._bridge.in_background(lambda: rescuer.remove_drafts(_TIDY_TIMEOUT))
            await self._wait_for(tidied, _TIDY_TIMEOUT)
        return error

    def _report_rescue(self) -> None:
        for line in self._rescuer.report():
            self._say(line)
        rescue = self._rescuer.latest
        if rescue:
            fields = rescue._asdict() | {"checkpoint_dir": os.path.dirname(rescue.path)}
            self._event("rescue", f"{self._node.group.run}/rescue/{rescue.path}", fields)

    def check_ending(self) -> str:
        """Warns if a script has exited 0 and its training is not in storage.

        Returns an error for the user if it has not trained at all, and otherwise an empty string.
        """
        group = self._node.group
        directory = self._node.directory
        if group.skips_to is not None:
            return (
                f"the script ended before loop {group.skips_to + 1} of job.steps, to which the "
                "saved state belongs, so nothing was restored or trained. Run the script that "
                "saved it, or give this one another --checkpoint-dir."
            )
        if directory and group.left_in is not None:
            self._say(
                f"the loop was left in step {group.left_in}, so the last checkpoint is of an "
                "earlier snapshot, from which the job would train on if it were run again"
            )
        elif directory and group.generation and not self.address.id:
            self._say(f"the script gave job.steps no state, so none is in {directory}")
        return ""

    # Waiting

    async def _wait_before_exit(self, is_done: Callable[[], bool]) -> None:
        """Waits until the deadline. Without one, a writer ends the wait if its storage hangs."""
        await self._wait_until(is_done, lambda: self._node.deadline)

    async def _wait_for(self, future: Future[_T], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        await self._wait_until(future.done, lambda: deadline)

    async def _wait_until(self, is_done: Callable[[], bool], deadline: Callable[[], float]) -> None:
        """Looks at both again whenever something changes."""
        while not is_done():
            time_left = deadline() - time.monotonic()
            if time_left <= 0:
                return
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), time_left)
