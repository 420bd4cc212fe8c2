"""Maps a function over what is inside a batch or a model's output."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any, Generic, TypeVar

_Tensor = TypeVar("_Tensor")
_Function = Callable[[Any], Any]


def _map_sequences(function: _Function, value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return function(value)
    items = (_map_sequences(function, item) for item in value)
    is_named_tuple = hasattr(value, "_fields")
    return type(value)(*items) if is_named_tuple else type(value)(items)


class TensorTree(Generic[_Tensor]):
    """Walks lists, tuples, dataclasses and mappings of any class, for one framework's tensors."""

    def __init__(
        self,
        tensor_type: type[_Tensor],
        map_containers: Callable[[_Function, Any], Any] = _map_sequences,
    ) -> None:
        """`map_containers` is the framework's own tree map, which may know of more containers."""
        self._tensor_type = tensor_type
        self._map_containers = map_containers

    def map_leaves(self, change: _Function, value: Any, is_leaf: Callable[[Any], bool]) -> Any:
        """Returns a copy of the value, with `change` applied wherever `is_leaf` holds."""
        # Not a closure that calls itself, whose cycle would keep the activations for the collector.
        return self._map_containers(partial(self._visit, change, is_leaf), value)

    def map_tensors(self, change: Callable[[_Tensor], Any], value: Any) -> Any:
        """Returns a copy of the value, with `change` applied to each tensor."""
        return self.map_leaves(change, value, lambda leaf: isinstance(leaf, self._tensor_type))

    def tensors_in(self, value: Any) -> list[_Tensor]:
        """Returns the tensors in the value, in the order in which `map_tensors` meets them."""
        found: list[_Tensor] = []

        def note(tensor: _Tensor) -> _Tensor:
            found.append(tensor)
            return tensor

        self.map_tensors(note, value)
        return found

    def _visit(self, change: _Function, is_leaf: Callable[[Any], bool], value: Any) -> Any:
        if is_leaf(value):
            return change(value)
        if isinstance(value, MutableMapping):
            value = copy.copy(value)
            for key in list(value):
                value[key] = self.map_leaves(change, value[key], is_leaf)
        elif dataclasses.is_dataclass(type(value)):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                item = self.map_leaves(change, getattr(value, field.name, None), is_leaf)
                # The dataclass may be frozen.
                object.__setattr__(value, field.name, item)
        return value
