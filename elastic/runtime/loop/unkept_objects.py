"""Finds the models, optimizers, schedulers and scalers that a loop changes outside its state."""

import inspect
import itertools
import linecache
import logging
import math
import re
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from elastic.checkpoint.state.tensors import Frameworks
from elastic.checkpoint.state.values import PerRank
from elastic.errors import TrainingError
from elastic.runtime.recovery.state.contents import is_model
from elastic.runtime.recovery.state_watch import objects_and_submodules

log = logging.getLogger("elastic")

# Of one container, so that a dataset in a list costs nothing.
_MOST_ITEMS = 64
# Through how many containers and attributes it follows a script's variable, or a state's entry.
_DEPTH = 2
_DEPTH_IN_STATE = 4
# A look waits for this many times as long as the last one took.
_PAUSE_FACTOR = 200
# How a script fills one model from another.
_COPIES = re.compile(r"\.(load_state_dict|set_state_dict|copy_|set_value)\(|\.data = ")
_AVERAGE = re.compile("EMA|Ema|Average")


class _Fingerprint(NamedTuple):
    # Plain numbers, and tensors of one element.
    numbers: list[object]
    tensors: list[object]


class UnkeptObjects:
    """Watches those that the script's variables lead to when it is made. It keeps none alive."""

    def __init__(self, state: object) -> None:
        """With no state it watches nothing."""
        frame = _find_script_frame() if state is not None else None
        found = _script_objects(frame) if frame else {}
        self._filename = frame.f_code.co_filename if frame else ""
        for part in objects_and_submodules(state):
            found.pop(id(part), None)
        self._kept = _kept_ids(state) if found else set()
        self._watched: dict[str, tuple[weakref.ref[Any], _Fingerprint]] = {}
        for key, (name, value) in found.items():
            if key not in self._kept and any(fingerprint := self._fingerprint(value)):
                self._watched[name] = weakref.ref(value), fingerprint
        self._next_look = 0.0

    def advice(self, *, is_last: bool) -> list[str]:
        """Refuses an object that builds on its earlier steps. Names any other that changes."""
        began = time.monotonic()
        if not self._watched or (began < self._next_look and not is_last):
            return []
        advice = []
        for name, (reference, first) in list(self._watched.items()):
            value = reference()
            if value is None or (now := self._fingerprint(value)) == first:
                continue
            del self._watched[name]
            problem = (
                f"the loop changes {name} ({type(value).__name__}), which is not in its state, "
                "so a restart would reset it. Put it in the state's dict"
            )
            if self._is_progress(name, value, has_new_tensors=now.tensors != first.tensors):
                raise TrainingError(f"{problem}.")
            advice.append(problem)
        self._next_look = began + (time.monotonic() - began) * _PAUSE_FACTOR
        return advice

    def _is_progress(self, name: str, value: Any, *, has_new_tensors: bool) -> bool:
        """A copy that is filled anew, or a scheduler that is told its step, loses nothing."""
        source = "".join(linecache.getlines(self._filename))
        if _AVERAGE.search(type(value).__name__):
            return has_new_tensors
        if is_model(value):
            return has_new_tensors and not _COPIES.search(source)
        if hasattr(value, "last_epoch"):
            call = rf"\b{re.escape(name.rpartition('.')[2])}\.step\(\)"
            return hasattr(value, "best") or bool(re.search(call, source))
        return has_new_tensors and hasattr(value, "step")

    def _fingerprint(self, value: Any) -> _Fingerprint:
        """Does not call `state_dict`, which may need all ranks."""
        if is_model(value):
            own = [tensor for tensor in value.parameters() if id(tensor) not in self._kept]
            return _Fingerprint([], _samples(own))
        parts = [part for _, part in _walk("", value, _DEPTH + 1)]
        numbers: list[object] = [repr(part) for part in parts if isinstance(part, int | float)]
        tensors = [part for part in parts if hasattr(type(part), "shape")]
        own = [tensor for tensor in tensors if id(tensor) not in self._kept]
        # An optimizer that carries nothing may still hold its rate in a tensor.
        numbers += _samples([tensor for tensor in own if _is_scalar(tensor)])
        return _Fingerprint(numbers, _samples([tensor for tensor in own if not _is_scalar(tensor)]))


