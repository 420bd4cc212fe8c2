"""What is the same for every framework about an optimizer's state, keyed by parameter name."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.tensors import StateHandle
from elastic.checkpoint.state.values import Key, PerRank

# One of an optimizer's `param_groups`.
Group = dict[str, Any]
# Gives a model's tensors with their names, a lone tensor with None, and nothing for other values.
TensorsIn = Callable[[Any], Iterable[tuple[str | None, Any]]]
# Gives a value that is equal for the same tensor.
TensorId = Callable[[Any], Hashable]


class ParameterNames:
    """Finds the names of an optimizer's parameters among the models and state dicts of a state."""

    def __init__(
        self,
        state: object,
        tensors_in: TensorsIn,
        identity: TensorId,
        address: TensorId | None = None,
    ) -> None:
        """An `address` is quicker to get than an identity, and may be shared by several."""
        self._tensors_in = tensors_in
        self._identity = identity
        self._address = address or identity
        # Each is a tensor, the key of the model or dict that has it, and its name there.
        self._by_address: dict[Hashable, list[tuple[Any, Key, str]]] = {}
        self._visit((), state)

    def of(self, parameters: Iterable[tuple[Any, str | None]]) -> dict[Any, list[str]]:
        """Returns each parameter's names, of which a tied one has several.

        Each parameter comes with the name that its optimizer knows, if any, to fall back on.
        """
        found: dict[Any, list[tuple[Key, str]]] = {}
        for parameter, fallback in parameters:
            places = [
                (owner, name)
                for tensor, owner, name in self._by_address.get(self._address(parameter), ())
                if tensor is parameter or self._identity(tensor) == self._identity(parameter)
            ]
            if not places:
                if fallback is None:
                    raise CheckpointError(
                        f"an optimizer's parameter of shape {list(parameter.shape)} has no name. "
                        "Put it or its module in the state beside the optimizer."
                    )
                places = [((), fallback)]
            found[parameter] = places
        first_names = [places[0][1] for places in found.values()]
        if len(set(first_names)) == len(first_names):
            return {parameter: [name for _, name in places] for parameter, places in found.items()}
        # Two modules may each have a `weight`.
        return {
            parameter: [f"{values.name_of(owner)}/{name}" for owner, name in places]
            for parameter, places in found.items()
        }

    def _visit(self, key: Key, value: object) -> None:
        if isinstance(value, PerRank):
            value = value.value
        for name, tensor in self._tensors_in(value):
            if name is not None:
                place = (tensor, key, name)
            elif key:
                place = (tensor, key[:-1], str(key[-1]))
            else:
                continue
            self._by_address.setdefault(self._address(tensor), []).append(place)
        if isinstance(value, dict | list | tuple) and len(key) < values.MAX_DEPTH:
            for step, child in values.children(value):
                self._visit((*key, step), child)


@dataclass(frozen=True)
class SavedOptimizer:
    """A saved optimizer's state and groups, and the number of each parameter's group."""

    state: dict[str, Any]
    groups: list[Group]
    group_of: dict[str, int]

    @classmethod
    def read(cls, saved: Any) -> Self | None:
        """Returns None if `saved` is not an optimizer's state dict."""
        try:
            groups = saved["param_groups"]
            group_of = {name: i for i, group in enumerate(groups) for name in group["params"]}
            return cls(dict(saved["state"]), groups, group_of)
        except (TypeError, LookupError, ValueError):
            return None

    def name_among(self, names: list[str]) -> str:
        """Returns the one of a tied parameter's names that it was saved under."""
        return next((name for name in names if name in self.group_of), names[0])

    def has(self, name: str) -> bool:
        """Returns whether the parameter was in a group, with usable state or none."""
        return name in self.group_of and isinstance(self.state.get(name), dict | None)


def mismatched() -> StateHandle:
    """Returns a handle that fails to match what is no optimizer, so that the load reports it."""
    return StateHandle({"state": {}, "param_groups": None}, lambda _: None)
