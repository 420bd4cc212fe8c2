"""A model's place on the mesh, and the hooks that tell of its backward passes."""

import weakref
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from elastic.frameworks.torch import _compat, modules
from elastic.frameworks.torch.review.model import review_of
from elastic.frameworks.torch.training import gradients, nested, state_dicts
from elastic.runtime.buckets import Member
from elastic.runtime.errors import TrainingError
from elastic.runtime.gradients import Gradients
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.reduction import Reduction
from elastic.runtime.spread import Spread

_ATTRIBUTE = "_elastic_on_mesh"


class OnMesh(Reduction):
    def __init__(
        self, model: nn.Module, mesh: JobMesh, spreads: dict[Tensor, Spread], parameters: int
    ) -> None:
        super().__init__(gradients, mesh, spreads, parameters)
        self.wrapper: DistributedDataParallel | None = None
        self.review = review_of(model, self)
        vars(model)[_ATTRIBUTE] = self
        state_dicts.guard_saving(model, mesh, spreads)
        if not _compat.has_forward_hook(model, _watch_backward):
            model.register_forward_hook(_watch_backward)
        for parameter, spread in spreads.items():
            if mesh.sizes.world_size > 1 and not spread.is_fully_sharded:
                _watch_parameter(parameter, model)

    @staticmethod
    def find(model: nn.Module) -> "OnMesh | None":
        """Through whatever has been wrapped around it."""
        while (inner := modules.wrapped(model)) and not vars(model).get(_ATTRIBUTE):
            model = model.get_submodule(inner)
        found: OnMesh | None = vars(model).get(_ATTRIBUTE)
        return found

    def claim(self, members: dict[Tensor, Member], stage: int) -> Gradients:
        if self.wrapper:
            self.wrapper.require_backward_grad_sync = False
        return super().claim(members, stage)

    @property
    def wrapper_reduces(self) -> bool:
        return self.wrapper is not None and not self._claimed

    def _update_returned(self) -> None:
        super()._update_returned()
        unclaimed = self._returned.parameters if self._returned and self.mesh.ep > 1 else []
        if any(self.spreads[parameter].is_one_expert for parameter in unclaimed):
            # They are plain tensors, so `clip_grad_norm_` would give each rank another norm.
            raise TrainingError(
                "with ep, transformers 4.57's experts need elastic.ShardedOptimizer, since a plain "
                "optimizer and clip_grad_norm_ see only this rank's. Wrap the optimizer in one, "
                "or upgrade to transformers 5."
            )

    def end_backward(self) -> None:
        super().end_backward()
        if self.review:
            self.review.finish_backward()

    def on_backward(self, _: Tensor) -> None:
        if self.begin_backward():
            # Behind FSDP's own, which hands over the last gradients.
            _compat.after_backward(partial(_compat.after_backward, self.end_backward))


def _watch_backward(model: nn.Module, _: object, output: object) -> None:
    on_mesh: OnMesh | None = vars(model).get(_ATTRIBUTE)
    if on_mesh and not on_mesh.is_driven:
        for leaf in nested.tensors_in(output):
            if leaf.grad_fn is not None:
                leaf.register_hook(on_mesh.on_backward)  # type: ignore[no-untyped-call]


def _watch_parameter(parameter: Any, model: nn.Module) -> None:
    """A script may call another method than `forward`, or a part of the model."""
    if parameter.is_floating_point() or parameter.is_complex():
        # A frozen one takes no hook, and may be thawed later.
        trains = parameter.requires_grad
        parameter.requires_grad_().register_hook(partial(_on_gradient, weakref.ref(model)))
        parameter.requires_grad_(trains)


def _on_gradient(model: "weakref.ref[nn.Module]", gradient: Tensor) -> None:
    if (alive := model()) is not None:
        vars(alive)[_ATTRIBUTE].on_backward(gradient)
