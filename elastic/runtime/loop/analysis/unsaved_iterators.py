"""Refuses an iterator or a file that the steps draw from, and that a restart would rewind.

A `DataLoader`'s iterators are resumed instead, by `runtime/data/loaders`.
"""

import ast
import gc
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.data.loaders.iterators import WatchedIterator
from elastic.runtime.loop.analysis.iterator_positions import (
    Position,
    held_by,
    is_input_file,
    is_iterator,
    is_running,
    parts_of,
    position_of,
)
from elastic.runtime.loop.analysis.unsaved_objects import code_run_by, kept_ids
from elastic.runtime.loop.analysis.variable_flow import (
    RunningLoop,
    find_running_loop,
)
from elastic.runtime.recovery.state.contents import is_model
from elastic.runtime.script_code import is_run_by_integration, is_script_module, parse
from elastic.runtime.script_objects import walk

# A number that moves by the same amount in so many steps is a position, and not a random index.
_EQUAL_MOVES = 3
# How deep it looks into a library's objects, from a variable that holds one of the script's.
_DEPTH = 2
# A loader's own iterator is resumed or refused elsewhere.
_LOADER_PACKAGES = ("elastic", "torch", "paddle")


@dataclass
class _Watched:
    iterator: object
    is_named_in_loop: bool
    # After every step so far.
    readings: list[Position] = field(default_factory=list)

    def has_advanced(self) -> bool:
        first, *later = self.readings
        for path, offset in first.offsets.items():
            if any(reading.offsets.get(path, offset) != offset for reading in later):
                return True
        # One that the loop never names has only been looked into before it.
        if self.is_named_in_loop and later[-1].is_hidden:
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
        if state is None or is_run_by_integration():
            return
        loop = find_running_loop(follows_next=True)
        if loop is None:
            return
        code = code_run_by(loop.node, parse(loop.frame.f_code.co_filename))
        seeks = any(map(_seeks_computed_offset, code))
        for name, iterator in _script_iterators(loop):
            if not (_is_fast_forwarded(name, loop.node) or (seeks and is_input_file(iterator))):
                is_named = type(iterator) is zip or any(_is_named(node, name) for node in code)
                self._watched[name] = _Watched(iterator, is_named)

    def end_step(self) -> None:
        """Raises if the steps have drawn from one of them."""
        for name, watched in list(self._watched.items()):
            watched.readings.append(position_of(watched.iterator, _is_iterator))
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
        used = [
            value
            for _, part in parts_of(iterator, _is_iterator)
            for value in (part, *_used_by(part))
        ]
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
        is_scripts = type(root) in (dict, list, tuple) or is_script_module(type(root).__module__)
        found = list(walk(variable, root, depth=_DEPTH if is_scripts else 0, stops_at=is_model))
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
            if _is_iterator(value) and not (name.startswith(in_datasets) and is_input_file(value)):
                yield name, value
    if "zip(" in ast.unparse(loop.node.iter):
        # No variable need hold those, and a running frame does not show its stack.
        for zipped in [found for found in gc.get_objects() if type(found) is zip]:
            if any(is_running(part) for _, part in parts_of(zipped, _is_iterator)):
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
    is_loaders = type(value).__module__.partition(".")[0] in _LOADER_PACKAGES
    return is_iterator(value) and not is_loaders


def _used_by(iterator: Any) -> list[object]:
    """Returns what it holds, and for a generator the globals that its code names."""
    if is_running(iterator):
        return []
    used = held_by(iterator)
    if type(iterator) is GeneratorType and iterator.gi_frame:
        variables = iterator.gi_frame.f_globals
        used += [variables[name] for name in iterator.gi_code.co_names if name in variables]
    return used
