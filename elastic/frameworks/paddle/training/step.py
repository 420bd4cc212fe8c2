"""`forward_backward`: this rank's micro-batches, weighted by their share of the global batch."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle.grad.data_parallel import grad_sync_of
from elastic.frameworks.paddle.grad.sync import PaddleGradSync
from elastic.frameworks.paddle.optim import scaler as scaling
from elastic.frameworks.paddle.parallel.check import PaddleFramework
from elastic.frameworks.paddle.review import repeated_calls
from elastic.frameworks.paddle.review.live_objects import LEAVES
from elastic.frameworks.paddle.training import batches, nested, seeds
from elastic.frameworks.paddle.training.loss import Objective, objective_of
from elastic.runtime.backend import LoadedMicroBatch, LossFunction, WeightFunction
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.job_mesh import JobMesh, seed_on
from elastic.runtime.loop.step import expert_parameters, loss_fractions
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.review.repeats import unreduced


def forward_backward(
    mesh: JobMesh,
    model: nn.Layer,
    loaded: list[LoadedMicroBatch],
    loss_fn: LossFunction | None,
    weight: WeightFunction | None,
    scaler: Any,
) -> Tensor:
    on_mesh = grad_sync_of(model, mesh)
    if not paddle.is_grad_enabled():
        raise TrainingError("forward_backward needs gradients. Call it outside paddle.no_grad().")
    # Ahead of any collective, which a caught exception may have left out of step.
    on_mesh.recover()
    objective = objective_of(model, on_mesh.parallel_context, loss_fn)
    shares = loss_fractions(on_mesh, loaded, weight or objective.weight)
    passes = MicroBatchRunner(
        model, on_mesh, objective, loaded, shares, scaling.scale_of(scaler, mesh)
    )
    reviewed = on_mesh.review.of_passes(passes) if on_mesh.review else contextlib.nullcontext()
    with objective.in_force(), reviewed:
        iterating = on_mesh.review.iterating() if on_mesh.review else contextlib.nullcontext()
        with on_mesh.managed_passes(), iterating:
            passes.run()
        return passes.finish()


class MicroBatchRunner:
    """The halves of each micro-batch, in whatever order a schedule wants them."""

    def __init__(
        self,
        model: nn.Layer,
        on_mesh: PaddleGradSync,
        objective: Objective,
        loaded: list[LoadedMicroBatch],
        shares: list[float],
        scale: float,
    ) -> None:
        self.loaded = loaded
        self.shares = shares
        self._scale = scale
        self._model = model
        self._on_mesh = on_mesh
        self._objective = objective
        self._mesh = on_mesh.mesh
        self._device = on_mesh.mesh.backend.device
        self._sum = paddle.zeros([], "float64")
        self._pipeline = on_mesh.parallel_context.pipeline if on_mesh.parallel_context else None
        # Hooks that last for one backward pass.
        self._hooks: list[Any] = []

    def run(self) -> None:
        if self._pipeline:
            self._pipeline.run(self)
            return
        for number in range(len(self.loaded)):
            loss = self.forward(number, self.loss)
            with self.backward(number):
                if not loss.stop_gradient:
                    loss.backward()

    def finish(self) -> Tensor:
        """Has the ranks review the passes, and returns the global batch's mean loss."""
        review = self._on_mesh.review
        total: Tensor = review.finish_passes(self._sum, self) if review else self._sum
        return total / (self._mesh.sp * self._mesh.tp)

    def forward(self, number: int, finish: Callable[[int, Any, Any], Any]) -> Any:
        """`finish` gets the number, the model's output and the batch."""
        batch, micro_batch = self.loaded[number]
        if self._on_mesh.review:
            self._on_mesh.review.begin_micro_batch(micro_batch.is_padding)
        batch = batches.on_device(batch, self._device)
        with (
            seeds.seeded(seed_on(self._mesh, micro_batch.seed), self._device),
            self._filler_undone(number),
        ):
            return finish(number, self._objective.run(self._model, batch), batch)

    def loss(self, number: int, output: Any, batch: Any) -> Tensor:
        """Scaled so that the reduced gradient is the global batch's."""
        review = self._on_mesh.review
        with review.of_loss() if review and number == 0 else contextlib.nullcontext():
            loss = self._objective.loss(output, batch)
        share = self.shares[number]
        wide = loss.astype("float64")
        if share:
            self._sum += wide.detach() * share
        else:
            # A mean over nothing is NaN, and so would its gradient be, even times zero.
            for result in nested.results_in(output):
                result.register_hook(paddle.zeros_like)
            # The loss may also use a parameter directly, such as a temperature.
            if not wide.isfinite():
                self._hooks += [leaf.register_hook(_zeroed) for leaf in self._trained_leaves()]
        return wide * (share * self._scale)

    @contextlib.contextmanager
    def backward(self, number: int) -> Iterator[None]:
        if self.loaded[number].spec.is_padding:
            # A script's hook may make something of zeros, as by adding noise or normalising.
            own = self._on_mesh.specs.keys() - expert_parameters(self._on_mesh)
            trained = filter(self._on_mesh.autograd.requires_grad, own)
            self._hooks += [parameter.register_hook(_zeroed) for parameter in trained]
        with (
            # Recomputation runs the forward pass again.
            self._filler_undone(number),
            paddle.amp.auto_cast(enable=False),
            self._on_mesh.round(is_last=number == len(self.loaded) - 1),
        ):
            try:
                yield
            finally:
                while self._hooks:
                    self._hooks.pop().remove()

    def repeat_forward(self) -> list[Tensor]:
        """Runs the model on the first micro-batch again, and returns the output's tensors."""
        return self._repeat(with_loss=False)

    def rehearse(self) -> list[Tensor]:
        return self._repeat(with_loss=self._mesh.next_stage is None)

    def loss_objects(self) -> ObjectState:
        roots = {"loss_fn": self._objective.loss_fn}
        return ObjectState(PaddleFramework(self._device), roots, keeps_values=False)

    @contextlib.contextmanager
    def generators_kept(self) -> Iterator[None]:
        roots = {"model": self._model, "loss_fn": self._objective.loss_fn}
        objects = ObjectState(PaddleFramework(self._device), roots)
        yield
        objects.rewind_generators()

    def _repeat(self, with_loss: bool) -> list[Tensor]:
        batch, micro_batch = self.loaded[0]
        batch = batches.on_device(batch, self._device)
        seed = seed_on(self._mesh, micro_batch.seed)
        run = partial(self._objective.run, self._model, batch)
        # With gradients, since a model may take some in its forward pass, or behave by the mode.
        with seeds.seeded(seed, self._device), host_seeded(seed), unreduced(self._on_mesh):
            output = self._pipeline.pass_on(run, counts=False) if self._pipeline else run()
            if with_loss:
                output = [output, self._objective.loss(output, batch)]
        return [tensor.detach() for tensor in nested.tensors_in(output)]

    def _trained_leaves(self) -> list[Tensor]:
        """Returns all that a loss could reach, since Paddle's graph does not name its leaves."""
        if not LEAVES.has_searched:
            LEAVES.search()
        leaves = {*self._on_mesh.specs, *LEAVES.all().values()} - expert_parameters(self._on_mesh)
        return [leaf for leaf in leaves if not leaf.stop_gradient]

    @contextlib.contextmanager
    def _filler_undone(self, number: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.loaded[number].spec.is_padding:
                stack.enter_context(repeated_calls.buffers_restored(self._model))
                if self._on_mesh.review:
                    stack.enter_context(self._on_mesh.review.tables_kept())
            yield

    def buffers_kept(self) -> contextlib.AbstractContextManager[None]:
        """Around repeated passes. It also undoes what they have added to the script's objects."""
        return repeated_calls.model_kept(self._model, self._device, vars(self._objective))


def _zeroed(gradient: Tensor) -> Tensor:
    # A sparse one comes from inside the model, and so is zero already.
    return paddle.zeros_like(gradient) if gradient.is_dense() else gradient
