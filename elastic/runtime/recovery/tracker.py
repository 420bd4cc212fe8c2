"""Where one loop of `job.steps` or `job.epochs` stands, and the keeping of its state as it goes."""

import contextlib
import functools
import signal
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, Self

from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.recovery.boundaries import Boundaries, boundary_of
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.controller import SnapshotController
from elastic.runtime.recovery.replays import HighWaterMark
from elastic.runtime.recovery.schedule import SaveRequests
from elastic.runtime.recovery.sigterm import DeferredSigterm
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.snapshot.client.frozen import FrozenWeights
from elastic.snapshot.metadata import Boundary, Finish, TrainingProgress
from elastic.snapshot.persist.run_files import CheckpointDirWatcher
from elastic.snapshot.skips import Skips, merge


class StepSettings(NamedTuple):
    """What one call of `job.steps` has been given."""

    # With whatever its data keeps there.
    state: object
    total: int | None = None
    order: dict[str, Any] | None = None


class ProgressTracker:
    """Only counts, for a loop that has no state or nowhere to keep it."""

    is_keeping = False

    def __init__(self, lack: str = "--checkpoint-dir") -> None:
        self._lack = lack
        # How many steps and epochs are done, and how many steps those epochs had.
        self.step = 0
        self.epoch = 0
        self.epoch_start = 0
        self.finish = Finish.NOT_YET
        self.skips: Skips = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        pass

    def begin(self, settings: StepSettings) -> None:
        """Before a loop's first step, and again in each epoch."""

    def save(self, keep: bool) -> None:
        _tell_of_useless_save(self._lack)

    def say(self, text: str) -> None:
        """Gives advice on keeping the state, once."""

    def is_replay(self, step: int) -> bool:
        return False

    def check_finite(self, step: int) -> None:
        pass

    def end_step(self) -> None:
        """For a planned change it raises `SystemExit`, as the next two do."""

    def end_epoch(self) -> None:
        pass

    def end_loop(self, finish: Finish, *, is_break: bool = False) -> None:
        pass

    def abandon(self, problem: str | None = None) -> None:
        """The script has left the loop in the middle of a step, which must not be kept."""

    def reenter(self) -> None:
        """The script goes on with a loop that it had left."""


