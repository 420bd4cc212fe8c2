"""The part of a parameter that this rank's optimizer updates."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from elastic.frameworks.torch.tensors import local_of
from elastic.runtime.buckets import Bucket
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.order import derived
from elastic.runtime.spread import Spread
from elastic.sharding.box import Box
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout


class Piece:
    """All that this rank holds of it, a slice of that, or nothing."""

    def __init__(
        self, parameter: Tensor, spread: Spread, bucket: Bucket, index: int, mesh: JobMesh
    ) -> None:
        self.parameter, self.shape = parameter, spread.shape
        self._bucket, self._index = bucket, index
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
        self.has_master = bucket.kind.wide_dtype != parameter.dtype
        # Made at the first step, so that weights which are loaded before it are not missed.
        self.master: Tensor | None = None
        self._version_seen = -1
        # What stands for the parameter in the user's optimizer.
        self.holder = torch.nn.Parameter(self._first_holder())

    def share_of(self, like_parameter: Tensor) -> Tensor:
        """Not `detach`, which would share the parameter's count of changes."""
        local = local_of(like_parameter).data
        return local if self._slice is None else local.reshape(-1)[self._slice]

    def share_of_state(self, state: dict[str, Any]) -> dict[str, Any]:
        dtype = self.holder.dtype
        return {
            key: self.share_of(value).to(dtype, copy=True)
            if isinstance(value, Tensor) and key != "step" and value.shape == self.shape
            else value
            for key, value in state.items()
        }

    def prepare(self) -> None:
        """Before the step."""
        if self.is_owned:
            weights = self.share_of(self.parameter)
            version = self.parameter._version + local_of(self.parameter)._version
            self._hold(weights, self._gradient(), may_differ=version != self._version_seen)
            self._version_seen = version

    def finish(self) -> None:
        """After the step."""
        self.holder.grad = None
        if self.is_owned and self.has_master:
            self.share_of(self.parameter).copy_(self.holder)

    def take_master(self, master: Tensor | None) -> None:
        self.master, self._version_seen = master if self.has_master else None, -1

    def _first_holder(self) -> Tensor:
        share = self.share_of(self.parameter)
        return self._placeholder(share.shape) if self.has_master else share

    def _placeholder(self, shape: tuple[int, ...]) -> Tensor:
        dtype, device = self._bucket.kind.wide_dtype, self.parameter.device
        return torch.empty((), dtype=dtype, device=device).expand(shape)

    def _gradient(self) -> Tensor:
        flat: Tensor = self._bucket.gradient_of(self._index)
        return flat.view(self.share_of(self.parameter).shape)

    def _hold(self, weights: Tensor, gradient: Tensor, may_differ: bool) -> None:
        if self.has_master and self.master is None:
            self.master = weights.to(gradient.dtype)
        elif self.master is not None and may_differ:
            # A weight that is no longer its master, rounded, has been set by the script.
            is_kept = self.master.to(weights.dtype) == weights
            self.master = torch.where(is_kept, self.master, weights)
        self.holder.data = weights if self.master is None else self.master
        self.holder.grad = gradient


class GatheredPiece(Piece):
    """Of a parameter that the mesh cuts, for an optimizer that must see it whole.

    One of the ranks that hold its parts gathers them, takes the step, and hands them back.
    """

    def __init__(
        self, parameter: Tensor, spread: Spread, bucket: Bucket, index: int, mesh: JobMesh
    ) -> None:
        super().__init__(parameter, spread, bucket, index, mesh)
        grid, axes = self.layout.grid, spread.cut_axes
        self._group = mesh.group_in(grid, axes, "whole parameters") if self.is_owned else None
        holders = grid.through(mesh.rank, axes).ranks
        # By a hash, since like parameters come at regular distances.
        self._root = derived(spread.number) % len(holders)
        self.is_owned = self._group is not None and self._group.rank == self._root
        owned = holders if self.is_owned else ()
        self._shards = [
            spread.layout.shard_at(self.shape, spread.layout.grid.coordinates(r)) for r in owned
        ]
        self.layout = Layout(_own_part(grid, axes, mesh))

    def share_of_state(self, state: dict[str, Any]) -> dict[str, Any]:
        raise TrainingError(
            "the optimizer already has state for a parameter that the mesh cuts. Wrap it before "
            "its first step, and load its state afterwards."
        )

    def prepare(self) -> None:
        if self._group:
            weights = self._gathered(self.share_of(self.parameter))
            gradient = self._gathered(self._gradient())
            if weights is not None and gradient is not None:
                self._hold(weights, gradient, may_differ=True)

    def finish(self) -> None:
        if not self._group:
            return
        self.holder.grad, parts = None, self._parts(self.parameter.dtype)
        for in_part, in_whole in self._pairs(parts, self.holder.data):
            in_part.copy_(in_whole)
        self._group.scatter(self.share_of(self.parameter), parts, self._root)
        self.holder.data = self._first_holder()

    def _first_holder(self) -> Tensor:
        return self._placeholder(self.shape)

    def _gathered(self, local: Tensor) -> Tensor | None:
        assert self._group is not None
        self._group.gather(parts := self._parts(local.dtype), local, self._root)
        if not self.is_owned:
            return None
        whole = local.new_empty(self.shape)
        for in_part, in_whole in self._pairs(parts, whole):
            in_whole.copy_(in_part)
        return whole

    def _parts(self, dtype: torch.dtype) -> list[Tensor]:
        device = self.parameter.device
        return [torch.empty(shard.shape, dtype=dtype, device=device) for shard in self._shards]

    def _pairs(self, parts: list[Tensor], whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for part, shard in zip(parts, self._shards, strict=True):
            for box, offset, strides in shard.pieces:
                in_whole = whole[box.slices_in(Box.whole(self.shape))]
                yield part.as_strided(box.shape, strides, offset), in_whole


def _own_part(grid: Grid, axes: Sequence[str], mesh: JobMesh) -> Grid:
    """The ranks that are where this one is on those axes."""
    return grid.through(mesh.rank, [name for name in grid.names if name not in axes])
