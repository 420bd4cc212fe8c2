"""A process's `job.steps` loops: each begins where the job had got to, and keeps its state."""

import contextlib
import dataclasses
import functools
import importlib
import signal
import sys
from collections.abc import Callable, Generator
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.phrases import count, listed
from elastic.runtime.course import Course
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.recovery.frozen import FrozenWeights
from elastic.runtime.recovery.generators import Generators
from elastic.runtime.recovery.glance import Glance
from elastic.runtime.recovery.keeping import Keeping
from elastic.runtime.recovery.parts import Name, Progress
from elastic.runtime.recovery.replays import Replays
from elastic.runtime.recovery.restoring import Restored, Restoring
from elastic.runtime.recovery.run_files import Porter, read_mark
from elastic.runtime.recovery.run_id import find_run_id
from elastic.runtime.recovery.sigterm import Sigterm
from elastic.runtime.recovery.team import Team, is_kept
from elastic.runtime.recovery.wishes import Wishes
from elastic.runtime.skips import joined, resumed, shown
from elastic.runtime.step import Step

_SHOWN = {"length": "the dataset's length", "total": "the number of steps"}

Steps = Generator[Step, None, None]


class Loops:
    def __init__(self, mesh: JobMesh, generation: int, timeout: float) -> None:
        self._mesh, self._generation, self._timeout = mesh, generation, timeout
        self._team: Team | None = None
        self._begun = 0
        # Known once the loop in which the job had been is reached.
        self._era: int | None = None
        self._said: set[str] = set()
        # The last `--resume-from` that the state follows from, even if the flag has been dropped.
        self._resumed_from: str | None = None

    @functools.cached_property
    def run_id(self) -> str:
        return find_run_id()

    def run(
        self,
        total: int,
        state: object,
        fields: dict[str, Any] | None,
        steps_of: Callable[[Course], Steps],
    ) -> Steps:
        if state is None or not is_kept():
            lack = "a state in job.steps" if state is None else "--checkpoint-dir"
            yield from steps_of(Course(range(total), lambda _: self._cannot_save(lack)))
            return
        _check_is_live(state)
        loop, self._begun = self._begun, self._begun + 1
        try:
            team = self._team = self._team or Team(self._mesh, self._generation, self._timeout)
            _check_alike(team, {"total": total, **(fields or {})})
        except CheckpointError as error:
            raise TrainingError(str(error)) from None
        restored = self._restore(team, state, loop, total) if self._era is None else None
        if restored and restored.progress.loop > loop:
            team.say_once(
                f"the job had got to loop {restored.progress.loop + 1} of job.steps, so those "
                "before it are skipped, and the state is restored only there"
            )
            team.tell("skip", to=restored.progress.loop)
            return
        if (restored.progress.step if restored else 0) >= total:
            team.leave_loop()
            return

        assert self._era is not None
        fresh = Progress(team.run, self._generation, self._era, loop, 0, fields)
        fresh = fresh._replace(resumed_from=self._resumed_from)
        start, weights = _begin(team, state, fresh, restored)
        yield from self._train(team, state, start, weights, total, steps_of)

    def _train(
        self,
        team: Team,
        state: object,
        start: Progress,
        weights: FrozenWeights,
        total: int,
        steps_of: Callable[[Course], Steps],
    ) -> Steps:
        with contextlib.ExitStack() as stack:
            porter = Porter(team.folder.place) if team.folder and team.rank == 0 else None
            if porter:
                stack.callback(porter.close)
            prefix = f"save/{team.generation}/{start.loop}"
            wishes = Wishes(self._mesh.trainer.store, prefix, team.size, self._timeout, porter)
            replays = Replays(start.loop, team.reached, porter)
            save = wishes.ask if team.folder else lambda _: self._cannot_save("--checkpoint-dir")
            sigterm = stack.enter_context(Sigterm())
            keeping = Keeping(team, state, start, weights, wishes, sigterm)
            indices, skips = range(start.step, total), joined(start.skipped)
            course = Course(indices, save, replays.is_replay, skips, keeping.check_finite)
            steps = stack.enter_context(contextlib.closing(steps_of(course)))
            team.tell("begin")
            left_in = None
            try:
                for step in steps:
                    left_in = step.index
                    yield step
                    left_in = None
                    replays.note(step.index + 1)
                    if keeping.after(step.index + 1, is_last=step.index + 1 == total):
                        _stop(team, sigterm, keeping.all_leave)
            finally:
                # One that was left long ago may be collected in the middle of another.
                if start.loop + 1 == self._begun:
                    keeping.close()
                    if wishes.wish and left_in is not None:
                        _tell_of_lost_wish(team, left_in)
                    team.leave_loop(left_in)

    def _cannot_save(self, lack: str) -> None:
        if lack not in self._said:
            self._said.add(lack)
            print(f"[elastic] step.save() does nothing without {lack}", file=sys.stderr)

    def _restore(self, team: Team, state: object, loop: int, total: int) -> Restored | None:
        agreement, generation = team.agreement("restore the state"), self._generation
        wanted = team.policy.resume_from
        restoring = Restoring(
            agreement, team.memory(), team.folder, generation, team.say_once, wanted
        )
        restored = restoring.restore(state, loop, Generators(team.device), team.first_digests)
        if restored and restored.progress.loop > loop:
            return restored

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
            if wanted and not restored.is_chosen and restored.progress.run != team.run:
                team.say(
                    f"--resume-from {wanted} has been obeyed already. To go back once more, put "
                    "@ and a new number at its end"
                )
        if (folder := team.folder) and not (restored and restored.snapshot):
            stored = team.from_rank_0("restore the state", lambda: read_mark(folder.place))
            team.reached = max(team.reached, restoring.newest_stored, (stored[0], stored[1]))
        self._era = restoring.era_for(team.run, restored)
        self._resumed_from = wanted or (restored.progress.resumed_from if restored else None)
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
            owed=restored and restored.snapshot and team.owed(restored.snapshot),
        )
        return restored


