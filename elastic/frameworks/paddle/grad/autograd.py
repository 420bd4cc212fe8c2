"""Paddle's parameters and gradients, as the runtime's `Autograd`."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from elastic.frameworks.paddle import _compat, arrays, views
from elastic.frameworks.paddle.grad import slots, totals
from elastic.frameworks.paddle.review.backward_end import BACKWARD_END, watch_backward
from elastic.runtime.grad.buckets import Arithmetic, BucketEntry
from elastic.runtime.grad.model_norms import LocalGradient, ModelTotals
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.views import Change, GradientView

_NARROW = (paddle.float16, paddle.bfloat16)
_ATTRIBUTE = "_elastic_watchers"


class _Sparse(NamedTuple):
    """A sparse embedding's gradient, which outlasts the clearing of Paddle's own."""

    # A row may come several times.
    rows: list[int]
    values: Tensor
    shape: list[int]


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


def bucket_entry(parameter: Tensor, spec: ParamSpec, is_whole: bool) -> BucketEntry:
    wide = paddle.float32 if parameter.dtype in _NARROW else parameter.dtype
    return BucketEntry(spec, parameter.size, parameter.dtype, wide, is_whole)


def requires_grad(parameter: Tensor) -> bool:
    return not parameter.stop_gradient


class _Watchers(weakref.WeakSet[Callable[[], None]]):
    def __deepcopy__(self, _: object) -> None:
        """A copy of the parameter is watched by nobody."""


def after_accumulation(parameter: Any, call: Callable[[], None]) -> Callable[[], None]:
    """Weakly, since the collector cannot see what a parameter or its hooks hold."""
    watch_backward()
    if getattr(parameter, _ATTRIBUTE, None) is None:
        # Only one, since Paddle has no way to remove it.
        setattr(parameter, _ATTRIBUTE, _Watchers())
        _compat.after_accumulation(parameter, partial(_tell, getattr(parameter, _ATTRIBUTE)))
    calls = getattr(parameter, _ATTRIBUTE)
    calls.add(call)
    return partial(calls.discard, call)


def _tell(calls: Iterable[Callable[[], None]]) -> None:
    for call in tuple(calls):
        BACKWARD_END.run_in_hook(call)


def has_gradient(parameter: Tensor) -> bool:
    return placeholder_view(parameter) is not None or _compat.gradient_of(parameter) is not None


def local_gradient(parameter: Tensor) -> Tensor:
    gradient = _compat.gradient_of(parameter)
    assert gradient is not None
    return dense(_taken(gradient, parameter))


def pop_gradient(parameter: Any) -> Tensor | _Sparse | None:
    slot = slots.find(parameter)
    if slot:
        slot.local = None
    if (gradient := _compat.gradient_of(parameter)) is None:
        return None
    taken = _taken(gradient, parameter)
    if slot and isinstance(taken, _Sparse):
        slot.was_sparse = True
    Tensor.clear_gradient(parameter, False)
    return taken


def dense(gradient: Tensor | _Sparse) -> Tensor:
    if not isinstance(gradient, _Sparse):
        return gradient
    zeros = paddle.zeros(gradient.shape, gradient.values.dtype)
    return zeros.index_add(paddle.to_tensor(gradient.rows, "int64"), 0, gradient.values)


def set_gradient(parameter: Tensor, earlier: Tensor | _Sparse | None, flat: Tensor | None) -> None:
    if flat is not None:
        _compat.set_gradient(parameter, _sum(parameter, earlier, flat))
    elif isinstance(earlier, _Sparse):
        _compat.set_sparse_gradient(parameter, earlier.rows, earlier.values)
    elif earlier is not None:
        # With `master_grad`, Paddle has made it wider.
        _compat.set_gradient(parameter, earlier.astype(parameter.dtype))


def sparse_rows(gradient: Tensor | _Sparse) -> list[int] | None:
    return gradient.rows if isinstance(gradient, _Sparse) else None


def set_sparse_gradient(
    parameter: Tensor, earlier: Tensor | _Sparse | None, flat: Tensor, rows: list[int]
) -> None:
    if isinstance(earlier, Tensor):
        set_gradient(parameter, earlier, flat)
        return
    rows = sorted({*rows, *earlier.rows}) if earlier else rows
    values = _sum(parameter, earlier, flat).index_select(paddle.to_tensor(rows, "int64"))
    _compat.set_sparse_gradient(parameter, rows, values)


def set_placeholder(parameter: Tensor, view: GradientView) -> None:
    _slot_in_use(parameter).view = view


def placeholder_view(parameter: Tensor) -> GradientView | None:
    slot = slots.find(parameter)
    return slot.view if slot else None


def remove_placeholder(parameter: Tensor) -> None:
    if slot := slots.find(parameter):
        slot.view = None


def track(parameter: Tensor, gradient: LocalGradient) -> None:
    _slot_in_use(parameter).local = gradient


def watch_totals(taken: ModelTotals) -> None:
    totals.watch(taken)


def apply_change(flat: Any, change: Change) -> None:
    if change.factor is not None:
        scaled(flat, change.factor)
    elif change.kind == "zero":
        views.change(flat, Tensor.zero_)
    elif flat.size:
        assert change.kind == "clamp"
        arrays.assign(flat, flat.clip(*change.arguments))


def power_sums(tensors: Sequence[Tensor], order: float) -> list[float]:
    if not tensors:
        return []
    sums: Any = paddle.stack([_power_sum(widened(tensor), order) for tensor in tensors]).tolist()
    return list(sums)


def widened(tensor: Tensor) -> Tensor:
    return tensor.astype("float32") if tensor.dtype in _NARROW else tensor


def float64_tensor(values: Sequence[float], device: str) -> Tensor:
    return paddle.to_tensor(values, "float64")


def _slot_in_use(parameter: Tensor) -> slots.Slot:
    slots.install()
    slot = slots.find(parameter)
    assert slot is not None
    return slot


def _taken(gradient: Tensor, parameter: Tensor) -> Tensor | _Sparse:
    if gradient.is_selected_rows():
        return _Sparse(*_compat.rows_and_values(gradient), parameter.shape)
    # Not `detach`, which would be cleared with it.
    return views.shaped(gradient.contiguous(), gradient.shape)


def _sum(parameter: Tensor, earlier: Tensor | _Sparse | None, flat: Tensor) -> Tensor:
    if earlier is not None:
        # In the wider type, since a CPU cannot add the narrow ones.
        flat = flat + views.shaped(dense(earlier), flat.shape).astype(flat.dtype)
    return views.shaped(flat, parameter.shape).astype(parameter.dtype)


def _power_sum(tensor: Tensor, order: float) -> Tensor:
    if not tensor.size:
        return paddle.zeros([], "float64")
    if math.isinf(order):
        return tensor.abs().max().astype("float64")
    if order != 2:
        return tensor.abs().astype("float64").pow(order).sum()
    real = paddle.as_real(tensor).flatten() if tensor.is_complex() else tensor
    # Not `dot`, which is 0.4% off on a CPU for a bucket of float32.
    return _compat.sum_of_squares(real).astype("float64").reshape([])
