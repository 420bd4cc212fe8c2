"""Finding what is inside a batch or a model's output."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from paddle import Tensor


def mapped(change: Callable[[Any], Any], value: Any, kinds: type | tuple[type, ...]) -> Any:
    """Through lists, tuples, dataclasses and mappings of any class."""

    def visit(item: Any) -> Any:
        if isinstance(item, kinds):
            return change(item)
        if isinstance(item, list | tuple):
            items = map(visit, item)
            return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
        if isinstance(item, MutableMapping):
            item = copy.copy(item)
            for key in list(item):
                item[key] = visit(item[key])
        elif dataclasses.is_dataclass(type(item)):
            item = copy.copy(item)
            for field in dataclasses.fields(item):
                object.__setattr__(item, field.name, visit(getattr(item, field.name, None)))
        return item

    return visit(value)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return mapped(change, value, Tensor)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
