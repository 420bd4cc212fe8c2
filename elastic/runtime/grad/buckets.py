"""Gradients, reduced in buckets while backward runs. It knows no framework.

A gradient is added to its bucket's `staged` buffer. A reduce-scatter over `sharding` leaves each
rank its share in `fresh`, and an all-reduce over the other replicas moves that to `total`.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from elastic.collectives.group import Tensor, Work
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh
from elastic.sharding import partition

BUCKET_ELEMENTS = 4 << 20
# Over more ranks than the first a bucket grows, or each one's slice would cost more to handle than
# to send. Over more than the second, memory counts for more.
_RANKS_IN_A_BUCKET = 32
_MOST_RANKS_GROWN_FOR = 1024
_MOST_UNDER_WAY = 2
# The reducers that one backward pass feeds, such as those of two models. They take turns.
_in_round: WeakKeyDictionary[JobMesh, list["Reducer"]] = WeakKeyDictionary()


class Arithmetic(Protocol):
    """On flat tensors."""

    def part(self, buffer: Tensor, start: int, stop: int) -> Tensor:
        """A view, which may be empty."""

    def empty(self, size: int, dtype: Any) -> Tensor: ...

    def release(self, buffer: Tensor) -> None:
        """Nothing will use what `empty` gave any more."""

    def clear(self, target: Tensor) -> None: ...

    def put(self, target: Tensor, source: Tensor, scale: float, add: bool) -> None: ...


class BucketEntry(NamedTuple):
    spec: ParamSpec
    # How many elements this rank holds.
    size: int
    dtype: Hashable
    # That of its gradient's sum, which is float32 at least.
    wide_dtype: Any
    # Whether its owner must have all of it.
    is_whole: bool = False


class Bucket:
    def __init__(
        self,
        plan: partition.Bucket,
        entries: Sequence[BucketEntry],
        mesh: JobMesh,
        arithmetic: Arithmetic,
        purpose: str,
        shards: bool,
    ) -> None:
        """The plan's indices are into `members`, and those in one plan are all of a kind."""
        self.plan = plan
        self._entries = entries
        self._arithmetic = arithmetic
        self._mesh = mesh
        self.kind = kind = entries[next(iter(plan.starts))]
        layout = kind.spec.layout
        axes = kind.spec.summed_axes
        scattered = _scattered_axes(kind.spec, shards)
        self.shard_group = mesh.group_in(layout.grid, scattered, f"{purpose}, scattered")
        others = [axis for axis in axes if axis not in scattered]
        self._replicas = mesh.group_in(layout.grid, others, f"{purpose}, summed")
        self.rank = self.shard_group.rank if self.shard_group else 0
        # Whether this rank's share counts toward its stage's norm, which needs each element once.
        self.is_first_replica = kind.spec.is_first_replica(mesh.rank, besides=scattered)
        self.staged: Tensor | None = None
        self.fresh: Tensor | None = None
        self.total: Tensor | None = None
        self._written: set[int] = set()

    def parts(self, buffer: Tensor) -> list[Tensor]:
        return [self._arithmetic.part(buffer, *ends) for ends in pairwise(self.plan.bounds)]

    def owned(self, index: int) -> tuple[int, int]:
        return self.plan.owned(index, self._entries[index].size, self.rank)

    def gradient_of(self, index: int) -> Tensor:
        """What this rank owns of it, once it is reduced."""
        if self.total is None:
            self.total = self._zero_share()
        return self._slice_of_share(self.total, index)

    def slices_of(self, index: int) -> list[Tensor]:
        """All that this rank has of the gradient, reduced or not. No call may be under way."""
        shares = [share for share in (self.fresh, self.total) if share is not None]
        slices = [self._slice_of_share(share, index) for share in shares]
        if index in self._written:
            start = self.plan.starts[index]
            stop = start + self._entries[index].size
            slices.append(self._arithmetic.part(self.staged, start, stop))
        return slices

    def add(self, index: int, gradient: Tensor) -> None:
        entry = self._entries[index]
        start = self.plan.starts[index]
        target = self._arithmetic.part(self._staging(), start, start + entry.size)
        scale = (entry.spec.scale or 1.0) * self._mesh.gradient_factor
        self._arithmetic.put(target, gradient, scale, index in self._written)
        self._written.add(index)

    def scatter(self) -> tuple[Work | None, Callable[[], None]]:
        """The call that it has started, and what to do when that has ended."""
        staged = self._staging()
        end = 0
        for start, size in sorted(
            (self.plan.starts[i], self._entries[i].size) for i in self._written
        ):
            if start > end:
                self._arithmetic.clear(self._arithmetic.part(staged, end, start))
            end = start + size
        self._arithmetic.clear(self._arithmetic.part(staged, end, self.plan.bounds[-1]))
        self.staged = None
        self._written = set()

        work = None
        share = staged
        if self.shard_group:
            parts = self.parts(staged)
            share = self._arithmetic.empty(parts[self.rank].shape[0], self.kind.wide_dtype)
            work = self.shard_group.reduce_scatter(share, parts, blocking=False)

        def keep() -> None:
            self.fresh = self._sum(self.fresh, share)
            if share is not staged:
                self._arithmetic.release(staged)

        return work, keep

    def sum(self) -> tuple[Work | None, Callable[[], None]]:
        share = self._zero_share() if self.fresh is None else self.fresh
        self.fresh = None

        def keep() -> None:
            self.total = self._sum(self.total, share)

        replicas = self._replicas
        return replicas.all_reduce(share, blocking=False) if replicas else None, keep

    def forget(self) -> None:
        if self.total is not None:
            self._arithmetic.release(self.total)
        self.staged = self.fresh = self.total = None
        self._written = set()

    def _slice_of_share(self, share: Tensor, index: int) -> Tensor:
        start, stop = (end - self.plan.bounds[self.rank] for end in self.owned(index))
        return self._arithmetic.part(share, start, stop)

    def _zero_share(self) -> Tensor:
        size = self.plan.bounds[self.rank + 1] - self.plan.bounds[self.rank]
        share = self._arithmetic.empty(size, self.kind.wide_dtype)
        self._arithmetic.clear(share)
        return share

    def _staging(self) -> Tensor:
        if self.staged is None:
            self.staged = self._arithmetic.empty(self.plan.bounds[-1], self.kind.wide_dtype)
        return self.staged

    def _sum(self, earlier: Tensor | None, share: Tensor) -> Tensor:
        if earlier is None:
            return share
        self._arithmetic.put(earlier, share, 1.0, add=True)
        self._arithmetic.release(share)
        return earlier


