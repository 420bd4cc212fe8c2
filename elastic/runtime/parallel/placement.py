"""Decides which stages hold each parameter, and which axes shard it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.mesh import Mesh
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.parallel.plan import Module, Roles
from elastic.runtime.parallel.stages import stage_of
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split


class TpSplit(NamedTuple):
    """How tp shards a parameter."""

    dim: int
    # How many equal weights are fused along `dim`. Each is sharded by itself.
    fused: int = 1


@dataclass(eq=False)
class ParamPlacement:
    """Where one parameter goes. A tied parameter has one placement, with several names."""

    original: Tensor
    number: int
    names: list[str] = field(default_factory=list)
    stages: set[int] = field(default_factory=set)
    tp_split: TpSplit | None = None
    # Whether ep divides it, or gives it to only some ranks.
    is_expert: bool = False
    # Whether its module has the role experts, also where the mesh has no ep.
    is_routed: bool = False
    # For one expert of a list: the coordinate on ep of the ranks that have it.
    owner: int | None = None
    # Whether it is whole on every rank of tp, each of which has a partial sum of its gradient.
    is_headwise: bool = False

    def is_held(self, coordinates: Mapping[str, int]) -> bool:
        """Whether the rank at those coordinates has any of it."""
        return coordinates["pp"] in self.stages and self.owner in (None, coordinates["ep"])

    def spec(self, mesh: Mesh, use_fsdp: bool = False) -> ParamSpec:
        """Returns its layout, and the scale that makes its summed gradient a mean."""
        shape = tuple(self.original.shape)
        grid = Grid.of_stages(mesh, tuple(sorted(self.stages)), self.is_expert)
        axis = grid.names.index
        splits = []
        if self.owner is not None:
            grid = grid.at({axis("ep"): self.owner})
        elif self.is_expert:
            splits.append(Split(axis("ep"), 0))
        if self.tp_split:
            dim, fused = self.tp_split
            lengths = (shape[dim] // fused,) * fused if fused > 1 else ()
            splits.append(Split(axis("tp"), dim, lengths))
        replicas = mesh.dp * mesh.sharding * mesh.sp
        if not (self.tp_split or self.is_headwise):
            # Ranks of tp get equal gradients, but averaging keeps them so on any device.
            replicas *= mesh.tp
        if not (use_fsdp and shape and grid.size_of("sharding") > 1):
            return ParamSpec(self.number, shape, Layout(grid, tuple(splits)), scale=1 / replicas)
        layout = Layout(grid, (*splits, Split(axis("sharding"), 0)))
        # FSDP2 has already averaged over its own group.
        scale = grid.size_of("sharding") / replicas
        return ParamSpec(self.number, shape, layout, scale=scale, is_fully_sharded=True)


def place_parameters(
    model: Module,
    roles: Roles,
    mesh: Mesh,
    *,
    stages: dict[str, int],
    tp_splits: Mapping[str, TpSplit],
    owners: Mapping[Tensor, int],
) -> list[ParamPlacement]:
    """Returns a placement for each distinct parameter.

    `stages` go by the names of modules, and `tp_splits` by those of parameters.
    """
    headwise = _parameters_in(roles, "headwise")
    of_experts = _parameters_in(roles, "experts")
    placements: dict[Tensor, ParamPlacement] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        placement = placements.setdefault(parameter, ParamPlacement(parameter, len(placements)))
        if placement.names and placement.tp_split != tp_splits.get(name):
            raise TrainingError(
                f"{name} is tied to {placement.names[0]}, so tp must shard both alike. Give them "
                "the roles embedding and head, or neither a role."
            )
        stage = stage_of(name, stages)
        placement.names.append(name)
        placement.stages |= set(range(mesh.pp)) if stage is None else {stage}
        placement.tp_split = tp_splits.get(name)
        placement.is_headwise = parameter in headwise
        placement.is_routed = parameter in of_experts
        placement.is_expert = mesh.ep > 1 and parameter in of_experts
        placement.owner = owners.get(parameter)
    return list(placements.values())


def _parameters_in(roles: Roles, role: str) -> set[Tensor]:
    return {parameter for found in roles[role] for parameter in found.module.parameters()}


def check_share_no_memory(addresses: Mapping[ParamPlacement, int], use_fsdp: bool) -> None:
    """Refuses two parameters on the same memory, a tie that sharding would silently break."""
    first_at: dict[int, ParamPlacement] = {}
    for placement, address in addresses.items():
        first = first_at.setdefault(address, placement)
        if first is placement or not address or 0 in placement.original.shape:
            continue
        is_sharded = any(one.tp_split or one.is_expert for one in (first, placement))
        is_trained = any(one.original.requires_grad for one in (first, placement))
        if is_trained and (use_fsdp or is_sharded or first.stages != placement.stages):
            raise TrainingError(
                f"{first.names[0]} and {placement.names[0]} are two parameters on the same memory, "
                "which they cannot keep on this mesh. Tie them by making them one, as in "
                "head.weight = embedding.weight."
            )
