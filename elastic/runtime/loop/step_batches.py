"""`step.batches`, for a script that runs its forward and backward passes itself.

In one process the gradients of a step's micro-batches add up, each times whatever the script has
multiplied its loss by. Ranks average theirs instead. So each backward pass is multiplied by the
number of data ranks, and a padding micro-batch's by zero, and `len()` is that of one process.
"""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

from elastic.errors import TrainingError
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.sampler import LoadedMicroBatch
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.analysis.criterion_state import CriterionWatch
from elastic.runtime.loop.analysis.partial_values import OwnSums
from elastic.runtime.recovery.state.metrics import uncounted_by_metrics
from elastic.runtime.review.bare_models import BareModels
from elastic.runtime.review.forward_changes import is_thorough
from elastic.runtime.review.loop_norms import LoopNorms
from elastic.runtime.review.operations import raise_any, values_kept
from elastic.runtime.review.spectral_norms import PowerIterations, counting_calls

_NO_BACKWARD = (
    "a loop over step.batches updates {} and has no backward pass, so they would depend on the "
    "job's size. Put the model in eval mode for that loop. To recompute statistics, run every rank "
    "over the same batches of a loader of your own."
)


class StepBatches:
    """Iterates over this rank's micro-batches, and scales the script's backward passes."""

    # Of the step that is under way, once the script has asked for them.
    current: "StepBatches | None" = None
    # Of the loop over it that is running.
    _sums: OwnSums

    def __init__(
        self,
        mesh: JobMesh,
        micro_batches: list[LoadedMicroBatch],
        *,
        global_count: int,
        earlier_steps: int,
    ) -> None:
        """`global_count` counts all ranks' micro-batches together, without padding.

        `earlier_steps` counts those that this process has run of the same loop.
        """
        self._earlier_steps = earlier_steps
        self._mesh = mesh
        self._micro_batches = micro_batches
        self._global_count = global_count
        self._is_divided = mesh.data_size > 1 and global_count > 1
        # The micro-batch that the script is working on.
        self._running: LoadedMicroBatch | None = None
        self._backward_passes = 0
        # The script has iterated once without a backward pass.
        self._was_only_read = False
        # The script's last loop has trained on some of its micro-batches, and left the others.
        self._was_cut_short = False
        self._is_in_backward = False
        # Of the backward pass that is running.
        self.scale = 1.0

    def __len__(self) -> int:
        return self._global_count

    def __iter__(self) -> Iterator[Any]:
        passes_before = self._backward_passes
        norms = LoopNorms.of_step(self._mesh)
        norms.expect_own_passes()
        self._sums = OwnSums(self._mesh, norms.models())
        norms.statistics.begin()
        try:
            iterations = yield from self._plan_power_iterations(norms)
            with iterations.active() if iterations else contextlib.nullcontext():
                yield from self._run_micro_batches(norms, iterations)
        except GeneratorExit:
            # Python is closing this generator, so an error would reach nobody.
            has_trained = self._backward_passes > passes_before
            if self._is_divided and (has_trained or norms.statistics.have_changed()):
                self._was_cut_short = True
            raise
        finally:
            self._was_only_read |= self._backward_passes == passes_before

        # Without a backward pass, this may be the only rank that looks at its batches.
        if self._backward_passes > passes_before:
            self._was_cut_short = False
            if BareModels.current and self._mesh.data_size > 1:
                BareModels.current.after_own_passes()
            norms.statistics.merge(rounds=len(self._micro_batches))
            if iterations:
                iterations.share_last_vectors()
                raise_any(self._mesh, iterations.problem)
        elif self._is_divided and norms.statistics.have_changed():
            raise TrainingError(_NO_BACKWARD.format("batch norm's running statistics"))
        elif iterations and iterations.called_norms:
            raise TrainingError(_NO_BACKWARD.format("spectral norm's vectors"))

    def _plan_power_iterations(
        self, norms: LoopNorms
    ) -> Generator[Any, None, PowerIterations | None]:
        """Counts the calls of any spectral norms, by giving the script a padding micro-batch."""
        spectral_norms = norms.spectral_norms() if self._is_divided else []
        if not spectral_norms:
            return None
        batch, spec = self._micro_batches[0]
        # The script may change its batch in place.
        padding = LoadedMicroBatch(copy.deepcopy(batch), spec._replace(is_padding=True))
        vectors = [vector for norm in spectral_norms for vector in norm.vectors()]
        with (
            values_kept(self._mesh, norms.operations, vectors),
            counting_calls(spectral_norms, iterations=1) as calls,
        ):
            yield from self._run(padding, norms, number=0)
        expected = Counter({norm: calls[norm] for norm in spectral_norms})
        return PowerIterations(self._mesh, norms.operations, expected)

    def _run_micro_batches(
        self, norms: LoopNorms, iterations: PowerIterations | None
    ) -> Iterator[Any]:
        criterion = None
        if self._is_divided and is_thorough(self._earlier_steps):
            criterion = CriterionWatch(is_first_step=self._earlier_steps == 0)
        for number, micro_batch in enumerate(self._micro_batches):
            if iterations:
                iterations.begin_micro_batch(micro_batch.spec.is_padding)
            yield from self._run(micro_batch, norms, number=number)
            if criterion:
                criterion.check()

    def _run(self, loaded: LoadedMicroBatch, norms: LoopNorms, *, number: int) -> Iterator[Any]:
        """Yields one batch to the script."""
        self._running = loaded
        try:
            with (
                norms.statistics.recording(number, is_padding=loaded.spec.is_padding),
                host_seeded(loaded.spec.seed),
                uncounted_by_metrics(loaded.spec.is_padding),
                self._sums.uncounted(loaded.spec.is_padding),
                self._mesh.backend.own_pass(self._mesh, loaded) as batch,
            ):
                yield batch
        finally:
            self._running = None

    def __getitem__(self, index: int) -> Any:
        if self._global_count > 1:
            self._refuse("takes a micro-batch out of step.batches by its number")
        return list(self)[index]

    @property
    def is_in_last_micro_batch(self) -> bool:
        return self._running is self._micro_batches[-1]

    @property
    def has_more_micro_batches(self) -> bool:
        return self._running is not None and not self.is_in_last_micro_batch

    def check_may_step(self) -> None:
        """Refuses an optimizer step before the loop over the micro-batches has run to its end."""
        if self._was_cut_short:
            raise TrainingError(
                "the optimizer steps after a loop over step.batches that was left early. Each rank "
                "has run other micro-batches, so the result would depend on the job's size. Let "
                "that loop finish. To drop a step, discard its gradients and do not step."
            )
        if self._global_count > 1 and self._running is not None:
            raise TrainingError(
                "the optimizer steps inside the loop over step.batches, whose micro-batches run "
                "on several ranks at once. Step it after that loop. For a step after each of the "
                "loader's batches, leave global_batch= out."
            )

    @contextlib.contextmanager
    def backward(self) -> Iterator[float]:
        """Wraps a backward pass of the script's, and yields what to multiply its loss by."""
        # One inside another, as of activation checkpointing, gets gradients that are scaled.
        if self._is_in_backward:
            yield 1.0
            return
        self.scale = self._scale()
        try:
            with self.unscaled():
                yield self.scale
        finally:
            self.scale = 1.0

    @contextlib.contextmanager
    def unscaled(self) -> Iterator[None]:
        """Leaves the backward passes inside it as they are."""
        was_in_backward = self._is_in_backward
        self._is_in_backward = True
        try:
            yield
        finally:
            self._is_in_backward = was_in_backward

    def _scale(self) -> float:
        """Returns what to multiply the loss by, for a backward pass that begins now."""
        if self._global_count > 1 and self._was_only_read:
            self._refuse("has gone through step.batches once before it calls backward")
        micro_batch = self._micro_batches[0] if self._global_count == 1 else self._running
        if micro_batch is None:
            # A loss of no micro-batch, such as a penalty, is the same on all ranks.
            return 1.0
        self._backward_passes += 1
        if micro_batch.spec.is_padding:
            return 0.0
        return float(self._mesh.data_size)

    def _refuse(self, what: str) -> NoReturn:
        raise TrainingError(
            f"the script {what}. A rank has only some of the step's {self._global_count} "
            "micro-batches, so the result would depend on the job's size. Run each one's forward "
            "and backward pass inside one `for batch in step.batches`, or use "
            "step.forward_backward, whose weight= averages by tokens."
        )


