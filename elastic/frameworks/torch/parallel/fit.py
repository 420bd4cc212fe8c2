"""Refusing a model that does not fit the mesh, with the sizes that would."""

from math import gcd
from typing import Any

from elastic.frameworks.torch.parallel import experts, families
from elastic.frameworks.torch.parallel.plan import Roles
from elastic.mesh import Mesh
from elastic.phrases import count, divisors, listed
from elastic.runtime.errors import TrainingError

_NEEDED = {"tp": ("column", "row", "embedding", "head"), "sp": ("attention",), "pp": ("layer",)}


def check_fit(roles: Roles, mesh: Mesh, has_plan: bool) -> None:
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
