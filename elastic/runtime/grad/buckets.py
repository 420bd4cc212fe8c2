"""Reduces gradients in flat buckets while backward runs.

A gradient moves through three buffers of its bucket. It is added to `staged`. A reduce-scatter over
`sharding` leaves each rank its shard in `scattered`, and an all-reduce over the other replicas adds
that to `reduced`.

A bucket is sent as soon as it is full. On a rank that lacks one of its gradients, that is only when
backward ends. If the ranks have other collectives in backward, they would then launch in different
orders, which a device's library forbids. There they send only what they have agreed on the host.
"""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from elastic.collectives.group import Tensor, Work
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import GRADIENTS, STAGE_AXES, JobMesh
from elastic.sharding import partition

log = logging.getLogger(__name__)

# The framework's own.
DType = Any

BUCKET_ELEMENTS = 4 << 20
# Over more ranks than this a bucket grows, or each one's shard would cost more to handle than to
# send.
_RANKS_PER_BUCKET = 32
# Over more ranks than this it stops growing, since memory counts for more.
_MAX_RANKS_GROWN_FOR = 1024
_MAX_SCATTERS_IN_FLIGHT = 2
# More than any model has.
_MAX_PARAMETERS = 2**32

# The reducers that one backward pass feeds, such as those of two models. They take turns.
_active_reducers: WeakKeyDictionary[JobMesh, list["Reducer"]] = WeakKeyDictionary()


class BufferOps(Protocol):
    """Allocates and fills a framework's flat tensors."""

    def view(self, buffer: Tensor, start: int, stop: int) -> Tensor:
        """Returns a view, which may be empty."""

    def empty(self, size: int, dtype: DType) -> Tensor:
        """Allocates a buffer."""

    def release(self, buffer: Tensor) -> None:
        """Takes back a buffer from `empty`, which nothing will use any more."""

    def zero(self, target: Tensor) -> None:
        """Fills it with zeros."""

    def put(self, target: Tensor, source: Tensor, *, scale: float, add: bool) -> None:
        """Copies `source * scale` to the target, or adds it."""


class BucketEntry(NamedTuple):
    """What a bucket knows of one parameter."""

    spec: ParamSpec
    # How many elements this rank holds.
    size: int
    dtype: DType
    # That of its gradient's sum, which is float32 at least.
    wide_dtype: DType
    # Whether one rank must own all of it, since its optimizer is not element-wise.
    is_whole: bool = False


class _Collective(NamedTuple):
    """A bucket's collective that is in flight."""

    # None if this rank is alone in the group.
    work: Work | None = None
    on_done: Callable[[], None] = lambda: None

    def wait(self) -> None:
        if self.work:
            self.work.result()
        self.on_done()


