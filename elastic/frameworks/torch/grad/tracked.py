"""The tensors in `p.grad` of a sharded model with a plain optimizer.

They are ordinary tensors and DTensors, except that a reduction to one number is of the whole
gradient, and gives a plain scalar. So `clip_grad_norm_` can take them together. They have their
plain class back while an optimizer steps, and from the next pass on.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from elastic.frameworks.torch import _compat, transfers
from elastic.frameworks.torch.grad import values
from elastic.frameworks.torch.grad.calls import Call
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.grad.model_norms import READINGS, LocalGradient

_REDUCTIONS = {"sum", "mean", "max", "min", "any", "all", "count_nonzero", "std", "var", "dot"}
# Those that torch runs on all gradients at once, which fails for a mix of DTensors and tensors.
_SPLIT_FOREACH = {"norm", "mul_", "div_", "zero_", "clamp_min_", "clamp_max_"}
_SUMS = {"add", "sub", "rsub", "subtract", "addcmul", "addcdiv"}
# The attribute of a tracked tensor that holds its `_Origin`.
_ORIGIN = "_elastic_origin"
# No tensor has this version.
_STALE = -1

# Used as a set. Python's own weak references can bring a tensor back half destroyed.
_tracked: Any = WeakIdKeyDictionary()


@dataclass(eq=False)
class _Origin:
    """The gradients that a tensor was computed from."""

    gradients: tuple[LocalGradient, ...]
    # For a gradient itself, the version for which `LocalGradient.norm` holds. None for a copy.
    version: int | None = None
    # For a gradient that is a DTensor, this rank's shard, which has a version of its own.
    shard: Tensor | None = None


class _Tracked:
    """Mixed into the class of a tracked tensor, ahead of `Tensor` or `DTensor`."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = Call(function, tuple(arguments), keywords or {})
        if call.is_foreach and call.name in _SPLIT_FOREACH:
            return call.run_per_tensor()
        with _compat.without_subclass_functions():
            return _dispatch(call)


class _FullValue(Tensor):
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
                return call.run_on_plain_copy()
            result = call.run()
            # The steps by which `clip_grad_norm_` comes to its result.
            is_norm = call.name in ("to", "stack", "linalg_vector_norm", "norm")
            return result.as_subclass(cls) if is_norm and type(result) is Tensor else result


def track(gradient: Tensor, local: LocalGradient) -> None:
    """Changes the gradient's class, so that its reductions are of the whole gradient."""
    origin = _Origin((local,), shard=local_of(gradient) if _is_dtensor(gradient) else None)
    _mark(gradient, origin)
    origin.version = version_of(gradient)


def local_gradient_of(tensor: Tensor | None) -> LocalGradient | None:
    """Returns what `track` was given for the tensor, or None if it is not tracked."""
    origin = None if tensor is None else _origin_of(tensor)
    return origin.gradients[0] if origin else None


def release(tensor: Tensor) -> None:
    """Gives the tensor its plain class back, for good."""
    _restore_class(tensor)
    if vars(tensor).pop(_ORIGIN, None):
        del _tracked[tensor]


def release_copies() -> None:
    """Releases what a script has computed from gradients and kept, such as a moving average."""
    for tensor in list(_tracked):
        if vars(tensor)[_ORIGIN].version is None:
            release(tensor)


def suspend() -> None:
    """Gives all their plain classes until `resume`, since torch has fast paths only for those."""
    for tensor in list(_tracked):
        _restore_class(tensor)


def resume() -> None:
    """Undoes `suspend`."""
    for tensor in list(_tracked):
        _mark(tensor, vars(tensor)[_ORIGIN])


def note_scaled(gradient: Tensor, factor: Callable[[], float], version_before: int) -> None:
    """Scales the gradient's known norm too, so that reading it still needs no other rank."""
    origin = _origin_of(gradient)
    if origin and origin.version == version_before:
        origin.version = version_of(gradient)
        origin.gradients[0].scale_norm(factor)


def version_of(gradient: Tensor) -> int:
    """Returns a count that grows with each change in place, also one to a DTensor's shard."""
    version = _compat.version_of(gradient)
    origin = _origin_of(gradient)
    if origin and origin.shard is not None:
        version += _compat.version_of(origin.shard)
    return version


def _origin_of(tensor: Tensor) -> _Origin | None:
    origin: _Origin | None = vars(tensor).get(_ORIGIN)
    return origin


def _is_dtensor(tensor: Tensor) -> bool:
    return local_of(tensor) is not tensor


@functools.cache
def _tracked_class(plain: type) -> type:
    return type(plain.__name__, (_Tracked, plain), {"__slots__": ()})


