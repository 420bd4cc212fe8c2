"""The driver of the state machine in `decisions`: it has the clock, the sockets and the tensors."""

import time
from typing import Any, NoReturn, TypeVar

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import flatten, values
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.errors import StateLostError, TrainingError
from elastic.formatting import count
from elastic.runtime.recovery import direct_save, step_sync
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.decisions import actions
from elastic.runtime.recovery.decisions.actions import Action, Actions, Outcome, StepSyncFlags
from elastic.runtime.recovery.decisions.schedule import Intervals
from elastic.runtime.recovery.decisions.state_machine import SnapshotStateMachine
from elastic.runtime.recovery.sigterm import DeferredSigterm
from elastic.runtime.recovery.snapshotter import Snapshotter
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.snapshot import skips
from elastic.snapshot.client.finite import FiniteResult
from elastic.snapshot.client.frozen import FrozenWeights
from elastic.snapshot.metadata import TrainingProgress
from elastic.snapshot.persist.run_files import CheckpointDirWatcher
from elastic.snapshot.protocol.messages import AgentStatus

_Result = TypeVar("_Result")

# Checking and replicating take no time from a device. They count a little all the same, or they
# would keep a core and the network busy for good.
_BACKGROUND_WEIGHT_ON_DEVICE = 0.1