class Reducer:
    """Every rank starts the same calls in the same order, whichever gradients it has seen."""

    def __init__(
        self,
        entries: Sequence[BucketEntry],
        mesh: JobMesh,
        arithmetic: Arithmetic,
        purpose: str,
        stage: int,
    ) -> None:
        """Stage 0 shards nothing. Stage 1 scatters in the last round, and stage 2 in every one."""
        self.buckets = [
            Bucket(plan, entries, mesh, arithmetic, purpose, stage > 0)
            for plan in _plans(entries, stage > 0)
        ]
        self.bucket_of = {i: bucket for bucket in self.buckets for i in bucket.plan.starts}
        # Of which this rank has seen a gradient, or has heard of another rank's.
        self.used: set[int] = set()
        # How many it has started, by which ranks can tell that they are in step.
        self.scatters = 0
        self._eager = [bucket for bucket in self.buckets if stage == 2 and bucket.shard_group]
        # With experts, the rank that we would wait for may be waiting for our tokens.
        self._may_wait = mesh.ep == 1
        self._is_last = False
        self._in_round = _in_round.setdefault(mesh, [])
        self._due: deque[tuple[Bucket, set[int]]] = deque()
        self._scattering: deque[tuple[Bucket, Work | None, Callable[[], None]]] = deque()
        self._summing: list[tuple[Work | None, Callable[[], None]]] = []
        # Those that several pipeline stages hold.
        self._tied: list[Bucket] = []
        self._awaited: dict[Bucket, set[int]] = {}

    def begin_round(self, is_last: bool, expected: Iterable[int]) -> None:
        """A round is one backward pass. A bucket leaves once its `expected` gradients have come."""
        self._is_last = is_last
        self._awaited = {bucket: set() for bucket in (self.buckets if is_last else self._eager)}
        for index in expected:
            self._awaited.get(self.bucket_of[index], set()).add(index)
        self._due = deque(self._awaited.items())
        if self not in self._in_round:
            self._in_round.append(self)

    def add(self, index: int, gradient: Tensor) -> None:
        bucket = self.bucket_of[index]
        bucket.add(index, gradient)
        self.used.add(index)
        self._awaited.get(bucket, set()).discard(index)
        for reducer in self._in_round:
            while reducer._due and not reducer._due[0][1]:
                reducer._scatter_next()
            if reducer._due:
                break

    def end_round(self) -> None:
        """It ends the others' too, since some rank may have started their calls already."""
        for reducer in self._in_round:
            while reducer._due:
                reducer._scatter_next()
        while self._in_round:
            reducer = self._in_round.pop(0)
            while reducer._scattering:
                reducer._finish_scatter()

    def finish(self) -> None:
        """After the last round, and after its gradients have gone to the earlier stages."""
        while self._tied:
            self._summing.append(self._tied.pop(0).sum())
        while self._summing:
            _finish(*self._summing.pop(0))

    def abandon_round(self) -> None:
        """Starts no more of its calls, and waits for those under way."""
        self._due.clear()
        self._is_last = False
        if self in self._in_round:
            self._in_round.remove(self)
        while self._scattering:
            self._finish_scatter()
        self.finish()

    def left_over(self) -> tuple[bool, bool]:
        """Whether anything is not yet reduced, and whether any of that missed its own round."""
        return (
            any(b.staged is not None or b.fresh is not None for b in self.buckets),
            any(bucket.staged is not None for bucket in self._eager),
        )

    def settle(self, anyone_missed: bool) -> None:
        """For when some rank has something left over."""
        self.begin_round(True, ())
        if not anyone_missed:
            self._scattering += [(bucket, None, lambda: None) for bucket in self._eager]
            self._due = deque(due for due in self._due if due[0] not in self._eager)
        self.end_round()
        self.finish()

    def forget(self) -> None:
        self.used.clear()
        for bucket in self.buckets:
            bucket.forget()

    def _scatter_next(self) -> None:
        bucket, _ = self._due.popleft()
        self.scatters += 1
        self._scattering.append((bucket, *bucket.scatter()))
        # Never by what happens to be done, which would differ between ranks.
        while self._scattering and (
            self._scattering[0][1] is None
            or (self._may_wait and len(self._scattering) > _MOST_UNDER_WAY)
        ):
            self._finish_scatter()

    def _finish_scatter(self) -> None:
        bucket, work, keep = self._scattering.popleft()
        _finish(work, keep)
        if self._is_last and bucket.kind.spec.layout.grid.size_of("pp") > 1:
            self._tied.append(bucket)
        elif self._is_last:
            self._summing.append(bucket.sum())


