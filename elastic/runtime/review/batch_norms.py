"""Gives batch norm the running statistics that it would have in one process.

Each call does `statistics = decay * statistics + something of the batch`. So a rank can work out
what each of its micro-batches has added, and decay that by the calls that follow it in one process.
One all-reduce sums those terms.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from elastic.collectives.group import Tensor
from elastic.dtypes import Array
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.plan import Module
from elastic.runtime.review.operations import TensorOperations, gather

log = logging.getLogger(__name__)


@dataclass(eq=False)
class BatchNorm:
    """A module that keeps a running mean and variance."""

    module: Module
    # Its attributes: the mean, the variance, and the count of its calls if it keeps one.
    attributes: tuple[str, ...]
    channels: int
    # Returns the share of the old statistics that a call keeps, or None for a plain average.
    decay: Callable[[], float | None]

    @property
    def counts_calls(self) -> bool:
        return len(self.attributes) == 3

    @property
    def size(self) -> int:
        return 2 * self.channels + self.counts_calls

    def tensors(self) -> list[Tensor]:
        return [getattr(self.module, name) for name in self.attributes]


class _Mark(NamedTuple):
    """The statistics at a moment when this rank turns to another micro-batch."""

    # Which of its micro-batches runs next. None for padding, and at the end.
    number: int | None
    values: Tensor
    # So far, of the norms that do not count their own.
    calls: Counter[BatchNorm]


class RunningStatistics:
    """Merges the statistics of a training loop's batch norms after each step's passes."""

    def __init__(
        self,
        mesh: JobMesh,
        operations: TensorOperations,
        find_norms: Callable[[], dict[str, BatchNorm]],
    ) -> None:
        """`find_norms` names them alike on all ranks, and gives one dict until there are more."""
        self._mesh = mesh
        self._operations = operations
        self._find_norms = find_norms
        self._found: dict[str, BatchNorm] | None = None
        self._norms: list[BatchNorm] = []
        self._has_agreed = False
        self._marks: list[_Mark] = []
        self._calls: Counter[BatchNorm] = Counter()
        # How often each micro-batch of the last step called each norm.
        self._last_calls: Array = np.zeros(0)

    def begin(self) -> None:
        """Precedes a step's passes, and forgets any that an exception has left unmerged."""
        self._marks.clear()
        found = self._find_norms()
        if found is not self._found:
            self._found = found
            self._norms = [found[name] for name in sorted(found)]
            self._has_agreed = False

    @contextlib.contextmanager
    def recording(self, number: int, *, is_padding: bool) -> Iterator[None]:
        """Wraps a forward or backward pass, or both, of this rank's micro-batch of that number."""
        counted_as = None if is_padding else number
        if self._norms and not (self._marks and self._marks[-1].number == counted_as):
            self._mark(counted_as)
        with contextlib.ExitStack() as stack:
            for norm in self._norms:
                if not norm.counts_calls:
                    count = partial(self._count_call, norm, norm.tensors()[0])
                    # Not a pre-hook: recomputation may stop inside the norm, before its update.
                    stack.callback(norm.module.register_forward_hook(count).remove)
            yield

    def have_changed(self) -> bool:
        """Returns whether the passes since `begin` have updated any statistics on this rank."""
        if not self._marks:
            return False
        self._mark(None)
        first = self._operations.to_numpy(self._marks[0].values)
        last = self._operations.to_numpy(self._marks[-1].values)
        return not np.array_equal(first, last, equal_nan=True)

    def merge(self, rounds: int) -> None:
        """Ends passes over `rounds` micro-batches on each rank. Every rank calls it."""
        self.start_merge(rounds)()

    def start_merge(self, rounds: int) -> Callable[[], None]:
        """Begins `merge`, and returns the part of it that waits for the device."""
        if self._norms:
            self._mark(None)
        marks = self._marks
        self._marks = []
        if not marks:
            return partial(self._merge, marks, np.zeros(0), rounds)
        joined = self._operations.concatenate([mark.values for mark in marks])
        read = self._operations.start_reading_array(joined)
        return lambda: self._merge(marks, read().reshape(len(marks), -1), rounds)

    def _merge(self, marks: Sequence[_Mark], values: Array, rounds: int) -> None:
        if not self._has_agreed:
            values = self._keep_common_norms(values)
        if not self._norms:
            return

        layout = _Layout(self._norms)
        calls = layout.calls_between(values, marks)
        own_calls, added = layout.by_micro_batch(values, calls, marks=marks, rounds=rounds)
        all_calls, merged = self._sum(layout, values[0], own_calls=own_calls, added=added)
        has_run = all_calls.sum(axis=0) > 0
        result = np.where(has_run[layout.owners], layout.from_sums(merged), values[0])
        # What only padding has called goes back to where it was.
        must_write = has_run | (calls.sum(axis=0) > 0)
        tensors = [
            tensor
            for norm, is_written in zip(self._norms, must_write, strict=True)
            for tensor in (norm.tensors() if is_written else ())
        ]
        self._operations.fill(tensors, result[must_write[layout.owners]])

    def _count_call(self, norm: BatchNorm, mean: Tensor, *_: object) -> None:
        # The check of a plan runs the module on copies.
        if norm.module.training and norm.tensors()[0] is mean:
            self._calls[norm] += 1

    def _mark(self, number: int | None) -> None:
        tensors = [tensor for norm in self._norms for tensor in norm.tensors()]
        self._marks.append(_Mark(number, self._operations.concatenate(tensors), self._calls.copy()))

    def _keep_common_norms(self, values: Array) -> Array:
        """Drops the norms that another data rank lacks, and returns `values` without them."""
        found = self._found or {}
        labels = {found[name]: f"{name} {found[name].size}" for name in found}
        everyone = gather(self._mesh, list(labels.values()))
        ranks = self._mesh.group("dp", "sharding").ranks
        common = set.intersection(*(set(everyone[rank]) for rank in ranks))
        log.debug("merging the running statistics of %d batch norms", len(common))
        is_kept = np.array([labels[norm] in common for norm in self._norms], bool)
        columns = np.repeat(is_kept, [norm.size for norm in self._norms])
        self._norms = [norm for norm in self._norms if labels[norm] in common]
        self._has_agreed = True
        self._last_calls = np.zeros(0)
        return values[..., columns]

    def _sum(
        self, layout: "_Layout", start: Array, *, own_calls: Array, added: Array
    ) -> tuple[Array, Array]:
        """Returns the calls of all ranks' micro-batches, and the sum of all their terms."""
        mesh = self._mesh
        # Micro-batches are dealt to the data ranks in turn.
        own = slice(mesh.data_rank, None, mesh.data_size)
        calls = np.zeros((len(own_calls) * mesh.data_size, len(self._norms)))
        calls[own] = own_calls
        # A term depends on the other ranks' calls, which are nearly always as in the last step.
        # They travel with the sum, which is done again if they are not.
        if self._last_calls.shape != calls.shape:
            self._last_calls = np.zeros_like(calls)
        while True:
            assumed = self._last_calls
            later = assumed.sum(axis=0) - assumed.cumsum(axis=0)
            terms = (added * layout.decay_over(later[own])).sum(axis=0)
            if mesh.data_rank == 0:
                terms += layout.to_sums(start) * layout.decay_over(assumed.sum(axis=0))
            sums = np.concatenate([calls.ravel(), terms])
            mesh.host_group("dp", "sharding").all_reduce(sums)
            self._last_calls = sums[: calls.size].reshape(calls.shape)
            if np.array_equal(self._last_calls, assumed):
                return assumed, sums[calls.size :]


