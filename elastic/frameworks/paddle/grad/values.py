"""Numbers from single gradients, on a rank that has only some of the model's parameters.

`clip_grad_norm_` stacks each gradient's norm, and takes the norm of those. A script may instead add
up their squares. At that second step the other ranks' numbers are brought in.
"""

from typing import Any

import paddle
from paddle import Tensor

from elastic.frameworks.paddle.grad.calls import Call, Intercepted, number_in, plain_of
from elastic.runtime.grad.model_norms import ModelNorms
from elastic.runtime.grad.numbers import GradientNumber

_TESTS = {"isnan", "isinf", "isfinite"}
# Their result says nothing of the values, or only shows them.
_DESCRIPTIONS = {"dim", "ndimension", "numel", "element_size", "repr", "str", "format"}


class GradientValues(Intercepted, Tensor):
    """One gradient's number, a vector of such, or their sum so far."""

    def __init__(
        self,
        plain: Tensor,
        model_norms: ModelNorms,
        numbers: list[int | None],
        total: GradientNumber | None = None,
    ) -> None:
        Tensor.__init__(self, plain)
        self.plain = plain
        self.model_norms = model_norms
        # For each element, its parameter's number. None for any other value.
        self.numbers = numbers
        # Set for a sum of several.
        self.total = total

    def serve(self, call: Call) -> Any:
        if call.name == "add_n":
            return sum(call.subject)
        if call.name == "add" and len(call.arguments) == 2 and not call.keywords:
            left, right = map(_as_number, call.arguments)
            if left is not None and right is not None and _is_sum(left, right):
                return self._sum(left + right, like=call.run())
        marked = call.intercepted()
        if any(values.total is not None for values in marked):
            raise self.model_norms.partial_norm_error()
        result = call.run()
        if call.name == "item" and self.size == 1 and self.numbers[0] is not None:
            return GradientNumber.read(result, self.model_norms, self.numbers[0])
        if call.name in _DESCRIPTIONS or call.name.startswith("is_"):
            return result
        if isinstance(result, Tensor) and (followed := self._follow(call, result)) is not None:
            return followed
        if call.name in _TESTS:
            self.model_norms.note_test()
        else:
            self.model_norms.note_reading(number for values in marked for number in values.numbers)
        return result

    def _follow(self, call: Call, result: Tensor) -> Tensor | None:
        """Returns what the script gets for the result, or None if its use cannot be followed."""
        is_alone = all(values.numbers == self.numbers for values in call.intercepted())
        if call.is_in_place:
            return result if call.subject is self and is_alone else None
        if call.name in ("stack", "concat") and result.size == len(call.subject):
            numbers = [getattr(part, "numbers", [None])[0] for part in call.subject]
            return GradientValues(result, self.model_norms, numbers)
        if call.subject is self and self.ndim and not result.ndim and call.name != "getitem":
            total: Tensor = call.function(
                self._of_whole_model(), *call.arguments[1:], **call.keywords
            )
            self.model_norms.note_total(float(total))
            return total
        is_elementwise = result.size == self.size and result.is_floating_point()
        if is_elementwise and is_alone and call.name not in ("sort", "flip", "roll"):
            return GradientValues(result, self.model_norms, self.numbers)
        return None

    def _sum(self, total: float, like: Tensor) -> Tensor:
        if not isinstance(total, GradientNumber):
            return paddle.full_like(like, total)
        several = total if len(total.terms) > 1 else None
        return GradientValues(like, self.model_norms, [next(iter(total.terms))], several)

    def _of_whole_model(self) -> Tensor:
        pairs = list(zip(self.numbers, self.plain.flatten().tolist(), strict=True))
        own = {number: value for number, value in pairs if number is not None}
        # Such as of a parameter outside the model, which every rank has.
        others = [value for number, value in pairs if number is None]
        if len(own) + len(others) < len(pairs):
            raise self.model_norms.partial_norm_error()
        values = self.model_norms.gather(own) + others
        return paddle.to_tensor(values, "float64").astype(self.dtype)


def scalar(value: float, dtype: Any) -> Tensor:
    """Real, for a complex dtype."""
    real = {paddle.complex64: paddle.float32, paddle.complex128: paddle.float64}.get(dtype, dtype)
    return paddle.to_tensor(value, "float64").astype(real)


def of_one_gradient(value: Tensor, number: int, model_norms: ModelNorms) -> Tensor:
    """Marks a scalar as computed from the gradient of that parameter, where that matters."""
    if not model_norms.lacks_parameters:
        return value
    if not value.is_floating_point():
        model_norms.note_test()
        return value
    return GradientValues(value, model_norms, [number])


def _as_number(value: Any) -> float | None:
    number = number_in(plain_of(value))
    if number is None or not isinstance(value, GradientValues) or value.numbers[0] is None:
        return number
    if value.total is not None:
        return value.total
    return GradientNumber(number, value.model_norms, {value.numbers[0]: number})


def _is_sum(left: float, right: float) -> bool:
    """Not such as `norm + 1e-6`, which is still one gradient's number."""
    return all(isinstance(term, GradientNumber) or term == 0 for term in (left, right))
