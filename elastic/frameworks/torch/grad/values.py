"""Follows the numbers that a script takes from single gradients, where a rank lacks parameters.

`clip_grad_norm_` stacks each gradient's norm, and takes the norm of those. A script may instead add
up their squares. At that second step the other ranks' numbers are brought in.
"""

from typing import Any

import torch
from torch import Tensor

from elastic.frameworks.torch import _compat, transfers
from elastic.frameworks.torch.grad.calls import Call, as_number
from elastic.runtime.grad.model_norms import ELEMENT_TESTS, REORDERINGS, GradientNumber, ModelNorms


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
        if call.is_metadata:
            return call.run()
        # A gradient that is multiplied by one of these must serve the call itself.
        if not all(issubclass(cls, kind) or kind is torch.nn.Parameter for kind in types):
            return NotImplemented
        with _compat.without_subclass_functions():
            return _dispatch(call)


def of_one_gradient(value: Tensor, number: int, model_norms: ModelNorms) -> Tensor:
    """Marks a scalar as computed from the gradient of that parameter, where that matters."""
    if not model_norms.lacks_parameters:
        return value
    if not value.is_floating_point():
        model_norms.note_test()
        return value
    return _mark(value, model_norms, [number])


def _mark(
    tensor: Tensor,
    model_norms: ModelNorms,
    numbers: list[int | None],
    *,
    terms: list[float] | None = None,
) -> GradientValues:
    tensor.__class__ = GradientValues
    assert isinstance(tensor, GradientValues)
    tensor.model_norms = model_norms
    tensor.numbers = numbers
    tensor.terms = terms
    return tensor


def _dispatch(call: Call) -> Any:
    marked = call.operands(GradientValues)
    first = marked[0]
    model_norms = first.model_norms
    if call.name in ("add", "add_") and _adds_gradients_numbers(call):
        return _add(call, model_norms)
    if any(values.terms for values in marked):
        # A sum that has stopped short of this rank's last gradient.
        raise model_norms.partial_norm_error()
    if call.needs_plain_tensor:
        return call.run_on_plain_copy()

    result = call.run()
    if call.name == "item" and first.numbers[0] is not None:
        return GradientNumber.from_item(result, model_norms, first.numbers[0])
    followed = _follow(call, result, marked) if isinstance(result, Tensor) else None
    if followed is not None:
        return followed
    if call.name in ELEMENT_TESTS:
        model_norms.note_test()
    else:
        model_norms.note_reading(number for values in marked for number in values.numbers)
    return result


def _follow(call: Call, result: Tensor, marked: list[GradientValues]) -> Tensor | None:
    """Returns what the script gets for the result, or None if its use cannot be followed."""
    first = marked[0]
    model_norms = first.model_norms
    if any(result is argument for argument in call.arguments):
        return result if result is first and len(marked) == 1 else None
    if call.name in ("stack", "cat") and result.ndim == 1:
        numbers = [number for part in call.argument(0, "tensors") for number in _numbers_of(part)]
        return _mark(result, model_norms, numbers)
    if call.subject is first and first.ndim and not result.ndim and call.name != "getitem":
        # It reduces the vector, so it must see the whole model's. A vector of one is still a
        # selection, unless it is a gradient's number in another shape.
        gathered = model_norms.gather_vector(first.numbers, first.flatten().tolist())
        # On the host if it can be, where reading the total is no wait for the device.
        device = first.device if len(call.operands(Tensor)) > 1 else torch.device("cpu")
        total: Tensor = call.run_on(transfers.from_numbers(gathered, device, first.dtype))
        model_norms.note_total(total.item())
        return transfers.to_device(total, first.device)
    is_elementwise = result.numel() == first.numel() and result.is_floating_point()
    is_of_same_gradients = all(values.numbers == first.numbers for values in marked)
    if is_elementwise and is_of_same_gradients and call.name not in REORDERINGS:
        return _mark(result, model_norms, first.numbers)
    return None


def _numbers_of(value: object) -> list[int | None]:
    if isinstance(value, GradientValues):
        return value.numbers
    return [None] * (value.numel() if isinstance(value, Tensor) else 1)


def _adds_gradients_numbers(call: Call) -> bool:
    """Returns False for such as `norm + 1e-6`, which is still one gradient's number."""
    operands = call.arguments
    if len(operands) != 2 or call.keywords:
        return False
    if any(as_number(operand) is None for operand in operands):
        return False
    if any(isinstance(operand, GradientValues) and operand.terms for operand in operands):
        return True
    others = [operand for operand in operands if not isinstance(operand, GradientValues)]
    if others:
        # `sum` starts from zero.
        return as_number(others[0]) == 0
    return bool(operands[0].numbers != operands[1].numbers)


def _add(call: Call, model_norms: ModelNorms) -> Tensor:
    """Adds two scalars. Once the sum has all of this rank's gradients, it gets the others' too."""
    numbers: list[int | None] = []
    terms: list[float] = []
    for operand in call.arguments:
        numbers += _numbers_of(operand)
        terms += getattr(operand, "terms", None) or [float(operand)]
    result: Tensor = call.run()
    of_gradients = [number for number in numbers if number is not None]
    if not model_norms.covers_this_rank(set(of_gradients)):
        if len(of_gradients) == 1:
            return _mark(result, model_norms, [of_gradients[0]])
        return _mark(result, model_norms, numbers, terms=terms)

    result.fill_(sum(model_norms.gather_vector(numbers, terms)))
    if isinstance(result, GradientValues):
        # After `+=`.
        vars(result).clear()
        result.__class__ = Tensor  # type: ignore[assignment]
    model_norms.note_total(result.item())
    return result
