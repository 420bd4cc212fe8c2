"""Handing a framework's gradients to a reducer, and back to a plain optimizer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.grad.buckets import Arithmetic, BucketEntry, Reducer
from elastic.runtime.grad.model_norms import LocalGradient, ModelTotals
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.views import ZERO, Change, GradientView
from elastic.runtime.job_mesh import JobMesh


class Autograd(Protocol):
    """A framework's parameters, and their `grad`."""

    def arithmetic(self, device: Any, is_lent_out: bool) -> Arithmetic:
        """Buffers are lent out if parameters get views of them as their `grad`."""

    def bucket_entry(self, parameter: Tensor, spec: ParamSpec, is_whole: bool) -> BucketEntry: ...

    def requires_grad(self, parameter: Tensor) -> bool: ...

    def after_accumulation(self, parameter: Tensor, call: Callable[[], None]) -> Callable[[], None]:
        """Calls whenever backward has added to its `grad`, until what this returns is called."""

    def has_gradient(self, parameter: Tensor) -> bool:
        """A placeholder counts."""

    def local_gradient(self, parameter: Tensor) -> Tensor:
        """This rank's part of its `grad`, as a plain dense tensor."""

    def pop_gradient(self, parameter: Tensor) -> Tensor | None:
        """Its `grad`, which is None afterwards."""

    def dense(self, gradient: Tensor) -> Tensor:
        """This rank's part of what `pop` gave, as a plain dense tensor."""

    def set_gradient(self, parameter: Tensor, earlier: Tensor | None, flat: Tensor | None) -> None:
        """Its `grad` becomes the sum of what `pop` gave and of part of a bucket."""

    def sparse_rows(self, gradient: Tensor) -> list[int] | None:
        """The rows that a sparse gradient from `pop` has, or None if it is dense."""

    def set_sparse_gradient(
        self, parameter: Tensor, earlier: Tensor | None, flat: Tensor, rows: list[int]
    ) -> None:
        """As `give`, but what it adds is sparse, with only those rows."""

    def set_placeholder(self, parameter: Tensor, view: GradientView) -> None:
        """Its `grad` becomes a placeholder for the view."""

    def placeholder_view(self, parameter: Tensor) -> GradientView | None:
        """What its `grad` stands for, if that is a placeholder."""

    def remove_placeholder(self, parameter: Tensor) -> None:
        """Removes the placeholder."""

    def track(self, parameter: Tensor, gradient: LocalGradient) -> None:
        """Until the next pass, norms that the script takes of its `grad` are the whole model's."""

    def watch_totals(self, taken: ModelTotals) -> None:
        """From now on the framework's all-reduce and clipping go by the latest."""

    def apply_change(self, flat: Tensor, change: Change) -> None:
        """In place."""

    def power_sums(self, tensors: Sequence[Tensor], order: float) -> list[float]:
        """Of each, the sum of its absolute values to that power, or for infinity the largest."""

    def float64_tensor(self, values: Sequence[float], device: Any) -> Tensor: ...


class _IncompleteGradient:
    """The `GradientSource` of a pass that an exception has cut short. It can only be discarded."""

    name = "a parameter"
    number = -1
    version = 0
    is_zeroed = False

    def norm(self, order: float) -> float:
        self.refuse()

    def change(self, change: Change) -> None:
        if change != ZERO:
            self.refuse()
        self.is_zeroed = True

    def collect(self) -> None:
        pass

    def refuse(self) -> NoReturn:
        raise TrainingError(
            "an exception has cut a backward pass short, so the gradients are incomplete. Discard "
            "them before you go on, with zero_grad(), or in Paddle clear_grad()."
        )


