"""Walks from a script's variable through the containers and objects that it leads to."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from elastic.checkpoint.state.values import SCALARS, PerRank
from elastic.runtime.script_code import is_script_module

# Of one container, so that a dataset in a list costs nothing.
_MAX_ITEMS = 64
# How many objects one variable may lead to, before the walk stops going deeper than `depth`.
_MAX_OBJECTS = 2000


def walk(
    name: str,
    root: object,
    *,
    depth: int,
    stops_at: Callable[[object], bool],
    skips: Callable[[object, str], bool] = lambda owner, suffix: False,
) -> Iterator[tuple[str, Any]]:
    """Yields the root and what it holds, nearest first, each after its name.

    It looks into a library's objects down to `depth`, and into the script's own at any depth.
    """
    pending = deque([(name, root, 0)])
    opened = set()
    found = 0
    while pending:
        name, value, level = pending.popleft()
        yield name, value
        if id(value) in opened or issubclass(type(value), SCALARS) or stops_at(value):
            continue
        if level >= depth and (found >= _MAX_OBJECTS or not _is_scripts(value)):
            continue
        opened.add(id(value))
        for suffix, child in _children(value):
            if not skips(value, suffix):
                pending.append((name + suffix, child, level + 1))
                found += 1


def _is_scripts(value: object) -> bool:
    kind = type(value)
    is_container = issubclass(kind, dict | list | tuple | SimpleNamespace | PerRank)
    return is_container or is_script_module(kind.__module__)


def _children(value: Any) -> list[tuple[str, object]]:
    """Returns what a container or an object holds, each after the suffix that names it.

    It goes by `type`, since `isinstance` would wake lazy modules and fail on dead proxies.
    """
    kind = type(value)
    if issubclass(kind, dict):
        # A copy, since another thread may be changing it.
        items = list(itertools.islice(dict.items(value), _item_limit(dict.values(value))))
        return [(f"[{key!r}]" if type(key) in (str, int) else "[...]", item) for key, item in items]
    if issubclass(kind, list | tuple):
        numbered = itertools.islice(enumerate(value), _item_limit(value))
        return [(f"[{number}]", item) for number, item in numbered]
    if kind is PerRank:
        return [(".value", value.value)]
    if kind.__dictoffset__ and not issubclass(kind, type | ModuleType):
        attributes = list(getattr(value, "__dict__", {}).items())
        return [(f".{key}", item) for key, item in attributes]
    return []


def _item_limit(items: Any) -> int:
    """A container of models or metrics is no dataset, however long."""
    first = next(iter(items), None)
    return _MAX_OBJECTS if hasattr(type(first), "state_dict") else _MAX_ITEMS
