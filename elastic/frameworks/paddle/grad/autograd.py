"""Implements `elastic.runtime.grad.autograd.Autograd` for Paddle. That documents each function."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle import Tensor

from elastic.frameworks.paddle import _compat, arrays, transfers, views
from elastic.frameworks.paddle.distributed.libraries import LIBRARIES
from elastic.frameworks.paddle.grad import slots
from elastic.frameworks.paddle.grad.backward_end import BACKWARD_END, watch_backward
from elastic.frameworks.paddle.grad.totals import patch_for_totals
from elastic.runtime.grad.buckets import BucketEntry, BufferOps, DType
from elastic.runtime.grad.model_norms import LocalGradient
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.views import Change, GradientView
from elastic.runtime.job_mesh import JobMesh

_16_BIT_DTYPES = (paddle.float16, paddle.bfloat16)
# The attribute of a parameter that holds its `_Hooks`.
_HOOKS = "_elastic_accumulation_hooks"


class _SparseGradient(NamedTuple):
    """A sparse embedding's gradient, which outlasts the clearing of Paddle's own."""

    # A row may come several times.
    rows: list[int]
    values: Tensor
    shape: list[int]


# What `pop_gradient` returns.
_Gradient: TypeAlias = Tensor | _SparseGradient


# Buckets


class _BufferOps:
    view = staticmethod(views.part)

    def empty(self, size: int, dtype: DType) -> Tensor:
        return paddle.empty([size], dtype)

    def release(self, buffer: Tensor) -> None:
        """Does nothing, since Paddle's allocator keeps its blocks."""

    def zero(self, target: Tensor) -> None:
        views.run_in_place(target, lambda view: view.zero_())

    def put(self, target: Any, source: Tensor, *, scale: float, add: bool) -> None:
        if not target.size:
            return
        source = views.shaped(source, target.shape)
        if source.dtype != target.dtype:
            source = source.astype(target.dtype)
        if add:
            term = source if scale == 1 else scale_in_place(source.clone(), scale)
            views.run_in_place(target, lambda view: view.add_(term))
        else:
            target.copy_(source, False)
            scale_in_place(target, scale)


def buffer_ops(device: str, may_reuse: bool) -> BufferOps:
    return _BufferOps()


def bucket_entry(parameter: Tensor, spec: ParamSpec, is_whole: bool) -> BucketEntry:
    dtype = parameter.dtype
    wide_dtype = paddle.float32 if dtype in _16_BIT_DTYPES else dtype
    return BucketEntry(
        spec, size=parameter.size, dtype=dtype, wide_dtype=wide_dtype, is_whole=is_whole
    )


# Hooks


class _Hooks(weakref.WeakSet[Callable[[], None]]):
    """Holds a parameter's hooks weakly, since Python's collector cannot see what it holds."""

    def __deepcopy__(self, _: object) -> None:
        """Copies as None: a copy of the parameter has no hooks."""


def after_accumulation(parameter: Tensor, hook: Callable[[], None]) -> Callable[[], None]:
    """Adds the hook, which lasts only while the caller keeps it or the returned function."""
    watch_backward()
    hooks = getattr(parameter, _HOOKS, None)
    if hooks is None:
        hooks = _Hooks()
        setattr(parameter, _HOOKS, hooks)
        # Only one for all of ours, since Paddle has no way to remove it.
        _compat.after_accumulation(parameter, partial(_run_hooks, hooks))
    hooks.add(hook)
    return partial(hooks.discard, hook)


def _run_hooks(hooks: Iterable[Callable[[], None]]) -> None:
    for hook in tuple(hooks):
        BACKWARD_END.run_in_hook(hook)


# Reading and writing `grad`


def requires_grad(parameter: Tensor) -> bool:
    return not parameter.stop_gradient


def has_gradient(parameter: Tensor) -> bool:
    return placeholder_view(parameter) is not None or _compat.gradient_of(parameter) is not None


def local_gradient(parameter: Tensor) -> Tensor:
    gradient = _compat.gradient_of(parameter)
    assert gradient is not None
    return dense(_detached(gradient, parameter))


def pop_gradient(parameter: Any) -> _Gradient | None:
    slot = slots.find(parameter)
    if slot:
        slot.local = None
    gradient = _compat.gradient_of(parameter)
    if gradient is None:
        return None
    detached = _detached(gradient, parameter)
    if slot and isinstance(detached, _SparseGradient):
        slot.was_sparse = True
    Tensor.clear_gradient(parameter, False)
    return detached


