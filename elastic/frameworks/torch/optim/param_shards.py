"""The part of a parameter that this rank's optimizer updates."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.sharded import FullParamGather, ParamShard, replicated
from elastic.sharding.box import Box
from elastic.sharding.grid import Grid


class TorchParamShard(ParamShard):
    def __init__(
        self, parameter: Tensor, spec: ParamSpec, bucket: Bucket, index: int, mesh: JobMesh
    ) -> None:
        super().__init__(spec, bucket, index, mesh)
        self.parameter = parameter
        self.has_master = bucket.kind.wide_dtype != parameter.dtype
        # Made at the first step, so that weights which are loaded before it are not missed.
        self.master: Tensor | None = None
        # What stands for the parameter in the user's optimizer.
        self.proxy = torch.nn.Parameter(self._first_holder())
        # An optimizer may go by marks on a parameter, such as one for no weight decay.
        marks = vars(parameter).items()
        vars(self.proxy).update({key: mark for key, mark in marks if not key.startswith("_")})

    def share_of(self, like_parameter: Tensor) -> Tensor:
        """Not `detach`, which would share the parameter's count of changes."""
        local = local_of(like_parameter).data
        return local if self._slice is None else local.reshape(-1)[self._slice]

    def share_of_state(self, state: dict[str, Any]) -> dict[str, Any]:
        dtype = self.proxy.dtype
        return {
            key: self.share_of(value).to(dtype, memory_format=torch.contiguous_format, copy=True)
            if isinstance(value, Tensor) and key != "step" and value.shape == self.shape
            else value
            for key, value in state.items()
        }

    def prepare(self) -> None:
        if self.is_owned:
            self._hold(self.share_of(self.parameter), self._gradient())

    def finish(self) -> None:
        self.proxy.grad = None
        if not self.is_owned:
            return
        weights = self.share_of(self.parameter)
        if self.proxy.data_ptr() != weights.data_ptr():
            weights.copy_(self.proxy)
        if not (self.has_master or weights.is_contiguous()):
            self.proxy.data = self._first_holder()

    def take_master(self, master: Tensor | None) -> None:
        self.master = master if self.has_master else None

    def _first_holder(self) -> Tensor:
        share = self.share_of(self.parameter)
        is_copied = self.has_master or not share.is_contiguous()
        return self._placeholder(share.shape) if is_copied else share

    def _placeholder(self, shape: tuple[int, ...]) -> Tensor:
        dtype = self._bucket.kind.wide_dtype
        device = self.parameter.device
        return torch.empty((), dtype=dtype, device=device).expand(shape)

    def _gradient(self) -> Tensor:
        flat: Tensor = self._bucket.gradient_of(self._index)
        return flat.view(self.share_of(self.parameter).shape)

    def _hold(self, weights: Tensor, gradient: Tensor) -> None:
        # As the gradient and the state are. A fused optimizer pairs elements by their addresses.
        weights = weights.contiguous()
        if self.has_master and self.master is None:
            self.master = weights.to(gradient.dtype)
        elif self.master is not None:
            # A weight that is no longer its master, rounded, has been set by the script. Only the
            # values can tell, since a change through `data` is not counted.
            is_kept = self.master.to(weights.dtype) == weights
            torch.where(is_kept, self.master, weights, out=self.master)
        self.proxy.data = weights if self.master is None else self.master
        self.proxy.grad = gradient


class OutsideParamShard:
    """A parameter outside the shards, such as a loss's temperature. All ranks step it whole."""

    master = None
    is_owned = True

    def __init__(self, parameter: Tensor, mesh: JobMesh) -> None:
        self.parameter = parameter
        self.proxy = parameter
        self.shape = tuple(parameter.shape)
        self.layout = replicated(Grid.of_mesh(mesh.sizes))

    def take_master(self, master: Tensor | None) -> None:
        """It has none."""


class GatheredParamShard(TorchParamShard):
    def __init__(
        self, parameter: Tensor, spec: ParamSpec, bucket: Bucket, index: int, mesh: JobMesh
    ) -> None:
        super().__init__(parameter, spec, bucket, index, mesh)
        gathering = FullParamGather(self, spec, mesh)
        self._group = gathering.group
        self._root = gathering.root
        self._shards = gathering.shards

    def share_of_state(self, state: dict[str, Any]) -> dict[str, Any]:
        raise FullParamGather.state_is_cut()

    def prepare(self) -> None:
        if self._group:
            weights = self._gathered(self.share_of(self.parameter))
            gradient = self._gathered(self._gradient())
            if weights is not None and gradient is not None:
                self._hold(weights, gradient)

    def finish(self) -> None:
        if not self._group:
            return
        self.proxy.grad, parts = None, self._parts(self.parameter.dtype)
        for in_part, in_whole in self._pairs(parts, self.proxy.data):
            in_part.copy_(in_whole)
        self._group.scatter(self.share_of(self.parameter), parts, self._root)
        self.proxy.data = self._first_holder()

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
