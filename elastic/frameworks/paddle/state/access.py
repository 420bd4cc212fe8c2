"""Paddle as a checkpoint sees it: the `Framework` of `elastic.checkpoint.state.tensors`."""

import sys
from functools import cached_property
from typing import Any

from paddle import Tensor, nn
from paddle.optimizer.lr import LRScheduler

from elastic import dtypes
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.optimizer import ParameterNames
from elastic.checkpoint.state.tensors import LocalTensor, Share, StateHandle, TensorProber
from elastic.checkpoint.sync import ByteGather
from elastic.dtypes import Array
from elastic.frameworks.paddle import _compat, arrays
from elastic.frameworks.paddle.distributed import store
from elastic.frameworks.paddle.optim import accumulators
from elastic.frameworks.paddle.optim import state as optimizers
from elastic.frameworks.paddle.state import layers, schedulers, tensors


class State:
    """Opens the tensors, layers, optimizers and schedulers of one state.

    A Paddle that we cannot use is refused only once the state holds something of its.
    """

    def __init__(self, state: object, cast: bool) -> None:
        self._state = state
        # The ids of the buffers in the layers opened so far.
        self._buffers: set[int] = set()

    def local_tensor(self, value: object) -> LocalTensor | None:
        if isinstance(value, Tensor):
            _check_paddle()
            return tensors.local_tensor(value, id(value) in self._buffers)
        return None

    def prober_for(self, kind: type) -> TensorProber | None:
        if issubclass(kind, Tensor):
            _check_paddle()
            return tensors.probe
        return None

    def handle_of(self, value: Any, saved: object) -> StateHandle | None:
        if isinstance(value, nn.Layer):
            _check_paddle()
            return layers.handle_of(value, self._buffers, saved)
        if isinstance(value, LRScheduler):
            _check_paddle()
            return schedulers.handle_of(value, saved)
        # A ShardedOptimizer. Importing its class would bring the whole runtime along.
        if hasattr(type(value), "_described_for_checkpoint"):
            _check_paddle()
            return optimizers.handle_of(value._described_for_checkpoint(self._names), saved)
        optimizer = accumulators.innermost(value)
        if optimizer is not None and optimizers.is_ordinary(optimizer):
            _check_paddle()
            return optimizers.handle_of([optimizers.describe(value, self._names)], saved)
        is_paddles = hasattr(value, "set_state_dict") and not hasattr(value, "load_state_dict")
        if optimizer is not None or is_paddles:
            return StateHandle(value.state_dict(), value.set_state_dict, open_ended=True)
        return None

    def share_of(self, value: object) -> Share | None:
        # It brings the whole runtime along. Until a job has imported it, no model is partitioned.
        if "elastic.frameworks.paddle.state.export" not in sys.modules:
            return None
        from elastic.frameworks.paddle.state import export

        return export.share_of(value)

    def from_numpy(self, array: Array) -> object:
        _check_paddle()
        is_known = dtypes.BY_NUMPY[array.dtype] in arrays.TO_PADDLE
        return arrays.from_numpy(array) if is_known else array

    def ranks(self) -> ByteGather | None:
        return store.ranks()

    @cached_property
    def _names(self) -> ParameterNames:
        return optimizers.names_in(self._state)


def _check_paddle() -> None:
    problem = _compat.problem("a checkpoint of Paddle's objects")
    if problem:
        raise CheckpointError(problem)
