"""The gradients that a step leaves for a later one, as when a script accumulates over several.

Only pending ones are copied. Of the others it is kept that they exist, since an optimizer steps an
idle parameter whose gradient has been zeroed, and leaves one alone that has none.
"""

import itertools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.loading import fill_tensor
from elastic.checkpoint.state.devices import digests_of
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import Frameworks, LocalTensor, Sharded
from elastic.checkpoint.state.values import Names
from elastic.checkpoint.sync import RankSync
from elastic.collectives.group import Tensor
from elastic.runtime.grad.sharded import ShardedGradient, ShardedGradients
from elastic.runtime.grad.views import ZERO
from elastic.runtime.optim.param_shards import ParamShard
from elastic.runtime.optim.sharded import ShardedOptimizerBase
from elastic.runtime.recovery.state.contents import (
    Framework,
    GradientStatus,
    Parameter,
    StateContents,
)
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout


class _ShardedGrads(NamedTuple):
    """The gradients of one `ShardedOptimizer`."""

    optimizer: ShardedOptimizerBase
    gradients: ShardedGradients
    parameters: list[Parameter]

    def local_shard(self, index: int, rank: int) -> Sharded | None:
        """Returns a view of this rank's part of a reduced gradient, if it has one."""
        bucket = self.gradients.reducer.bucket_of[index]
        spec = self.gradients.entries[index].spec
        param_shard = ParamShard(spec, bucket, index, self.optimizer.grad_sync.mesh)
        shard = param_shard.layout.shard(spec.shape, rank)
        if not param_shard.is_owned or shard is None:
            return None
        local = self.parameters[index].framework.shaped(bucket.gradient_of(index), shard.shape)
        return Sharded(local, spec.shape, param_shard.layout)


