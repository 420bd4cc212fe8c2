"""Runs a model on this rank's micro-batches, for `step.forward_backward` and for `job.evaluate`.

Each framework subclasses the two classes here, and adds only what depends on its tensors.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, Protocol

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.backend import LossFunction, WeightFunction
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.sampler import LoadedMicroBatch
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.job_mesh import JobMesh, seed_on
from elastic.runtime.loop.analysis.partial_values import OwnSums
from elastic.runtime.objective import Objective
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.parallel.framework import Framework, tensors_in
from elastic.runtime.recovery.state.metrics import uncounted_by_metrics
from elastic.runtime.review.loop_norms import LoopNorms
from elastic.runtime.review.repeats import unreduced


class _HookHandle(Protocol):
    def remove(self) -> object: ...


class ModelRunner(ABC):
    """What training and evaluation have in common: a model, its objective, and its pipeline."""

    # Takes the device.
    framework_type: ClassVar[Callable[..., Framework]]

    def __init__(
        self, mesh: JobMesh, model: Any, grad_sync: GradSync | None, loss_fn: LossFunction | None
    ) -> None:
        """A model with no `grad_sync`, such as an average of the weights, runs as it is."""
        context = grad_sync.parallel_context if grad_sync else None
        self._mesh = mesh
        self._model = model
        self._device = mesh.backend.device
        self._framework = type(self).framework_type(self._device)
        self._review = grad_sync.review if grad_sync else None
        self._pipeline = context.pipeline if context else None
        self._objective = self._objective_of(context, loss_fn)
        self._sums = OwnSums(mesh, [model], loss_fn, trains=isinstance(self, MicroBatchRunner))

    @abstractmethod
    def _objective_of(self, parallel_context: Any, loss_fn: LossFunction | None) -> Objective:
        """Returns the objective for `loss_fn`, or with None for the model's own loss."""

    @abstractmethod
    def _begin_pass(self, batch: Any) -> Any:
        """Prepares for a forward pass, and returns its batch on the device."""

    def _forward_only(self, batch: Any, *, counts: bool) -> Any:
        """Returns the model's output, in a pass that no backward pass follows."""
        run = partial(self._objective.run, self._model, batch)
        return self._pipeline.pass_on(run, counts) if self._pipeline else run()


class EvaluationRunner(ModelRunner):
    """Implements `Evaluator`."""

    @property
    def weight(self) -> WeightFunction | None:
        return self._objective.weight

    @contextlib.contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        with self._eval_mode(seed), self._objective.active():
            yield
        if self._review:
            self._review.merge_tables()

    def measure(self, loaded: LoadedMicroBatch, counts: bool) -> tuple[Any] | None:
        batch = self._begin_pass(loaded.batch)
        with (
            self._framework.seeded(seed_on(self._mesh, loaded.spec.seed)),
            uncounted_by_metrics(loaded.spec.is_padding),
            self._sums.uncounted(loaded.spec.is_padding),
        ):
            output = self._forward_only(batch, counts=counts)
            if self._pipeline and self._mesh.next_stage is not None:
                return None
            return (self._objective.loss_fn(output, batch),)

    def start_reading(self, number: Any) -> Callable[[], float]:
        value = float(number.item())
        return lambda: value

    @abstractmethod
    def _eval_mode(self, seed: int) -> AbstractContextManager[None]:
        """Sets eval mode, no gradients and the first data rank's buffers, and undoes all that."""


