"""The gradients of a `ShardedOptimizer`, of which each rank keeps only its slices.

Between a backward pass and the next, each parameter's `grad` is a placeholder. The ranks add up
their slices' squares when the pass ends, so that one of them can read a 2-norm alone. Any other
norm needs a collective. Changes are made to each rank's slices, and compared before the step.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from elastic.collectives.group import Op, Tensor
from elastic.errors import TrainingError
from elastic.runtime.barrier import wait_for_ranks
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.grad.buckets import BucketEntry
from elastic.runtime.grad.collector import Autograd, GradCollector
from elastic.runtime.grad.model_norms import STAGE_AXES, ModelNorms
from elastic.runtime.grad.views import ZERO, Change, GradientView, power_of, scale
from elastic.runtime.job_mesh import JobMesh

_NEEDS_ALL_RANKS = (
    "{} needs every rank, since the gradients are sharded, and the others have not joined in. Do "
    "it on all ranks, and keep only the printing under `if rank == 0`."
)
_DISCARDED = 1


class GradStats(NamedTuple):
    """What the whole mesh knows of the gradients."""

    norm: float
    # Indices of the parameters that have a gradient on any rank.
    used: set[int]


class ShardedGradient:
    """One parameter's, as a `GradientSource`."""

    def __init__(self, owner: "ShardedGradients", index: int) -> None:
        self.name = owner.names[index]
        self.number = owner.entries[index].spec.number
        self.index = index
        self.model_norms = owner.model_norms
        self.version = 0
        # By order, those that are known.
        self.norms: dict[float, float] = {}
        # After the optimizer's step the values are gone, and only the known norms are left.
        self.is_consumed = False
        self._owner = owner

    @property
    def is_pending(self) -> bool:
        """Whether backward has added to it since the optimizer's last step."""
        return not self.is_consumed and self._owner.passes_since_step > 0

    def norm(self, order: float) -> float:
        if order not in self.norms:
            self._check_has_values(f"its norm of order {order:g}")
            self._owner.measure(order)
        return self.norms[order]

    def change(self, change: Change) -> None:
        if change.factor is not None:
            self.model_norms.check_readings()
        if change.factor == 1:
            return
        if change.factor is None and change != ZERO:
            self._check_has_values(f"a {change.kind}")
        self._check_is_shown()
        self._owner.change(self, change)

    def collect(self) -> None:
        self._owner.collect_one(self)

    def _check_has_values(self, wanted: str) -> None:
        self._check_is_shown()
        if self.is_consumed:
            raise TrainingError(
                f"ShardedOptimizer.step() has used up the gradient of {self.name}, so it is too "
                f"late for {wanted}. Move that before the step."
            )

    def _check_is_shown(self) -> None:
        if self._owner.placeholders.get(self.index) is not self:
            raise TrainingError(
                f"this is an earlier gradient of {self.name}, which ShardedOptimizer no longer "
                "has. Read the parameter's grad again after each backward pass."
            )