class Bucket:
    """Holds the gradients of several parameters, which one collective reduces together."""

    def __init__(
        self,
        plan: partition.Bucket,
        entries: Sequence[BucketEntry],
        *,
        mesh: JobMesh,
        ops: BufferOps,
        purpose: str,
        scatters: bool,
    ) -> None:
        """The plan's indices are into `entries`."""
        self.plan = plan
        self.entries = entries
        self._ops = ops
        self._mesh = mesh

        # All entries of one plan agree in these.
        first = entries[next(iter(plan.starts))]
        self.dtype = first.dtype
        self.wide_dtype = first.wide_dtype
        self.is_whole = first.is_whole
        # Whether several pipeline stages hold its parameters.
        self.is_tied = first.spec.stages > 1
        # Backward reaches this parameter last.
        self.lowest_number = min(entries[index].spec.number for index in plan.starts)

        grid = first.spec.layout.grid
        scatter_axes = _scatter_axes(first.spec, scatters)
        replica_axes = [axis for axis in first.spec.summed_axes if axis not in scatter_axes]
        self.shard_group = mesh.group_in(grid, scatter_axes, f"{purpose}, scattered", GRADIENTS)
        self._replica_group = mesh.group_in(grid, replica_axes, f"{purpose}, summed", GRADIENTS)
        # In `shard_group`.
        self.rank = self.shard_group.rank if self.shard_group else 0
        # Whether this rank's shard counts toward its stage's norm, which needs each element once.
        self.is_first_replica = first.spec.is_first_replica(mesh.rank, besides=scatter_axes)

        self.staged: Tensor | None = None
        self.scattered: Tensor | None = None
        self.reduced: Tensor | None = None
        self._staged_indices: set[int] = set()

    def split(self, buffer: Tensor) -> list[Tensor]:
        """Splits a buffer of the bucket's size into a view for each rank of `shard_group`."""
        return [self._ops.view(buffer, start, stop) for start, stop in pairwise(self.plan.bounds)]

    def owned(self, index: int) -> tuple[int, int]:
        """Returns where this rank's shard of an entry starts and stops in the bucket."""
        return self.plan.owned(index, self.entries[index].size, self.rank)

    def gradient_of(self, index: int) -> Tensor:
        """Returns this rank's shard of an entry's reduced gradient, as a flat view."""
        if self.reduced is None:
            self.reduced = self._zero_shard()
        return self._view_in_shard(self.reduced, index)

    def slices_of(self, index: int) -> list[Tensor]:
        """Returns all that this rank has of a gradient, reduced or not.

        No collective may be in flight.
        """
        shards = [shard for shard in (self.scattered, self.reduced) if shard is not None]
        slices = [self._view_in_shard(shard, index) for shard in shards]
        if index in self._staged_indices:
            slices.append(self._staged_view(index))
        return slices

    def add(self, index: int, gradient: Tensor) -> None:
        """Stages one backward pass's gradient, scaled so that the sum over ranks is the mean."""
        scale = (self.entries[index].spec.scale or 1.0) * self._mesh.gradient_factor
        is_staged = index in self._staged_indices
        self._ops.put(self._staged_view(index), gradient, scale=scale, add=is_staged)
        self._staged_indices.add(index)

    def start_reduce_scatter(self) -> _Collective:
        """Starts to move `staged` into `scattered`."""
        staged = self._staging_buffer()
        self._zero_gaps(staged)
        self.staged = None
        self._staged_indices = set()

        work = None
        shard = staged
        if self.shard_group:
            parts = self.split(staged)
            shard = self._ops.empty(parts[self.rank].shape[0], self.wide_dtype)
            work = self.shard_group.reduce_scatter(shard, parts, blocking=False)

        def on_done() -> None:
            self.scattered = self._accumulate(self.scattered, shard)
            if shard is not staged:
                self._ops.release(staged)

        return _Collective(work, on_done)

    def start_all_reduce(self) -> _Collective:
        """Starts to move `scattered` into `reduced`."""
        shard = self._zero_shard() if self.scattered is None else self.scattered
        self.scattered = None

        work = None
        if self._replica_group:
            work = self._replica_group.all_reduce(shard, blocking=False)

        def on_done() -> None:
            self.reduced = self._accumulate(self.reduced, shard)

        return _Collective(work, on_done)

    def clear(self) -> None:
        """Drops all gradients."""
        if self.reduced is not None:
            self._ops.release(self.reduced)
        self.staged = None
        self.scattered = None
        self.reduced = None
        self._staged_indices = set()

    def _staging_buffer(self) -> Tensor:
        if self.staged is None:
            self.staged = self._ops.empty(self.plan.bounds[-1], self.wide_dtype)
        return self.staged

    def _staged_view(self, index: int) -> Tensor:
        start = self.plan.starts[index]
        return self._ops.view(self._staging_buffer(), start, start + self.entries[index].size)

    def _zero_gaps(self, staged: Tensor) -> None:
        """Zeroes the padding, and the entries that have had no gradient."""
        written = [(self.plan.starts[i], self.entries[i].size) for i in self._staged_indices]
        end = 0
        for start, size in sorted(written):
            if start > end:
                self._ops.zero(self._ops.view(staged, end, start))
            end = start + size
        self._ops.zero(self._ops.view(staged, end, self.plan.bounds[-1]))

    def _view_in_shard(self, shard: Tensor, index: int) -> Tensor:
        start, stop = self.owned(index)
        offset = self.plan.bounds[self.rank]
        return self._ops.view(shard, start - offset, stop - offset)

    def _zero_shard(self) -> Tensor:
        size = self.plan.bounds[self.rank + 1] - self.plan.bounds[self.rank]
        shard = self._ops.empty(size, self.wide_dtype)
        self._ops.zero(shard)
        return shard

    def _accumulate(self, total: Tensor | None, shard: Tensor) -> Tensor:
        if total is None:
            return shard
        self._ops.put(total, shard, scale=1.0, add=True)
        self._ops.release(shard)
        return total


