"""torch as a checkpoint sees it: the `Framework` of `elastic.checkpoint.state.tensors`."""

import sys
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import numbered
from elastic.checkpoint.state.optimizer import ParameterNames
from elastic.checkpoint.state.tensors import LocalTensor, Share, StateHandle, TensorProber
from elastic.checkpoint.sync import ByteGather, StoreByteGather
from elastic.dtypes import Array
from elastic.frameworks.torch import _compat, arrays
from elastic.frameworks.torch.optim import state as optimizers
from elastic.frameworks.torch.state import modules, tensors

if TYPE_CHECKING:
    from elastic.frameworks.torch.optim.sharded import ShardedOptimizer

# It brings the whole runtime along. Until a job has imported it, no model is partitioned.
_EXPORT = "elastic.frameworks.torch.state.export"


class State:
    """Opens the tensors, modules and optimizers of one state.

    A torch that we cannot use is refused only once the state holds something of its.
    """

    def __init__(self, state: object, cast: bool) -> None:
        self._state = state
        self._cast = cast
        # The ids of the buffers, and of the PEFT models' parameters, in the modules opened so far.
        self._buffers: set[int] = set()
        self._adapted: set[int] = set()
        # A module is listed once, for its state and for its parameters' names.
        self._lister = cache(modules.ModuleListing)

    def local_tensor(self, value: object) -> LocalTensor | None:
        if isinstance(value, torch.Tensor):
            _check_torch()
            return tensors.local_tensor(value, id(value) in self._buffers)
        return None

    def prober_for(self, kind: type) -> TensorProber | None:
        if not issubclass(kind, torch.Tensor):
            return None
        _check_torch()
        return partial(tensors.probe, self._adapted)

    def handle_of(self, value: object, saved: object) -> StateHandle | None:
        if not isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            return None
        _check_torch()
        if isinstance(value, torch.nn.Module):
            return modules.handle_of(
                value, buffers=self._buffers, adapted=self._adapted, lister=self._lister
            )
        return self._handle_of_optimizer(value, saved)

    def _handle_of_optimizer(self, optimizer: torch.optim.Optimizer, saved: object) -> StateHandle:
        # Accelerate's wrapper would give one rank's share of a sharded one.
        if type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = _as_sharded(vars(optimizer)["optimizer"]) or optimizer
        sharded = _as_sharded(optimizer)
        # One that loads in a way of its own also knows its own numbers.
        if numbered.is_numbered(saved) and (sharded or optimizers.is_ordinary(optimizer)):
            groups = self._numbered_groups(optimizer)
            if groups:
                return StateHandle(None, lambda _: None, numbered=groups)
        if sharded:
            from elastic.frameworks.torch.optim import sharded_state

            return sharded_state.handle_of(sharded, saved, self._names_in_sharded(sharded))
        if not optimizers.is_ordinary(optimizer):
            optimizers.check_state_exists(optimizer, saved)
            return optimizers.handle_by_own_methods(optimizer)
        if saved is None:
            return optimizers.handle_to_save(optimizer, self._names)
        return optimizers.handle_to_load(optimizer, self._names, saved, cast=self._cast)

    def _names_in_sharded(self, optimizer: "ShardedOptimizer") -> dict[torch.Tensor, list[str]]:
        """It knows its model's names. Any others come from the state, as for a plain one."""
        known = optimizer.names
        if not optimizer.unsharded:
            return known
        return self._names.of(
            (parameter, known[parameter][0] if parameter in known else None)
            for group in optimizer.original_params
            for parameter in group
        )

    def _numbered_groups(self, optimizer: torch.optim.Optimizer) -> numbered.Groups:
        sharded = _as_sharded(optimizer)
        if sharded:
            groups = sharded.original_params
            names = self._names_in_sharded(sharded)
        else:
            groups = [group["params"] for group in optimizer.param_groups]
            names = self._names.of(optimizers.parameters_of(optimizer))

        def member(parameter: torch.Tensor) -> numbered.Member:
            position = _position_in_whole_model(parameter)
            return numbered.Member(names[parameter][0], position, parameter.requires_grad)

        return [[member(parameter) for parameter in dict.fromkeys(group)] for group in groups]

    def share_of(self, value: object) -> Share | None:
        if not isinstance(value, torch.nn.Module | torch.optim.Optimizer | dict):
            return None
        if _EXPORT not in sys.modules:
            return optimizers.share_of(value)
        from elastic.frameworks.torch.state import export

        return export.share_of(value) or optimizers.share_of(value)

    def from_numpy(self, array: Array) -> object:
        return arrays.from_numpy(array)

    def ranks(self) -> ByteGather | None:
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return None
        return StoreByteGather(_compat.default_store(), dist.get_rank(), dist.get_world_size())

    @cached_property
    def _names(self) -> ParameterNames:
        return optimizers.names_in(self._state, self._lister)


def _as_sharded(optimizer: object) -> "ShardedOptimizer | None":
    # By its name first, since importing the class brings the whole runtime along.
    if not any(base.__name__ == "ShardedOptimizer" for base in type(optimizer).__mro__):
        return None
    from elastic.frameworks.torch.optim.sharded import ShardedOptimizer

    return optimizer if isinstance(optimizer, ShardedOptimizer) else None


def _position_in_whole_model(parameter: torch.Tensor) -> int | None:
    if _EXPORT not in sys.modules:
        return None
    from elastic.frameworks.torch.state import export

    return export.number_of(parameter)


def _check_torch() -> None:
    problem = _compat.problem("a checkpoint of torch's objects")
    if problem:
        raise CheckpointError(problem)
