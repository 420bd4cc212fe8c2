"""The tensors in `p.grad` of a cut model with a plain optimizer.

They have this rank's part of the gradient, but a reduction to one number is of the whole gradient.
"""

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic.errors import TrainingError
from elastic.frameworks.paddle.grad import values as gradient_values
from elastic.frameworks.paddle.grad.calls import Call, Intercepted
from elastic.runtime.grad.model_norms import LocalGradient

# How the results for the parts make that for the whole.
_COMBINATIONS: dict[str, Any] = {
    **dict.fromkeys(("sum", "count_nonzero", "dot"), np.sum),
    **dict.fromkeys(("max", "any"), np.max),
    **dict.fromkeys(("min", "all"), np.min),
}
_REDUCTIONS = {*_COMBINATIONS, "mean", "std", "var", "median"}
# Their result may have the gradient's own memory.
_ALIASES = {"detach", "contiguous", "reshape", "flatten", "view", "squeeze", "unsqueeze", "getitem"}
_READINGS = {"numpy", "array", "tolist", "item"}
_SUMS = {"add", "subtract", "sub", "rsub"}


class TrackedGradient(Intercepted, Tensor):
    priority = 1

    def __init__(
        self, plain: Tensor, origins: tuple[LocalGradient, ...], is_gradient: bool = False
    ) -> None:
        """It is the gradient in `origins`, or has been computed from those."""
        Tensor.__init__(self, plain)
        self.plain = plain
        self.origins = origins
        self.is_gradient = is_gradient

    @property
    def data(self) -> "TrackedGradient":
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        self.origins[0].norm = None
        self.plain.data = value
        Tensor.__init__(self, self.plain)

    def serve(self, call: Call) -> Any:
        is_reduction = call.name == "dot" or (call.name in _REDUCTIONS and call.is_over_all())
        if call.subject is self and (is_reduction or call.norm_order() is not None):
            return self._reduce(call)
        if call.subject is self and call.name in ("getitem", "setitem"):
            self._check_may_index(call.argument(1))
        if call.subject is self and call.is_in_place:
            self._note_change(call.factor())
        if _may_be_manual_update(call):
            self.origins[0].model_norms.check_step()
        if call.name in _READINGS:
            numbers = [origin.spec.number for origin in self.origins]
            self.origins[0].model_norms.note_reading(numbers)
        result = call.run()
        if not isinstance(result, Tensor) or call.is_in_place or call.name == "deepcopy":
            return result
        if call.name in _ALIASES and result.size != self.size:
            # The script may change some elements through it.
            self.origins[0].norm = None
        tracked = [given for given in call.intercepted() if isinstance(given, TrackedGradient)]
        if result.size < self.size:
            self._check_may_shrink(call)
            return result
        origins = {origin.spec.number: origin for given in tracked for origin in given.origins}
        is_gradient = self.is_gradient and (call.name in _ALIASES or result is self.plain)
        return TrackedGradient(result, tuple(origins.values()), is_gradient)

    def _check_may_index(self, index: Any) -> None:
        """A position would mean another element on each rank. A mask would not."""
        is_all = index is Ellipsis or (isinstance(index, slice) and index == slice(None))
        is_mask = isinstance(index, Tensor) and index.dtype == paddle.bool
        if any(origin.spec.is_sharded for origin in self.origins) and not (is_all or is_mask):
            raise TrainingError(
                f"on {self.origins[0].model_norms.mesh} this rank has only a part of this "
                "gradient, so it cannot be indexed by position. Use a hook from register_hook, "
                "which gets the whole gradient."
            )

    def _check_may_shrink(self, call: Call) -> None:
        """A sum along an axis, for one, would leave out the other ranks' parts."""
        is_sharded = any(origin.spec.is_sharded for origin in self.origins)
        if is_sharded and call.name not in _ALIASES and call.name != "numel":
            raise TrainingError(
                f"on {self.origins[0].model_norms.mesh} this rank has only a part of this "
                f"gradient, and cannot take this {call.name} of it. Use norm, sum, mean, max or "
                "min with no axis, or a hook from register_hook, which gets the whole gradient."
            )

    def _note_change(self, factor: float | None) -> None:
        local = self.origins[0]
        if factor is not None:
            local.model_norms.check_readings()
        if self.is_gradient:
            note_change(local, factor)

    def _reduce(self, call: Call) -> Any:
        local = self.origins[0]
        norms = local.model_norms
        is_sharded = any(origin.spec.is_sharded for origin in self.origins)
        if len(self.origins) > 1 and norms.lacks_parameters:
            raise norms.partial_norm_error()
        if is_sharded and (len(self.origins) > 1 or call.name in ("std", "var", "median")):
            raise TrainingError(
                f"on {norms.mesh} this rank has only a part of some gradients, and cannot take "
                f"this {call.name} of them. Take each gradient's norm or sum, and combine those."
            )
        if not is_sharded:
            value = call.run()
        elif self.is_gradient and local.norm is not None and call.norm_order() == 2:
            value = gradient_values.scalar(local.norm, self.dtype)
        else:
            value = self._reduce_over_parts(call)
        return gradient_values.of_one_gradient(value, local.spec.number, norms)

    def _reduce_over_parts(self, call: Call) -> Tensor:
        local = self.origins[0]
        spec = local.spec
        group = local.model_norms.mesh.group_in(spec.layout.grid, spec.sharded_axes, "gradients")
        assert group is not None
        # A rank may have none of it, and Paddle has no maximum of nothing.
        own = call.run() if self.size else paddle.zeros([], self.dtype)
        local.wait_for_other_parts()
        parts = [paddle.zeros([2], "float64") for _ in range(group.size)]
        group.all_gather(parts, paddle.to_tensor([float(own), self.size], "float64"))
        values, sizes = np.array([part.tolist() for part in parts if part[1]]).T
        if (order := call.norm_order()) is not None:
            # That of order 0 counts elements.
            whole = np.linalg.norm(values, order or 1)
        elif call.name == "mean":
            whole = np.average(values, weights=sizes)
        else:
            whole = _COMBINATIONS[call.name](values)
        return gradient_values.scalar(float(whole), own.dtype)


def _may_be_manual_update(call: Call) -> bool:
    """Whether it adds a gradient to another tensor. Not every way to set a weight can be seen."""
    if call.is_in_place:
        return not isinstance(call.subject, Intercepted)
    others = [given for given in call.arguments if not isinstance(given, Intercepted)]
    return call.name in _SUMS and any(isinstance(other, Tensor) and other.ndim for other in others)


def note_change(gradient: LocalGradient, factor: float | None) -> None:
    """After scaling by a factor its norm is still known, so reading that needs no other rank."""
    if gradient.norm is not None and factor is not None and math.isfinite(gradient.norm):
        gradient.norm *= abs(factor)
    else:
        gradient.norm = None
