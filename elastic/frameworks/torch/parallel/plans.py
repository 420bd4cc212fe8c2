"""The plans that need not be written."""

from torch import nn

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch.parallel import experts, tensor
from elastic.frameworks.torch.training.pretrained import prefix_of, pretrained_in
from elastic.mesh import Mesh
from elastic.runtime.parallel import validate
from elastic.runtime.parallel.plan import Plan, Roles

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
    top = prefix_of(inner, model)
    base = prefix_of(inner.base_model, model)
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


# MERGED
# Refusing a torch model that does not fit the mesh.


_PLAIN: dict[str, type[nn.Module]] = {
    "column": nn.Linear,
    "row": nn.Linear,
    "embedding": nn.Embedding,
    "head": nn.Linear,
}


def check_fit(model: nn.Module, roles: Roles, mesh: Mesh, has_plan: bool) -> None:
    is_sharded = mesh.tp * mesh.sp * mesh.pp * mesh.ep > 1
    if (
        is_sharded
        and pretrained_in(model)
        and (problem := hugging_face.problem_with_cutting_models())
    ):
        raise TrainingError(problem)
    validate.check_roles(roles, mesh, None if has_plan else NAMES)
    if mesh.tp > 1:
        _check_tensor(roles, mesh.tp)
    if mesh.sp > 1:
        validate.check_sequence(roles, mesh)
    if mesh.pp * mesh.sp > 1:
        _check_routers(model, roles)
    if mesh.pp > 1:
        validate.check_stages(roles, mesh.pp, nn.Embedding, "torch")
    if mesh.ep > 1:
        validate.check_experts({experts.count_of(role) for role in roles["experts"]}, mesh.ep)


def _check_tensor(roles: Roles, tp: int) -> None:
    for role, plain in _PLAIN.items():
        for found in roles[role]:
            if not _is_like_plain(found.module, role):
                validate.check_plain(found, role, plain, "torch")
    for role in ("embedding", "head"):
        for found in roles[role]:
            validate.check_holds_its_weight(found, role)
    sizes = validate.features(roles, tensor.features_of)
    for name, module, _ in filter(experts.is_gated, roles["experts"]):
        width = module.get_parameter("down_proj").shape[2]
        sizes[f"the {width} features of {name}"] = width
    validate.check_divides(sizes, tp)
    for name, module, _ in (*roles["embedding"], *roles["head"]):
        validate.check_vocabulary(name, module.weight.shape[0], tp)
        if getattr(module, "max_norm", None) or getattr(module, "scale_grad_by_freq", False):
            raise TrainingError(validate.HAS_MAX_NORM.format(name))


def _is_like_plain(module: nn.Module, role: str) -> bool:
    if role in ("column", "row"):
        return tensor.is_transposed(module)
    return role == "embedding" and tensor.is_scaled_embedding(module)


def _check_routers(model: nn.Module, roles: Roles) -> None:
    inner = pretrained_in(model)
    is_wanted = hasattr(inner, "router_aux_loss_coef") and inner.config.output_router_logits
    if is_wanted and not (inner is model and roles["router"]):
        raise TrainingError(
            "with pp or sp, the routers' loss needs the transformers model itself, with nothing "
            "around it, and the role router. Or turn output_router_logits off."
        )
