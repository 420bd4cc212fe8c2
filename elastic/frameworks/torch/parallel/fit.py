"""Refusing a model that does not fit the mesh, with the sizes that would."""

from math import gcd
from typing import Any

from torch import nn

from elastic.frameworks.torch.parallel import experts, families
from elastic.frameworks.torch.parallel.plan import Roles
from elastic.frameworks.torch.training.pretrained import pretrained_in
from elastic.mesh import Mesh
from elastic.phrases import count, divisors, listed
from elastic.runtime.errors import TrainingError

_NEEDED = {"tp": ("column", "row", "embedding", "head"), "sp": ("attention",), "pp": ("layer",)}
_PLAIN: dict[str, type[nn.Module]] = {
    "column": nn.Linear,
    "row": nn.Linear,
    "embedding": nn.Embedding,
    "head": nn.Linear,
}


def check_fit(model: nn.Module, roles: Roles, mesh: Mesh, has_plan: bool) -> None:
    for axis, needed in (_NEEDED | {"ep": ("experts",)}).items():
        if (size := getattr(mesh, axis)) > 1 and not any(roles[role] for role in needed):
            fix = f"Leave {axis} out of the mesh, or give elastic.parallelize a plan with that role"
            known = f" Only {families.NAMES} need none." * (not has_plan)
            raise TrainingError(
                f"{axis}={size} needs a module with the role {' or '.join(needed)}, and the model "
                f"has none. {fix}.{known}"
            )
    if mesh.tp > 1:
        _check_tensor(roles, mesh.tp)
    if mesh.sp > 1:
        _check_sequence(roles, mesh)
    if mesh.pp * mesh.sp > 1:
        _check_routers(model, roles)
    for name, module, _ in roles["embedding"] if mesh.pp > 1 else ():
        if not isinstance(module, nn.Embedding):
            raise TrainingError(
                f"{name} is no torch.nn.Embedding, so pp cannot stand in for it. Give "
                "elastic.parallelize a plan in which it has no role."
            )
    if mesh.pp > len(layers := roles["layer"]) > 0:
        raise TrainingError(
            f"pp={mesh.pp} needs a layer for each stage, and the model has "
            f"{count(len(layers), 'layer')}. Use pp={len(layers)} or less."
        )
    if mesh.pp > 1 and len({layer.module for layer in layers}) < len(layers):
        raise TrainingError("one module serves as several layers, so pp cannot part them.")
    if roles["experts"] and mesh.ep > 1:
        numbers = {experts.count_of(role) for role in roles["experts"]}
        if gcd(*numbers) % mesh.ep:
            raise TrainingError(
                f"ep={mesh.ep} does not divide the {listed(sorted(numbers))} experts of a layer. "
                f"Use ep={divisors(gcd(*numbers))}."
            )


def _check_tensor(roles: Roles, tp: int) -> None:
    for role, plain in _PLAIN.items():
        for name, module, _ in roles[role]:
            # A subclass may compute anything, and we replace that.
            if type(module).forward is not plain.forward or "weight" not in module._parameters:
                raise TrainingError(
                    f"{name} is a {type(module).__module__}.{type(module).__name__}, and the role "
                    f"{role} needs a plain torch.nn.{plain.__name__}. Give elastic.parallelize a "
                    "plan that names only plain ones, or leave tp out of the mesh."
                )
    if bool(roles["column"]) != bool(roles["row"]):
        raise TrainingError(
            "a column's output is cut until a row joins it, so the plan needs both roles."
        )
    sizes = _heads(roles)
    for role, dim in (("column", 0), ("row", 1)):
        for name, module, parts in roles[role]:
            width, rest = divmod(module.get_parameter("weight").shape[dim], parts)
            if rest:
                raise TrainingError(f"{name} has no {parts} equal parts. Change the plan.")
            sizes[f"the {width} features of {name}"] = width
    for name, module, _ in filter(experts.is_gated, roles["experts"]):
        width = module.get_parameter("down_proj").shape[2]
        sizes[f"the {width} features of {name}"] = width
    if odd := [what for what, size in sizes.items() if size % tp]:
        raise TrainingError(
            f"tp={tp} does not divide {odd[0]}. Use tp={divisors(gcd(*sizes.values()))}."
        )
    for name, module, _ in (*roles["embedding"], *roles["head"]):
        words = module.get_parameter("weight").shape[0]
        if -(-words // tp) * (tp - 1) >= words:
            raise TrainingError(
                f"tp={tp} would leave a rank none of the {words} rows of {name}. Use a smaller "
                "tp, or leave that module out of the plan."
            )
        if getattr(module, "max_norm", None) or getattr(module, "scale_grad_by_freq", False):
            raise TrainingError(
                f"{name} has max_norm or scale_grad_by_freq, which tp cannot keep. Leave it out "
                "of the plan."
            )


def _check_sequence(roles: Roles, mesh: Mesh) -> None:
    if not roles["layer"]:
        raise TrainingError(f"sp={mesh.sp} cuts the sequence at the first layer. Plan the layers.")
    for config in _configs(roles):
        if (heads := config.num_attention_heads // mesh.tp) % mesh.sp:
            left = f" that tp={mesh.tp} leaves" * (mesh.tp > 1)
            raise TrainingError(
                f"sp={mesh.sp} does not divide the {count(heads, 'attention head')}{left}. "
                f"Use sp={divisors(heads)}."
            )


def _check_routers(model: nn.Module, roles: Roles) -> None:
    inner = pretrained_in(model)
    is_wanted = hasattr(inner, "router_aux_loss_coef") and inner.config.output_router_logits
    if is_wanted and not (inner is model and roles["router"]):
        raise TrainingError(
            "with pp or sp, the routers' loss needs the transformers model itself, with nothing "
            "around it, and the role router. Or turn output_router_logits off."
        )


def _heads(roles: Roles) -> dict[str, int]:
    kinds = {"num_attention_heads": "attention head", "num_key_value_heads": "key-value head"}
    return {
        f"the {count(number, kind)}": number
        for config in _configs(roles)
        for key, kind in kinds.items()
        if (number := getattr(config, key, None))
    }


def _configs(roles: Roles) -> list[Any]:
    configs = (getattr(role.module, "config", None) for role in roles["attention"])
    return [config for config in configs if hasattr(config, "num_attention_heads")]
