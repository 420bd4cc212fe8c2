"""The built-in plan, for any model with the layer names of PaddleNLP's LLaMA.

To cover another family, add its names to `_IN_A_LAYER`, and its sets of weights to `_ATTENTIONS` or
`_MLPS`, by which a model is recognized. Then extend `test_it_trains_as_in_one_process` in
tests/integration/paddle_jobs/parallel/test_paddlenlp.py.
"""

from paddle import nn

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.parallel import loss
from elastic.runtime.parallel.plan import Plan

FAMILY_NAMES = "models with the names of PaddleNLP's LLaMA"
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


def built_in_plan(model: nn.Layer) -> Plan | None:
    """Returns the plan of such a model, or of a user's layer around one."""
    named = dict(model.named_sublayers(include_self=True))
    decoders = [name for name, layer in named.items() if _is_decoder(layer)]
    if len(decoders) != 1:
        return None
    above = decoders[0].rpartition(".")[0]
    top = f"{above}." if above else ""
    base = f"{decoders[0]}." if decoders[0] else ""
    plan = {f"{base}layers.*.{name}": role for name, role in _IN_A_LAYER.items()}
    plan |= {f"{base}embed_tokens": "embedding", f"{base}layers.*": "layer", f"{base}norm": "last"}
    plan |= {f"{top}lm_head": "head", f"{top}score": "last"}
    # Another's forward pass may do more with the logits than hand them to the criterion.
    is_unchanged = not above and type(model).forward.__module__.startswith("paddlenlp.")
    if is_unchanged and loss.is_plain(named.get("criterion")):
        plan["criterion"] = "loss"
    return plan


def _is_decoder(layer: nn.Layer) -> bool:
    children = _compat.own_sublayers(layer)
    layers = children.get("layers")
    if not ({"embed_tokens", "norm"} <= children.keys() and isinstance(layers, nn.LayerList)):
        return False
    return len(layers) > 0 and all(map(_is_decoder_layer, layers))


def _is_decoder_layer(layer: nn.Layer) -> bool:
    """Whether it has the known names, and no unknown weight between its columns and its rows."""
    attention = getattr(layer, "self_attn", None)
    if not isinstance(attention, nn.Layer):
        return False
    projections = _children_with_weights(attention)
    if projections not in _ATTENTIONS:
        return False
    if "qkv_proj" in projections and not getattr(attention, "fuse_attention_qkv", False):
        return False
    mlps = [
        mlp for mlp in layer.sublayers() if _compat.own_sublayers(mlp).keys() & _IN_AN_MLP.keys()
    ]
    return all(_children_with_weights(mlp) in _MLPS for mlp in mlps)


def _children_with_weights(layer: nn.Layer) -> set[str]:
    return {name.partition(".")[0] for name, _ in layer.named_parameters(remove_duplicate=False)}
