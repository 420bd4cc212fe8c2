"""Paddle's tensors, as a checkpoint sees them."""

from collections.abc import Hashable
from math import prod
from typing import NamedTuple

import numpy as np
from paddle import Tensor
from xxhash import xxh3_128_digest

from elastic.checkpoint.state import deferred
from elastic.checkpoint.state.tensors import Fill, LocalTensor, TensorProbe, sample_of
from elastic.checkpoint.state.values import UnsupportedError
from elastic.dtypes import Array, DType, as_bytes
from elastic.frameworks.paddle import _compat, devices, transfers
from elastic.frameworks.paddle.arrays import (
    FROM_PADDLE,
    download,
    from_numpy,
    is_packed_on_host,
    on_host,
    to_numpy,
    upload,
)
from elastic.frameworks.paddle.state.device import PaddleDevice, device_named
from elastic.frameworks.paddle.state.layouts import (
    are_parts_inferred,
    is_in_mesh,
    layout_of,
    parts_of,
)
from elastic.sharding.box import Shape
from elastic.snapshot.client import copy


class PaddleAccess(NamedTuple):
    """The `TensorAccess` of a local tensor."""

    tensor: Tensor
    dtype: DType

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def device(self) -> PaddleDevice | None:
        place = self.tensor.place
        is_on_device = place.is_gpu_place() or place.is_xpu_place() or place.is_custom_place()
        return device_named(devices.device_of(self.tensor)) if is_on_device else None

    def identity(self) -> Hashable:
        return identity_of(self.tensor)

    def read(self) -> Array:
        return to_numpy(on_host(self.tensor), self.dtype)

    def read_rows(self, start: int, stop: int) -> Array:
        tensor = self.tensor
        shape = (stop - start, *self.shape[1:])
        if 0 in shape:
            return np.empty(shape, self.dtype.numpy)
        if tensor.place.is_cpu_place() or not tensor.is_contiguous():
            return self.read()[start:stop]
        # A window, since a device may have no kernel that slices.
        rows = _compat.window(tensor, start * prod(shape[1:]), shape)
        return to_numpy(on_host(rows), self.dtype)

    def copy_to(self, out: Array, address: int) -> bool:
        if out.size and is_packed_on_host(self.tensor):
            return copy.copy(address, self.tensor.data_ptr(), out.nbytes, self.dtype)
        download(self.tensor, out)
        return not out.size

    def digest(self) -> bytes:
        if device := self.device:
            return device.summarize([], [self])[0]
        return xxh3_128_digest(as_bytes(self.read()))

    def sample(self) -> bytes:
        if device := self.device:
            return device.summarize([self], [])[0]
        return sample_of(self.read())

    def write(self, fill: Fill) -> None:
        with deferred.replacing(self.tensor):
            self._write(fill)

    def _write(self, fill: Fill) -> None:
        if 0 in self.shape:
            fill(np.empty(self.shape, self.dtype.numpy))
            return
        if is_packed_on_host(self.tensor):
            fill(to_numpy(self.tensor, self.dtype))
        elif self.device and self.tensor.is_contiguous():
            transfers.upload(fill, self.tensor)
        else:
            staged = np.empty(self.shape, self.dtype.numpy)
            fill(staged)
            upload(staged, self.tensor)
        _compat.mark_as_changed(self.tensor)


def local_tensor(tensor: Tensor, is_buffer: bool = False) -> LocalTensor:
    """Describes a tensor, however it is sharded. Raises `UnsupportedError`."""
    memory = _access_to(tensor)
    shape, layout = layout_of(tensor) or (memory.shape, None)
    return LocalTensor(
        memory.dtype,
        shape,
        layout,
        memory=memory,
        framework="paddle",
        is_buffer=is_buffer,
        fused_parts=parts_of(tensor),
        are_parts_inferred=are_parts_inferred(tensor),
    )


def probe(tensor: Tensor) -> TensorProbe:
    """Gives a snapshot what it needs of a tensor."""
    memory = _access_to(tensor)
    return (memory.dtype, memory.shape, layout_of(tensor)), memory, not tensor.stop_gradient, None


def local_of(tensor: Tensor) -> Tensor:
    """Returns what this rank holds, which outside a distributed tensor's mesh is empty."""
    if not tensor.is_dist():
        return tensor
    local = _compat.local_part(tensor)
    if _compat.has_memory(local) or 0 in local.shape:
        return local
    return local if is_in_mesh(tensor) else from_numpy(np.empty(0, FROM_PADDLE[tensor.dtype].numpy))


@deferred.needs_no_values
def identity_of(tensor: Tensor) -> Hashable:
    """Returns a value that is equal for tensors that are the same elements in memory."""
    shape = tuple(tensor.shape)
    # An empty tensor has no address of its own.
    where = -id(tensor) if 0 in shape else tensor.data_ptr()
    return where, shape, tuple(tensor.strides), tensor.dtype, str(tensor.place)


def _access_to(tensor: Tensor) -> PaddleAccess:
    dtype = FROM_PADDLE.get(tensor.dtype)
    if dtype is None:
        raise UnsupportedError(f"tensor of {tensor.dtype}")
    local = local_of(tensor)
    if not local.is_dense():
        raise UnsupportedError("sparse tensor")
    if not (_compat.has_memory(local) or 0 in local.shape):
        raise UnsupportedError("tensor with no memory (after LazyGuard, call its initialize())")
    return PaddleAccess(local, dtype)
