"""Describes how one parameter, and its gradient, lie on the mesh."""

from collections.abc import Container
from dataclasses import dataclass
from math import prod

from elastic.sharding.box import Shape
from elastic.sharding.layout import Layout


@dataclass(frozen=True)
class ParamSpec:
    """Says which ranks hold which elements of a parameter, and how its gradient is reduced."""

    # Its place among the whole model's parameters, whichever pipeline stage holds it.
    number: int
    shape: Shape
    # On a grid of all the ranks that hold any of it.
    layout: Layout
    # The gradient is the sum over the replicas, times this. None if the script's own wrapper, such
    # as FSDP2, reduces it.
    scale: float | None
    # Whether FSDP2 shards it, and so hands over its gradient only when backward has ended.
    is_fully_sharded: bool = False

    @property
    def summed_axes(self) -> tuple[str, ...]:
        """The mesh axes over which we sum its gradient."""
        if self.scale is None:
            return ()
        names = self.layout.grid.names
        return tuple(names[axis] for axis in self.layout.replica_axes)

    @property
    def sharded_axes(self) -> tuple[str, ...]:
        """The mesh axes over which its elements are split."""
        names = self.layout.grid.names
        return tuple(names[axis] for axis in sorted(split.axis for split in self.layout.splits))

    @property
    def is_sharded(self) -> bool:
        """Whether tp, ep or FSDP2 leave a rank only some of its elements."""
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

    @property
    def max_local_size(self) -> int:
        """The most elements that a rank holds. Buckets leave that much, so that all are alike."""
        first_rank = [0] * len(self.layout.grid.shape)
        return prod(self.layout.shard_at(self.shape, first_rank).shape)

    def is_first_replica(self, rank: int, besides: Container[str] = ()) -> bool:
        """Returns whether the rank is the first of its stage to hold its elements.

        Ranks that differ on the axes in `besides` do not count as replicas.
        """
        grid = self.layout.grid
        coordinates = grid.coordinates(rank)
        return all(
            coordinates[axis] == 0
            for axis in self.layout.replica_axes
            if grid.names[axis] != "pp" and grid.names[axis] not in besides
        )
