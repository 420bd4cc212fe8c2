"""The proxies through which a Paddle optimizer updates this rank's shard of each parameter."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.tensors import Sharded
from elastic.frameworks.paddle import _compat, arrays, views
from elastic.frameworks.paddle.optim import accumulators
from elastic.runtime.grad.buckets import Bucket, DType
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.param_shards import FullParamGather, ParamShard, replicated
from elastic.runtime.optim.probe import public_attributes
from elastic.sharding.box import Box

_Slices = tuple[slice, ...]
# The attribute that marks a proxy.
_IS_PROXY = "_elastic_is_proxy"


def is_proxy(tensor: Tensor) -> bool:
    """Returns whether the tensor stands for a shard in a `ShardedOptimizer`."""
    return hasattr(tensor, _IS_PROXY)


class PaddleParamShard(ParamShard):
    """A shard that this rank steps from its own weights and gradient."""

    def __init__(self, parameter: Tensor, *, bucket: Bucket, index: int, mesh: JobMesh) -> None:
        super().__init__(bucket.entries[index].spec, bucket, index, mesh)
        self.parameter = parameter
        self.has_master = bucket.wide_dtype != parameter.dtype
        # Made at the first step, so that weights which are loaded before it are not missed.
        self.master: Tensor | None = None
        self._master_to_load: Tensor | None = None
        shape = self._shard_shape()
        # Paddle's kernels skip an empty tensor, and this rank's powers of beta would fall behind.
        # So an empty shard steps one dummy element.
        self._is_empty = 0 in shape
        # What stands for the parameter in the user's optimizer, whose filters go by its name.
        self.proxy: Any = _compat.new_parameter(
            [1] if self._is_empty else shape, bucket.wide_dtype, name=parameter.name
        )
        setattr(self.proxy, _IS_PROXY, True)
        self._copy_attributes()

    def shard_of(self, like_parameter: Tensor) -> Tensor:
        """Returns a view of this rank's shard of a tensor that has the parameter's shape."""
        if self._slice is None:
            return views.shaped(like_parameter, like_parameter.shape)
        return views.part(like_parameter, self._slice.start, self._slice.stop)

    def copy_state(self, of_parameter: dict[str, Tensor], of_proxy: dict[str, Tensor]) -> None:
        """Fills the proxy's state from what the optimizer had for the whole parameter."""
        if self.has_master and MASTER_WEIGHT in of_parameter:
            self.master = self.shard_of(of_parameter[MASTER_WEIGHT]).clone()
        for key, target in of_proxy.items():
            source = of_parameter[key]
            if self._is_per_element(key, target):
                source = self.shard_of(source)
            if source.size:
                arrays.assign(target, source.astype(target.dtype))

    # The step

    def before_step(self) -> None:
        if self.is_owned:
            self._fill_proxy(self.shard_of(self.parameter), self._flat_gradient())

    def after_step(self) -> None:
        if not self.is_owned:
            return
        if not self._is_empty:
            weights = self.shard_of(self.parameter)
            if self.master is None:
                views.copy_back(weights, self.proxy)
            else:
                views.copy_back(self.master, self.proxy)
                arrays.assign(weights, self.master.astype(weights.dtype))
        self._clear_proxy_gradient()

    def _flat_gradient(self) -> Tensor:
        flat: Tensor = self._bucket.gradient_of(self._index)
        return flat

    def _fill_proxy(self, weights: Tensor, gradient: Tensor) -> None:
        if self.has_master:
            wide = weights.astype(gradient.dtype)
            if self.master is not None and not self._is_empty:
                # A weight that is no longer its master, rounded, has been set by the script.
                is_unchanged = self.master.astype(weights.dtype).astype(wide.dtype) == wide
                wide = paddle.where(is_unchanged, self.master, wide)
            self.master = wide
            weights = wide
        if self._is_empty:
            weights = paddle.zeros([1], gradient.dtype)
            gradient = paddle.zeros([1], gradient.dtype)
        self._copy_attributes()
        _compat.use_memory(self.proxy, of=weights)
        _compat.set_gradient(self.proxy, views.shaped(gradient, self.proxy.shape))
        # One that has been frozen may still have the zeros that `clear_grad` left.
        self.proxy.stop_gradient = self.parameter.stop_gradient

    def _clear_proxy_gradient(self) -> None:
        self.proxy.stop_gradient = False
        self.proxy.clear_gradient(False)

    def _copy_attributes(self) -> None:
        """Copies such as its rate, regularizer and `need_clip`, which a script may change later."""
        for name, value in public_attributes(self.parameter).items():
            if not name.startswith("main_grad"):
                vars(self.proxy)[name] = value

    def _shard_shape(self) -> list[int]:
        if self._slice is None:
            return list(self.parameter.shape)
        return [self._slice.stop - self._slice.start]

    # Saving and loading, as a `ParamSlot` of `state.py`

    def placed(self, key: str, tensor: Tensor) -> Sharded:
        """Says of one entry of the proxy's state which part of the whole it is."""
        if key == MASTER_WEIGHT or self._is_per_element(key, tensor):
            local = views.part(tensor, 0, 0) if self._is_empty else tensor
            return Sharded(local, self.shape, self.layout)
        return Sharded(tensor, tuple(tensor.shape), replicated(self.layout.grid))

    def kept_apart(self, is_loading: bool) -> dict[str, Tensor]:
        """Returns the master weights, of which the optimizer itself knows nothing."""
        master = self.master
        if is_loading and self.has_master:
            if master is None:
                master = paddle.empty(self._shard_shape(), self.proxy.dtype)
            self._master_to_load = master
        return {} if master is None else {MASTER_WEIGHT: master}

    def loaded(self, has_master: bool) -> None:
        """Keeps the master weights that were given out to be loaded, if the state had any."""
        self.master = self._master_to_load if has_master else None
        self._master_to_load = None

    def _is_per_element(self, key: str, state: Tensor) -> bool:
        return state.shape == self.proxy.shape and not accumulators.is_counter(key)