def _mark(tensor: Tensor, origin: _Origin) -> None:
    if not isinstance(tensor, _Tracked):
        tensor.__class__ = _tracked_class(type(tensor))
    vars(tensor)[_ORIGIN] = origin
    _tracked[tensor] = None


def _restore_class(tensor: Tensor) -> None:
    if isinstance(tensor, _Tracked):
        _, plain = type(tensor).__bases__
        tensor.__class__ = plain


def _dispatch(call: Call) -> Any:
    name = call.name
    subject = call.subject
    if _may_be_manual_update(call):
        for operand in call.operands(_Tracked)[:1]:
            vars(operand)[_ORIGIN].gradients[0].model_norms.check_step()
    if not isinstance(call.subject, _Tracked):
        return _run_and_mark(call)

    origin: _Origin = vars(subject)[_ORIGIN]
    model_norms = origin.gradients[0].model_norms
    if call.needs_plain_tensor:
        return call.run_on_plain_copy()
    if name == _compat.SHALLOW_COPY_CHECK and _is_dtensor(subject):
        # `Module.to` swaps these two next, which torch refuses if either has a weak reference.
        for tensor in call.operands(Tensor):
            release(tensor)
        return call.run()
    if name in ("data", "detach"):
        # `data` would have a version of its own.
        alias = subject.detach()
        _mark(alias, origin)
        return alias
    if name == "data=" and _is_dtensor(subject):
        # A DTensor would keep its values.
        subject.copy_(call.arguments[1])
        return None
    if name == "data=" and origin.version is not None:
        origin.version = _STALE
    if name in READINGS or call.function.__name__ == "__float__":
        model_norms.note_reading(local.spec.number for local in origin.gradients)
    if _reduces_to_scalar(call):
        return _reduce(call, origin)

    factor = call.late_factor() if name.endswith("_") else None
    if factor is None:
        return _run_and_mark(call)
    model_norms.check_readings()
    version = version_of(subject)
    result = _run_and_mark(call)
    note_scaled(subject, factor, version)
    return result


def _may_be_manual_update(call: Call) -> bool:
    """Returns whether it adds a gradient to another tensor. Assigning to `data` cannot be seen."""
    if call.name in _SUMS:
        return any(not isinstance(term, _Tracked) and term.ndim for term in call.operands(Tensor))
    if call.name.endswith("_") or call.name == "setitem":
        written = call.subject if call.is_foreach else [call.subject]
        return not any(isinstance(tensor, _Tracked) for tensor in written)
    return False


def _reduces_to_scalar(call: Call) -> bool:
    if call.name not in _REDUCTIONS:
        return call.norm_order() is not None
    has_dims = any(isinstance(argument, int | tuple | list) for argument in call.arguments[1:])
    return not has_dims and call.keywords.keys() <= {"dtype"}


def _run_and_mark(call: Call) -> Any:
    """Runs the call, and tracks its result as computed from the same gradients."""
    result = call.run()
    if not isinstance(result, Tensor) or isinstance(result, torch.nn.Parameter):
        return result
    operands = call.operands(Tensor)
    is_new = not any(result is operand for operand in operands)
    if is_new and not isinstance(result, _Tracked | _FullValue | values.GradientValues):
        origins = [vars(operand)[_ORIGIN] for operand in operands if isinstance(operand, _Tracked)]
        by_number = {local.spec.number: local for origin in origins for local in origin.gradients}
        _mark(result, _Origin(tuple(by_number.values())))
    return result


def _reduce(call: Call, origin: _Origin) -> Tensor:
    local = origin.gradients[0]
    model_norms = local.model_norms
    if len(origin.gradients) > 1 and model_norms.lacks_parameters:
        raise model_norms.partial_norm_error()
    is_sharded = _is_dtensor(call.subject)
    value: Tensor = _reduce_over_shards(call, origin) if is_sharded else call.run()
    if value.ndim:
        return value
    if is_sharded and model_norms.is_only_fully_sharded:
        return value.as_subclass(_FullValue)
    return values.of_one_gradient(value, local.spec.number, model_norms)


def _reduce_over_shards(call: Call, origin: _Origin) -> Tensor:
    subject = call.subject
    local = origin.gradients[0]
    order = call.norm_order()
    if order == 2 and local.norm is not None and origin.version == version_of(subject):
        dtype = call.keywords.get("dtype") or subject.dtype.to_real()
        return transfers.from_numbers(local.norm, subject.device, dtype)
    if order == math.inf and origin.version is not None:
        # torch's own fails on a rank whose shard is empty.
        magnitudes = local_of(subject).detach().abs().flatten()
        largest: Tensor = local.max_over_shards(
            torch.cat([magnitudes, magnitudes.new_zeros(1)]).max()
        )
        return largest
    local.wait_for_other_shards()
    return _compat.awaited(call.run().full_tensor())
