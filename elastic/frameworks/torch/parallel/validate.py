"""Refuses a torch model that does not fit the mesh."""

from torch import nn

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch.parallel import experts, plans, tensor
from elastic.frameworks.torch.training.pretrained import pretrained_in
from elastic.mesh import Mesh
from elastic.runtime.parallel import validate
from elastic.runtime.parallel.plan import Roles

# The class whose `forward` tp replaces, for each role.
_PLAIN: dict[str, type[nn.Module]] = {
    "column": nn.Linear,
    "row": nn.Linear,
    "embedding": nn.Embedding,
    "head": nn.Linear,
}


def check_fit(model: nn.Module, roles: Roles, mesh: Mesh, *, has_plan: bool) -> None:
    """Raises a `TrainingError` unless each axis of the mesh can shard the model."""
    is_sharded = mesh.tp * mesh.sp * mesh.pp * mesh.ep > 1
    if is_sharded and pretrained_in(model):
        problem = hugging_face.problem_with_sharding_models()
        if problem:
            raise TrainingError(problem)
    validate.check_roles(roles, mesh, None if has_plan else plans.family_names())
    if mesh.tp > 1:
        _check_tensor(roles, mesh.tp)
    if mesh.sp > 1:
        validate.check_sequence(roles, mesh)
    if mesh.pp * mesh.sp > 1:
        _check_routers(model, roles)
    if mesh.pp > 1:
        validate.check_stages(roles, mesh.pp, embedding=nn.Embedding, framework="torch")
    if mesh.ep > 1:
        validate.check_experts({experts.count_of(role) for role in roles["experts"]}, mesh.ep)


def _check_tensor(roles: Roles, tp: int) -> None:
    for role, plain in _PLAIN.items():
        for found in roles[role]:
            if not _is_known_variant(found.module, role):
                validate.check_plain(found, role, plain=plain, framework="torch")
    for role in ("embedding", "head"):
        for found in roles[role]:
            validate.check_holds_its_weight(found, role)
    sizes = validate.tp_sizes(roles, tensor.features_of)
    for name, module, _ in filter(experts.is_gated, roles["experts"]):
        width = module.get_parameter("down_proj").shape[2]
        sizes[f"the {width} features of {name}"] = width
    validate.check_divides(sizes, tp)
    for name, module, _ in (*roles["embedding"], *roles["head"]):
        validate.check_vocabulary(name, module.weight.shape[0], tp)
        if getattr(module, "max_norm", None) or getattr(module, "scale_grad_by_freq", False):
            raise TrainingError(validate.HAS_MAX_NORM.format(name))


def _is_known_variant(module: nn.Module, role: str) -> bool:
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
