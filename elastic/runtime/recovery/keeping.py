"""Between the steps of a loop: the ranks meet, take snapshots, and stop for a planned change."""

import contextlib
import math
import time
from typing import NamedTuple

from elastic.checkpoint import collector
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.saving import Saving
from elastic.runtime.errors import TrainingError
from elastic.runtime.recovery.folder import Folder, Stamp, generators_slot, job_field
from elastic.runtime.recovery.generators import Generators
from elastic.runtime.recovery.glance import Glance
from elastic.runtime.recovery.pace import Pace
from elastic.runtime.recovery.parts import Name, Progress
from elastic.runtime.recovery.sigterm import Sigterm
from elastic.runtime.recovery.taking import Taker
from elastic.runtime.recovery.team import Team
from elastic.runtime.recovery.votes import Votes

# One may be a lost node, which a new generation deals with.
_FAILURES_IN_A_ROW = 3


class _Taken(NamedTuple):
    name: Name
    step: int
    time: float
    to_save: bool


class Keeping:
    def __init__(self, team: Team, state: object, start: Progress, sigterm: Sigterm) -> None:
        self._team, self._state, self._progress, self._sigterm = team, state, start, sigterm
        self._generators, self._pace = Generators(team.device), Pace(team.policy, start.step)
        # None where there are only checkpoints.
        self._taker = Taker(team.line, team.rank, team.nodes, team.peers) if team.line else None
        self._uncommitted: _Taken | None = None
        self._failures = self._plans = 0
        self._is_leaving = False
        self._met = start.step
        self._step_time = self._pause = self._meeting_cost = 0.0
        self._resumed = time.monotonic()
        self._saved = self._resumed - start.unsaved

    @property
    def all_leave(self) -> bool:
        """Once the workers are to stop: no node stays to hold the last snapshot."""
        return self._taker is not None and self._taker.all_leave

    def after(self, step: int, is_last: bool) -> bool:
        """`step` steps are done. Returns whether the workers are to stop here."""
        if step < self._pace.meeting and not is_last:
            return False
        self._step_time = (time.monotonic() - self._resumed) / max(step - self._met, 1)
        self._progress = self._progress._replace(step=step)
        try:
            with collector.paused():
                votes = self._keep(step, is_last)
        except CheckpointError as error:
            raise TrainingError(str(error)) from None
        self._pace.plan(step, votes.step_time, votes.snapshot_cost, -votes.meeting_cost)
        self._met, self._resumed = step, time.monotonic()
        return bool(votes.stop)

    def _keep(self, step: int, is_last: bool) -> Votes:
        team, pace, had_memory = self._team, self._pace, self._taker is not None
        is_due = is_last or step >= pace.snapshot
        must = is_last or (is_due and team.policy.snapshot_steps > 0)
        votes, glance = self._meet(looks=is_due, waits=must)
        ends = is_last or bool(votes.stop)
        to_save = bool(team.folder) and (step >= pace.checkpoint or bool(votes.overdue))
        if to_save and votes.saving:
            to_save = False
            team.say_once("a checkpoint takes longer than --checkpoint-every, so some come late")
        to_save |= bool(team.folder) and (is_last or bool(votes.leaving))

        latest = votes
        if self._taker and (ends or to_save) and (votes.pending or not is_due):
            latest, glance = self._meet(looks=True, waits=True)
        if self._taker and glance and not latest.pending:
            self._take(self._taker, glance, bool(latest.changed or latest.leaving), to_save)
            if ends:
                self._meet(looks=False, waits=True)
        if self._taker and ends and self._failures:
            self._give_up_on_memory("a copy could not be sent to another node")
        if team.folder and not self._taker and (ends or to_save or had_memory):
            self._save(team.folder, must_succeed=is_last)
        if to_save:
            pace.checkpoint_begun(step)
            self._saved = time.monotonic()
        return votes

    def _meet(self, looks: bool, waits: bool) -> tuple[Votes, Glance | None]:
        """Commits the last snapshot, if all of it is in place."""
        team, taker, taken = self._team, self._taker, self._uncommitted
        began = time.monotonic()
        mine = Votes()
        if team.line:
            times = {"step_time": self._step_time, "pause": self._pause}
            mine = Votes(**team.line.ask("status", waits=waits, **times))
        asked = time.monotonic()
        glance = None
        if taker and looks and not mine.pending:
            glance = Glance(self._state, team.rank, team.size)
        looked = time.monotonic()
        self._is_leaving = bool(mine.leaving or self._sigterm.has_come)
        votes = mine._replace(
            stop=mine.stop or self._sigterm.has_come,
            leaving=self._is_leaving,
            changed=bool(taker and glance and not taker.has_plan_for(glance)),
            saving=mine.saving or bool(taken and taken.to_save),
            overdue=began - self._saved >= (team.policy.checkpoint_seconds or math.inf),
            step_time=self._step_time,
            snapshot_cost=0 if mine.pending or not taken else self._pause + mine.snapshot_cost,
            meeting_cost=-self._meeting_cost,
        ).greatest(team.group)
        self._meeting_cost = time.monotonic() - looked + (0 if waits else asked - began)

        if taken and not votes.pending:
            self._uncommitted = None
            self._failures = self._failures + 1 if votes.failed else 0
            if votes.short:
                self._give_up_on_memory("a node is too short of memory for snapshots")
            elif self._failures >= _FAILURES_IN_A_ROW:
                self._give_up_on_memory("snapshots cannot be copied between the nodes")
            elif not votes.failed:
                team.commit(*taken)
        return votes, glance

    def _take(self, taker: Taker, glance: Glance, needs_plan: bool, to_save: bool) -> None:
        team, began = self._team, time.monotonic()
        if needs_plan:
            taker.agree(
                glance, team.agreement("take a snapshot"), self._is_leaving, team.policy.replicas
            )
            # A cost only of a state whose structure keeps changing.
            if (plans := self._plans + 1) <= 2:
                self._plans, began = plans, time.monotonic()
        unsaved = 0.0 if to_save else began - self._saved
        name, progress = team.next_name(), self._progress._replace(unsaved=unsaved)
        set_up = taker.take(glance, self._generators.dump(), name, progress, to_save)
        self._pause = glance.seconds + time.monotonic() - began - set_up
        self._uncommitted = _Taken(name, progress.step, time.time(), to_save)
        self._pace.snapshot_taken(progress.step)

    def _give_up_on_memory(self, why: str) -> None:
        team, self._taker = self._team, None
        if team.folder:
            team.say(f"{why}, so the workers write checkpoints to {team.folder.place} themselves")
        else:
            team.say(f"{why}, and there is no --checkpoint-dir, so later steps are kept nowhere")
            team.tell("unkept")

    def _save(self, folder: Folder, must_succeed: bool) -> None:
        team, progress, began = self._team, self._progress, time.monotonic()
        stamp, extras = Stamp.of(progress), generators_slot(self._generators.dump())
        try:
            if not team.from_rank_0("save a checkpoint", lambda: folder.lacks(progress)):
                return
            target = folder.at(stamp)
            Saving(self._state, target, team.ranks, extras=(job_field(progress), extras)).finish()
        except CheckpointError as error:
            if must_succeed:
                raise
            team.say(f"no checkpoint of step {progress.step}: {error}")
            return
        if team.rank == 0:
            team.tell("stored", step=progress.step, path=str(target))
            with contextlib.suppress(CheckpointError, OSError):
                folder.prune(stamp, team.policy.keep)
        self._pause = time.monotonic() - began
        # With no parts, so that older snapshots are dropped, and never taken for the newest state.
        team.commit(team.next_name(), progress.step, None, False)
