"""The gradients that a step leaves for a later one, as when a script accumulates over several.

Only pending ones are copied. Of the others it is kept that they exist, since an optimizer steps an
idle parameter whose gradient has been zeroed, and leaves one alone that has none.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.loading import fill_tensor
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import Frameworks, LocalTensor, Sharded
from elastic.checkpoint.state.values import Names
from elastic.checkpoint.sync import RankSync
from elastic.collectives.group import Tensor
from elastic.runtime.grad.sharded import ShardedGradient, ShardedGradients
from elastic.runtime.grad.views import ZERO
from elastic.runtime.optim.sharded import ParamShard, ShardedOptimizerBase
from elastic.runtime.recovery.state.contents import GradientStatus, Parameter, StateContents
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout


class _Slices(NamedTuple):
    """The gradients of one `ShardedOptimizer`."""

    optimizer: ShardedOptimizerBase
    gradients: ShardedGradients
    parameters: list[Parameter]

    def placed(self, index: int, rank: int) -> Sharded | None:
        """A view of this rank's part of a reduced gradient, if it has one."""
        bucket = self.gradients.reducer.bucket_of[index]
        spread = self.gradients.entries[index].spec
        portion = ParamShard(spread, bucket, index, self.optimizer.grad_sync.mesh)
        shard = portion.layout.shard(spread.shape, rank)
        if not portion.is_owned or shard is None:
            return None
        local = self.parameters[index].framework.shaped(bucket.gradient_of(index), shard.shape)
        return Sharded(local, spread.shape, portion.layout)


