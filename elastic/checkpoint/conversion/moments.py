"""Taking a parameter's optimizer state through an operation on the parameter."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from elastic.checkpoint import values
from elastic.checkpoint.conversion import operations
from elastic.checkpoint.conversion.parameters import Parameter
from elastic.checkpoint.conversion.rules_file import Rule
from elastic.checkpoint.lazy import LazyTensor
from elastic.checkpoint.parts import MASTER_WEIGHT
from elastic.checkpoint.values import Key
from elastic.dtypes import Array
from elastic.sharding.box import Box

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
        return operations.cast(parameter, like.dtype)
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
