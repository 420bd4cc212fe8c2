"""Gives each tensor of a state the layout that it would have on a mesh.

With no model to ask, it goes by the tensors' names: which pipeline stages have each, which are
experts, and along which dimension tensor parallelism shards them.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import gcd
from typing import Any, NamedTuple

from elastic.checkpoint.convert.parameters import (
    Parameter,
    Parameters,
    ParameterTable,
)
from elastic.checkpoint.convert.rules_parser import Config, Rules, setting
from elastic.checkpoint.convert.tp_families import TpSplit, UnknownModelError, family_splits
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import discovery, fused
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.formatting import count, divisors, listed
from elastic.mesh import Mesh
from elastic.sharding.grid import Grid, LayoutError
from elastic.sharding.layout import Layout, Split

log = logging.getLogger(__name__)

# In these two, the groups are the name of a stack of layers, and a layer's number in it.
_LAYER = re.compile(r"((?:[^.]*\.)*?(?:layers?|blocks?|h)\.)([0-9]+)\.")
_ANY_NUMBERED = re.compile(r"((?:[^.]*\.)*?)([0-9]+)\.")
_FIRST_STAGE = re.compile(r"emb|\bwte\b|\bwpe\b")
_LAST_STAGE = re.compile(r"norm|head|\b(?:ln_f|output|score|classifier|pooler|embed_out)\b")
# The groups are the name of a layer's experts, and the expert's number unless they are stacked.
_EXPERT = re.compile(r"((?:.*\.)?experts\.)(?:([0-9]+)\.)?.")
# Most formats do not say which tensors are buffers.
_BUFFER = re.compile(r"\b(?:inv_freq|running_mean|running_var|_mean|_variance)$")
# The settings of config.json that count heads, and the weights that have such heads.
_HEADS = {
    "num_attention_heads": re.compile(r"\b(?:q_proj|o_proj|qkv_proj|wq|wo|wqkv)\."),
    "num_key_value_heads": re.compile(r"\b(?:k_proj|v_proj|qkv_proj|wk|wv|wqkv)\."),
}

_Tables = Sequence[ParameterTable]
_TpPlan = dict[LazyTensor, TpSplit]


class _Expert(NamedTuple):
    # The coordinate on ep of the ranks that have it. None for a stack of all the experts.
    ep_rank: int | None


def lay_out(
    state: Any, mesh: Mesh, rules: Rules | None = None, config: Config | None = None
) -> Any:
    """Returns a new state with the same values and ties. What is under a `ByRank` is kept."""
    parameters = Parameters(state)
    tables = [_tensors_only(table) for table in parameters.tables]
    tp_plan = _tp_plan(tables, mesh.tp, rules=rules or Rules(), config=config)
    _check_heads(tables, tp_plan, tp=mesh.tp, config=config)
    stages = _stages(tables, mesh.pp)
    experts = _experts(tables, mesh.ep)

    layouts: dict[LazyTensor, Layout] = {}
    for table in tables:
        for name, parameter in table.named.items():
            tensor = parameter.value
            if tensor not in layouts:
                layouts[tensor] = _layout(
                    mesh,
                    stages=stages.get(tensor, range(mesh.pp)),
                    expert=experts.get(tensor),
                    tp_split=tp_plan.get(tensor),
                    is_weight=_is_weight(table, name, parameter),
                )
            layout = layouts[tensor]
            try:
                layout.check(tensor.shape)
            except LayoutError as error:
                raise CheckpointError(f"{name} cannot be {layout}: {error}.") from None
            for state_tensor, state_layout in _optimizer_layouts(parameter, layout):
                layouts.setdefault(state_tensor, state_layout)

    replicated = Layout(Grid.of_mesh(mesh))
    if mesh.sharding > 1:
        # With no names, their moments cannot follow their parameters, and are only sharded.
        by_rows = Layout(replicated.grid, (Split(replicated.grid.names.index("sharding"), 0),))
        for optimizer in parameters.numbered.values():
            for _, moment in discovery.tensors(optimizer["state"]):
                layouts.setdefault(moment, by_rows if moment.shape else replicated)

    laid_out = {
        tensor: replace(tensor, layout=fused.with_order_of(tensor, layouts.get(tensor, replicated)))
        for tensor in discovery.distinct_tensors(state)
    }
    by_key = {key: laid_out[tensor] for key, tensor in discovery.tensors(state)}
    return discovery.with_replacements(state, by_key.get)


def _layout(
    mesh: Mesh,
    *,
    stages: Iterable[int],
    expert: _Expert | None,
    tp_split: TpSplit | None,
    is_weight: bool,
) -> Layout:
    grid = _grid(mesh, tuple(sorted(stages)), expert)
    splits = []
    if expert and expert.ep_rank is None:
        splits.append(Split(grid.names.index("ep"), 0))
    if tp_split:
        splits.append(Split(grid.names.index("tp"), tp_split.dim, tp_split.parts))
    sharding_axis = grid.names.index("sharding")
    if is_weight and grid.shape[sharding_axis] > 1:
        splits.append(Split(sharding_axis, 0))
    return Layout(grid, tuple(splits))


@cache
def _grid(mesh: Mesh, stages: tuple[int, ...], expert: _Expert | None) -> Grid:
    grid = Grid.of_stages(mesh, stages, of_experts=expert is not None)
    if expert and expert.ep_rank is not None:
        return grid.at({grid.names.index("ep"): expert.ep_rank})
    return grid


def _optimizer_layouts(parameter: Parameter, layout: Layout) -> Iterator[tuple[LazyTensor, Layout]]:
    """Moments have their parameter's layout. Other states are replicated over its ranks."""
    for slot in parameter.slots.values():
        for key, value in (slot.state or {}).items():
            its_layout = layout if parameter.is_moment(key, value) else Layout(layout.grid)
            for _, tensor in discovery.tensors(value):
                yield tensor, its_layout


