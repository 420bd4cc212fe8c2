"""The tensors in `p.grad` of a cut model with a plain optimizer.

They are ordinary tensors and DTensors, except that a reduction to one number is of the whole
gradient, and gives a plain scalar. So `clip_grad_norm_` can take them together. They have their
plain class back while an optimizer steps, and from the next pass on.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad import values
from elastic.frameworks.torch.grad.calls import Call
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.grad.model_norms import LocalGradient

_REDUCTIONS = {"sum", "mean", "max", "min", "any", "all", "count_nonzero", "std", "var", "dot"}
# Those that torch runs on all gradients at once, which fails for a mix of DTensors and tensors.
_SPLIT_FOREACH = {"norm", "mul_", "div_", "zero_", "clamp_min_", "clamp_max_"}
_READINGS = {"numpy", "array", "tolist", "item"}
_SUMS = {"add", "sub", "rsub", "subtract", "addcmul", "addcdiv"}
_ORIGIN = "_elastic_origin"
# Used as a set. Python's own weak references can bring a tensor back half destroyed.
_tracked: Any = WeakIdKeyDictionary()


@dataclass(eq=False)
class _Origin:
    """The gradients that a tensor was computed from."""

    gradients: tuple[LocalGradient, ...]
    # For a gradient itself, its count of changes while `LocalGradient.norm` holds.
    version: int | None = None
    # For one that is a DTensor, this rank's part, which counts its changes apart.
    part: Tensor | None = None


class _Tracked:
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = Call(function, tuple(arguments), keywords or {})
        if call.is_foreach and call.name in _SPLIT_FOREACH:
            return [own.function(*own.arguments, **own.keywords) for own in call.one_for_each()]
        with _compat.without_subclass_functions():
            return _serve(call)


class _WholeValue(Tensor):
    """A norm under FSDP2 alone, where scripts expect a DTensor and call its `full_tensor`."""

    def full_tensor(self) -> Tensor:
        return self.as_subclass(Tensor)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if any(issubclass(kind, _Tracked) for kind in types):
            return NotImplemented
        call = Call(function, tuple(arguments), keywords or {})
        with _compat.without_subclass_functions():
            if call.needs_plain_tensor:
                return call.run_on_plain_subject()
            result = call.run()
            is_norm = call.name in ("to", "stack", "linalg_vector_norm", "norm")
            return result.as_subclass(cls) if is_norm and type(result) is Tensor else result


def track(gradient: Tensor, local: LocalGradient) -> None:
    part = local_of(gradient)
    origin = _Origin((local,), part=None if part is gradient else part)
    _mark(gradient, origin)
    origin.version = version_of(gradient)


def local_gradient_of(tensor: Tensor | None) -> LocalGradient | None:
    origin: _Origin | None = vars(tensor).get(_ORIGIN) if tensor is not None else None
    return origin.gradients[0] if origin else None


def release(tensor: Tensor) -> None:
    """Gives it its plain class back, for good."""
    if isinstance(tensor, _Tracked):
        tensor.__class__ = type(tensor).__bases__[1]
    if vars(tensor).pop(_ORIGIN, None):
        del _tracked[tensor]


def release_copies() -> None:
    """A script may keep what it has computed from a gradient, such as a moving average."""
    for tensor in list(_tracked):
        if vars(tensor)[_ORIGIN].version is None:
            release(tensor)


def suspend() -> None:
    """For an optimizer's step, since torch has its fast paths only for its own classes."""
    for tensor in list(_tracked):
        if isinstance(tensor, _Tracked):
            tensor.__class__ = type(tensor).__bases__[1]


def resume() -> None:
    for tensor in list(_tracked):
        _mark(tensor, vars(tensor)[_ORIGIN])


def note_scaled(gradient: Tensor, factor: float, version_before: int) -> None:
    """Keeps its norm known, so that reading that needs no other rank."""
    origin: _Origin | None = vars(gradient).get(_ORIGIN)
    if origin and origin.version == version_before:
        origin.version = version_of(gradient)
        if (local := origin.gradients[0]).norm is not None:
            local.norm *= abs(factor)


def version_of(gradient: Tensor) -> int:
    origin: _Origin | None = vars(gradient).get(_ORIGIN)
    of_part = _compat.version_of(origin.part) if origin and origin.part is not None else 0
    return _compat.version_of(gradient) + of_part


@functools.cache
def _tracked_class(plain: type) -> type:
    return type(plain.__name__, (_Tracked, plain), {"__slots__": ()})


