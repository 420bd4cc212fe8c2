"""What a checkpoint asks of the tensors and objects in a running program, whatever made them."""

import random
import typing
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_128_digest

from elastic import dtypes
from elastic.checkpoint.state.devices import Device
from elastic.checkpoint.state.numbered import Groups
from elastic.checkpoint.state.values import UnsupportedError, type_name
from elastic.checkpoint.sync import ByteGather, SingleRank
from elastic.dtypes import Array, DType, as_bytes
from elastic.framework import imported_frameworks, plugin_of
from elastic.sharding.box import Shape
from elastic.sharding.layout import Layout

# Writes values into the contiguous array that it is given.
Fill = Callable[[Array], None]
# About how many elements `TensorAccess.sample` takes.
SAMPLES = 32


class TensorAccess(Protocol):
    """Reads and writes this rank's part of a tensor, on whatever device."""

    @property
    def shape(self) -> Shape: ...

    @property
    def device(self) -> Device | None:
        """Its accelerator, which does the work below for many tensors at once. None on the host."""

    def identity(self) -> Hashable:
        """Returns a value that is equal for tensors that are the same elements in memory."""

    def read(self) -> Array:
        """Returns its elements on the host, with any strides, and as a view if it can."""

    def read_rows(self, start: int, stop: int) -> Array:
        """Returns `read()[start:stop]`. Only those rows leave the device."""

    def copy_to(self, out: Array, address: int) -> bool:
        """Copies it to `out`, which is contiguous, of its shape and dtype, and at `address`.

        Returns whether it has seen on the way that all elements are finite. It is called only for
        a tensor with no `device`.
        """

    def digest(self) -> bytes:
        """Hashes all elements."""

    def sample(self) -> bytes:
        """Returns a few elements, quickly. Replicas give the same ones."""

    def write(self, fill: Fill) -> None:
        """Sets its elements to what `fill` writes. A device may get them behind its other work."""


@dataclass(slots=True)
class LocalTensor:
    """A live tensor of any framework, of which this rank may have only a shard."""

    dtype: DType
    # Of the whole tensor.
    shape: Shape
    # None for a plain tensor, which counts as replicated.
    layout: Layout | None
    memory: TensorAccess
    framework: str
    is_buffer: bool = False
    # The ratio of a fleet column's parts, if known. On one rank it has no layout that could say.
    fused_parts: Shape = ()
    # Whether a trial has found them, and the script has not declared them.
    are_parts_inferred: bool = False


class ModelListing(NamedTuple):
    """What else the walk for a model's state has found, so that a snapshot needs no second one."""

    framework: str
    # A tied one comes under each of its names.
    parameters: list[tuple[str, Any]]
    # Each with its path, such as ".module.layers.0". The model's own is empty.
    modules: list[tuple[str, Any]]


class StateHandle(NamedTuple):
    """An object's state, and how to hand a loaded one back."""

    state: Any
    restore: Callable[[Any], object]
    # Whether it takes saved keys that it does not have yet, as any `load_state_dict` may.
    open_ended: bool = False
    # The live optimizer's groups, in place of a state, if the saved one has numbers for names.
    numbered: Groups | None = None
    listing: ModelListing | None = None


class Share(NamedTuple):
    """Says of a model or an optimizer that this rank has only a part of it."""

    # Those whose parts make up the whole.
    ranks: Sequence[int]
    # Saves the model's weights beside a path before a refusal ends the job, and says where.
    save_whole: Callable[[str], str] | None = None


class Fingerprint(NamedTuple):
    """Tells whether a frozen weight has changed."""

    # Quick to get, and different after most changes.
    stamp: Hashable
    # Its digest, which any thread may take, is different after all of them.
    memory: TensorAccess
    nbytes: int


# What a snapshot needs of each tensor, as a plain tuple for speed: a signature that is equal only
# for tensors with equal `LocalTensor`s, its memory, whether it trains, and a frozen weight's
# fingerprint.
TensorProbe = tuple[object, TensorAccess, bool, Fingerprint | None]
TensorProber = Callable[[Any], TensorProbe]


class Framework(Protocol):
    """One framework's view of a state. It is made for one save, load or snapshot."""

    def local_tensor(self, value: object) -> LocalTensor | None:
        """Returns None if it is not a tensor of this framework. Raises `UnsupportedError`."""

    def prober_for(self, kind: type) -> TensorProber | None:
        """Returns a quicker `local_tensor` for a class of tensors, and None for other classes."""

    def handle_of(self, value: object, saved: object) -> StateHandle | None:
        """Opens a module or an optimizer. On load, `saved` is its state with lazy tensors."""

    def share_of(self, value: object) -> Share | None:
        """Says who has the rest of a module, an optimizer or its state dict, if anyone does."""

    def from_numpy(self, array: Array) -> object:
        """Returns the array as a tensor on the CPU."""

    def ranks(self) -> ByteGather | None:
        """Returns the ranks of its default process group, if it has one."""


@dataclass(frozen=True)
class Sharded:
    """One rank's shard of a tensor, for what a framework's own types cannot say."""

    local: Any
    shape: Shape
    layout: Layout


