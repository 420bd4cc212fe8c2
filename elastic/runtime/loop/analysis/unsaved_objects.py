"""Finds the models, optimizers, schedulers and scalers that a loop changes outside its state."""

import ast
import inspect
import linecache
import logging
import math
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from elastic.checkpoint.state import devices
from elastic.checkpoint.state.tensors import Frameworks
from elastic.errors import TrainingError
from elastic.runtime.loop.analysis.variable_flow import find_running_loop
from elastic.runtime.recovery.state.contents import StateContents, is_model
from elastic.runtime.recovery.state_watch import objects_and_submodules
from elastic.runtime.script_code import find_script_frame, is_run_by_integration, parse
from elastic.runtime.script_objects import walk

log = logging.getLogger(__name__)

# How deep it looks into a library's objects, from a script's variable and from one of the state.
_DEPTH = 2
_DEPTH_IN_STATE = 3
# The pause after a check is this many times as long as the check.
_PAUSE_FACTOR = 200
# In the name of a class that averages weights.
_AVERAGE = re.compile("EMA|Ema|Average")


class _Fingerprint(NamedTuple):
    """A sample of an object's values, which shows whether it has changed."""

    # Plain numbers, and tensors of one element.
    numbers: list[object]
    tensors: list[object]


class UnsavedObjects:
    """Watches those that the script's variables lead to when it is made. It keeps none alive."""

    def __init__(self, state: object) -> None:
        """With no state it watches nothing."""
        # By name, each with its fingerprint at the start.
        self._watched: dict[str, tuple[weakref.ref[Any], _Fingerprint]] = {}
        # The last scale of each watched `GradScaler`.
        self._scales: dict[str, float] = {}
        self._named: set[str] = set()
        self._next_check = 0.0
        frame = find_script_frame()
        if state is None or frame is None or is_run_by_integration():
            return
        found = _script_objects(frame)
        everything = [state, *(value for _, value in found.values())]
        for part in objects_and_submodules(state):
            found.pop(id(part), None)
        if not found:
            return

        loop = find_running_loop(follows_next=True)
        self._filename = frame.f_code.co_filename
        self._loop = loop.node if loop else None
        self._optimized = _optimized_ids(everything)
        self._kept = kept_ids(state)
        for name, value in found.values():
            if id(value) in self._kept:
                continue
            fingerprint = self._fingerprint(value)
            if fingerprint.numbers or fingerprint.tensors:
                self._watched[name] = weakref.ref(value), fingerprint
            if _is_scaler(value):
                self._scales[name] = _scale_of(value)

    def advice(self, *, is_last: bool) -> list[str]:
        """Refuses an object that builds on its earlier steps, and names any other that changes."""
        began = time.monotonic()
        if not self._watched or (began < self._next_check and not is_last):
            return []
        advice = []
        for name, (reference, first) in list(self._watched.items()):
            value = reference()
            now = first if value is None else self._fingerprint(value)
            if now == first:
                continue
            problem = (
                f"the loop changes {name} ({type(value).__name__}), which is not in its state, "
                "so a restart would reset it. Put it in the state's dict"
            )
            if self._is_progress(name, value, has_new_tensors=now.tensors != first.tensors):
                raise TrainingError(f"{problem}.")
            if name not in self._named:
                self._named.add(name)
                advice.append(problem)
            # A scaler may become a problem later.
            if not _is_scaler(value):
                del self._watched[name]
        self._next_check = began + (time.monotonic() - began) * _PAUSE_FACTOR
        return advice

    def _is_progress(self, name: str, value: Any, *, has_new_tensors: bool) -> bool:
        """Returns whether a restart would lose what the object has got from earlier steps.

        A copy that is filled anew, or a scheduler that is told its step, loses nothing.
        """
        if _AVERAGE.search(type(value).__name__):
            return has_new_tensors
        if _is_scaler(value):
            # Scaling is exact, until gradients overflow. A new scaler would then skip more steps.
            last_scale = self._scales[name]
            self._scales[name] = _scale_of(value)
            return self._scales[name] < last_scale
        if is_model(value):
            return has_new_tensors and not self._is_refilled(name, value)
        if hasattr(value, "last_epoch"):
            source = "".join(linecache.getlines(self._filename))
            call = rf"\b{re.escape(name.rpartition('.')[2])}\.step\(\)"
            return hasattr(value, "best") or bool(re.search(call, source))
        return has_new_tensors and hasattr(value, "step")

    def _is_refilled(self, name: str, model: Any) -> bool:
        """Returns whether the loop may overwrite the model's weights with those of another."""
        script = parse(self._filename)
        receivers = set(_overwritten_in(code_run_by(self._loop or script, script)))
        if name.rpartition(".")[2] in receivers:
            return True
        # A copy under another name, or weight by weight, is hardly of a model that trains itself.
        is_optimized = any(id(parameter) in self._optimized for parameter in model.parameters())
        return bool(receivers) and not is_optimized

    def _fingerprint(self, value: Any) -> _Fingerprint:
        """Samples the object without `state_dict`, which may need all ranks."""
        if is_model(value):
            own = [tensor for tensor in value.parameters() if id(tensor) not in self._kept]
            return _Fingerprint([], samples_of(own))
        parts = [part for _, part in walk("", value, depth=_DEPTH + 1, stops_at=is_model)]
        numbers: list[object] = [repr(part) for part in parts if isinstance(part, int | float)]
        tensors = [part for part in parts if hasattr(type(part), "shape")]
        own = [tensor for tensor in tensors if id(tensor) not in self._kept]
        # An optimizer that carries nothing may still hold its rate in a tensor.
        numbers += samples_of([tensor for tensor in own if _is_scalar(tensor)])
        return _Fingerprint(
            numbers, samples_of([tensor for tensor in own if not _is_scalar(tensor)])
        )


