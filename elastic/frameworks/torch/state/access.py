"""torch, as a checkpoint sees it."""

import sys
from functools import cache, cached_property, partial
from typing import Any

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

# Until a job has imported it, no model is cut.
_STATE_DICTS = "elastic.frameworks.torch.state.export"


class State:
    """A torch that we cannot use is refused only once the state holds something of its."""

    def __init__(self, state: object, cast: bool) -> None:
        self._state = state
        self._cast = cast
        self._buffers: set[int] = set()
        self._adapted: set[int] = set()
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
        # Accelerate's wrapper would give one rank's share of it.
        if type(value).__name__ == "AcceleratedOptimizer" and _is_sharded(vars(value)["optimizer"]):
            return self.handle_of(vars(value)["optimizer"], saved)
        if isinstance(value, torch.nn.Module):
            return modules.handle_of(value, self._buffers, self._adapted, self._lister)
        if numbered.is_numbered(saved) and (groups := self._numbered_groups(value)):
            return StateHandle(None, lambda _: None, numbered=groups)
        if _is_sharded(value):
            # Late, since it brings the whole runtime along.
            from elastic.frameworks.torch.optim import sharded_state

            if unfolded := sharded_state.unfold(value, saved, self._names_in_sharded(value)):
                return unfolded
        if not optimizers.is_ordinary(value):
            optimizers.check_has_places(value, saved)
            return optimizers.handle_by_own_methods(value)
        if saved is None:
            return optimizers.handle_to_save(value, self._names)
        return optimizers.handle_to_load(value, self._names, saved, self._cast)

    def share_of(self, value: object) -> Share | None:
        if not isinstance(value, torch.nn.Module | torch.optim.Optimizer | dict):
            return None
        state_dicts = sys.modules.get(_STATE_DICTS)
        share: Share | None = state_dicts.share_of(value) if state_dicts else None
        return share or optimizers.share_of(value)

    def _names_in_sharded(self, optimizer: Any) -> dict[torch.Tensor, list[str]]:
        """It knows its model's names. Any others come from the state, as for a plain one."""
        known: dict[torch.Tensor, list[str]] = getattr(optimizer, "names", {})
        if not getattr(optimizer, "unsharded", None):
            return known
        given = (parameter for group in optimizer.original_params for parameter in group)
        return self._names.of((parameter, known.get(parameter, [None])[0]) for parameter in given)

    def _numbered_groups(self, optimizer: Any) -> numbered.Groups | None:
        """None for an optimizer that loads in a way of its own, and so knows its own numbers."""
        if _is_sharded(optimizer):
            groups = optimizer.original_params
            names = self._names_in_sharded(optimizer)
        elif optimizers.is_ordinary(optimizer):
            groups = [group["params"] for group in optimizer.param_groups]
            names = self._names.of(optimizers.parameters_of(optimizer))
        else:
            return None
        state_dicts = sys.modules.get(_STATE_DICTS)

        def member(parameter: torch.Tensor) -> numbered.Member:
            place = state_dicts.number_of(parameter) if state_dicts else None
            return numbered.Member(names[parameter][0], place, parameter.requires_grad)

        return [[member(parameter) for parameter in dict.fromkeys(group)] for group in groups]

    def from_numpy(self, array: Array) -> object:
        return arrays.from_numpy(array)

    def ranks(self) -> ByteGather | None:
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return None
        return StoreByteGather(_compat.default_store(), dist.get_rank(), dist.get_world_size())

    @cached_property
    def _names(self) -> ParameterNames:
        return optimizers.names_in(self._state, self._lister)


def _is_sharded(optimizer: object) -> bool:
    return any(kind.__name__ == "ShardedOptimizer" for kind in type(optimizer).__mro__)


def _check_torch() -> None:
    if problem := _compat.problem("a checkpoint of torch's objects"):
        raise CheckpointError(problem)
