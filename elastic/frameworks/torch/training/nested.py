"""Finding what is inside a batch or a model's output."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

from elastic.frameworks.torch._compat import tree_map


def mapped(change: Callable[[Any], Any], value: Any, is_wanted: Callable[[Any], bool]) -> Any:
    """Through dataclasses and mappings of any class too, at which torch's own walk stops."""

    def visit(leaf: Any) -> Any:
        if is_wanted(leaf):
            return change(leaf)
        if isinstance(leaf, MutableMapping):
            leaf = copy.copy(leaf)
            leaf.update({key: tree_map(visit, item) for key, item in leaf.items()})
        elif dataclasses.is_dataclass(type(leaf)):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                item = tree_map(visit, getattr(leaf, field.name, None))
                object.__setattr__(leaf, field.name, item)
        return leaf

    return tree_map(visit, value)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return mapped(change, value, lambda leaf: isinstance(leaf, Tensor))


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
