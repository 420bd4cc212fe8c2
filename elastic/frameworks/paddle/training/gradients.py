"""Paddle's parameters and gradients, as the runtime's `Autograd`."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.training import views
from elastic.runtime.buckets import Arithmetic, Member
from elastic.runtime.gradient_views import Change, GradientView
from elastic.runtime.model_norms import LocalGradient
from elastic.runtime.spread import Spread

_NARROW = (paddle.float16, paddle.bfloat16)
_ATTRIBUTE = "_elastic_watchers"
# Paddle would go on with an exception set, so a hook's is raised by the sweep that ends the round.
_failures: list[BaseException] = []


class _Arithmetic:
    """Paddle's allocator keeps its blocks, so buffers need no reuse here."""

    part = staticmethod(views.part)

    def empty(self, size: int, dtype: Any) -> Tensor:
        return paddle.empty([size], dtype)

    def release(self, buffer: Tensor) -> None:
        pass

    def clear(self, target: Tensor) -> None:
        views.change(target, lambda it: it.zero_())

    def put(self, target: Any, source: Tensor, scale: float, add: bool) -> None:
        if not target.size:
            return
        source = views.shaped(source, target.shape)
        source = source if source.dtype == target.dtype else source.astype(target.dtype)
        if add:
            term = source if scale == 1 else scaled(source.clone(), scale)
            views.change(target, lambda it: it.add_(term))
        else:
            target.copy_(source, False)
            scaled(target, scale)


def scaled(tensor: Tensor, factor: float) -> Tensor:
    """In place."""
    if factor != 1:
        views.change(tensor, lambda it: it.scale_(factor))
    return tensor


def arithmetic(device: str, is_lent_out: bool) -> Arithmetic:
    return _Arithmetic()


def member_of(parameter: Tensor, spread: Spread, is_whole: bool) -> Member:
    wide = paddle.float32 if parameter.dtype in _NARROW else parameter.dtype
    return Member(spread, parameter.size, parameter.dtype, wide, is_whole)


def trains(parameter: Tensor) -> bool:
    return not parameter.stop_gradient


class _Watchers(weakref.WeakSet[Callable[[], None]]):
    def __deepcopy__(self, _: object) -> None:
        """A copy of the parameter is watched by nobody."""


def watch(parameter: Any, call: Callable[[], None]) -> Callable[[], None]:
    """Weakly, since the collector cannot see what a parameter or its hooks hold."""
    if getattr(parameter, _ATTRIBUTE, None) is None:
        # Only one, since Paddle has no way to remove it.
        setattr(parameter, _ATTRIBUTE, _Watchers())
        _compat.after_accumulation(parameter, partial(_tell, getattr(parameter, _ATTRIBUTE)))
    calls = getattr(parameter, _ATTRIBUTE)
    calls.add(call)
    return partial(calls.discard, call)


def _tell(calls: Iterable[Callable[[], None]]) -> None:
    try:
        for call in () if _failures else tuple(calls):
            call()
    except BaseException as error:
        _failures.append(error)


def pop(parameter: Any) -> Tensor | None:
    if _failures:
        raise _failures.pop()
    if (gradient := _compat.gradient_of(parameter)) is None:
        return None
    if gradient.is_selected_rows():
        taken = _densified(gradient, parameter)
    else:
        # Not `detach`, which would be cleared with it.
        taken = views.shaped(gradient.contiguous(), gradient.shape)
    parameter.clear_gradient(False)
    return taken


def dense(gradient: Tensor) -> Tensor:
    return gradient


def give(parameter: Tensor, earlier: Tensor | None, flat: Tensor | None) -> None:
    if flat is not None:
        fresh = views.shaped(flat, parameter.shape).astype(parameter.dtype)
        if earlier is not None:
            # In the wider type, since a CPU cannot add the narrow ones.
            total = flat + views.shaped(earlier, flat.shape).astype(flat.dtype)
            fresh = views.shaped(total, parameter.shape).astype(parameter.dtype)
        earlier = fresh
    if earlier is not None:
        # With `master_grad`, Paddle has made an earlier one wider.
        _compat.set_gradient(parameter, earlier.astype(parameter.dtype))


def has_gradient(parameter: Tensor) -> bool:
    return shown(parameter) is not None or _compat.gradient_of(parameter) is not None


def own_gradient(parameter: Tensor) -> Tensor:
    gradient: Tensor = _compat.gradient_of(parameter)
    return _densified(gradient, parameter) if gradient.is_selected_rows() else gradient


def sparse_rows(gradient: Tensor) -> list[int] | None:
    return None


def give_rows(parameter: Tensor, earlier: Tensor | None, flat: Tensor, rows: list[int]) -> None:
    raise NotImplementedError


def show(parameter: Tensor, view: GradientView) -> None:
    vars(parameter)["_elastic_view"] = view


def shown(parameter: Tensor) -> GradientView | None:
    view: GradientView | None = vars(parameter).get("_elastic_view")
    return view


def hide(parameter: Tensor) -> None:
    vars(parameter).pop("_elastic_view", None)


def track(parameter: Tensor, gradient: LocalGradient) -> None:
    pass


def change(flat: Tensor, change: Change) -> None:
    if change.factor is None:
        views.change(flat, lambda values: values.zero_())
    else:
        scaled(flat, change.factor)


def power_sums(tensors: Sequence[Tensor], order: float) -> list[float]:
    wide = [tensor.astype("float32") if tensor.dtype in _NARROW else tensor for tensor in tensors]
    return [float(squared_norm(tensor)) for tensor in wide]


def doubles(values: Sequence[float], device: str) -> Tensor:
    return paddle.to_tensor(values, "float64")


def squared_norm(flat: Tensor) -> Tensor:
    if not flat.size:
        return paddle.zeros([], "float64")
    flat = paddle.as_real(flat).flatten() if flat.is_complex() else flat
    # Not `dot`, which is 0.4% off on a CPU for a bucket of float32.
    return _compat.sum_of_squares(flat).astype("float64").reshape([])


def _densified(gradient: Tensor, parameter: Tensor) -> Tensor:
    """That of a sparse embedding."""
    rows, values = _compat.rows_and_values(gradient)
    return paddle.zeros_like(parameter).index_add(paddle.to_tensor(rows, "int64"), 0, values)
