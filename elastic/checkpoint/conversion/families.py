"""How tensor parallelism cuts LLaMA, Qwen2 and 3, Mixtral and Qwen-MoE, known by their names."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from elastic.sharding.box import Shape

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


class StrangerError(Exception):
    """Says why a model is of no known family."""


def plan(shapes: Mapping[str, Shape], is_interleaved: Callable[[str], bool]) -> dict[str, Cut]:
    """Of the tensors that are cut. `is_interleaved` knows which QKV weights are fused by groups."""
    layered = {name: found for name in shapes if (found := _IN_LAYER.fullmatch(name))}
    widths = [shapes[name] for name, it in layered.items() if it[2] == "input_layernorm.weight"]
    roles = {name: _role(found[2]) for name, found in layered.items()}
    if not (widths and len(widths[0]) == 1 and "row" in roles.values()):
        raise StrangerError(f"its names are not those of {NAMES}")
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
            raise StrangerError(f"{NAMES} has no {name} of shape {list(shape)}")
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
                raise StrangerError(f"{name} {list(shape)} does not fit its layer's o_proj")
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
        raise StrangerError(f"{name} {list(shape)} has no two halves")
    return Cut(dim, (shape[dim] // 2,) * 2)
