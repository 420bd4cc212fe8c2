"""Refuses a Paddle model that does not fit the mesh."""

from math import gcd

from paddle import nn

from elastic.errors import TrainingError
from elastic.formatting import count, divisors
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.parallel import experts, heads, loss, plans, tensor
from elastic.mesh import Mesh
from elastic.runtime.parallel import validate
from elastic.runtime.parallel.plan import Role, Roles

_PLAIN = {"column": nn.Linear, "row": nn.Linear, "embedding": nn.Embedding}
# Settings of PaddleNLP's, with which the model itself needs all the heads or all the vocabulary.
_NEEDING_ALL = ("alibi", "use_fused_linear_cross_entropy")


def check_fit(roles: Roles, mesh: Mesh, *, has_plan: bool) -> None:
    """Raises a `TrainingError` unless each axis of the mesh can shard the model."""
    validate.check_roles(roles, mesh, None if has_plan else plans.FAMILY_NAMES)
    if mesh.tp > 1:
        _check_tensor(roles, mesh.tp)
    if mesh.sp > 1:
        validate.check_sequence(roles, mesh)
        for attention in roles["attention"]:
            _check_attention(attention, roles, mesh)
    if mesh.tp * mesh.sp > 1:
        _check_settings(roles)
    if mesh.pp > 1:
        validate.check_stages(roles, mesh.pp, embedding=nn.Embedding, framework="paddle")
    if mesh.ep > 1:
        validate.check_experts({experts.count_of(role) for role in roles["experts"]}, mesh.ep)


def _check_tensor(roles: Roles, tp: int) -> None:
    for role, plain in _PLAIN.items():
        for found in roles[role]:
            validate.check_plain(found, role, plain=plain, framework="paddle")
    sizes = {
        f"the {count(number, 'head')} of {attention.name}": number
        for attention in roles["attention"]
        for number in heads.counted(attention).values()
    }
    validate.check_divides(validate.tp_sizes(roles, tensor.features_of) | sizes, tp)
    for embedding in roles["embedding"]:
        validate.check_holds_its_weight(embedding, "embedding")
    for name, layer, _ in roles["embedding"]:
        validate.check_vocabulary(name, layer.weight.shape[0], tp)
        if _compat.renormalises(layer):
            raise TrainingError(validate.HAS_MAX_NORM.format(name))
    for head in roles["head"]:
        shapes = {name: weight.shape for name, weight in head.module.named_parameters()}
        if len(shapes.get("weight", ())) != 2 or shapes.keys() - {"weight", "bias"}:
            raise TrainingError(
                f"{head.name} has the role head, so it must have one matrix, weight, and at most "
                "a bias besides. Give elastic.parallelize a plan in which it has the role last."
            )
        validate.check_vocabulary(
            head.name, shapes["weight"][tensor.vocabulary_dim(head, roles)], tp
        )


def _check_attention(attention: Role, roles: Roles, mesh: Mesh) -> None:
    columns = heads.inside(attention, roles, "column")
    rows = heads.inside(attention, roles, "row")
    if not (columns and rows):
        raise TrainingError(
            f"{attention.name} has the role attention, so its projections need the roles column "
            "and row. sp exchanges tokens for heads there."
        )
    width = getattr(attention.module, "head_dim", None)
    counted = heads.counted(attention)
    sizes = [row.module.weight.shape[0] // (width or 1) for row in rows]
    if len(columns) == 1 or not width:
        # Otherwise a key-value head can go to several ranks.
        sizes += [column.weight.shape[1] // fused // (width or 1) for _, column, fused in columns]
    else:
        counted.pop(heads.KEYS, None)
    left = gcd(*sizes, *counted.values()) // mesh.tp
    if left % mesh.sp:
        after_tp = f" that tp={mesh.tp} leaves" if mesh.tp > 1 else ""
        raise TrainingError(
            f"sp={mesh.sp} does not divide the heads of {attention.name}"
            f"{after_tp}. Use sp={divisors(left)}."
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
