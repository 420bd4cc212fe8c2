"""A model's place on the mesh, and the hooks that tell of its backward passes."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad import accumulation_hooks, autograd, tracked
from elastic.frameworks.torch.review.model import review_of
from elastic.frameworks.torch.review.repeated_calls import ScriptsCall
from elastic.frameworks.torch.state import export, modules
from elastic.frameworks.torch.training import nested
from elastic.runtime.export.part_shapes import Weight
from elastic.runtime.grad.buckets import BucketEntry
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sharded import ShardedGradients
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.job_mesh import JobMesh

_ATTRIBUTE = "_elastic_on_mesh"


class TorchGradSync(GradSync):
    def __init__(
        self,
        model: nn.Module,
        mesh: JobMesh,
        specs: dict[Tensor, ParamSpec],
        parameters: int,
        *,
        absent: Sequence[Weight] = (),
    ) -> None:
        """`absent` are the parameters that only other ranks hold."""
        super().__init__(autograd, mesh, specs, parameters)
        self.wrapper: DistributedDataParallel | None = None
        self.review = review_of(model, self)
        vars(model)[_ATTRIBUTE] = self
        export.guard_saving(model, mesh, specs, absent=absent)
        if not _compat.has_forward_hook(model, _watch_backward):
            model.register_forward_hook(_watch_backward)
            if self.review:
                model.register_forward_pre_hook(_watch_call, prepend=True, with_kwargs=True)
        self._model = weakref.ref(model)
        self._watches_parameters = False
        if mesh.sizes.world_size > 1:
            self._watch_parameters()

    @staticmethod
    def find(model: nn.Module) -> "TorchGradSync | None":
        """Through whatever has been wrapped around it."""
        while (inner := modules.wrapped(model)) and not vars(model).get(_ATTRIBUTE):
            model = model.get_submodule(inner)
        found: TorchGradSync | None = vars(model).get(_ATTRIBUTE)
        return found

    def claim(
        self, entries: dict[Tensor, BucketEntry], names: Mapping[Tensor, str], stage: int
    ) -> ShardedGradients:
        if self.wrapper:
            self.wrapper.require_backward_grad_sync = False
        # Backward must not meet a placeholder, so now one rank too must hear of every pass.
        self._watch_parameters()
        return super().claim(entries, names, stage)

    @property
    def wrapper_reduces(self) -> bool:
        return self.wrapper is not None and not self._claimed

    def end_backward(self) -> None:
        super().end_backward()
        # Under DDP one rank may run a backward pass alone, as for a saliency map.
        if self.review and not self.wrapper_reduces:
            self.review.finish_backward()

    def on_backward(self, _: Tensor) -> None:
        if self.begin_backward():
            # Behind FSDP's own, which hands over the last gradients.
            _compat.after_backward(partial(_compat.after_backward, _BackwardEnd(self)))

    def _begin_passes(self) -> None:
        tracked.release_copies()
        super()._begin_passes()
        if self.review or self._claimed:
            accumulation_hooks.watch(self.specs)

    def _watch_parameters(self) -> None:
        if self._watches_parameters:
            return
        self._watches_parameters = True
        for parameter, spec in self.specs.items():
            if not spec.is_fully_sharded:
                _watch_parameter(parameter, self._model)


class _BackwardEnd:
    """A callback for the end of a backward pass. After an exception, autograd drops it uncalled."""

    def __init__(self, grad_sync: TorchGradSync) -> None:
        self.grad_sync = grad_sync
        self._is_called = False

    def __call__(self) -> None:
        self._is_called = True
        self.grad_sync.end_backward()

    def __del__(self) -> None:
        if not self._is_called:
            self.grad_sync.interrupt()


def _watch_call(model: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
    grad_sync: TorchGradSync | None = vars(model).get(_ATTRIBUTE)
    if grad_sync and not grad_sync.in_passes and torch.is_grad_enabled():
        _begin_call(model, grad_sync, (arguments, keywords))


@_compat.never_compiled
def _begin_call(
    model: nn.Module, grad_sync: TorchGradSync, call: tuple[Any, dict[str, Any]]
) -> None:
    if not grad_sync.wrapper_reduces:
        grad_sync.review.begin_call(ScriptsCall(model, grad_sync, call))


def _watch_backward(model: nn.Module, _: object, output: object) -> None:
    grad_sync: TorchGradSync | None = vars(model).get(_ATTRIBUTE)
    if grad_sync and not grad_sync.in_passes:
        for leaf in nested.tensors_in(output):
            if leaf.grad_fn is not None:
                leaf.register_hook(grad_sync.on_backward)  # type: ignore[no-untyped-call]


def _watch_parameter(parameter: Any, model: "weakref.ref[nn.Module]") -> None:
    """A script may call another method than `forward`, or a part of the model."""
    if parameter.is_floating_point() or parameter.is_complex():
        # A frozen one takes no hook, and may be thawed later.
        trains = parameter.requires_grad
        parameter.requires_grad_().register_hook(partial(note_gradient, model))
        parameter.requires_grad_(trains)


def note_gradient(model: "weakref.ref[nn.Module]", gradient: Tensor) -> None:
    if (alive := model()) is not None:
        vars(alive)[_ATTRIBUTE].on_backward(gradient)
