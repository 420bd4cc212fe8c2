"""Paddle's part of the conformance suite. It shares no code with what it tests."""

import ctypes
import dataclasses
import itertools
from math import prod

import numpy as np
import paddle

from elastic import dtypes
from elastic.frameworks.paddle import devices
from elastic.frameworks.paddle.distributed import store
from elastic.frameworks.paddle.distributed.libraries import LIBRARIES
from tests.support.cluster import DEADLINE

# Paddle has no kernels for wider unsigned integers, not even for the views that these cases make.
NAME = "paddle"
UNSIGNED = "uint8"
DTYPES = [d for d in dtypes.BY_NAME.values() if d.paddle and d.name not in ("uint32", "uint64")]
_THEIRS = {dtype: getattr(paddle.base.core.DataType, dtype.paddle.upper()) for dtype in DTYPES}
_OURS = {theirs: ours for ours, theirs in _THEIRS.items()}
_REAL = dict(LIBRARIES)


def job_store():
    return store.connect(DEADLINE)


def imitate(backend, model):
    if backend in LIBRARIES:
        like = {
            name: getattr(_REAL[model], name) for name in ("capabilities", "dtypes", "has_streams")
        }
        LIBRARIES[backend] = dataclasses.replace(_REAL[backend], **like)


def tensor(array, device, layout):
    """A view into a larger buffer, which is laid out on the host and then moved whole."""
    if device != "cpu" and "float8" in array.dtype.name:
        # A plug-in cannot name these dtypes, and so has no strided copy for them.
        layout = "offset"
    room = np.zeros(2 * array.size + 4, array.dtype)
    if layout == "transposed" and array.ndim > 1:
        view = room[: array.size].reshape(array.shape[::-1]).T
    elif layout == "strided":
        view = room[::2][: array.size].reshape(array.shape)
    else:
        view = room[3 * (layout == "offset") :][: array.size].reshape(array.shape)
    view[...] = array
    whole = paddle.to_tensor(room.view(np.uint8), place=devices.place_of(device))
    whole = whole.view(_THEIRS[dtypes.BY_NUMPY[array.dtype]])
    strides = [step // array.itemsize for step in view.strides]
    return _view(whole, array.shape, strides, 3 * (layout == "offset"))


def split(whole, shapes):
    starts = itertools.accumulate(map(prod, shapes), initial=0)
    strides = [[prod(shape[n + 1 :]) for n in range(len(shape))] for shape in shapes]
    return [_view(whole, *how) for how in zip(shapes, strides, starts, strict=False)]


def _view(whole, shape, strides, start):
    if 0 in shape:
        return paddle._C_ops.empty(list(shape), whole.dtype, whole.place)
    offset = whole.offset + start * whole.element_size()
    return paddle.as_strided(whole, list(shape), strides, offset)


def numbers(tensor):
    dtype = _OURS[tensor.dtype].numpy
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
    # Not by `Tensor.view`, which gets an offset wrong.
    flat = _view(tensor.detach(), [span], [1], 0).cpu()
    data = ctypes.string_at(flat.data_ptr(), span * dtype.itemsize)
    strides = [step * dtype.itemsize for step in tensor.strides]
    return np.ndarray(tensor.shape, dtype, data, 0, strides).copy()


def sparse():
    return paddle.to_tensor([1.0, 1.0], place="cpu").to_sparse_coo(1)


def unusual_tensors(world, device):
    group = world.along()
    rank = world.rank
    size = world.mesh.world_size
    total = size * (size + 1) // 2
    with paddle.device.device(device):
        weight = paddle.create_parameter([2], "float32")
        weight.set_value(np.full(2, rank + 1, np.float32))
        group.all_reduce(weight)
        assert (weight.tolist(), weight.stop_gradient, weight.is_leaf) == ([total] * 2, False, True)

        # Mixed precision must not round a float32 average.
        thirds = paddle.to_tensor([(rank + 1) / 3], "float32")
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            group.all_reduce(thirds, "avg")
        assert abs(thirds.item() - total / 3 / size) < 1e-6

        whole = paddle.zeros([size * 3])
        repeated = paddle.as_strided(paddle.to_tensor([7.0 + rank]), [3], [0])
        group.all_gather(split(whole, [(3,)] * size), repeated)
        assert whole.tolist()[2::3] == list(range(7, 7 + size))
