"""A state's named tensors, each together with what the optimizers hold for it.

Rules and resharding work on this view, so that a parameter's optimizer state follows it.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key


class OptimizerSlot(NamedTuple):
    """What one optimizer has for one parameter."""

    # None if it has never had a gradient.
    state: dict[str, Any] | None
    # The number of its group.
    group: int | None
    # Sorts as the group lists it.
    order: tuple[int, ...]
    # Before its name, when two models share the optimizer.
    prefix: str = ""


@dataclass(frozen=True, eq=False)
class Parameter:
    """A named tensor of a model, and its optimizer state."""

    # A tensor, but for a module's extra state. With no model, one of its moments, or None.
    value: Any
    # By the optimizer's key.
    slots: dict[Key, OptimizerSlot] = field(default_factory=dict)

    def is_moment(self, state_key: Hashable, state: object) -> bool:
        """Returns whether one of its optimizer states has an element for each of its own."""
        if not (isinstance(state, LazyTensor) and isinstance(self.value, LazyTensor)):
            return False
        return state.shape == self.value.shape and not _is_counter(state_key)


@dataclass
class ParameterTable:
    """The parameters of one dict of named tensors."""

    # None for names that only an optimizer has.
    key: Key | None
    named: dict[str, Parameter]
    # False for a dict that holds the model, and stray tensors beside it.
    is_model: bool = True


class Parameters:
    """Takes a state apart into `tables`, which the caller may change, and puts it back together."""

    def __init__(self, state: object) -> None:
        self._state = state
        self._models = dict(discovery.models(state))
        self.tables: list[ParameterTable] = []
        for key, model in self._models.items():
            named = {
                name: Parameter(value)
                for name, value in model.items()
                if _is_parameter(name, value)
            }
            self.tables.append(ParameterTable(key, named, is_model=_is_model(model)))
        self.optimizers: dict[Key, dict[str, Any]] = {}
        # Optimizers that number their parameters, as torch's own state dicts do. No table has them.
        self.numbered: dict[Key, dict[str, Any]] = {}
        for key, optimizer in discovery.optimizers(state):
            slots = _slots_of(optimizer)
            if slots is None:
                self.numbered[key] = optimizer
            else:
                self.optimizers[key] = optimizer
                self._attach(key, slots)

    def state(self) -> Any:
        """Returns a copy of the state, with models and optimizers as the tables now have them."""
        rebuilt = {key: self._rebuild_optimizer(key) for key in self.optimizers}
        for table in self.tables:
            if table.key is not None:
                rebuilt[table.key] = self._rebuild_model(table.key, table)
        return discovery.with_replacements(self._state, rebuilt.get)

    def _attach(self, optimizer_key: Key, slots: dict[str, OptimizerSlot]) -> None:
        """Gives each slot to the parameter of its name, or else to a table of its own."""

        def fit(table: ParameterTable) -> int:
            return sum(_fit(table.named.get(name), slot) for name, slot in slots.items())

        # An average or a teacher may have the same names, so the model that fits best comes first.
        models = sorted((t for t in self.tables if t.key is not None), key=fit, reverse=True)
        candidates = [(table, "") for table in models]
        candidates += [(table, f"{values.name_of(table.key or ())}/") for table in models]
        orphans = ParameterTable(None, {})
        for name, slot in slots.items():
            for table, prefix in candidates:
                if name.startswith(prefix) and name[len(prefix) :] in table.named:
                    parameter = table.named[name[len(prefix) :]]
                    parameter.slots[optimizer_key] = slot._replace(prefix=prefix)
                    break
            else:
                orphans.named[name] = Parameter(_largest_moment(slot), {optimizer_key: slot})
        if orphans.named:
            self.tables.append(orphans)

    def _rebuild_model(self, key: Key, table: ParameterTable) -> dict[str, Any]:
        old = self._models[key]
        new = type(old)()
        for name, parameter in table.named.items():
            new[name] = parameter.value
        for name, value in old.items():
            if _is_parameter(name, value):
                continue
            if name in new:
                taken = values.shown((*key, name))
                raise CheckpointError(f"{taken} is there already. Choose another name.")
            new[name] = value
        return new

    def _rebuild_optimizer(self, key: Key) -> dict[str, Any]:
        slots: dict[str, OptimizerSlot] = {}
        for table in self.tables:
            for name, parameter in table.named.items():
                slot = parameter.slots.get(key)
                if slot is None:
                    continue
                first = slots.setdefault(slot.prefix + name, slot)
                if first is not slot:
                    raise CheckpointError(
                        f"{values.shown(key)} would have two parameters named {name}. "
                        "Choose another name."
                    )
        slots = dict(sorted(slots.items(), key=lambda item: item[1].order))

        old = self.optimizers[key]
        groups = []
        for number, group in enumerate(old["param_groups"]):
            names = [name for name, slot in slots.items() if slot.group == number]
            new_group = group.copy()
            for list_key in group.keys() & {"params", "param_names"}:
                new_group[list_key] = type(group[list_key])(names)
            groups.append(new_group)
        state = {name: slot.state for name, slot in slots.items() if slot.state is not None}
        return old | {"state": state, "param_groups": groups}


def _slots_of(optimizer: dict[str, Any]) -> dict[str, OptimizerSlot] | None:
    """Returns None unless the optimizer names its parameters."""
    states = optimizer["state"]
    slots: dict[str, OptimizerSlot] = {}
    for number, group in enumerate(optimizer["param_groups"]):
        if not (isinstance(group, dict) and isinstance(group.get("params", []), list | tuple)):
            return None
        for name in group.get("params", ()):
            if not isinstance(name, str):
                return None
            slots[name] = OptimizerSlot(states.get(name), group=number, order=(len(slots),))
    for name, state in states.items():
        if not (isinstance(name, str) and isinstance(state, dict)):
            return None
        slots.setdefault(name, OptimizerSlot(state, group=None, order=(len(slots),)))
    return slots


def _largest_moment(slot: OptimizerSlot) -> LazyTensor | None:
    moments = [
        state
        for state_key, state in (slot.state or {}).items()
        if isinstance(state, LazyTensor) and not _is_counter(state_key)
    ]
    return max(moments, key=lambda moment: prod(moment.shape), default=None)


def _fit(parameter: Parameter | None, slot: OptimizerSlot) -> int:
    """Scores a point for having the name, and another for having the shape of its moments."""
    if parameter is None:
        return 0
    has_shape = any(parameter.is_moment(*item) for item in (slot.state or {}).items())
    return 2 if has_shape else 1


def _is_counter(state_key: Hashable) -> bool:
    # These look like moments when the parameter has one element.
    return state_key == "step" or "pow_acc" in str(state_key)


def _is_parameter(name: object, value: object) -> bool:
    """A module's extra state counts too, so that it is renamed with the module."""
    if not isinstance(name, str):
        return False
    is_extra_state = name.endswith("_extra_state") and values.is_plain(value)
    return is_extra_state or isinstance(value, LazyTensor)


def _is_model(table: dict[str, Any]) -> bool:
    holds_model = any(isinstance(table.get(key), dict) for key in ("model", "state_dict", "module"))
    return not (holds_model or any(map(discovery.is_optimizer, table.values())))
