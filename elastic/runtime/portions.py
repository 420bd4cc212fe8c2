"""Which part of a parameter this rank's optimizer updates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from elastic.runtime.buckets import Bucket
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.order import derived
from elastic.runtime.spread import Spread
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout


class Portion:
    """All that this rank holds of it, a slice of that, or nothing."""

    def __init__(self, spread: Spread, bucket: Bucket, index: int, mesh: JobMesh) -> None:
        self.shape, self._bucket, self._index = spread.shape, bucket, index
        start, stop = (end - bucket.plan.starts[index] for end in bucket.owned(index))
        self._slice: slice | None = None
        # Of the holder, and of any state that has its shape.
        self.layout, self.is_owned = spread.layout, True
        if bucket.sharers and bucket.kind.is_whole:
            self.is_owned = start < stop
            self.layout = replace(self.layout, grid=_own_part(self.layout.grid, ["sharding"], mesh))
        elif bucket.sharers:
            self._slice = slice(start, stop) if start < stop else slice(0, 0)
            axis = self.layout.grid.names.index("sharding")
            flat = Flat(axis, bucket.plan.starts[index], bucket.plan.bounds[1])
            self.layout = replace(self.layout, flat=flat)

    def prepare(self) -> None:
        """Before the step."""
        raise NotImplementedError

    def finish(self) -> None:
        """After the step."""
        raise NotImplementedError


class Gathering:
    """For a parameter that the mesh cuts, and an optimizer that must see it whole.

    One of the ranks that hold its parts gathers them, takes the step, and hands them back.
    """

    def __init__(self, portion: Portion, spread: Spread, mesh: JobMesh) -> None:
        """The portion becomes that rank's alone."""
        grid, axes = portion.layout.grid, spread.cut_axes
        self.group = mesh.group_in(grid, axes, "whole parameters") if portion.is_owned else None
        holders = grid.through(mesh.rank, axes).ranks
        # By a hash, since like parameters come at regular distances.
        self.root = derived(spread.number) % len(holders)
        portion.is_owned = self.group is not None and self.group.rank == self.root
        portion.layout = Layout(_own_part(grid, axes, mesh))
        self.shards = [
            spread.layout.shard_at(spread.shape, spread.layout.grid.coordinates(rank))
            for rank in (holders if portion.is_owned else ())
        ]

    @staticmethod
    def state_is_cut() -> TrainingError:
        return TrainingError(
            "the optimizer already has state for a parameter that the mesh cuts. Wrap it before "
            "its first step, and load its state afterwards."
        )


@lru_cache(maxsize=64)
def replicated(grid: Grid) -> Layout:
    return Layout(grid)


def _own_part(grid: Grid, axes: Sequence[str], mesh: JobMesh) -> Grid:
    """The ranks that are where this one is on those axes."""
    return grid.through(mesh.rank, [name for name in grid.names if name not in axes])