def _is_scalar(tensor: Any) -> bool:
    try:
        return bool(math.prod(tensor.shape) == 1)
    except Exception as error:
        # As in a lazy module.
        log.debug("a tensor outside the state has no shape: %s", error)
        return False


def _find_script_frame() -> FrameType | None:
    """There is none where an integration runs the loop."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("elastic.frameworks."):
            return None
        if not module.startswith("elastic.") and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
        frame = frame.f_back
    return frame


def _script_objects(frame: FrameType) -> dict[int, tuple[str, object]]:
    """By id, each with its shortest name."""
    variables = frame.f_globals | dict(frame.f_locals)
    found: dict[int, tuple[str, object]] = {}
    for variable, root in variables.items():
        for name, value in _walk(variable, root, _DEPTH, stops_at_trained=True):
            if _is_trained(value) and len(name) <= len(found.get(id(value), (name,))[0]):
                found[id(value)] = name, value
    return found


def _is_trained(value: object) -> bool:
    kind = type(value)
    advances = any(hasattr(kind, name) for name in ("step", "update"))
    is_stateful = hasattr(kind, "state_dict") and hasattr(kind, "__weakref__")
    return is_stateful and (advances or is_model(value))


def _kept_ids(state: object) -> set[int]:
    """Returns the ids of what the state's objects hold, and so may save in their own way."""
    kept = set()
    parts = list(objects_and_submodules(state))
    parts += [used for part in parts for used in _used_by_state_dict(part)]
    for _, value in _walk("", parts, _DEPTH_IN_STATE, is_in_state=True):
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


def _walk(
    name: str, value: Any, depth: int, *, stops_at_trained: bool = False, is_in_state: bool = False
) -> Iterator[tuple[str, Any]]:
    yield name, value
    if not depth or is_model(value) or (stops_at_trained and _is_trained(value)):
        return
    most = None if is_in_state and depth == _DEPTH_IN_STATE else _MOST_ITEMS
    for step, child in itertools.islice(_children(value), most):
        # A scheduler does not save its optimizer, nor an optimizer its parameters.
        is_scheduled = step == ".optimizer" and hasattr(type(value), "get_last_lr")
        if not (is_in_state and (is_scheduled or step == ".param_groups")):
            options = {"stops_at_trained": stops_at_trained, "is_in_state": is_in_state}
            yield from _walk(name + step, child, depth - 1, **options)


def _children(value: Any) -> Iterator[tuple[str, object]]:
    """Goes by `type`, since `isinstance` would wake lazy modules and fail on dead proxies."""
    kind = type(value)
    if issubclass(kind, dict):
        # A copy, since another thread may be changing it.
        items = list(itertools.islice(dict.items(value), _MOST_ITEMS))
        yield from ((f"[{key!r}]" if type(key) is str else "[...]", item) for key, item in items)
    elif issubclass(kind, list | tuple):
        yield from ((f"[{number}]", item) for number, item in enumerate(value))
    elif kind is PerRank:
        yield ".value", value.value
    elif kind.__dictoffset__ and not issubclass(kind, type | type(inspect)):
        attributes = list(getattr(value, "__dict__", {}).items())
        yield from ((f".{key}", item) for key, item in attributes)


def _samples(tensors: list[Any]) -> list[object]:
    frameworks = Frameworks()
    samples: list[object] = []
    for tensor in tensors:
        try:
            if held := frameworks.local_tensor(tensor):
                samples.append(held.memory.sample())
        except Exception as error:
            # As on the meta device, or in a lazy module.
            log.debug("a tensor outside the state cannot be read: %s", error)
    return samples