class ShardedGradients(GradCollector):
    def __init__(
        self,
        autograd: Autograd,
        entries: dict[Tensor, BucketEntry],
        *,
        names: Mapping[Tensor, str],
        mesh: JobMesh,
        model_norms: ModelNorms,
        purpose: str,
        stage: int,
    ) -> None:
        super().__init__(autograd, entries, mesh, purpose, stage)
        self.entries = list(entries.values())
        self.names = [names[parameter] for parameter in entries]
        self.model_norms = model_norms
        # By index, the gradients that have a placeholder in `grad`.
        self.placeholders: dict[int, ShardedGradient] = {}
        self.passes_since_step = 0
        self._mesh = mesh
        self._is_reduced = True
        self._used_earlier: set[int] = set()
        # The sum of squares of this rank's slice, unless that has changed since.
        self._own_squares: dict[int, float] = {}
        # A hash of the script's changes to each gradient since the last tally.
        self._digests: dict[int, int] = {}

    # Around the backward passes

    def begin_passes(self) -> None:
        super().begin_passes()
        self.apply_assignments()
        self._hide()
        self._own_squares.clear()
        self._used_earlier = set(self.reducer.used)

    def end_passes(self, reduces: bool) -> None:
        """Every rank calls it. Unless it `reduces`, that is left to the step or the first read."""
        self.passes_since_step += 1
        self.reducer.finish()
        self._tally(reduces)

    def close(self) -> None:
        super().close()
        self.apply_assignments()
        self._hide()

    def _restore_earlier(self) -> None:
        self._show(self.reducer.used)

    def _earlier_indices(self) -> Iterable[int]:
        return self._used_earlier

    def _forget(self) -> None:
        self.reducer.forget()
        self._own_squares.clear()
        self._is_reduced = True

    # The optimizer's step

    def finalize(self) -> GradStats:
        """Takes up the script's changes, and reduces what is left. Every rank calls it."""
        self.apply_assignments()
        for index in range(len(self.parameters)):
            if index not in self.placeholders:
                self._take(index)
        return self._tally(reduces=True)

    def scale_all(self, factor: float) -> None:
        """After `tally`, on every rank."""
        for bucket in self.reducer.buckets:
            if bucket.total is not None:
                self._autograd.apply_change(bucket.total, scale(factor))
        for index in self.reducer.used:
            self._note_change(self.placeholders[index], scale(factor))

    def forget_norms(self) -> None:
        """For when something else has changed the slices."""
        self._own_squares.clear()
        for gradient in self.placeholders.values():
            gradient.norms.clear()

    def use_up(self) -> None:
        self._forget()
        self._digests.clear()
        self.passes_since_step = 0
        for gradient in self.placeholders.values():
            gradient.is_consumed = True

    def restore(self, *, live: set[int], used_up: set[int], passes: int) -> None:
        """As a saved state had them. The live ones are zeros, until their slices are filled."""
        self._hide()
        self.use_up()
        self._show(live | used_up)
        self.reducer.used = set(live)
        self.passes_since_step = passes
        for index in used_up - live:
            self.placeholders[index].is_consumed = True

    # What the script does

    def apply_assignments(self) -> None:
        """Takes up what the script has assigned to each `grad`, such as None."""
        dropped = [
            gradient for gradient in self.placeholders.values() if not self._is_kept(gradient)
        ]
        if self.reducer.used <= {gradient.index for gradient in dropped}:
            # Quicker than clearing each slice, and it frees their memory.
            self._forget()
        for gradient in dropped:
            self._discard(gradient)

    def collect_one(self, gradient: ShardedGradient) -> None:
        if self.placeholders.get(gradient.index) is gradient:
            self._is_kept(gradient)

    def change(self, gradient: ShardedGradient, change: Change) -> None:
        index = gradient.index
        if change == ZERO:
            # As in one process, the optimizer then steps the parameter even if no pass uses it.
            gradient.is_consumed = False
            self.reducer.used.add(index)
        elif change.factor is None:
            self._reduce_on_all_ranks(f"a {change.kind} of gradients after several backward passes")
        if not gradient.is_consumed:
            for values in self.reducer.bucket_of[index].slices_of(index):
                self._autograd.apply_change(values, change)
            self._digests[index] = derive_seed(self._digests.get(index, 0), repr(change)) % 2**32
        self._note_change(gradient, change)

    def measure(self, order: float) -> None:
        """Finds that norm of all this stage's gradients. Every rank of the stage calls it."""
        self._reduce_on_all_ranks("a gradient's norm after several backward passes")
        live = [gradient for gradient in self.placeholders.values() if not gradient.is_consumed]
        unknown = {gradient.index: gradient for gradient in live if order not in gradient.norms}
        if not unknown:
            return
        mesh = self._mesh
        what = "a norm after clamping" if order == 2 else f"a gradient's norm of order {order:g}"
        wait_for_ranks(
            mesh,
            mesh.world.ranks_along(*STAGE_AXES),
            purpose=f"norms of order {order}",
            problem=_NEEDS_ALL_RANKS.format(what),
        )
        own = [0.0] * self.model_norms.count
        for index, power in self._own_powers(unknown, order).items():
            own[self.entries[index].spec.number] = power
        is_maximum = math.isinf(order)
        totals = self._all_reduce(own, STAGE_AXES, "max" if is_maximum else "sum")
        for gradient in unknown.values():
            total = totals[gradient.number]
            gradient.norms[order] = total if is_maximum else power_of(total, 1 / order)

    def _is_kept(self, gradient: ShardedGradient) -> bool:
        view = self._autograd.placeholder_view(self.parameters[gradient.index])
        if view is not None:
            view.become_gradient(gradient)
        return view is not None

    def _discard(self, gradient: ShardedGradient) -> None:
        index = gradient.index
        del self.placeholders[index]
        if gradient.is_consumed:
            return
        for values in self.reducer.bucket_of[index].slices_of(index):
            self._autograd.apply_change(values, ZERO)
        self.reducer.used.discard(index)
        self._own_squares.pop(index, None)
        self._digests[index] = _DISCARDED

    def _note_change(self, gradient: ShardedGradient, change: Change) -> None:
        gradient.version += 1
        factor = change.factor
        if factor is None:
            gradient.norms = {2.0: 0.0} if change == ZERO else {}
            self._own_squares.pop(gradient.index, None)
            return
        gradient.norms = {order: norm * abs(factor) for order, norm in gradient.norms.items()}
        if gradient.index in self._own_squares:
            self._own_squares[gradient.index] *= factor * factor

    def _reduce_on_all_ranks(self, what: str) -> None:
        if not self._is_reduced:
            ranks = self._mesh.world.ranks_along()
            problem = _NEEDS_ALL_RANKS.format(what)
            wait_for_ranks(self._mesh, ranks, purpose="reducing gradients", problem=problem)
            self.apply_assignments()
            self._tally(reduces=True)

    # Between the ranks

    def _tally(self, reduces: bool) -> GradStats:
        reducer = self.reducer
        count = self.model_norms.count
        while True:
            left_over = reducer.left_over()
            own = self._own_columns(has_norms=not left_over[0]) + list(map(float, left_over))
            *columns, is_left, is_missed = self._all_reduce(own, (), "sum")
            uses, squares, digests = (columns[n * count : (n + 1) * count] for n in range(3))
            self._check_changed_alike(digests)
            if not (is_left and reduces):
                break
            reducer.settle(bool(is_missed))
            self._own_squares.clear()
        self._is_reduced = not is_left
        numbers = [entry.spec.number for entry in self.entries]
        reducer.used = {index for index, number in enumerate(numbers) if uses[number]}
        self._show(reducer.used)
        for index in reducer.used if self._is_reduced else ():
            self.placeholders[index].norms[2.0] = math.sqrt(squares[numbers[index]])
        return GradStats(math.sqrt(sum(squares)), set(reducer.used))

    def _own_columns(self, has_norms: bool) -> list[float]:
        """For each parameter of the whole model: whether it is used, its squares, its digest."""
        uses, squares, digests = ([0.0] * self.model_norms.count for _ in range(3))
        if has_norms:
            unknown = [i for i in range(len(self.entries)) if i not in self._own_squares]
            self._own_squares |= dict.fromkeys(unknown, 0.0) | self._own_powers(unknown, 2.0)
        for index, entry in enumerate(self.entries):
            number = entry.spec.number
            uses[number] = float(index in self.reducer.used)
            # Each stage that holds a tied weight counts it.
            squares[number] = self._own_squares.get(index, 0.0) / entry.spec.stages
            digests[number] = self._digests.get(index, 0)
        return uses + squares + digests

    def _own_powers(self, indices: Iterable[int], order: float) -> dict[int, float]:
        """For those slices that count on this rank, so that the stage counts each element once."""
        slices = {}
        for index in indices:
            bucket = self.reducer.bucket_of[index]
            start, stop = bucket.owned(index)
            if bucket.is_first_replica and bucket.total is not None and start < stop:
                slices[index] = bucket.gradient_of(index)
        powers = self._autograd.power_sums(list(slices.values()), order)
        return dict(zip(slices, powers, strict=True))

    def _check_changed_alike(self, sums: list[float]) -> None:
        digests = self._digests
        self._digests = {}
        for index, entry in enumerate(self.entries):
            proxies = len(entry.spec.layout.grid.ranks)
            if sums[entry.spec.number] != proxies * digests.get(index, 0):
                raise TrainingError(
                    f"the ranks have changed the gradient of {self.names[index]} in different "
                    "ways, and each holds only a part of it. Clip, scale or discard it alike on "
                    "every rank, and not under `if rank == 0`."
                )

    def _all_reduce(self, own: list[float], axes: tuple[str, ...], op: Op) -> list[float]:
        if len(self._mesh.world.ranks_along(*axes)) == 1:
            return own
        values = self._autograd.float64_tensor(own, self._mesh.backend.device)
        self._mesh.group(*axes).all_reduce(values, op)
        totals: list[float] = values.tolist()
        return totals

    def _show(self, indices: Iterable[int]) -> None:
        for index in indices:
            if index not in self.placeholders:
                self.placeholders[index] = ShardedGradient(self, index)
                self._autograd.set_placeholder(
                    self.parameters[index], GradientView((self.placeholders[index],))
                )

    def _hide(self) -> None:
        for index, gradient in self.placeholders.items():
            # So that a copy which the script has kept is not taken for the next gradient's.
            gradient.version += 1
            self._autograd.remove_placeholder(self.parameters[index])
        self.placeholders.clear()
