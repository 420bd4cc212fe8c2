"""Follows one loop of `job.steps` or `job.epochs`, and has its state kept as it goes."""

import contextlib
import functools
import logging
import signal
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn, Self

from elastic.runtime.monitor import progress_page
from elastic.runtime.monitor.heartbeat import progress_reporter
from elastic.runtime.recovery.append_journal import Place
from elastic.runtime.recovery.boundaries import Boundaries, boundary_of
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.controller import SnapshotController
from elastic.runtime.recovery.epoch_length import EpochLength, check_epoch_length
from elastic.runtime.recovery.sigterm import DeferredSigterm
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.snapshot import skips
from elastic.snapshot.client.frozen import FrozenWeights
from elastic.snapshot.metadata import Boundary, Finish, TrainingProgress
from elastic.snapshot.persist.run_files import CheckpointDirWatcher, Mark

log = logging.getLogger(__name__)


class StepSettings(NamedTuple):
    """What one call of `job.steps` has been given."""

    # With whatever its data keeps there.
    state: object
    total: int | None = None
    # What decides the order of the data, such as its length and the global batch.
    order: dict[str, Any] | None = None


class ProgressTracker:
    """Only counts, for a loop that has no state or nowhere to keep it."""

    keeps_state = False

    def __init__(self, missing: str = "--checkpoint-dir") -> None:
        """`missing` is what `step.save()` would need."""
        self._missing = missing
        # How many steps and epochs are done, and how many steps those epochs had.
        self.step = 0
        self.epoch = 0
        self.epoch_start = 0
        self.finish = Finish.NOT_YET
        self.skips: skips.Skips = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        pass

    def move_to(self, progress: TrainingProgress) -> None:
        """Goes on from a saved state's step and epoch."""
        self.step = progress.step
        self.epoch = progress.epoch or 0
        self.epoch_start = progress.epoch_start

    def begin(self, settings: StepSettings) -> None:
        """Prepares for a loop's first step, and again for each epoch's."""

    def save(self, keep: bool) -> None:
        """Asks for a checkpoint of the present step."""
        _warn_of_useless_save(self._missing)

    def warn(self, text: str) -> None:
        """Gives advice on keeping the state, once."""

    def is_replay(self, step: int) -> bool:
        """Returns whether the job had finished that step before."""
        return False

    def check_finite(self, step: int) -> None:
        """Refuses a state with NaN or inf."""

    def begin_step(self, step: int) -> None:
        """Notes that the script is about to run that step."""

    def note_step(self) -> None:
        """Notes what a step that has run has done to the script's metrics."""

    def end_step(self) -> None:
        """Keeps the state if that is due. For a planned change it raises `SystemExit`."""

    def end_epoch(self) -> None:
        """Keeps the state that the next epoch begins with. It may raise `SystemExit` too."""

    def end_loop(self, finish: Finish, *, is_break: bool = False) -> None:
        """Writes the last checkpoint. Unless it `is_break`, it may raise `SystemExit` too."""

    def abandon(self, problem: str | None = None) -> None:
        """Leaves the loop in the middle of a step, which must not be kept."""

    def reenter(self) -> None:
        """Goes on with a loop that the script had left."""

    def enter_epoch_code(self, part: Literal["before", "after"] | None) -> None:
        """Notes that the script runs the code before or after an epoch's steps, or neither."""


class HighWaterMark:
    """The furthest step that any rank of the job has ever finished, for `step.is_replay`."""

    def __init__(self, loop: int, reached: Mark, watcher: CheckpointDirWatcher | None) -> None:
        self._loop = loop
        self._reached = reached
        self._watcher = watcher
        # It is written to storage only for a script that asks.
        self._was_asked = False
        self.note(0)

    def is_replay(self, index: int) -> bool:
        self._was_asked = True
        return (self._loop, index) < self._reached

    def note(self, steps_done: int) -> None:
        """Puts the mark on the progress page, where the agent finds it when the worker dies."""
        loop, step = max((self._loop, steps_done), self._reached)
        progress_reporter().note_reached(loop * progress_page.STEPS_IN_A_LOOP + step)
        if self._watcher and self._was_asked:
            self._watcher.mark = loop, step


