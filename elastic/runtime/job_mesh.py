"""The mesh, as one rank of a running job sees it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from elastic.collectives.errors import AbortedError, CollectiveError
from elastic.collectives.group import Group, Op
from elastic.collectives.world import World
from elastic.runtime.backend import Backend
from elastic.runtime.data.sampler import derive_seed
from elastic.sharding.grid import Grid

# The purpose of the groups that reduce gradients. A bucket is sent as soon as it is full, which on
# one rank may be before a collective in the script's backward pass, and on another after it.
GRADIENTS = "gradients"
# The ranks along these hold one pipeline stage.
STAGE_AXES = ("dp", "sharding", "sp", "tp")
# The axes of the groups that are connected when the job starts. Checks use `host_group`.
_COMMON_AXES = ((), ("dp", "sharding"), ("pp",), ("sharding",), ("sp",), ("tp",), ("ep",))


class GroupSpec(NamedTuple):
    """The arguments of `World.group`. Sorted, they are in one order on all ranks."""

    ranks: tuple[int, ...]
    purpose: str
    name: str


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
        # Whether other data ranks wait for this one in backward, as FSDP2 also makes them.
        self.joins_data_ranks_in_backward = sizes.ep > 1
        # Whether a model calls `buckets.send_agreed` during backward.
        self.agrees_on_buckets = False
        # The groups that `connect_planned` has yet to connect, by who needs them.
        self._planned: dict[object, set[GroupSpec]] = {}
        if self.data_size == sizes.world_size:
            # A model that is only replicated is first seen in its first step.
            grid = Grid.of_mesh(sizes)
            self.plan_gradients(None, [(grid, grid.names)])

    @property
    def must_order_buckets(self) -> bool:
        """Whether a bucket could overtake another collective of the ranks that reduce it.

        Only a device's library minds that. On the host, groups run independently.
        """
        is_on_host = self.world.backend in ("grpc", "gloo")
        return not is_on_host and (self.joins_data_ranks_in_backward or self.sp > 1)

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

    def host_group(self, *axes: str) -> Group:
        """Returns the same ranks for shapes, flags and the like. See `World.host_group`."""
        return self.world.host_group(self.world.ranks_along(*axes), "+".join(axes) or "world")

    def reduce_on_host(self, values: Sequence[float], *axes: str, op: Op = "sum") -> list[float]:
        """All-reduces numbers over `host_group(*axes)`, in float64."""
        return reduce_numbers(self.host_group(*axes), values, op)

    def stage_pair(self, neighbour: int) -> Group:
        """Returns this rank and one beside it in its pipeline, the earlier stage first."""
        return self.world.group(sorted([self.rank, neighbour]), "pp")

    def abort(self, reason: str = "", kind: type[CollectiveError] = AbortedError) -> None:
        """Aborts all of this rank's groups together, ours and the framework's, from any thread."""
        # Ours stop in the background, so no abort has to end before the last has begun.
        self.world.abort(reason, kind)
        self.backend.abort()

    def process_group(self, *axes: str) -> Any:
        """Returns the same ranks for `torch.distributed`. All ranks ask, in the same order."""
        return self.backend.process_group(self.world.ranks_along(*axes), "+".join(axes) or "world")

    @cached_property
    def device_mesh(self) -> Any:
        """The framework's own mesh of dp, pp, sharding, sp and tp. Every rank must ask."""
        grid = Grid.of_mesh(self.sizes)
        return self.backend.device_mesh(grid, grid.names)

    def group_in(
        self, grid: Grid, axes: Sequence[str], name: str, purpose: str = ""
    ) -> Group | None:
        """Returns this rank's group along those axes of a grid, or None if it is alone there.

        All its members ask for it, and the next `connect_planned` connects it.
        """
        spec = self._spec_in(grid, axes, name=name, purpose=purpose)
        if spec is None:
            return None
        self._planned[spec] = {spec}
        return self.world.group(spec.ranks, spec.name, spec.purpose)

    def host_group_in(self, grid: Grid, axes: Sequence[str], name: str) -> Group | None:
        """Returns the ranks of `group_in` as a `host_group`."""
        spec = self._spec_in(grid, axes, name=name, purpose="")
        return self.world.host_group(spec.ranks, spec.name) if spec else None

    def _spec_in(
        self, grid: Grid, axes: Sequence[str], name: str, purpose: str
    ) -> GroupSpec | None:
        ranks = grid.through(self.rank, axes).ranks
        if len(ranks) == 1:
            return None
        over = "+".join(axis for axis in axes if grid.size_of(axis) > 1)
        return GroupSpec(ranks, purpose, f"{name} over {over}")

    # A communicator that was made during a step would wait for its members there, with other
    # collectives under way. NCCL may deadlock on that, or find no memory left.

    def connect(self) -> None:
        """Connects the groups of the axes, and the pipeline's pairs. Every rank calls it."""
        if self.world.backend == "grpc":
            return
        for axes in _COMMON_AXES:
            group_ranks = self.world.ranks_along(*axes)
            self._connect_shared(group_ranks, "+".join(axes) or "world")
        if self.ep > 1:
            experts = Grid.of_stages(self.sizes, (self.coordinates["pp"],), of_experts=True)
            self._connect_shared(
                experts.through(self.rank, ["sharding"]).ranks, "sharding of experts"
            )
        for neighbour in (self.previous_stage, self.next_stage):
            if neighbour is not None:
                self.stage_pair(neighbour).connect()

    def _connect_shared(self, ranks: Sequence[int], name: str) -> None:
        if len(ranks) > 1:
            self.backend.share_communicator(ranks, name)
            self.world.group(ranks, name).connect()

    def plan_gradients(self, owner: object, sums: Iterable[tuple[Grid, Sequence[str]]]) -> None:
        """Says over which axes of which grids a model will all-reduce, in place of what it said.

        The owner None stands for a model that has yet to be seen, until one is.
        """
        self._planned.pop(None, None)
        specs = (
            self._spec_in(grid, axes, name=GRADIENTS, purpose=GRADIENTS) for grid, axes in sums
        )
        self._planned[owner] = set(filter(None, specs))

    def connect_planned(self) -> None:
        """Connects the groups that models and optimizers have asked for. Every rank calls it."""
        specs = sorted({spec for owned in self._planned.values() for spec in owned})
        self._planned.clear()
        if self.world.backend != "grpc":
            for spec in specs:
                self.world.group(spec.ranks, spec.name, spec.purpose).connect()


def reduce_numbers(host_group: Group, values: Sequence[float], op: Op = "sum") -> list[float]:
    """All-reduces numbers in float64, without waiting for a device."""
    array = np.array(values, np.float64)
    if host_group.size > 1:
        host_group.all_reduce(array, op)
    totals: list[float] = array.tolist()
    return totals


def seed_on(mesh: JobMesh, seed: int) -> int:
    """Returns a micro-batch's seed for this rank.

    Ranks that compute other parts of one micro-batch must draw other random numbers.
    """
    return derive_seed(seed, mesh.coordinates["pp"], mesh.coordinates["sp"])
