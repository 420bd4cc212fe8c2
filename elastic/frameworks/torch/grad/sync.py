"""Attaches a `GradSync` to a torch model, with the hooks that tell it of each backward pass."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from elastic.frameworks.torch import _compat, transfers
from elastic.frameworks.torch.grad import accumulation_hooks, autograd, clipping, tracked
from elastic.frameworks.torch.review.live_objects import LEAVES
from elastic.frameworks.torch.review.model import TorchModel
from elastic.frameworks.torch.review.repeated_calls import ModelCall
from elastic.frameworks.torch.state import export, modules
from elastic.frameworks.torch.training import nested
from elastic.runtime.export.shard_sizes import Weight
from elastic.runtime.grad import buckets
from elastic.runtime.grad.buckets import BucketEntry
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sharded import ShardedGradients
from elastic.runtime.grad.sync import MODEL_ATTRIBUTE, GradSync, synchronized_norms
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
        in_lockstep: Collection[nn.Module] = (),
    ) -> None:
        """Attaches itself to the model. `absent` are the parameters that only other ranks hold.

        `in_lockstep` are modules that ranks which share collectives in backward all run.
        """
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
        # FSDP2 reduces during backward itself, and hands its shards over only at the end.
        if mesh.must_order_buckets and not any(spec.is_fully_sharded for spec in specs.values()):
            self._send_buckets_at(model, set(synchronized_norms(model) or in_lockstep))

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
        if transfers.is_asynchronous(self.mesh.backend.device):
            clipping.clip_on_host()
        return super().shard_gradients(entries, names, stage)

    @property
    def wrapper_reduces(self) -> bool:
        return self.wrapper is not None and not self._sharded

    def on_backward(self, _: Tensor) -> None:
        is_on_device = transfers.is_asynchronous(self.mesh.backend.device)
        if self.begin_backward(is_last=is_on_device and step_batches.is_in_last_micro_batch()):
            # Queued twice, to run after FSDP2's own callback, which hands over the last gradients.
            _compat.after_backward(partial(_compat.after_backward, _BackwardEnd(self)))

    def _send_buckets_at(self, model: nn.Module, in_lockstep: set[nn.Module]) -> None:
        """Hooks some of those modules: about one for each bucket, since agreeing takes time."""
        elements = 0
        for module in model.modules():
            hooks = _compat.forward_hooks(module)
            # Those of an earlier `GradSync`.
            for key in [key for key, hook in hooks.items() if isinstance(hook, _BucketSender)]:
                del hooks[key]
            if module in in_lockstep and elements >= buckets.BUCKET_ELEMENTS:
                module.register_forward_hook(_BucketSender(self))
                self.mesh.agrees_on_buckets = True
                elements = 0
            specs = [self.specs[own] for own in module.parameters(False) if own in self.specs]
            # Every rank of the stage must count the same.
            elements += sum(spec.max_local_size for spec in specs if not spec.is_one_expert)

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


class _BucketSender:
    """A forward hook, which makes backward send the full buckets when it reaches the module."""

    def __init__(self, grad_sync: TorchGradSync) -> None:
        # None in a copy of the model.
        self._grad_sync: TorchGradSync | None = grad_sync

    @_compat.starts_no_graph
    def __call__(self, module: nn.Module, _: object, output: object) -> None:
        if self._grad_sync and torch.is_grad_enabled():
            self._hook_output(output)

    @_compat.never_compiled
    def _hook_output(self, output: object) -> None:
        results = [tensor for tensor in nested.tensors_in(output) if tensor.grad_fn is not None]
        if results:
            results[0].register_hook(self._send)  # type: ignore[no-untyped-call]

    def _send(self, gradient: Tensor) -> None:
        assert self._grad_sync is not None
        # A rank that has had no gradient yet must take part too.
        self._grad_sync.on_backward(gradient)
        buckets.send_agreed(self._grad_sync.mesh)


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
