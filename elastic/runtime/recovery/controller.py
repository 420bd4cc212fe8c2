"""Between the steps of a loop: the ranks meet, take snapshots, and stop for a planned change."""

import math
import time
from typing import Any, NamedTuple

import numpy as np

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import flatten, values
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.collectives.group import Group
from elastic.errors import StateLostError, TrainingError
from elastic.formatting import count
from elastic.runtime.recovery import direct_save
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.schedule import PendingCheckpoints, SaveRequests, SnapshotSchedule
from elastic.runtime.recovery.sigterm import DeferredSigterm
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.runtime.recovery.state.rng import RngState
from elastic.snapshot import skips
from elastic.snapshot.client import frozen
from elastic.snapshot.client.finite import FiniteResult
from elastic.snapshot.client.frozen import FrozenWeights
from elastic.snapshot.client.writer import SnapshotWriter
from elastic.snapshot.metadata import SaveRequest, SnapshotId, TrainingProgress
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir, CheckpointId

# MERGED
# What each rank brings to a meeting between two steps. All learn the greatest of each.


class StepSyncFlags(NamedTuple):
    # The workers are to stop, and a node is to leave the job.
    stop: float = 0
    leaving: float = 0
    # Of the last snapshot: a copy is on its way, one has failed, or memory was short.
    pending: float = 0
    failed: float = 0
    short: float = 0
    # The state has another structure than the plan.
    changed: float = 0
    # It has gradients that no optimizer has stepped with yet.
    gradients: float = 0
    # It has frozen weights, they are not what they were, and the last snapshot is not finite.
    frozen: float = 0
    thawed: float = 0
    not_finite: float = 0
    # The last snapshot refers to frozen weights that have turned out to be changed.
    stale: float = 0
    # A `SaveRequest`, and that a rank has had one that others had not.
    wish: float = 0
    lone_wish: float = 0
    # A checkpoint is being written, and the time for the next has come.
    saving: float = 0
    overdue: float = 0
    # Rank 0's: the pending checkpoints that are in the folder, and that another job has taken it.
    arrived: float = 0
    displaced: float = 0
    # In seconds. A meeting's is negative, since the rank that came last has not waited.
    step_time: float = 0
    snapshot_cost: float = 0
    meeting_cost: float = 0
    # In a second, of those that have lately cost the job steps.
    failure_rate: float = 0

    def greatest(self, group: Group) -> "StepSyncFlags":
        if group.size == 1:
            return self
        group.all_reduce(votes := np.array(self, np.float64), "max")
        return StepSyncFlags(*votes.tolist())


# One may be a lost node, which a new generation deals with.
_FAILURES_IN_A_ROW = 3
# In seconds, for which a checkpoint that was wished for waits for the one before it.
_LONGEST_QUEUE = 600


class _Taken(NamedTuple):
    name: SnapshotId
    step: int
    time: float
    to_save: bool


