"""Carrying out conversion rules, on parameters and on their optimizer state alike."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from elastic.checkpoint.convert import ops
from elastic.checkpoint.convert.parameters import Operation, Parameter, Parameters, Table, carry
from elastic.checkpoint.convert.rules_parser import Config, Rule, Rules, read_rules
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.dtypes import DType
from elastic.formatting import listed
from elastic.sharding import spmd
from elastic.sharding.grid import LayoutError

__all__ = ["Rules", "apply_rules", "cast_model", "read_rules"]

# What each operation has made of its inputs, so that tied inputs give tied outputs.
_Made = dict[Hashable, Any]


class _Move(NamedTuple):
    sources: list[str]
    targets: list[str]


def apply_rules(state: Any, rules: Rules, config: Config | None = None) -> Any:
    """A new state. Each rule sees the names that the one before has left."""
    if not rules.conversions:
        return state
    found = Parameters(state)
    made = _Made()
    for rule in rules.conversions:
        if not rule.applies(config):
            continue
        named = [
            (n, p) for table in found.tables for n, p in table.named.items() if _takes(rule, p)
        ]
        rule.check_matches(name for name, _ in named)
        _check_optimizers(rule, found, [p for name, p in named if rule.match(name) is not None])
        for table in found.tables:
            _apply(rule, table, config, made)
    return found.state()


def cast_model(state: Any, dtype: DType) -> Any:
    """The floating-point tensors of its models. What an optimizer has in float32 stays so."""
    if not dtype.is_floating:
        raise CheckpointError(f"a model cannot be cast to {dtype}. Choose a floating-point type.")
    found = Parameters(state)
    made = _Made()
    for table in found.tables:
        for name, parameter in table.named.items():
            if _is_floating(parameter.value) and (table.is_model or parameter.slots):
                table.named[name] = _cast(parameter, dtype, (), made)
    return found.state()


def _takes(rule: Rule, parameter: Parameter) -> bool:
    if rule.action == "cast":
        return _is_floating(parameter.value)
    return rule.action != "transpose" or isinstance(parameter.value, LazyTensor)


def _check_optimizers(rule: Rule, found: Parameters, matched: list[Parameter]) -> None:
    if matched and found.numbered and (rule.also or rule.action not in ("rename", "cast")):
        raise rule.error(
            f"{values.shown(next(iter(found.numbered)))} has no names for its parameters, so the "
            "rule cannot reach their state. Take the model alone, with --select"
        )
    held = {key for it in matched for slot in it.slots.values() for key in slot.state or ()}
    if held and (unknown := [key for key in rule.also if key not in held]):
        raise rule.error(f"the optimizer has no {unknown[0]}, only {listed(sorted(held, key=str))}")


def _apply(rule: Rule, table: Table, config: Config | None, made: _Made) -> None:
    old = table.named
    new = dict[str, Parameter]()
    moves = {source: move for move in _moves(rule, old) for source in move.sources}
    origins: dict[str, str] = {}
    for name, parameter in old.items():
        results = [(name, parameter)]
        if move := moves.get(name):
            if name != move.sources[0]:
                continue
            converted = _convert(rule, {it: old[it] for it in move.sources}, config, made)
            results = list(zip(move.targets, converted, strict=True))
        for target, result in results:
            if target in new:
                raise rule.error(
                    f"{origins[target]} and {name} would both be named {target}. "
                    "Choose another name, or drop one first"
                )
            new[target] = result
            origins[target] = name
    if rule.action == "drop" and table.key is not None:
        # An optimizer knows a tied parameter by one name, and that may be the one that went.
        twins = {id(it.value): name for name, it in reversed(new.items())}
        for gone in (old[name] for name in moves):
            if twin := twins.get(id(gone.value)):
                new[twin] = Parameter(gone.value, gone.slots | new[twin].slots)
    table.named = new


def _moves(rule: Rule, named: dict[str, Parameter]) -> Iterator[_Move]:
    # For fuse and stack: the sources of each target, by their place in it.
    joined: dict[str, dict[str, str]] = defaultdict(dict)
    blanks_of: dict[str, dict[str, str]] = {}
    for name, parameter in named.items():
        if (blanks := rule.match(name)) is None or not _takes(rule, parameter):
            continue
        if rule.action not in ("rename", "drop") and not isinstance(parameter.value, LazyTensor):
            raise rule.error(f"the source has no tensor for {name}. Narrow the pattern")
        match rule.action:
            case "drop" | "rename" | "split":
                yield _Move([name], [target.fill(blanks) for target in rule.to])
            case "cast" | "transpose":
                yield _Move([name], [name])
            case "unstack":
                (index,) = set(rule.to[0].blanks) - set(blanks)
                shape = parameter.value.shape
                count = rule.lengths(name, shape, None)[0]
                targets = [rule.to[0].fill(blanks | {index: str(i)}) for i in range(count)]
                yield _Move([name], targets)
            case "stack":
                (index,) = set(blanks) - set(rule.to[0].blanks)
                joined[target := rule.to[0].fill(blanks)][blanks[index]] = name
                blanks_of[target] = blanks
            case _:
                sources = [pattern.fill(blanks) for pattern in rule.patterns]
                if absent := [it for it in sources if it not in named]:
                    raise rule.error(f"there is {name}, but no {absent[0]} to fuse it with")
                if name == sources[0]:
                    yield _Move(sources, [rule.to[0].fill(blanks)])
    for target, members in joined.items():
        numbers = [str(number) for number in range(len(members))]
        if gaps := [number for number in numbers if number not in members]:
            (index,) = set(blanks_of[target]) - set(rule.to[0].blanks)
            stray = next(name for number, name in members.items() if number not in numbers)
            lacking = rule.patterns[0].fill(blanks_of[target] | {index: gaps[0]})
            raise rule.error(f"there is {stray}, but no {lacking}. A stack counts up from 0")
        yield _Move([members[number] for number in numbers], [target])


def _convert(
    rule: Rule, sources: dict[str, Parameter], config: Config | None, made: _Made
) -> list[Parameter]:
    name, first = next(iter(sources.items()))
    if rule.action in ("rename", "drop"):
        return [first] * len(rule.to)
    if rule.dtype is not None:
        return [_cast(first, rule.dtype, rule.also, made)]
    try:
        settings, operation = _operation(rule, name, first.value, config)

        def once(tensors: Sequence[LazyTensor]) -> list[LazyTensor]:
            if (key := (rule.action, settings, *tensors)) not in made:
                made[key] = operation(tensors)
            return list(made[key])

        return carry(rule, sources, once)
    except LayoutError as error:
        raise rule.error(f"cannot {rule.action} {listed(list(sources))}: {error}") from None


def _operation(
    rule: Rule, name: str, tensor: LazyTensor, config: Config | None
) -> tuple[Hashable, Operation]:
    dim = rule.dim
    groups = rule.number(rule.groups, config)
    rank = len(tensor.shape)
    match rule.action:
        case "transpose":
            if rule.dims is None and rank < 2:
                raise LayoutError(f"it has shape {list(tensor.shape)}. Narrow the pattern")
            order = spmd.Transpose(rule.dims or (*range(rank - 2), -1, -2)).order(rank)
            return order, lambda it: [ops.transpose(it[0], order)]
        case "fuse":
            return (dim, groups), lambda it: [ops.fuse(it, dim, groups)]
        case "split":
            lengths = rule.lengths(name, tensor.shape, config)
            return (dim, groups, lengths), lambda it: ops.unfuse(it[0], lengths, dim, groups)
        case "stack":
            return dim, lambda it: [ops.stack(it, dim)]
    return dim, lambda it: ops.unstack(it[0], dim)


def _cast(parameter: Parameter, dtype: DType, also: Sequence[str], made: _Made) -> Parameter:
    def cast(tensor: LazyTensor) -> Any:
        return made.setdefault((dtype, tensor), ops.cast(tensor, dtype))

    def follows(key: str, held: Any) -> bool:
        if not _is_floating(held) or key in also:
            return _is_floating(held)
        # torch keeps moments in their parameter's type. Those in float32 are so on purpose.
        alike = held.dtype is parameter.value.dtype and held.dtype.name != "float32"
        return alike and key != MASTER_WEIGHT and parameter.is_moment(key, held)

    slots = {
        key: slot._replace(
            state={k: cast(v) if follows(k, v) else v for k, v in slot.state.items()}
        )
        for key, slot in parameter.slots.items()
        if slot.state
    }
    return replace(parameter, value=cast(parameter.value), slots=parameter.slots | slots)


def _is_floating(value: object) -> bool:
    return isinstance(value, LazyTensor) and value.dtype.is_floating