class SnapshotController:
    """Performs the actions of one loop's state machine on this rank."""

    def __init__(
        self,
        context: RecoveryContext,
        state: object,
        start: TrainingProgress,
        *,
        frozen_weights: FrozenWeights,
        sigterm: DeferredSigterm | None = None,
        watcher: CheckpointDirWatcher | None = None,
    ) -> None:
        """Only rank 0 has a `watcher`."""
        # What the next snapshot holds.
        self.state = state
        self._context = context
        self._frozen = frozen_weights
        self._sigterm = sigterm
        self._watcher = watcher
        self._skips = skips.merge(start.skipped)
        # With no --checkpoint-dir it becomes a rescue folder, should snapshots be disabled.
        self._folder = context.folder
        agent = context.agent
        self._snapshotter = Snapshotter(context, agent, frozen_weights) if agent else None
        # The state as the last sync has walked it.
        self._flat: FlatState | None = None
        # When the last snapshot was taken, by the wall clock.
        self._taken_at = 0.0
        # The seconds for which the last snapshot or checkpoint has stalled the training.
        self._pause = 0.0
        # What the last sync has cost, and when the present one began. Neither counts waiting for a
        # snapshot or walking the state, which are that snapshot's cost.
        self._sync_cost = 0.0
        self._sync_began = 0.0
        context.replica_check.begin(state, is_loaded=start.step > 0)
        config = context.config
        intervals = Intervals(
            snapshot_steps=config.snapshot_steps,
            checkpoint_steps=config.checkpoint_steps,
            checkpoint_seconds=config.checkpoint_seconds,
            milestone_steps=config.milestones,
        )
        self.machine = SnapshotStateMachine(
            start,
            intervals,
            has_agent=agent is not None,
            has_checkpoint_dir=context.folder is not None,
            now=time.monotonic(),
        )

    @property
    def all_leave(self) -> bool:
        """Once the workers are to stop: whether no node stays to hold the last snapshot."""
        return self._snapshotter is not None and self._snapshotter.writer.all_leave

    def end_step(self, step: int, *, is_boundary: bool = False, is_last: bool = False) -> bool:
        """Does what is due once `step` steps are done. Returns whether the workers are to stop."""
        if not (is_boundary or is_last or self.machine.may_sync(step)):
            return False
        context = self._context
        try:
            with flatten.gc_paused():
                decisions = self.machine.end_step(step, is_boundary=is_boundary, is_last=is_last)
                outcome = self._run(decisions)
            if outcome is Outcome.DISPLACED:
                conflict = context.from_rank_0("keep the state", lambda: context.folder_conflict)
                raise StateLostError(conflict) if context.agent else TrainingError(conflict)
        except CheckpointError as error:
            raise TrainingError(str(error)) from None
        return outcome is Outcome.STOP

    def copy_boundary(self) -> None:
        """Keeps a boundary that has just been loaded on this generation's nodes."""
        self._run(self.machine.copy_boundary())

    def check_finite(self, step: int) -> None:
        """Refuses a state with NaN or inf at once, where a snapshot would be checked too late."""
        context = self._context
        try:
            # So that the last good snapshot is committed.
            self._run(self.machine.flush())
            flat = FlatState(self.state, context.rank, context.size)
            keys = context.finite_checker.not_finite(flat)
            if any(context.rank_sync("check the state").gather(lambda: bool(keys))):
                self._refuse_not_finite(keys, step=step)
        except CheckpointError as error:
            raise TrainingError(str(error)) from None

    def wait_for_check(self) -> None:
        """Waits until the last snapshot has been checked, and so has reached the agent."""
        if self._snapshotter and self._snapshotter.writer.check:
            self._snapshotter.writer.check.exception()

    def _run(self, decisions: Actions[_Result]) -> _Result:
        """Performs each action, and sends the state machine its result."""
        result = None
        try:
            while True:
                try:
                    action = decisions.send(result)
                except StopIteration as end:
                    answer: _Result = end.value
                    return answer
                if self._watcher:
                    self._watcher.awaited = self.machine.awaited_checkpoints
                result = self._perform(action)
        finally:
            # It refers to the script's tensors.
            self._flat = None

    def _perform(self, action: Action[Any]) -> object:
        context = self._context
        match action:
            case actions.ReadClock():
                return time.monotonic()
            case actions.Observe():
                return self._observe(action)
            case actions.AllReduce(flags):
                return self._all_reduce(flags)
            case actions.RequestSync(step):
                return step_sync.have_all_asked(context, loop=self.machine.progress.loop, step=step)
            case actions.TakeSnapshot():
                return self._take_snapshot(action)
            case actions.DisableSnapshots(reason):
                return self._disable_snapshots(reason)
            case actions.WriteCheckpoint():
                return self._write_checkpoint(action)
            case actions.Commit(snapshot, step, to_save):
                context.commit(snapshot, step=step, taken_at=self._taken_at, to_save=to_save)
            case actions.SupersedeSnapshots(step):
                # An id that has no parts.
                context.commit(context.next_snapshot_id(), step=step, taken_at=None, to_save=False)
            case actions.Discard() if context.agent:
                self.wait_for_check()
                context.agent.discard(context.rank)
                if self._snapshotter:
                    self._snapshotter.writer.was_discarded = True
            case actions.WaitForSaves(timeout) if context.agent:
                context.agent.wait_for_saves(timeout)
            case actions.HandOver(snapshots) if self._snapshotter:
                self._snapshotter.hand_over(snapshots)
            case actions.RefuseNotFinite(step) if self._snapshotter:
                check = self._snapshotter.writer.check
                self._refuse_not_finite(check.result().not_finite if check else [], step=step)
            case actions.Warn(text):
                context.say_once(text)
            case _:
                raise AssertionError(f"cannot perform {action}")
        return None

    # A sync

    def _observe(self, action: actions.Observe) -> actions.Observation:
        context = self._context
        self._sync_began = time.monotonic()
        # Before the agent is asked, which knows of a part only once it has been checked.
        checked = self._result_of_check(action)
        status = AgentStatus()
        if context.agent:
            status = context.agent.status(
                wait_for_replication=action.wait, step_time=action.step_time, pause=self._pause
            )
        if action.wait:
            self._sync_began = time.monotonic()

        has_sigterm = self._sigterm is not None and self._sigterm.is_received
        flags = StepSyncFlags(
            stop=status.stop or has_sigterm,
            leaving=status.leaving or has_sigterm,
            displaced=bool(context.folder_conflict),
            in_flight=status.replication_pending or checked is None,
            replication_failed=status.replication_failed,
            short_of_memory=status.short_of_memory,
            not_finite=bool(checked and checked.not_finite),
            stale=bool(checked and checked.is_stale),
            saving=status.saving,
            negated_sync_cost=-self._sync_cost,
            failure_rate=status.failure_rate,
        )
        if checked and action.has_uncommitted and not flags.in_flight:
            flags = flags._replace(snapshot_cost=self._snapshot_cost(checked, status))
        self._flat = None
        if self._snapshotter:
            self._snapshotter.is_leaving = bool(flags.leaving)
        if action.inspect_state and not flags.in_flight:
            began = time.monotonic()
            flags = self._inspect_state(flags, hash_all=action.hash_all)
            self._sync_began += time.monotonic() - began

        if self._watcher is None:
            return actions.Observation(flags)
        has_save_file = self._watcher.take_request(action.position)
        return actions.Observation(flags, self._watcher.status, has_save_file)

    def _snapshot_cost(self, checked: FiniteResult, status: AgentStatus) -> float:
        """Returns the seconds of training that the last snapshot has cost."""
        background = checked.work + status.snapshot_cost
        if self._snapshotter and self._snapshotter.writer.is_from_device:
            background *= _BACKGROUND_WEIGHT_ON_DEVICE
        return self._pause + checked.stall + background

    def _result_of_check(self, action: actions.Observe) -> FiniteResult | None:
        """Returns what the check of the last snapshot has found, or None while that runs."""
        check = self._snapshotter.writer.check if self._snapshotter else None
        if check is None or not action.has_uncommitted:
            return FiniteResult([])
        if action.wait or check.done():
            return check.result()
        return None

    def _inspect_state(self, flags: StepSyncFlags, *, hash_all: bool) -> StepSyncFlags:
        """Walks the state for the snapshot that may follow, and adds what it finds to the flags."""
        assert self._snapshotter is not None
        flat = FlatState(self.state, self._context.rank, self._context.size)
        self._flat = flat
        has_gradients = this_extra_state().add_to(flat)
        return flags._replace(
            has_gradients=has_gradients,
            frozen_changed=self._frozen.have_changed(flat, hash_all=hash_all),
            structure_changed=not self._snapshotter.writer.has_plan_for(flat),
            has_frozen=bool(flat.frozen),
        )

    def _all_reduce(self, flags: StepSyncFlags) -> StepSyncFlags:
        reduced = step_sync.all_reduce(flags, self._context.group)
        self._sync_cost = time.monotonic() - self._sync_began
        return reduced

    # Keeping the state

    def _take_snapshot(self, action: actions.TakeSnapshot) -> actions.SnapshotTaken:
        assert self._snapshotter is not None and self._flat is not None
        taken = self._snapshotter.take(action, self._flat)
        self._pause = self._snapshotter.pause
        self._taken_at = time.time()
        return taken

    def _disable_snapshots(self, reason: str) -> bool:
        context = self._context
        assert self._snapshotter is not None and context.agent is not None
        state_bytes = self._snapshotter.state_bytes
        self._snapshotter = None
        if context.folder:
            root = context.folder.root
            context.say(f"{reason}, so the workers write checkpoints to {root} themselves")
            return True
        context.agent.report_snapshots_off()
        self._folder = next(direct_save.open_rescue_folders(context, state_bytes), None)
        effect = "later steps are kept nowhere"
        if self._folder:
            effect = (
                "until the job has finished the workers keep a rescue checkpoint in "
                f"{self._folder.root}"
            )
        context.say(f"{reason}, and there is no --checkpoint-dir, so {effect}")
        return self._folder is not None

    def _write_checkpoint(self, action: actions.WriteCheckpoint) -> bool:
        assert self._folder is not None
        context = self._context
        step = action.progress.step
        began = time.monotonic()
        try:
            flat, not_finite = direct_save.inspect_state(context, self.state)
            if not_finite is not None:
                self._refuse_not_finite(not_finite, step=step)
            progress = direct_save.name_frozen(context, flat, self._frozen, action.progress)
            is_written = direct_save.save(
                context,
                self._folder,
                flat=flat,
                progress=progress,
                outlasts_outage=action.must_succeed,
                rescues=action.is_last_chance and context.folder is not None,
            )
        except CheckpointError as error:
            if action.must_succeed:
                raise
            context.say(f"no checkpoint of step {step}: {error}")
            return False
        if is_written:
            self._pause = time.monotonic() - began
        return is_written

    def _refuse_not_finite(self, keys: list[Key], *, step: int) -> NoReturn:
        """Raises the error that names every rank's tensors with NaN or inf."""
        ranks = self._context.rank_sync("check the state")
        each = ranks.gather(lambda: [values.shown(key) for key in keys])
        first, *others = dict.fromkeys(name for names in each for name in names)
        what = f"{first} has"
        if others:
            what = f"{first} and {count(len(others), 'other tensor')} have"
        good_step = self.machine.last_good_step
        first_batch = skips.batch_of(good_step, self._skips)
        last_batch = skips.batch_of(step - 1, self._skips)
        to_skip = skips.to_text(((first_batch, last_batch + 1),))
        raise TrainingError(
            f"{what} NaN or inf after {count(step, 'step')}, so that state is not kept. The last "
            f"good one is of step {good_step}. Run the job again with --skip-batches {to_skip}, "
            "or with a lower learning rate in the script. If they are meant, use --non-finite keep."
        )
