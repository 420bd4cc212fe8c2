"""Moves gradients from `p.grad` into buckets, and for a plain optimizer back again."""

import abc
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NoReturn

import numpy as np

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.grad.autograd import Autograd
from elastic.runtime.grad.buckets import BucketEntry, Reducer
from elastic.runtime.grad.model_norms import ModelNorms
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.views import ZERO, Change, GradientView
from elastic.runtime.job_mesh import JobMesh, reduce_numbers

# Pads the ranks' lists of rows to one length.
_NO_ROW = -1


class _IncompleteGradient:
    """The `GradientSource` of a pass that an exception has cut short. It can only be discarded."""

    name = "a parameter"
    number = -1
    version = 0
    is_zeroed = False

    @property
    def model_norms(self) -> ModelNorms:
        self.refuse()

    def norm(self, order: float) -> float:
        self.refuse()

    def change(self, change: Change) -> None:
        if change != ZERO:
            self.refuse()
        self.is_zeroed = True

    def apply_assignment(self) -> None:
        pass

    def refuse(self) -> NoReturn:
        raise TrainingError(
            "an exception has cut a backward pass short, so the gradients are incomplete. Discard "
            "them before you go on, with zero_grad(), or in Paddle clear_grad()."
        )


class GradCollector(abc.ABC):
    """Hands each parameter's `grad` to a `Reducer` as soon as backward has made it.

    Its `GradSync` calls `begin_passes`, then `begin_round`, `sweep` and `end_round` for each
    backward pass, and then the subclass's `end_passes`.
    """

    def __init__(
        self,
        autograd: Autograd,
        entries: dict[Tensor, BucketEntry],
        *,
        mesh: JobMesh,
        purpose: str,
        stage: int,
    ) -> None:
        # An `index` is a position in these two lists.
        self.parameters = list(entries)
        self.entries = list(entries.values())
        self.is_closed = False
        # Whether the passes under way have given this rank any gradient.
        self.has_new_gradients = False
        # At stage 0 the parameters get views of the buckets as their `grad`.
        ops = autograd.buffer_ops(mesh.backend.device, may_reuse=stage > 0)
        self.reducer = Reducer(self.entries, mesh=mesh, ops=ops, purpose=purpose, stage=stage)
        self._autograd = autograd
        self._mesh = mesh
        self._incomplete: dict[Tensor, _IncompleteGradient] = {}
        self._hook_removers = [
            autograd.after_accumulation(parameter, partial(self._on_gradient, index))
            for index, (parameter, entry) in enumerate(entries.items())
            if not entry.spec.is_fully_sharded
        ]

    def begin_passes(self) -> None:
        """Prepares for the backward passes of one step."""
        self.has_new_gradients = False

    def begin_round(self, is_last: bool) -> None:
        """Prepares for one backward pass."""
        expected = [
            index
            for index, parameter in enumerate(self.parameters)
            if self._autograd.requires_grad(parameter)
        ]
        self.reducer.begin_round(is_last, expected)

    def sweep(self) -> None:
        """Takes the gradients that came by no hook, such as FSDP2's."""
        for index in range(len(self.parameters)):
            self._take(index)

    def end_round(self) -> None:
        """Sends what is left of one backward pass."""
        self.reducer.end_round()

    def interrupt(self) -> None:
        """Marks the gradients as incomplete, after an exception has ended the passes.

        It waits for no rank, since the job may be ending.
        """
        for parameter in self.parameters:
            if self._autograd.pop_gradient(parameter) is not None:
                self.has_new_gradients = True
        if not self.has_new_gradients:
            self._restore_earlier()
            return
        for parameter in self.parameters:
            incomplete = _IncompleteGradient()
            self._incomplete[parameter] = incomplete
            self._autograd.set_placeholder(parameter, GradientView((incomplete,)))

    def drop_incomplete(self) -> None:
        """Drops the gradients that `interrupt` has marked. Raises if the script has kept any.

        The reducer must have no collective in flight.
        """
        if not self._incomplete:
            return
        autograd = self._autograd
        # The script has set the others to None.
        remaining = set(filter(autograd.placeholder_view, self._incomplete))
        for parameter in remaining:
            incomplete = self._incomplete[parameter]
            if autograd.requires_grad(parameter) and not incomplete.is_zeroed:
                incomplete.refuse()
        for parameter in remaining:
            autograd.remove_placeholder(parameter)
        self._incomplete.clear()
        zeroed = [index for index in self._earlier_indices() if self.parameters[index] in remaining]
        self._clear_to_zeros(zeroed)

    def close(self) -> None:
        """Removes the hooks, for another collector to take over."""
        self.is_closed = True
        while self._hook_removers:
            remove = self._hook_removers.pop()
            remove()

    @abc.abstractmethod
    def _restore_earlier(self) -> None:
        """Gives `grad` back what it had before the passes."""

    @abc.abstractmethod
    def _earlier_indices(self) -> Iterable[int]:
        """Returns the parameters that had a gradient before the passes."""

    @abc.abstractmethod
    def _clear(self) -> None:
        """Drops all gradients."""

    def _clear_to_zeros(self, indices: list[int]) -> None:
        """Drops all gradients, and leaves zeros for those parameters."""
        self._clear()
        # An optimizer steps a parameter whose gradient is zero, even if no pass uses it.
        self.reducer.used.update(indices)

    def _on_gradient(self, index: int) -> None:
        self._take(index)

    def _take(self, index: int) -> None:
        gradient = self._autograd.pop_gradient(self.parameters[index])
        if gradient is not None:
            self.has_new_gradients = True
            self._add(index, gradient)

    def _add(self, index: int, gradient: Tensor) -> None:
        self.reducer.add(index, self._autograd.dense(gradient))


