"""torch's part in the passes of `step.forward_backward` and `job.evaluate`."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat, transfers
from elastic.frameworks.torch.compile import sharing
from elastic.frameworks.torch.grad.data_parallel import check_is_module, grad_sync_of
from elastic.frameworks.torch.grad.sync import TorchGradSync
from elastic.frameworks.torch.optim.scaler import scale_of
from elastic.frameworks.torch.parallel.framework import TorchFramework
from elastic.frameworks.torch.review import repeated_calls
from elastic.frameworks.torch.state import tensors
from elastic.frameworks.torch.training import batches, nested
from elastic.frameworks.torch.training.loss import objective_of
from elastic.runtime.backend import LossFunction, WeightFunction
from elastic.runtime.data.sampler import LoadedMicroBatch
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.objective import Objective
from elastic.runtime.passes import EvaluationRunner, MicroBatchRunner, ModelRunner


def forward_backward(
    mesh: JobMesh,
    model: nn.Module,
    loaded: list[LoadedMicroBatch],
    *,
    loss_fn: LossFunction | None,
    weight: WeightFunction | None,
    scaler: Any,
) -> Tensor:
    """Implements `Backend.forward_backward`."""
    grad_sync = grad_sync_of(model, mesh)
    if not torch.is_grad_enabled():
        raise TrainingError("forward_backward needs gradients. Call it outside torch.no_grad().")
    runner = TorchMicroBatchRunner(
        model, grad_sync, loaded, loss_fn=loss_fn, weight=weight, scaler=scaler
    )
    sharing.report_compilations()
    with sharing.shared(mesh, model):
        loss: Tensor = runner.run()
    return loss


class _TorchRunner(ModelRunner):
    framework_type = TorchFramework

    def _objective_of(self, parallel_context: Any, loss_fn: LossFunction | None) -> Objective:
        return objective_of(self._model, parallel_context, loss_fn)

    def _begin_pass(self, batch: Any) -> Any:
        # A cast that autocast kept from an earlier micro-batch is of weights that may have gone.
        torch.clear_autocast_cache()
        return batches.on_device(batch, self._device)


class TorchMicroBatchRunner(_TorchRunner, MicroBatchRunner):
    """Runs one step's micro-batches, also through a script's own DDP."""

    _grad_sync: TorchGradSync

    def buffers_kept(self) -> AbstractContextManager[None]:
        return repeated_calls.model_kept(self._model, self._device, vars(self._objective))

    def _wrapper_sync(self, number: int) -> AbstractContextManager[object]:
        wrapper = self._grad_sync.wrapper
        is_last = number == len(self.loaded) - 1
        if wrapper is None or (self._grad_sync.wrapper_reduces and is_last):
            return contextlib.nullcontext()
        return wrapper.no_sync()

    @contextlib.contextmanager
    def _wrappers_untouched(self) -> Iterator[None]:
        wrapper = self._grad_sync.wrapper
        no_sync = wrapper.no_sync() if wrapper else contextlib.nullcontext()
        with _wrappers_restored(self._model), no_sync:
            yield

    def _hook_unless_finite(self, loss: Tensor) -> Callable[[Tensor], Tensor] | None:
        if not transfers.is_asynchronous(loss.device):
            return super()._hook_unless_finite(loss)
        return partial(_zeroed_unless, tensors.local_of(loss).isfinite())

    def _scale_of(self, scaler: Any) -> float | Tensor:
        return scale_of(scaler, self._mesh)

    def _float64_zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self._device)

    def _as_float64(self, tensor: Tensor) -> Tensor:
        return tensor.double()

    def _zero_gradients_of(self, output: object) -> None:
        for result in nested.tensors_in(output):
            if result.grad_fn is not None:
                result.register_hook(self._zeroed)  # type: ignore[no-untyped-call]

    def _leaves_of(self, loss: Tensor) -> set[Tensor]:
        return leaves_of(loss, has_experts=self._mesh.ep > 1)

    @staticmethod
    def _zeroed(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else torch.zeros_like(gradient)

    def _autocast_off(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device.type, enabled=False)

    def _buffers_restored(self) -> AbstractContextManager[object]:
        return repeated_calls.buffers_restored(self._model)


class TorchEvaluator(_TorchRunner, EvaluationRunner):
    """Runs forward passes, after which the model is as it was."""

    def __init__(self, mesh: JobMesh, model: nn.Module, loss_fn: LossFunction | None) -> None:
        check_is_module(model, mesh)
        super().__init__(mesh, model, TorchGradSync.find(model), loss_fn)

    def start_reading(self, number: Any) -> Callable[[], float]:
        if type(number) is not Tensor:
            return super().start_reading(number)
        return transfers.start_reading(number.reshape(()))

    @contextlib.contextmanager
    def _eval_mode(self, seed: int) -> Iterator[None]:
        with (
            sharing.shared(self._mesh, self._model),
            torch.no_grad(),
            self._framework.seeded(seed),
            _modules_in_eval_mode(self._model),
            _wrappers_restored(self._model),
            _first_ranks_buffers(self._model, self._mesh),
        ):
            try:
                yield
            finally:
                # These casts lead to no gradient.
                torch.clear_autocast_cache()


def _zeroed_unless(is_finite: Tensor, gradient: Any) -> Any:
    """A gradient hook that leaves the choice to the device, where it can."""
    if gradient is None:
        return None
    if gradient.is_sparse or gradient.device != is_finite.device:
        return gradient if is_finite else torch.zeros_like(gradient)
    kept = gradient.clone()
    tensors.local_of(kept).masked_fill_(~is_finite, 0)
    return kept


def leaves_of(loss: Tensor, has_experts: bool) -> set[Tensor]:
    """Returns the tensors whose `grad` a backward pass from the loss would add to."""
    leaves = set()
    seen = set()
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        # Behind an all-to-all, which is such a function, gradients are other ranks' too.
        if has_experts and isinstance(node, BackwardCFunction):
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        if node.name() == "torch::autograd::AccumulateGrad":
            leaves.add(node.variable)
    return leaves


@contextlib.contextmanager
def _modules_in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # A module's own `train` may do more than set the flag, such as unmerge an adapter.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


@contextlib.contextmanager
def _wrappers_restored(model: nn.Module) -> Iterator[None]:
    """Undoes what a forward pass with no backward pass does to DDP and FSDP2.

    DDP would forget to share its buffers, and FSDP2 would keep whole weights that go stale.
    """
    before = [
        (module, module.require_forward_param_sync)
        for module in model.modules()
        if isinstance(module, DistributedDataParallel)
    ]
    try:
        yield
    finally:
        for wrapper, syncs in before:
            wrapper.require_forward_param_sync = syncs
        for module in model.modules():
            if _compat.is_fully_sharded(module):
                type(module).reshard(module)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _first_ranks_buffers(model: nn.Module, mesh: JobMesh) -> Iterator[None]:
    """Gives every data rank the buffers that a checkpoint would hold, and then its own again."""
    # The others are caches, which the model may rebuild.
    persistent = [
        (owner, name, buffer, buffer.clone())
        for owner in model.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if name not in _compat.non_persistent_buffers(owner)
    ]
    try:
        if mesh.data_size > 1:
            for _, _, buffer, _ in persistent:
                if tensors.local_of(buffer) is buffer and buffer.device == mesh.backend.device:
                    mesh.group("dp", "sharding").broadcast(buffer.data, 0)
        yield
    finally:
        for owner, name, buffer, values in persistent:
            # Through `data`, since a backward pass that is still to come may have saved it.
            buffer.data.copy_(values)
            _compat.own_buffers(owner)[name] = buffer
