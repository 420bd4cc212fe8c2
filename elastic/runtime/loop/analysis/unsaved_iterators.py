"""Refuses an iterator or a file that the steps draw from, and that a restart would rewind.

A `DataLoader`'s iterators are resumed instead, by `runtime/data/loaders`.
"""

import ast
import gc
import inspect
import io
import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, NamedTuple

from elastic.errors import TrainingError
from elastic.runtime.data.loaders.iterators import WatchedIterator
from elastic.runtime.loop.analysis.unsaved_objects import code_run_by, kept_ids, walk
from elastic.runtime.loop.analysis.variable_flow import (
    RunningLoop,
    find_running_loop,
    is_run_by_integration,
    members_of,
    parse,
)
from elastic.runtime.parallel.check.object_state import is_user_module

# A number that moves by the same amount in so many steps is a position, and not a random index.
_EQUAL_MOVES = 3
# Through how many containers and attributes it follows a script's variable.
_DEPTH = 2
# How many iterators inside one are looked at.
_MAX_PARTS = 64
_NUMBER_ITERATORS = (type(iter(range(1))), itertools.count)
_HIDDEN = object()
# A loader's own iterator is resumed or refused elsewhere.
_LOADER_PACKAGES = ("elastic", "torch", "paddle")


class _Reading(NamedTuple):
    """What an iterator and those inside it show of their positions, each under its path."""

    # An offset or a remaining length, of which any change is a draw.
    positions: dict[str, object]
    # The integers among their variables, which may be positions.
    numbers: dict[str, int]
    # Whether one has been drawn from, and hides how far.
    has_hidden_position: bool


@dataclass
class _Watched:
    iterator: object
    is_named_in_loop: bool
    # After every step so far.
    readings: list[_Reading] = field(default_factory=list)

    def has_advanced(self) -> bool:
        first, *later = self.readings
        for path, position in first.positions.items():
            if any(reading.positions.get(path, position) != position for reading in later):
                return True
        # One that the loop never names has only been looked into before it.
        if self.is_named_in_loop and later[-1].has_hidden_position:
            return True
        numbers = [reading.numbers for reading in self.readings]
        for name in set(first.numbers).intersection(*numbers):
            moves = {after[name] - before[name] for before, after in itertools.pairwise(numbers)}
            if len(moves) == 1 and moves != {0}:
                return True
        return False


class UnsavedIterators:
    """Watches the iterators in the script's variables for the first few steps of a loop."""

    def __init__(self, state: object) -> None:
        """With no state it watches nothing."""
        self._state = state
        self._watched: dict[str, _Watched] = {}
        loop = None if state is None or is_run_by_integration() else find_running_loop()
        if loop is None:
            return
        code = code_run_by(loop.node, parse(loop.frame.f_code.co_filename))
        seeks = any(map(_seeks_computed_offset, code))
        for name, iterator in _script_iterators(loop):
            if not (_is_fast_forwarded(name, loop.node) or (seeks and _is_input_file(iterator))):
                is_named = type(iterator) is zip or any(_is_named(node, name) for node in code)
                self._watched[name] = _Watched(iterator, is_named)

    def end_step(self) -> None:
        """Raises if the steps have drawn from one of them."""
        for name, watched in list(self._watched.items()):
            watched.readings.append(_read(watched.iterator))
            if len(watched.readings) <= _EQUAL_MOVES:
                continue
            del self._watched[name]
            if watched.has_advanced() and not self._is_resumed(watched.iterator):
                raise TrainingError(
                    f"the steps draw from the iterator {name}, which a restart would take back to "
                    "its beginning. Give the data to job.steps as dataset=, choose each step's by "
                    "step.batch_index, or have a generator keep its position in the state."
                )

    def _is_resumed(self, iterator: object) -> bool:
        """Returns whether it may get its position from a `DataLoader`, or from the state."""
        used = [value for _, part in _parts_of(iterator) for value in (part, *_used_by(part))]
        if any(type(value) is WatchedIterator for value in used):
            return True
        kept = kept_ids(self._state) | {id(self._state)}
        # Equal small numbers and strings are one object, wherever they come from.
        objects = [value for value in used if not isinstance(value, int | float | str | None)]
        return not kept.isdisjoint(map(id, objects))


def _script_iterators(loop: RunningLoop) -> Iterator[tuple[str, object]]:
    """Yields the iterators in the script's variables, and those that it zips with the steps."""
    variables = loop.frame.f_globals | dict(loop.frame.f_locals)
    for variable, root in variables.items():
        is_scripts = type(root) in (dict, list, tuple) or is_user_module(type(root).__module__)
        found = list(walk(variable, root, _DEPTH if is_scripts else 0))
        # A dataset that is read by index moves about in its files.
        in_datasets = tuple(
            f"{name}."
            for name, value in found
            if hasattr(type(value), "__getitem__") and not _is_container(value)
        )
        for name, value in found:
            # It is a number, which `check_variables` refuses only if it decides something.
            if type(value) is itertools.count:
                continue
            if _is_iterator(value) and not (name.startswith(in_datasets) and _is_input_file(value)):
                yield name, value
    if "zip(" in ast.unparse(loop.node.iter):
        # No variable need hold those, and a running frame does not show its stack.
        for zipped in [found for found in gc.get_objects() if type(found) is zip]:
            if any(_is_running(part) for _, part in _parts_of(zipped)):
                yield ast.unparse(loop.node.iter), zipped


