"""The plan that need not be written: for a model with the names of PaddleNLP's LLaMA."""

from math import gcd
from typing import Any

from paddle import nn

from elastic.errors import TrainingError
from elastic.formatting import count, divisors
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.parallel import experts, heads, loss, tensor
from elastic.mesh import Mesh
from elastic.runtime.parallel import validate
from elastic.runtime.parallel.plan import Plan, Role, Roles

NAMES = "models with the names of PaddleNLP's LLaMA"
_ATTENTIONS = ({"q_proj", "k_proj", "v_proj", "o_proj"}, {"qkv_proj", "o_proj"})
_MLPS = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_fused_proj", "down_proj"})
_IN_AN_MLP = {
    "gate_proj": "column",
    "up_proj": "column",
    "gate_up_fused_proj": "column:2",
    "down_proj": "row",
}
_IN_A_LAYER = {
    "self_attn": "attention",
    "self_attn.[qkv]_proj": "column",
    # Its queries lie beside their keys and values, so it is sharded as one weight.
    "self_attn.qkv_proj": "column",
    "self_attn.o_proj": "row",
    "mlp.experts": "experts",
} | {
    f"{mlp}.{name}": role
    for mlp in ("mlp", "mlp.experts.*", "mlp.shared_expert")
    for name, role in _IN_AN_MLP.items()
}


def known_plan(model: nn.Layer) -> Plan | None:
    """Also for the user's own layer around such a model."""
    named = dict(model.named_sublayers(include_self=True))
    if len(found := [name for name, layer in named.items() if _is_decoder(layer)]) != 1:
        return None
    above = found[0].rpartition(".")[0]
    top, base = (f"{name}." * bool(name) for name in (above, found[0]))
    plan = {f"{base}layers.*.{name}": role for name, role in _IN_A_LAYER.items()}
    plan |= {f"{base}embed_tokens": "embedding", f"{base}layers.*": "layer", f"{base}norm": "last"}
    plan |= {f"{top}lm_head": "head", f"{top}score": "last"}
    # Another's forward pass may do more with the logits than hand them to the criterion.
    is_unchanged = not above and type(model).forward.__module__.startswith("paddlenlp.")
    if is_unchanged and loss.is_plain(named.get("criterion")):
        plan["criterion"] = "loss"
    return plan


def _is_decoder(layer: Any) -> bool:
    parts = _compat.own_sublayers(layer)
    if not (
        {"embed_tokens", "norm"} <= parts.keys() and isinstance(parts.get("layers"), nn.LayerList)
    ):
        return False
    return len(parts["layers"]) > 0 and all(map(_is_decoder_layer, parts["layers"]))


def _is_decoder_layer(layer: Any) -> bool:
    """With no weight that we do not know between its columns and its rows."""
    attention = getattr(layer, "self_attn", None)
    if not isinstance(attention, nn.Layer) or (parts := _weighted(attention)) not in _ATTENTIONS:
        return False
    mlps = (it for it in layer.sublayers() if _compat.own_sublayers(it).keys() & _IN_AN_MLP.keys())
    is_grouped = "qkv_proj" not in parts or getattr(attention, "fuse_attention_qkv", False)
    return is_grouped and all(_weighted(it) in _MLPS for it in mlps)


def _weighted(layer: nn.Layer) -> set[str]:
    return {name.partition(".")[0] for name, _ in layer.named_parameters(remove_duplicate=False)}


# MERGED
# Refusing a Paddle model that does not fit the mesh.


_PLAIN = {"column": nn.Linear, "row": nn.Linear, "embedding": nn.Embedding}
# Settings of PaddleNLP's, with which the model itself needs all the heads or all the vocabulary.
_NEEDING_ALL = ("alibi", "use_fused_linear_cross_entropy")


def check_fit(roles: Roles, mesh: Mesh, has_plan: bool) -> None:
    validate.check_roles(roles, mesh, None if has_plan else NAMES)
    if mesh.tp > 1:
        _check_tensor(roles, mesh.tp)
    if mesh.sp > 1:
        validate.check_sequence(roles, mesh)
        for attention in roles["attention"]:
            _check_attention(attention, roles, mesh)
    if mesh.tp * mesh.sp > 1:
        _check_settings(roles)
    if mesh.pp > 1:
        validate.check_stages(roles, mesh.pp, nn.Embedding, "paddle")
    if mesh.ep > 1:
        validate.check_experts({experts.count_of(role) for role in roles["experts"]}, mesh.ep)


def _check_tensor(roles: Roles, tp: int) -> None:
    for role, plain in _PLAIN.items():
        for found in roles[role]:
            validate.check_plain(found, role, plain, "paddle")
    sizes = {
        f"the {count(number, 'head')} of {attention.name}": number
        for attention in roles["attention"]
        for number in heads.counted(attention).values()
    }
    validate.check_divides(validate.features(roles, tensor.features_of) | sizes, tp)
    for embedding in roles["embedding"]:
        validate.check_holds_its_weight(embedding, "embedding")
    for name, layer, _ in roles["embedding"]:
        validate.check_vocabulary(name, layer.weight.shape[0], tp)
        if _compat.renormalises(layer):
            raise TrainingError(validate.HAS_MAX_NORM.format(name))
    for head in roles["head"]:
        shapes = {name: it.shape for name, it in head.module.named_parameters()}
        if len(shapes.get("weight", ())) != 2 or shapes.keys() - {"weight", "bias"}:
            raise TrainingError(
                f"{head.name} has the role head, so it must have one matrix, weight, and at most "
                "a bias besides. Give elastic.parallelize a plan in which it has the role last."
            )
        validate.check_vocabulary(
            head.name, shapes["weight"][tensor.vocabulary_dim(head, roles)], tp
        )


def _check_attention(attention: Role, roles: Roles, mesh: Mesh) -> None:
    columns, rows = (heads.inside(attention, roles, role) for role in ("column", "row"))
    if not (columns and rows):
        raise TrainingError(
            f"{attention.name} has the role attention, so its projections need the roles column "
            "and row. sp exchanges tokens for heads there."
        )
    width = getattr(attention.module, "head_dim", None)
    counted = heads.counted(attention)
    sizes = [it.module.weight.shape[0] // (width or 1) for it in rows]
    if len(columns) == 1 or not width:
        # Otherwise a key-value head can go to several ranks.
        sizes += [it.module.weight.shape[1] // it.parts // (width or 1) for it in columns]
    else:
        counted.pop(heads.KEYS, None)
    if (left := gcd(*sizes, *counted.values()) // mesh.tp) % mesh.sp:
        raise TrainingError(
            f"sp={mesh.sp} does not divide the heads of {attention.name}"
            f"{f' that tp={mesh.tp} leaves' * (mesh.tp > 1)}. Use sp={divisors(left)}."
        )


def _check_settings(roles: Roles) -> None:
    for _, layer, _ in roles["attention"]:
        for setting in _NEEDING_ALL:
            if getattr(getattr(layer, "config", None), setting, False):
                raise TrainingError(
                    f"tp and sp cannot shard a model with {setting}. Turn it off in the config, or "
                    "leave them out of the mesh."
                )
    for name, criterion, _ in roles["loss"]:
        if not loss.is_plain(criterion):
            raise TrainingError(
                f"{name} has the role loss, so it must be a paddle.nn.CrossEntropyLoss with no "
                "setting but ignore_index. Leave it out of the plan."
            )