class CheckpointPlugin(Protocol):
    """What checkpoints ask of a framework's plugin."""

    def state_access(self, state: object, cast: bool) -> Framework:
        """Returns access to the framework's tensors and objects in that state."""


class Frameworks:
    """A `Framework` that asks each one that the script has imported, and knows NumPy itself."""

    def __init__(self, state: object = None, cast: bool = False) -> None:
        self._loaded: dict[str, Framework] = {
            name: typing.cast(CheckpointPlugin, plugin_of(name)).state_access(state, cast)
            for name in imported_frameworks()
        }

    def local_tensor(self, value: object) -> LocalTensor | None:
        for framework in self._loaded.values():
            tensor = framework.local_tensor(value)
            if tensor:
                return tensor
        if isinstance(value, np.ndarray):
            dtype = dtypes.BY_NUMPY.get(value.dtype.newbyteorder("="))
            if dtype is None or isinstance(value, np.ma.MaskedArray):
                raise UnsupportedError(f"NumPy {type(value).__name__} of dtype {value.dtype}")
            memory = _NumPyAccess(value, dtype)
            return LocalTensor(dtype, value.shape, layout=None, memory=memory, framework="numpy")
        if not isinstance(value, Sharded):
            return None
        tensor = self.local_tensor(value.local)
        if tensor:
            value.layout.check(value.shape)
            tensor.shape = value.shape
            tensor.layout = value.layout
        return tensor

    def prober_for(self, kind: type) -> TensorProber | None:
        if issubclass(kind, Sharded):
            return self._probe_shard
        if issubclass(kind, np.ndarray):
            return self._probe_array
        probers = (framework.prober_for(kind) for framework in self._loaded.values())
        return next(filter(None, probers), None)

    def _probe_shard(self, value: Sharded) -> TensorProbe:
        probe = self.prober_for(type(value.local)) or self._probe_array
        signature, memory, _, _ = probe(value.local)
        return (signature, value.shape, value.layout), memory, False, None

    def _probe_array(self, value: object) -> TensorProbe:
        tensor = self.local_tensor(value)
        if not tensor:
            raise UnsupportedError(type_name(value))
        return (tensor.dtype, tensor.shape), tensor.memory, False, None

    def handle_of(self, value: Any, saved: object = None) -> StateHandle:
        """Also opens a random generator, or anything with a `state_dict`. Raises otherwise."""
        for framework in self._loaded.values():
            handle = framework.handle_of(value, saved)
            if handle:
                return handle
        if callable(getattr(value, "state_dict", None)):
            # Looked up late, since an object that is only saved needs no `load_state_dict`.
            return StateHandle(
                value.state_dict(), lambda state: value.load_state_dict(state), open_ended=True
            )
        handle = _handle_of_generator(value)
        if handle is None:
            raise UnsupportedError(type_name(value))
        return handle

    def share_of(self, value: object) -> Share | None:
        shares = (framework.share_of(value) for framework in self._loaded.values())
        return next(filter(None, shares), None)

    def from_numpy(self, framework: str, array: Array) -> object:
        """Returns the array itself if the script has not imported that framework."""
        return self._loaded[framework].from_numpy(array) if framework in self._loaded else array

    def ranks(self) -> ByteGather:
        groups = (framework.ranks() for framework in self._loaded.values())
        return next(filter(None, groups), SingleRank())


def ranks_of_call(alone: bool) -> ByteGather:
    """Returns the ranks that take part in a call of `save`, `load` or `latest`."""
    return SingleRank() if alone else Frameworks().ranks()


def sample_of(array: Array) -> bytes:
    """Returns about `SAMPLES` of its elements, evenly spaced."""
    return array.flat[:: sampling_step(array.size)].tobytes()


def sampling_step(length: int) -> int:
    """Returns the stride that takes about `SAMPLES` of that many elements."""
    # Odd, so that the samples of a matrix do not all fall in one column.
    return length // SAMPLES | 1


def _handle_of_generator(value: Any) -> StateHandle | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return StateHandle(bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, random.Random):
        return StateHandle(value.getstate(), value.setstate)
    # As torch's generator and NumPy's `RandomState` have.
    if all(callable(getattr(value, name, None)) for name in ("get_state", "set_state", "seed")):
        return StateHandle(value.get_state(), value.set_state)
    return None


class _NumPyAccess(NamedTuple):
    array: Array
    dtype: DType

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def device(self) -> None:
        return None

    def identity(self) -> Hashable:
        array = self.array
        where = array.__array_interface__["data"][0] if array.size else id(array)
        return where, array.shape, array.strides, array.dtype

    def read(self) -> Array:
        return np.asarray(self.array, self.dtype.numpy)

    def read_rows(self, start: int, stop: int) -> Array:
        return self.read()[start:stop]

    def copy_to(self, out: Array, address: int) -> bool:
        np.copyto(out, self.array)
        return False

    def digest(self) -> bytes:
        return xxh3_128_digest(as_bytes(self.read()))

    def sample(self) -> bytes:
        return sample_of(self.read())

    def write(self, fill: Fill) -> None:
        array = np.asarray(self.array)
        if array.flags.c_contiguous and array.flags.writeable and array.dtype.isnative:
            fill(array)
        else:
            staged = np.empty(array.shape, self.dtype.numpy)
            fill(staged)
            array[...] = staged