class _Layout:
    """Does arithmetic on the statistics of several norms, which lie end to end in one vector."""

    def __init__(self, norms: Sequence[BatchNorm]) -> None:
        sizes = [norm.size for norm in norms]
        decays = [norm.decay() for norm in norms]
        self._norms = norms
        # For each element, the index of its norm.
        self.owners = np.repeat(np.arange(len(norms)), sizes)
        # For each norm, the index of its first element, and of its last, which may be its count.
        self._firsts = np.cumsum(sizes) - sizes
        self._lasts = np.cumsum(sizes) - 1
        self._counts_calls = np.array([norm.counts_calls for norm in norms])
        counts = self._lasts[self._counts_calls]
        # A count does not decay, nor does a plain average once it is multiplied by its count.
        self._decays = np.repeat([1.0 if decay is None else decay for decay in decays], sizes)
        self._decays[counts] = 1
        self._is_average = np.repeat([decay is None for decay in decays], sizes)
        self._is_average[counts] = False

    def decay_over(self, calls: Array) -> Array:
        """Returns the share of each element that is left after so many calls of each norm."""
        shares: Array = self._decays ** calls[..., self.owners]
        return shares

    def to_sums(self, values: Array) -> Array:
        return np.where(self._is_average, values * values[self._lasts][self.owners], values)

    def from_sums(self, sums: Array) -> Array:
        counts = np.maximum(sums[self._lasts][self.owners], 1)
        return np.where(self._is_average, sums / counts, sums)

    def calls_between(self, values: Array, marks: Sequence[_Mark]) -> Array:
        """Returns how often each norm has been updated between each mark and the next."""
        counted = np.diff(values[:, self._lasts], axis=0)
        hooked = np.diff([[mark.calls[norm] for norm in self._norms] for mark in marks], axis=0)
        # A frozen norm is called and stays as it is, and a static graph runs no hooks.
        has_changed = np.logical_or.reduceat(values[1:] != values[:-1], self._firsts, axis=1)
        return np.where(self._counts_calls, counted, np.maximum(hooked, 1) * has_changed)

    def by_micro_batch(
        self, values: Array, calls: Array, *, marks: Sequence[_Mark], rounds: int
    ) -> tuple[Array, Array]:
        """Returns the calls of each of this rank's micro-batches, and what they have added.

        A pipeline returns to a micro-batch for its backward pass, which may recompute the norm.
        """
        own_calls = np.zeros((rounds, len(self._norms)))
        added = np.zeros((rounds, len(self.owners)))
        for index, mark in enumerate(marks[:-1]):
            if mark.number is not None:
                before = self.to_sums(values[index])
                after = self.to_sums(values[index + 1])
                decay = self.decay_over(calls[index])
                added[mark.number] = after + decay * (added[mark.number] - before)
                own_calls[mark.number] += calls[index]
        return own_calls, added
