"""The control flow of `job.steps` and `job.epochs`: what is yielded, and how a loop ends."""

import contextlib
import logging
from collections.abc import Generator

from elastic.errors import TrainingError
from elastic.runtime.barrier import wait_for_ranks
from elastic.runtime.data.loaders.iterator_watch import WATCH
from elastic.runtime.data.source import DataSource
from elastic.runtime.grad.sync import check_interruptions
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop import step_batches
from elastic.runtime.loop.analysis.script_variables import check_variables
from elastic.runtime.loop.analysis.unsaved_iterators import UnsavedIterators
from elastic.runtime.loop.analysis.unsaved_objects import UnsavedObjects
from elastic.runtime.loop.step import LoopContext, Step
from elastic.runtime.loop.updates import UpdateDetector
from elastic.runtime.monitor.heartbeat import progress_reporter
from elastic.runtime.recovery.resume import ResumableLoops
from elastic.runtime.recovery.tracker import ProgressTracker, StepSettings
from elastic.runtime.review.loop_norms import LoopNorms
from elastic.snapshot.metadata import Finish

log = logging.getLogger(__name__)


class _Loop:
    """What a loop of steps and a loop of epochs have in common."""

    def __init__(self, mesh: JobMesh, loops: ResumableLoops, state: object) -> None:
        self.state = state
        self._mesh = mesh
        self._loops = loops
        self._tracker = ProgressTracker()
        self._is_stopped = False
        # What leaving the loop would mean now.
        self._finish = Finish.FOR_LAUNCH
        # The step that the script is in.
        self._step: Step | None = None
        self._updates = UpdateDetector(mesh, None)
        self._bare_models = mesh.backend.bare_models(mesh, state)
        # A `for` over it has ended early. The script may still go on with another.
        self._was_left = False

    def _start(self, settings: StepSettings, epochs: int | None = None) -> ProgressTracker:
        """Restores the state, and returns a tracker that stands where the loop goes on."""
        self._tracker = self._loops.start(settings, epochs=epochs)
        self._mesh.connect_planned()
        if self._tracker.keeps_state:
            self._updates = UpdateDetector(self._mesh, self.state)
            self._check_variables()
        return self._tracker

    def _check_variables(self, *, is_in_epoch: bool = False) -> None:
        for advice in check_variables(self.state, is_in_epoch=is_in_epoch):
            if self._loops.is_first_start:
                self._tracker.warn(advice)

    @property
    def _watched_state(self) -> object:
        """The state, on the rank that looks for what the script has left out of it."""
        is_watching = self._tracker.keeps_state and self._mesh.rank == 0
        return self.state if is_watching else None

    def _warn_of_unsaved(self, unsaved: UnsavedObjects, *, is_last: bool) -> None:
        for advice in unsaved.advice(is_last=is_last):
            self._tracker.warn(advice)

    def _run_steps(
        self, data: DataSource, total: int, epoch: int | None
    ) -> Generator[Step, None, None]:
        """Yields the steps that are left. The caller keeps the state of the last one."""
        tracker = self._tracker
        first = tracker.epoch_start
        unsaved = UnsavedObjects(self._watched_state)
        iterators = UnsavedIterators(self._watched_state)
        norms = self._mesh.backend.loop_norms(self._mesh, self.state)
        loop = LoopContext(
            range(tracker.step - first, total),
            save=tracker.save,
            stop=self._stop,
            is_replay=tracker.is_replay,
            skips=tracker.skips if epoch is None else (),
            check_finite=tracker.check_finite,
            epoch=epoch,
            first=first,
            left_out=() if epoch is None else tracker.skips,
        )
        with contextlib.closing(progress_reporter().loading(data.steps(loop))) as steps:
            for step in steps:
                if not loop.is_left_out(step.index):
                    tracker.begin_step(step.global_index)
                    yield from self._run_step(step, norms)
                    iterators.end_step()
                    tracker.note_step()
                tracker.step = step.global_index + 1
                is_last = step.index + 1 == total
                self._warn_of_unsaved(unsaved, is_last=is_last)
                if self._is_stopped or is_last:
                    return
                tracker.end_step()

    def _run_step(self, step: Step, norms: LoopNorms) -> Generator[Step, None, None]:
        self._updates.reset()
        self._step = step
        is_kept = self._tracker.keeps_state
        with (
            WATCH.in_step(self._mesh, index=step.index, state=self.state, is_kept=is_kept),
            step_batches.in_step(norms, self._bare_models),
        ):
            yield step
        self._step = None
        self._reenter()
        # Before the state is kept, for which the other ranks would be waited for.
        check_interruptions(self._mesh)
        self._bare_models.end_step()

    def _reenter(self) -> None:
        if self._was_left:
            self._was_left = False
            self._tracker.reenter()

    def _stop(self, is_for_good: bool) -> None:
        self._is_stopped = True
        if is_for_good:
            self._finish = Finish.FOR_GOOD

    def _count_left_step(self) -> None:
        """Counts the step that a `break` has left if it had trained, which it need not have."""
        if self._step and self._updates.has_changed():
            self._tracker.step = self._step.global_index + 1

    def _end(self, position: int) -> None:
        if self._is_stopped:
            self._wait_for_all_to_leave("step.stop()", position)
        self._tracker.end_loop(self._finish)

    def _end_by_break(self, position: int) -> None:
        """Ends the loop while Python closes an iterator, where an exception would reach nobody."""
        if not self._tracker.keeps_state:
            return
        try:
            check_interruptions(self._mesh)
            self._wait_for_all_to_leave("break", position)
            self._tracker.end_loop(self._finish, is_break=True)
        except Exception as error:
            # Python would print it as ignored. The traceback is for a fault of our own.
            log.debug("the loop cannot be ended at the break", exc_info=True)
            self._tracker.abandon(str(error))

    def _wait_for_all_to_leave(self, cause: str, position: int) -> None:
        """Waits for the other ranks, so that one which leaves alone hears why and does not hang."""
        mesh = self._mesh
        problem = (
            f"rank {mesh.rank} has left the loop by {cause}, and the others have not followed. "
            "Leave it at the same place on every rank, and broadcast the decision if one makes it"
        )
        # Long, since one rank may be validating or exporting first.
        wait_for_ranks(
            mesh,
            range(mesh.sizes.world_size),
            purpose=f"leave/{position}",
            problem=f"{problem}.",
            seconds=mesh.backend.timeout,
            on_delay=lambda: log.warning("%s. Until then it waits", problem),
        )


