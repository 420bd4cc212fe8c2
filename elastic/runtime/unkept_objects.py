"""Finds the models, optimizers, schedulers and scalers that a loop changes outside its state."""

import inspect
import itertools
import logging
import time
import weakref
from collections.abc import Iterator
from typing import Any

from elastic.checkpoint.live import Frameworks
from elastic.checkpoint.values import PerRank
from elastic.runtime.recovery.contents import is_model
from elastic.runtime.recovery.state_watch import parts_of

log = logging.getLogger("elastic")

# Of one container, so that a dataset in a list costs nothing.
_MOST_ITEMS = 64
# Through how many containers and attributes it follows a script's variable, or a state's entry.
_DEPTH = 2
_DEPTH_IN_STATE = 4
# A look waits for this many times as long as the last one took.
_PAUSE_FACTOR = 200


class UnkeptObjects:
    """Watches those that the script's variables lead to when it is made. It keeps none alive."""

    def __init__(self, state: object) -> None:
        """With no state it watches nothing."""
        found = _script_objects() if state is not None else {}
        for part in parts_of(state):
            found.pop(id(part), None)
        self._kept = _kept_ids(state) if found else set()
        self._watched: dict[str, tuple[weakref.ref[Any], list[object]]] = {}
        for key, (name, value) in found.items():
            if key not in self._kept and (fingerprint := self._fingerprint(value)):
                self._watched[name] = weakref.ref(value), fingerprint
        self._next_look = 0.0

    def advice(self, *, is_last: bool) -> list[str]:
        """Names each object once, when it has changed."""
        began = time.monotonic()
        if not self._watched or (began < self._next_look and not is_last):
            return []
        advice = []
        for name, (reference, first) in list(self._watched.items()):
            if (value := reference()) is not None and self._fingerprint(value) != first:
                del self._watched[name]
                advice.append(
                    f"the loop changes {name} ({type(value).__name__}), which is not in its state, "
                    "so a restart would reset it. Put it in the state's dict"
                )
        self._next_look = began + (time.monotonic() - began) * _PAUSE_FACTOR
        return advice

    def _fingerprint(self, value: Any) -> list[object]:
        """Does not call `state_dict`, which may need all ranks."""
        if is_model(value):
            return _samples([own for own in value.parameters() if id(own) not in self._kept])
        parts = [part for _, part in _walk("", value, _DEPTH + 1)]
        numbers: list[object] = [repr(part) for part in parts if isinstance(part, int | float)]
        return numbers + _samples([part for part in parts if hasattr(type(part), "shape")])


def _script_objects() -> dict[int, tuple[str, object]]:
    """By id, each with its shortest name. There are none where an integration runs the loop."""
    variables: dict[str, object] = {}
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("elastic.frameworks."):
            return {}
        if not module.startswith("elastic.") and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            variables = frame.f_globals | dict(frame.f_locals)
            break
        frame = frame.f_back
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
    for _, value in _walk("", list(parts_of(state)), _DEPTH_IN_STATE, is_in_state=True):
        kept.add(id(value))
        if is_model(value):
            kept.update(map(id, value.parameters()))
    return kept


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
            if held := frameworks.hold(tensor):
                samples.append(held.memory.sample())
        except Exception as error:
            # As on the meta device, or in a lazy module.
            log.debug("a tensor outside the state cannot be read: %s", error)
    return samples