class Reducer:
    """Decides when each bucket's collectives start.

    Every rank starts the same ones in the same order, whichever gradients it has seen.
    """

    def __init__(
        self,
        entries: Sequence[BucketEntry],
        *,
        mesh: JobMesh,
        ops: BufferOps,
        purpose: str,
        stage: int,
    ) -> None:
        """Stage 0 shards nothing. Stage 1 scatters in the last round, and stage 2 in every one."""
        scatters = stage > 0
        self.buckets = [
            Bucket(plan, entries, mesh=mesh, ops=ops, purpose=purpose, scatters=scatters)
            for plan in _plan_buckets(entries, scatters)
        ]
        log.debug("%s: %d parameters in %d buckets", purpose, len(entries), len(self.buckets))
        self.bucket_of = {index: bucket for bucket in self.buckets for index in bucket.plan.starts}
        # The entries of which this rank has seen a gradient, or has heard of another rank's.
        self.used: set[int] = set()
        # By comparing this, ranks can tell that they are in step.
        self.scatters_started = 0

        # The buckets that are scattered in every round.
        self._eager = [bucket for bucket in self.buckets if stage == 2 and bucket.shard_group]
        self._stage = stage
        self._mesh = mesh
        self._active = _active_reducers.setdefault(mesh, [])
        self._is_last_round = False
        # The buckets that this round has yet to scatter, in order.
        self._due: deque[Bucket] = deque()
        # For each bucket of this round, the entries whose gradients have not come yet.
        self._missing: dict[Bucket, set[int]] = {}
        self._scatters: deque[tuple[Bucket, _Collective]] = deque()
        self._all_reduces: deque[_Collective] = deque()
        # Their all-reduce includes other pipeline stages, so it waits for `finish`.
        self._tied: deque[Bucket] = deque()

    def begin_round(self, is_last: bool, expected: Iterable[int]) -> None:
        """Begins a backward pass. A bucket is sent once its `expected` gradients have come."""
        self._is_last_round = is_last
        self._due = deque(self.buckets if is_last else self._eager)
        self._missing = {bucket: set() for bucket in self._due}
        for index in expected:
            bucket = self.bucket_of[index]
            if bucket in self._missing:
                self._missing[bucket].add(index)
        if self not in self._active:
            self._active.append(self)

    def add(self, index: int, gradient: Tensor) -> None:
        """Stages a gradient, and sends the buckets that are full and next in line."""
        bucket = self.bucket_of[index]
        bucket.add(index, gradient)
        self.used.add(index)
        if bucket in self._missing:
            self._missing[bucket].discard(index)
        if self._mesh.must_order_buckets:
            return
        # The rank that we would wait for may be waiting for us in another collective.
        may_wait = not self._mesh.joins_data_ranks_in_backward
        for reducer in self._active:
            while reducer._due and not reducer._missing[reducer._due[0]]:
                reducer._start_next_scatter(may_wait)
                reducer._free_finished_scatters()
            if reducer._due:
                break

    def end_round(self) -> None:
        """Sends the remaining buckets, and waits for their reduce-scatters.

        It ends the other reducers' rounds too, since some rank may have started their collectives.
        """
        # Another rank may have more calls of `send_agreed` to make, as if it ran more layers.
        while self._mesh.agrees_on_buckets and _has_buckets_to_send(self._active):
            agreed = _agree(self._mesh, math.inf)
            if agreed == math.inf:
                break
            _send_before(self._active, agreed)
        for reducer in self._active:
            while reducer._due:
                reducer._start_next_scatter(may_wait=True)
        while self._active:
            self._active.pop(0)._wait_for_scatters()

    def finish(self) -> None:
        """Waits for the all-reduces. The last round's gradients must have reached all stages."""
        while self._tied:
            self._all_reduces.append(self._tied.popleft().start_all_reduce())
        while self._all_reduces:
            self._all_reduces.popleft().wait()

    def abandon_round(self) -> None:
        """Starts no more of the round's collectives, and waits for those in flight."""
        self._due.clear()
        self._is_last_round = False
        if self in self._active:
            self._active.remove(self)
        self._wait_for_scatters()
        self.finish()

    @property
    def has_unreduced(self) -> bool:
        """Whether this rank has a gradient that has not been through both collectives."""
        return any(
            bucket.staged is not None or bucket.scattered is not None for bucket in self.buckets
        )

    @property
    def has_late(self) -> bool:
        """Whether a gradient came after its bucket was scattered for that round."""
        return any(bucket.staged is not None for bucket in self._eager)

    def reduce_remaining(self, any_rank_has_late: bool) -> None:
        """Runs an extra round, for when some rank `has_unreduced`. Every rank calls it."""
        self.begin_round(is_last=True, expected=())
        if not any_rank_has_late:
            # The eager buckets have nothing to scatter, and need only their all-reduce.
            self._scatters.extend((bucket, _Collective()) for bucket in self._eager)
            self._due = deque(bucket for bucket in self._due if bucket not in self._eager)
        self.end_round()
        self.finish()

    def clear(self) -> None:
        """Drops all gradients."""
        self.used.clear()
        for bucket in self.buckets:
            bucket.clear()

    def _start_next_scatter(self, may_wait: bool) -> None:
        bucket = self._due.popleft()
        self.scatters_started += 1
        self._scatters.append((bucket, bucket.start_reduce_scatter()))
        while self._should_finish_oldest_scatter(may_wait):
            self._finish_oldest_scatter()

    def _free_finished_scatters(self) -> None:
        """Frees their buffers on the host. They stay in line for their all-reduce."""
        if not self._mesh.joins_data_ranks_in_backward:
            return
        for place, (bucket, scatter) in enumerate(list(self._scatters)):
            if scatter.work and scatter.work.done():
                scatter.wait()
                self._scatters[place] = (bucket, _Collective())

    def _should_finish_oldest_scatter(self, may_wait: bool) -> bool:
        # Never by what happens to be done, which would differ between ranks.
        if not self._scatters:
            return False
        oldest, _ = self._scatters[0]
        if oldest.shard_group is None:
            return True
        return may_wait and len(self._scatters) > _MAX_SCATTERS_IN_FLIGHT

    def _finish_oldest_scatter(self) -> None:
        bucket, scatter = self._scatters.popleft()
        scatter.wait()
        if not self._is_last_round:
            return
        if bucket.is_tied:
            self._tied.append(bucket)
        else:
            self._all_reduces.append(bucket.start_all_reduce())

    def _wait_for_scatters(self) -> None:
        while self._scatters:
            self._finish_oldest_scatter()


