"""How one parameter, and its gradient, lie on the mesh."""

from collections.abc import Container
from dataclasses import dataclass
from math import prod

from elastic.sharding.box import Shape
from elastic.sharding.layout import Layout


@dataclass(frozen=True)
class ParamSpec:
    # Its place in the whole model, whichever pipeline stage holds it.
    number: int
    shape: Shape
    # On a grid of all the ranks that hold any of it.
    layout: Layout
    # The gradient is the sum over the replicas, times this. None if a wrapper has seen to that.
    scale: float | None
    # Whether FSDP has cut it, and so hands over its gradient only when backward has ended.
    is_fully_sharded: bool = False

    @property
    def summed_axes(self) -> tuple[str, ...]:
        names = self.layout.grid.names
        return () if self.scale is None else tuple(names[a] for a in self.layout.replica_axes)

    @property
    def sharded_axes(self) -> tuple[str, ...]:
        names = self.layout.grid.names
        return tuple(names[axis] for axis in sorted(split.axis for split in self.layout.splits))

    @property
    def is_sharded(self) -> bool:
        return any(self.layout.grid.size_of(axis) > 1 for axis in self.sharded_axes)

    @property
    def is_one_expert(self) -> bool:
        """Whether ep leaves all of it to some ranks, as for an expert that is its own module."""
        grid = self.layout.grid
        return "ep" in grid.names and grid.size_of("ep") == 1

    @property
    def stages(self) -> int:
        """How many pipeline stages hold it."""
        return self.layout.grid.size_of("pp")

    def is_first_replica(self, rank: int, besides: Container[str] = ()) -> bool:
        """Among the ranks of its stage that hold the same elements, leaving out those axes."""
        grid = self.layout.grid
        at = grid.coordinates(rank)
        replicas = {grid.names[axis]: at[axis] for axis in self.layout.replica_axes}
        return not any(replicas[axis] for axis in replicas if axis != "pp" and axis not in besides)

    @property
    def room(self) -> int:
        """The most elements that a rank holds. Buffers leave that much, so that all are alike."""
        return prod(self.layout.shard_at(self.shape, [0] * len(self.layout.grid.shape)).shape)