def _mark(tensor: Tensor, origin: _Origin) -> None:
    if not isinstance(tensor, _Tracked):
        tensor.__class__ = _tracked_class(type(tensor))
    vars(tensor)[_ORIGIN] = origin
    _tracked[tensor] = None


def _serve(call: Call) -> Any:
    name = call.name
    subject = call.subject
    origin: _Origin | None = vars(subject)[_ORIGIN] if isinstance(subject, _Tracked) else None
    if _may_be_manual_update(call):
        for given in call.operands(_Tracked)[:1]:
            vars(given)[_ORIGIN].gradients[0].model_norms.check_step()
    if origin is None:
        return _run_and_mark(call)
    if call.needs_plain_tensor:
        return call.run_on_plain_subject()
    if name == _compat.SHALLOW_COPY_CHECK and local_of(subject) is not subject:
        # `Module.to` swaps these two next, which torch refuses if either has a weak reference.
        for tensor in call.operands(Tensor):
            release(tensor)
        return call.run()
    if name in ("data", "detach"):
        # `data` would have a count of changes of its own.
        alias = subject.detach()
        _mark(alias, origin)
        return alias
    if name == "data=" and local_of(subject) is not subject:
        # A DTensor would keep its values.
        subject.copy_(call.arguments[1])
        return None
    if name in _READINGS or call.function.__name__ == "__float__":
        numbers = [local.spec.number for local in origin.gradients]
        origin.gradients[0].model_norms.note_reading(numbers)
    if name == "data=" and origin.version is not None:
        origin.version = -1
    is_over_all = not any(isinstance(given, int | tuple | list) for given in call.arguments[1:])
    is_reduction = name in _REDUCTIONS and is_over_all and call.keywords.keys() <= {"dtype"}
    if is_reduction or call.norm_order() is not None:
        return _reduce(call, origin)
    if (factor := call.factor()) is None:
        return _run_and_mark(call)
    if name.endswith("_"):
        origin.gradients[0].model_norms.check_readings()
    before = version_of(subject)
    result = _run_and_mark(call)
    if name.endswith("_"):
        note_scaled(subject, factor, before)
    return result


def _may_be_manual_update(call: Call) -> bool:
    """Whether it adds a gradient to another tensor. An assignment to `data` cannot be seen."""
    if call.name in _SUMS:
        return any(not isinstance(term, _Tracked) and term.ndim for term in call.operands(Tensor))
    if call.name.endswith("_") or call.name == "setitem":
        written = call.subject if call.is_foreach else [call.subject]
        return not any(isinstance(tensor, _Tracked) for tensor in written)
    return False


def _run_and_mark(call: Call) -> Any:
    result = call.run()
    if not isinstance(result, Tensor) or isinstance(result, torch.nn.Parameter):
        return result
    given = call.operands(Tensor)
    is_new = not any(result is tensor for tensor in given)
    if is_new and not isinstance(result, _Tracked | _WholeValue | values.GradientValues):
        origins = [vars(tensor)[_ORIGIN] for tensor in given if isinstance(tensor, _Tracked)]
        gradients = {own.spec.number: own for origin in origins for own in origin.gradients}
        _mark(result, _Origin(tuple(gradients.values())))
    return result


def _reduce(call: Call, origin: _Origin) -> Any:
    subject = call.subject
    local = origin.gradients[0]
    norms = local.model_norms
    if len(origin.gradients) > 1 and norms.lacks_parameters:
        raise norms.partial_norm_error()
    is_sharded = local_of(subject) is not subject
    is_known = local.norm is not None and origin.version == version_of(subject)
    if is_sharded and is_known and call.norm_order() == 2:
        dtype = call.keywords.get("dtype") or subject.dtype.to_real()
        value = torch.tensor(local.norm, dtype=torch.float64).to(subject.device, dtype)
    elif is_sharded and call.norm_order() == math.inf and origin.version is not None:
        # torch's own fails on a rank whose shard is empty.
        magnitudes = local_of(subject).detach().abs().flatten()
        value = local.largest(torch.cat([magnitudes, magnitudes.new_zeros(1)]).max())
    elif is_sharded:
        local.wait_for_other_parts()
        value = _compat.awaited(call.run().full_tensor())
    else:
        value = call.run()
    if value.ndim:
        return value
    if is_sharded and norms.is_only_fully_sharded:
        return value.as_subclass(_WholeValue)
    return values.of_one_gradient(value, local.spec.number, norms)
