"""The mesh, as one rank of a running job sees it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from elastic.collectives.group import Group
from elastic.collectives.world import World
from elastic.runtime.backend import Backend
from elastic.runtime.data.sampler import derive_seed
from elastic.sharding.grid import Grid


class JobMesh:
    """`job.mesh`: the sizes of the axes, this rank's coordinates, and its groups."""

    def __init__(self, world: World, backend: Backend) -> None:
        self.world = world
        self.backend = backend
        self.rank = world.rank
        sizes = world.mesh
        self.sizes = sizes
        self.dp = sizes.dp
        self.pp = sizes.pp
        self.sharding = sizes.sharding
        self.sp = sizes.sp
        self.tp = sizes.tp
        self.ep = sizes.ep
        self.coordinates = sizes.coordinates(world.rank)
        # Ranks with one data rank run the same micro-batches.
        self.data_rank = self.coordinates["dp"] * sizes.sharding + self.coordinates["sharding"]
        self.data_size = sizes.dp * sizes.sharding
        # Gradients are averaged over the data ranks, and multiplied by this. `forward_backward`
        # sets it to `data_size`, so that backward and its hooks see one process's values.
        self.gradient_factor = 1
        # The ranks beside this one in its pipeline.
        stages = sizes.group("pp", world.rank)
        stage = self.coordinates["pp"]
        self.previous_stage = stages[stage - 1] if stage > 0 else None
        self.next_stage = stages[stage + 1] if stage + 1 < len(stages) else None

    def __str__(self) -> str:
        return self.sizes.describe()

    def __repr__(self) -> str:
        return f"<mesh {self}, at rank {self.rank}>"

    def __deepcopy__(self, _: object) -> "JobMesh":
        # A copy of a model belongs to the same job.
        return self

    def group(self, *axes: str) -> Group:
        """Returns the ranks that differ from this one only on those axes; with none, all."""
        return self.world.along(*axes)

    def process_group(self, *axes: str) -> Any:
        """Returns the same ranks for `torch.distributed`. All ranks ask, in the same order."""
        return self.backend.process_group(self.world.ranks_along(*axes), "+".join(axes) or "world")

    @cached_property
    def device_mesh(self) -> Any:
        """The framework's own mesh of dp, pp, sharding, sp and tp. Every rank must ask."""
        grid = Grid.of_mesh(self.sizes)
        return self.backend.device_mesh(grid, grid.names)

    def group_in(self, grid: Grid, axes: Sequence[str], purpose: str) -> Group | None:
        """Returns this rank's group along those axes of a grid, or None if it is alone there."""
        ranks = grid.through(self.rank, axes).ranks
        if len(ranks) == 1:
            return None
        over = "+".join(axis for axis in axes if grid.size_of(axis) > 1)
        return self.world.group(ranks, f"{purpose} over {over}")


def seed_on(mesh: JobMesh, seed: int) -> int:
    """Returns a micro-batch's seed for this rank.

    Ranks that compute other parts of one micro-batch must draw other random numbers.
    """
    return derive_seed(seed, mesh.coordinates["pp"], mesh.coordinates["sp"])
