"""Starts each of a process's loops of `job.steps` and `job.epochs` where the job had got to.

A restart runs the script from its top. Loops that had finished yield nothing, and leave the state
that they ended with. The job's newest state is loaded when the script reaches the loop it is of.
"""

import functools
import logging
import weakref

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import deferred
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.errors import TrainingError
from elastic.runtime.backend import backend_plugins
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.recovery import resume_checks
from elastic.runtime.recovery.boundaries import Boundaries, boundary_of
from elastic.runtime.recovery.context import RecoveryContext, can_keep_state
from elastic.runtime.recovery.controller import SnapshotController
from elastic.runtime.recovery.restore import Restored
from elastic.runtime.recovery.resume_checks import LoopCall
from elastic.runtime.recovery.resume_point import ResumePoint, StateAhead
from elastic.runtime.recovery.run_id import find_run_id
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.runtime.recovery.tracker import ProgressTracker, SnapshotTracker, StepSettings
from elastic.snapshot import skips
from elastic.snapshot.client.frozen import FrozenWeights
from elastic.snapshot.metadata import Boundary, Finish, SnapshotId, TrainingProgress

log = logging.getLogger(__name__)


class ResumableLoops:
    """Counts a process's loops, and gives each a tracker."""

    def __init__(self, mesh: JobMesh, generation: int, timeout: float) -> None:
        self._mesh = mesh
        self._generation = generation
        self._timeout = timeout
        self._loops_begun = 0
        # Of the latest loop. It is weak, since the script may want to free that one's state.
        self._tracker: weakref.ref[SnapshotTracker] | None = None

    # These three are made at the first loop that has a state, since all ranks must take part.

    @functools.cached_property
    def _context(self) -> RecoveryContext:
        return RecoveryContext(self._mesh, self._generation, self._timeout)

    @functools.cached_property
    def _resume_point(self) -> ResumePoint:
        return ResumePoint(self._context)

    @functools.cached_property
    def _boundaries(self) -> Boundaries:
        return Boundaries(self._context)

    @functools.cached_property
    def run_id(self) -> str:
        has_trained = self._tracker is not None and self._context.has_trained
        return find_run_id(has_trained=has_trained)

    @property
    def is_first_start(self) -> bool:
        """Whether no earlier generation of this launch has trained."""
        return not (self._context.had_snapshot or self._context.had_stepped)

    def stop_watching(self) -> None:
        """Ends the code between two loops: what touches the state from now on prepares the next."""
        if self._tracker:
            self._boundaries.stop_watching()

    def end_set_up(self) -> None:
        """Ends set-up code that has run after the loop began. Every rank calls it."""
        if self._tracker:
            self._boundaries.end_set_up()

    def start(self, settings: StepSettings, *, epochs: int | None = None) -> ProgressTracker:
        """Returns a tracker that stands where this loop is to go on. Every rank calls it."""
        state = settings.state
        if state is None:
            return ProgressTracker("a state in job.steps")
        if not can_keep_state():
            return ProgressTracker()
        resume_checks.check_state_is_live(state)
        call = LoopCall(self._loops_begun, settings, epochs)
        self._loops_begun += 1
        earlier = self._tracker() if self._tracker else None
        if earlier:
            earlier.is_superseded = True
        try:
            resume_checks.check_same_on_all_ranks(self._context, call)
            self._boundaries.begin_loop(state)
            this_extra_state().begin_loop(state)
            return self._start(call)
        except CheckpointError as error:
            raise TrainingError(str(error)) from None

    def _start(self, call: LoopCall) -> SnapshotTracker:
        resume_point = self._resume_point
        state = call.settings.state
        restored = resume_point.load_if_reached(call)
        newest = resume_point.ahead.restored if resume_point.ahead else restored
        self._boundaries.resume_logs(newest, is_ahead=resume_point.ahead is not None)
        tracker = SnapshotTracker(
            self._context,
            state,
            loop=call.loop,
            boundaries=self._boundaries,
            prepare=functools.partial(self._prepare, call, restored),
        )
        self._tracker = weakref.ref(tracker)
        if resume_point.ahead:
            self._replay(call, tracker, resume_point.ahead)
            self._boundaries.begin_replay(call.loop)
            return tracker

        is_over = resume_point.is_over(restored, call)
        boundary = None
        if restored:
            tracker.move_to(restored.progress)
            tracker.finish = resume_point.finish_of(restored)
            if is_over or restored.progress.epoch:
                snapshot = self._copy_boundary(state, restored)
                boundary = boundary_of(state, restored.progress, snapshot)
        if is_over:
            log.debug("loop %d has nothing left to train", call.loop + 1)
            self._context.leave_loop()
            if boundary:
                self._boundaries.end_loop(call.loop, state, boundary)
                self._boundaries.begin_rerun(call.loop, boundary)
        else:
            tracker.epoch_boundary = boundary
        return tracker

    def _replay(self, call: LoopCall, tracker: SnapshotTracker, ahead: StateAhead) -> None:
        """Gives the code that follows the state which it ran on the first time."""
        context = self._context
        state = call.settings.state
        progress = ahead.restored.progress
        if context.agent:
            context.agent.skip_to_loop(progress.loop)

        def load_boundary() -> Boundary | None:
            return self._boundaries.replay(
                state,
                call.loop,
                ahead=ahead.restored,
                catalog=ahead.catalog,
                copy=functools.partial(self._copy_boundary, state),
            )

        if progress.loop == call.loop:
            tracker.move_to(progress)
            # The first epoch began with the state that the script has now.
            tracker.epoch_boundary = load_boundary() if progress.epoch else None
            return
        context.say_once(
            f"the job had got to loop {progress.loop + 1} of job.steps, so those before it are "
            "skipped"
        )
        tracker.finish = Finish.FOR_GOOD
        # An empty loop has left the state as it is.
        is_empty = self._resume_point.is_over(None, call)
        boundary = None if is_empty else load_boundary()
        if boundary:
            self._boundaries.of_loops.append(boundary)

    def _copy_boundary(self, state: object, loaded: Restored) -> SnapshotId | None:
        """Keeps a boundary that has just been loaded, since the nodes that had it may go."""
        context = self._context
        progress = loaded.progress._replace(is_boundary_copy=True)
        context.replica_check.begin(state, is_loaded=True)
        if loaded.checkpoint:
            source_folder = storage_path(loaded.checkpoint).parent
            if context.folder and str(source_folder) == str(context.folder.root):
                return None
            progress = progress._replace(run=context.run)
        frozen_weights = self._adopt_tensors(state, loaded)
        controller = SnapshotController(context, state, progress, frozen_weights=frozen_weights)
        controller.copy_boundary()
        return controller.machine.committed

    def _prepare(
        self, call: LoopCall, restored: Restored | None, settings: StepSettings
    ) -> tuple[TrainingProgress, FrozenWeights]:
        """Returns where a loop begins, having loaded its state if an epoch was under way."""
        call = call._replace(settings=settings)
        ahead = self._resume_point.ahead
        try:
            if ahead:
                restored = self._restore_inside_epoch(call, ahead.restored.progress.epoch)
            # No load is to come, and a step should not stall for a weight's first use.
            deferred.initialize_all()
            frozen_weights = self._adopt_tensors(settings.state, restored)
        except CheckpointError as error:
            raise TrainingError(str(error)) from None
        if restored:
            resume_checks.check_order(self._context, restored, settings.order)
        return self._first_progress(call, restored), frozen_weights

    def _first_progress(self, call: LoopCall, restored: Restored | None) -> TrainingProgress:
        context = self._context
        state = call.settings.state
        era = self._resume_point.era
        assert era is not None
        start = TrainingProgress(
            run=context.run,
            generation=context.generation,
            era=era,
            loop=call.loop,
            step=0,
            order=call.settings.order,
            epoch=None if call.epochs is None else 0,
            resumed_from=self._resume_point.resumed_from,
            script=context.script,
            exempt=context.finite_checker.exempt,
            peft=[model for plugin in backend_plugins() for model in plugin.peft_models(state)],
        )
        saved = restored.progress if restored else start
        skipped, too_late = skips.resume(
            skips.merge(saved.skipped), saved.step, context.config.skips
        )
        if too_late and saved.epoch is None:
            context.say(
                f"the batches {skips.to_text(too_late)} are in the state of step {saved.step} "
                "already. To go back before them, give --resume-from too"
            )
        return start._replace(
            step=saved.step,
            epoch=saved.epoch,
            epoch_start=saved.epoch_start,
            epoch_length=() if restored and restored.is_chosen else saved.epoch_length,
            unsaved=saved.unsaved,
            pending=saved.pending,
            skipped=skipped,
        )

    def _restore_inside_epoch(self, call: LoopCall, epoch: int | None) -> Restored:
        if not call.is_inside_epoch:
            raise TrainingError(
                f"the saved state is from the middle of epoch {epoch}, and the script has not "
                "called job.steps in that epoch. Run the script that saved it, or give this one "
                "another --checkpoint-dir."
            )
        resume_checks.check_same_on_all_ranks(self._context, call)
        self._boundaries.end_replay()
        restored = self._resume_point.load_if_reached(call)
        if restored is None or restored.progress.epoch != epoch:
            raise TrainingError(resume_checks.describe_unreadable(f"epoch {epoch}"))
        self._boundaries.resume_logs(restored, is_ahead=False)
        return restored

    def _adopt_tensors(self, state: object, restored: Restored | None) -> FrozenWeights:
        """Carries on which of a restored state's tensors may be infinite, and which are frozen."""
        context = self._context
        # The first format's checkpoints do not say which are exempt.
        if restored is None or restored.progress.exempt is None:
            context.finite_checker.begin(state, context.rank_sync("begin the loop"))
        else:
            context.finite_checker.exempt = list(restored.progress.exempt)
        frozen_weights = FrozenWeights()
        if restored and restored.progress.frozen:
            flat = FlatState(state, context.rank, context.size)
            frozen_weights.inherit(restored.progress.frozen, restored.frozen_keys, flat)
        return frozen_weights