@contextlib.contextmanager
def in_step(norms: LoopNorms, bare_models: BareModels) -> Iterator[None]:
    """Wraps the script's code for one step, beyond which no backward pass is scaled."""
    StepBatches.current = None
    LoopNorms.current = norms
    BareModels.current = bare_models
    try:
        yield
    finally:
        StepBatches.current = None
        LoopNorms.current = None
        BareModels.current = None


def backward_scale() -> contextlib.AbstractContextManager[float]:
    """Wraps any backward pass, and yields what to multiply its loss by."""
    batches = StepBatches.current
    return batches.backward() if batches else contextlib.nullcontext(1.0)


def unscaled() -> contextlib.AbstractContextManager[None]:
    """Wraps `forward_backward`, which weights its micro-batches itself."""
    batches = StepBatches.current
    return batches.unscaled() if batches else contextlib.nullcontext()


class UnscaledHook:
    """Shows a gradient hook, which may clamp, the values that it would see in one process."""

    def __init__(self, hook: Callable[[Any], Any]) -> None:
        self._hook = hook

    def __call__(self, gradient: Any) -> Any:
        scale = StepBatches.current.scale if StepBatches.current else 1.0
        if scale == 1 or gradient is None:
            return self._hook(gradient)
        unscaled_gradient = gradient / (scale or 1.0)
        replacement = self._hook(unscaled_gradient)
        if replacement is None:
            # The hook may have worked in place.
            return unscaled_gradient * scale
        return replacement * scale


def check_may_step(*_: object) -> None:
    """Refuses an optimizer step inside a loop over `step.batches`. It is an optimizer's hook."""
    if StepBatches.current:
        StepBatches.current.check_may_step()


def is_in_last_micro_batch() -> bool:
    """Returns whether the script is working on this rank's last micro-batch of a step."""
    return StepBatches.current is not None and StepBatches.current.is_in_last_micro_batch


def has_more_micro_batches() -> bool:
    """Returns whether the script is working on a micro-batch that others of the step follow."""
    return StepBatches.current is not None and StepBatches.current.has_more_micro_batches


def synchronize_last_micro_batch(wrapper: Any) -> None:
    """Makes that class's `no_sync` do nothing for this rank's last micro-batch.

    A script that compares its count with `len(step.batches)` finds the last only in one process.
    """
    original = wrapper.no_sync

    @functools.wraps(original)
    def no_sync(model: object) -> Any:
        return contextlib.nullcontext() if is_in_last_micro_batch() else original(model)

    wrapper.no_sync = no_sync
