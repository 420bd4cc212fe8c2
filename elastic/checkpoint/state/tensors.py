"""What a checkpoint asks of the tensors and objects in a running program, whatever made them."""

import random
import typing
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_128_digest

from elastic import dtypes
from elastic.checkpoint.state.numbered import Groups
from elastic.checkpoint.state.values import UnsupportedError
from elastic.checkpoint.sync import ByteGather, SingleRank
from elastic.dtypes import Array, DType, as_bytes
from elastic.framework import imported_frameworks, plugin_of
from elastic.sharding.box import Shape
from elastic.sharding.layout import Layout

Fill = Callable[[Array], None]
# About how many elements `TensorAccess.sample` takes.
SAMPLES = 32


class TensorAccess(Protocol):
    """This rank's part of a tensor."""

    @property
    def shape(self) -> Shape: ...

    def identity(self) -> Hashable:
        """Equal for tensors that are the same elements in memory."""

    def read(self) -> Array:
        """On the host, in any order, and a view if it can be."""

    def copy_to(self, out: Array, address: int) -> bool:
        """`out` is contiguous, has its shape and dtype, and lies at that address.

        Returns whether it has seen on the way that all elements are finite.
        """

    def digest(self) -> bytes:
        """A hash of all elements."""

    def sample(self) -> bytes:
        """A few elements, which are quick to get. Replicas give the same ones."""

    def write(self, fill: Fill) -> None:
        """`fill` gets a contiguous array."""


@dataclass(slots=True)
class LocalTensor:
    dtype: DType
    shape: Shape
    # None for a plain tensor, which counts as replicated.
    layout: Layout | None
    memory: TensorAccess
    framework: str
    is_buffer: bool = False


class StateHandle(NamedTuple):
    """An object's state, and how to hand a loaded one back."""

    state: Any
    restore: Callable[[Any], object]
    # Whether it takes saved keys that it does not have yet.
    open_ended: bool = False
    # The live optimizer's groups, in place of a state, if the saved one has numbers for names.
    numbered: Groups | None = None


class Share(NamedTuple):
    """Says of a model or an optimizer that this rank has only a part of it."""

    # Those whose parts make up the whole.
    ranks: Sequence[int]
    # Saves the model's weights beside a path before a refusal ends the job, and says where.
    save_whole: Callable[[str], str] | None = None


class Fingerprint(NamedTuple):
    """Tells whether a frozen weight has changed."""

    # Quick to get, and another one after most changes.
    stamp: Hashable
    # Reads every byte, on any thread.
    digest: Callable[[], bytes]
    nbytes: int


# A tensor's kind, which is equal only for those that `hold` describes alike; its memory; whether it
# is trained; and a frozen weight's fingerprint.
TensorProbe = tuple[object, TensorAccess, bool, Fingerprint | None]
TensorProber = Callable[[Any], TensorProbe]


class Framework(Protocol):
    """Made for one call, from the whole state and whether dtypes may change."""

    def local_tensor(self, value: object) -> LocalTensor | None:
        """None if it is not a tensor of this framework. Raises `UnsupportedError`."""

    def prober_for(self, kind: type) -> TensorProber | None:
        """Quicker than `hold`, for a tensor of that class whose module has been unfolded."""

    def handle_of(self, value: object, saved: object) -> StateHandle | None:
        """For modules and optimizers. On load, `saved` is their state with lazy tensors."""

    def share_of(self, value: object) -> Share | None:
        """For modules, optimizers and their state dicts. None if it is whole."""

    def from_numpy(self, array: Array) -> object: ...

    def ranks(self) -> ByteGather | None: ...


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
    """NumPy, and each framework that the program has imported."""

    def __init__(self, state: object = None, cast: bool = False) -> None:
        self._loaded: dict[str, Framework] = {
            name: typing.cast(CheckpointPlugin, plugin_of(name)).state_access(state, cast)
            for name in imported_frameworks()
        }

    def local_tensor(self, value: object) -> LocalTensor | None:
        for framework in self._loaded.values():
            if held := framework.local_tensor(value):
                return held
        if isinstance(value, np.ndarray):
            dtype = dtypes.BY_NUMPY.get(value.dtype.newbyteorder("="))
            if dtype is None or isinstance(value, np.ma.MaskedArray):
                raise UnsupportedError(f"NumPy {type(value).__name__} of dtype {value.dtype}")
            return LocalTensor(dtype, value.shape, None, _NumPyAccess(value, dtype), "numpy")
        if isinstance(value, Sharded) and (held := self.local_tensor(value.local)):
            value.layout.check(value.shape)
            held.shape = value.shape
            held.layout = value.layout
            return held
        return None

    def prober_for(self, kind: type) -> TensorProber | None:
        """None if it is no class of tensors."""
        if issubclass(kind, Sharded):
            return self._glance_at_shard
        if issubclass(kind, np.ndarray):
            return self._glance_by_holding
        return next(filter(None, (it.prober_for(kind) for it in self._loaded.values())), None)

    def _glance_at_shard(self, value: Sharded) -> TensorProbe:
        glancer = self.prober_for(type(value.local)) or self._glance_by_holding
        kind, memory, *_ = glancer(value.local)
        return (kind, value.shape, value.layout), memory, False, None

    def _glance_by_holding(self, value: object) -> TensorProbe:
        if not (held := self.local_tensor(value)):
            raise UnsupportedError(type(value).__name__)
        return (held.dtype, held.shape), held.memory, False, None

    def handle_of(self, value: Any, saved: object = None) -> StateHandle:
        for framework in self._loaded.values():
            if unfolded := framework.handle_of(value, saved):
                return unfolded
        if callable(getattr(value, "state_dict", None)):
            return StateHandle(value.state_dict(), lambda state: value.load_state_dict(state), True)
        if unfolded := _unfold_generator(value):
            return unfolded
        raise UnsupportedError(f"{type(value).__module__}.{type(value).__qualname__}")

    def share_of(self, value: object) -> Share | None:
        shares = (framework.share_of(value) for framework in self._loaded.values())
        return next(filter(None, shares), None)

    def from_numpy(self, framework: str, array: Array) -> object:
        return self._loaded[framework].from_numpy(array) if framework in self._loaded else array

    def ranks(self) -> ByteGather:
        return next(filter(None, (it.ranks() for it in self._loaded.values())), SingleRank())


def ranks_of_call(alone: bool) -> ByteGather:
    return SingleRank() if alone else Frameworks().ranks()


def sample_of(array: Array) -> bytes:
    return array.flat[:: array.size // SAMPLES | 1].tobytes()


def _unfold_generator(value: Any) -> StateHandle | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return StateHandle(bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, random.Random):
        return StateHandle(value.getstate(), value.setstate)
    # As torch's and NumPy's older kind have.
    if all(callable(getattr(value, name, None)) for name in ("get_state", "set_state", "seed")):
        return StateHandle(value.get_state(), value.set_state)
    return None


class _NumPyAccess(NamedTuple):
    array: Array
    dtype: DType

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def identity(self) -> Hashable:
        array = self.array
        where = array.__array_interface__["data"][0] if array.size else id(array)
        return where, array.shape, array.strides, array.dtype

    def read(self) -> Array:
        return np.asarray(self.array, self.dtype.numpy)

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
            fill(staged := np.empty(array.shape, self.dtype.numpy))
            array[...] = staged
