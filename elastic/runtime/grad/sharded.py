"""Keeps the gradients of a `ShardedOptimizer`, of which each rank has only its shards.

Between a backward pass and the next, each parameter's `grad` is a placeholder. The ranks add up
their shards' squares when the pass ends, so that one of them can read a 2-norm alone. Any other
norm needs a collective. Changes are made to each rank's shards, and compared before the step.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.barrier import wait_for_ranks
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.grad.autograd import Autograd
from elastic.runtime.grad.buckets import BucketEntry
from elastic.runtime.grad.collector import GradCollector
from elastic.runtime.grad.model_norms import LateSquares, ModelNorms, norm_from
from elastic.runtime.grad.views import ZERO, Change, GradientView, power_of, scale
from elastic.runtime.job_mesh import STAGE_AXES

log = logging.getLogger(__name__)

# Small enough that a sum of digests over all ranks is exact in float64.
_DIGEST_RANGE = 2**32
# The digest of a gradient that the script has set to None.
_DISCARDED = 1
_NEEDS_ALL_RANKS = (
    "{} needs every rank, since the gradients are sharded, and the others have not joined in. Do "
    "it on all ranks, and keep only the printing under `if rank == 0`."
)


class GradStats(NamedTuple):
    """What the whole mesh knows of the gradients."""

    norm: float
    # Indices of the parameters that have a gradient on any rank.
    used: set[int]


class _MeshSums(NamedTuple):
    """Sums over all ranks. The lists go by the parameter's number in the whole model."""

    uses: list[float]
    squares: list[float]
    digests: list[float]
    any_unreduced: bool
    any_late: bool


class ShardedGradient:
    """The `GradientSource` behind one parameter's placeholder."""

    def __init__(self, owner: "ShardedGradients", index: int) -> None:
        self.name = owner.names[index]
        self.number = owner.entries[index].spec.number
        self.index = index
        self.model_norms = owner.model_norms
        self.version = 0
        self._norms: dict[float, float] = {}
        # Gives the whole model's sums of squares, until the 2-norm has been taken from them.
        self.late_squares: Callable[[], list[float]] | None = None
        # After the optimizer's step the values are gone, and only the known norms are left.
        self.is_consumed = False
        self._owner = owner

    @property
    def norms(self) -> dict[float, float]:
        """By order, those that are known."""
        if self.late_squares:
            self.norms = {2.0: norm_from(self.late_squares(), self._owner.entries[self.index].spec)}
        return self._norms

    @norms.setter
    def norms(self, norms: dict[float, float]) -> None:
        self.late_squares = None
        self._norms = norms

    @property
    def is_pending(self) -> bool:
        """Whether backward has added to it since the optimizer's last step."""
        return not self.is_consumed and self._owner.passes_since_step > 0

    def norm(self, order: float) -> float:
        if order not in self.norms:
            self._check_has_values(f"its norm of order {order:g}")
            self._owner.compute_norms(order)
        return self.norms[order]

    def change(self, change: Change) -> None:
        if change.factor is not None:
            self.model_norms.check_readings()
        if change.factor == 1:
            return
        if change.factor is None and change != ZERO:
            self._check_has_values(f"a {change.kind}")
        self._check_is_current()
        self._owner.change(self, change)

    def apply_assignment(self) -> None:
        if self._is_current:
            self._owner.apply_assignment(self)

    @property
    def _is_current(self) -> bool:
        return self._owner.placeholders.get(self.index) is self

    def _check_has_values(self, wanted: str) -> None:
        self._check_is_current()
        if self.is_consumed:
            raise TrainingError(
                f"ShardedOptimizer.step() has used up the gradient of {self.name}, so it is too "
                f"late for {wanted}. Move that before the step."
            )

    def _check_is_current(self) -> None:
        if not self._is_current:
            raise TrainingError(
                f"this is an earlier gradient of {self.name}, which ShardedOptimizer no longer "
                "has. Read the parameter's grad again after each backward pass."
            )


