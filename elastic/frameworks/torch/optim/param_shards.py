"""The proxies through which a torch optimizer updates this rank's shard of each parameter."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.param_shards import FullParamGather, ParamShard, replicated
from elastic.runtime.optim.probe import public_attributes
from elastic.sharding.box import Box
from elastic.sharding.grid import Grid


class TorchParamShard(ParamShard):
    """A shard that this rank steps from its own weights and gradient."""

    def __init__(self, parameter: Tensor, *, bucket: Bucket, index: int, mesh: JobMesh) -> None:
        super().__init__(bucket.entries[index].spec, bucket, index, mesh)
        self.parameter = parameter
        self.has_master = bucket.wide_dtype != parameter.dtype
        # Made at the first step, so that weights which are loaded before it are not missed.
        self.master: Tensor | None = None
        # What stands for the parameter in the user's optimizer.
        self.proxy = torch.nn.Parameter(self._idle_data())
        vars(self.proxy).update(public_attributes(parameter))

    def shard_of(self, like_parameter: Tensor) -> Tensor:
        """Returns this rank's shard of a tensor that has the parameter's shape and layout."""
        # Not `detach`, which would share the parameter's version.
        local = local_of(like_parameter).data
        return local if self._slice is None else local.reshape(-1)[self._slice]

    def shard_of_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Returns this rank's shard of what an optimizer had for the whole parameter."""
        sharded = dict(state)
        for key, value in state.items():
            if isinstance(value, Tensor) and key != "step" and value.shape == self.shape:
                sharded[key] = self.shard_of(value).to(
                    self.proxy.dtype, memory_format=torch.contiguous_format, copy=True
                )
        return sharded

    def before_step(self) -> None:
        if self.is_owned:
            self._fill_proxy(self.shard_of(self.parameter), self._gradient())

    def after_step(self) -> None:
        self.proxy.grad = None
        if not self.is_owned:
            return
        weights = self.shard_of(self.parameter)
        if self.proxy.data_ptr() != weights.data_ptr():
            weights.copy_(self.proxy)
        if not (self.has_master or weights.is_contiguous()):
            # Frees the contiguous copy.
            self.proxy.data = self._idle_data()

    def set_master(self, master: Tensor | None) -> None:
        """Takes the master weights from a saved state."""
        self.master = master if self.has_master else None

    def _idle_data(self) -> Tensor:
        """Returns the proxy's data for between steps, which takes no memory of its own."""
        weights = self.shard_of(self.parameter)
        is_copied = self.has_master or not weights.is_contiguous()
        return self._shape_only(weights.shape) if is_copied else weights

    def _shape_only(self, shape: tuple[int, ...]) -> Tensor:
        one = torch.empty((), dtype=self._bucket.wide_dtype, device=self.parameter.device)
        return one.expand(shape)

    def _gradient(self) -> Tensor:
        flat: Tensor = self._bucket.gradient_of(self._index)
        return flat.view(self.shard_of(self.parameter).shape)

    def _fill_proxy(self, weights: Tensor, gradient: Tensor) -> None:
        # As the gradient and the state are. A fused optimizer pairs elements by their addresses.
        weights = weights.contiguous()
        if self.has_master and self.master is None:
            self.master = weights.to(gradient.dtype)
        elif self.master is not None:
            # A weight that is no longer its master, rounded, has been set by the script. Only the
            # values can tell, since a change through `data` is not counted.
            is_unchanged = self.master.to(weights.dtype) == weights
            torch.where(is_unchanged, self.master, weights, out=self.master)
        self.proxy.data = weights if self.master is None else self.master
        self.proxy.grad = gradient


class GatheredParamShard(TorchParamShard):
    """A sharded parameter that one rank gathers and steps whole. See `FullParamGather`."""

    def __init__(self, parameter: Tensor, *, bucket: Bucket, index: int, mesh: JobMesh) -> None:
        super().__init__(parameter, bucket=bucket, index=index, mesh=mesh)
        self._plan = FullParamGather(self, bucket.entries[index].spec, mesh)

    def shard_of_state(self, state: dict[str, Any]) -> dict[str, Any]:
        raise FullParamGather.existing_state_error()

    def before_step(self) -> None:
        if self._plan.group:
            weights = self._gather(self.shard_of(self.parameter))
            gradient = self._gather(self._gradient())
            if weights is not None and gradient is not None:
                self._fill_proxy(weights, gradient)

    def after_step(self) -> None:
        if not self._plan.group:
            return
        self.proxy.grad = None
        parts = self._empty_parts(self.parameter.dtype)
        for in_part, in_whole in self._matching_views(parts, self.proxy.data):
            in_part.copy_(in_whole)
        self._plan.group.scatter(self.shard_of(self.parameter), parts, self._plan.root)
        self.proxy.data = self._idle_data()

    def _idle_data(self) -> Tensor:
        return self._shape_only(self.shape)

    def _gather(self, local: Tensor) -> Tensor | None:
        """Returns the whole tensor on the root, and None on the other ranks."""
        assert self._plan.group is not None
        parts = self._empty_parts(local.dtype)
        self._plan.group.gather(parts, local, self._plan.root)
        if not self.is_owned:
            return None
        whole = local.new_empty(self.shape)
        for in_part, in_whole in self._matching_views(parts, whole):
            in_whole.copy_(in_part)
        return whole

    def _empty_parts(self, dtype: torch.dtype) -> list[Tensor]:
        device = self.parameter.device
        return [torch.empty(shard.shape, dtype=dtype, device=device) for shard in self._plan.shards]

    def _matching_views(
        self, parts: list[Tensor], whole: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each box of each rank's part, as a view of that part and a view of the whole."""
        for part, shard in zip(parts, self._plan.shards, strict=True):
            for box, offset, strides in shard.pieces:
                in_whole = whole[box.slices_in(Box.whole(self.shape))]
                yield part.as_strided(box.shape, strides, offset), in_whole


class UnshardedParam:
    """Describes a parameter that all ranks step whole as if it were a shard, for saving."""

    master = None
    is_owned = True

    def __init__(self, parameter: Tensor, mesh: JobMesh) -> None:
        self.parameter = parameter
        self.proxy = parameter
        self.shape = tuple(parameter.shape)
        self.layout = replicated(Grid.of_mesh(mesh.sizes))

    def set_master(self, master: Tensor | None) -> None:
        """Does nothing, since it has no master weights."""