def _finish(work: Work | None, keep: Callable[[], None]) -> None:
    if work:
        work.result()
    keep()


def _scattered_axes(spec: ParamSpec, shards: bool) -> list[str]:
    return ["sharding"] if shards and "sharding" in spec.summed_axes else []


def _plans(entries: Sequence[BucketEntry], shards: bool) -> list[partition.Bucket]:
    """In the order in which backward fills them."""
    kinds: dict[Hashable, list[int]] = defaultdict(list)
    for index in sorted(range(len(entries)), key=lambda index: -entries[index].spec.number):
        spec, _, dtype, _, is_whole = entries[index]
        kinds[spec.layout.grid, spec.sharded_axes, spec.summed_axes, dtype, is_whole].append(index)

    plans = []
    for indices in kinds.values():
        first = entries[indices[0]]
        grid = first.spec.layout.grid
        ranks = grid.size_of("sharding") if _scattered_axes(first.spec, shards) else 1
        share_out = partition.by_whole_parameters if first.is_whole else partition.in_even_slices
        most = BUCKET_ELEMENTS * max(min(ranks, _MOST_RANKS_GROWN_FOR) // _RANKS_IN_A_BUCKET, 1)
        for plan in share_out([entries[i].spec.room for i in indices], ranks, most):
            plans.append(plan._replace(starts={indices[i]: at for i, at in plan.starts.items()}))
    return sorted(plans, key=lambda plan: -min(entries[i].spec.number for i in plan.starts))
