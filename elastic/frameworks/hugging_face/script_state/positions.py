"""Sees whether an iterator or a value in shared memory has moved, where no trace can follow."""

import ctypes
import dis
import gc
import io
import itertools
import operator
import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from multiprocessing.sharedctypes import SynchronizedBase
from types import CellType, GeneratorType
from typing import Any

import torch

from elastic.runtime.loop.analysis.variable_flow import is_random_generator

_MAX_DEPTH = 8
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
    """Returns the states of those values that are random generators of the script's own."""
    states = {}
    for name, value in named.items():
        if is_random_generator(value):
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


def position_of(value: Any, depth: int = 0) -> object:
    """Returns what changes as it advances. It is the same for a generator with no state."""
    raw = shared_memory_of(value)
    if raw is not None:
        return bytes(raw)
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, io.IOBase):
        return _position_in_file(value)
    if hasattr(type(value), "__length_hint__"):
        return operator.length_hint(value)
    # The collector alone sees the iterator that a `for`, a `cycle` or a `map` draws from.
    held = list(vars(value).values()) if hasattr(value, "__dict__") else gc.get_referents(value)
    position = _positions_among(held, depth + 1)
    if isinstance(value, GeneratorType):
        position.append(_next_instruction(value))
    return position


def _is_iterator(value: object) -> bool:
    # A binary file is read at any offset.
    if isinstance(value, io.IOBase):
        return isinstance(value, io.TextIOWrapper) and not (value.closed or value.writable())
    return isinstance(value, Iterator)


def _positions_among(values: Any, depth: int) -> list[object]:
    found: list[object] = []
    if depth > _MAX_DEPTH:
        return found
    for value in values:
        if isinstance(value, int | float):
            found.append(repr(value))
        elif isinstance(value, CellType):
            found += _positions_among(gc.get_referents(value), depth + 1)
        elif isinstance(value, list | tuple | deque):
            found.append(len(value))
            if len(value) <= _MAX_ITEMS:
                found += _positions_among(value, depth + 1)
        elif _is_iterator(value):
            found.append(position_of(value, depth))
    return found


def _position_in_file(file: io.IOBase) -> int | None:
    try:
        return file.tell()
    except (OSError, ValueError):
        # It is closed, or `next` has been called on it.
        return None


def _next_instruction(generator: "GeneratorType[Any, Any, Any]") -> int | None:
    """Returns where it goes on. One that has not started counts as being at its first `yield`."""
    if generator.gi_frame is None:
        return None
    instructions = dis.get_instructions(generator.gi_code)
    yields = (found.offset for found in instructions if found.opname == "YIELD_VALUE")
    # Some versions of Python stop at the instruction after it.
    return max(generator.gi_frame.f_lasti, next(yields, 0) + 2)
