"""The part of a parameter that this rank's optimizer updates."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.tensors import Sharded
from elastic.frameworks.paddle import _compat, arrays, views
from elastic.frameworks.paddle.optim import accumulators
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.sharded import FullParamGather, ParamShard, replicated
from elastic.sharding.box import Box

_Slices = tuple[slice, ...]
_HOLDER = "_elastic_is_holder"


def is_proxy(tensor: Tensor) -> bool:
    return hasattr(tensor, _HOLDER)


class PaddleParamShard(ParamShard):
    def __init__(
        self, parameter: Tensor, spec: ParamSpec, bucket: Bucket, index: int, mesh: JobMesh
    ) -> None:
        super().__init__(spec, bucket, index, mesh)
        self.parameter = parameter
        self.has_master = bucket.kind.wide_dtype != parameter.dtype
        # Made at the first step, so that weights which are loaded before it are not missed.
        self.master: Tensor | None = None
        self._master_to_load: Tensor | None = None
        shape = self._shape_of_share()
        # Paddle's kernels skip an empty tensor, and this rank's powers of beta would fall behind.
        self._is_empty = 0 in shape
        # What stands for the parameter in the user's optimizer, whose filters go by its name.
        self.proxy: Any = _compat.new_parameter(
            [1] if self._is_empty else shape, bucket.kind.wide_dtype, name=parameter.name
        )
        setattr(self.proxy, _HOLDER, True)
        self._copy_marks()

    def share_of(self, like_parameter: Tensor) -> Tensor:
        if self._slice is None:
            return views.shaped(like_parameter, like_parameter.shape)
        return views.part(like_parameter, self._slice.start, self._slice.stop)

    def gradient(self) -> Tensor:
        """Flat, and once it is reduced."""
        flat: Tensor = self._bucket.gradient_of(self._index)
        return flat

    def take_state(self, earlier: dict[str, Tensor], own: dict[str, Tensor]) -> None:
        """Keeps its share of what the optimizer had for the whole parameter."""
        if self.has_master and MASTER_WEIGHT in earlier:
            self.master = self.share_of(earlier[MASTER_WEIGHT]).clone()
        for key, target in own.items():
            source = self.share_of(earlier[key]) if self._follows(key, target) else earlier[key]
            if source.size:
                arrays.assign(target, source.astype(target.dtype))

    def prepare(self) -> None:
        if self.is_owned:
            self._hold(self.share_of(self.parameter), self.gradient())

    def finish(self) -> None:
        if self.is_owned:
            if not self._is_empty:
                stepped = self.share_of(self.parameter) if self.master is None else self.master
                views.catch_up(stepped, self.proxy)
            if self.master is not None and not self._is_empty:
                weights = self.share_of(self.parameter)
                arrays.assign(weights, self.master.astype(weights.dtype))
            self._let_go()

    def placed(self, key: str, tensor: Tensor) -> Sharded:
        if key == MASTER_WEIGHT or self._follows(key, tensor):
            shown = views.part(tensor, 0, 0) if self._is_empty else tensor
            return Sharded(shown, self.shape, self.layout)
        return Sharded(tensor, tuple(tensor.shape), replicated(self.layout.grid))

    def kept_apart(self, is_loading: bool) -> dict[str, Tensor]:
        master = self.master
        if is_loading and self.has_master:
            if master is None:
                master = paddle.empty(self._shape_of_share(), self.proxy.dtype)
            self._master_to_load = master
        return {} if master is None else {MASTER_WEIGHT: master}

    def loaded(self, has_master: bool) -> None:
        self.master = self._master_to_load if has_master else None
        self._master_to_load = None

    def _shape_of_share(self) -> list[int]:
        cut = self._slice
        return list(self.parameter.shape) if cut is None else [cut.stop - cut.start]

    def _follows(self, key: str, state: Tensor) -> bool:
        """Whether it has an element for each of the holder's."""
        return state.shape == self.proxy.shape and not accumulators.is_counter(key)

    def _copy_marks(self) -> None:
        """Such as its own rate, regularizer and `need_clip`, which a script may change later."""
        marks = vars(self.parameter).items()
        vars(self.proxy).update((k, v) for k, v in marks if not k.startswith(("_", "main_grad")))

    def _hold(self, weights: Tensor, gradient: Tensor) -> None:
        if self.has_master:
            wide = weights.astype(gradient.dtype)
            if self.master is not None and not self._is_empty:
                # A weight that is no longer its master, rounded, has been set by the script.
                is_kept = self.master.astype(weights.dtype).astype(wide.dtype) == wide
                wide = paddle.where(is_kept, self.master, wide)
            weights = self.master = wide
        if self._is_empty:
            weights, gradient = (paddle.zeros([1], gradient.dtype) for _ in range(2))
        self._copy_marks()
        _compat.use_memory(self.proxy, of=weights)
        _compat.set_gradient(self.proxy, views.shaped(gradient, self.proxy.shape))
        # One that has been frozen may still have the zeros that `clear_grad` left.
        self.proxy.stop_gradient = self.parameter.stop_gradient

    def _let_go(self) -> None:
        self.proxy.stop_gradient = False
        self.proxy.clear_gradient(False)


class GatheredParamShard(PaddleParamShard):
    def __init__(
        self, parameter: Tensor, spec: ParamSpec, bucket: Bucket, index: int, mesh: JobMesh
    ) -> None:
        super().__init__(parameter, spec, bucket, index, mesh)
        gathering = FullParamGather(self, spec, mesh)
        self._group = gathering.group
        self._root = gathering.root
        self._shards = gathering.shards

    def take_state(self, earlier: dict[str, Tensor], own: dict[str, Tensor]) -> None:
        raise FullParamGather.state_is_cut()

    def prepare(self) -> None:
        if self._group:
            weights = self._gathered(self.share_of(self.parameter))
            gradient = self._gathered(views.shaped(self.gradient(), self.parameter.shape))
            if weights is not None and gradient is not None:
                self._hold(weights, gradient)

    def finish(self) -> None:
        if not self._group:
            return
        parts = self._parts(self.proxy.dtype)
        for number, in_part, in_whole in self._boxes():
            parts[number][in_part] = self.proxy.detach()[in_whole]
        parts = [part.astype(self.parameter.dtype) for part in parts]
        self._group.scatter(self.share_of(self.parameter), parts, self._root)
        if self.is_owned:
            if self.master is not None:
                views.catch_up(self.master, self.proxy)
            self._let_go()
            _compat.free_memory(self.proxy)

    def _shape_of_share(self) -> list[int]:
        return list(self.shape)

    def _gathered(self, local: Tensor) -> Tensor | None:
        assert self._group is not None
        self._group.gather(parts := self._parts(local.dtype), local, self._root)
        if not self.is_owned:
            return None
        whole = paddle.empty(self.shape, self.proxy.dtype)
        for number, in_part, in_whole in self._boxes():
            whole[in_whole] = parts[number].astype(whole.dtype)[in_part]
        return whole.astype(local.dtype)

    def _parts(self, dtype: Any) -> list[Tensor]:
        return [paddle.empty(shard.shape, dtype) for shard in self._shards]

    def _boxes(self) -> Iterator[tuple[int, _Slices, _Slices]]:
        """For each box, the number of the part that has it, and where it is there and in all."""
        for number, shard in enumerate(self._shards):
            for box, offset, _ in shard.pieces:
                corner = map(int, np.unravel_index(offset, shard.shape))
                in_part = tuple(slice(at, at + n) for at, n in zip(corner, box.shape, strict=True))
                yield number, in_part, box.slices_in(Box.whole(self.shape))
