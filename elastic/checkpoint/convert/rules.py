"""Applies conversion rules, to parameters and to their optimizer state alike.

Each rule is first turned into moves, from some names to others. A move's operation then runs on
the parameters, and again on each of their moments. Nothing is read until the result is written.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from elastic.checkpoint.convert import ops
from elastic.checkpoint.convert.parameters import Parameter, Parameters, ParameterTable
from elastic.checkpoint.convert.rules_parser import Config, Rule, Rules
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.dtypes import Array, DType
from elastic.formatting import listed
from elastic.sharding import spmd
from elastic.sharding.box import Box
from elastic.sharding.grid import LayoutError

log = logging.getLogger(__name__)

_Operation = Callable[[Sequence[LazyTensor]], list[LazyTensor]]
# What each operation has made of its inputs, so that tied inputs give tied outputs.
_Results = dict[Hashable, list[LazyTensor]]
# One parameter's state in one optimizer.
_State = dict[str, Any]

_LEAVE_IT_OUT = "take the model alone, with --select"
_ALIGN = f"Add align_steps = true, or {_LEAVE_IT_OUT}"


class _Move(NamedTuple):
    sources: list[str]
    targets: list[str]


def apply_rules(state: Any, rules: Rules, config: Config | None = None) -> Any:
    """Returns a new state. Each rule sees the names that the one before has left."""
    if not rules.conversions:
        return state
    parameters = Parameters(state)
    results: _Results = {}
    for rule in rules.conversions:
        if not rule.applies(config):
            log.debug("skipping %s, since config.json has %s", rule.where, rule.unless)
            continue
        candidates = [
            (name, parameter)
            for table in parameters.tables
            for name, parameter in table.named.items()
            if _can_take(rule, parameter)
        ]
        rule.check_matches(name for name, _ in candidates)
        matched = [parameter for name, parameter in candidates if rule.match(name) is not None]
        log.debug("%s matches %d tensors", rule.where, len(matched))
        _check_optimizers(rule, parameters, matched)
        for table in parameters.tables:
            _apply(rule, table, config=config, results=results)
    return parameters.state()


def cast_model(state: Any, dtype: DType) -> Any:
    """Casts the floating-point tensors of its models. What an optimizer has in float32 stays so."""
    if not dtype.is_floating:
        raise CheckpointError(f"a model cannot be cast to {dtype}. Choose a floating-point type.")
    parameters = Parameters(state)
    results: _Results = {}
    for table in parameters.tables:
        for name, parameter in table.named.items():
            if _is_floating(parameter.value) and (table.is_model or parameter.slots):
                table.named[name] = _cast(parameter, dtype, also=(), results=results)
    return parameters.state()


def _can_take(rule: Rule, parameter: Parameter) -> bool:
    """Returns False for what a broad pattern may match, and the rule passes over."""
    if rule.action == "cast":
        return _is_floating(parameter.value)
    if rule.action == "transpose":
        return isinstance(parameter.value, LazyTensor)
    return True


def _check_optimizers(rule: Rule, parameters: Parameters, matched: list[Parameter]) -> None:
    changes_state = rule.also or rule.action not in ("rename", "cast")
    if matched and parameters.numbered and changes_state:
        optimizer = values.shown(next(iter(parameters.numbered)))
        raise rule.error(
            f"{optimizer} has no names for its parameters, so the rule cannot reach their state. "
            "Take the model alone, with --select"
        )
    state_keys: set[str] = set()
    for parameter in matched:
        for slot in parameter.slots.values():
            state_keys.update(slot.state or ())
    unknown = [key for key in rule.also if key not in state_keys]
    if state_keys and unknown:
        known = listed(sorted(state_keys, key=str))
        raise rule.error(f"the optimizer has no {unknown[0]}, only {known}")


def _apply(rule: Rule, table: ParameterTable, *, config: Config | None, results: _Results) -> None:
    """Replaces the table's parameters. A move's targets take the place of its first source."""
    old = table.named
    new: dict[str, Parameter] = {}
    move_of = {source: move for move in _moves(rule, old) for source in move.sources}
    origins: dict[str, str] = {}
    for name, parameter in old.items():
        move = move_of.get(name)
        if move is None:
            outputs = [(name, parameter)]
        elif name == move.sources[0]:
            sources = {source: old[source] for source in move.sources}
            converted = _convert(rule, sources, config=config, results=results)
            outputs = list(zip(move.targets, converted, strict=True))
        else:
            continue
        for target, output in outputs:
            if target in new:
                raise rule.error(
                    f"{origins[target]} and {name} would both be named {target}. "
                    "Choose another name, or drop one first"
                )
            new[target] = output
            origins[target] = name
    if rule.action == "drop" and table.key is not None:
        _hand_state_to_tied(dropped=[old[name] for name in move_of], kept=new)
    table.named = new


def _hand_state_to_tied(dropped: list[Parameter], kept: dict[str, Parameter]) -> None:
    # An optimizer knows a tied parameter by one name, and that may be the one that went.
    first_names = {id(parameter.value): name for name, parameter in reversed(kept.items())}
    for parameter in dropped:
        name = first_names.get(id(parameter.value))
        if name:
            kept[name] = Parameter(parameter.value, parameter.slots | kept[name].slots)


def _moves(rule: Rule, named: dict[str, Parameter]) -> Iterator[_Move]:
    # For each stack to be made, its members with their blanks.
    stacks: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for name, parameter in named.items():
        blanks = rule.match(name)
        if blanks is None or not _can_take(rule, parameter):
            continue
        if rule.action not in ("rename", "drop") and not isinstance(parameter.value, LazyTensor):
            raise rule.error(f"the source has no tensor for {name}. Narrow the pattern")
        match rule.action:
            case "drop" | "rename" | "split":
                yield _Move([name], [target.fill(blanks) for target in rule.to])
            case "cast" | "transpose":
                yield _Move([name], [name])
            case "unstack":
                (number_blank,) = set(rule.to[0].blanks) - set(blanks)
                (length,) = rule.lengths(name, parameter.value.shape, config=None)
                targets = [rule.to[0].fill(blanks | {number_blank: str(i)}) for i in range(length)]
                yield _Move([name], targets)
            case "stack":
                stacks[rule.to[0].fill(blanks)][name] = blanks
            case "fuse":
                sources = [pattern.fill(blanks) for pattern in rule.patterns]
                for source in sources:
                    if source not in named:
                        raise rule.error(f"there is {name}, but no {source} to fuse it with")
                if name == sources[0]:
                    yield _Move(sources, [rule.to[0].fill(blanks)])
    for target, members in stacks.items():
        yield _Move(_in_stack_order(rule, members), [target])


def _in_stack_order(rule: Rule, members: dict[str, dict[str, str]]) -> list[str]:
    """Orders the names of a stack's members by their numbers, which must count up from 0."""
    (number_blank,) = set(rule.patterns[0].blanks) - set(rule.to[0].blanks)
    by_number = {blanks[number_blank]: name for name, blanks in members.items()}
    numbers = [str(number) for number in range(len(by_number))]
    for number in numbers:
        if number not in by_number:
            stray = next(name for other, name in by_number.items() if other not in numbers)
            lacking = rule.patterns[0].fill(members[stray] | {number_blank: number})
            raise rule.error(f"there is {stray}, but no {lacking}. A stack counts up from 0")
    return [by_number[number] for number in numbers]