def dense(gradient: _Gradient) -> Tensor:
    if not isinstance(gradient, _SparseGradient):
        return gradient
    zeros = paddle.zeros(gradient.shape, gradient.values.dtype)
    return zeros.index_add(paddle.to_tensor(gradient.rows, "int64"), 0, gradient.values)


def sparse_rows(gradient: _Gradient) -> list[int] | None:
    return gradient.rows if isinstance(gradient, _SparseGradient) else None


def set_gradient(parameter: Tensor, earlier: _Gradient | None, flat: Tensor | None) -> None:
    if flat is not None:
        _compat.set_gradient(parameter, _sum(parameter, earlier, flat))
    elif isinstance(earlier, _SparseGradient):
        _compat.set_sparse_gradient(parameter, earlier.rows, earlier.values)
    elif earlier is not None:
        # With `master_grad`, Paddle has made it wider.
        _compat.set_gradient(parameter, earlier.astype(parameter.dtype))


def set_sparse_gradient(
    parameter: Tensor, earlier: _Gradient | None, flat: Tensor, rows: list[int]
) -> None:
    if isinstance(earlier, Tensor):
        set_gradient(parameter, earlier, flat)
        return
    if earlier:
        rows = sorted({*rows, *earlier.rows})
    values = _sum(parameter, earlier, flat).index_select(paddle.to_tensor(rows, "int64"))
    _compat.set_sparse_gradient(parameter, rows, values)


def _detached(gradient: Tensor, parameter: Tensor) -> _Gradient:
    """Returns the gradient in a form that survives `clear_gradient`, which `detach` would not."""
    if gradient.is_selected_rows():
        rows, values = _compat.rows_and_values(gradient)
        return _SparseGradient(rows, values, parameter.shape)
    return views.shaped(gradient.contiguous(), gradient.shape)


def _sum(parameter: Tensor, earlier: _Gradient | None, flat: Tensor) -> Tensor:
    if earlier is not None:
        # In the wider type, since a CPU cannot add the 16-bit ones.
        flat = flat + views.shaped(dense(earlier), flat.shape).astype(flat.dtype)
    return views.shaped(flat, parameter.shape).astype(parameter.dtype)


# Placeholders and tracked gradients


def set_placeholder(parameter: Tensor, view: GradientView) -> None:
    slots.activate(parameter).view = view


def placeholder_view(parameter: Tensor) -> GradientView | None:
    slot = slots.find(parameter)
    return slot.view if slot else None


def remove_placeholder(parameter: Tensor) -> None:
    slot = slots.find(parameter)
    if slot:
        slot.view = None


def track(parameter: Tensor, gradient: LocalGradient) -> None:
    slots.activate(parameter).local = gradient


watch_totals = patch_for_totals


# Arithmetic


def apply_change(flat: Any, change: Change) -> None:
    if change.factor is not None:
        scale_in_place(flat, change.factor)
    elif change.kind == "zero":
        views.run_in_place(flat, Tensor.zero_)
    elif flat.size:
        assert change.kind == "clamp"
        arrays.assign(flat, flat.clip(*change.arguments))


def scale_in_place(tensor: Tensor, factor: float) -> Tensor:
    """Multiplies the tensor, and returns it."""
    if factor != 1:
        views.run_in_place(tensor, lambda view: view.scale_(factor))
    return tensor


def widened(tensor: Tensor) -> Tensor:
    """Returns a 16-bit tensor in float32, and any other as it is."""
    return tensor.astype("float32") if tensor.dtype in _16_BIT_DTYPES else tensor


def power_sums(tensors: Sequence[Tensor], order: float) -> list[float]:
    if not tensors:
        return []
    sums: Any = paddle.stack([_power_sum(widened(tensor), order) for tensor in tensors]).tolist()
    return list(sums)


def late_squares(
    shards: Mapping[int, Tensor], *, mesh: JobMesh, num_params: int
) -> Callable[[], list[float]]:
    """Implements `LateSquares`."""
    zero = paddle.zeros([], "float64")
    own = {number: _power_sum(widened(shard), 2.0) for number, shard in shards.items()}
    squares = paddle.stack([own.get(number, zero) for number in range(num_params)])
    if mesh.sizes.world_size > 1:
        library = LIBRARIES.get(mesh.backend.library)
        # The host would have to wait, and add what the library cannot.
        if library and "float64" not in library.dtypes:
            squares = squares.astype("float32")
        mesh.group().all_reduce(squares)
    return transfers.start_reading(squares)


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
