"""The plan that need not be written: for a model with the names of PaddleNLP's LLaMA."""

from typing import Any

from paddle import nn

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.parallel import loss
from elastic.runtime.parallel.plan import Plan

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
    # Its queries lie beside their keys and values, so it is cut as one weight.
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