class SnapshotTracker(ProgressTracker):
    """Keeps the state in snapshots and checkpoints."""

    is_keeping = True

    def __init__(
        self,
        state: object,
        loop: int,
        *,
        mesh: JobMesh,
        team: RecoveryContext,
        boundaries: Boundaries,
        prepare: Callable[[StepSettings], tuple[TrainingProgress, FrozenWeights]],
    ) -> None:
        """`prepare` loads the state if that is still to do, and says where the loop begins."""
        super().__init__()
        self._state = state
        self._loop = loop
        self._mesh = mesh
        self._team = team
        self._boundaries = boundaries
        self._prepare = prepare
        self.epoch_boundary: Boundary | None = None
        # Once a later loop has begun, this one no longer speaks to the agent.
        self.is_superseded = False
        self._contexts = contextlib.ExitStack()
        self._keeping: SnapshotController | None = None
        self._settings = StepSettings(state)
        self._is_inside = False

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.abandon(is_planned=kind is SystemExit)
        finally:
            self._contexts.__exit__(kind, error, traceback)

    def begin(self, settings: StepSettings) -> None:
        self._settings = settings
        this_extra_state().begin_steps(settings.state)
        if self._keeping is None:
            self._open(*self._prepare(settings))
        self._update(total=settings.total, order=settings.order)

    def _open(self, start: TrainingProgress, weights: FrozenWeights) -> None:
        team = self._team
        backend = self._mesh.backend
        self.step = start.step
        self.skips = merge(start.skipped)
        if start.epoch is not None:
            # In an epoch a skipped batch is a step that is left out, so no later number shifts.
            start = start._replace(skipped=())
        team.claim_folder(start)
        porter = CheckpointDirWatcher(team.folder) if team.folder and team.rank == 0 else None
        if porter:
            self._contexts.callback(porter.close)
        prefix = f"save/{team.generation}/{start.loop}"
        self._wishes = SaveRequests(backend.store, prefix, team.size, team.timeout, porter)
        self._replays = HighWaterMark(start.loop, team.reached, porter)
        self._sigterm = self._contexts.enter_context(DeferredSigterm())
        state = self._settings.state
        self._keeping = SnapshotController(team, state, start, weights, self._wishes, self._sigterm)
        self.reenter()

    def save(self, keep: bool) -> None:
        if self._team.folder:
            self._wishes.ask(keep)
        else:
            super().save(keep)

    def say(self, text: str) -> None:
        self._team.say_once(text)

    def is_replay(self, step: int) -> bool:
        return self._replays.is_replay(step)

    def check_finite(self, step: int) -> None:
        self._update().check_finite(step)

    def end_step(self) -> None:
        assert self._keeping is not None
        self._replays.note(self.step)
        if self._keeping.after(self.step):
            self._exit()

    def end_epoch(self) -> None:
        self._agree_on_step()
        self.epoch_start = self.step
        keeping = self._move_to_next_epoch()
        must_exit = keeping.after(self.step, is_boundary=True)
        self.epoch_boundary = boundary_of(self._state, keeping.progress, keeping.committed)
        if must_exit:
            self._exit()

    def end_loop(self, finish: Finish, *, is_break: bool = False) -> None:
        self._agree_on_step()
        keeping = self._update(finish=finish)
        if keeping.progress.epoch not in (None, self.epoch):
            self._move_to_next_epoch()
        # An exit could not leave the `break`, which Python runs while it closes an iterator.
        if keeping.after(self.step, is_last=True) and not is_break:
            self._exit()
        self._leave(left_in=None)
        if not self.is_superseded:
            boundary = boundary_of(self._state, keeping.progress, keeping.committed)
            self._boundaries.end_loop(self._loop, self._state, boundary, may_go_on=is_break)

    def _move_to_next_epoch(self) -> SnapshotController:
        self.epoch_boundary = None
        self._settings = StepSettings(self._state)
        return self._update(epoch=self.epoch, epoch_start=self.step, total=None)

    def abandon(self, problem: str | None = None, *, is_planned: bool = False) -> None:
        if not self._is_inside or self.is_superseded:
            return
        with contextlib.suppress(OSError):
            if problem:
                self._team.say(f"the state at the break is not kept: {problem}")
            elif self._wishes.wish and not is_planned:
                self._team.say(
                    f"step.save() has written nothing, since step {self.step} did not end"
                )
        self._leave(left_in=None if is_planned else self.step)
        self._boundaries.end_loop(self._loop, self._state, None)

    def reenter(self) -> None:
        if not self.is_superseded:
            self._boundaries.check_may_reopen()
            self._boundaries.reopen_loop()
        if self._keeping:
            self._update(finish=Finish.NOT_YET)
            self._is_inside = True
            if self._team.agent:
                self._team.agent.begin_loop()

    def _leave(self, left_in: int | None) -> None:
        assert self._keeping is not None
        self._is_inside = False
        self._keeping.close()
        this_extra_state().end_loop()
        self._team.leave_loop(left_in)

    def _agree_on_step(self) -> None:
        """After a `break`, a rank with nothing to update may not know that the step was done."""
        each = self._team.agreement("end the loop").gather(lambda: self.step)
        self.step = max(each)
        self._replays.note(self.step)

    def _update(self, **fields: Any) -> SnapshotController:
        assert self._keeping is not None
        boundaries = [*self._boundaries.of_loops, *filter(None, [self.epoch_boundary])]
        self._keeping.update(self._settings.state, boundaries=boundaries, **fields)
        return self._keeping

    def _exit(self) -> None:
        """The code after the loop must not run, since the training is not over."""
        assert self._keeping is not None
        if agent := self._team.agent:
            is_released = agent.wait_for_release(
                is_signalled=self._sigterm.has_come, all_leave=self._keeping.all_leave
            )
            if not is_released:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
        # Not `raise`: this tells the exit handlers that no rank is to be waited for.
        sys.exit(128 + signal.SIGTERM)


@functools.cache
def _tell_of_useless_save(lack: str) -> None:
    print(f"[elastic] step.save() does nothing without {lack}", file=sys.stderr)
