"""Follows the numbers that a script takes from single gradients, where a rank lacks parameters.

`clip_grad_norm_` stacks each gradient's norm, and takes the norm of those. A script may instead add
up their squares. At that second step the other ranks' numbers are brought in.
"""

from typing import Any

import paddle
from paddle import Tensor

from elastic.frameworks.paddle.grad.calls import Call, Intercepted, as_number, plain_of
from elastic.runtime.grad.buckets import DType
from elastic.runtime.grad.model_norms import ELEMENT_TESTS, REORDERINGS, GradientNumber, ModelNorms

# Their result says nothing of the values, or only shows them.
_METADATA = {"dim", "ndimension", "numel", "element_size", "repr", "str", "format"}


class GradientValues(Intercepted, Tensor):
    """One gradient's number, a vector of such, or their sum so far."""

    def __init__(
        self,
        plain: Tensor,
        model_norms: ModelNorms,
        numbers: list[int | None],
        *,
        partial_sum: GradientNumber | None = None,
    ) -> None:
        Tensor.__init__(self, plain)
        self.plain = plain
        self.model_norms = model_norms
        # For each element, its parameter's number. None for any other value.
        self.numbers = numbers
        # Set for a sum of several.
        self.partial_sum = partial_sum

    def dispatch(self, call: Call) -> Any:
        if call.name == "add_n":
            return sum(call.subject)
        if call.name == "add" and len(call.arguments) == 2 and not call.keywords:
            left, right = map(_as_term, call.arguments)
            if left is not None and right is not None:
                return self._as_tensor(left + right, like=call.run())
        marked = call.intercepted()
        if any(values.partial_sum is not None for values in marked):
            # A sum that has stopped short of this rank's last gradient.
            raise self.model_norms.partial_norm_error()

        result = call.run()
        if call.name == "item" and self.size == 1 and self.numbers[0] is not None:
            return GradientNumber.from_item(result, self.model_norms, self.numbers[0])
        if call.name in _METADATA or call.name.startswith("is_"):
            return result
        followed = self._follow(call, result) if isinstance(result, Tensor) else None
        if followed is not None:
            return followed
        if call.name in ELEMENT_TESTS:
            self.model_norms.note_test()
        else:
            self.model_norms.note_reading(number for values in marked for number in values.numbers)
        return result

    def _follow(self, call: Call, result: Tensor) -> Tensor | None:
        """Returns what the script gets for the result, or None if its use cannot be followed."""
        is_of_same_gradients = all(values.numbers == self.numbers for values in call.intercepted())
        if call.is_in_place:
            return result if call.subject is self and is_of_same_gradients else None
        if call.name in ("stack", "concat") and result.size == len(call.subject):
            numbers = [getattr(part, "numbers", [None])[0] for part in call.subject]
            return GradientValues(result, self.model_norms, numbers)
        if call.subject is self and self.ndim and not result.ndim and call.name != "getitem":
            # It reduces the vector, so it must see the whole model's.
            gathered = self.model_norms.gather_vector(self.numbers, self.plain.flatten().tolist())
            total: Tensor = call.run_on(paddle.to_tensor(gathered, "float64").astype(self.dtype))
            self.model_norms.note_total(float(total))
            return total
        is_elementwise = result.size == self.size and result.is_floating_point()
        if is_elementwise and is_of_same_gradients and call.name not in REORDERINGS:
            return GradientValues(result, self.model_norms, self.numbers)
        return None

    def _as_tensor(self, total: float, like: Tensor) -> Tensor:
        """Returns a sum as a tensor, which is still followed unless it is the whole model's."""
        if not isinstance(total, GradientNumber):
            return paddle.full_like(like, total)
        partial_sum = total if len(total.terms) > 1 else None
        first_number = next(iter(total.terms))
        return GradientValues(like, self.model_norms, [first_number], partial_sum=partial_sum)


def scalar(value: float, dtype: DType) -> Tensor:
    """Returns a scalar tensor of that dtype, or for a complex one of its real counterpart."""
    real: dict[DType, DType] = {paddle.complex64: paddle.float32, paddle.complex128: paddle.float64}
    dtype = real.get(dtype, dtype)
    return paddle.to_tensor(value, "float64").astype(dtype)


def of_one_gradient(value: Tensor, number: int, model_norms: ModelNorms) -> Tensor:
    """Marks a scalar as computed from the gradient of that parameter, where that matters."""
    if not model_norms.lacks_parameters:
        return value
    if not value.is_floating_point():
        model_norms.note_test()
        return value
    return GradientValues(value, model_norms, [number])


def _as_term(value: object) -> float | None:
    """Returns a term of a sum over gradients: a `GradientNumber`, or the zero that starts it.

    Any other value gives None: `norm + 1e-6` is still one gradient's number.
    """
    number = as_number(plain_of(value))
    if number is None:
        return None
    if not isinstance(value, GradientValues) or value.numbers[0] is None:
        return number if number == 0 else None
    if value.partial_sum is not None:
        return value.partial_sum
    return GradientNumber(number, value.model_norms, terms={value.numbers[0]: number})