def _is_container(value: object) -> bool:
    return issubclass(type(value), dict | list | tuple)


def _seeks_computed_offset(node: ast.AST) -> bool:
    """Returns False for `seek(0)`, with which a script only begins another pass."""
    match node:
        case ast.Call(ast.Attribute(_, "seek"), [offset, *_]):
            return not isinstance(offset, ast.Constant)
    return False


def _is_fast_forwarded(name: str, loop: ast.For) -> bool:
    """Returns whether the script skips the finished steps' items itself, by the step's index."""
    for node in ast.walk(loop):
        match node:
            case ast.For(iter=header) | ast.While(test=header) if node is not loop:
                pass
            case ast.Call(func=function) if ast.unparse(function).endswith(("islice", "send")):
                header = node
            case _:
                continue
        if "index" in ast.unparse(header) and any(_is_named(part, name) for part in ast.walk(node)):
            return True
    return False


def _is_named(node: ast.AST, name: str) -> bool:
    """Goes by the last part of a dotted name, since a method calls its object `self`."""
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        return False
    return ast.unparse(node).rpartition(".")[2] == name.rpartition(".")[2]


def _is_iterator(value: object) -> bool:
    kind = type(value)
    if not hasattr(kind, "__next__") or kind.__module__.partition(".")[0] in _LOADER_PACKAGES:
        return False
    # Any stream has `__next__`, such as a log's or a pipe's.
    return _is_input_file(value) or not hasattr(kind, "write")


def _is_input_file(value: Any) -> bool:
    if not issubclass(type(value), io.IOBase):
        return False
    try:
        return bool(value.readable() and value.seekable() and not _is_output_file(value))
    except ValueError:
        # It has been closed or detached.
        return False


def _is_output_file(file: io.IOBase) -> bool:
    return file.writable() or bool(file.isatty())


def _is_running(value: object) -> bool:
    """Returns whether it is a generator that has called us, and so wraps `job.steps`."""
    return type(value) is GeneratorType and value.gi_running


def _parts_of(iterator: object) -> list[tuple[str, Any]]:
    """Returns the iterator and those that it draws from, each after its path."""
    parts: list[tuple[str, Any]] = [("", iterator)]
    seen = {id(iterator)}
    for path, part in parts:
        if _is_running(part) or _is_input_file(part):
            continue
        inner = [value for value in _held_by(part) if _is_iterator(value)]
        for number, value in enumerate(inner):
            if id(value) not in seen and len(parts) < _MAX_PARTS:
                seen.add(id(value))
                parts.append((f"{path}/{number}", value))
    return parts


def _held_by(iterator: object) -> list[object]:
    """Returns what it refers to: for a generator, its variables and its loops' iterators."""
    held = [*gc.get_referents(iterator), *members_of(iterator).values()]
    if type(iterator) is GeneratorType:
        # A loop's own variable shows a range's position, if the generator has a use for it.
        in_loops = [value for value in held if type(value) not in _NUMBER_ITERATORS]
        return [*in_loops, *_variables_of(iterator).values()]
    if type(iterator) in (zip, map):
        return [item for value in held if type(value) is tuple for item in value]
    return held


def _variables_of(iterator: Any) -> Mapping[str, object]:
    if type(iterator) is GeneratorType:
        return inspect.getgeneratorlocals(iterator)
    return members_of(iterator)


def _read(iterator: object) -> _Reading:
    positions: dict[str, object] = {}
    numbers = {}
    for path, part in _parts_of(iterator):
        if _is_running(part):
            continue
        positions[path] = _position_of(part)
        variables = {} if _is_input_file(part) else _variables_of(part)
        for name, value in variables.items():
            if type(value) is int and name != "_":
                numbers[f"{path} {name}"] = value
    known = {path: position for path, position in positions.items() if position is not None}
    return _Reading(known, numbers, has_hidden_position=_HIDDEN in positions.values())


def _position_of(iterator: Any) -> object:
    """Returns something that changes with each draw, `_HIDDEN`, or None if it has no position."""
    if _is_input_file(iterator):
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
    if type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__"):
        return operator.length_hint(iterator)
    return None


def _used_by(iterator: Any) -> list[object]:
    """Returns what it holds, and for a generator the globals that its code names."""
    if _is_running(iterator):
        return []
    used = _held_by(iterator)
    if type(iterator) is GeneratorType and iterator.gi_frame:
        variables = iterator.gi_frame.f_globals
        used += [variables[name] for name in iterator.gi_code.co_names if name in variables]
    return used