class StepLoop(_Loop):
    """A call of `job.steps` outside `job.epochs`."""

    def steps(self, data: DataSource, total: int) -> Generator[Step | None, None, None]:
        """Yields the steps that are left, and None to end one `for` early."""
        settings = StepSettings(data.kept_with(self.state), total, data.fields)
        tracker = self._start(settings)
        if tracker.finish is Finish.FOR_GOOD or tracker.step >= total:
            return
        if tracker.finish:
            # As the `break` did, this ends one `for`. The script may have another.
            yield None
        with tracker:
            tracker.begin(settings)
            yield from self._run_steps(data, total, epoch=None)
            self._end(tracker.step)

    def leave(self, is_break: bool) -> None:
        """Handles a `for` that has ended early, by `break` or by an exception."""
        if self._step is None:
            return
        self._was_left = True
        if is_break:
            self._count_left_step()
            self._end_by_break(self._step.index)
        else:
            self._tracker.abandon()


class EpochLoop(_Loop):
    """A call of `job.epochs`, and the calls of `job.steps` inside it.

    An epoch's last step is kept only together with the code after it. A restart that runs the
    validation again has therefore run a step too, and the script's variables are all set.
    """

    def __init__(self, mesh: JobMesh, loops: ResumableLoops, state: object) -> None:
        super().__init__(mesh, loops, state)
        # The epoch that the script is in.
        self.epoch: int | None = None
        # Whether this epoch has called `job.steps`, and has run all of its steps.
        self._has_steps = False
        self._has_all_steps = False
        self._has_checked_variables = False

    def epochs(self, total: int) -> Generator[int | None, None, None]:
        """Yields the epochs that are left, and None to end one `for` early."""
        settings = StepSettings(self.state)
        tracker = self._start(settings, epochs=total)
        if tracker.finish is Finish.FOR_GOOD or tracker.epoch >= total:
            return
        if tracker.finish:
            yield None
        with tracker:
            # Otherwise the state is loaded when the script reaches the step that it is of.
            if tracker.step == tracker.epoch_start:
                tracker.begin(settings)
            for epoch in range(tracker.epoch, total):
                yield from self._run_epoch(epoch)
                tracker.epoch = epoch + 1
                if self._is_stopped or tracker.epoch == total:
                    break
                tracker.end_epoch()
                tracker.epoch_start = tracker.step
            self._end(tracker.epoch)

    def _run_epoch(self, epoch: int) -> Generator[int, None, None]:
        self._has_steps = False
        self._has_all_steps = False
        self._step = None
        self._updates.reset()
        self.epoch = epoch
        unsaved = UnsavedObjects(self._watched_state)
        self._tracker.enter_epoch_code("before")
        try:
            yield epoch
        finally:
            self.epoch = None
        self._tracker.enter_epoch_code(None)
        self._reenter()
        self._warn_of_unsaved(unsaved, is_last=True)
        if not self._has_steps:
            self._tracker.begin(StepSettings(self.state))

    def steps(self, data: DataSource, total: int) -> Generator[Step | None, None, None]:
        """Yields the steps that are left of the present epoch."""
        epoch = self.epoch
        if self._has_steps or epoch is None:
            raise TrainingError(
                "each epoch of job.epochs has one loop of job.steps. Validate with job.evaluate, "
                "and give two phases an epoch each."
            )
        self._has_steps = True
        if self._tracker.keeps_state and not self._has_checked_variables:
            self._has_checked_variables = True
            self._check_variables(is_in_epoch=True)
        self._tracker.enter_epoch_code(None)
        self._tracker.begin(StepSettings(data.kept_with(self.state), total, data.fields))
        with contextlib.closing(self._run_steps(data, total, epoch)) as steps:
            for step in steps:
                yield step
                if self.epoch != epoch:
                    raise TrainingError(
                        f"these steps are of epoch {epoch}, which is over. Call job.steps in each "
                        "epoch."
                    )
        self._has_all_steps = True
        self._tracker.enter_epoch_code("after")

    def leave_steps(self, is_break: bool) -> None:
        """Handles a `for` over one epoch's steps that has ended early."""
        self._count_left_step()
        if is_break and self.epoch is not None:
            self._tracker.enter_epoch_code("after")

    def leave(self, is_break: bool) -> None:
        """Handles a `for` over the epochs that has ended early, by `break` or by an exception."""
        epoch = self.epoch
        self.epoch = None
        if epoch is None:
            return
        self._was_left = True
        tracker = self._tracker
        is_loaded = self._has_steps or tracker.step == tracker.epoch_start
        if not (is_break and is_loaded):
            tracker.abandon()
            return
        has_own_steps = not self._has_steps and self._updates.has_changed()
        if self._has_all_steps or self._is_stopped or has_own_steps:
            tracker.epoch = epoch + 1
        self._end_by_break(epoch)
