"""A state's named tensors, each together with what the optimizers hold for it."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

from elastic.checkpoint.convert import ops
from elastic.checkpoint.convert.rules_parser import Rule
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import ByRank, Key
from elastic.dtypes import Array
from elastic.sharding.box import Box


class Slot(NamedTuple):
    """A parameter's place in one optimizer."""

    # None if it has never had a gradient.
    state: dict[str, Any] | None
    group: int | None
    # Sorts as the group lists it.
    order: tuple[int, ...]
    # Before its name, when two models share the optimizer.
    prefix: str = ""


@dataclass(frozen=True, eq=False)
class Parameter:
    # A tensor, but for a module's extra state. With no model, one of its moments, or None.
    value: Any
    # By the optimizer's key.
    slots: dict[Key, Slot] = field(default_factory=dict)

    def is_moment(self, key: Hashable, held: object) -> bool:
        """Whether one of its optimizer states has an element for each of its own."""
        alike = isinstance(held, LazyTensor) and isinstance(self.value, LazyTensor)
        return alike and held.shape == self.value.shape and not _is_counter(key)  # type: ignore[attr-defined]


@dataclass
class Table:
    # None for names that only an optimizer has.
    key: Key | None
    named: dict[str, Parameter]
    # False for a dict that holds the model, and stray tensors beside it.
    is_model: bool = True


class Parameters:
    def __init__(self, state: Any) -> None:
        self._state = state
        self._models = dict(discovery.models(state))
        self.tables = [
            Table(key, {n: Parameter(v) for n, v in it.items() if _is_named(n, v)}, _is_model(it))
            for key, it in self._models.items()
        ]
        self.optimizers: dict[Key, dict[str, Any]] = {}
        # Those that count their parameters, as torch's own state dicts do.
        self.numbered: dict[Key, dict[str, Any]] = {}
        for key, optimizer in discovery.optimizers(state):
            if (slots := _slots(optimizer)) is None:
                self.numbered[key] = optimizer
            else:
                self.optimizers[key] = optimizer
                self._attach(key, slots)

    def state(self) -> Any:
        """As the tables now have it."""
        changed = {key: self._optimizer(key) for key in self.optimizers}
        for table in self.tables:
            if table.key is not None:
                old = self._models[table.key]
                others = {n: value for n, value in old.items() if not _is_named(n, value)}
                if taken := [name for name in others if name in table.named]:
                    shown = values.shown((*table.key, taken[0]))
                    raise CheckpointError(f"{shown} is there already. Choose another name.")
                new = changed[table.key] = type(old)()
                for name, value in ({n: p.value for n, p in table.named.items()} | others).items():
                    new[name] = value
        return mapped(self._state, changed.get)

    def _attach(self, key: Key, slots: dict[str, Slot]) -> None:
        models = [table for table in self.tables if table.key is not None]
        # An average or a teacher may have the same names.
        models.sort(key=lambda table: -sum(_fits(table.named.get(n), s) for n, s in slots.items()))
        prefixes = [(t, "") for t in models] + [
            (t, f"{values.name_of(t.key or ())}/") for t in models
        ]
        alone = Table(None, {})
        for name, slot in slots.items():
            for table, prefix in prefixes:
                if name.startswith(prefix) and (found := table.named.get(name[len(prefix) :])):
                    found.slots[key] = slot._replace(prefix=prefix)
                    break
            else:
                largest = max(
                    _moments(slot), key=lambda it: it.nbytes // it.dtype.size, default=None
                )
                alone.named[name] = Parameter(largest, {key: slot})
        if alone.named:
            self.tables.append(alone)

    def _optimizer(self, key: Key) -> dict[str, Any]:
        old = self.optimizers[key]
        slots: dict[str, Slot] = {}
        for table in self.tables:
            for name, parameter in table.named.items():
                slot = parameter.slots.get(key)
                if slot and slots.setdefault(slot.prefix + name, slot) is not slot:
                    raise CheckpointError(
                        f"{values.shown(key)} would have two parameters named {name}. "
                        "Choose another name."
                    )
        slots = dict(sorted(slots.items(), key=lambda item: item[1].order))
        groups = []
        for number, group in enumerate(old["param_groups"]):
            names = [name for name, slot in slots.items() if slot.group == number]
            lists = {k: type(group[k])(names) for k in ("params", "param_names") if k in group}
            groups.append(group | lists)
        state = {name: slot.state for name, slot in slots.items() if slot.state is not None}
        return old | {"state": state, "param_groups": groups}


def mapped(value: Any, change: Callable[[Key], Any], key: Key = ()) -> Any:
    """A copy, with what `change` gives for a key unless that is None. A `ByRank` is left alone."""
    value = value if (new := change(key)) is None else new
    if isinstance(value, dict) and not isinstance(value, ByRank):
        value = copy.copy(value)
        for step, child in value.items():
            value[step] = mapped(child, change, (*key, step))
    elif type(value) in (list, tuple) and not values.is_plain(value):
        value = type(value)(mapped(item, change, (*key, i)) for i, item in enumerate(value))
    return value


def _slots(optimizer: dict[str, Any]) -> dict[str, Slot] | None:
    """None unless it names its parameters."""
    state = optimizer["state"]
    slots = dict[str, Slot]()
    for number, group in enumerate(optimizer["param_groups"]):
        if not (isinstance(group, dict) and isinstance(group.get("params", []), list | tuple)):
            return None
        for name in group.get("params", ()):
            if not isinstance(name, str):
                return None
            slots[name] = Slot(state.get(name), number, (len(slots),))
    for name, held in state.items():
        if not (isinstance(name, str) and isinstance(held, dict)):
            return None
        slots.setdefault(name, Slot(held, None, (len(slots),)))
    return slots