def send_agreed(mesh: JobMesh) -> None:
    """Sends the buckets that are full on all ranks of the stage, during a backward pass.

    Ranks that share a collective in backward must have called it equally often by then.
    """
    reducers = _active_reducers.get(mesh, [])
    if _has_buckets_to_send(reducers):
        _send_before(reducers, _agree(mesh, _first_incomplete(reducers)))


def _has_buckets_to_send(reducers: Sequence[Reducer]) -> bool:
    # Not by `_due`, which ranks that train different experts may empty at different times.
    return any(reducer._is_last_round or reducer._stage == 2 for reducer in reducers)


def _position(turn: int, bucket: Bucket) -> int:
    """Returns a bucket's place in the round, which is the same on all ranks that have it."""
    return (turn + 1) * _MAX_PARAMETERS - 1 - bucket.lowest_number


def _first_incomplete(reducers: Sequence[Reducer]) -> int:
    """Returns the position of the first bucket that lacks a gradient on this rank."""
    for turn, reducer in enumerate(reducers):
        for bucket in reducer._due:
            if reducer._missing[bucket]:
                return _position(turn, bucket)
    return len(reducers) * _MAX_PARAMETERS


def _agree(mesh: JobMesh, position: float) -> float:
    (lowest,) = mesh.reduce_on_host([position], *STAGE_AXES, op="min")
    return lowest


def _send_before(reducers: Sequence[Reducer], position: float) -> None:
    for turn, reducer in enumerate(reducers):
        # Only those of the last agreement, so that the new ones run beside backward.
        reducer._wait_for_scatters()
        while reducer._due and _position(turn, reducer._due[0]) < position:
            reducer._start_next_scatter(may_wait=False)


def _scatter_axes(spec: ParamSpec, scatters: bool) -> list[str]:
    return ["sharding"] if scatters and "sharding" in spec.summed_axes else []


def _plan_buckets(entries: Sequence[BucketEntry], scatters: bool) -> list[partition.Bucket]:
    """Groups like entries into buckets, in the order in which backward fills them."""
    last_first = sorted(range(len(entries)), key=lambda index: -entries[index].spec.number)
    by_kind: dict[Hashable, list[int]] = defaultdict(list)
    for index in last_first:
        entry = entries[index]
        spec = entry.spec
        kind = (spec.layout.grid, spec.sharded_axes, spec.summed_axes, entry.dtype, entry.is_whole)
        by_kind[kind].append(index)

    plans = []
    for indices in by_kind.values():
        first = entries[indices[0]]
        ranks = 1
        if _scatter_axes(first.spec, scatters):
            ranks = first.spec.layout.grid.size_of("sharding")
        growth = max(min(ranks, _MAX_RANKS_GROWN_FOR) // _RANKS_PER_BUCKET, 1)
        sizes = [entries[index].spec.max_local_size for index in indices]
        divide = partition.by_whole_parameters if first.is_whole else partition.in_even_slices
        for plan in divide(sizes, ranks, BUCKET_ELEMENTS * growth):
            starts = {indices[position]: start for position, start in plan.starts.items()}
            plans.append(plan._replace(starts=starts))

    # A bucket is full when backward has reached its earliest parameter.
    return sorted(plans, key=lambda plan: -min(entries[i].spec.number for i in plan.starts))
