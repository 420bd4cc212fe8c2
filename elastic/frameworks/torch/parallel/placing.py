"""Which dimensions of torch's parameters tp cuts."""

import torch
from torch import nn

from elastic.frameworks.torch.parallel import experts, tensor
from elastic.mesh import Mesh
from elastic.runtime.errors import TrainingError
from elastic.runtime.parallel import placing
from elastic.runtime.parallel.placing import Placing
from elastic.runtime.parallel.plan import Roles


def placings_of(
    model: nn.Module, roles: Roles, mesh: Mesh, stages: dict[str, int], fully_shards: bool
) -> list[Placing]:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(parameter) or type(parameter) is not nn.Parameter:
            raise TrainingError(
                f"{name} is a {type(parameter).__name__}. elastic.parallelize takes a model for "
                "one device, with plain parameters."
            )
    tp_cuts = _tp_cuts(roles) if mesh.tp > 1 else {}
    placings = placing.placings_of(model, roles, mesh, stages, tp_cuts)
    owners = experts.owners(roles, mesh.ep) if mesh.ep > 1 else {}
    for placed in placings:
        placed.owner = owners.get(placed.original)
    in_memory = [placed for placed in placings if placed.original.layout is torch.strided]
    addresses = {placed: placed.original.data_ptr() for placed in in_memory}
    placing.check_share_no_memory(addresses, fully_shards and mesh.sharding > 1)
    return placings


def _tp_cuts(roles: Roles) -> dict[str, tuple[int, int]]:
    cuts = {}
    for name, module, _ in roles["row"]:
        cuts[f"{name}.weight"] = 0 if tensor.is_transposed(module) else 1, 1
    for name, module, parts in (*roles["column"], *roles["embedding"], *roles["head"]):
        cuts[f"{name}.weight"] = 1 if tensor.is_transposed(module) else 0, parts
        cuts[f"{name}.bias"] = 0, parts
    for name, _, _ in filter(experts.is_gated, roles["experts"]):
        cuts |= {f"{name}.gate_up_proj": (1, 2), f"{name}.down_proj": (2, 1)}
    return cuts