def _tensors_only(table: ParameterTable) -> ParameterTable:
    named = {
        name: parameter
        for name, parameter in table.named.items()
        if isinstance(parameter.value, LazyTensor)
    }
    return replace(table, named=named)


def _named_tensors(tables: _Tables) -> Iterator[tuple[str, LazyTensor]]:
    for table in tables:
        for name, parameter in table.named.items():
            yield name, parameter.value


def _is_weight(table: ParameterTable, name: str, parameter: Parameter) -> bool:
    """Returns whether the sharding axis divides it, which it does not for a buffer or a scalar."""
    tensor: LazyTensor = parameter.value
    if not tensor.shape:
        return False
    if parameter.slots:
        return True
    can_train = tensor.dtype.is_floating or "complex" in tensor.dtype.name
    is_buffer = tensor.is_buffer or _BUFFER.search(name)
    return table.is_model and can_train and not is_buffer


def _tp_plan(tables: _Tables, tp: int, *, rules: Rules, config: Config | None) -> _TpPlan:
    """Takes the plan from the rules, or else from the source, or else from the model's family."""
    if rules.tp:
        log.debug("the tensor-parallel plan comes from the rules file")
        return _tp_plan_of_rules(tables, rules, config)
    plan = {}
    for _, tensor in _named_tensors(tables):
        split = _saved_tp_split(tensor)
        if split:
            plan[tensor] = split
    if plan or tp == 1:
        return plan
    log.debug("the source has no tensor-parallel plan: looking for a known family")
    return _tp_plan_of_family(tables, tp, rules)


def _tp_plan_of_rules(tables: _Tables, rules: Rules, config: Config | None) -> _TpPlan:
    applying = [rule for rule in rules.tp if rule.applies(config)]
    for rule in applying:
        rule.check_matches(name for name, _ in _named_tensors(tables))
    decided: dict[LazyTensor, tuple[str, TpSplit | None]] = {}
    for name, tensor in _named_tensors(tables):
        first = next((rule for rule in applying if rule.match(name) is not None), None)
        if first is None:
            continue
        split = None
        if first.action == "cut":
            lengths = first.lengths(name, tensor.shape, config)
            split = TpSplit(first.dim % len(tensor.shape), lengths if len(lengths) > 1 else ())
        tied_name, tied_split = decided.setdefault(tensor, (name, split))
        if tied_split != split:
            raise first.error(f"{name} is tied to {tied_name}, so both must be cut alike")
    return {tensor: split for tensor, (_, split) in decided.items() if split}


def _saved_tp_split(tensor: LazyTensor) -> TpSplit | None:
    layout = tensor.layout
    if layout is None:
        return None
    for split in layout.splits:
        if layout.grid.names[split.axis] in ("tp", "mp"):
            # After another split of that dimension, its parts are those of a shard.
            are_of_whole = sum(split.parts) == tensor.shape[split.dim]
            return TpSplit(split.dim, split.parts if are_of_whole else ())
    return None


def _tp_plan_of_family(tables: _Tables, tp: int, rules: Rules) -> _TpPlan:
    fused_by_groups = [
        rule.to[0] for rule in rules.conversions if rule.action == "fuse" and rule.groups != 1
    ]

    def is_interleaved(name: str) -> bool:
        return any(pattern.match(name) is not None for pattern in fused_by_groups)

    plan: _TpPlan = {}
    why = "it has no named tensors"
    # The largest comes last, so that the message is about that.
    for table in sorted(tables, key=lambda table: len(table.named)):
        shapes = {name: parameter.value.shape for name, parameter in table.named.items()}
        try:
            splits = family_splits(shapes, is_interleaved)
        except UnknownModelError as error:
            why = str(error)
            continue
        plan = {table.named[name].value: split for name, split in splits.items()} | plan
    if not plan:
        raise CheckpointError(
            f"tp={tp} needs a plan for cutting the model. The source was not saved with one, and "
            f"{why}. Pass --rules a file with entries such as:\n"
            '[[tp]]\ncut = "*.up_proj.weight"\ndim = 0'
        )
    return plan


