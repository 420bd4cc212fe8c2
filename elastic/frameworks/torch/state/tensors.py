"""torch's tensors and DTensors, as a checkpoint sees them."""

import contextlib
import ctypes
from collections.abc import Container, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from elastic.checkpoint.state import deferred
from elastic.checkpoint.state.tensors import (
    Fill,
    Fingerprint,
    LocalTensor,
    TensorProbe,
    sampling_step,
)
from elastic.checkpoint.state.values import UnsupportedError
from elastic.dtypes import Array, DType, as_bytes
from elastic.frameworks.torch import _compat, devices
from elastic.frameworks.torch.arrays import (
    FROM_TORCH,
    from_numpy,
    is_packed_on_host,
    to_numpy,
)
from elastic.frameworks.torch.state.device import TorchDevice, device_at
from elastic.sharding.box import Shape
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split
from elastic.snapshot.client import copy

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@dataclass(slots=True, eq=False)
class TorchAccess:
    """The `TensorAccess` of a local tensor."""

    tensor: torch.Tensor
    dtype: DType
    # The DTensor of which it is the shard, or else itself.
    whole: torch.Tensor
    device: TorchDevice | None
    # For `write`, which may run on another thread: the stream on which the script uses it.
    stream: torch.Stream | None = None

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    def identity(self) -> Hashable:
        return identity_of(self.tensor)

    def read(self) -> Array:
        tensor = self.tensor.detach().cpu()
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        return to_numpy(tensor, self.dtype)

    def read_rows(self, start: int, stop: int) -> Array:
        return replace(self, tensor=self.tensor.detach()[start:stop]).read()

    def copy_to(self, out: Array, address: int) -> bool:
        source = self.tensor.data_ptr() if is_packed_on_host(self.tensor) else 0
        if source:
            return copy.copy(address, source, out.nbytes, self.dtype)
        from_numpy(out).copy_(self.tensor.detach())
        return not out.size

    def digest(self) -> bytes:
        if self.device:
            return self.device.summarize([], [self])[0]
        return xxh3_128_digest(as_bytes(self.read()))

    def sample(self) -> bytes:
        if self.device:
            return self.device.summarize([self], [])[0]
        return _sample(self.tensor, self.dtype) if self.tensor.numel() else b""

    def write(self, fill: Fill) -> None:
        with deferred.replacing(self.tensor):
            self._write(fill)

    def _write(self, fill: Fill) -> None:
        tensor = self.tensor.detach()
        if is_packed_on_host(tensor):
            fill(to_numpy(tensor, self.dtype))
            # So that autograd notices, as it would after `copy_`.
            torch.autograd.graph.increment_version(tensor)
            return
        if self.stream:
            devices.use_on_this_thread(tensor.device)
        # torch reuses a pinned block once the device has read it, so the next fill need not wait.
        is_async = self.stream is not None
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_async)
        fill(to_numpy(staged, self.dtype))
        with self.stream or contextlib.nullcontext():
            tensor.copy_(staged, non_blocking=is_async)


def local_tensor(tensor: torch.Tensor, is_buffer: bool) -> LocalTensor:
    """Describes a tensor or a DTensor. Raises `UnsupportedError`."""
    local = local_of(tensor)
    shape = tuple(tensor.shape)
    layout = None
    if local is not tensor:
        spec = _compat.spec_of(tensor)
        layout = _layout_of(spec.mesh, spec.placements, shape)
    dtype = FROM_TORCH.get(local.dtype)
    if local.is_meta:
        raise UnsupportedError("tensor on the meta device (call to_empty first)")
    if dtype is None or local.layout is not torch.strided or local.is_nested:
        raise UnsupportedError(f"tensor of {local.dtype} and {local.layout}")
    if hasattr(local, "__tensor_flatten__") or hasattr(local, "local_shards"):
        raise UnsupportedError(type(local).__name__)
    memory = TorchAccess(local, dtype, whole=tensor, device=_accelerator_of(local))
    if memory.device:
        memory.stream = torch.accelerator.current_stream(local.device)
    return LocalTensor(dtype, shape, layout, memory=memory, framework="torch", is_buffer=is_buffer)