class SnapshotController:
    def __init__(
        self,
        team: RecoveryContext,
        state: object,
        start: TrainingProgress,
        weights: FrozenWeights,
        wishes: SaveRequests,
        sigterm: DeferredSigterm,
    ) -> None:
        """`start` has all of the loop's skips, and not only those that are passed."""
        self._team = team
        self._state = state
        self._progress = start
        self._sigterm = sigterm
        self._frozen = weights
        self._wishes = wishes
        self._skips = skips.merge(start.skipped)
        self._generators = RngState(team.device)
        self._pace = SnapshotSchedule(team.policy, start.step)
        self._pending = PendingCheckpoints(start.pending, wishes.porter)
        # Without --checkpoint-dir it becomes a rescue folder, should snapshots be given up.
        self._folder = team.folder
        self._planned_bytes: dict[SnapshotWriter, int] = {}
        team.replica_check.begin(state, is_loaded=start.step > 0)
        # None where there are only checkpoints.
        self._taker = self._base_taker = None
        if team.agent:
            self._taker = SnapshotWriter(team.agent, team.rank, team.nodes, team.peers, team.guard)
            self._base_taker = SnapshotWriter(team.agent, team.rank, team.nodes, team.peers, None)
        # Until the first checkpoint is due for the loss of it, which any meeting may find.
        self._had_memory = self._taker is not None
        self._uncommitted: _Taken | None = None
        # The last snapshot that was whole, unless a later state is only in a checkpoint.
        self.committed: SnapshotId | None = None
        # The snapshot that has the frozen weights.
        self._base: SnapshotId | None = None
        self._failures = self._plans = self._bases = 0
        self._is_leaving = False
        self._met = self._last_good = start.step
        self._step_time = self._pause = self._meeting_cost = 0.0
        self._resumed = time.monotonic()
        self._saved = self._resumed - start.unsaved

    @property
    def all_leave(self) -> bool:
        """Once the workers are to stop: no node stays to hold the last snapshot."""
        return self._taker is not None and self._taker.all_leave

    @property
    def progress(self) -> TrainingProgress:
        return self._progress

    def update(self, state: object, **fields: Any) -> None:
        """Sets what the next snapshots hold, and fields of their progress."""
        self._state = state
        self._progress = self._progress._replace(**fields)

    def after(self, step: int, *, is_boundary: bool = False, is_last: bool = False) -> bool:
        """`step` steps are done. Returns whether the workers are to stop here.

        A boundary's snapshot is committed before this returns. The last one is a checkpoint too.
        """
        is_boundary |= is_last
        if step < self._pace.meeting and not (is_boundary or self._wishes.calls_meeting(step)):
            return False
        self._step_time = (time.monotonic() - self._resumed) / max(step - self._met, 1)
        skipped = skips.passed(self._skips, step)
        self._progress = self._progress._replace(
            step=step, skipped=skipped, save_request=SaveRequest.NONE
        )
        try:
            with flatten.gc_paused():
                votes = self._keep(step, is_boundary=is_boundary, is_last=is_last)
        except CheckpointError as error:
            raise TrainingError(str(error)) from None
        self._pace.meets_always = bool(votes.lone_wish)
        costs = votes.snapshot_cost, -votes.meeting_cost
        self._pace.plan(step, votes.step_time, *costs, votes.failure_rate)
        self._met = step
        self._resumed = time.monotonic()
        return bool(votes.stop)

    def copy_boundary(self) -> None:
        """Keeps a boundary that has just been loaded on this generation's nodes."""
        votes, glance = self._meet(looks=True, waits=True, hash_all=True)
        if self._taker and glance:
            self._take(self._taker, glance, votes, to_save=False, is_hashed=True)
            self._meet(looks=False, waits=True)
        elif self._folder:
            self._save(self._folder, must_succeed=False)

    def check_finite(self, step: int) -> None:
        """At once, where a snapshot would be checked too late."""
        team = self._team
        try:
            # So that the last good snapshot is committed.
            self._meet(looks=False, waits=True)
            found = team.guard.not_finite(FlatState(self._state, team.rank, team.size))
            if any(team.agreement("check the state").gather(lambda: bool(found))):
                self._refuse(found, step)
        except CheckpointError as error:
            raise TrainingError(str(error)) from None

    def close(self) -> None:
        """So that a snapshot which is still being checked counts."""
        if self._taker and self._taker.check:
            self._taker.check.exception()

    def _keep(self, step: int, *, is_boundary: bool, is_last: bool) -> StepSyncFlags:
        team = self._team
        pace = self._pace
        if (every := team.policy.milestones) and step % every == 0 and step > self._met:
            self._wishes.ask(keep=True)
        is_due = is_boundary or step >= pace.snapshot
        must = is_boundary or (is_due and team.policy.snapshot_steps > 0)
        votes, glance = self._meet(looks=is_due, waits=must)
        if votes.wish and votes.saving:
            self._outwait_checkpoint()
            votes, glance = self._meet(looks=is_due, waits=True)
        must_exit = bool(votes.stop or votes.displaced)
        ends = is_boundary or must_exit
        to_save = bool(self._folder) and (step >= pace.checkpoint or bool(votes.overdue))
        is_late = to_save and bool(votes.saving)
        if is_late:
            to_save = False
            team.say_once("a checkpoint takes longer than --checkpoint-every, so some come late")
        to_save |= bool(team.folder) and (is_last or bool(votes.leaving or votes.wish))
        if votes.wish:
            self._progress = self._progress._replace(save_request=int(votes.wish))
            self._wishes.wish = SaveRequest.NONE
        if to_save or is_late:
            self._pending.add(CheckpointId.of(self._progress), keep=votes.wish == SaveRequest.KEEP)
        self._progress = self._progress._replace(pending=self._pending.listed)

        latest = votes
        # Such a snapshot cannot be made up for later, so its frozen weights are checked first.
        must_count = ends or to_save
        if self._taker and must_count and (votes.pending or votes.frozen or not is_due):
            latest, glance = self._meet(looks=True, waits=True, hash_all=True)
        if self._taker and glance and not latest.pending:
            self._take(self._taker, glance, latest, to_save=to_save, is_hashed=must_count)
            if ends or votes.wish:
                self._meet(looks=False, waits=True)
        if self._taker and (ends or votes.wish) and self._failures:
            self._give_up_on_memory("a copy could not be sent to another node")
        if self._taker and votes.leaving:
            self._hand_over_boundaries(self._taker.plan.leaving)
        if self._folder and not self._taker and (ends or to_save or self._had_memory):
            self._had_memory = False
            must_succeed = is_last and bool(team.folder)
            self._save(self._folder, must_succeed=must_succeed, is_last_chance=is_last or must_exit)
        if votes.displaced:
            # Only now, so that this step is in a snapshot or a rescue.
            conflict = team.from_rank_0("keep the state", lambda: team.conflict)
            raise StateLostError(conflict) if team.agent else TrainingError(conflict)
        if to_save:
            pace.checkpoint_begun(step)
            self._saved = time.monotonic()
        return votes

    def _meet(
        self, looks: bool, waits: bool, hash_all: bool = False
    ) -> tuple[StepSyncFlags, FlatState | None]:
        """Commits the last snapshot, if all of it is in place."""
        team = self._team
        taker = self._taker
        taken = self._uncommitted
        began = time.monotonic()
        # Before the agent is asked, which knows of a part only once it has been checked.
        check = taker.check if taker and taken else None
        is_checking = check is not None and not (waits or check.done())
        finding = check.result() if check and not is_checking else FiniteResult([])
        mine = StepSyncFlags()
        if team.agent:
            status = team.agent.status(
                wait_for_replication=waits, step_time=self._step_time, pause=self._pause
            )
            mine = StepSyncFlags(
                stop=status.stop,
                leaving=status.leaving,
                pending=status.replication_pending,
                failed=status.replication_failed,
                short=status.short_of_memory,
                saving=status.saving,
                snapshot_cost=status.snapshot_cost,
                failure_rate=status.failure_rate,
            )
        mine = mine._replace(pending=mine.pending or is_checking)
        asked = time.monotonic()
        glance = None
        if taker and looks and not mine.pending:
            glance = FlatState(self._state, team.rank, team.size)
            mine = mine._replace(gradients=this_extra_state().add_to(glance))
        has_thawed = glance is not None and self._frozen.have_changed(glance, hash_all=hash_all)
        looked = time.monotonic()
        self._is_leaving = bool(mine.leaving or self._sigterm.has_come)
        cost = self._pause + finding.work + mine.snapshot_cost
        now = CheckpointId.of(self._progress)
        votes = mine._replace(
            stop=mine.stop or self._sigterm.has_come,
            leaving=self._is_leaving,
            changed=bool(taker and glance and not taker.has_plan_for(glance)),
            frozen=bool(glance and glance.frozen),
            thawed=has_thawed,
            stale=finding.is_stale,
            not_finite=bool(finding.not_finite),
            wish=self._wishes.at_meeting(now, retry=self._pending.to_retry()),
            arrived=self._pending.arrived(),
            displaced=bool(team.conflict),
            lone_wish=self._wishes.was_alone,
            saving=mine.saving or bool(taken and taken.to_save),
            overdue=began - self._saved >= (team.policy.checkpoint_seconds or math.inf),
            step_time=self._step_time,
            snapshot_cost=0 if mine.pending or not taken else cost,
            meeting_cost=-self._meeting_cost,
        ).greatest(team.group)
        self._meeting_cost = time.monotonic() - looked + (0 if waits else asked - began)
        self._pending.settle(now, int(votes.arrived), is_saving=bool(votes.saving))

        if taken and votes.not_finite:
            self._discard(taken)
            self._refuse(check.result().not_finite if check else [], taken.step)
        if taken and votes.stale:
            self._discard(taken)
            return self._meet(looks=True, waits=True, hash_all=hash_all)
        if taken and not votes.pending:
            self._uncommitted = None
            self._failures = self._failures + 1 if votes.failed else 0
            if votes.short:
                self._give_up_on_memory("a node is too short of memory for snapshots")
            elif self._failures >= _FAILURES_IN_A_ROW:
                self._give_up_on_memory("snapshots cannot be copied between the nodes")
            elif votes.failed:
                self._base = None
            else:
                if not self._progress.is_boundary_copy:
                    team.commit(*taken)
                self.committed = taken.name
                self._last_good = taken.step
        return votes, glance

    def _hand_over_boundaries(self, leaving: list[int]) -> None:
        """They were taken before these nodes were known to leave, and may have too few copies."""
        team = self._team
        names = [boundary.snapshot for boundary in self._progress.kept_boundaries]
        staying = [contact for node, contact in enumerate(team.peers) if node not in leaving]
        if not (any(names) and staying and len(leaving) > team.policy.replicas):
            return

        def send() -> None:
            if team.agent and team.nodes[team.rank] in leaving:
                receiver = staying[team.nodes[team.rank] % len(staying)]
                team.agent.hand_over(team.rank, list(filter(None, names)), receiver)

        team.agreement("hand over the state").gather(send)

    def _discard(self, taken: _Taken) -> None:
        """Gives up a snapshot that is not committed, and makes the next one due."""
        self.close()
        if self._team.agent:
            self._team.agent.discard(self._team.rank)
        self._uncommitted = None
        self._base = None
        self._pace.snapshot = taken.step

    def _outwait_checkpoint(self) -> None:
        """Or one that was wished for could be replaced by a later one, while it waits its turn."""
        for _second in range(_LONGEST_QUEUE):
            if self._team.agent:
                self._team.agent.wait_for_saves(timeout=1)
            votes, _ = self._meet(looks=False, waits=True)
            if votes.stop or not votes.saving:
                return

    def _take(
        self,
        taker: SnapshotWriter,
        glance: FlatState,
        votes: StepSyncFlags,
        *,
        to_save: bool,
        is_hashed: bool,
    ) -> None:
        team = self._team
        began = time.monotonic()
        is_changed = votes.changed
        if votes.gradients:
            this_extra_state().add_pending_gradients(glance, team.agreement("take a snapshot"))
            is_changed = (
                StepSyncFlags(changed=not taker.has_plan_for(glance)).greatest(team.group).changed
            )
        if is_changed or votes.leaving:
            self._agree(taker, glance)
            # A cost only of a state whose structure keeps changing.
            if (plans := self._plans + 1) <= 2:
                self._plans = plans
                began = time.monotonic()
        taker.compare_replicas(glance, team.replica_check, hash_all=is_hashed)
        self._name_frozen(glance, bool(votes.frozen), bool(votes.thawed))
        unsaved = 0.0 if to_save else began - self._saved
        progress = self._progress._replace(unsaved=unsaved)
        base = self._base
        has_memory = not progress.frozen or self._take_base(glance, taker.plan.leaving)
        # Likewise, only of frozen weights that keep changing.
        if self._base != base and (bases := self._bases + 1) <= 2:
            self._bases = bases
            began = time.monotonic()
        name = team.next_name()
        set_up = None
        taker.check = None
        if has_memory:
            generators = self._generators.dump()
            # Renaming them has hashed them too.
            check = None if is_hashed or votes.thawed else self._frozen.background_check(glance)
            set_up = taker.take(
                glance,
                generators=generators,
                snapshot=name,
                progress=progress,
                to_save=to_save,
                base=self._base,
                is_base_current=check,
            )
        self._pause = glance.seconds + time.monotonic() - began - (set_up or 0.0)
        self._uncommitted = _Taken(name, progress.step, time.time(), to_save)
        self._pace.snapshot_taken(progress.step)

    def _agree(self, taker: SnapshotWriter, glance: FlatState) -> None:
        team = self._team
        agreement = team.agreement("take a snapshot")
        taker.make_plan(glance, agreement, self._is_leaving, team.policy.replicas)
        has_grown = taker.plan.nbytes > self._planned_bytes.get(taker, 0)
        if has_grown:
            self._planned_bytes[taker] = taker.plan.nbytes
        if has_grown and team.rank == 0 and team.agent:
            state_bytes = sum(self._planned_bytes.values())
            team.agent.report_state_size(state_bytes, len(team.peers))

    def _name_frozen(self, glance: FlatState, exist: bool, have_changed: bool) -> None:
        if have_changed:
            self._frozen.rename(glance, exist, self._progress)
            self._base = None
        self._progress = self._progress._replace(frozen=self._frozen.name)

    def _take_base(self, glance: FlatState, leaving: list[int]) -> bool:
        """Unless the last one will do. Returns whether there was memory for it."""
        team = self._team
        taker = self._base_taker
        assert taker is not None
        if self._base and not (leaving and taker.plan.is_scarce_without(leaving)):
            return True
        self._agree(taker, weights := FlatState(frozen.state_of(glance), team.rank, team.size))
        self._base = name = team.next_name()
        return (
            taker.take(
                weights,
                generators=b"",
                snapshot=name,
                progress=self._progress,
                to_save=False,
                base=name,
            )
            is not None
        )

    def _give_up_on_memory(self, why: str) -> None:
        team = self._team
        self._taker = None
        self.committed = None
        if team.folder:
            team.say(f"{why}, so the workers write checkpoints to {team.folder.root} themselves")
            return
        if team.agent:
            team.agent.report_snapshots_off()
        self._folder = next(
            direct_save.open_rescue_folders(team, sum(self._planned_bytes.values())), None
        )
        if self._folder:
            team.say(
                f"{why}, and there is no --checkpoint-dir, so until the job has finished the "
                f"workers keep a rescue checkpoint in {self._folder.root}"
            )
        else:
            team.say(f"{why}, and there is no --checkpoint-dir, so later steps are kept nowhere")

    def _save(
        self, folder: CheckpointDir, *, must_succeed: bool, is_last_chance: bool = False
    ) -> None:
        team = self._team
        step = self._progress.step
        began = time.monotonic()
        seen: list[tuple[FlatState, list[Key]]] = []

        def look() -> tuple[bool, bool, bool, bool]:
            glance = FlatState(self._state, team.rank, team.size)
            has_gradients = this_extra_state().add_to(glance)
            seen.append((glance, team.guard.not_finite(glance)))
            have_changed = self._frozen.have_changed(glance, hash_all=True)
            return bool(glance.frozen), have_changed, bool(seen[0][1]), has_gradients

        try:
            each = team.agreement("save a checkpoint").gather(look)
            exist, have_changed, is_not_finite, has_gradients = map(any, zip(*each, strict=True))
            glance, not_finite = seen[0]
            if is_not_finite:
                self._refuse(not_finite, step)
            if has_gradients:
                agreement = team.agreement("save a checkpoint")
                this_extra_state().add_pending_gradients(glance, agreement)
            self._name_frozen(glance, exist, have_changed)
            generators = self._generators.dump()
            if must_succeed:
                direct_save.await_folder(team, folder)
            try:
                if not direct_save.write_checkpoint(
                    team, folder, glance, self._progress, generators
                ):
                    return
            except CheckpointError:
                if is_last_chance and team.folder:
                    direct_save.write_rescue(team, glance, self._progress, generators)
                raise
        except CheckpointError as error:
            if must_succeed:
                raise
            team.say(f"no checkpoint of step {step}: {error}")
            return
        self._pause = time.monotonic() - began
        self._last_good = step
        # With no parts, so that older snapshots are dropped, and never taken for the newest state.
        team.commit(team.next_name(), step, None, False)

    def _refuse(self, not_finite: list[Key], step: int) -> None:
        agreement = self._team.agreement("check the state")
        good = self._last_good
        each = agreement.gather(lambda: [values.shown(key) for key in not_finite])
        first, *others = dict.fromkeys(name for names in each for name in names)
        what = (
            f"{first} and {count(len(others), 'other tensor')} have" if others else f"{first} has"
        )
        span = skips.batch_of(good, self._skips), skips.batch_of(step - 1, self._skips) + 1
        raise TrainingError(
            f"{what} NaN or inf after {count(step, 'step')}, so that state is not kept. The last "
            f"good one is of step {good}. Run the job again with --skip-batches "
            f"{skips.to_text((span,))}, or with a lower learning rate in the script. If they are "
            "meant, use --non-finite keep."
        )