def _is_scaler(value: object) -> bool:
    return hasattr(type(value), "unscale_")


def _scale_of(scaler: Any) -> float:
    # One that is disabled saves nothing.
    return float(np.sum(scaler.state_dict().get("scale", 1.0)))


def _optimized_ids(objects: list[object]) -> set[int]:
    """Returns the ids of the parameters of the optimizers among those objects."""
    contents = StateContents(None)
    groups = [
        group
        for value in objects_and_submodules(objects)
        for framework in contents.frameworks
        for group in framework.groups_of(value)
    ]
    return {id(parameter) for group in groups for parameter in group["params"] or ()}


def code_run_by(loop: ast.AST, script: ast.Module) -> list[ast.AST]:
    """Returns the nodes of the loop, and of the script's functions that it calls by name."""
    functions = defaultdict(list)
    for node in ast.walk(script):
        if isinstance(node, ast.FunctionDef):
            functions[node.name].append(node)
    nodes = list(ast.walk(loop))
    for node in nodes:
        if isinstance(node, ast.Call):
            for function in functions.pop(_last_name(node.func), ()):
                nodes.extend(ast.walk(function))
    return nodes


def _overwritten_in(nodes: list[ast.AST]) -> Iterator[str]:
    """Yields the name of each model or tensor that gets values which do not come from its own."""
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(target, "load_state_dict" | "set_state_dict"), _):
                yield _last_name(target)
            case ast.Call(ast.Attribute(target, "copy_" | "set_value"), [source, *_]) | ast.Assign(
                [ast.Attribute(target, "data")], source
            ):
                name = ast.unparse(target).removesuffix(".data").removesuffix(".detach()")
                if name not in (ast.unparse(part) for part in ast.walk(source)):
                    yield name


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _is_scalar(tensor: Any) -> bool:
    try:
        return bool(math.prod(tensor.shape) == 1)
    except Exception as error:
        # As in a lazy module.
        log.debug("a tensor outside the state has no shape: %s", error)
        return False


def _script_objects(frame: FrameType) -> dict[int, tuple[str, object]]:
    """Returns the trained objects of a frame by id, each after its shortest name."""
    variables = frame.f_globals | dict(frame.f_locals)
    found: dict[int, tuple[str, object]] = {}
    for variable, root in variables.items():
        for name, value in walk(variable, root, depth=_DEPTH, stops_at=_is_trained):
            known_name, _ = found.get(id(value), (name, None))
            if _is_trained(value) and len(name) <= len(known_name):
                found[id(value)] = name, value
    return found


def _is_trained(value: object) -> bool:
    """Returns whether it looks like a model, an optimizer, a scheduler or a scaler."""
    kind = type(value)
    advances = any(hasattr(kind, name) for name in ("step", "update"))
    is_stateful = hasattr(kind, "state_dict") and hasattr(kind, "__weakref__")
    return is_stateful and (advances or is_model(value))


def kept_ids(state: object) -> set[int]:
    """Returns the ids of what the state's objects hold, and so may save in their own way."""
    kept = set()
    parts = list(objects_and_submodules(state))
    parts += [used for part in parts for used in _used_by_state_dict(part)]
    for part in parts:
        held = walk("", part, depth=_DEPTH_IN_STATE, stops_at=is_model, skips=_is_saved_elsewhere)
        for _, value in held:
            kept.add(id(value))
            if is_model(value):
                kept.update(map(id, value.parameters()))
    return kept


def _used_by_state_dict(part: object) -> list[object]:
    """Returns the globals and outer variables through which a script's own class may save."""
    method = getattr(type(part), "state_dict", None)
    if is_model(part) or not inspect.isfunction(method):
        return []
    try:
        used = inspect.getclosurevars(method)
    except ValueError:
        # One of them has not been assigned yet.
        return []
    return [*used.globals.values(), *used.nonlocals.values()]


def _is_saved_elsewhere(owner: object, suffix: str) -> bool:
    """A scheduler does not save its optimizer, nor an optimizer its parameters."""
    is_scheduled = suffix == ".optimizer" and hasattr(type(owner), "get_last_lr")
    return is_scheduled or suffix == ".param_groups"


def samples_of(tensors: list[Any]) -> list[object]:
    """Returns a few bytes of each tensor that can be read."""
    frameworks = Frameworks()
    readable = {}
    for index, tensor in enumerate(tensors):
        try:
            if held := frameworks.local_tensor(tensor):
                readable[index] = held.memory
        except Exception as error:
            # As on the meta device, or in a lazy module.
            log.debug("a tensor outside the state cannot be read: %s", error)
    return list(devices.samples_of(readable).values())