class ShardedGradients(GradCollector):
    """Reduce-scatters the gradients of one `ShardedOptimizer`, and keeps them until its step."""

    def __init__(
        self,
        autograd: Autograd,
        entries: dict[Tensor, BucketEntry],
        *,
        names: Mapping[Tensor, str],
        model_norms: ModelNorms,
        purpose: str,
        stage: int,
    ) -> None:
        super().__init__(autograd, entries, mesh=model_norms.mesh, purpose=purpose, stage=stage)
        self.names = [names[parameter] for parameter in entries]
        self.model_norms = model_norms
        # By index, the gradients that have a placeholder in `grad`.
        self.placeholders: dict[int, ShardedGradient] = {}
        self.passes_since_step = 0
        self._is_reduced = True
        self._used_before_passes: set[int] = set()
        # By index, the sum of squares of this rank's shard, unless that has changed since.
        self._local_squares: dict[int, float] = {}
        # By index, a hash of the script's changes since the ranks last compared theirs.
        self._digests: dict[int, int] = {}

    # Around the backward passes

    def begin_passes(self) -> None:
        super().begin_passes()
        self.apply_assignments()
        self._remove_placeholders()
        self._local_squares.clear()
        self._used_before_passes = set(self.reducer.used)

    def end_passes(self, reduce_now: bool, late_squares: LateSquares | None = None) -> None:
        """Puts placeholders in `grad`. Every rank calls it.

        The reducer must have finished. Unless `reduce_now`, what is still unreduced waits for the
        step or the first read.
        """
        self.passes_since_step += 1
        if late_squares:
            self._synchronize_without_waiting(late_squares)
        else:
            self._synchronize(reduce_now)

    def close(self) -> None:
        super().close()
        self.apply_assignments()
        self._remove_placeholders()

    def _restore_earlier(self) -> None:
        self._add_placeholders(self.reducer.used)

    def _earlier_indices(self) -> Iterable[int]:
        return self._used_before_passes

    def _clear(self) -> None:
        self.reducer.clear()
        self._local_squares.clear()
        self._is_reduced = True

    # For the optimizer

    def finalize(self) -> GradStats:
        """Applies the script's changes, and reduces what is left. Every rank calls it."""
        self.apply_assignments()
        for index in range(len(self.parameters)):
            if index not in self.placeholders:
                # The script may have assigned a real tensor.
                self._take(index)
        return self._synchronize(reduce_now=True)

    def scale_all(self, factor: float) -> None:
        """Multiplies all gradients. Every rank calls it, after `finalize`."""
        change = scale(factor)
        for bucket in self.reducer.buckets:
            if bucket.reduced is not None:
                self._autograd.apply_change(bucket.reduced, change)
        for index in self.reducer.used:
            self._update_norms(self.placeholders[index], change)

    def invalidate_norms(self) -> None:
        """Drops the known norms, so that they are computed from the shards again."""
        self._local_squares.clear()
        for gradient in self.placeholders.values():
            gradient.norms.clear()

    def consume(self) -> None:
        """Frees the values after a step. The placeholders stay, with the norms that they know."""
        self._clear()
        self._digests.clear()
        self.passes_since_step = 0
        for gradient in self.placeholders.values():
            gradient.is_consumed = True

    def restore(self, *, live: set[int], used_up: set[int], passes: int) -> None:
        """Makes the placeholders of a saved state. Live ones are zeros until they are filled."""
        self._remove_placeholders()
        self.consume()
        self._add_placeholders(live | used_up)
        self.reducer.used = set(live)
        self.passes_since_step = passes
        for index in used_up - live:
            self.placeholders[index].is_consumed = True

    # For the script, through the placeholders

    def apply_assignments(self) -> None:
        """Applies what the script has assigned to each `grad`, such as None."""
        dropped = []
        for gradient in self.placeholders.values():
            if not self.apply_assignment(gradient):
                dropped.append(gradient)
        if self.reducer.used <= {gradient.index for gradient in dropped}:
            # Quicker than zeroing each shard, and it frees their memory.
            self._clear()
        for gradient in dropped:
            self._discard(gradient)

    def apply_assignment(self, gradient: ShardedGradient) -> bool:
        """Applies a changed copy that is in `grad`. Returns False if no placeholder is there."""
        view = self._autograd.placeholder_view(self.parameters[gradient.index])
        if view is None:
            return False
        view.become_gradient(gradient)
        return True

    def change(self, gradient: ShardedGradient, change: Change) -> None:
        """Changes this rank's shard of one gradient."""
        index = gradient.index
        if change == ZERO:
            # As in one process, the optimizer then steps the parameter even if no pass uses it.
            gradient.is_consumed = False
            self.reducer.used.add(index)
        elif change.factor is None:
            # It is not linear, so it must be made to the sum.
            self._reduce_on_all_ranks(f"a {change.kind} of gradients after several backward passes")
        if not gradient.is_consumed:
            self._change_slices(index, change)
            digest = derive_seed(self._digests.get(index, 0), repr(change))
            self._digests[index] = digest % _DIGEST_RANGE
        self._update_norms(gradient, change)

    def compute_norms(self, order: float) -> None:
        """Finds that norm of all this stage's gradients. Every rank of the stage calls it."""
        self._reduce_on_all_ranks("a gradient's norm after several backward passes")
        unknown = {
            index: gradient
            for index, gradient in self.placeholders.items()
            if not gradient.is_consumed and order not in gradient.norms
        }
        if not unknown:
            return
        what = "a norm after clamping" if order == 2 else f"a gradient's norm of order {order:g}"
        wait_for_ranks(
            self._mesh,
            self._mesh.world.ranks_along(*STAGE_AXES),
            purpose=f"norms of order {order}",
            problem=_NEEDS_ALL_RANKS.format(what),
        )
        local = [0.0] * self.model_norms.num_params
        for index, power in self._local_power_sums(unknown, order).items():
            local[self.entries[index].spec.number] = power
        is_maximum = math.isinf(order)
        totals = self._mesh.reduce_on_host(local, *STAGE_AXES, op="max" if is_maximum else "sum")
        for gradient in unknown.values():
            total = totals[gradient.number]
            gradient.norms[order] = total if is_maximum else power_of(total, 1 / order)

    def _discard(self, gradient: ShardedGradient) -> None:
        index = gradient.index
        del self.placeholders[index]
        if gradient.is_consumed:
            return
        self._change_slices(index, ZERO)
        self.reducer.used.discard(index)
        self._local_squares.pop(index, None)
        self._digests[index] = _DISCARDED

    def _change_slices(self, index: int, change: Change) -> None:
        for values in self.reducer.bucket_of[index].slices_of(index):
            self._autograd.apply_change(values, change)

    def _update_norms(self, gradient: ShardedGradient, change: Change) -> None:
        """Keeps the norms that follow from the change, and drops the others."""
        gradient.version += 1
        factor = change.factor
        if factor is None:
            gradient.norms = {2.0: 0.0} if change == ZERO else {}
            self._local_squares.pop(gradient.index, None)
            return
        gradient.norms = {order: norm * abs(factor) for order, norm in gradient.norms.items()}
        if gradient.index in self._local_squares:
            self._local_squares[gradient.index] *= factor * factor

    def _add_placeholders(self, indices: Iterable[int]) -> None:
        for index in indices:
            if index not in self.placeholders:
                gradient = ShardedGradient(self, index)
                self.placeholders[index] = gradient
                self._autograd.set_placeholder(self.parameters[index], GradientView((gradient,)))

    def _remove_placeholders(self) -> None:
        for index, gradient in self.placeholders.items():
            # So that a copy which the script has kept is not taken for the next gradient's.
            gradient.version += 1
            self._autograd.remove_placeholder(self.parameters[index])
        self.placeholders.clear()

    # Between the ranks

    def _reduce_on_all_ranks(self, what: str) -> None:
        """Finishes a reduction that was put off. `what` needs it, and is named in the error."""
        if self._is_reduced:
            return
        log.debug("reducing the gradients ahead of the step, for %s", what)
        ranks = self._mesh.world.ranks_along()
        problem = _NEEDS_ALL_RANKS.format(what)
        wait_for_ranks(self._mesh, ranks, purpose="reducing gradients", problem=problem)
        self.apply_assignments()
        self._synchronize(reduce_now=True)

    def _synchronize(self, reduce_now: bool) -> GradStats:
        """Agrees on which gradients exist and on their 2-norms, and makes their placeholders."""
        sums = self._sum_over_mesh()
        while sums.any_unreduced and reduce_now:
            self.reducer.reduce_remaining(any_rank_has_late=sums.any_late)
            self._local_squares.clear()
            sums = self._sum_over_mesh()
        used = self._accept(sums)
        if self._is_reduced:
            for index in used:
                gradient = self.placeholders[index]
                gradient.norms[2.0] = math.sqrt(sums.squares[gradient.number])
        return GradStats(norm=math.sqrt(sum(sums.squares)), used=set(used))

    def _synchronize_without_waiting(self, late_squares: LateSquares) -> None:
        """Does as `_synchronize`, but the norms stay on the device until the script reads one."""
        used = self._accept(self._sum_over_mesh(with_squares=False))
        if self._is_reduced:
            shards = self._counted_shards(used).items()
            squares = late_squares({self.entries[i].spec.number: shard for i, shard in shards})
            for index in used:
                self.placeholders[index].late_squares = squares

    def _accept(self, sums: _MeshSums) -> set[int]:
        """Makes the placeholders of the gradients that any rank has, and returns their indices."""
        self._is_reduced = not sums.any_unreduced
        used = {index for index, entry in enumerate(self.entries) if sums.uses[entry.spec.number]}
        self.reducer.used = used
        self._add_placeholders(used)
        return used

    def _sum_over_mesh(self, with_squares: bool = True) -> _MeshSums:
        """Runs one all-reduce. Raises if the ranks have changed a gradient differently."""
        has_unreduced = self.reducer.has_unreduced
        if with_squares:
            self.measure_shards([self])

        count = self.model_norms.num_params
        uses = [0.0] * count
        squares = [0.0] * count
        digests = [0.0] * count
        for index, entry in enumerate(self.entries):
            number = entry.spec.number
            uses[number] = float(index in self.reducer.used)
            # Each stage that holds a tied weight counts it.
            squares[number] = self._local_squares.get(index, 0.0) / entry.spec.stages
            digests[number] = self._digests.get(index, 0)
        flags = [float(has_unreduced), float(self.reducer.has_late)]

        totals = self._mesh.reduce_on_host(uses + squares + digests + flags)
        sums = _MeshSums(
            uses=totals[:count],
            squares=totals[count : 2 * count],
            digests=totals[2 * count : 3 * count],
            any_unreduced=bool(totals[-2]),
            any_late=bool(totals[-1]),
        )
        self._check_changed_alike(sums.digests)
        return sums

    @staticmethod
    def measure_shards(collectors: Sequence["ShardedGradients"]) -> None:
        """Finds the local sums of squares that any of them lacks, with one wait for the device."""
        shards: dict[tuple[ShardedGradients, int], Tensor] = {}
        for own in collectors:
            if own.reducer.has_unreduced:
                continue
            unknown = [i for i in range(len(own.entries)) if i not in own._local_squares]
            own._local_squares |= dict.fromkeys(unknown, 0.0)
            shards |= {(own, i): shard for i, shard in own._counted_shards(unknown).items()}
        if shards:
            squares = collectors[0]._autograd.power_sums(list(shards.values()), 2.0)
            for (own, index), square in zip(shards, squares, strict=True):
                own._local_squares[index] = square

    def _local_power_sums(self, indices: Iterable[int], order: float) -> dict[int, float]:
        shards = self._counted_shards(indices)
        powers = self._autograd.power_sums(list(shards.values()), order)
        return dict(zip(shards, powers, strict=True))

    def _counted_shards(self, indices: Iterable[int]) -> dict[int, Tensor]:
        """Returns the shards that count on this rank, so that a stage counts each element once."""
        shards = {}
        for index in indices:
            bucket = self.reducer.bucket_of[index]
            start, stop = bucket.owned(index)
            if bucket.is_first_replica and bucket.reduced is not None and start < stop:
                shards[index] = bucket.gradient_of(index)
        return shards

    def _check_changed_alike(self, digest_sums: list[float]) -> None:
        digests = self._digests
        self._digests = {}
        for index, entry in enumerate(self.entries):
            num_ranks = len(entry.spec.layout.grid.ranks)
            if digest_sums[entry.spec.number] != num_ranks * digests.get(index, 0):
                raise TrainingError(
                    f"the ranks have changed the gradient of {self.names[index]} in different "
                    "ways, and each holds only a part of it. Clip, scale or discard it alike on "
                    "every rank, and not under `if rank == 0`."
                )
