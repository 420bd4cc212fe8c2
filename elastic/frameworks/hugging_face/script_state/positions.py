"""Sees whether an iterator or a value in shared memory has moved, where no trace can follow."""

import ctypes
import io
import pickle
from collections.abc import Mapping
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import torch

from elastic.runtime.loop.analysis import iterator_positions

# A longer list holds samples, and larger shared memory is a cache.
_MAX_ITEMS = 16
_MAX_SHARED_BYTES = 1024
# The metaclasses of what `multiprocessing.RawValue` and `RawArray` return.
_RAW_KINDS = (type(ctypes.c_int), type(ctypes.Array))


class Positions:
    """Remembers where the iterators and shared values among some named values are."""

    def __init__(self, named: dict[Any, Any]) -> None:
        self._watched = [
            (name, part, position_of(part))
            for name, value in named.items()
            for part in movable_parts(value)
        ]

    def moved(self) -> list[tuple[Any, object]]:
        """Returns those that have moved since, each after its name."""
        return [(name, part) for name, part, was in self._watched if position_of(part) != was]


def generator_states(named: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns the states of those random generators."""
    states = {}
    for name, value in named.items():
        is_torchs = isinstance(value, torch.Generator)
        states[name] = pickle.dumps(value.get_state().numpy() if is_torchs else value)
    return states


def movable_parts(value: object) -> list[Any]:
    """Returns the value if it has a position, or those items of a short list that have."""
    parts = value if isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS else [value]
    return [part for part in parts if _is_iterator(part) or shared_memory_of(part) is not None]


def shared_memory_of(value: Any) -> Any:
    """Returns the ctypes object of a `multiprocessing.Value` or a small `Array`, or else None."""
    raw: Any = value.get_obj() if isinstance(value, SynchronizedBase) else value
    is_raw = isinstance(type(raw), _RAW_KINDS)
    return raw if is_raw and ctypes.sizeof(raw) <= _MAX_SHARED_BYTES else None


def position_of(value: object) -> object:
    """Returns what changes as it advances. It is the same for a generator with no state."""
    raw = shared_memory_of(value)
    return iterator_positions.position_of(value) if raw is None else bytes(raw)


def _is_iterator(value: object) -> bool:
    # A binary file is read at any offset.
    is_binary = isinstance(value, io.IOBase) and not isinstance(value, io.TextIOBase)
    return iterator_positions.is_iterator(value) and not is_binary
