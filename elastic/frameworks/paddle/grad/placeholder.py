"""The object in `p.grad` under a `ShardedOptimizer`. It has a shape, and no elements.

It is no tensor, so that a function of Paddle's which is not intercepted cannot take it for one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic.frameworks.paddle.grad import values
from elastic.frameworks.paddle.grad.calls import Call, Intercepted, as_number
from elastic.runtime.grad import views
from elastic.runtime.grad.buckets import DType
from elastic.runtime.grad.model_norms import ELEMENT_TESTS
from elastic.runtime.grad.views import NORM_TESTS, ZERO, Change, GradientView

_FORMAT_ANSWERS = {
    "is_dense": True,
    "is_selected_rows": False,
    "is_sparse": False,
    "is_dist": False,
}
_ALIASES = {"detach", "contiguous"}
_RESHAPES = {"reshape", "flatten", "ravel", "squeeze", "unsqueeze"}
_CONVERSIONS = {"clone", "cpu", "astype", "float", "double"}


class ShardedGradientPlaceholder(Intercepted):
    """Turns each Paddle call on a sharded gradient into one of its `GradientView`, or refuses.

    Paddle names this class in its error when a function that is not intercepted gets one.
    """

    priority = 2
    stop_gradient = True

    def __init__(
        self, view: GradientView, shape: Sequence[int], dtype: DType, *, test: str | None = None
    ) -> None:
        self.gradient_view = view
        self.shape = list(shape)
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.dtype = dtype
        # For the result of a test such as `isnan`, its name.
        self.test = test

    @property
    def data(self) -> "ShardedGradientPlaceholder":
        return self

    @data.setter
    def data(self, value: object) -> None:
        self._assign(value)

    def __repr__(self) -> str:
        return f"<sharded gradient of {self.gradient_view.sources[0].name}, shape {self.shape}>"

    def dispatch(self, call: Call) -> Any:
        name = call.name
        view = self.gradient_view
        if name in ("str", "format"):
            return repr(self)
        if name == "concat":
            return self._concatenate(call)
        if call.subject is not self:
            if name != "multiply" or len(call.arguments) != 2:
                view.refuse(name)
            return self.dispatch(replace(call, arguments=call.arguments[::-1]))
        if self.test:
            return self._finish_test(call)

        if name in _FORMAT_ANSWERS:
            return _FORMAT_ANSWERS[name]
        if name == "numel":
            return paddle.to_tensor(self.size)
        if name == "dim":
            return self.ndim
        if name == "zeros_like":
            return paddle.zeros(self.shape, call.argument(1, "dtype") or self.dtype)
        if name in _ALIASES:
            return self
        if name in _RESHAPES:
            return ShardedGradientPlaceholder(view, self._shape_after(call), self.dtype)
        if name in _CONVERSIONS:
            return self._convert(call)
        if name in ELEMENT_TESTS:
            return ShardedGradientPlaceholder(view.copy(), self.shape, paddle.bool, test=name)
        if name in ("copy_", "set_value"):
            self._assign(call.argument(1, "value", "other"))
            return self

        change = _change_in(call)
        if change is not None:
            target = self if call.is_in_place else self._with_view(view.copy())
            target.gradient_view.change(change)
            return target
        power = self._absolute_power(call)
        if power is not None:
            return self._with_view(power)
        return self._reduce(call)

    def _with_view(self, view: GradientView) -> "ShardedGradientPlaceholder":
        return ShardedGradientPlaceholder(view, self.shape, self.dtype)

    def _shape_after(self, call: Call) -> list[int]:
        if call.name == "reshape":
            shape = call.argument(1, "shape")
            return list(np.broadcast_to(False, self.shape).reshape(shape).shape)
        # The others tell only by running, and one byte an element costs the least.
        return list(call.run_on(paddle.empty(self.shape, "bool")).shape)

    def _convert(self, call: Call) -> "ShardedGradientPlaceholder":
        sample = paddle.zeros([1], self.dtype)
        converted = call.run_on(sample)
        # `float(gradient)` has the same name as the conversion.
        if not (isinstance(converted, Tensor) and converted.is_floating_point()):
            self.gradient_view.refuse(call.name)
        if converted is sample:
            return self
        return ShardedGradientPlaceholder(self.gradient_view.copy(), self.shape, converted.dtype)

    def _assign(self, value: object) -> None:
        """Sets the elements, as in `p.grad.set_value(p.grad / 2)`."""
        operation = "assigning its elements"
        if not isinstance(value, ShardedGradientPlaceholder) or value.test:
            self.gradient_view.refuse(operation)
        self.gradient_view.assign(value.gradient_view, operation)

    def _absolute_power(self, call: Call) -> GradientView | None:
        """Returns the result of `abs`, a square or a power, or None for any other call."""
        view = self.gradient_view
        if call.name == "abs":
            return view.absolute()
        # The square of a complex number is not that of its absolute value.
        if self.dtype in (paddle.complex64, paddle.complex128) and view.exponent is None:
            return None
        other = call.argument(1, "y", "other", "exponent")
        is_with_itself = getattr(other, "gradient_view", None) is view
        if call.name == "square" or (call.name == "multiply" and is_with_itself):
            return view.power(2.0)
        exponent = as_number(other) if call.name == "pow" else None
        return None if exponent is None else view.power(exponent)

    def _reduce(self, call: Call) -> Tensor:
        """Returns a norm, sum, mean or maximum of all the elements. Refuses any other call."""
        view = self.gradient_view
        order = call.norm_order()
        total = None
        if order is not None:
            total = view.norm(order)
        elif call.is_over_all():
            total = view.reduce(call.name, self.size)
        if total is None:
            view.refuse("reading its elements" if call.name == "array" else call.name)

        result = values.scalar(total, self.dtype)
        source = view.sources[0]
        if len(view.sources) == 1:
            return values.of_one_gradient(result, source.number, source.model_norms)
        source.model_norms.note_total(total)
        return result

    def _finish_test(self, call: Call) -> Tensor:
        """Serves the call after a test, such as the `any` of `grad.isnan().any()`."""
        test = NORM_TESTS.get((self.test or "", call.name))
        if test is None or not call.is_over_all():
            self.gradient_view.refuse(f"{call.name} of {self.test}")
        return paddle.to_tensor(self.gradient_view.passes(test))

    def _concatenate(self, call: Call) -> "ShardedGradientPlaceholder":
        parts = call.subject
        for part in parts:
            if not isinstance(part, ShardedGradientPlaceholder) or part.test or part.ndim != 1:
                self.gradient_view.refuse("concat, except of flattened gradients")
        view = views.concatenate([part.gradient_view for part in parts])
        return ShardedGradientPlaceholder(view, [sum(part.size for part in parts)], self.dtype)


def _change_in(call: Call) -> Change | None:
    """Returns the change that the call makes to each element, if it is one that shards allow."""
    factor = call.factor()
    if factor is not None:
        return views.scale(factor)
    fills_with_zero = call.name == "fill_" and as_number(call.argument(1, "value")) == 0
    if call.name == "zero_" or fills_with_zero:
        return ZERO
    if call.name in ("clip", "clip_"):
        bounds = (call.argument(1, "min"), call.argument(2, "max"))
        if all(bound is None or as_number(bound) is not None for bound in bounds):
            return Change("clamp", tuple(map(as_number, bounds)))
    return None
