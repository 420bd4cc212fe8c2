"""Where each parameter goes: to which stages, and cut along which axes."""

from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from elastic.frameworks.torch.parallel import experts
from elastic.frameworks.torch.parallel.plan import Roles
from elastic.frameworks.torch.parallel.stages import stage_of
from elastic.mesh import Mesh
from elastic.runtime.errors import TrainingError
from elastic.runtime.spread import Spread
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split


@dataclass(eq=False)
class Placing:
    """A tied parameter has one, with several names."""

    original: Tensor
    number: int
    names: list[str] = field(default_factory=list)
    stages: set[int] = field(default_factory=set)
    # The dimension that tp cuts, and how many weights are fused along it.
    tp_cut: tuple[int, int] | None = None
    is_expert: bool = False
    # Whole on every rank of tp, each of which has only a term of its gradient.
    is_headwise: bool = False

    def spread(self, mesh: Mesh, fully_shards: bool) -> Spread:
        shape = tuple(self.original.shape)
        grid = Grid.of_stages(mesh, tuple(sorted(self.stages)), self.is_expert)
        axis, splits = grid.names.index, []
        if self.is_expert:
            splits.append(Split(axis("ep"), 0))
        if self.tp_cut:
            dim, parts = self.tp_cut
            splits.append(Split(axis("tp"), dim, (shape[dim] // parts,) * parts * (parts > 1)))
        # Ranks of tp get equal gradients, but averaging keeps them so on any device.
        copies = mesh.dp * mesh.sharding * mesh.sp
        copies *= 1 if self.tp_cut or self.is_headwise else mesh.tp
        spread = Spread(self.number, shape, Layout(grid, tuple(splits)), 1 / copies)
        if not (fully_shards and shape and (sharding := grid.size_of("sharding")) > 1):
            return spread
        layout = Layout(grid, (*splits, Split(axis("sharding"), 0)))
        # FSDP2 has already averaged over its own group.
        return replace(spread, layout=layout, scale=sharding / copies, is_fully_sharded=True)


def placings_of(
    model: nn.Module, roles: Roles, mesh: Mesh, stages: dict[str, int]
) -> list[Placing]:
    tp_cuts = _tp_cuts(roles) if mesh.tp > 1 else {}
    headwise = {it for role in roles["headwise"] for it in role.module.parameters()}
    of_experts = {it for role in roles["experts"] for it in role.module.parameters()}
    found: dict[Tensor, Placing] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(parameter) or type(parameter) is not nn.Parameter:
            raise TrainingError(
                f"{name} is a {type(parameter).__name__}. elastic.parallelize takes a model for "
                "one device, with plain parameters."
            )
        placing = found.setdefault(parameter, Placing(parameter, len(found)))
        if placing.names and placing.tp_cut != tp_cuts.get(name):
            raise TrainingError(
                f"{name} is tied to {placing.names[0]}, so tp must cut both alike. Give them the "
                "roles embedding and head, or neither a role."
            )
        stage = stage_of(name, stages)
        placing.names.append(name)
        placing.stages |= set(range(mesh.pp)) if stage is None else {stage}
        placing.tp_cut, placing.is_headwise = tp_cuts.get(name), parameter in headwise
        placing.is_expert = mesh.ep > 1 and parameter in of_experts
    return list(found.values())


def _tp_cuts(roles: Roles) -> dict[str, tuple[int, int]]:
    cuts = {f"{role.name}.weight": (1, 1) for role in roles["row"]}
    for name, _, parts in (*roles["column"], *roles["embedding"], *roles["head"]):
        cuts |= {f"{name}.weight": (0, parts), f"{name}.bias": (0, parts)}
    for name, _, _ in filter(experts.is_gated, roles["experts"]):
        cuts |= {f"{name}.gate_up_proj": (1, 2), f"{name}.down_proj": (2, 1)}
    return cuts
