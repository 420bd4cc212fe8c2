"""The layout that each tensor of a state would have on a mesh."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import gcd
from typing import Any, NamedTuple

from elastic.checkpoint.convert.parameters import Parameter, Parameters, Table, mapped
from elastic.checkpoint.convert.rules_parser import Config, Rules, setting
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import discovery
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.formatting import count, divisors, listed
from elastic.mesh import Mesh
from elastic.sharding.box import Shape
from elastic.sharding.grid import Grid, LayoutError
from elastic.sharding.layout import Layout, Split

# MERGED
# How tensor parallelism cuts LLaMA, Qwen2 and 3, Mixtral and Qwen-MoE, known by their names.


NAMES = "LLaMA, Qwen or Mixtral"

_IN_LAYER = re.compile(r"((?:.*\.)?layers\.\d+\.)(.+)")
_MLP = r"(?:mlp|block_sparse_moe)\.(?:shared_expert\.|experts\.\d+\.)?"
_ROLES = {
    "column": re.compile(rf"(?:self_attn\.[qkv]_proj|{_MLP}(?:gate_proj|up_proj|w1|w3))"),
    "row": re.compile(rf"(?:self_attn\.o_proj|{_MLP}(?:down_proj|w2))"),
    "qkv": re.compile(r"self_attn\.qkv_proj"),
    "gate_up": re.compile(rf"{_MLP}gate_up(?:_fused)?_proj"),
    "router": re.compile(r"(?:mlp|block_sparse_moe)\.(?:gate|shared_expert_gate)"),
}
_STACKED = re.compile(r"(?:mlp|block_sparse_moe)\.experts\.(gate_up|gate|up|down)_proj")
_VOCABULARY = re.compile(r"(?:.*\.)?(embed_tokens|lm_head)\.(?:weight|bias)")


class Cut(NamedTuple):
    dim: int
    # Of a fused weight.
    parts: Shape = ()


class UnknownModelError(Exception):
    """Says why a model is of no known family."""


def family_cuts(
    shapes: Mapping[str, Shape], is_interleaved: Callable[[str], bool]
) -> dict[str, Cut]:
    """Of the tensors that are cut. `is_interleaved` knows which QKV weights are fused by groups."""
    layered = {name: found for name in shapes if (found := _IN_LAYER.fullmatch(name))}
    widths = [shapes[name] for name, it in layered.items() if it[2] == "input_layernorm.weight"]
    roles = {name: _role(found[2]) for name, found in layered.items()}
    if not (widths and len(widths[0]) == 1 and "row" in roles.values()):
        raise UnknownModelError(f"its names are not those of {NAMES}")
    (hidden,) = widths[0]
    # Paddle's weights are [in, out], which shows in any that is not square.
    is_paddle = any(
        len(shapes[name]) == 2 and shapes[name][0 if role == "row" else 1] != hidden
        for name, role in roles.items()
        if role
    )

    cuts = {}
    for name, role in roles.items():
        shape, layer, rest = shapes[name], *layered[name].groups()
        out = int(is_paddle and len(shape) == 2)
        if len(shape) == 3 and (stacked := _STACKED.fullmatch(rest)):
            usual = 2 if stacked[1] == "down" else 1
            dim = usual if shape[3 - usual] == hidden else 3 - usual
            cuts[name] = _halves(name, shape, dim) if stacked[1] == "gate_up" else Cut(dim)
        elif len(shape) > (2 if role else 1):
            raise UnknownModelError(f"{NAMES} has no {name} of shape {list(shape)}")
        elif not shape:
            continue
        elif role == "column" or (role == "qkv" and (is_paddle or is_interleaved(name))):
            cuts[name] = Cut(out)
        elif role == "row" and len(shape) == 2:
            cuts[name] = Cut(1 - out)
        elif role == "gate_up":
            cuts[name] = _halves(name, shape, out)
        elif role == "qkv":
            queries = (shapes.get(f"{layer}self_attn.o_proj.weight") or (0,))[-1]
            keys, odd = divmod(shape[0] - queries, 2)
            if odd or min(queries, keys) < 1:
                raise UnknownModelError(f"{name} {list(shape)} does not fit its layer's o_proj")
            cuts[name] = Cut(0, (queries, keys, keys))
    for name, shape in shapes.items():
        if shape and (found := _VOCABULARY.fullmatch(name)):
            is_turned = len(shape) == 2 and shape[0] == hidden and (is_paddle or shape[1] != hidden)
            cuts[name] = Cut(int(found[1] == "lm_head" and is_turned))
    return cuts


def _role(name: str) -> str | None:
    module, _, leaf = name.rpartition(".")
    found = (role for role, pattern in _ROLES.items() if pattern.fullmatch(module))
    return next(found, None) if leaf in ("weight", "bias") else None


def _halves(name: str, shape: Shape, dim: int) -> Cut:
    if shape[dim] % 2:
        raise UnknownModelError(f"{name} {list(shape)} has no two halves")
    return Cut(dim, (shape[dim] // 2,) * 2)


_NUMBERED = re.compile(r"((?:[^.]*\.)*?)([0-9]+)\.")
_LAYER = re.compile(r"((?:[^.]*\.)*?(?:layers?|blocks?|h)\.)([0-9]+)\.")
_FIRST_STAGE = re.compile(r"emb|\bwte\b|\bwpe\b")
_LAST_STAGE = re.compile(r"norm|head|\b(?:ln_f|output|score|classifier|pooler|embed_out)\b")
_EXPERT = re.compile(r"((?:.*\.)?experts\.)(?:([0-9]+)\.)?.")
# Most formats do not say which tensors are buffers.
_BUFFER = re.compile(r"\b(?:inv_freq|running_mean|running_var|_mean|_variance)$")
_HEADS = {
    "num_attention_heads": re.compile(r"\b(?:q_proj|o_proj|qkv_proj|wq|wo|wqkv)\."),
    "num_key_value_heads": re.compile(r"\b(?:k_proj|v_proj|qkv_proj|wk|wv|wqkv)\."),
}

_Plan = dict[LazyTensor, Cut]


class _Expert(NamedTuple):
    # Its coordinate on ep. None for a stack of them all.
    holder: int | None


def lay_out(
    state: Any, mesh: Mesh, rules: Rules | None = None, config: Config | None = None
) -> Any:
    """A new state with the same values and ties. What is under a `ByRank` stays as it is."""
    found = Parameters(state)
    tables = [_tensors_only(table) for table in found.tables]
    plan = _tp_plan(tables, mesh.tp, rules or Rules(), config)
    _check_heads(tables, plan, mesh.tp, config)
    stages = _stages(tables, mesh.pp)
    experts = _experts(tables, mesh.ep)

    layouts: dict[LazyTensor, Layout] = {}
    for table in tables:
        for name, parameter in table.named.items():
            tensor = parameter.value
            expert = experts.get(parameter.value)
            grid = _grid(mesh, tuple(sorted(stages.get(tensor, range(mesh.pp)))), expert)
            axis = grid.names.index
            cuts = []
            if expert and expert.holder is None:
                cuts.append(Split(axis("ep"), 0))
            if cut := plan.get(tensor):
                cuts.append(Split(axis("tp"), cut.dim, cut.parts))
            if grid.shape[axis("sharding")] > 1 and _is_weight(table, name, parameter):
                cuts.append(Split(axis("sharding"), 0))
            layout = layouts.setdefault(tensor, Layout(grid, tuple(cuts)))
            try:
                layout.check(tensor.shape)
            except LayoutError as error:
                raise CheckpointError(f"{name} cannot be {layout}: {error}.") from None
            for slot in parameter.slots.values():
                for key, held in (slot.state or {}).items():
                    follows = parameter.is_moment(key, held)
                    for _, inner in discovery.tensors(held):
                        layouts.setdefault(inner, layout if follows else Layout(layout.grid))

    everywhere = Layout(Grid.of_mesh(mesh))
    sharded = Layout(everywhere.grid, (Split(everywhere.grid.names.index("sharding"), 0),))
    for optimizer in found.numbered.values() if mesh.sharding > 1 else ():
        for _, moment in discovery.tensors(optimizer["state"]):
            layouts.setdefault(moment, sharded if moment.shape else everywhere)

    laid_out = cache(lambda tensor: replace(tensor, layout=layouts.get(tensor, everywhere)))
    return mapped(state, {key: laid_out(tensor) for key, tensor in discovery.tensors(state)}.get)


def _tensors_only(table: Table) -> Table:
    named = {name: it for name, it in table.named.items() if isinstance(it.value, LazyTensor)}
    return replace(table, named=named)


def _tensors(tables: Iterable[Table]) -> Iterator[tuple[str, LazyTensor]]:
    return ((name, it.value) for table in tables for name, it in table.named.items())


def _is_weight(table: Table, name: str, parameter: Parameter) -> bool:
    tensor: LazyTensor = parameter.value
    is_real = tensor.dtype.is_floating or "complex" in tensor.dtype.name
    looks_so = table.is_model and is_real and not (tensor.is_buffer or _BUFFER.search(name))
    return bool(tensor.shape and (parameter.slots or looks_so))


def _tp_plan(tables: Sequence[Table], tp: int, rules: Rules, config: Config | None) -> _Plan:
    if rules.tp:
        return _plan_of_rules(tables, rules, config)
    plan = {tensor: cut for _, tensor in _tensors(tables) if (cut := _saved_cut(tensor))}
    if plan or tp == 1:
        return plan

    grouped = [
        rule.to[0] for rule in rules.conversions if rule.action == "fuse" and rule.groups != 1
    ]
    why = "it has no named tensors"
    for table in sorted(tables, key=lambda table: len(table.named)):
        shapes = {name: it.value.shape for name, it in table.named.items()}
        try:
            cuts = family_cuts(shapes, lambda n: any(p.match(n) is not None for p in grouped))
        except UnknownModelError as error:
            why = str(error)
            continue
        plan = {table.named[name].value: cut for name, cut in cuts.items()} | plan
    if not plan:
        raise CheckpointError(
            f"tp={tp} needs a plan for cutting the model. The source was not saved with one, and "
            f"{why}. Pass --rules a file with entries such as:\n"
            '[[tp]]\ncut = "*.up_proj.weight"\ndim = 0'
        )
    return plan


def _plan_of_rules(tables: Sequence[Table], rules: Rules, config: Config | None) -> _Plan:
    entries = [entry for entry in rules.tp if entry.applies(config)]
    for entry in entries:
        entry.check_matches(name for name, _ in _tensors(tables))
    decided: dict[LazyTensor, tuple[str, Cut | None]] = {}
    for name, tensor in _tensors(tables):
        if first := next((it for it in entries if it.match(name) is not None), None):
            cut = None
            if first.action == "cut":
                lengths = first.lengths(name, tensor.shape, config)
                cut = Cut(first.dim % len(tensor.shape), lengths if len(lengths) > 1 else ())
            twin, twins_cut = decided.setdefault(tensor, (name, cut))
            if twins_cut != cut:
                raise first.error(f"{name} is tied to {twin}, so both must be cut alike")
    return {tensor: cut for tensor, (_, cut) in decided.items() if cut}


def _saved_cut(tensor: LazyTensor) -> Cut | None:
    layout = tensor.layout
    for cut in layout.splits if layout else ():
        if layout and layout.grid.names[cut.axis] in ("tp", "mp"):
            # After another cut, its parts are those of a shard.
            return Cut(cut.dim, cut.parts if sum(cut.parts) == tensor.shape[cut.dim] else ())
    return None


def _check_heads(tables: Sequence[Table], plan: _Plan, tp: int, config: Config | None) -> None:
    cut = [name for name, tensor in _tensors(tables) if tensor in plan]
    heads = {key: setting(config, key) for key, it in _HEADS.items() if any(map(it.search, cut))}
    heads = {key: number for key, number in heads.items() if type(number) is int and number > 0}
    if heads and (common := gcd(*heads.values())) % tp:
        has = listed([f"{key} = {number}" for key, number in heads.items()])
        raise CheckpointError(
            f"tp={tp} would cut through attention heads, since config.json has {has}. "
            f"Use tp={divisors(common)}."
        )


def _stages(tables: Sequence[Table], pp: int) -> dict[LazyTensor, set[int]]:
    """A tensor that is left out is on all of them."""
    stages: dict[LazyTensor, set[int]] = defaultdict(set)
    most = 0
    for table in tables if pp > 1 else ():
        layers = _layers(table.named) or _layers(table.named, _NUMBERED)
        stacks = list(dict.fromkeys(stack for stack, _ in layers.values()))
        # Files often list names by the alphabet.
        stacks.sort(key=lambda stack: "decoder" in stack)
        ordered = sorted(set(layers.values()), key=lambda it: (stacks.index(it[0]), it[1]))
        most = max(most, len(ordered))
        if len(ordered) < pp:
            continue
        each, extra = divmod(len(ordered), pp)
        owners = (stage for stage in range(pp) for _ in range(each + (stage < extra)))
        stage_of = dict(zip(ordered, owners, strict=True))
        for name, parameter in table.named.items():
            held = stages[parameter.value]
            if name in layers:
                held.add(stage_of[layers[name]])
            elif _BUFFER.search(name) or not (
                _FIRST_STAGE.search(name) or _LAST_STAGE.search(name)
            ):
                held.update(range(pp))
            else:
                is_first = _FIRST_STAGE.search(name) and "embed_out" not in name
                held.add(0 if is_first else pp - 1)
    if pp > 1 and not stages:
        fix = f"Use pp={most} or less" if most > 1 else "Leave pp out"
        raise CheckpointError(
            f"pp={pp} needs a layer for each stage, but the source has "
            f"{count(most, 'numbered layer')}, with names such as layers.0.weight. {fix}."
        )
    return dict(stages)


def _layers(names: Iterable[str], pattern: re.Pattern[str] = _LAYER) -> dict[str, tuple[str, int]]:
    return {name: (it[1], int(it[2])) for name in names if (it := pattern.match(name))}


def _experts(tables: Sequence[Table], ep: int) -> dict[LazyTensor, _Expert]:
    experts = {}
    for table in tables if ep > 1 else ():
        named = {name: it for name in table.named if (it := _EXPERT.match(name))}
        totals: dict[str, int] = defaultdict(int)
        for layer, number in (found.groups() for found in named.values() if found[2]):
            totals[layer] = max(totals[layer], int(number) + 1)
        for name, found in named.items():
            tensor = table.named[name].value
            (layer, number) = found.groups()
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
    if ep > 1 and not experts:
        raise CheckpointError(
            f"ep={ep} needs experts, with names such as mlp.experts.0.up_proj.weight or "
            "mlp.experts.gate_up_proj, and the source has none. Leave ep out."
        )
    return experts


@cache
def _grid(mesh: Mesh, stages: tuple[int, ...], expert: _Expert | None) -> Grid:
    grid = Grid.of_stages(mesh, stages, of_experts=expert is not None)
    if expert and expert.holder is not None:
        return grid.only(grid.names.index("ep"), expert.holder)
    return grid
