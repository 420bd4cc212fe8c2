"""`forward_backward`: this rank's micro-batches, weighted by their share of the global batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.compiling import patience, sharing
from elastic.frameworks.torch.training import batches, nested, scaling, seeds
from elastic.frameworks.torch.training.adoption import on_mesh_of
from elastic.frameworks.torch.training.objectives import Objective, objective_of
from elastic.frameworks.torch.training.on_mesh import OnMesh
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh, seed_on
from elastic.runtime.trainer import Loaded, LossFunction, WeightFunction
from elastic.runtime.weights import shares_of


def forward_backward(
    mesh: JobMesh,
    model: nn.Module,
    loaded: list[Loaded],
    loss_fn: LossFunction | None,
    weight: WeightFunction | None,
    scaler: Any,
) -> Tensor:
    on_mesh = on_mesh_of(model, mesh)
    if not torch.is_grad_enabled():
        raise TrainingError("forward_backward needs gradients. Call it outside torch.no_grad().")
    objective = objective_of(model, on_mesh.cuts, loss_fn)
    shares = shares_of(on_mesh, loaded, weight or objective.weight)
    passes = Passes(model, on_mesh, objective, loaded, shares, scaling.scale_of(scaler, mesh))
    patience.watch()
    with sharing.shared(mesh, model), on_mesh.driven(), objective.in_force():
        if on_mesh.cuts and on_mesh.cuts.pipeline:
            on_mesh.cuts.pipeline.run(passes)
        else:
            for number in range(len(loaded)):
                with passes.synchronizing(number):
                    loss = passes.forward(number, passes.loss)
                    with passes.backward(number):
                        if loss.requires_grad:
                            loss.backward()
    return passes.mean_loss()


class Passes:
    """The halves of each micro-batch, in whatever order a schedule wants them."""

    def __init__(
        self,
        model: nn.Module,
        on_mesh: OnMesh,
        objective: Objective,
        loaded: list[Loaded],
        shares: list[float],
        scale: float,
    ) -> None:
        self.loaded, self.shares, self._scale = loaded, shares, scale
        self._model, self._on_mesh, self._objective = model, on_mesh, objective
        self._mesh, self._device = on_mesh.mesh, on_mesh.mesh.trainer.device
        self._sum = torch.zeros((), dtype=torch.float64, device=self._device)

    def forward(self, number: int, finish: Callable[[int, Any, Any], Any]) -> Any:
        """`finish` gets the number, the model's output and the batch."""
        batch, micro_batch = self.loaded[number]
        batch = batches.on_device(batch, self._device)
        # A cast that autocast kept from an earlier micro-batch is of weights that may have gone.
        torch.clear_autocast_cache()
        with (
            seeds.seeded(seed_on(self._mesh, micro_batch.seed), self._device),
            self._buffers_kept(micro_batch.is_filler),
        ):
            return finish(number, self._objective.run(self._model, batch), batch)

    def loss(self, number: int, output: Any, batch: Any) -> Tensor:
        """Scaled so that the mean over the data ranks has the global batch's gradient."""
        loss, share = self._objective.loss(output, batch), self.shares[number]
        if share:
            self._sum += loss.detach().double() * share
        else:
            # A mean over nothing is NaN, and so would its gradient be, even times zero.
            for leaf in nested.tensors_in(output):
                if leaf.grad_fn is not None:
                    leaf.register_hook(_zeroed)  # type: ignore[no-untyped-call]
        return loss * (share * self._mesh.data_size * self._scale)

    @contextlib.contextmanager
    def backward(self, number: int) -> Iterator[None]:
        with (
            # Activation checkpointing runs the forward pass again.
            self._buffers_kept(self.loaded[number].of.is_filler),
            torch.autocast(self._device.type, enabled=False),
            self._on_mesh.round(is_last=number == len(self.loaded) - 1),
        ):
            yield

    def synchronizing(self, number: int) -> contextlib.AbstractContextManager[object]:
        wrapper = self._on_mesh.wrapper
        if wrapper is None or (self._on_mesh.wrapper_reduces and number == len(self.loaded) - 1):
            return contextlib.nullcontext()
        return wrapper.no_sync()

    def mean_loss(self) -> Tensor:
        mesh = self._mesh
        if mesh.sizes.world_size > 1:
            mesh.group().all_reduce(self._sum)
        return self._sum / (mesh.sp * mesh.tp)

    @contextlib.contextmanager
    def _buffers_kept(self, is_filler: bool) -> Iterator[None]:
        owners = self._model.modules() if is_filler else ()
        kept = [
            (owner, name, buffer, buffer.clone())
            for owner in owners
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        yield
        for owner, name, buffer, values in kept:
            # Through `data`, since backward would refuse a buffer that it saw change.
            buffer.data.copy_(values)
            _compat.own_buffers(owner)[name] = buffer


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
