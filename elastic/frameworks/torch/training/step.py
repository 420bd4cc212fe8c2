"""`forward_backward`: this rank's micro-batches, weighted by their share of the global batch."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from elastic.errors import TrainingError
from elastic.frameworks.torch.compile import sharing
from elastic.frameworks.torch.compile import sharing as patience
from elastic.frameworks.torch.grad.data_parallel import grad_sync_of
from elastic.frameworks.torch.grad.sync import TorchGradSync
from elastic.frameworks.torch.optim import scaler as scaling
from elastic.frameworks.torch.parallel.check import TorchFramework
from elastic.frameworks.torch.review import repeated_calls
from elastic.frameworks.torch.training import batches, nested, seeds
from elastic.frameworks.torch.training.evaluator import wrappers_kept
from elastic.frameworks.torch.training.loss import Objective, objective_of
from elastic.runtime.backend import LoadedMicroBatch, LossFunction, WeightFunction
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.job_mesh import JobMesh, seed_on
from elastic.runtime.loop.step import expert_parameters, loss_fractions
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.review.repeats import unreduced


def forward_backward(
    mesh: JobMesh,
    model: nn.Module,
    loaded: list[LoadedMicroBatch],
    loss_fn: LossFunction | None,
    weight: WeightFunction | None,
    scaler: Any,
) -> Tensor:
    on_mesh = grad_sync_of(model, mesh)
    if not torch.is_grad_enabled():
        raise TrainingError("forward_backward needs gradients. Call it outside torch.no_grad().")
    # Ahead of any collective, which a caught exception may have left out of step.
    on_mesh.recover()
    objective = objective_of(model, on_mesh.parallel_context, loss_fn)
    shares = loss_fractions(on_mesh, loaded, weight or objective.weight)
    passes = MicroBatchRunner(
        model, on_mesh, objective, loaded, shares, scaling.scale_of(scaler, mesh)
    )
    patience.watch()
    reviewed = on_mesh.review.of_passes(passes) if on_mesh.review else contextlib.nullcontext()
    with sharing.shared(mesh, model), objective.in_force(), reviewed:
        iterating = on_mesh.review.iterating() if on_mesh.review else contextlib.nullcontext()
        with on_mesh.managed_passes(), iterating:
            passes.run()
        return passes.finish()


class MicroBatchRunner:
    """The halves of each micro-batch, in whatever order a schedule wants them."""

    def __init__(
        self,
        model: nn.Module,
        on_mesh: TorchGradSync,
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
        self._sum = torch.zeros((), dtype=torch.float64, device=self._device)
        self._pipeline = on_mesh.parallel_context.pipeline if on_mesh.parallel_context else None
        # Hooks that last for one backward pass.
        self._hooks: list[RemovableHandle] = []

    def run(self) -> None:
        if self._pipeline:
            self._pipeline.run(self)
            return
        for number in range(len(self.loaded)):
            with self.synchronizing(number):
                loss = self.forward(number, self.loss)
                with self.backward(number):
                    if loss.requires_grad:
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
        # A cast that autocast kept from an earlier micro-batch is of weights that may have gone.
        torch.clear_autocast_cache()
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
        if share:
            self._sum += loss.detach().double() * share
        else:
            # A mean over nothing is NaN, and so would its gradient be, even times zero.
            for leaf in nested.tensors_in(output):
                if leaf.grad_fn is not None:
                    leaf.register_hook(_zeroed)  # type: ignore[no-untyped-call]
            # The loss may also use a parameter directly, such as a temperature.
            if not loss.isfinite():
                leaves = leaves_of(loss, has_experts=self._mesh.ep > 1) - expert_parameters(
                    self._on_mesh
                )
                self._hooks += [leaf.register_hook(_zeroed) for leaf in leaves]
        return loss * (share * self._scale)

    @contextlib.contextmanager
    def backward(self, number: int) -> Iterator[None]:
        if self.loaded[number].spec.is_padding:
            # A script's hook may make something of zeros, as by adding noise or normalising.
            own = self._on_mesh.specs.keys() - expert_parameters(self._on_mesh)
            trained = filter(self._on_mesh.autograd.requires_grad, own)
            self._hooks += [parameter.register_hook(_zeroed) for parameter in trained]
        with (
            # Activation checkpointing runs the forward pass again.
            self._filler_undone(number),
            torch.autocast(self._device.type, enabled=False),
            self._on_mesh.round(is_last=number == len(self.loaded) - 1),
        ):
            try:
                yield
            finally:
                while self._hooks:
                    self._hooks.pop().remove()

    def synchronizing(self, number: int) -> contextlib.AbstractContextManager[object]:
        wrapper = self._on_mesh.wrapper
        if wrapper is None or (self._on_mesh.wrapper_reduces and number == len(self.loaded) - 1):
            return contextlib.nullcontext()
        return wrapper.no_sync()

    def repeat_forward(self) -> list[Tensor]:
        """Runs the model on the first micro-batch again, and returns the output's tensors."""
        return self._repeat(with_loss=False)

    def rehearse(self) -> list[Tensor]:
        return self._repeat(with_loss=self._mesh.next_stage is None)

    def loss_objects(self) -> ObjectState:
        roots = {"loss_fn": self._objective.loss_fn}
        return ObjectState(TorchFramework(self._device), roots, keeps_values=False)

    @contextlib.contextmanager
    def generators_kept(self) -> Iterator[None]:
        roots = {"model": self._model, "loss_fn": self._objective.loss_fn}
        objects = ObjectState(TorchFramework(self._device), roots)
        yield
        objects.rewind_generators()

    def _repeat(self, with_loss: bool) -> list[Tensor]:
        batch, micro_batch = self.loaded[0]
        batch = batches.on_device(batch, self._device)
        seed = seed_on(self._mesh, micro_batch.seed)
        wrapper = self._on_mesh.wrapper
        run = partial(self._objective.run, self._model, batch)
        torch.clear_autocast_cache()
        # With gradients, since a model may take some in its forward pass, or behave by the mode.
        with (
            seeds.seeded(seed, self._device),
            host_seeded(seed),
            unreduced(self._on_mesh),
            wrappers_kept(self._model),
            wrapper.no_sync() if wrapper else contextlib.nullcontext(),
        ):
            output = self._pipeline.pass_on(run, counts=False) if self._pipeline else run()
            if with_loss:
                output = [output, self._objective.loss(output, batch)]
        return [tensor.detach() for tensor in nested.tensors_in(output)]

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


def leaves_of(loss: Tensor, has_experts: bool) -> set[Any]:
    """Returns the tensors whose `grad` a backward pass from the loss would add to."""
    leaves = set()
    seen = set()
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        # Behind an all-to-all, which is such a function, gradients are other ranks' too.
        if has_experts and isinstance(node, BackwardCFunction):
            continue
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if node.name() == "torch::autograd::AccumulateGrad":
                leaves.add(node.variable)
    return leaves


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
