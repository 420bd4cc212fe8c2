"""How tensor parallelism shards LLaMA, Qwen2 and 3, Mixtral and Qwen-MoE, told by their names.

It serves `elastic-ckpt reshard` for a source that was saved with no tensor parallelism, when no
rules file gives a plan.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from elastic.sharding.box import Shape

_FAMILIES = "LLaMA, Qwen or Mixtral"

# The groups are the layer's prefix, and the name within the layer.
_IN_LAYER = re.compile(r"((?:.*\.)?layers\.\d+\.)(.+)")
_MLP = r"(?:mlp|block_sparse_moe)\.(?:shared_expert\.|experts\.\d+\.)?"
_ROLES = {
    "column": re.compile(rf"(?:self_attn\.[qkv]_proj|{_MLP}(?:gate_proj|up_proj|w1|w3))"),
    "row": re.compile(rf"(?:self_attn\.o_proj|{_MLP}(?:down_proj|w2))"),
    "qkv": re.compile(r"self_attn\.qkv_proj"),
    "gate_up": re.compile(rf"{_MLP}gate_up(?:_fused)?_proj"),
    "router": re.compile(r"(?:mlp|block_sparse_moe)\.(?:gate|shared_expert_gate)"),
}
_STACKED_EXPERTS = re.compile(r"(?:mlp|block_sparse_moe)\.experts\.(gate_up|gate|up|down)_proj")
_VOCABULARY = re.compile(r"(?:.*\.)?(embed_tokens|lm_head)\.(?:weight|bias)")


class TpSplit(NamedTuple):
    """The dimension along which tensor parallelism shards a tensor."""

    dim: int
    # The lengths of a fused weight's parts, each of which is sharded by itself.
    parts: Shape = ()


class UnknownModelError(Exception):
    """Says why a model is of no known family."""


def family_splits(
    shapes: Mapping[str, Shape], is_interleaved: Callable[[str], bool]
) -> dict[str, TpSplit]:
    """Returns the split of each tensor that is sharded. Raises `UnknownModelError`.

    `is_interleaved` says of a fused QKV weight whether it was fused by groups of heads.
    """
    matches = filter(None, map(_IN_LAYER.fullmatch, shapes))
    in_layers = {match.string: (match[1], match[2]) for match in matches}
    roles = {name: _role_of(local_name) for name, (_, local_name) in in_layers.items()}
    norm_shapes = [
        shapes[name]
        for name, (_, local_name) in in_layers.items()
        if local_name == "input_layernorm.weight"
    ]
    if not (norm_shapes and len(norm_shapes[0]) == 1 and "row" in roles.values()):
        raise UnknownModelError(f"its names are not those of {_FAMILIES}")
    (hidden,) = norm_shapes[0]
    is_paddle = any(_is_in_by_out(shapes[name], role, hidden) for name, role in roles.items())

    splits = {}
    for name, (layer, local_name) in in_layers.items():
        shape = shapes[name]
        role = roles[name]
        out_dim = 1 if is_paddle and len(shape) == 2 else 0
        stacked = _STACKED_EXPERTS.fullmatch(local_name)
        if stacked and len(shape) == 3:
            splits[name] = _of_stacked_experts(name, shape, projection=stacked[1], hidden=hidden)
        elif len(shape) > (2 if role else 1):
            raise UnknownModelError(f"{_FAMILIES} has no {name} of shape {list(shape)}")
        elif not shape:
            continue
        elif role == "column" or (role == "qkv" and (is_paddle or is_interleaved(name))):
            splits[name] = TpSplit(out_dim)
        elif role == "row" and len(shape) == 2:
            splits[name] = TpSplit(1 - out_dim)
        elif role == "gate_up":
            splits[name] = _by_halves(name, shape, out_dim)
        elif role == "qkv":
            splits[name] = _of_fused_qkv(name, shape, shapes.get(f"{layer}self_attn.o_proj.weight"))

    for name, shape in shapes.items():
        vocabulary = _VOCABULARY.fullmatch(name)
        if shape and vocabulary:
            is_turned = len(shape) == 2 and shape[0] == hidden and (is_paddle or shape[1] != hidden)
            splits[name] = TpSplit(1 if vocabulary[1] == "lm_head" and is_turned else 0)
    return splits


def _role_of(local_name: str) -> str | None:
    module, _, leaf = local_name.rpartition(".")
    if leaf not in ("weight", "bias"):
        return None
    return next((role for role, pattern in _ROLES.items() if pattern.fullmatch(module)), None)


def _is_in_by_out(shape: Shape, role: str | None, hidden: int) -> bool:
    """Returns whether a weight is [in, out], as Paddle's are. That shows unless it is square."""
    if role is None or len(shape) != 2:
        return False
    hidden_dim_in_torch = 0 if role == "row" else 1
    return shape[hidden_dim_in_torch] != hidden


def _of_stacked_experts(name: str, shape: Shape, *, projection: str, hidden: int) -> TpSplit:
    # Dimension 0 counts the experts. Of the other two, the one that is not `hidden` is sharded.
    usual, other = (2, 1) if projection == "down" else (1, 2)
    dim = usual if shape[other] == hidden else other
    return _by_halves(name, shape, dim) if projection == "gate_up" else TpSplit(dim)


def _of_fused_qkv(name: str, shape: Shape, o_proj_shape: Shape | None) -> TpSplit:
    # The output projection takes what the queries give. Keys and values share the rest.
    queries = o_proj_shape[-1] if o_proj_shape else 0
    keys, remainder = divmod(shape[0] - queries, 2)
    if remainder or min(queries, keys) < 1:
        raise UnknownModelError(f"{name} {list(shape)} does not fit its layer's o_proj")
    return TpSplit(0, (queries, keys, keys))


def _by_halves(name: str, shape: Shape, dim: int) -> TpSplit:
    half, remainder = divmod(shape[dim], 2)
    if remainder:
        raise UnknownModelError(f"{name} {list(shape)} has no two halves")
    return TpSplit(dim, (half, half))