class MicroBatchRunner(ModelRunner):
    """One call of `forward_backward`: each micro-batch, weighted by its share of the global batch.

    A pipeline calls `forward`, `loss` and `backward` in the order of its schedule. The review of
    the model calls the methods from `repeat_forward` on.
    """

    def __init__(
        self,
        model: Any,
        grad_sync: GradSync,
        loaded: list[LoadedMicroBatch],
        *,
        loss_fn: LossFunction | None,
        weight: WeightFunction | None,
        scaler: Any,
    ) -> None:
        # Ahead of any collective, which a caught exception may have left out of step.
        grad_sync.recover()
        super().__init__(grad_sync.mesh, model, grad_sync, loss_fn)
        self.loaded = loaded
        # Each micro-batch's fraction of the global batch. That of padding is 0.
        self.shares = _loss_fractions(grad_sync, loaded, weight or self._objective.weight)
        self._grad_sync = grad_sync
        self._statistics = LoopNorms.of_step(self._mesh).statistics
        self._loss_scale = self._scale_of(scaler)
        self._loss_sum = self._float64_zero()
        # Hooks that last for one backward pass.
        self._hooks: list[_HookHandle] = []

    def run(self) -> Tensor:
        """Runs and reviews all the passes, and returns the global batch's mean loss."""
        review = self._review
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._objective.active())
            if review:
                stack.enter_context(review.around_forward_backward(self))
            reviewed = review.around_micro_batches() if review else contextlib.nullcontext()
            with self._grad_sync.managed_passes():
                with reviewed:
                    merge_statistics = self._run_schedule()
                loss = review.end_micro_batches(self._loss_sum) if review else None
            merge_statistics()
            total = review.finish_passes(loss, self) if review else self._loss_sum
            return total / (self._mesh.sp * self._mesh.tp)

    def _run_schedule(self) -> Callable[[], None]:
        """Returns what is left to do for running statistics, once the device is waited for."""
        self._statistics.begin()
        if self._pipeline:
            self._pipeline.run(self)
        else:
            self._run_in_order()
        finish_merge = self._statistics.start_merge(rounds=len(self.loaded))

        def merge_statistics() -> None:
            finish_merge()
            for finish in self._pipeline.after_run if self._pipeline else ():
                finish()

        return merge_statistics

    def _run_in_order(self) -> None:
        for number in range(len(self.loaded)):
            with self._wrapper_sync(number):
                loss = self.forward(number, self.loss)
                with self.backward(number):
                    if self._grad_sync.autograd.requires_grad(loss):
                        loss.backward()

    def forward(self, number: int, finish: Callable[[int, Any, Any], Any]) -> Any:
        """Runs a micro-batch's forward pass, and returns `finish(number, output, batch)`."""
        batch, spec = self.loaded[number]
        if self._review:
            self._review.begin_micro_batch(spec.is_padding)
        batch = self._begin_pass(batch)
        with (
            self._framework.seeded(seed_on(self._mesh, spec.seed)),
            self._changing_buffers(number),
            uncounted_by_metrics(spec.is_padding),
            self._sums.uncounted(spec.is_padding),
        ):
            return finish(number, self._objective.run(self._model, batch), batch)

    def loss(self, number: int, output: Any, batch: Any) -> Tensor:
        """Returns a micro-batch's loss, scaled so that the reduced gradient is the global one."""
        review = self._review if number == 0 else None
        with review.around_loss() if review else contextlib.nullcontext():
            loss = self._objective.loss(output, batch, self._framework.tensor_type)
        loss = self._for_scaling(loss)
        share = self.shares[number]
        if share:
            self._loss_sum += self._as_float64(loss.detach()) * share
        else:
            # A mean over nothing is NaN, and so would its gradient be, even times zero.
            self._zero_gradients_of(output)
            # The loss may also use a parameter directly, such as a temperature.
            if hook := self._hook_unless_finite(loss):
                leaves = self._leaves_of(loss) - _expert_parameters(self._grad_sync)
                self._hooks += [leaf.register_hook(hook) for leaf in leaves]
        return loss * (share * self._loss_scale)

    @contextlib.contextmanager
    def backward(self, number: int) -> Iterator[None]:
        """Returns the context of a micro-batch's backward pass."""
        grad_sync = self._grad_sync
        if self.loaded[number].spec.is_padding:
            # A script's hook may make something of zeros, as by adding noise or normalising.
            own = grad_sync.specs.keys() - _expert_parameters(grad_sync)
            trained = filter(grad_sync.autograd.requires_grad, own)
            self._hooks += [parameter.register_hook(self._zeroed) for parameter in trained]
        with (
            # Activation checkpointing runs the forward pass again.
            self._changing_buffers(number),
            self._autocast_off(),
            grad_sync.round(is_last=number == len(self.loaded) - 1),
        ):
            try:
                yield
            finally:
                while self._hooks:
                    self._hooks.pop().remove()

    @contextlib.contextmanager
    def _changing_buffers(self, number: int) -> Iterator[None]:
        """Records what a pass adds to running statistics, and undoes all that padding changes."""
        is_padding = self.loaded[number].spec.is_padding
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._statistics.recording(number, is_padding=is_padding))
            if is_padding:
                stack.enter_context(self._buffers_restored())
                if self._review:
                    stack.enter_context(self._review.tables_kept())
            yield

    def repeat_forward(self) -> list[Tensor]:
        """Runs the model on the first micro-batch again, and returns the output's tensors."""
        return self._repeat(with_loss=False)

    def repeat_with_loss(self) -> list[Tensor]:
        """Does as `repeat_forward`, and on the last pipeline stage also computes the loss."""
        return self._repeat(with_loss=self._mesh.next_stage is None)

    def _repeat(self, with_loss: bool) -> list[Tensor]:
        batch, spec = self.loaded[0]
        batch = self._begin_pass(batch)
        seed = seed_on(self._mesh, spec.seed)
        # With gradients, since a model may take some in its forward pass, or behave by the mode.
        with (
            self._framework.seeded(seed),
            host_seeded(seed),
            unreduced(self._grad_sync),
            self._wrappers_untouched(),
        ):
            output = self._forward_only(batch, counts=False)
            if with_loss:
                output = [output, self._objective.loss(output, batch, self._framework.tensor_type)]
        return [tensor.detach() for tensor in tensors_in(self._framework, output)]

    def loss_objects(self) -> ObjectState:
        """Returns the objects that `loss_fn` can reach, to see whether a call changes them."""
        roots = {"loss_fn": self._objective.loss_fn}
        return ObjectState(self._framework, roots, keeps_values=False)

    @contextlib.contextmanager
    def generators_kept(self) -> Iterator[None]:
        """Afterwards rewinds the random generators that the model and `loss_fn` hold."""
        roots = {"model": self._model, "loss_fn": self._objective.loss_fn}
        objects = ObjectState(self._framework, roots, keeps_values=True)
        yield
        objects.rewind_generators()

    @abstractmethod
    def buffers_kept(self) -> AbstractContextManager[None]:
        """Undoes what repeated passes do to the model's buffers and to the script's objects."""

    def _wrapper_sync(self, number: int) -> AbstractContextManager[object]:
        """Lets the script's own data-parallel wrapper reduce after the last micro-batch only."""
        return contextlib.nullcontext()

    def _wrappers_untouched(self) -> AbstractContextManager[object]:
        """Hides a repeated pass from the script's own data-parallel wrappers."""
        return contextlib.nullcontext()

    def _for_scaling(self, loss: Tensor) -> Tensor:
        """Returns the loss in the dtype in which it is scaled."""
        return loss

    def _hook_unless_finite(self, loss: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Returns a gradient hook that gives zeros if the loss is not finite, or else no hook."""
        return None if loss.isfinite() else self._zeroed

    @abstractmethod
    def _scale_of(self, scaler: Any) -> float | Tensor:
        """Returns the factor of the script's `GradScaler`, or 1 with None."""

    @abstractmethod
    def _float64_zero(self) -> Tensor: ...

    @abstractmethod
    def _as_float64(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def _zero_gradients_of(self, output: object) -> None:
        """Replaces the gradient of each tensor in a model's output with zeros."""

    @abstractmethod
    def _leaves_of(self, loss: Tensor) -> set[Tensor]:
        """Returns at least the tensors whose gradient a backward pass from the loss adds to."""

    @staticmethod
    @abstractmethod
    def _zeroed(gradient: Tensor) -> Tensor:
        """A gradient hook that gives zeros."""

    @abstractmethod
    def _autocast_off(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _buffers_restored(self) -> AbstractContextManager[object]: ...


def _loss_fractions(
    grad_sync: GradSync, micro_batches: list[LoadedMicroBatch], weight: WeightFunction | None
) -> list[float]:
    """Returns each of this rank's micro-batches' fraction of the global batch's mean loss."""
    mesh = grad_sync.mesh
    weights = [micro_batch_weight(micro_batch, weight) for micro_batch in micro_batches]
    (total,) = mesh.reduce_on_host([sum(weights)], "dp", "sharding")
    return [own / total if own else 0.0 for own in weights]


def micro_batch_weight(micro_batch: LoadedMicroBatch, weight: WeightFunction | None) -> float:
    """Returns how many things a micro-batch's loss is the mean of: by default, its samples."""
    if micro_batch.spec.is_padding:
        return 0.0
    if weight is None:
        return float(len(micro_batch.spec.samples))
    given = weight(micro_batch.batch)
    try:
        number = float(given)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise TrainingError(
            f"weight(batch) gave {given!r}. It must be one number: how many things the loss is "
            "the mean of."
        )
    return number


def _expert_parameters(grad_sync: GradSync) -> set[Tensor]:
    """Returns the parameters whose gradient also comes from other ranks' micro-batches."""
    if grad_sync.mesh.ep == 1:
        return set()
    specs = grad_sync.specs.items()
    return {parameter for parameter, spec in specs if "ep" in spec.layout.grid.names}
