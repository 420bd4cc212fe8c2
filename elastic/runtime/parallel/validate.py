"""Refuses a model that does not fit the mesh, and names the sizes that would."""

from collections.abc import Callable, Collection, Mapping, Sequence
from math import gcd
from typing import Any

from elastic.errors import TrainingError
from elastic.formatting import count, divisors, listed
from elastic.mesh import Mesh
from elastic.runtime.parallel.axis import ChunkSizes
from elastic.runtime.parallel.plan import Module, Role, Roles

HAS_MAX_NORM = (
    "{} has max_norm or scale_grad_by_freq, which tp cannot keep. Leave it out of the plan."
)
_ROLES_NEEDED = {
    "tp": ("column", "row", "embedding", "head"),
    "sp": ("attention",),
    "pp": ("layer",),
    "ep": ("experts",),
}


def check_roles(roles: Roles, mesh: Mesh, families: str | None) -> None:
    """Refuses an axis for which no module has a role.

    `families` names the models that need no plan, if this is none of them.
    """
    for axis, needed in _ROLES_NEEDED.items():
        size = getattr(mesh, axis)
        if size > 1 and not any(roles[role] for role in needed):
            fix = f"Leave {axis} out of the mesh, or give elastic.parallelize a plan with that role"
            known = f" Only {families} need none." if families else ""
            raise TrainingError(
                f"{axis}={size} needs a module with the role {' or '.join(needed)}, and the model "
                f"has none. {fix}.{known}"
            )


def check_stages(roles: Roles, pp: int, *, embedding: type, framework: str) -> None:
    """Refuses a model that cannot be divided into `pp` stages."""
    for name, module, _ in roles["embedding"]:
        if not isinstance(module, embedding):
            raise TrainingError(
                f"{name} is no {framework}.nn.Embedding, so pp cannot replace it with a stub. Give "
                "elastic.parallelize a plan in which it has no role."
            )
    layers = roles["layer"]
    if pp > len(layers):
        raise TrainingError(
            f"pp={pp} needs a layer for each stage, and the model has "
            f"{count(len(layers), 'layer')}. Use pp={len(layers)} or less."
        )
    if len(roles.distinct("layer")) < len(layers):
        raise TrainingError("one module serves as several layers, so pp cannot separate them.")


def check_experts(numbers: Collection[int], ep: int) -> None:
    """Refuses an `ep` that does not divide each layer's number of experts."""
    if gcd(*numbers) % ep:
        raise TrainingError(
            f"ep={ep} does not divide the {listed(sorted(numbers))} experts of a layer. "
            f"Use ep={divisors(gcd(*numbers))}."
        )


def check_capacity(capacity: object, roles: Roles, sp: int) -> None:
    """Refuses an `expert_capacity` that is invalid, or that would change the result."""
    if capacity is None:
        return
    if not (isinstance(capacity, int | float) and 0 < capacity < float("inf")):
        raise TrainingError(f"expert_capacity cannot be {capacity!r}. Use above 0, or None.")
    if not roles["experts"]:
        raise TrainingError("expert_capacity needs a model with experts. Leave it out.")
    if sp > 1:
        raise TrainingError(
            "with sp, an expert would count only this rank's tokens against expert_capacity, and "
            "drop others than one process does. Leave expert_capacity out, or sp out of the mesh."
        )


def check_plain(found: Role, role: str, *, plain: Any, framework: str) -> None:
    """Refuses a subclass with its own `forward`, since tp replaces that."""
    kind = type(found.module)
    if kind.forward is not plain.forward:
        raise TrainingError(
            f"{found.name} is a {kind.__module__}.{kind.__name__}, and the role {role} needs a "
            f"plain {framework}.nn.{plain.__name__}. Give elastic.parallelize a plan that names "
            "only plain ones, or leave tp out of the mesh."
        )


def check_holds_its_weight(found: Role, role: str) -> None:
    """Refuses a module whose weight or bias is computed."""
    if computed_weights(found.module):
        raise TrainingError(
            f"{found.name} computes its weight or bias, as under a parametrization, weight_norm or "
            f"pruning, so it cannot have the role {role}. Give elastic.parallelize a plan in "
            "which it has no role, or leave tp out of the mesh."
        )


