"""Numbers from single gradients, on a rank that has only some of the model's parameters.

`clip_grad_norm_` stacks each gradient's norm, and takes the norm of those. A script may instead add
up their squares. At that second step the other ranks' numbers are brought in.
"""

from typing import Any

import torch
from torch import Tensor

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad.calls import Call, number_in
from elastic.runtime.grad.model_norms import ModelNorms
from elastic.runtime.grad.numbers import GradientNumber

_TESTS = {"isnan", "isinf", "isfinite"}


class GradientValues(Tensor):
    """One gradient's number, a vector of such, or their sum so far."""

    model_norms: ModelNorms
    # For each element, or each term of a sum, its parameter's number. None for any other value.
    numbers: list[int | None]
    # Set for a sum of several.
    terms: list[float] | None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = Call(function, tuple(arguments), keywords or {})
        if call.is_description:
            return call.run()
        # A gradient that is multiplied by one must hear of that.
        if not all(issubclass(cls, kind) or kind is torch.nn.Parameter for kind in types):
            return NotImplemented
        with _compat.without_subclass_functions():
            return _serve(call)


def of_one_gradient(value: Tensor, number: int, model_norms: ModelNorms) -> Tensor:
    """Marks a scalar as computed from the gradient of that parameter, where that matters."""
    if not model_norms.lacks_parameters:
        return value
    if not value.is_floating_point():
        model_norms.note_test()
        return value
    return _marked(value, model_norms, [number])


def _marked(
    values: Tensor, norms: ModelNorms, numbers: list[int | None], terms: list[float] | None = None
) -> GradientValues:
    values.__class__ = GradientValues
    assert isinstance(values, GradientValues)
    values.model_norms = norms
    values.numbers = numbers
    values.terms = terms
    return values


def _serve(call: Call) -> Any:
    marked = call.operands(GradientValues)
    first = marked[0]
    if call.name in ("add", "add_") and _is_sum_of_scalars(call):
        return _add(call, first.model_norms)
    if any(values.terms for values in marked):
        raise first.model_norms.partial_norm_error()
    if call.needs_plain_tensor:
        return call.run_on_plain_subject()
    result = call.run()
    if call.name == "item" and (number := first.numbers[0]) is not None:
        return GradientNumber.read(result, first.model_norms, number)
    is_tensor = isinstance(result, Tensor)
    if is_tensor and (followed := _follow(call, result, marked)) is not None:
        return followed
    if call.name in _TESTS:
        first.model_norms.note_test()
    else:
        first.model_norms.note_reading(number for values in marked for number in values.numbers)
    return result


def _follow(call: Call, result: Tensor, marked: list[GradientValues]) -> Tensor | None:
    """Returns what the script gets for the result, or None if its use cannot be followed."""
    first = marked[0]
    norms = first.model_norms
    if any(result is given for given in call.arguments):
        return result if result is first and len(marked) == 1 else None
    if call.name in ("stack", "cat") and result.ndim == 1:
        numbers = [number for part in call.argument(0, "tensors") for number in _numbers_of(part)]
        return _marked(result, norms, numbers)
    if call.subject is first and first.ndim and not result.ndim and call.name != "getitem":
        # A vector of one is still a selection, unless it is a gradient's number in another shape.
        total: Tensor = call.function(_of_whole_model(first), *call.arguments[1:], **call.keywords)
        norms.note_total(total.item())
        return total
    is_elementwise = result.numel() == first.numel() and result.is_floating_point()
    is_alone = all(values.numbers == first.numbers for values in marked)
    if is_elementwise and is_alone and call.name not in ("sort", "flip", "roll"):
        return _marked(result, norms, first.numbers)
    return None


def _numbers_of(value: Any) -> list[int | None]:
    if isinstance(value, GradientValues):
        return value.numbers
    return [None] * (value.numel() if isinstance(value, Tensor) else 1)


def _is_sum_of_scalars(call: Call) -> bool:
    """Not such as `norm + 1e-6`, which is still one gradient's number."""
    operands = call.arguments
    if len(operands) != 2 or call.keywords or any(number_in(one) is None for one in operands):
        return False
    others = [operand for operand in operands if not isinstance(operand, GradientValues)]
    if any(isinstance(operand, GradientValues) and operand.terms for operand in operands):
        return True
    if others:
        return number_in(others[0]) == 0
    return bool(operands[0].numbers != operands[1].numbers)


def _add(call: Call, norms: ModelNorms) -> Tensor:
    numbers: list[int | None] = []
    terms: list[float] = []
    for operand in call.arguments:
        numbers += _numbers_of(operand)
        terms += getattr(operand, "terms", None) or [float(operand)]
    result: Tensor = call.run()
    own = [number for number in numbers if number is not None]
    if not norms.covers_this_rank(set(own)):
        is_single = len(own) == 1
        return _marked(
            result, norms, [own[0]] if is_single else numbers, None if is_single else terms
        )
    result.fill_(sum(_gathered(norms, numbers, terms)))
    if isinstance(result, GradientValues):
        # After `+=`.
        vars(result).clear()
        result.__class__ = Tensor  # type: ignore[assignment]
    norms.note_total(result.item())
    return result


def _of_whole_model(vector: GradientValues) -> Tensor:
    values = _gathered(vector.model_norms, vector.numbers, vector.flatten().tolist())
    return torch.tensor(values, dtype=torch.float64).to(vector.device, vector.dtype)


def _gathered(norms: ModelNorms, numbers: list[int | None], values: list[float]) -> list[float]:
    pairs = list(zip(numbers, values, strict=True))
    own = {number: value for number, value in pairs if number is not None}
    # Such as of a parameter outside the model, which every rank has.
    others = [value for number, value in pairs if number is None]
    if len(own) + len(others) < len(pairs):
        raise norms.partial_norm_error()
    return norms.gather(own) + others