def _moments(slot: Slot) -> Iterator[LazyTensor]:
    for key, held in (slot.state or {}).items():
        if isinstance(held, LazyTensor) and not _is_counter(key):
            yield held


def _fits(parameter: Parameter | None, slot: Slot) -> int:
    if parameter is None:
        return 0
    return 1 + any(parameter.is_moment(*item) for item in (slot.state or {}).items())


def _is_counter(key: Hashable) -> bool:
    # These look like moments when the parameter has one element.
    return key == "step" or "pow_acc" in str(key)


def _is_named(name: object, value: object) -> bool:
    is_extra = isinstance(name, str) and name.endswith("_extra_state") and values.is_plain(value)
    return is_extra or (isinstance(name, str) and isinstance(value, LazyTensor))


def _is_model(table: dict[str, Any]) -> bool:
    holds_model = any(isinstance(table.get(key), dict) for key in ("model", "state_dict", "module"))
    return not (holds_model or any(map(discovery.is_optimizer, table.values())))


# MERGED
# Taking a parameter's optimizer state through an operation on the parameter.


Operation = Callable[[Sequence[LazyTensor]], list[LazyTensor]]

_LEAVE_IT_OUT = "take the model alone, with --select"
_ALIGN = f"Add align_steps = true, or {_LEAVE_IT_OUT}"


def carry(rule: Rule, sources: dict[str, Parameter], operation: Operation) -> list[Parameter]:
    """Moments and master weights go through the operation too. Step counts are handed on."""
    results = [Parameter(it) for it in operation([source.value for source in sources.values()])]
    for key in dict.fromkeys(key for source in sources.values() for key in source.slots):
        name, slot = next((n, it.slots[key]) for n, it in sources.items() if key in it.slots)
        for other, source in sources.items():
            if key not in source.slots or source.slots[key].group != slot.group:
                raise rule.error(
                    f"{name} and {other} are not in one group of {values.shown(key)}, so they "
                    f"cannot become one parameter. Leave them apart, or {_LEAVE_IT_OUT}"
                )
        states = _states(rule, sources, key, operation, len(results))
        for number, (result, state) in enumerate(zip(results, states, strict=True)):
            result.slots[key] = slot._replace(state=state, order=(*slot.order, number))
    return results


def _states(
    rule: Rule, sources: dict[str, Parameter], key: Key, operation: Operation, count: int
) -> Sequence[dict[str, Any] | None]:
    held = {name: source.slots[key].state or {} for name, source in sources.items()}
    lead = max(held, key=lambda name: (len(held[name]), _step(held[name])))
    if not held[lead]:
        return [None if sources[lead].slots[key].state is None else {} for _ in range(count)]
    for name, state in held.items():
        if state.keys() != held[lead].keys() and (state or not rule.align_steps):
            odd = min(map(str, state.keys() ^ held[lead].keys()))
            fix = _LEAVE_IT_OUT.capitalize() if state else _ALIGN
            raise rule.error(f"of {lead} and {name}, only one has {odd} in the optimizer. {fix}")

    results: list[dict[str, Any]] = [{} for _ in range(count)]
    for what, value in held[lead].items():
        if sources[lead].is_moment(what, value):
            inputs = [
                held[n].get(what) or _fresh(it.value, what, value) for n, it in sources.items()
            ]
            for name, tensor in zip(sources, inputs, strict=True):
                if not sources[name].is_moment(what, tensor):
                    raise _unfit(rule, name, what)
            outputs = operation(inputs)
        else:
            if (plain := _plain(value)) is None:
                raise _unfit(rule, lead, what)
            for name, state in () if rule.align_steps else held.items():
                if _plain(state[what]) != plain:
                    raise rule.error(
                        f"{lead} and {name} differ in the optimizer's {what}, and would have to "
                        f"share it. {_ALIGN}"
                    )
            # Copies, since one object under two keys would be loaded as one counter.
            outputs = [replace(value) if isinstance(value, LazyTensor) else value for _ in results]
        for result, output in zip(results, outputs, strict=True):
            result[what] = output
    return results


def _fresh(parameter: LazyTensor, what: str, like: LazyTensor) -> LazyTensor:
    """What an optimizer starts with."""

    def read(box: Box, out: Array) -> None:
        out[...] = 0

    if what == MASTER_WEIGHT:
        return ops.cast(parameter, like.dtype)
    return replace(parameter, dtype=like.dtype, read=read)


def _plain(value: Any) -> str | None:
    """Comparable, if it is about the parameter as a whole."""
    if isinstance(value, LazyTensor):
        return repr(value.array().item()) if prod(value.shape) == 1 else None
    return repr(value) if values.is_plain(value) else None


def _step(state: dict[str, Any]) -> float:
    step = state.get("step")
    if isinstance(step, LazyTensor) and prod(step.shape) == 1:
        step = step.array().item()
    return step if isinstance(step, int | float) else 0


def _unfit(rule: Rule, name: str, what: str) -> Exception:
    return rule.error(
        f"the optimizer's {what} for {name} is not of its shape, so it cannot follow. "
        f"{_LEAVE_IT_OUT.capitalize()}"
    )
