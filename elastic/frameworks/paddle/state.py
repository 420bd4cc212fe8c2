"""Paddle, as a checkpoint sees it."""

from functools import cached_property
from typing import Any

from paddle import Tensor, nn
from paddle.optimizer.lr import LRScheduler

from elastic import dtypes
from elastic.checkpoint.live import Glancer, Held, Unfolded
from elastic.checkpoint.optimizers import ParameterNames
from elastic.checkpoint.ranks import Ranks
from elastic.dtypes import Array
from elastic.frameworks.paddle import (
    accumulators,
    arrays,
    layers,
    optimizers,
    schedulers,
    store,
    tensors,
)


class State:
    def __init__(self, state: object, cast: bool) -> None:
        self._state = state
        self._buffers: set[int] = set()

    def hold(self, value: object) -> Held | None:
        if isinstance(value, Tensor):
            return tensors.hold(value, id(value) in self._buffers)
        return None

    def glancer_for(self, kind: type) -> Glancer | None:
        return tensors.glance if issubclass(kind, Tensor) else None

    def unfold(self, value: Any, saved: object) -> Unfolded | None:
        if isinstance(value, nn.Layer):
            return layers.unfold(value, self._buffers)
        if isinstance(value, LRScheduler):
            return schedulers.unfold(value, saved)
        # Not by its class, which would bring the whole runtime along.
        if hasattr(type(value), "_described_for_checkpoint"):
            return optimizers.unfold(value._described_for_checkpoint(), saved)
        optimizer = accumulators.innermost(value)
        if optimizer is not None and optimizers.is_ordinary(optimizer):
            return optimizers.unfold([optimizers.describe(value, self._names)], saved)
        if optimizer is not None or (
            hasattr(value, "set_state_dict") and not hasattr(value, "load_state_dict")
        ):
            return Unfolded(value.state_dict(), value.set_state_dict, open_ended=True)
        return None

    def from_numpy(self, array: Array) -> object:
        is_known = dtypes.BY_NUMPY[array.dtype] in arrays.TO_PADDLE
        return arrays.from_numpy(array) if is_known else array

    def ranks(self) -> Ranks | None:
        return store.ranks()

    @cached_property
    def _names(self) -> ParameterNames:
        return optimizers.names_in(self._state)
