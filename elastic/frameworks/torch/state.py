"""torch, as a checkpoint sees it."""

from functools import cache, cached_property, partial

import torch
import torch.distributed as dist

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.live import Glancer, Held, Unfolded
from elastic.checkpoint.optimizers import ParameterNames
from elastic.checkpoint.ranks import Ranks
from elastic.checkpoint.store_ranks import StoreRanks
from elastic.dtypes import Array
from elastic.frameworks.torch import _compat, arrays, modules, optimizers, tensors


class State:
    """A torch that we cannot use is refused only once the state holds something of its."""

    def __init__(self, state: object, cast: bool) -> None:
        self._state, self._cast = state, cast
        self._buffers: set[int] = set()
        self._adapted: set[int] = set()
        self._lister = cache(modules.Listing)

    def hold(self, value: object) -> Held | None:
        if isinstance(value, torch.Tensor):
            _check_torch()
            return tensors.hold(value, id(value) in self._buffers)
        return None

    def glancer_for(self, kind: type) -> Glancer | None:
        if not issubclass(kind, torch.Tensor):
            return None
        _check_torch()
        return partial(tensors.glance, self._adapted)

    def unfold(self, value: object, saved: object) -> Unfolded | None:
        if not isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            return None
        _check_torch()
        if isinstance(value, torch.nn.Module):
            return modules.unfold(value, self._buffers, self._adapted, self._lister)
        if any(kind.__name__ == "ShardedOptimizer" for kind in type(value).__mro__):
            # Late, since it brings the whole runtime along.
            from elastic.frameworks.torch.training import optimizer_state

            if unfolded := optimizer_state.unfold(value, saved):
                return unfolded
        if not optimizers.is_ordinary(value):
            optimizers.check_has_places(value, saved)
            return None
        if saved is None:
            return optimizers.unfold_to_save(value, self._names)
        return optimizers.unfold_to_load(value, self._names, saved, self._cast)

    def from_numpy(self, array: Array) -> object:
        return arrays.from_numpy(array)

    def ranks(self) -> Ranks | None:
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return None
        return StoreRanks(_compat.default_store(), dist.get_rank(), dist.get_world_size())

    @cached_property
    def _names(self) -> ParameterNames:
        return optimizers.names_in(self._state, self._lister)


def _check_torch() -> None:
    if problem := _compat.problem("a checkpoint of torch's objects"):
        raise CheckpointError(problem)
