"""Says which part of a parameter this rank's `ShardedOptimizer` updates.

The user's optimizer never sees the model's parameter while it steps. It steps a *proxy*: a
parameter that holds this rank's shard, or for 16-bit weights a float32 master copy of that.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from elastic.errors import TrainingError
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout


class ParamShard:
    """All that this rank holds of a parameter, a flat slice of that, or nothing."""

    def __init__(self, spec: ParamSpec, bucket: Bucket, index: int, mesh: JobMesh) -> None:
        """`index` is that of the parameter's entry in the bucket."""
        # Of the whole parameter.
        self.shape = spec.shape
        # Of the proxy, and of any optimizer state that has its shape.
        self.layout = spec.layout
        # False if another rank updates all of it.
        self.is_owned = True
        self._bucket = bucket
        self._index = index
        # Of the flattened local parameter. None for all of it, in its own shape.
        self._slice: slice | None = None
        if not bucket.shard_group:
            return

        grid = spec.layout.grid
        offset = bucket.plan.starts[index]
        start, stop = bucket.owned(index)
        if bucket.is_whole:
            self.is_owned = start < stop
            self.layout = replace(spec.layout, grid=_subgrid(grid, ["sharding"], mesh))
        else:
            self._slice = slice(start - offset, stop - offset) if start < stop else slice(0, 0)
            flat = Flat(grid.names.index("sharding"), offset, bucket.plan.bounds[1])
            self.layout = replace(spec.layout, flat=flat)

    def before_step(self) -> None:
        """Gives the proxy the shard's weights and gradient."""
        raise NotImplementedError

    def after_step(self) -> None:
        """Copies the proxy's new weights to the parameter, unless they share their memory."""
        raise NotImplementedError


class FullParamGather:
    """Plans the step of a sharded parameter whose optimizer must see it whole, as Muon does.

    One of the ranks that hold its shards, the root, gathers them, steps, and scatters the result.
    """

    def __init__(self, shard: ParamShard, spec: ParamSpec, mesh: JobMesh) -> None:
        """Changes `shard`, so that the root alone owns it."""
        grid = shard.layout.grid
        axes = spec.sharded_axes
        # None if the parameter falls to other ranks of the `sharding` axis.
        self.group = mesh.group_in(grid, axes, "whole parameters") if shard.is_owned else None
        ranks = grid.through(mesh.rank, axes).ranks
        # By a hash, since like parameters come at regular distances.
        self.root = derive_seed(spec.number) % len(ranks)
        shard.is_owned = self.group is not None and self.group.rank == self.root
        shard.layout = Layout(_subgrid(grid, axes, mesh))
        # On the root, which elements each rank of the group holds.
        self.shards = [
            spec.layout.shard_at(spec.shape, spec.layout.grid.coordinates(rank))
            for rank in (ranks if shard.is_owned else ())
        ]

    @staticmethod
    def existing_state_error() -> TrainingError:
        """Returns the error for an optimizer that has already stepped the shards."""
        return TrainingError(
            "the optimizer already has state for a parameter that the mesh shards. Wrap it "
            "before its first step, and load its state afterwards."
        )


@lru_cache(maxsize=64)
def replicated(grid: Grid) -> Layout:
    """Returns the layout of a tensor that every rank of the grid has whole."""
    return Layout(grid)


def _subgrid(grid: Grid, fixed_axes: Sequence[str], mesh: JobMesh) -> Grid:
    """Returns the ranks that are where this one is on those axes."""
    return grid.through(mesh.rank, [name for name in grid.names if name not in fixed_axes])