class AllReduceGrads(GradCollector):
    """All-reduces the gradients of a plain optimizer, which finds them in `grad` again."""

    def __init__(
        self, autograd: Autograd, specs: dict[Tensor, ParamSpec], *, mesh: JobMesh, num_params: int
    ) -> None:
        """`num_params` is how many parameters the whole model has."""
        entries = {
            parameter: autograd.bucket_entry(parameter, spec, is_whole=False)
            for parameter, spec in specs.items()
        }
        super().__init__(autograd, entries, mesh=mesh, purpose="the model's gradients", stage=0)
        self._num_params = num_params
        # By index, what `grad` had before the passes. Those are reduced already.
        self._earlier: dict[int, Tensor] = {}
        # Which gradients have come dense, and the rows of those that have come sparse.
        self._dense: set[int] = set()
        self._sparse_rows: dict[int, set[int]] = defaultdict(set)
        self._in_round = False

    def begin_passes(self) -> None:
        super().begin_passes()
        for index, parameter in enumerate(self.parameters):
            gradient = self._autograd.pop_gradient(parameter)
            if gradient is not None:
                self._earlier[index] = gradient

    def begin_round(self, is_last: bool) -> None:
        self._in_round = True
        super().begin_round(is_last)

    def end_round(self) -> None:
        self._in_round = False
        super().end_round()

    def end_passes(self) -> None:
        """Finishes the reduction, and adds the result to each `grad`. Every rank calls it."""
        self.reducer.finish()
        used, dense = self._agree_on_used()
        for index, parameter in enumerate(self.parameters):
            earlier = self._earlier.pop(index, None)
            flat = self.reducer.bucket_of[index].gradient_of(index) if index in used else None
            if flat is None or index in dense:
                self._autograd.set_gradient(parameter, earlier, flat)
            else:
                rows = self._rows_of_all_ranks(index)
                self._autograd.set_sparse_gradient(parameter, earlier, flat, rows=rows)
        self._clear()

    def interrupt(self) -> None:
        self._in_round = False
        super().interrupt()

    def _restore_earlier(self) -> None:
        while self._earlier:
            index, gradient = self._earlier.popitem()
            self._autograd.set_gradient(self.parameters[index], gradient, None)

    def _earlier_indices(self) -> Iterable[int]:
        return self._earlier

    def _clear(self) -> None:
        self.reducer.clear()
        self._earlier.clear()
        self._dense.clear()
        self._sparse_rows.clear()

    def _clear_to_zeros(self, indices: list[int]) -> None:
        dense = {i for i in indices if self._autograd.sparse_rows(self._earlier[i]) is None}
        super()._clear_to_zeros(indices)
        self._dense = dense

    def _on_gradient(self, index: int) -> None:
        if self._in_round:
            self._take(index)

    def _add(self, index: int, gradient: Tensor) -> None:
        rows = self._autograd.sparse_rows(gradient)
        if rows is None:
            self._dense.add(index)
        else:
            self._sparse_rows[index].update(rows)
        super()._add(index, gradient)

    def _agree_on_used(self) -> tuple[set[int], set[int]]:
        """Reduces what is left. Returns which gradients any rank has, and which any has dense."""
        numbers = [entry.spec.number for entry in self.entries]
        while True:
            uses = [0.0] * self._num_params
            dense = [0.0] * self._num_params
            for index in self.reducer.used:
                uses[numbers[index]] = 1.0
                dense[numbers[index]] = float(index in self._dense)
            local = [*uses, *dense, float(self.reducer.has_unreduced)]
            *totals, any_unreduced = self._mesh.reduce_on_host(local)
            if not any_unreduced:
                break
            self.reducer.reduce_remaining(any_rank_has_late=False)
        uses = totals[: self._num_params]
        dense = totals[self._num_params :]
        return (
            {index for index, number in enumerate(numbers) if uses[number]},
            {index for index, number in enumerate(numbers) if dense[number]},
        )

    def _rows_of_all_ranks(self, index: int) -> list[int]:
        """Returns the rows of a sparse gradient that any replica has looked up."""
        # The values cannot tell: a lazy optimizer steps such a row even if its gradient is zero.
        spec = self.entries[index].spec
        rows = self._sparse_rows[index]
        group = self._mesh.host_group_in(spec.layout.grid, spec.summed_axes, "sparse rows")
        if group is None:
            return sorted(rows)
        (longest,) = reduce_numbers(group, [len(rows)], "max")
        padded = np.array([*rows] + [_NO_ROW] * (int(longest) - len(rows)), np.int64)
        parts = [np.empty_like(padded) for _ in range(group.size)]
        group.all_gather(parts, padded)
        return sorted({int(row) for part in parts for row in part.tolist()} - {_NO_ROW})
