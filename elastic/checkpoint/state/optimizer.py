"""What is the same for every framework about an optimizer's state, keyed by parameter name."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.tensors import StateHandle
from elastic.checkpoint.state.values import Key, PerRank

Group = dict[str, Any]
# A model's tensors with their names, a lone tensor with None, or nothing for any other value.
TensorsIn = Callable[[Any], Iterable[tuple[str | None, Any]]]
Mark = Callable[[Any], Hashable]


class ParameterNames:
    """From the models in a state, or their state dicts."""

    def __init__(
        self, state: object, tensors_in: TensorsIn, identity: Mark, address: Mark | None = None
    ) -> None:
        """An `address` is quicker to get than an identity, and may be shared by several."""
        self._tensors_in = tensors_in
        self._identity = identity
        self._address = address or identity
        self._found: dict[Hashable, list[tuple[Any, Key, str]]] = {}
        self._visit((), state)

    def of(self, parameters: Iterable[tuple[Any, str | None]]) -> dict[Any, list[str]]:
        """Each comes with the name that its optimizer knows, if any. A tied one gets several."""
        found: dict[Any, list[tuple[Key, str]]] = {}
        for parameter, name in parameters:
            found[parameter] = [
                (key, known)
                for other, key, known in self._found.get(self._address(parameter), ())
                if other is parameter or self._identity(other) == self._identity(parameter)
            ]
            if not found[parameter] and name is not None:
                found[parameter] = [((), name)]
            elif not found[parameter]:
                raise CheckpointError(
                    f"an optimizer's parameter of shape {list(parameter.shape)} has no name. "
                    "Put it or its module in the state beside the optimizer."
                )
        firsts = [places[0][1] for places in found.values()]
        # Two modules may each have a `weight`.
        qualify = len(set(firsts)) < len(firsts)
        return {
            parameter: [f"{values.name_of(o)}/{name}" if qualify else name for o, name in places]
            for parameter, places in found.items()
        }

    def _visit(self, key: Key, value: object) -> None:
        if isinstance(value, PerRank):
            value = value.value
        for name, tensor in self._tensors_in(value):
            if name is not None or key:
                place = (tensor, key[:-1], str(key[-1])) if name is None else (tensor, key, name)
                self._found.setdefault(self._address(tensor), []).append(place)
        if isinstance(value, dict | list | tuple) and len(key) < 100:
            for step, child in value.items() if isinstance(value, dict) else enumerate(value):
                self._visit((*key, step), child)


@dataclass(frozen=True)
class SavedOptimizer:
    state: dict[str, Any]
    groups: list[Group]
    group_of: dict[str, int]

    @classmethod
    def read(cls, saved: Any) -> Self | None:
        try:
            groups = saved["param_groups"]
            group_of = {name: i for i, group in enumerate(groups) for name in group["params"]}
            return cls(dict(saved["state"]), groups, group_of)
        except (TypeError, LookupError, ValueError):
            return None

    def name_among(self, names: list[str]) -> str:
        return next((name for name in names if name in self.group_of), names[0])

    def has(self, name: str) -> bool:
        return name in self.group_of and isinstance(self.state.get(name), dict | None)


def mismatched() -> StateHandle:
    """Beside what is no optimizer's state, so that the load reports it."""
    return StateHandle({"state": {}, "param_groups": None}, lambda _: None)