def computed_weights(module: Module) -> set[str]:
    """Returns which of "weight" and "bias" are computed at each call, and are no parameters."""
    own = {name for name, _ in module.named_parameters()}
    # Reading one would compute it, which for `spectral_norm` takes a step of its iteration.
    return {
        key
        for key in {"weight", "bias"} - own
        if isinstance(getattr(type(module), key, None), property)
        or getattr(module, key, None) is not None
    }


def tp_sizes(roles: Roles, features_of: Callable[[Module], tuple[int, int]]) -> dict[str, int]:
    """Returns the sizes that tp must divide, by how a message names each.

    `features_of` gives a linear layer's input and output features.
    """
    if bool(roles["column"]) != bool(roles["row"]):
        raise TrainingError(
            "a column's output is sharded until a row joins it, so the plan needs both roles."
        )
    sizes = _heads(roles)
    for role, side in (("column", 1), ("row", 0)):
        for name, module, fused in roles[role]:
            width, rest = divmod(features_of(module)[side], fused)
            if rest:
                raise TrainingError(f"{name} has no {fused} equal parts. Change the plan.")
            sizes[f"the {width} features of {name}"] = width
    return sizes


def check_divides(sizes: Mapping[str, int], tp: int) -> None:
    """Refuses a `tp` that does not divide all the sizes."""
    for what, size in sizes.items():
        if size % tp:
            raise TrainingError(
                f"tp={tp} does not divide {what}. Use tp={divisors(gcd(*sizes.values()))}."
            )


def check_vocabulary(name: str, words: int, tp: int) -> None:
    """Refuses a vocabulary so small that a rank would have none of it."""
    if 0 in ChunkSizes(tp, rank=0).lengths(words):
        raise TrainingError(
            f"tp={tp} would leave a rank none of the {words} rows of {name}. Use a smaller "
            "tp, or leave that module out of the plan."
        )


def check_sequence(roles: Roles, mesh: Mesh) -> None:
    """Refuses a model whose layers or heads do not suit sp."""
    if not roles["layer"]:
        raise TrainingError(
            f"sp={mesh.sp} shards the sequence at the first layer. Plan the layers."
        )
    if len(roles.distinct("layer")) < len(roles["layer"]):
        raise TrainingError(
            "one module serves as several layers, so sp cannot tell which comes first. Leave sp "
            "out of the mesh."
        )
    for config in _configs(roles):
        heads = config.num_attention_heads // mesh.tp
        if heads % mesh.sp:
            left = f" that tp={mesh.tp} leaves" if mesh.tp > 1 else ""
            raise TrainingError(
                f"sp={mesh.sp} does not divide the {count(heads, 'attention head')}{left}. "
                f"Use sp={divisors(heads)}."
            )


def check_same_model(hashes: Sequence[int], where: str) -> None:
    """Refuses ranks that have built different models, given a hash of each rank's."""
    for rank, model_hash in enumerate(hashes):
        if model_hash != hashes[0]:
            raise TrainingError(
                f"ranks 0 and {rank} have built different models. All must build the same "
                f"one, {where}."
            )


def check_has_no_cache(keywords: dict[str, Any]) -> None:
    """Refuses a call with a key-value cache, under pp or sp."""
    if any(keywords.get(name) is not None for name in ("cache", "past_key_values")):
        raise TrainingError("pp and sp cannot generate from a cache. Pass use_cache=False.")


def _heads(roles: Roles) -> dict[str, int]:
    kinds = {"num_attention_heads": "attention head", "num_key_value_heads": "key-value head"}
    sizes = {}
    for config in _configs(roles):
        for key, kind in kinds.items():
            if number := getattr(config, key, None):
                sizes[f"the {count(number, kind)}"] = number
    return sizes


def _configs(roles: Roles) -> list[Any]:
    configs = (getattr(role.module, "config", None) for role in roles["attention"])
    return [config for config in configs if hasattr(config, "num_attention_heads")]
