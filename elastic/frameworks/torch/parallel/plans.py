"""The built-in plans, for the families of `transformers` models.

To add a family:

1. Add an entry to `FAMILIES`, under the `model_type` of its config. If its modules have LLaMA's
   names, the entry is `Family("Name")`. Otherwise give it its own `layer`, `base` or `top`.
   docs/guides/parallelism.md explains the roles, and lists the families.
2. Add a tiny config to `FAMILIES` in tests/integration/torch_jobs/models.py, under the same key.
   `test_each_family` in test_meshes.py then trains it on several meshes, against one process:
   `pytest tests/integration/torch_jobs/test_meshes.py --long -k "each_family and KEY"`.
   List the key in `test_the_other_plans` too, which runs on every tested release.
3. `elastic-ckpt reshard` has no model, and knows families by their tensors' names. If those are
   new, add them to checkpoint/convert/tp_families.py.

Those tests are the only proof: a built-in plan is checked at run time only if the model has been
modified. To develop a plan, pass it as `plan=` first, and the check names the module that it gets
wrong.
"""

from typing import NamedTuple

from torch import nn

from elastic.frameworks.torch.training.pretrained import prefix_of, pretrained_in
from elastic.runtime.parallel.plan import Plan

_LLAMA_TOP = {"lm_head": "head", "score": "last"}
_LLAMA_BASE = {"embed_tokens": "embedding", "layers.*": "layer", "norm": "last"}
_LLAMA_LAYER = {
    "self_attn": "attention",
    "self_attn.[qkv]_proj": "column",
    # Qwen3 has these, and a script may add them to any family.
    "self_attn.[qk]_norm": "headwise",
    "self_attn.o_proj": "row",
    "mlp.gate_proj": "column",
    "mlp.up_proj": "column",
    "mlp.down_proj": "row",
}
_QWEN_EXPERTS = {
    "mlp.gate": "router",
    "mlp.experts": "experts",
    "mlp.shared_expert.gate_proj": "column",
    "mlp.shared_expert.up_proj": "column",
    "mlp.shared_expert.down_proj": "row",
    # transformers 4.57 has a module for each expert.
    "mlp.experts.*.gate_proj": "column",
    "mlp.experts.*.up_proj": "column",
    "mlp.experts.*.down_proj": "row",
}
_MIXTRAL_EXPERTS = {
    "mlp.gate": "router",
    "mlp.experts": "experts",
    # The names in transformers 4.57.
    "block_sparse_moe.gate": "router",
    "block_sparse_moe.experts": "experts",
    "block_sparse_moe.experts.*.w[13]": "column",
    "block_sparse_moe.experts.*.w2": "row",
}


class Family(NamedTuple):
    """The plan of one model family, in three levels. A pattern that matches nothing is ignored."""

    # As error messages name it.
    name: str
    # The modules within each layer.
    layer: Plan = _LLAMA_LAYER
    # The modules of the base model, such as `LlamaModel`.
    base: Plan = _LLAMA_BASE
    # The modules beside the base model, as in `LlamaForCausalLM`.
    top: Plan = _LLAMA_TOP


# By the `model_type` of the config.
FAMILIES = {
    "llama": Family("LLaMA"),
    "mistral": Family("Mistral"),
    "mixtral": Family("Mixtral", layer=_LLAMA_LAYER | _MIXTRAL_EXPERTS),
    "qwen2": Family("Qwen"),
    "qwen2_moe": Family("Qwen", layer=_LLAMA_LAYER | _QWEN_EXPERTS),
    "qwen3": Family("Qwen"),
    "qwen3_moe": Family("Qwen", layer=_LLAMA_LAYER | _QWEN_EXPERTS),
}


def family_names() -> str:
    """Returns how an error message names the models that need no plan."""
    *others, last = dict.fromkeys(family.name for family in FAMILIES.values())
    return f"transformers' {', '.join(others)} and {last}"


def built_in_plan(model: nn.Module) -> Plan | None:
    """Returns the plan of a known family's model, or of a user's module around one."""
    pretrained = pretrained_in(model)
    if pretrained is None or pretrained.config.model_type not in FAMILIES:
        return None
    family = FAMILIES[pretrained.config.model_type]
    base_prefix = prefix_of(pretrained.base_model, model)
    plan = _prefixed(base_prefix, family.base)
    for pattern, role in family.base.items():
        if role == "layer":
            plan |= _prefixed(f"{base_prefix}{pattern}.", family.layer)
    return plan | _prefixed(prefix_of(pretrained, model), family.top)


def guess_layers(model: nn.Module) -> Plan:
    """Takes the items of the outermost lists as layers. For FSDP2 a wrong guess costs memory."""
    plan: dict[str, str] = {}
    for name, module in model.named_modules():
        is_inside = any(name.startswith(pattern.removesuffix("*")) for pattern in plan)
        if isinstance(module, nn.ModuleList | nn.Sequential) and not is_inside:
            plan[f"{name}.*".lstrip(".")] = "layer"
    return plan


def _prefixed(prefix: str, plan: Plan) -> dict[str, str]:
    return {prefix + pattern: role for pattern, role in plan.items()}