class SnapshotTracker(ProgressTracker):
    """Keeps the state in snapshots and checkpoints."""

    keeps_state = True
    # These are there from the first `begin` on.
    _controller: SnapshotController
    _mark: HighWaterMark

    def __init__(
        self,
        context: RecoveryContext,
        state: object,
        *,
        loop: int,
        boundaries: Boundaries,
        prepare: Callable[[StepSettings], tuple[TrainingProgress, FrozenWeights]],
    ) -> None:
        """`prepare` loads the state if that is still to do, and says where the loop begins."""
        super().__init__()
        # The state with which the present epoch began.
        self.epoch_boundary: Boundary | None = None
        # Once a later loop has begun, this one no longer speaks to the agent.
        self.is_superseded = False
        self._context = context
        self._state = state
        self._loop = loop
        self._boundaries = boundaries
        self._prepare = prepare
        self._sigterm = DeferredSigterm()
        self._exit_stack = contextlib.ExitStack()
        self._has_begun = False
        self._is_inside = False

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        try:
            self.abandon(is_planned=kind is SystemExit)
        finally:
            self._exit_stack.__exit__(kind, *details)

    def begin(self, settings: StepSettings) -> None:
        this_extra_state().begin_steps(settings.state)
        if not self._has_begun:
            self._open(settings)
        self._controller.state = settings.state
        self._check_epoch_length(settings)
        self._update_progress(total=settings.total, order=settings.order)

    def _check_epoch_length(self, settings: StepSettings) -> None:
        progress = self._controller.machine.progress
        if progress.epoch is None or settings.total is None:
            return
        context = self._context
        length = EpochLength(
            total=settings.total, order=settings.order, world_size=context.size, run=context.run
        )
        if progress.epoch_length:
            check_epoch_length(EpochLength(*progress.epoch_length), length, self.step)
        self._update_progress(epoch_length=list(length))

    def _open(self, settings: StepSettings) -> None:
        context = self._context
        start, frozen_weights = self._prepare(settings)
        self.step = start.step
        self.skips = skips.merge(start.skipped)
        if start.epoch is not None:
            # In an epoch a skipped batch is a step that is left out, so no later number shifts.
            start = start._replace(skipped=())
        context.claim_folder(start)
        watcher = None
        if context.folder and context.rank == 0:
            watcher = CheckpointDirWatcher(context.folder)
            self._exit_stack.callback(watcher.close)
        self._mark = HighWaterMark(start.loop, context.reached, watcher)
        self._exit_stack.enter_context(self._sigterm)
        self._controller = SnapshotController(
            context,
            settings.state,
            start,
            frozen_weights=frozen_weights,
            sigterm=self._sigterm,
            watcher=watcher,
        )
        self._has_begun = True
        self.reenter()

    def save(self, keep: bool) -> None:
        if self._context.folder:
            self._controller.machine.request_save(keep=keep)
        else:
            super().save(keep)

    def warn(self, text: str) -> None:
        self._context.say_once(text)

    def is_replay(self, step: int) -> bool:
        return self._mark.is_replay(step)

    def check_finite(self, step: int) -> None:
        self._update_progress()
        self._controller.check_finite(step)

    def begin_step(self, step: int) -> None:
        place = Place(f"step {step} of loop {self._loop}", is_step=True)
        self._boundaries.appends.begin_step(place)

    def note_step(self) -> None:
        self._boundaries.appends.end_step()
        this_extra_state().end_step(self._context.group)

    def end_step(self) -> None:
        self._mark.note(self.step)
        must_stop = self._controller.end_step(self.step)
        if must_stop:
            self._exit_worker()

    def end_epoch(self) -> None:
        self._agree_on_step()
        self.epoch_start = self.step
        self._move_to_next_epoch()
        must_stop = self._controller.end_step(self.step, is_boundary=True)
        self.epoch_boundary = self._latest_boundary()
        if must_stop:
            self._exit_worker()

    def end_loop(self, finish: Finish, *, is_break: bool = False) -> None:
        self._agree_on_step()
        self._update_progress(finish=finish)
        if self._controller.machine.progress.epoch not in (None, self.epoch):
            self._move_to_next_epoch()
        must_stop = self._controller.end_step(self.step, is_last=True)
        # An exit could not leave the `break`, which Python runs while it closes an iterator.
        if must_stop and not is_break:
            self._exit_worker()
        self._leave(left_in=None)
        if not self.is_superseded:
            boundary = self._latest_boundary()
            self._boundaries.end_loop(self._loop, self._state, boundary, may_go_on=is_break)

    def abandon(self, problem: str | None = None, *, is_planned: bool = False) -> None:
        if not self._is_inside or self.is_superseded:
            return
        try:
            if problem:
                self._context.say(f"the state at the break is not kept: {problem}")
            elif self._controller.machine.save_request and not is_planned:
                self._context.say(
                    f"step.save() has written nothing, since step {self.step} did not end"
                )
        except OSError as error:
            log.debug("the agent is gone: %s", error)
        self._leave(left_in=None if is_planned else self.step)
        self._boundaries.end_loop(self._loop, self._state, None)

    def reenter(self) -> None:
        if not self.is_superseded:
            self._boundaries.check_may_reopen()
            self._boundaries.reopen_loop()
        if not self._has_begun:
            return
        self._update_progress(finish=Finish.NOT_YET)
        self._is_inside = True
        if self._context.agent:
            self._context.agent.begin_loop()

    def enter_epoch_code(self, part: Literal["before", "after"] | None) -> None:
        if part is None:
            self._boundaries.appends.end()
            return
        place = Place(f"{part} the steps of epoch {self.epoch} in loop {self._loop}")
        # A state from the middle of an epoch is loaded only after the code before its steps.
        self._boundaries.appends.begin(place, had_finished=not self._has_begun)

    def _leave(self, left_in: int | None) -> None:
        self._is_inside = False
        self._controller.wait_for_check()
        this_extra_state().end_loop()
        self._context.leave_loop(left_in)

    def _move_to_next_epoch(self) -> None:
        self.epoch_boundary = None
        # Without what the last epoch's data kept there.
        self._controller.state = self._state
        self._update_progress(epoch=self.epoch, epoch_start=self.step, total=None)

    def _latest_boundary(self) -> Boundary:
        machine = self._controller.machine
        return boundary_of(self._state, machine.progress, machine.committed)

    def _agree_on_step(self) -> None:
        """Takes the furthest rank's step, since at a `break` one may have had nothing to update."""
        each = self._context.rank_sync("end the loop").gather(lambda: self.step)
        self.step = max(each)
        self._mark.note(self.step)

    def _update_progress(self, **fields: Any) -> None:
        """Sets fields of the `TrainingProgress` that later snapshots have, and its boundaries."""
        boundaries = list(self._boundaries.of_loops)
        if self.epoch_boundary:
            boundaries.append(self.epoch_boundary)
        machine = self._controller.machine
        machine.progress = machine.progress._replace(boundaries=boundaries, **fields)

    def _exit_worker(self) -> NoReturn:
        """Exits once the agent allows it. The code after the loop must not run yet."""
        agent = self._context.agent
        if agent:
            is_released = agent.wait_for_release(
                is_signalled=self._sigterm.is_received, all_leave=self._controller.all_leave
            )
            if not is_released:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
        # Not `raise`: this tells the exit handlers that no rank is to be waited for.
        sys.exit(128 + signal.SIGTERM)


@functools.cache
def _warn_of_useless_save(missing: str) -> None:
    print(f"[elastic] step.save() does nothing without {missing}", file=sys.stderr)
