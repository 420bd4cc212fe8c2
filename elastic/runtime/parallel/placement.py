"""Where each parameter goes: to which stages, and cut along which axes."""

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
    # The dimension that tp cuts, and how many weights are fused along it.
    tp_cut: tuple[int, int] | None = None
    is_expert: bool = False
    # Of a module with the role experts, also where the mesh has no ep.
    is_routed: bool = False
    # Of one expert among separate ones: the coordinate on ep of the ranks that have it.
    owner: int | None = None
    # Whole on every rank of tp, each of which has only a term of its gradient.
    is_headwise: bool = False

    def is_held(self, at: Mapping[str, int]) -> bool:
        return at["pp"] in self.stages and self.owner in (None, at["ep"])

    def spread(self, mesh: Mesh, fully_shards: bool = False) -> ParamSpec:
        shape = tuple(self.original.shape)
        grid = Grid.of_stages(mesh, tuple(sorted(self.stages)), self.is_expert)
        axis = grid.names.index
        splits = []
        if self.owner is not None:
            grid = grid.only(axis("ep"), self.owner)
        elif self.is_expert:
            splits.append(Split(axis("ep"), 0))
        if self.tp_cut:
            dim, parts = self.tp_cut
            splits.append(Split(axis("tp"), dim, (shape[dim] // parts,) * parts * (parts > 1)))
        # Ranks of tp get equal gradients, but averaging keeps them so on any device.
        copies = mesh.dp * mesh.sharding * mesh.sp
        copies *= 1 if self.tp_cut or self.is_headwise else mesh.tp
        spread = ParamSpec(self.number, shape, Layout(grid, tuple(splits)), 1 / copies)
        if not (fully_shards and shape and (sharding := grid.size_of("sharding")) > 1):
            return spread
        layout = Layout(grid, (*splits, Split(axis("sharding"), 0)))
        # FSDP2 has already averaged over its own group.
        return replace(spread, layout=layout, scale=sharding / copies, is_fully_sharded=True)


def placings_of(
    model: Module,
    roles: Roles,
    mesh: Mesh,
    stages: dict[str, int],
    tp_cuts: Mapping[str, tuple[int, int]],
) -> list[ParamPlacement]:
    """`tp_cuts` go by the names of parameters."""
    headwise = {it for role in roles["headwise"] for it in role.module.parameters()}
    of_experts = {it for role in roles["experts"] for it in role.module.parameters()}
    found: dict[Tensor, ParamPlacement] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        placing = found.setdefault(parameter, ParamPlacement(parameter, len(found)))
        if placing.names and placing.tp_cut != tp_cuts.get(name):
            raise TrainingError(
                f"{name} is tied to {placing.names[0]}, so tp must cut both alike. Give them the "
                "roles embedding and head, or neither a role."
            )
        stage = stage_of(name, stages)
        placing.names.append(name)
        placing.stages |= set(range(mesh.pp)) if stage is None else {stage}
        placing.tp_cut = tp_cuts.get(name)
        placing.is_headwise = parameter in headwise
        placing.is_routed = parameter in of_experts
        placing.is_expert = mesh.ep > 1 and parameter in of_experts
    return list(found.values())


def check_share_no_memory(addresses: Mapping[ParamPlacement, int], fully_shards: bool) -> None:
    """Two parameters on one piece of memory are tied in one process, and no longer once cut."""
    first_at: dict[int, ParamPlacement] = {}
    for placing, address in addresses.items():
        first = first_at.setdefault(address, placing)
        if first is placing or not address or 0 in placing.original.shape:
            continue
        is_cut = any(one.tp_cut or one.is_expert for one in (first, placing))
        is_trained = any(one.original.requires_grad for one in (first, placing))
        if is_trained and (fully_shards or is_cut or first.stages != placing.stages):
            raise TrainingError(
                f"{first.names[0]} and {placing.names[0]} are two parameters on the same memory, "
                "which they cannot keep on this mesh. Tie them by making them one, as in "
                "head.weight = embedding.weight."
            )
