"""Attaches a `GradSync` to a torch model, with the hooks that tell it of each backward pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from elastic.frameworks.torch import _compat, transfers
from elastic.frameworks.torch.grad import accumulation_hooks, autograd, tracked
from elastic.frameworks.torch.review.live_objects import LEAVES
from elastic.frameworks.torch.review.model import TorchModel
from elastic.frameworks.torch.review.repeated_calls import ModelCall
from elastic.frameworks.torch.state import export, modules
from elastic.frameworks.torch.training import nested
from elastic.runtime.export.shard_sizes import Weight
from elastic.runtime.grad.buckets import BucketEntry
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sharded import ShardedGradients
from elastic.runtime.grad.sync import MODEL_ATTRIBUTE, GradSync
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop import step_batches
from elastic.runtime.review.review import Review


class TorchGradSync(GradSync):
    """Learns of a script's own backward pass from hooks on the model's outputs and parameters."""

    def __init__(
        self,
        model: nn.Module,
        mesh: JobMesh,
        specs: dict[Tensor, ParamSpec],
        num_params: int,
        *,
        absent: Sequence[Weight] = (),
    ) -> None:
        """Attaches itself to the model. `absent` are the parameters that only other ranks hold."""
        super().__init__(autograd, model, specs=specs, mesh=mesh, num_params=num_params)
        # The script's own, if it has one.
        self.wrapper: DistributedDataParallel | None = None
        if mesh.sizes.world_size > 1:
            self.review = Review(self, TorchModel(model, self), LEAVES)
        vars(model)[MODEL_ATTRIBUTE] = self
        export.guard_saving(model, mesh, specs, absent=absent)
        if _after_forward not in _compat.forward_hooks(model).values():
            model.register_forward_hook(_after_forward)
            if self.review:
                model.register_forward_pre_hook(_before_forward, prepend=True, with_kwargs=True)
        if mesh.sizes.world_size > 1:
            self._hook_parameters()

    @staticmethod
    def find(model: nn.Module) -> "TorchGradSync | None":
        """Returns the model's, through whatever has been wrapped around it."""
        while not TorchGradSync.attached_to(model):
            inner = modules.wrapped(model)
            if not inner:
                return None
            model = model.get_submodule(inner)
        return TorchGradSync.attached_to(model)

    def shard_gradients(
        self, entries: dict[Tensor, BucketEntry], names: Mapping[Tensor, str], stage: int
    ) -> ShardedGradients:
        if self.wrapper:
            self.wrapper.require_backward_grad_sync = False
        return super().shard_gradients(entries, names, stage)

    @property
    def wrapper_reduces(self) -> bool:
        return self.wrapper is not None and not self._sharded

    def on_backward(self, _: Tensor) -> None:
        is_on_device = transfers.is_asynchronous(self.mesh.backend.device)
        if self.begin_backward(is_last=is_on_device and step_batches.is_in_last_micro_batch()):
            # Queued twice, to run after FSDP2's own callback, which hands over the last gradients.
            _compat.after_backward(partial(_compat.after_backward, _BackwardEnd(self)))

    def _begin_passes(self) -> None:
        tracked.release_copies()
        super()._begin_passes()
        if self.review or self._sharded:
            accumulation_hooks.check_new_hooks(self.specs)

    def _register_hook(self, parameter: Any, hook: Callable[[Tensor], None]) -> None:
        requires_grad = parameter.requires_grad
        parameter.requires_grad_(True)
        parameter.register_hook(hook)
        parameter.requires_grad_(requires_grad)


class _BackwardEnd:
    """A callback for the end of a backward pass. After an exception, autograd drops it uncalled."""

    def __init__(self, grad_sync: TorchGradSync) -> None:
        self._grad_sync = grad_sync
        self._is_called = False

    def __call__(self) -> None:
        self._is_called = True
        grad_sync = self._grad_sync
        mesh = grad_sync.mesh
        late_squares = None
        if transfers.is_asynchronous(mesh.backend.device) and step_batches.has_more_micro_batches():
            late_squares = partial(
                autograd.late_squares, mesh=mesh, num_params=grad_sync.num_params
            )
        grad_sync.end_backward(late_squares)

    def __del__(self) -> None:
        if not self._is_called:
            self._grad_sync.interrupt()


@_compat.starts_no_graph
def _before_forward(model: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
    grad_sync = TorchGradSync.attached_to(model)
    if grad_sync and not grad_sync.in_passes and torch.is_grad_enabled():
        _begin_review(model, grad_sync, (arguments, keywords))


@_compat.never_compiled
def _begin_review(
    model: nn.Module, grad_sync: TorchGradSync, call: tuple[Any, dict[str, Any]]
) -> None:
    if not grad_sync.wrapper_reduces:
        grad_sync.review.begin_call(ModelCall(model, grad_sync, call))


@_compat.starts_no_graph
def _after_forward(model: nn.Module, _: object, output: object) -> None:
    grad_sync = TorchGradSync.attached_to(model)
    if grad_sync and not grad_sync.in_passes:
        _hook_outputs(grad_sync, output)


@_compat.never_compiled
def _hook_outputs(grad_sync: TorchGradSync, output: object) -> None:
    for tensor in nested.tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(grad_sync.on_backward)  # type: ignore[no-untyped-call]