def _convert(
    rule: Rule, sources: dict[str, Parameter], *, config: Config | None, results: _Results
) -> list[Parameter]:
    """Returns the parameters that one move makes of its sources."""
    name, first = next(iter(sources.items()))
    if rule.action == "drop":
        return []
    if rule.action == "rename":
        return [first]
    if rule.dtype is not None:
        return [_cast(first, rule.dtype, also=rule.also, results=results)]
    try:
        settings, operation = _operation(rule, name, first.value, config=config)

        def run_once(tensors: Sequence[LazyTensor]) -> list[LazyTensor]:
            call = (rule.action, settings, *tensors)
            if call not in results:
                results[call] = operation(tensors)
            return list(results[call])

        return _convert_with_optimizers(rule, sources, run_once)
    except LayoutError as error:
        raise rule.error(f"cannot {rule.action} {listed(list(sources))}: {error}") from None


def _operation(
    rule: Rule, name: str, tensor: LazyTensor, *, config: Config | None
) -> tuple[Hashable, _Operation]:
    """Returns a rule's operation for one tensor, after the settings that tell it from others."""
    dim = rule.dim
    groups = rule.number(rule.groups, config)
    ndim = len(tensor.shape)
    match rule.action:
        case "transpose":
            if rule.dims is None and ndim < 2:
                raise LayoutError(f"it has shape {list(tensor.shape)}. Narrow the pattern")
            last_two_swapped = (*range(ndim - 2), -1, -2)
            order = spmd.Transpose(rule.dims or last_two_swapped).order(ndim)
            return order, lambda inputs: [ops.transpose(inputs[0], order)]
        case "fuse":
            return (dim, groups), lambda inputs: [ops.fuse(inputs, dim, groups)]
        case "split":
            lengths = rule.lengths(name, tensor.shape, config)
            settings = (dim, groups, lengths)
            return settings, lambda inputs: ops.unfuse(inputs[0], lengths, dim=dim, groups=groups)
        case "stack":
            return dim, lambda inputs: [ops.stack(inputs, dim)]
    return dim, lambda inputs: ops.unstack(inputs[0], dim)


def _cast(
    parameter: Parameter, dtype: DType, *, also: Sequence[str], results: _Results
) -> Parameter:
    """Casts a parameter, the optimizer states named in `also`, and those that keep its dtype."""

    def cast(tensor: LazyTensor) -> LazyTensor:
        return results.setdefault((dtype, tensor), [ops.cast(tensor, dtype)])[0]

    def follows(key: str, value: Any) -> bool:
        if not _is_floating(value):
            return False
        if key in also:
            return True
        # torch keeps moments in their parameter's type. Those in float32 are so on purpose.
        has_its_dtype = value.dtype is parameter.value.dtype and value.dtype.name != "float32"
        return has_its_dtype and key != MASTER_WEIGHT and parameter.is_moment(key, value)

    slots = dict(parameter.slots)
    for optimizer, slot in parameter.slots.items():
        if slot.state:
            state = {k: cast(v) if follows(k, v) else v for k, v in slot.state.items()}
            slots[optimizer] = slot._replace(state=state)
    return Parameter(cast(parameter.value), slots)


