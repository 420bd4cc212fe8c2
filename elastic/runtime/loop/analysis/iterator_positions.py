"""Reads how far an iterator has come, without advancing it."""

import dis
import gc
import inspect
import io
import itertools
import operator
from collections import deque
from collections.abc import Callable, Mapping
from types import GeneratorType
from typing import Any, NamedTuple

from elastic.runtime.loop.analysis.variable_flow import members_of

# How many iterators inside one are looked at, and how many items of a list among its variables.
_MAX_PARTS = 64
_MAX_ITEMS = 16
_NUMBER_ITERATORS = (type(iter(range(1))), itertools.count)
_HIDDEN = "hidden"


class Position(NamedTuple):
    """What an iterator and those inside it show, each under its path. Equal until one advances."""

    # An offset or a remaining length, of which any change is a draw.
    offsets: dict[str, object]
    # The integers among their variables, which may be positions.
    numbers: dict[str, int]
    # What else may change with a draw, even in one that has no position to lose.
    others: dict[str, object]

    @property
    def is_hidden(self) -> bool:
        """Whether one has been drawn from, and hides how far."""
        return _HIDDEN in self.offsets.values()


def is_iterator(value: object) -> bool:
    """Returns whether data can be drawn from it. A log's or a pipe's stream has `__next__` too."""
    kind = type(value)
    return hasattr(kind, "__next__") and (is_input_file(value) or not hasattr(kind, "write"))


def is_input_file(value: Any) -> bool:
    """Returns whether it is an open file that is only read."""
    if not issubclass(type(value), io.IOBase):
        return False
    try:
        is_output = value.writable() or value.isatty()
        return bool(value.readable() and value.seekable() and not is_output)
    except ValueError:
        # It has been closed or detached.
        return False


def is_running(value: object) -> bool:
    """Returns whether it is a generator that has called us, and so wraps `job.steps`."""
    return type(value) is GeneratorType and value.gi_running


def position_of(iterator: object, is_part: Callable[[object], bool] = is_iterator) -> Position:
    """Reads the iterator, and those inside it for which `is_part` holds."""
    position = Position({}, {}, {})
    for path, part in parts_of(iterator, is_part):
        if is_running(part):
            continue
        offset = _offset_of(part)
        if offset is not None:
            position.offsets[path] = offset
        if type(part) is GeneratorType:
            position.others[path] = _next_instruction(part)
        variables = {} if is_input_file(part) else _variables_of(part)
        for name, value in variables.items():
            if type(value) is int and name != "_":
                position.numbers[f"{path} {name}"] = value
            elif (summary := _summary_of(value)) is not None:
                position.others[f"{path} {name}"] = summary
    return position


def parts_of(iterator: object, is_part: Callable[[object], bool]) -> list[tuple[str, Any]]:
    """Returns the iterator and those that it draws from, each after its path."""
    parts: list[tuple[str, Any]] = [("", iterator)]
    seen = {id(iterator)}
    for path, part in parts:
        if is_running(part) or is_input_file(part):
            continue
        for number, value in enumerate(filter(is_part, held_by(part))):
            if id(value) not in seen and len(parts) < _MAX_PARTS:
                seen.add(id(value))
                parts.append((f"{path}/{number}", value))
    return parts


def held_by(iterator: object) -> list[object]:
    """Returns what it refers to: for a generator, its variables and its loops' iterators."""
    held = [*gc.get_referents(iterator), *members_of(iterator).values()]
    if type(iterator) is GeneratorType:
        # A loop's own variable shows a range's position, if the generator has a use for it.
        in_loops = [value for value in held if type(value) not in _NUMBER_ITERATORS]
        held = [*in_loops, *_variables_of(iterator).values()]
    # As a `zip` holds its iterators.
    groups = [value for value in held if type(value) in (list, tuple) and len(value) <= _MAX_ITEMS]
    return [*held, *(item for group in groups for item in group if is_iterator(item))]


def _variables_of(iterator: Any) -> Mapping[str, object]:
    if type(iterator) is GeneratorType:
        return inspect.getgeneratorlocals(iterator)
    return members_of(iterator)


def _offset_of(iterator: Any) -> object:
    """Returns something that changes with each draw, `_HIDDEN`, or None if it has no position."""
    if is_input_file(iterator):
        try:
            return iterator.tell()
        except OSError:
            # A text file does not tell while it is being iterated over.
            return _HIDDEN
    if type(iterator) is itertools.count:
        return repr(iterator)
    if type(iterator) is itertools.cycle:
        saved = [value for value in gc.get_referents(iterator) if type(value) is list]
        return _HIDDEN if any(len(items) > 1 for items in saved) else None
    is_builtin = type(iterator).__module__ in ("builtins", "collections", "_collections")
    if is_builtin and hasattr(iterator, "__length_hint__"):
        return operator.length_hint(iterator)
    return None


def _summary_of(value: Any) -> object:
    if type(value) in (int, float, bool):
        return repr(value)
    if type(value) in (list, tuple, deque):
        items = value if len(value) <= _MAX_ITEMS else ()
        return len(value), [repr(item) for item in items if type(item) in (int, float)]
    return None


def _next_instruction(generator: "GeneratorType[Any, Any, Any]") -> int | None:
    """Returns where it goes on. One that has not started counts as being at its first `yield`."""
    if generator.gi_frame is None:
        return None
    instructions = dis.get_instructions(generator.gi_code)
    yields = (found.offset for found in instructions if found.opname == "YIELD_VALUE")
    # Some versions of Python stop at the instruction after it.
    return max(generator.gi_frame.f_lasti, next(yields, 0) + 2)