class GatheredParamShard(PaddleParamShard):
    """A sharded parameter that one rank gathers and steps whole. See `FullParamGather`."""

    def __init__(self, parameter: Tensor, *, bucket: Bucket, index: int, mesh: JobMesh) -> None:
        super().__init__(parameter, bucket=bucket, index=index, mesh=mesh)
        self._plan = FullParamGather(self, bucket.entries[index].spec, mesh)

    def copy_state(self, of_parameter: dict[str, Tensor], of_proxy: dict[str, Tensor]) -> None:
        raise FullParamGather.existing_state_error()

    def before_step(self) -> None:
        if self._plan.group:
            weights = self._gather(self.shard_of(self.parameter))
            gradient = self._gather(views.shaped(self._flat_gradient(), self.parameter.shape))
            if weights is not None and gradient is not None:
                self._fill_proxy(weights, gradient)

    def after_step(self) -> None:
        if not self._plan.group:
            return
        parts = self._empty_parts(self.proxy.dtype)
        for rank, in_part, in_whole in self._boxes():
            parts[rank][in_part] = self.proxy.detach()[in_whole]
        parts = [part.astype(self.parameter.dtype) for part in parts]
        self._plan.group.scatter(self.shard_of(self.parameter), parts, self._plan.root)
        if self.is_owned:
            if self.master is not None:
                views.copy_back(self.master, self.proxy)
            self._clear_proxy_gradient()
            _compat.free_memory(self.proxy)

    def _shard_shape(self) -> list[int]:
        return list(self.shape)

    def _gather(self, local: Tensor) -> Tensor | None:
        """Returns the whole tensor on the root, and None on the other ranks."""
        assert self._plan.group is not None
        parts = self._empty_parts(local.dtype)
        self._plan.group.gather(parts, local, self._plan.root)
        if not self.is_owned:
            return None
        whole = paddle.empty(self.shape, self.proxy.dtype)
        for rank, in_part, in_whole in self._boxes():
            whole[in_whole] = parts[rank].astype(whole.dtype)[in_part]
        return whole.astype(local.dtype)

    def _empty_parts(self, dtype: DType) -> list[Tensor]:
        return [paddle.empty(shard.shape, dtype) for shard in self._plan.shards]

    def _boxes(self) -> Iterator[tuple[int, _Slices, _Slices]]:
        """Yields for each box its rank in the group, and its place in that part and the whole."""
        for rank, shard in enumerate(self._plan.shards):
            for box, offset, _ in shard.pieces:
                corner = map(int, np.unravel_index(offset, shard.shape))
                sides = zip(corner, box.shape, strict=True)
                in_part = tuple(slice(start, start + length) for start, length in sides)
                yield rank, in_part, box.slices_in(Box.whole(self.shape))