def _check_heads(tables: _Tables, plan: _TpPlan, *, tp: int, config: Config | None) -> None:
    """Refuses a `tp` that does not divide the attention heads."""
    sharded_names = [name for name, tensor in _named_tensors(tables) if tensor in plan]
    heads = {}
    for key, pattern in _HEADS.items():
        number = setting(config, key)
        if type(number) is int and number > 0 and any(map(pattern.search, sharded_names)):
            heads[key] = number
    common = gcd(*heads.values())
    if heads and common % tp:
        has = listed([f"{key} = {number}" for key, number in heads.items()])
        raise CheckpointError(
            f"tp={tp} would cut through attention heads, since config.json has {has}. "
            f"Use tp={divisors(common)}."
        )


def _stages(tables: _Tables, pp: int) -> dict[LazyTensor, set[int]]:
    """Returns the pipeline stages that have each tensor. One that is left out is on all."""
    if pp == 1:
        return {}
    stages: dict[LazyTensor, set[int]] = defaultdict(set)
    most_layers = 0
    for table in tables:
        layer_of = _layers(table.named, _LAYER) or _layers(table.named, _ANY_NUMBERED)
        layers = _in_model_order(layer_of.values())
        most_layers = max(most_layers, len(layers))
        if len(layers) < pp:
            continue
        stage_of = dict(zip(layers, _deal_out(len(layers), pp), strict=True))
        for name, parameter in table.named.items():
            if name in layer_of:
                stages[parameter.value].add(stage_of[layer_of[name]])
            else:
                stages[parameter.value].update(_stages_outside_layers(name, pp))
    if not stages:
        fix = f"Use pp={most_layers} or less" if most_layers > 1 else "Leave pp out"
        raise CheckpointError(
            f"pp={pp} needs a layer for each stage, but the source has "
            f"{count(most_layers, 'numbered layer')}, with names such as layers.0.weight. {fix}."
        )
    return dict(stages)


def _layers(names: Iterable[str], pattern: re.Pattern[str]) -> dict[str, tuple[str, int]]:
    """Returns the stack and the number of the layer that each name is in, if it is in one."""
    matches = filter(None, map(pattern.match, names))
    return {match.string: (match[1], int(match[2])) for match in matches}


def _in_model_order(layers: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    distinct = list(dict.fromkeys(layers))
    stacks = list(dict.fromkeys(stack for stack, _ in distinct))
    # Files often list names by the alphabet, which puts a decoder before its encoder.
    stacks.sort(key=lambda stack: "decoder" in stack)
    return sorted(distinct, key=lambda layer: (stacks.index(layer[0]), layer[1]))


def _deal_out(layers: int, pp: int) -> Iterator[int]:
    """Yields each layer's stage. The first stages take one more, if they do not divide evenly."""
    each, extra = divmod(layers, pp)
    for stage in range(pp):
        yield from [stage] * (each + 1 if stage < extra else each)


def _stages_outside_layers(name: str, pp: int) -> Iterable[int]:
    if _BUFFER.search(name):
        return range(pp)
    if _FIRST_STAGE.search(name):
        return [pp - 1] if "embed_out" in name else [0]
    if _LAST_STAGE.search(name):
        return [pp - 1]
    return range(pp)


def _experts(tables: _Tables, ep: int) -> dict[LazyTensor, _Expert]:
    """Finds the tensors of experts, and deals the experts out over `ep` ranks in runs."""
    if ep == 1:
        return {}
    experts = {}
    for table in tables:
        matches = list(filter(None, map(_EXPERT.match, table.named)))
        totals: dict[str, int] = defaultdict(int)
        for match in matches:
            layer, number = match.groups()
            if number:
                totals[layer] = max(totals[layer], int(number) + 1)
        for match in matches:
            layer, number = match.groups()
            tensor = table.named[match.string].value
            if number is None and len(tensor.shape) < 2:
                continue
            total = totals[layer] if number else tensor.shape[0]
            if total % ep:
                where = layer.removesuffix("experts.").rstrip(".") or "the model"
                raise CheckpointError(
                    f"ep={ep} does not divide the {count(total, 'expert')} of {where}. "
                    f"Use ep={divisors(total)}."
                )
            experts[tensor] = _Expert(int(number) // (total // ep) if number else None)
    if not experts:
        raise CheckpointError(
            f"ep={ep} needs experts, with names such as mlp.experts.0.up_proj.weight or "
            "mlp.experts.gate_up_proj, and the source has none. Leave ep out."
        )
    return experts
