"""Finds the variables of a script's loop that a restart would lose."""

import ast
import dis
import functools
import inspect
import itertools
import math
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from types import FrameType
from typing import Any, TypeGuard

import numpy as np

from elastic.errors import TrainingError
from elastic.formatting import listed
from elastic.runtime.loop.analysis.unsaved_objects import kept_ids
from elastic.runtime.loop.analysis.variable_flow import (
    MISSING,
    Origins,
    Source,
    Variable,
    VariableFlow,
    find_running_loop,
    is_random_generator,
    members_of,
)
from elastic.runtime.recovery.state.contents import is_model
from elastic.runtime.recovery.state.metrics import find_metrics

# A number that is this many seconds behind a clock is taken for a timer's start.
_TIMER_AGE_S = 600.0
# Methods that fill a model or a weight, whatever it held.
_FILLS = {"load_state_dict", "set_state_dict", "copy_", "set_value"}
# Methods that add to a container's contents, and calls that give it those that it began with.
_ADDS = {"append", "extend", "add", "insert", "add_", "mul_", "lerp_", "index_add_", "scatter_add_"}
_EMPTIES = re.compile(r"clear|zero_|fill_?|(zeros|ones|full|empty)(_like)?|\w*dict|[A-Z]\w+")
_GIVES_KEYS = re.compile(r"items|keys|named_\w+")
_MOVES = {"to", "cpu", "cuda", "float", "half", "bfloat16", "detach", "astype", "contiguous"}


def check_variables(state: object, *, is_in_epoch: bool = False) -> list[str]:
    """Checks the script's loop that is asking for its first item.

    Refuses a lost variable that decides a file, the training or the loop's end, and returns advice
    on the others.
    """
    found = find_running_loop(follows_next=True)
    if found is None:
        return []
    frame, loop, afterwards, _ = found
    parts = [*_parts_of(state), *find_metrics(state)]
    flow = _ContainerFlow(frame, parts, state)
    flow.run_pass(loop, counter=_counter_of(loop, calls_next=found.calls_next))
    written = dict(flow.origins)
    # What only the loop sets is missing after a restart that skips it.
    own = [variable for variable in written if not variable.is_in_library]
    unset = {variable for variable in own if variable.value is MISSING} - flow.read
    flow.origins |= {variable: written[variable] | {variable} for variable in unset}
    flow.run(afterwards)

    restored = _names_restored_by(parts)
    carried = {
        variable
        for variable, origins in written.items()
        if variable in flow.read and variable.name not in restored
        if _is_progress(
            variable,
            origins,
            is_compared=variable in flow.compared,
            is_filled=variable in flow.filled,
        )
    }
    place = f"the loop at {frame.f_code.co_filename}:{loop.lineno}"
    _refuse_effects(place, carried, flow)

    advice = []
    # A library's other variables are its own business, such as a progress bar's count.
    carried = {variable for variable in carried if not variable.is_in_library}
    # `UnsavedObjects` names those, if they do change.
    carried -= flow.refilled
    if carried:
        advice.append(
            f"{place} carries {_listed(carried)} from one pass to the next, outside the state, so "
            "a restart would reset that. Keep it in the state's dict, or work it out anew in each "
            "pass"
        )
    # A restart repeats an epoch's last step together with the code after it.
    needed = (unset & flow.read) - carried
    if needed and not is_in_epoch:
        advice.append(
            f"{place} sets {_listed(needed)} for the code after it, and a restart may skip the "
            "loop. Keep that in the state's dict"
        )
    return advice


class _RestartFlow(VariableFlow):
    """Also follows a model outside the state that is filled from another, as a DQN's target is."""

    def __init__(self, frame: FrameType, parts: list[Any]) -> None:
        super().__init__(frame, set(map(id, parts)))
        models = filter(is_model, parts)
        self._kept_weights = {id(weight) for model in models for weight in model.parameters()}
        self.refilled: set[Variable] = set()

    def _call_unread(self, node: ast.Call) -> Origins:
        match node.func:
            case ast.Attribute(target, method) if method in _FILLS:
                if models := self._unsaved_models_behind(target):
                    self._refill(models, self._evaluate_all(node.args))
                    return frozenset()
        origins = super()._call_unread(node)
        match node.func:
            case ast.Attribute(used, "state_dict") | used:
                if self._is_unsaved_model(self._find(used)):
                    return origins | self._evaluate(used)
        return origins

    def _assign(self, target: ast.expr | None, origins: Origins) -> None:
        match target:
            case ast.Attribute(weight, "data") if models := self._unsaved_models_behind(weight):
                self._refill(models, origins)
            case _:
                super()._assign(target, origins)

    def _refill(self, models: list[Variable], origins: Origins) -> None:
        for model in models:
            self.refilled.add(model)
            self.origins[model] = (origins - {model}) | {Source.WEIGHTS}

    def _unsaved_models_behind(self, target: ast.expr) -> list[Variable]:
        """Returns the model that it names, or those whose weights an inner loop has put in it."""
        while isinstance(target, ast.Attribute) and target.attr == "data":
            target = target.value
        variable = self._find(target)
        if variable is None:
            return []
        candidates = [variable] if is_model(variable.value) else self.origins.get(variable, ())
        return [origin for origin in candidates if self._is_unsaved_model(origin)]

    def _is_unsaved_model(self, origin: Variable | Source | None) -> TypeGuard[Variable]:
        if not isinstance(origin, Variable) or origin.is_in_state or not is_model(origin.value):
            return False
        # A wrapper has the weights of a model that is in the state.
        return self._kept_weights.isdisjoint(map(id, origin.value.parameters()))