class GradCollector:
    """Takes each parameter's `grad` as soon as backward has made it.

    The passes are those of one `forward_backward`, or one that the script runs. Each is a round.
    """

    def __init__(
        self,
        autograd: Autograd,
        entries: dict[Tensor, BucketEntry],
        mesh: JobMesh,
        purpose: str,
        stage: int,
    ) -> None:
        self.parameters = list(entries)
        self.is_closed = False
        # Whether the passes under way have given this rank any gradient.
        self.has_new = False
        self._autograd = autograd
        arithmetic = autograd.arithmetic(mesh.backend.device, stage == 0)
        self.reducer = Reducer(list(entries.values()), mesh, arithmetic, purpose, stage)
        self._incomplete: dict[Tensor, _IncompleteGradient] = {}
        self._unhooks = [
            autograd.after_accumulation(parameter, partial(self._on_gradient, index))
            for index, (parameter, entry) in enumerate(entries.items())
            if not entry.spec.is_fully_sharded
        ]

    def begin_passes(self) -> None:
        self.has_new = False

    def begin_round(self, is_last: bool) -> None:
        requires_grad = self._autograd.requires_grad
        expected = [
            index for index, parameter in enumerate(self.parameters) if requires_grad(parameter)
        ]
        self.reducer.begin_round(is_last, expected)

    def end_round(self) -> None:
        self.reducer.end_round()

    def sweep(self) -> None:
        """For the gradients that came by no hook."""
        for index in range(len(self.parameters)):
            self._take(index)

    def interrupt(self) -> None:
        """An exception has ended the passes. It waits for no rank, since the job may be ending."""
        for parameter in self.parameters:
            if self._autograd.pop_gradient(parameter) is not None:
                self.has_new = True
        if not self.has_new:
            self._restore_earlier()
            return
        for parameter in self.parameters:
            self._incomplete[parameter] = _IncompleteGradient()
            self._autograd.set_placeholder(parameter, GradientView((self._incomplete[parameter],)))

    def drop_incomplete(self) -> None:
        """After `interrupt`, and once the reducer has no call under way."""
        if not self._incomplete:
            return
        shown = [
            parameter
            for parameter in self._incomplete
            if self._autograd.placeholder_view(parameter)
        ]
        for parameter in shown:
            if (
                self._autograd.requires_grad(parameter)
                and not self._incomplete[parameter].is_zeroed
            ):
                self._incomplete[parameter].refuse()
        for parameter in shown:
            self._autograd.remove_placeholder(parameter)
        self._incomplete.clear()
        zeroed = set(shown)
        earlier = [index for index in self._earlier_indices() if self.parameters[index] in zeroed]
        self._forget_all_but_zeros(earlier)

    def close(self) -> None:
        self.is_closed = True
        while self._unhooks:
            self._unhooks.pop()()

    def _restore_earlier(self) -> None:
        """Gives `grad` back what it had before the passes."""
        raise NotImplementedError

    def _earlier_indices(self) -> Iterable[int]:
        """Of the parameters that had a gradient before the passes."""
        raise NotImplementedError

    def _forget(self) -> None:
        raise NotImplementedError

    def _forget_all_but_zeros(self, indices: list[int]) -> None:
        """An optimizer steps a parameter whose gradient is zero, even if no pass uses it."""
        self._forget()
        self.reducer.used.update(indices)

    def _on_gradient(self, index: int) -> None:
        self._take(index)

    def _take(self, index: int) -> None:
        if (gradient := self._autograd.pop_gradient(self.parameters[index])) is not None:
            self.has_new = True
            self._add(index, gradient)

    def _add(self, index: int, gradient: Tensor) -> None:
        self.reducer.add(index, self._autograd.dense(gradient))


