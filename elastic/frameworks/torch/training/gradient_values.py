"""Numbers from single gradients, on a rank that has only some of the model's parameters.

`clip_grad_norm_` stacks each gradient's norm, and takes the norm of those. A script may instead add
up their squares. At that second step the other ranks' numbers are brought in.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.training.calls import Call, number_in
from elastic.runtime.gradient_numbers import GradientNumber
from elastic.runtime.model_norms import ModelNorms

# Their result says nothing of the values, or only shows them.
_DESCRIPTIONS = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad"}
# What a script does to a norm ahead of summing it over the stages itself.
_KEEP_TOTAL = {"pow", "square", "to", "float", "double", "clone", "detach", "reshape"}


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
        if call.name in _DESCRIPTIONS:
            return call.run()
        # A gradient that is multiplied by one must hear of that.
        if not all(issubclass(cls, kind) or kind is torch.nn.Parameter for kind in types):
            return NotImplemented
        with _compat.without_subclass_functions():
            return _serve(call)


class ModelTotal(Tensor):
    """A number that all stages' gradients are in already, or one computed from it."""

    model_norms: ModelNorms

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if not all(issubclass(cls, kind) or kind is torch.nn.Parameter for kind in types):
            return NotImplemented
        call = Call(function, tuple(arguments), keywords or {})
        with _compat.without_subclass_functions():
            norms = call.operands(cls)[0].model_norms
            if call.name == "all_reduce" and call.argument(1, "op") == dist.ReduceOp.SUM:
                group = call.argument(2, "group") or dist.group.WORLD
                norms.check_sum_of_total(dist.get_process_group_ranks(group))
            if call.needs_plain_tensor:
                return call.run_on_plain_subject()
            result = call.run()
            is_number = type(result) is Tensor and result.numel() == 1
            return _as_total(result, norms) if is_number and call.name in _KEEP_TOTAL else result


def _as_total(value: Tensor, norms: ModelNorms) -> ModelTotal:
    value.__class__ = ModelTotal
    assert isinstance(value, ModelTotal)
    value.model_norms = norms
    return value


def of_one_gradient(value: Tensor, number: int, model_norms: ModelNorms) -> Tensor:
    """Marks a scalar as computed from the gradient of that parameter, where that matters."""
    if not (model_norms.lacks_parameters and value.is_floating_point()):
        return value
    model_norms.note_read(number)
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
        return GradientNumber(result, first.model_norms, {number: result})
    if not isinstance(result, Tensor) or any(result is given for given in call.arguments):
        return result
    if call.name in ("stack", "cat") and result.ndim == 1:
        numbers = [number for part in call.argument(0, "tensors") for number in _numbers_of(part)]
        return _marked(result, first.model_norms, numbers)
    if call.subject is first and first.ndim and not result.ndim and call.name != "getitem":
        # A vector of one is still a selection, unless it is a gradient's number in another shape.
        total = call.function(_of_whole_model(first), *call.arguments[1:], **call.keywords)
        return _as_total(total, first.model_norms)
    is_elementwise = result.numel() == first.numel() and result.is_floating_point()
    if is_elementwise and len(marked) == 1 and call.name not in ("sort", "flip", "roll"):
        return _marked(result, first.model_norms, first.numbers)
    return result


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
    return _as_total(result.fill_(sum(_gathered(norms, numbers, terms))), norms)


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