class _ContainerFlow(_RestartFlow):
    """Also follows a table, an array or a dict that the passes fill, unlike a cache or a buffer."""

    def __init__(self, frame: FrameType, parts: list[Any], state: object) -> None:
        super().__init__(frame, parts)
        self._parts = parts
        self._state = state
        self.filled: set[Variable] = set()
        # The origins of each item that this pass has stored, by its source.
        self._stored: dict[str, Origins] = {}
        self._is_in_try = False
        # The targets of inner loops that get the same names or numbers in every pass.
        self._key_targets: set[ast.expr] = set()

    def _run_statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.For) and (key := _key_target_of(node)):
            self._key_targets.add(key)
        was_in_try = self._is_in_try
        self._is_in_try |= isinstance(node, ast.Try) and "KeyError" in ast.unparse(node)
        super()._run_statement(node)
        self._is_in_try = was_in_try
        match node:
            case ast.AugAssign(target) | ast.Assign([target], ast.BinOp()):
                self._note_if_built_on(target)
            case ast.Assign([target], ast.Call(callee)):
                if ast.unparse(callee).rpartition(".")[2] not in _MOVES:
                    self._note_if_built_on(target)

    def _note_if_built_on(self, target: ast.expr) -> None:
        variable = self._container(target)
        if variable and variable in self.origins.get(variable, ()):
            self.filled.add(variable)

    def _note_reset(self, target: ast.expr, value: ast.expr) -> None:
        super()._note_reset(target, value)
        variable = self._container(target)
        callee = ast.unparse(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else ""
        is_new = variable is not None and variable not in self.origins.get(variable, {variable})
        if variable and is_new and (isinstance(value, ast.Dict) or _EMPTIES.fullmatch(callee)):
            self.origins[variable] -= {Source.CHANGE}

    def _assign(self, target: ast.expr | None, origins: Origins) -> None:
        if target in self._key_targets:
            origins -= {Source.PASS}
        super()._assign(target, origins)
        if not isinstance(target, ast.Subscript) or self._find(target):
            return
        # As in `table.loc[row]`.
        inner = target.value.value if isinstance(target.value, ast.Attribute) else None
        variable = self._container(target.value) or self._container(inner)
        if variable is None:
            return
        if ast.unparse(target.slice) in (":", "..."):
            self.origins[variable] = origins
            self._note_if_built_on(target.value)
            return
        scope = self._scope
        index = self._evaluate(target.slice)
        is_lookup = variable in scope.tests | scope.jumps and variable not in self.compared
        is_new_item = Source.PASS in index or (variable in index and not scope.inner_loops)
        is_new_item = is_new_item and not isinstance(target.slice, ast.Slice)
        if (variable in origins or is_new_item) and not (is_lookup or self._is_in_try):
            self._add_to(variable, origins)
        if variable not in origins:
            self._stored[ast.unparse(target)] = origins

    def _evaluate(self, node: ast.AST | None) -> Origins:
        if isinstance(node, ast.Subscript) and ast.unparse(node) in self._stored:
            return self._stored[ast.unparse(node)]
        return super()._evaluate(node)

    def _call_unread(self, node: ast.Call) -> Origins:
        match node.func:
            case ast.Attribute(target, method) if variable := self._container(target):
                if method in _ADDS and not isinstance(variable.value, list | set | deque):
                    self._add_to(variable, self._evaluate_all(node.args))
                    return self._evaluate(target)
                if _EMPTIES.fullmatch(method):
                    self.origins[variable] = frozenset()
                    return frozenset()
        return super()._call_unread(node)

    def _add_to(self, variable: Variable, origins: Origins) -> None:
        self.origins[variable] = self.origins.get(variable, frozenset([variable])) | origins
        self.origins[variable] |= {Source.CHANGE}
        self.filled.add(variable)

    def _container(self, node: ast.expr | None) -> Variable | None:
        """Returns the script's variable, if it holds a container that a restart would reset."""
        variable = self._find(node)
        if variable is None or variable.is_in_state or self._scope.library_depth:
            return None
        value = variable.value
        has_items = hasattr(type(value), "__setitem__") and hasattr(type(value), "__len__")
        if not has_items or is_model(value) or id(value) in self._held_ids:
            return None
        return None if self._may_be_view(value) else variable

    def _may_be_view(self, value: Any) -> bool:
        """Returns whether its memory may be that of the state's arrays or weights."""
        if isinstance(value, np.ndarray):
            return id(value.base) in self._held_ids
        if not hasattr(type(value), "data_ptr"):
            return False
        return _address_of(value) in self._addresses

    @functools.cached_property
    def _held_ids(self) -> set[int]:
        return kept_ids(self._state) | set(map(id, self._parts))

    @functools.cached_property
    def _addresses(self) -> set[int | None]:
        tensors = [part for part in self._parts if hasattr(type(part), "data_ptr")]
        for model in filter(is_model, self._parts):
            tensors += [*model.parameters(), *model.buffers()]
        return set(map(_address_of, tensors))


def _key_target_of(loop: ast.For) -> ast.expr | None:
    """Returns the target that gets a dict's keys or a count, unlike a sample's number."""
    first = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
    match loop.iter:
        case ast.Call(ast.Name("range" | "enumerate"), [_], []):
            return first
        case ast.Call(ast.Attribute(_, method)) if _GIVES_KEYS.fullmatch(method):
            return first
    lookup = f"[{ast.unparse(first)}]"
    names = (node for node in ast.walk(loop.iter) if isinstance(node, ast.Name | ast.Attribute))
    return first if any(ast.unparse(name) + lookup in ast.unparse(loop) for name in names) else None


def _address_of(tensor: Any) -> int | None:
    try:
        return int(tensor.data_ptr())
    except (RuntimeError, ValueError):
        # It is sparse, or has no memory yet.
        return None


def _counter_of(loop: ast.For, *, calls_next: bool) -> ast.Name | None:
    """Returns the `i` of `for i, step in enumerate(steps)`, which a restart takes back to 0."""
    match loop.target, loop.iter:
        case ast.Name() as counter, ast.Call(ast.Name("range"), [_]) if calls_next:
            return counter
        case ast.Tuple([ast.Name() as counter, _]), ast.Call(ast.Name("enumerate")) as call:
            start = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
            if all(isinstance(value, ast.Constant) for value in start):
                return counter
    return None


def _refuse_effects(place: str, carried: set[Variable], flow: _RestartFlow) -> None:
    """Raises if a carried variable decides a file, the training or the loop's end."""
    lost = set()
    for variable in carried:
        # A flag usually marks the first pass of a process, which a restart is meant to set again.
        is_flag = isinstance(variable.value, bool) and variable not in flow.scheduled
        # What has a state of its own may be assigned anew only to wrap or move it.
        may_be_wrapped = hasattr(type(variable.value), "state_dict")
        if variable in flow.refilled or not (is_flag or may_be_wrapped):
            lost.add(variable)
    for origin, effect in flow.effects.items():
        if isinstance(origin, Variable) and origin in lost:
            raise TrainingError(
                f"{place} carries {_listed(lost)} from one pass to the next, outside the state. "
                f"A restart would reset {origin.label}, which decides {effect}. Keep it in the "
                f"state's dict and use it there, as in state[{origin.name!r}], or put the object "
                "that holds it in the state, with state_dict() and load_state_dict(). To count "
                "steps, use step.index."
            )


def _listed(variables: Iterable[Variable]) -> str:
    return listed(sorted({variable.label for variable in variables}))


def _parts_of(value: Any) -> Iterator[object]:
    """Yields a state's containers and objects, and what those hold and so may save."""
    if _is_plain(value):
        return
    yield value
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts_of(item)
        return
    yield from (member for member in members_of(value).values() if not _is_plain(member))


def _is_plain(value: object) -> bool:
    """Returns whether equal values may be one object, so that its identity says nothing."""
    return value is None or isinstance(value, Number | str)


def _names_restored_by(parts: list[object]) -> set[str]:
    """Returns the globals that an object of the state may set when it is loaded."""
    methods = {getattr(type(part), "load_state_dict", None) for part in parts}
    return {
        instruction.argval
        for method in methods
        if inspect.isfunction(method)
        for instruction in dis.get_instructions(method)
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }


def _is_progress(
    variable: Variable, origins: Origins, *, is_compared: bool, is_filled: bool
) -> bool:
    """Tells the results of earlier passes from timers, iterators and other tools of a process."""
    value = variable.value
    if Source.STATE in origins:
        return False
    if value is None or value is MISSING:
        # Such as a best score that starts as None, or a copy of the best weights.
        is_best_so_far = is_compared or Source.WEIGHTS in origins
        is_member = variable.label != variable.name
        return is_best_so_far and (value is None or is_member)
    if is_random_generator(value) or type(value) is itertools.count:
        return True
    has_rows = (is_filled or isinstance(value, list)) and Source.PASS in origins
    if Source.CLOCK in origins and not has_rows:
        return False
    is_meter = is_filled or isinstance(value, int | float | list)
    if is_meter and Source.CHANGE not in origins:
        # Each pass leaves it as it was before the loop, as a meter that is reset after its use.
        return False
    if isinstance(value, int | float):
        clocks = time.time(), time.monotonic()
        is_timer = value != 0 and any(0 <= now - value < _TIMER_AGE_S for now in clocks)
        return not is_timer
    if is_filled:
        return True
    if hasattr(type(value), "shape"):
        return bool(math.prod(value.shape) == 1)
    if isinstance(value, dict):
        return Source.WEIGHTS in origins
    return isinstance(value, list | set | deque) or hasattr(type(value), "state_dict")
