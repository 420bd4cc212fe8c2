"""Where each parameter goes: to which stages, and sharded along which axes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.mesh import Mesh
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.parallel.plan import Module, Roles
from elastic.runtime.parallel.stages import stage_of
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split


@dataclass(eq=False)
class ParamPlacement:
    """A tied parameter has one, with several names."""

    original: Tensor
    number: int
    names: list[str] = field(default_factory=list)
    stages: set[int] = field(default_factory=set)
    # The dimension that tp shards, and how many weights are fused along it.
    tp_split: tuple[int, int] | None = None
    is_expert: bool = False
    # Of a module with the role experts, also where the mesh has no ep.
    is_routed: bool = False
    # Of one expert among separate ones: the coordinate on ep of the ranks that have it.
    owner: int | None = None
    # Whole on every rank of tp, each of which has only a term of its gradient.
    is_headwise: bool = False

    def is_held(self, at: Mapping[str, int]) -> bool:
        return at["pp"] in self.stages and self.owner in (None, at["ep"])

    def spec(self, mesh: Mesh, use_fsdp: bool = False) -> ParamSpec:
        shape = tuple(self.original.shape)
        grid = Grid.of_stages(mesh, tuple(sorted(self.stages)), self.is_expert)
        axis = grid.names.index
        splits = []
        if self.owner is not None:
            grid = grid.only(axis("ep"), self.owner)
        elif self.is_expert:
            splits.append(Split(axis("ep"), 0))
        if self.tp_split:
            dim, parts = self.tp_split
            splits.append(Split(axis("tp"), dim, (shape[dim] // parts,) * parts * (parts > 1)))
        # Ranks of tp get equal gradients, but averaging keeps them so on any device.
        copies = mesh.dp * mesh.sharding * mesh.sp
        copies *= 1 if self.tp_split or self.is_headwise else mesh.tp
        spec = ParamSpec(self.number, shape, Layout(grid, tuple(splits)), 1 / copies)
        if not (use_fsdp and shape and (sharding := grid.size_of("sharding")) > 1):
            return spec
        layout = Layout(grid, (*splits, Split(axis("sharding"), 0)))
        # FSDP2 has already averaged over its own group.
        return replace(spec, layout=layout, scale=sharding / copies, is_fully_sharded=True)


def place_parameters(
    model: Module,
    roles: Roles,
    mesh: Mesh,
    stages: dict[str, int],
    tp_splits: Mapping[str, tuple[int, int]],
) -> list[ParamPlacement]:
    """`tp_splits` go by the names of parameters."""
    headwise = {it for role in roles["headwise"] for it in role.module.parameters()}
    of_experts = {it for role in roles["experts"] for it in role.module.parameters()}
    found: dict[Tensor, ParamPlacement] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        placement = found.setdefault(parameter, ParamPlacement(parameter, len(found)))
        if placement.names and placement.tp_split != tp_splits.get(name):
            raise TrainingError(
                f"{name} is tied to {placement.names[0]}, so tp must shard both alike. Give them the "
                "roles embedding and head, or neither a role."
            )
        stage = stage_of(name, stages)
        placement.names.append(name)
        placement.stages |= set(range(mesh.pp)) if stage is None else {stage}
        placement.tp_split = tp_splits.get(name)
        placement.is_headwise = parameter in headwise
        placement.is_routed = parameter in of_experts
        placement.is_expert = mesh.ep > 1 and parameter in of_experts
    return list(found.values())


def check_share_no_memory(addresses: Mapping[ParamPlacement, int], use_fsdp: bool) -> None:
    """Two parameters on one piece of memory are tied in one process, and no longer once sharded."""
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
