"""Finding what is inside a batch or a model's output."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

from paddle import Tensor


def mapped(change: Callable[[Any], Any], value: Any, kinds: type | tuple[type, ...]) -> Any:
    """Through lists, tuples, dataclasses and mappings of any class."""
    if isinstance(value, kinds):
        return change(value)
    # Not a closure that calls itself, whose cycle would keep the activations for the collector.
    visit = partial(mapped, change, kinds=kinds)
    if isinstance(value, list | tuple):
        items = map(visit, value)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for key in list(value):
            value[key] = visit(value[key])
    elif dataclasses.is_dataclass(type(value)):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, visit(getattr(value, field.name, None)))
    return value


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return mapped(change, value, Tensor)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def results_in(value: Any) -> list[Tensor]:
    """Those that backward goes through. One whose `stop_gradient` was set later is no leaf."""
    return [it for it in tensors_in(value) if not (it.is_leaf or it.stop_gradient)]