class GradientState:
    """Saves and restores the gradients of a state's parameters on this rank."""

    def __init__(self, contents: StateContents) -> None:
        self._frameworks = Frameworks()
        self._sharded = list(_sharded_grads_in(contents))
        claimed = {id(own.tensor) for sharded in self._sharded for own in sharded.parameters}
        self._unsharded = [own for key, own in contents.parameters.items() if key not in claimed]
        self._pending: set[str] = set()

    # Saving

    def describe(self) -> tuple[dict[str, Any], bool]:
        """Returns what is kept of those that are not pending, and whether any is."""
        zeroed = Names()
        used_up = Names()
        for parameter, status in zip(self._unsharded, _statuses_of(self._unsharded), strict=True):
            if status is GradientStatus.PENDING:
                self._pending.add(parameter.names[0])
            elif status is GradientStatus.SPENT:
                zeroed.append(parameter.names[0])
            else:
                _check_has_no_sharded_gradient(parameter)
        has_pending = bool(self._pending)
        for _, gradients, parameters in self._sharded:
            gradients.apply_assignments()
            has_pending |= bool(gradients.passes_since_step and gradients.reducer.used)
            for index, gradient in sorted(gradients.placeholders.items()):
                names = used_up if gradient.is_consumed else zeroed
                names.append(parameters[index].names[0])
        return {"zeroed": zeroed, "used_up": used_up}, has_pending

    def collect_pending(self, ranks: RankSync) -> dict[str, Any]:
        """Returns the pending gradients. All ranks call it after `describe`, if any has some."""
        tensors, rows = self._collect_unsharded(ranks)
        for sharded in self._sharded:
            if not sharded.gradients.passes_since_step:
                continue
            for index in sorted(sharded.gradients.finalize().used):
                local_shard = sharded.local_shard(index, ranks.rank)
                if local_shard:
                    tensors[sharded.parameters[index].names[0]] = local_shard
        return {"pending": tensors, "sparse_rows": rows}

    def _collect_unsharded(self, ranks: RankSync) -> tuple[dict[str, Any], dict[str, Names]]:
        pending = set(self._pending)
        for _, theirs in ranks.gather_distinct(lambda: sorted(self._pending)):
            pending.update(theirs or ())
        tensors: dict[str, Any] = {}
        rows: dict[str, Names] = {}
        for parameter in self._unsharded:
            name = parameter.names[0]
            if name not in pending:
                continue
            tensor = parameter.tensor
            framework = parameter.framework
            if not framework.autograd.has_gradient(tensor):
                tensors[name] = self._as_parameter(parameter, framework.zeros(tensor))
                continue
            tensors[name] = self._as_parameter(parameter, framework.own_gradient(tensor))
            own_rows = framework.sparse_rows(tensor)
            if own_rows is not None:
                rows[name] = Names(map(str, own_rows))
        if pending and ranks.size > 1:
            self._average_unreduced(tensors, ranks)
        return tensors, rows

    def _average_unreduced(self, tensors: dict[str, Any], ranks: RankSync) -> None:
        """Saves the mean of gradients that differ between ranks, as under DDP's `no_sync`.

        It gives the same next step.
        """
        whole = {
            name: self._local_tensor(tensor).memory
            for name, tensor in tensors.items()
            if not isinstance(tensor, Sharded)
        }
        digests = {name: digest.hex() for name, digest in digests_of(whole).items()}
        holders: dict[str, list[int]] = {name: [] for name in digests}
        differing = set()
        for same_ranks, theirs in ranks.gather_distinct(lambda: digests):
            for name, digest in (digests if theirs is None else theirs).items():
                if name in digests:
                    holders[name] += same_ranks
                    if digest != digests[name]:
                        differing.add(name)
        for name in differing:
            terms = Layout(Grid.of_ranks(sorted(holders[name])), partial=(0,))
            term = tensors[name] / len(holders[name])
            tensors[name] = Sharded(term, tuple(term.shape), terms)

    # Restoring

    def restore(self, extra: dict[str, Any], rank: int, newly_frozen: set[int]) -> None:
        """Puts the saved gradients back.

        `newly_frozen` has the ids of the parameters that an edit of the script has frozen.
        """
        pending = extra.get("pending", {})
        zeroed = set(extra["zeroed"])
        for parameter in self._unsharded:
            name = parameter.name_in(pending) or parameter.name_in(zeroed)
            if name and id(parameter.tensor) not in newly_frozen:
                rows = extra.get("sparse_rows", {}).get(name)
                self._restore_unsharded(parameter, saved=pending.get(name), rows=rows, rank=rank)
            elif parameter.framework.gradient_status(parameter.tensor) is not GradientStatus.NONE:
                parameter.framework.autograd.pop_gradient(parameter.tensor)
        for sharded in self._sharded:
            self._restore_sharded(sharded, extra=extra, rank=rank, newly_frozen=newly_frozen)

    def _restore_unsharded(
        self, parameter: Parameter, *, saved: LazyTensor | None, rows: list[str] | None, rank: int
    ) -> None:
        tensor = parameter.tensor
        framework = parameter.framework
        autograd = framework.autograd
        # In place if it has one, which may be a view of a buffer of the script's.
        has_dense = autograd.has_gradient(tensor) and framework.sparse_rows(tensor) is None
        is_in_place = has_dense and rows is None
        local = framework.own_gradient(tensor) if is_in_place else framework.zeros(tensor)
        if saved is not None:
            fill_tensor(self._local_tensor(self._as_parameter(parameter, local)), saved, rank)
        elif is_in_place:
            autograd.apply_change(local, ZERO)
        if is_in_place:
            return
        autograd.pop_gradient(tensor)
        if rows is None:
            autograd.set_gradient(tensor, None, local)
        else:
            autograd.set_sparse_gradient(tensor, None, local, sorted(map(int, rows)))

    def _restore_sharded(
        self, sharded: _ShardedGrads, *, extra: dict[str, Any], rank: int, newly_frozen: set[int]
    ) -> None:
        def indices_in(names: Container[str]) -> set[int]:
            return {
                index
                for index, parameter in enumerate(sharded.parameters)
                if parameter.name_in(names) and id(parameter.tensor) not in newly_frozen
            }

        pending = extra.get("pending", {})
        sharded.gradients.restore(
            live=indices_in({*pending, *extra["zeroed"]}),
            used_up=indices_in(set(extra["used_up"])),
            passes=int(bool(pending)),
        )
        for index in indices_in(pending):
            local_shard = sharded.local_shard(index, rank)
            if local_shard:
                saved = pending[sharded.parameters[index].name_in(pending)]
                fill_tensor(self._local_tensor(local_shard), saved, rank)

    def _as_parameter(self, parameter: Parameter, local: Tensor) -> Any:
        """Gives this rank's elements of a gradient the shape and layout of its parameter."""
        local_tensor = self._local_tensor(parameter.tensor)
        if tuple(local.shape) != local_tensor.memory.shape:
            local = parameter.framework.shaped(local, local_tensor.memory.shape)
        return (
            Sharded(local, local_tensor.shape, local_tensor.layout)
            if local_tensor.layout
            else local
        )

    def _local_tensor(self, tensor: object) -> LocalTensor:
        local_tensor = self._frameworks.local_tensor(tensor)
        assert local_tensor is not None
        return local_tensor


def _statuses_of(parameters: list[Parameter]) -> list[GradientStatus]:
    """Returns their gradients' statuses. One that is all zero has been spent."""
    statuses = [own.framework.gradient_status(own.tensor) for own in parameters]
    pending: dict[Framework, list[int]] = {}
    for index, status in enumerate(statuses):
        if status is GradientStatus.PENDING:
            pending.setdefault(parameters[index].framework, []).append(index)
    for framework, indices in pending.items():
        are_zero = framework.have_zero_gradients([parameters[index].tensor for index in indices])
        for index in itertools.compress(indices, are_zero):
            statuses[index] = GradientStatus.SPENT
    return statuses


def _sharded_grads_in(contents: StateContents) -> Iterator[_ShardedGrads]:
    for optimizer in dict.fromkeys(contents.sharded):
        gradients = optimizer.sharded_grads
        if not gradients.is_closed:
            parameters = [contents.parameters[id(tensor)] for tensor in gradients.parameters]
            yield _ShardedGrads(optimizer, gradients, parameters)


def _check_has_no_sharded_gradient(parameter: Parameter) -> None:
    view = parameter.framework.autograd.placeholder_view(parameter.tensor)
    for source in view.sources if view else ():
        if isinstance(source, ShardedGradient) and source.is_pending:
            raise CheckpointError(
                f"{parameter.names[0]} has a gradient that is waiting for a ShardedOptimizer's "
                "step, and a restart would lose it. Put that optimizer in the state."
            )