def probe(adapted: Container[int], tensor: torch.Tensor) -> TensorProbe:
    """Gives a snapshot what it needs of a tensor. `adapted` has the ids of PEFT's parameters."""
    local = tensor if type(tensor) in _PLAIN_TYPES else local_of(tensor)
    dtype = FROM_TORCH.get(local.dtype)
    if dtype is None or local.is_nested:
        raise UnsupportedError(f"tensor of {local.dtype}")
    spec = None if local is tensor else _compat.spec_of(tensor)
    signature = (dtype, local.shape, local.layout, spec)
    memory = TorchAccess(local, dtype, tensor, None if local.is_cpu else _accelerator_of(local))
    is_trained = tensor.requires_grad
    if is_trained or id(tensor) not in adapted:
        return signature, memory, is_trained, None
    # Writing through `.data`, as merging an adapter does, shows only in the elements. A device is
    # not waited for, since the digest finds such a change before the snapshot counts.
    elements = b"" if memory.device else _sample(local, dtype)
    stamp = signature, _compat.version_of(tensor), elements
    return signature, memory, False, Fingerprint(stamp, memory, local.nbytes)


def _accelerator_of(tensor: torch.Tensor) -> TorchDevice | None:
    return None if tensor.is_cpu or tensor.is_meta else device_at(tensor.device)


def _sample(tensor: torch.Tensor, dtype: DType) -> bytes:
    address = tensor.data_ptr() if tensor.is_contiguous() else 0
    if address:
        return _sampling_view(address, tensor.numel(), dtype.size).tobytes()
    some = tensor.detach().reshape(-1)[:: sampling_step(tensor.numel())]
    return some.contiguous().view(torch.uint8).numpy().tobytes()


@lru_cache(maxsize=1 << 14)
def _sampling_view(address: int, length: int, width: int) -> Array:
    """Returns a view of the samples. It owns no memory, so read it only while a tensor does."""
    memory = memoryview((ctypes.c_char * (length * width)).from_address(address))
    return np.frombuffer(memory, f"V{width}")[:: sampling_step(length)]


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor's local shard, and any other tensor as it is."""
    return tensor if type(tensor) in _PLAIN_TYPES else _compat.local_tensor(tensor)


@deferred.needs_no_values
def address_of(tensor: torch.Tensor) -> int:
    """Returns a number that is equal for tensors that have one identity, and for few others."""
    local = local_of(tensor)
    return local.data_ptr() or -id(local)


@deferred.needs_no_values
def identity_of(tensor: torch.Tensor) -> Hashable:
    """Returns a value that is equal for tensors that are the same elements in memory."""
    # An empty tensor has no address of its own.
    where = tensor.data_ptr() if tensor.numel() else -id(tensor)
    flags = tensor.is_conj(), tensor.is_neg()
    return where, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, flags


@lru_cache(maxsize=64)
def _grid_of(mesh: "DeviceMesh") -> Grid:
    names = mesh.mesh_dim_names or [f"axis{axis}" for axis in range(mesh.ndim)]
    return Grid(tuple(names), tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist()))


@lru_cache(maxsize=4096)
def _layout_of(mesh: "DeviceMesh", placements: tuple[Any, ...], shape: Shape) -> Layout:
    """Translates a DTensor's placements."""
    grid = _grid_of(mesh)
    # Axis, dimension and split factor, in the order in which they split.
    sharded: list[tuple[int, int, int]] = []
    partial: list[int] = []
    for axis, placement in reversed(list(enumerate(placements))):
        if placement.is_partial():
            if placement.reduce_op != "sum" or type(placement).__name__ != "Partial":
                raise UnsupportedError(f"DTensor that is {placement!r} (redistribute it first)")
            partial.insert(0, axis)
        elif not placement.is_replicate():
            dim = placement.dim % len(shape)
            factor = int(getattr(placement, "split_factor", 1))
            later_shards = prod(grid.shape[a] for a, d, _ in sharded if d == dim)
            # This is how FSDP2 says that it shards what tensor parallelism has left.
            if factor == later_shards > 1:
                sharded.append((axis, dim, 1))
            else:
                sharded.insert(0, (axis, dim, factor))

    splits = []
    for axis, dim, factor in sharded:
        parts = _chunk_lengths(shape[dim], factor) if factor > 1 else ()
        splits.append(Split(axis, dim, parts))
    layout = Layout(grid, tuple(splits), partial=tuple(partial))
    layout.check(shape)
    return layout


def _chunk_lengths(length: int, chunks: int) -> Shape:
    """Divides a length as `torch.chunk` does, with empty chunks at the end if it runs out."""
    step = (length + chunks - 1) // chunks
    return tuple(max(min(step, length - number * step), 0) for number in range(chunks))