class AllReduceGrads(GradCollector):
    """For a plain optimizer, which finds them in `grad` again after the last round."""

    def __init__(
        self, autograd: Autograd, specs: dict[Tensor, ParamSpec], mesh: JobMesh, count: int
    ) -> None:
        """`count` is how many parameters the whole model has."""
        entries = {
            parameter: autograd.bucket_entry(parameter, spec, False)
            for parameter, spec in specs.items()
        }
        super().__init__(autograd, entries, mesh, "the model's gradients", stage=0)
        self._mesh = mesh
        self._count = count
        self._specs = list(specs.values())
        self._earlier: dict[int, Tensor] = {}
        # Which gradients have come dense, and the rows of those that have come sparse.
        self._dense: set[int] = set()
        self._rows: dict[int, set[int]] = defaultdict(set)
        self._in_round = False

    def begin_passes(self) -> None:
        super().begin_passes()
        # Those are reduced already.
        for index, parameter in enumerate(self.parameters):
            if (gradient := self._autograd.pop_gradient(parameter)) is not None:
                self._earlier[index] = gradient

    def begin_round(self, is_last: bool) -> None:
        self._in_round = True
        super().begin_round(is_last)

    def end_round(self) -> None:
        self._in_round = False
        super().end_round()

    def end_passes(self) -> None:
        """Every rank calls it."""
        self.reducer.finish()
        used, dense = self._tally()
        for index, parameter in enumerate(self.parameters):
            earlier = self._earlier.pop(index, None)
            flat = self.reducer.bucket_of[index].gradient_of(index) if index in used else None
            if flat is None or index in dense:
                self._autograd.set_gradient(parameter, earlier, flat)
            else:
                self._autograd.set_sparse_gradient(
                    parameter, earlier, flat, self._rows_of_all_ranks(index)
                )
        self._forget()

    def interrupt(self) -> None:
        self._in_round = False
        super().interrupt()

    def _restore_earlier(self) -> None:
        while self._earlier:
            index, gradient = self._earlier.popitem()
            self._autograd.set_gradient(self.parameters[index], gradient, None)

    def _earlier_indices(self) -> Iterable[int]:
        return self._earlier

    def _forget_all_but_zeros(self, indices: list[int]) -> None:
        dense = {i for i in indices if self._autograd.sparse_rows(self._earlier[i]) is None}
        super()._forget_all_but_zeros(indices)
        self._dense = dense

    def _forget(self) -> None:
        self.reducer.forget()
        self._earlier.clear()
        self._dense.clear()
        self._rows.clear()

    def _on_gradient(self, index: int) -> None:
        if self._in_round:
            self._take(index)

    def _add(self, index: int, gradient: Tensor) -> None:
        if (rows := self._autograd.sparse_rows(gradient)) is None:
            self._dense.add(index)
        else:
            self._rows[index].update(rows)
        super()._add(index, gradient)

    def _tally(self) -> tuple[set[int], set[int]]:
        """Reduces what is left. Returns which gradients any rank has, and which any has dense."""
        numbers = [spec.number for spec in self._specs]
        while True:
            uses = [0.0] * self._count
            dense = [0.0] * self._count
            for index in self.reducer.used:
                uses[numbers[index]] = 1.0
                dense[numbers[index]] = float(index in self._dense)
            own = [*uses, *dense, float(self.reducer.left_over()[0])]
            sums = self._autograd.float64_tensor(own, self._mesh.backend.device)
            self._mesh.group().all_reduce(sums)
            *totals, is_left = sums.tolist()
            if not is_left:
                break
            self.reducer.settle(anyone_missed=False)
        return (
            {index for index, number in enumerate(numbers) if totals[number]},
            {index for index, number in enumerate(numbers) if totals[self._count + number]},
        )

    def _rows_of_all_ranks(self, index: int) -> list[int]:
        """A lazy optimizer steps a row that was looked up, even if its gradient is zero."""
        spec = self._specs[index]
        rows = self._rows[index]
        group = self._mesh.group_in(spec.layout.grid, spec.summed_axes, "sparse rows")
        if group is None:
            return sorted(rows)
        device = self._mesh.backend.device
        longest = self._autograd.float64_tensor([len(rows)], device)
        group.all_reduce(longest, "max")
        padded = [*rows] + [-1] * (int(longest.item()) + 1 - len(rows))
        parts = [self._autograd.float64_tensor(padded, device) for _ in range(group.size)]
        group.all_gather(parts, self._autograd.float64_tensor(padded, device))
        return sorted({int(row) for part in parts for row in part.tolist()} - {-1})
