"""`step.batches`, for a script that runs its forward and backward passes itself.

In one process the gradients of a step's micro-batches add up, each times whatever the script has
multiplied its loss by. Ranks average theirs instead. So each backward pass is multiplied by the
number of data ranks, and a padding micro-batch's by zero, and `len()` is that of one process.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from elastic.errors import TrainingError
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.sampler import LoadedMicroBatch
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.analysis.criterion_state import CriterionWatch
from elastic.runtime.review.batch_norms import RunningStatistics
from elastic.runtime.review.forward_changes import is_thorough


class StepBatches:
    """Iterates over this rank's micro-batches, and scales the script's backward passes."""

    # Of the step that is under way, once the script has asked for them.
    current: "StepBatches | None" = None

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
        # Which of this rank's micro-batches the script is working on.
        self._index: int | None = None
        self._backward_passes = 0
        # The script has iterated once without a backward pass.
        self._was_only_read = False
        self._is_in_backward = False
        # Of the backward pass that is running.
        self.scale = 1.0

    def __len__(self) -> int:
        return self._global_count

    def __iter__(self) -> Iterator[Any]:
        passes_before = self._backward_passes
        statistics = RunningStatistics.of_step(self._mesh)
        statistics.begin()
        criterion = None
        is_divided = self._mesh.data_size > 1 and self._global_count > 1
        if is_divided and is_thorough(self._earlier_steps):
            criterion = CriterionWatch(is_first_step=self._earlier_steps == 0)
        try:
            for index, micro_batch in enumerate(self._micro_batches):
                self._index = index
                with (
                    statistics.recording(index, is_padding=micro_batch.spec.is_padding),
                    host_seeded(micro_batch.spec.seed),
                    self._mesh.backend.own_pass(self._mesh, micro_batch) as batch,
                ):
                    yield batch
                if criterion:
                    criterion.check()
            # Without a backward pass, this may be the only rank that looks at its batches.
            if self._backward_passes > passes_before:
                statistics.merge(rounds=len(self._micro_batches))
            elif is_divided and statistics.have_changed():
                raise TrainingError(
                    "a loop over step.batches updates batch norm's running statistics and has no "
                    "backward pass, so they would depend on the job's size. Put the model in eval "
                    "mode for that loop. To recompute the statistics, run every rank over the "
                    "same batches of a loader of your own."
                )
        finally:
            self._index = None
            self._was_only_read |= self._backward_passes == passes_before

    def __getitem__(self, index: int) -> Any:
        if self._global_count > 1:
            self._refuse("takes a micro-batch out of step.batches by its number")
        return list(self)[index]

    @property
    def is_in_last_micro_batch(self) -> bool:
        return self._index == len(self._micro_batches) - 1

    def check_may_step(self) -> None:
        """Refuses an optimizer step inside the loop over the micro-batches."""
        if self._global_count > 1 and self._index is not None:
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
        index = 0 if self._global_count == 1 else self._index
        if index is None:
            # A loss of no micro-batch, such as a penalty, is the same on all ranks.
            return 1.0
        self._backward_passes += 1
        if self._micro_batches[index].spec.is_padding:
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
def in_step(statistics: RunningStatistics) -> Iterator[None]:
    """Wraps the script's code for one step, beyond which no backward pass is scaled."""
    StepBatches.current = None
    RunningStatistics.current = statistics
    try:
        yield
    finally:
        StepBatches.current = None
        RunningStatistics.current = None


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


def synchronize_last_micro_batch(wrapper: Any) -> None:
    """Makes that class's `no_sync` do nothing for this rank's last micro-batch.

    A script that compares its count with `len(step.batches)` finds the last only in one process.
    """
    original = wrapper.no_sync

    @functools.wraps(original)
    def no_sync(model: object) -> Any:
        return contextlib.nullcontext() if is_in_last_micro_batch() else original(model)

    wrapper.no_sync = no_sync