def _begin(
    team: Team, state: object, fresh: Progress, restored: Restored | None
) -> tuple[Progress, FrozenWeights]:
    """What a loop takes over from the state that it has restored."""
    found, weights = restored.progress if restored else fresh, FrozenWeights()
    _tell_of_other_order(team, found.order, fresh.order)
    skips, late = resumed(joined(found.skipped), found.step, team.policy.skips)
    if late:
        team.say(
            f"the batches {shown(late)} are in the state of step {found.step} already. To go "
            "back before them, give --resume-from too"
        )
    try:
        if found.exempt is None:
            team.guard.begin(state, team.agreement("begin the loop"))
        else:
            team.guard.exempt = list(found.exempt)
        if restored and found.frozen:
            weights.inherit(found.frozen, restored.frozen_keys, Glance(state, team.rank, team.size))
    except CheckpointError as error:
        raise TrainingError(str(error)) from None
    start = fresh._replace(
        step=found.step,
        unsaved=found.unsaved,
        skipped=skips,
        exempt=team.guard.exempt,
        peft=_peft_models(state),
    )
    return start, weights


def _peft_models(state: object) -> Any:
    if "peft" not in sys.modules:
        return ()
    return importlib.import_module("elastic.frameworks.hugging_face.peft_configs").described(state)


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
    if restored.is_chosen:
        return f"going back to step {step}, from {source}, as --resume-from says"
    if loss and step < committed:
        return f"{loss}, so all ranks fall back to step {step}, from {source}"
    return f"resuming at step {step}, from {source}"


def _tell_of_other_order(
    team: Team, saved: dict[str, object] | None, now: dict[str, object] | None
) -> None:
    if saved and now and (names := [name for name in now if saved.get(name) != now[name]]):
        changes = [f"{_SHOWN.get(it, it)} was {saved.get(it)} and is {now[it]}" for it in names]
        effect = "some samples of this epoch will be repeated, and others skipped"
        if "shards" in saved and "shards" in now:
            if "shards" in names:
                return  # The stream refuses that.
            effect = "the stream goes on from where it was, in other batches"
        elif names == ["micro_batch"]:
            effect = "the steps have the same samples, but dropout differs"
        team.say(f"{listed(changes)}, so {effect}")


def _tell_of_lost_wish(team: Team, step: int) -> None:
    """A `break` cannot be told from an exception, which may leave half a step on one rank."""
    with contextlib.suppress(OSError):
        team.say(
            f"step.save() has written nothing, since the loop was left before step {step} had "
            "ended. Leave it at the start of the next step"
        )


def _stop(team: Team, sigterm: Sigterm, all_leave: bool) -> None:
    """The code after the loop must not run, since the training is not over."""
    if team.line:
        # An exit that the agent has not asked for is a failure. It has the deadlines.
        team.line.socket.settimeout(None)
        answer = team.line.ask("park", is_signalled=sigterm.has_come, all_leave=all_leave)
        if not answer["is_released"]:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
    # Not `raise`: this tells the exit handlers that no rank is to be waited for.
    sys.exit(128 + signal.SIGTERM)
