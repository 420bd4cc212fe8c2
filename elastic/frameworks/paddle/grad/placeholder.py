"""The object in `p.grad` under a `ShardedOptimizer`. It has a shape, and no elements.

It is no tensor, so that a function of Paddle's which is not intercepted cannot take it for one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic.frameworks.paddle.grad import values as gradient_values
from elastic.frameworks.paddle.grad.calls import Call, Intercepted, number_in
from elastic.runtime.grad import views
from elastic.runtime.grad.views import ZERO, Change, GradientView

_FORMS = {"is_dense": True, "is_selected_rows": False, "is_sparse": False, "is_dist": False}
_ALIASES = {"detach", "contiguous"}
_RESHAPES = {"reshape", "flatten", "ravel", "squeeze", "unsqueeze"}
# Of the norm: whether any element passes the test, or whether all do.
_TESTS: dict[tuple[str, str], Callable[[float], bool]] = {
    ("isnan", "any"): math.isnan,
    ("isinf", "any"): math.isinf,
    ("isfinite", "all"): math.isfinite,
}


class ShardedGradientPlaceholder(Intercepted):
    priority = 2
    stop_gradient = True

    def __init__(
        self, gradient: GradientView, shape: Sequence[int], dtype: Any, test: str | None = None
    ) -> None:
        """`test` is set for the result of one such as `isnan`."""
        self.gradient_view = gradient
        self.shape = list(shape)
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.dtype = dtype
        self.test = test

    @property
    def data(self) -> "ShardedGradientPlaceholder":
        return self

    @data.setter
    def data(self, value: object) -> None:
        self._assign(value)

    def __repr__(self) -> str:
        return f"<sharded gradient of {self.gradient_view.sources[0].name}, shape {self.shape}>"

    def serve(self, call: Call) -> Any:
        name = call.name
        gradient = self.gradient_view
        if name in ("str", "format"):
            return repr(self)
        if name == "concat":
            return self._concatenate(call)
        if call.subject is not self:
            if name != "multiply" or len(call.arguments) != 2:
                gradient.refuse(name)
            return self.serve(Call(name, call.function, call.arguments[::-1], call.keywords))
        if self.test:
            return self._finish_test(call)
        if name in _FORMS:
            return _FORMS[name]
        if name in ("numel", "dim"):
            return paddle.to_tensor(self.size) if name == "numel" else self.ndim
        if name == "zeros_like":
            return paddle.zeros(self.shape, call.argument(1, "dtype") or self.dtype)
        if name in _ALIASES:
            return self
        if name in _RESHAPES:
            return ShardedGradientPlaceholder(gradient, self._shape_after(call), self.dtype)
        if name in ("clone", "cpu", "astype", "float", "double"):
            return self._convert(call)
        if name in ("isnan", "isinf", "isfinite"):
            return ShardedGradientPlaceholder(gradient.copy(), self.shape, paddle.bool, name)
        if name in ("copy_", "set_value"):
            self._assign(call.argument(1, "value", "other"))
            return self
        if (change := _change_in(call)) is not None:
            target = self if call.is_in_place else self._derived(gradient.copy())
            target.gradient_view.change(change)
            return target
        if (derived := self._absolute_power(call)) is not None:
            return self._derived(derived)
        return self._reduce(call)

    def _derived(self, gradient: GradientView) -> "ShardedGradientPlaceholder":
        return ShardedGradientPlaceholder(gradient, self.shape, self.dtype)

    def _shape_after(self, call: Call) -> list[int]:
        if call.name == "reshape":
            shape = call.argument(1, "shape")
            return list(np.broadcast_to(False, self.shape).reshape(shape).shape)
        # The others tell only by running, and one byte an element costs the least.
        blank = paddle.empty(self.shape, "bool")
        return list(call.function(blank, *call.arguments[1:], **call.keywords).shape)

    def _convert(self, call: Call) -> "ShardedGradientPlaceholder":
        sample = paddle.zeros([1], self.dtype)
        converted = call.function(sample, *call.arguments[1:], **call.keywords)
        # `float(gradient)` has the same name as the conversion.
        if not (isinstance(converted, Tensor) and converted.is_floating_point()):
            self.gradient_view.refuse(call.name)
        if converted is sample:
            return self
        return ShardedGradientPlaceholder(self.gradient_view.copy(), self.shape, converted.dtype)

    def _assign(self, value: object) -> None:
        """As in `p.grad.set_value(p.grad / 2)`."""
        gradient = self.gradient_view
        for source in gradient.sources:
            source.collect()
        if not isinstance(value, ShardedGradientPlaceholder) or value.test or gradient.versions:
            gradient.refuse("assigning its elements")
        value.gradient_view.become_gradient(gradient.sources[0])

    def _absolute_power(self, call: Call) -> GradientView | None:
        gradient = self.gradient_view
        if call.name == "abs":
            return gradient.absolute()
        # The square of a complex number is not that of its absolute value.
        if self.dtype in (paddle.complex64, paddle.complex128) and gradient.exponent is None:
            return None
        other = call.argument(1, "y", "other", "exponent")
        is_with_itself = getattr(other, "gradient_view", None) is gradient
        if call.name == "square" or (call.name == "multiply" and is_with_itself):
            return gradient.power(2.0)
        exponent = number_in(other) if call.name == "pow" else None
        return None if exponent is None else gradient.power(exponent)

    def _reduce(self, call: Call) -> Tensor:
        gradient = self.gradient_view
        name = call.name if call.is_over_all() else None
        order = call.norm_order()
        if order is not None:
            values = gradient.norms(order)
        elif name == "sum":
            values = gradient.sums()
            order = 1.0
        elif name == "mean" and len(gradient.sources) == 1:
            values = [gradient.sums()[0] / self.size]
            order = 1.0
        elif name == "max":
            values = gradient.maxima()
            order = math.inf
        else:
            gradient.refuse("reading its elements" if call.name == "array" else call.name)
        sources: Any = gradient.sources
        norms = sources[0].model_norms
        if len(sources) == 1:
            value = gradient_values.scalar(values[0], self.dtype)
            return gradient_values.of_one_gradient(value, sources[0].number, norms)
        if norms.lacks_parameters:
            numbers = [source.number for source in sources]
            values = norms.gather(dict(zip(numbers, values, strict=True)))
        total = float(np.linalg.norm(values, order))
        norms.note_total(total)
        return gradient_values.scalar(total, self.dtype)

    def _finish_test(self, call: Call) -> Tensor:
        answer = _TESTS.get((self.test or "", call.name))
        if answer is None or not call.is_over_all():
            self.gradient_view.refuse(f"{call.name} of {self.test}")
        return paddle.to_tensor(answer(sum(self.gradient_view.norms(2.0))))

    def _concatenate(self, call: Call) -> "ShardedGradientPlaceholder":
        parts = call.subject
        for part in parts:
            if not isinstance(part, ShardedGradientPlaceholder) or part.test or part.ndim != 1:
                self.gradient_view.refuse("concat, except of flattened gradients")
        gradient = views.concatenate([part.gradient_view for part in parts])
        return ShardedGradientPlaceholder(gradient, [sum(part.size for part in parts)], self.dtype)


def _change_in(call: Call) -> Change | None:
    if (factor := call.factor()) is not None:
        return views.scale(factor)
    is_filled_with_zero = call.name == "fill_" and number_in(call.argument(1, "value")) == 0
    if call.name == "zero_" or is_filled_with_zero:
        return ZERO
    if call.name in ("clip", "clip_"):
        bounds = (call.argument(1, "min"), call.argument(2, "max"))
        if all(bound is None or number_in(bound) is not None for bound in bounds):
            return Change("clamp", tuple(map(number_in, bounds)))
    return None
