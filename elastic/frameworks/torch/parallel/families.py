"""The plans that need not be written."""

from torch import nn

from elastic.frameworks.torch.training.pretrained import prefix_of, pretrained_in
from elastic.runtime.parallel.plan import Plan

NAMES = "transformers' LLaMA, Mistral, Mixtral and Qwen"
_KNOWN = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_IN_A_LAYER = {
    "self_attn": "attention",
    "self_attn.[qkv]_proj": "column",
    "self_attn.[qk]_norm": "headwise",
    "self_attn.o_proj": "row",
    "mlp.gate_proj": "column",
    "mlp.up_proj": "column",
    "mlp.down_proj": "row",
    "mlp.shared_expert.gate_proj": "column",
    "mlp.shared_expert.up_proj": "column",
    "mlp.shared_expert.down_proj": "row",
    "mlp.gate": "router",
    "mlp.experts": "experts",
    # transformers 4.57 has a module for each expert, and other names in Mixtral.
    "mlp.experts.*.gate_proj": "column",
    "mlp.experts.*.up_proj": "column",
    "mlp.experts.*.down_proj": "row",
    "block_sparse_moe.gate": "router",
    "block_sparse_moe.experts": "experts",
    "block_sparse_moe.experts.*.w[13]": "column",
    "block_sparse_moe.experts.*.w2": "row",
}


def known_plan(model: nn.Module) -> Plan | None:
    """Also for the user's own module around such a model."""
    if (inner := pretrained_in(model)) is None or inner.config.model_type not in _KNOWN:
        return None
    top, base = prefix_of(inner, model), prefix_of(inner.base_model, model)
    plan = {f"{base}layers.*.{name}": role for name, role in _IN_A_LAYER.items()}
    plan |= {f"{base}embed_tokens": "embedding", f"{base}layers.*": "layer", f"{base}norm": "last"}
    return plan | {f"{top}lm_head": "head", f"{top}score": "last"}


def likely_layers(model: nn.Module) -> Plan:
    """Good enough as units for FSDP2, to which a wrong guess costs only memory."""
    plan: dict[str, str] = {}
    for name, module in model.named_modules():
        is_inside = any(name.startswith(pattern[:-1]) for pattern in plan)
        if isinstance(module, nn.ModuleList | nn.Sequential) and not is_inside:
            plan[f"{name}.*".lstrip(".")] = "layer"
    return plan
