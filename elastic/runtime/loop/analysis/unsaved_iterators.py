"""Refuses a generator or an iterator that the steps draw from, and that a restart would rewind.

A `DataLoader`'s iterators are resumed instead, by `runtime/data/loaders`.
"""

import ast
import inspect
import itertools
import operator
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.data.loaders.iterator_watch import WATCH
from elastic.runtime.loop.analysis.variable_flow import find_running_loop, is_run_by_integration
from elastic.runtime.recovery.state_watch import objects_and_submodules

# A number that moves by the same amount in so many steps is a position, and not a random index.
_EQUAL_MOVES = 3
_SEQUENCE_ITERATORS = (type(iter([0])), type(iter((0,))), type(iter(range(1))))

# The numbers that may be an iterator's position, by name.
_Counters = dict[str, int]


class UnsavedIterators:
    """Watches the iterators in the script's variables for the first few steps of a loop."""

    def __init__(self, state: object) -> None:
        """With no state it watches nothing."""
        self._state = state
        # By variable, each with its counters after every step so far.
        self._watched: dict[str, tuple[object, list[_Counters]]] = {}
        if state is None or is_run_by_integration():
            return
        loop = find_running_loop()
        if loop is None:
            return
        variables = loop.frame.f_globals | dict(loop.frame.f_locals)
        for name, value in variables.items():
            is_iterator = type(value) in (GeneratorType, *_SEQUENCE_ITERATORS)
            if is_iterator and not _is_fast_forwarded(name, loop.node):
                self._watched[name] = value, []

    def end_step(self) -> None:
        """Raises if one of them has moved on in each step."""
        for name, (iterator, history) in list(self._watched.items()):
            history.append(dict(_counters_of(iterator)))
            if len(history) <= _EQUAL_MOVES:
                continue
            del self._watched[name]
            if _advances_evenly(history) and not self._is_resumed(iterator):
                raise TrainingError(
                    f"each step draws from the iterator {name}, which a restart would take back to "
                    "its beginning. Give the data to job.steps as dataset=, choose each step's by "
                    "step.batch_index, or have the generator keep its position in the state."
                )

    def _is_resumed(self, iterator: object) -> bool:
        """Returns whether it may get its position from a `DataLoader`, or from the state."""
        if not isinstance(iterator, GeneratorType):
            return False
        if any(history.position for history in WATCH.histories.values()):
            return True
        in_state = [self._state, *objects_and_submodules(self._state)]
        if isinstance(self._state, dict):
            in_state += self._state.values()
        # Equal small numbers and strings are one object, wherever they come from.
        kept = {id(value) for value in in_state if not isinstance(value, int | float | str | None)}
        return any(id(value) in kept for value in _values_used_by(iterator))


def _is_fast_forwarded(name: str, loop: ast.AST) -> bool:
    """Returns whether the script skips the finished steps' items itself, by the step's index."""
    for node in ast.walk(loop):
        match node:
            case ast.For(iter=header) | ast.While(test=header) if node is not loop:
                pass
            case ast.Call(func=function) if ast.unparse(function).endswith(("islice", "send")):
                header = node
            case _:
                continue
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        if name in names and "index" in ast.unparse(header):
            return True
    return False


def _counters_of(iterator: Any) -> Iterator[tuple[str, int]]:
    """Yields an iterator's remaining length, or the integers among a generator's variables."""
    if type(iterator) in _SEQUENCE_ITERATORS:
        yield "", operator.length_hint(iterator)
    # A running one wraps `job.steps` itself.
    elif type(iterator) is GeneratorType and not iterator.gi_running:
        for name, value in inspect.getgeneratorlocals(iterator).items():
            if type(value) is int and not name.startswith("_"):
                yield name, value
            elif type(value) in _SEQUENCE_ITERATORS:
                yield name, operator.length_hint(value)
        for name, counter in _counters_of(iterator.gi_yieldfrom):
            yield f"from {name}", counter


def _advances_evenly(history: list[_Counters]) -> bool:
    for name in set(history[0]).intersection(*history):
        moves = {after[name] - before[name] for before, after in itertools.pairwise(history)}
        if len(moves) == 1 and moves != {0}:
            return True
    return False


def _values_used_by(generator: "GeneratorType[Any, Any, Any]") -> Iterator[object]:
    """Yields its variables, and the globals that its code names."""
    frame = generator.gi_frame
    if frame is not None:
        yield from frame.f_locals.values()
        names = frame.f_code.co_names
        yield from (frame.f_globals[name] for name in names if name in frame.f_globals)