def _is_floating(value: object) -> bool:
    return isinstance(value, LazyTensor) and value.dtype.is_floating


def _convert_with_optimizers(
    rule: Rule, sources: dict[str, Parameter], operation: _Operation
) -> list[Parameter]:
    """Runs the operation on the parameters, and carries their optimizer state over."""
    outputs = [Parameter(tensor) for tensor in operation([p.value for p in sources.values()])]
    for optimizer in dict.fromkeys(key for source in sources.values() for key in source.slots):
        first_name = next(name for name, source in sources.items() if optimizer in source.slots)
        slot = sources[first_name].slots[optimizer]
        for name, source in sources.items():
            if optimizer not in source.slots or source.slots[optimizer].group != slot.group:
                raise rule.error(
                    f"{first_name} and {name} are not in one group of {values.shown(optimizer)}, "
                    f"so they cannot become one parameter. Leave them apart, or {_LEAVE_IT_OUT}"
                )
        states = _convert_states(rule, sources, optimizer, operation=operation, count=len(outputs))
        for number, (output, state) in enumerate(zip(outputs, states, strict=True)):
            output.slots[optimizer] = slot._replace(state=state, order=(*slot.order, number))
    return outputs


def _convert_states(
    rule: Rule, sources: dict[str, Parameter], optimizer: Key, *, operation: _Operation, count: int
) -> Sequence[_State | None]:
    """Returns each output's state in one optimizer.

    Moments and master weights go through the operation. Step counts are handed on from the
    leader: the source that has the most state, and has taken the most steps.
    """
    states = {name: source.slots[optimizer].state or {} for name, source in sources.items()}
    leader = max(states, key=lambda name: (len(states[name]), _step_count(states[name])))
    if not states[leader]:
        if sources[leader].slots[optimizer].state is None:
            return [None] * count
        return [{} for _ in range(count)]
    _check_same_keys(rule, states, leader)

    new_states: list[_State] = [{} for _ in range(count)]
    for key, value in states[leader].items():
        if sources[leader].is_moment(key, value):
            moments = []
            for name, source in sources.items():
                moment = states[name].get(key) or _initial_moment(source.value, key, value.dtype)
                if not source.is_moment(key, moment):
                    raise _cannot_follow(rule, name, key)
                moments.append(moment)
            outputs = operation(moments)
        else:
            _check_same_scalar(rule, states, leader=leader, key=key)
            # Copies, since one object under two keys would be loaded as one counter.
            is_tensor = isinstance(value, LazyTensor)
            outputs = [replace(value) if is_tensor else value for _ in range(count)]
        for new_state, output in zip(new_states, outputs, strict=True):
            new_state[key] = output
    return new_states


def _check_same_keys(rule: Rule, states: dict[str, _State], leader: str) -> None:
    for name, state in states.items():
        may_start_afresh = rule.align_steps and not state
        odd_keys = state.keys() ^ states[leader].keys()
        if odd_keys and not may_start_afresh:
            odd = min(map(str, odd_keys))
            fix = _LEAVE_IT_OUT.capitalize() if state else _ALIGN
            raise rule.error(f"of {leader} and {name}, only one has {odd} in the optimizer. {fix}")


def _check_same_scalar(rule: Rule, states: dict[str, _State], *, leader: str, key: str) -> None:
    expected = _scalar_text(states[leader][key])
    if expected is None:
        raise _cannot_follow(rule, leader, key)
    if rule.align_steps:
        return
    for name, state in states.items():
        if _scalar_text(state[key]) != expected:
            raise rule.error(
                f"{leader} and {name} differ in the optimizer's {key}, and would have to "
                f"share it. {_ALIGN}"
            )


def _initial_moment(parameter: LazyTensor, key: str, dtype: DType) -> LazyTensor:
    """Returns what an optimizer starts with: zeros, or for a master weight a copy."""

    def read_zeros(box: Box, out: Array) -> None:
        out[...] = 0

    if key == MASTER_WEIGHT:
        return ops.cast(parameter, dtype)
    return replace(parameter, dtype=dtype, read=read_zeros)


def _scalar_text(value: object) -> str | None:
    """Returns a text to compare it by, if it is about the parameter as a whole."""
    if isinstance(value, LazyTensor):
        return repr(value.array().item()) if prod(value.shape) == 1 else None
    return repr(value) if values.is_plain(value) else None


def _step_count(state: _State) -> float:
    step = state.get("step")
    if isinstance(step, LazyTensor) and prod(step.shape) == 1:
        step = step.array().item()
    return step if isinstance(step, int | float) else 0


def _cannot_follow(rule: Rule, name: str, key: str) -> CheckpointError:
    return rule.error(
        f"the optimizer's {key} for {name} is not of its shape, so it cannot follow. "
        f"{_LEAVE_IT_OUT.capitalize()}"
    )
