"""A process's `job.steps` loops: each begins where the job had got to, and keeps its state."""

import contextlib
import dataclasses
import os
import secrets
import signal
from collections.abc import Callable, Generator
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.phrases import count, listed
from elastic.runtime.course import Course
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.recovery.generators import Generators
from elastic.runtime.recovery.keeping import Keeping
from elastic.runtime.recovery.parts import Name, Progress
from elastic.runtime.recovery.restoring import Restored, Restoring
from elastic.runtime.recovery.sigterm import Sigterm
from elastic.runtime.recovery.team import Team, is_kept
from elastic.runtime.step import Step

_SHOWN = {"length": "the dataset's length", "total": "the number of steps"}

Steps = Generator[Step, None, None]


class Loops:
    def __init__(self, mesh: JobMesh, generation: int, timeout: float) -> None:
        self._mesh, self._generation, self._timeout = mesh, generation, timeout
        self._team: Team | None = None
        self._begun = 0
        self.run_id = os.environ.get("TORCHELASTIC_RUN_ID") or secrets.token_hex(8)
        # Known once the loop in which the job had been is reached.
        self._era: int | None = None

    def run(
        self,
        total: int,
        state: object,
        fields: dict[str, Any] | None,
        steps_of: Callable[[Course], Steps],
    ) -> Steps:
        if state is None or not is_kept():
            yield from steps_of(Course(range(total)))
            return
        _check_is_live(state)
        loop, self._begun = self._begun, self._begun + 1
        first, unsaved = 0, 0.0
        try:
            team = self._team = self._team or Team(self._mesh, self._generation, self._timeout)
            _check_alike(team, {"total": total, **(fields or {})})
        except CheckpointError as error:
            raise TrainingError(str(error)) from None
        if self._era is None:
            if (found := self._restore(team, state, loop, total)) and found.loop > loop:
                team.say_once(
                    f"the job had got to loop {found.loop + 1} of job.steps, so those before it "
                    "are skipped, and the state is restored only there"
                )
                team.tell("skip", to=found.loop)
                return
            if found and found.step < total:
                _tell_of_other_order(team, found.order, fields)
            first, unsaved = (found.step, found.unsaved) if found else (0, 0.0)
        if first >= total:
            team.leave_loop()
            return

        assert self._era is not None
        start = Progress(team.run, self._generation, self._era, loop, first, fields, unsaved)
        with (
            Sigterm() as sigterm,
            contextlib.closing(steps_of(Course(range(first, total)))) as steps,
        ):
            keeping = Keeping(team, state, start, sigterm)
            team.tell("begin")
            left_in = None
            try:
                for step in steps:
                    left_in = step.index
                    yield step
                    left_in = None
                    if keeping.after(step.index + 1, is_last=step.index + 1 == total):
                        _stop(team, sigterm, keeping.all_leave)
            finally:
                # One that was left long ago may be collected in the middle of another.
                if loop + 1 == self._begun:
                    team.leave_loop(left_in)

    def _restore(self, team: Team, state: object, loop: int, total: int) -> Progress | None:
        agreement, generation = team.agreement("restore the state"), self._generation
        restoring = Restoring(agreement, team.memory(), team.folder, generation, team.say_once)
        restored = restoring.restore(state, loop, Generators(team.device), team.first_digests)
        if restored and restored.progress.loop > loop:
            return restored.progress

        loss = restoring.describe_loss(team.had_snapshot)
        if restored is None and loss:
            where = f" in {team.folder.place}" if team.folder else ""
            raise TrainingError(
                f"{loss}, and there is no checkpoint{where} to fall back on. To ride out such a "
                "loss, raise --snapshot-replicas, or give a --checkpoint-dir that all nodes share."
            )
        if restoring.strays and team.folder:
            team.say(
                f"training starts at step 0, since job.steps resumes only from checkpoints that "
                f"it has written and named, and not from {listed(restoring.strays)} in "
                f"{team.folder.place}"
            )
        elif restored is None and team.had_stepped:
            team.say("no snapshot had been taken yet, so training starts again at step 0")
        elif restored:
            team.say(_announcement(restored, loss, restoring.committed[1], total))
        self._era = restoring.era_for(team.run, restored)
        committed = restoring.committed
        if restored and restored.checkpoint:
            # What is left in memory is of no more use, and is let go of.
            committed = Name(generation, 0), restored.progress.step
        team.tell(
            "restored",
            peers=team.peers,
            policy=dataclasses.asdict(team.policy),
            committed=committed,
            name=restored and restored.snapshot,
            step=restored and restored.progress.step,
            checkpoint=restored and restored.checkpoint,
        )
        return restored.progress if restored else None


def _check_is_live(state: object) -> None:
    for key, value in state.items() if isinstance(state, dict) else ():
        if isinstance(value, dict) and value.keys() == {"state", "param_groups"}:
            raise TrainingError(
                f"{key} is an optimizer's state_dict(), a copy that would not follow the "
                "training. Put the optimizer itself in the state."
            )


def _check_alike(team: Team, mine: dict[str, object]) -> None:
    first, *others = team.agreement("begin the loop").gather(lambda: mine)
    for rank, theirs in enumerate(others, 1):
        if name := next((it for it in first | theirs if first.get(it) != theirs.get(it)), None):
            raise TrainingError(
                f"{_SHOWN.get(name, name)} is {first.get(name)} on rank 0 and {theirs.get(name)} "
                f"on rank {rank}. Give job.steps the same on every rank: it deals out the data."
            )


def _announcement(restored: Restored, loss: str | None, committed: int, total: int) -> str:
    step, source = restored.progress.step, restored.checkpoint or "memory"
    if step >= total:
        return f"nothing is left to train: {source} has {count(step, 'step')} done"
    if loss and step < committed:
        return f"{loss}, so all ranks fall back to step {step}, from {source}"
    return f"resuming at step {step}, from {source}"


def _tell_of_other_order(
    team: Team, saved: dict[str, object] | None, now: dict[str, object] | None
) -> None:
    if saved and now and (names := [name for name in now if saved.get(name) != now[name]]):
        changes = [f"{_SHOWN.get(it, it)} was {saved.get(it)} and is {now[it]}" for it in names]
        effect = "some samples of this epoch will be repeated, and others skipped"
        if names == ["micro_batch"]:
            effect = "the steps have the same samples, but dropout differs"
        team.say(f"{listed(changes)}, so {effect}")


def _stop(team: Team, sigterm: Sigterm, all_leave: bool) -> None:
    """The code after the loop must not run, since the training is not over."""
    if team.line:
        # An exit that the agent has not asked for is a failure. It has the deadlines.
        team.line.socket.settimeout(None)
        answer = team.line.ask("park", is_signalled=sigterm.has_come, all_leave=all_leave)
        if not answer["is_released"]:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
    raise SystemExit(128 + signal.SIGTERM)
