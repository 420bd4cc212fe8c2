"""The tensors in `p.grad` of a sharded model with a plain optimizer.

They have this rank's shard of the gradient, but a reduction to one number is of the whole gradient.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic.errors import TrainingError
from elastic.frameworks.paddle.grad import values
from elastic.frameworks.paddle.grad.calls import Call, Intercepted
from elastic.runtime.grad.model_norms import READINGS, LocalGradient, ModelNorms

# How the results for the shards make that for the whole.
_COMBINATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum", "count_nonzero", "dot"), np.sum),
    **dict.fromkeys(("max", "any"), np.max),
    **dict.fromkeys(("min", "all"), np.min),
}
# These do not follow from the results for the shards.
_NOT_COMBINABLE = {"std", "var", "median"}
_REDUCTIONS = {*_COMBINATIONS, "mean", *_NOT_COMBINABLE}
# Their result may have the gradient's own memory.
_ALIASES = {"detach", "contiguous", "reshape", "flatten", "view", "squeeze", "unsqueeze", "getitem"}
_SUMS = {"add", "subtract", "sub", "rsub"}


class TrackedGradient(Intercepted, Tensor):
    """A gradient, or a tensor that the script has computed from one or several."""

    priority = 1

    def __init__(
        self, plain: Tensor, origins: tuple[LocalGradient, ...], is_gradient: bool = False
    ) -> None:
        Tensor.__init__(self, plain)
        self.plain = plain
        # The gradients that it was computed from.
        self.origins = origins
        # Whether it is the gradient in `origins` itself, or a view of that.
        self.is_gradient = is_gradient

    @property
    def data(self) -> "TrackedGradient":
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        self.origins[0].norm = None
        self.plain.data = value
        Tensor.__init__(self, self.plain)

    def dispatch(self, call: Call) -> Any:
        if call.subject is self:
            if _reduces_to_scalar(call):
                return self._reduce(call)
            if call.name in ("getitem", "setitem"):
                self._check_may_index(call.argument(1))
            if call.is_in_place:
                self._note_change(call.factor())
        if _may_be_manual_update(call):
            self._model_norms.check_step()
        if call.name in READINGS:
            self._model_norms.note_reading(origin.spec.number for origin in self.origins)

        result = call.run()
        if not isinstance(result, Tensor) or call.is_in_place or call.name == "deepcopy":
            return result
        if call.name in _ALIASES and result.size != self.size:
            # The script may change some elements through it.
            self.origins[0].norm = None
        if result.size < self.size:
            self._check_may_shrink(call)
            return result
        by_number = {
            origin.spec.number: origin
            for operand in call.intercepted()
            if isinstance(operand, TrackedGradient)
            for origin in operand.origins
        }
        is_gradient = self.is_gradient and (call.name in _ALIASES or result is self.plain)
        return TrackedGradient(result, tuple(by_number.values()), is_gradient)

    @property
    def _model_norms(self) -> ModelNorms:
        return self.origins[0].model_norms

    @property
    def _is_of_shards(self) -> bool:
        return any(origin.spec.is_sharded for origin in self.origins)

    def _check_may_index(self, index: object) -> None:
        """Refuses a position, which would mean another element on each rank. A mask would not."""
        is_all = index is Ellipsis or (isinstance(index, slice) and index == slice(None))
        is_mask = isinstance(index, Tensor) and index.dtype == paddle.bool
        if self._is_of_shards and not (is_all or is_mask):
            raise TrainingError(
                f"on {self._model_norms.mesh} this rank has only a part of this "
                "gradient, so it cannot be indexed by position. Use a hook from register_hook, "
                "which gets the whole gradient."
            )

    def _check_may_shrink(self, call: Call) -> None:
        """Refuses such as a sum along an axis, which would leave out the other ranks' shards."""
        if self._is_of_shards and call.name not in _ALIASES and call.name != "numel":
            raise TrainingError(
                f"on {self._model_norms.mesh} this rank has only a part of this "
                f"gradient, and cannot take this {call.name} of it. Use norm, sum, mean, max or "
                "min with no axis, or a hook from register_hook, which gets the whole gradient."
            )

    def _note_change(self, factor: float | None) -> None:
        if factor is not None:
            self._model_norms.check_readings()
        if self.is_gradient:
            note_change(self.origins[0], factor)

    def _reduce(self, call: Call) -> Tensor:
        local = self.origins[0]
        model_norms = self._model_norms
        is_of_several = len(self.origins) > 1
        if is_of_several and model_norms.lacks_parameters:
            raise model_norms.partial_norm_error()
        if self._is_of_shards and (is_of_several or call.name in _NOT_COMBINABLE):
            raise TrainingError(
                f"on {model_norms.mesh} this rank has only a part of some gradients, and cannot "
                f"take this {call.name} of them. Take each gradient's norm or sum, and combine "
                "those."
            )
        if not self._is_of_shards:
            value = call.run()
        elif self.is_gradient and local.norm is not None and call.norm_order() == 2:
            value = values.scalar(local.norm, self.dtype)
        else:
            value = self._reduce_over_shards(call)
        return values.of_one_gradient(value, local.spec.number, model_norms)

    def _reduce_over_shards(self, call: Call) -> Tensor:
        local = self.origins[0]
        spec = local.spec
        group = local.model_norms.mesh.host_group_in(
            spec.layout.grid, spec.sharded_axes, "gradients"
        )
        assert group is not None
        # A rank may have none of it, and Paddle has no maximum of nothing.
        local_result = call.run() if self.size else paddle.zeros([], self.dtype)
        local.wait_for_other_shards()
        # Each rank's result, and its number of elements.
        pairs = [paddle.zeros([2], "float64") for _ in range(group.size)]
        group.all_gather(pairs, paddle.to_tensor([float(local_result), self.size], "float64"))
        results, sizes = np.array([pair.tolist() for pair in pairs if pair[1]]).T
        order = call.norm_order()
        if order is not None:
            # That of order 0 counts elements.
            whole = np.linalg.norm(results, order or 1)
        elif call.name == "mean":
            whole = np.average(results, weights=sizes)
        else:
            whole = _COMBINATIONS[call.name](results)
        return values.scalar(float(whole), local_result.dtype)


def note_change(gradient: LocalGradient, factor: float | None) -> None:
    """Scales the gradient's known norm too, or for None forgets it.

    While the norm is known, reading it needs no other rank.
    """
    if gradient.norm is not None and factor is not None and math.isfinite(gradient.norm):
        gradient.norm *= abs(factor)
    else:
        gradient.norm = None


def _reduces_to_scalar(call: Call) -> bool:
    if call.name == "dot" or (call.name in _REDUCTIONS and call.is_over_all()):
        return True
    return call.norm_order() is not None


def _may_be_manual_update(call: Call) -> bool:
    """Returns whether it adds a gradient to another tensor. Not every update can be seen."""
    if call.is_in_place:
        return not isinstance(call.subject, Intercepted)
    others = [argument for argument in call.arguments if not isinstance(argument, Intercepted)]
    return call.name in _SUMS and any(isinstance(other, Tensor) and other.ndim for other in others)