class GradientState:
    """The gradients of a state's parameters on this rank, between two steps."""

    def __init__(self, contents: StateContents) -> None:
        self._frameworks = Frameworks()
        self._sharded = list(_slices_in(contents))
        claimed = {id(own.tensor) for slices in self._sharded for own in slices.parameters}
        self._plain = [own for key, own in contents.parameters.items() if key not in claimed]
        self._pending: set[str] = set()

    # Saving

    def describe(self) -> tuple[dict[str, Any], bool]:
        """Returns what is kept of those that are not pending, and whether any is."""
        zeroed = Names()
        used_up = Names()
        for parameter in self._plain:
            status = parameter.framework.gradient_status(parameter.tensor)
            if status is GradientStatus.PENDING:
                self._pending.add(parameter.names[0])
            elif status is GradientStatus.SPENT:
                zeroed.append(parameter.names[0])
            else:
                _check_has_no_slices(parameter)
        has_pending = bool(self._pending)
        for _, gradients, parameters in self._sharded:
            gradients.apply_assignments()
            has_pending |= bool(gradients.passes_since_step and gradients.reducer.used)
            for index, gradient in sorted(gradients.placeholders.items()):
                (used_up if gradient.is_consumed else zeroed).append(parameters[index].names[0])
        return {"zeroed": zeroed, "used_up": used_up}, has_pending

    def collect_pending(self, agreement: RankSync) -> dict[str, Any]:
        """After `describe`. Every rank calls it, if any has pending ones."""
        tensors, rows = self._collect_plain(agreement)
        for slices in self._sharded:
            if not slices.gradients.passes_since_step:
                continue
            for index in sorted(slices.gradients.finalize().used):
                if placed := slices.placed(index, agreement.rank):
                    tensors[slices.parameters[index].names[0]] = placed
        return {"pending": tensors, "sparse_rows": rows}

    def _collect_plain(self, agreement: RankSync) -> tuple[dict[str, Any], dict[str, Names]]:
        pending = set(self._pending)
        for _, theirs in agreement.gather_distinct(lambda: sorted(self._pending)):
            pending.update(theirs or ())
        tensors: dict[str, Any] = {}
        rows: dict[str, Names] = {}
        for parameter in self._plain:
            if (name := parameter.names[0]) not in pending:
                continue
            tensor = parameter.tensor
            framework = parameter.framework
            if not framework.autograd.has_gradient(tensor):
                tensors[name] = self._like(parameter, framework.zeros(tensor))
                continue
            tensors[name] = self._like(parameter, framework.own_gradient(tensor))
            if (own_rows := framework.sparse_rows(tensor)) is not None:
                rows[name] = Names(map(str, own_rows))
        if pending and agreement.size > 1:
            self._average_unreduced(tensors, agreement)
        return tensors, rows

    def _average_unreduced(self, tensors: dict[str, Any], agreement: RankSync) -> None:
        """Under DDP's `no_sync` each rank has its own. Their mean gives the same next step."""
        digests = {
            name: self._hold(tensor).memory.digest().hex()
            for name, tensor in tensors.items()
            if not isinstance(tensor, Sharded)
        }
        holders: dict[str, list[int]] = {name: [] for name in digests}
        differing = set()
        for ranks, theirs in agreement.gather_distinct(lambda: digests):
            for name, digest in (digests if theirs is None else theirs).items():
                if name in digests:
                    holders[name] += ranks
                    if digest != digests[name]:
                        differing.add(name)
        for name in differing:
            terms = Layout(Grid.of_ranks(sorted(holders[name])), partial=(0,))
            term = tensors[name] / len(holders[name])
            tensors[name] = Sharded(term, tuple(term.shape), terms)

    # Restoring

    def restore(self, extra: dict[str, Any], rank: int, frozen_anew: set[int]) -> None:
        """`frozen_anew` has the ids of the parameters that an edit of the script has frozen."""
        pending = extra.get("pending", {})
        zeroed = set(extra["zeroed"])
        for parameter in self._plain:
            name = parameter.name_in(pending) or parameter.name_in(zeroed)
            if name and id(parameter.tensor) not in frozen_anew:
                rows = extra.get("sparse_rows", {}).get(name)
                self._restore_plain(parameter, saved=pending.get(name), rows=rows, rank=rank)
            elif parameter.framework.gradient_status(parameter.tensor) is not GradientStatus.NONE:
                parameter.framework.autograd.pop_gradient(parameter.tensor)
        for slices in self._sharded:
            self._restore_slices(slices, extra, rank, frozen_anew)

    def _restore_plain(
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
            fill_tensor(self._hold(self._like(parameter, local)), saved, rank)
        elif is_in_place:
            autograd.apply_change(local, ZERO)
        if is_in_place:
            return
        autograd.pop_gradient(tensor)
        if rows is None:
            autograd.set_gradient(tensor, None, local)
        else:
            autograd.set_sparse_gradient(tensor, None, local, sorted(map(int, rows)))

    def _restore_slices(
        self, slices: _Slices, extra: dict[str, Any], rank: int, frozen_anew: set[int]
    ) -> None:
        def indices_in(names: object) -> set[int]:
            return {
                index
                for index, parameter in enumerate(slices.parameters)
                if parameter.name_in(names) and id(parameter.tensor) not in frozen_anew
            }

        pending = extra.get("pending", {})
        slices.gradients.restore(
            live=indices_in({*pending, *extra["zeroed"]}),
            used_up=indices_in(set(extra["used_up"])),
            passes=int(bool(pending)),
        )
        for index in indices_in(pending):
            if placed := slices.placed(index, rank):
                saved = pending[slices.parameters[index].name_in(pending)]
                fill_tensor(self._hold(placed), saved, rank)

    def _like(self, parameter: Parameter, local: Tensor) -> Any:
        """This rank's elements of a gradient, in the shape and layout of its parameter."""
        held = self._hold(parameter.tensor)
        if tuple(local.shape) != held.memory.shape:
            local = parameter.framework.shaped(local, held.memory.shape)
        return Sharded(local, held.shape, held.layout) if held.layout else local

    def _hold(self, tensor: object) -> LocalTensor:
        held = self._frameworks.local_tensor(tensor)
        assert held is not None
        return held


def _slices_in(contents: StateContents) -> Iterator[_Slices]:
    for optimizer in dict.fromkeys(contents.sharded):
        gradients = optimizer.sharded_grads
        if not gradients.is_closed:
            parameters = [contents.parameters[id(tensor)] for tensor in gradients.parameters]
            yield _Slices(optimizer, gradients, parameters)


def _check_has_no_slices(parameter: Parameter) -> None:
    view = parameter.framework.autograd.placeholder_view(parameter.tensor)
    for source in view.sources if view else ():
        if isinstance(source, ShardedGradient) and source.is_pending:
            raise CheckpointError(
                f"{parameter.names[0]} has a gradient that is waiting for a ShardedOptimizer's "
                "step, and a restart would lose it. Put that optimizer in the state."
            )
