"""Has the ranks that hold the same shards read them from storage once, and pass them on.

Such replicas take their shards as one stream of slabs, a window at a time. Each reads a part of the
window, and an all-gather on the host gives it the rest, while the next window is being read.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from elastic.checkpoint.load_plan import TensorFill
from elastic.checkpoint.state.lazy import SLAB_BYTES, LazyTensor
from elastic.checkpoint.sync import RankSync
from elastic.collectives.errors import CollectiveError
from elastic.collectives.grpc.group import GrpcGroup
from elastic.collectives.store import Store
from elastic.dtypes import Array
from elastic.sharding.box import Box
from elastic.sharding.layout import Layout

log = logging.getLogger(__name__)

# Gets some of the job's ranks, and this one's index among them. Only those ranks call it.
GroupMaker = Callable[[Sequence[int], int], GrpcGroup]
# Sets a live tensor from a saved one.
FillTensor = Callable[[TensorFill], None]
_Replicas = tuple[int, ...]

# Each rank's memory holds two.
WINDOW_BYTES = 128 << 20
# Less takes no longer to read than it takes to connect.
_MIN_BYTES = 1 << 20
_THREADS = 8
_ALIGNMENT = 16
# In seconds. All ranks are there by then, so only a firewall takes this long.
_CONNECT_TIMEOUT = 20.0


class _Slab(NamedTuple):
    """A box of a saved tensor, and its place in a window."""

    source: LazyTensor
    box: Box
    start: int
    stop: int

    def view_in(self, window: Array) -> Array:
        flat = window[self.start : self.stop].view(self.source.dtype.numpy)
        return flat.reshape(self.box.shape)


def host_groups(store: Store, timeout: float) -> GroupMaker:
    """Returns a maker of groups on the host, which wait for no device."""
    return lambda ranks, index: GrpcGroup("checkpoint", ranks, index, store=store, timeout=timeout)


def fill_replicas(
    fills: list[TensorFill], sync: RankSync, make_group: GroupMaker, fill_tensor: FillTensor
) -> list[TensorFill]:
    """Fills the tensors of which other ranks hold the same shard. Every rank calls it.

    Returns the rest, for this rank to read alone. That is all, if it cannot reach those ranks.
    """
    shared = _by_replicas(fills, sync)
    groups: list[GrpcGroup] = []
    done: set[int] = set()

    def make_groups() -> bool:
        try:
            groups.extend(make_group(ranks, ranks.index(sync.rank)) for ranks in shared)
        except (CollectiveError, OSError) as error:
            log.debug("every replica reads for itself: %s", error)
            return False
        return True

    def fill_all() -> None:
        for group in groups:
            _connect(group)
        with ThreadPoolExecutor(_THREADS) as pool:
            for group, its_fills in zip(groups, shared.values(), strict=True):
                slabs = _stream(its_fills, group, pool, rank=sync.rank)
                for fill in its_fills:
                    source = replace(fill.source, read=partial(_take, slabs))
                    fill_tensor(fill._replace(source=source))
                    done.add(id(fill))

    def fill_or_abort() -> None:
        try:
            fill_all()
        except BaseException as error:
            # Or the others would wait for this rank's parts.
            for group in groups:
                group.abort("it cannot load its part")
            if not isinstance(error, CollectiveError):
                raise
            # If another rank's error is the cause, `gather` raises that.
            log.debug("this replica reads the rest for itself: %s", error)

    try:
        if all(sync.gather(make_groups)):
            sync.gather(fill_or_abort)
    finally:
        for group in groups:
            group.leave()
    return [fill for fill in fills if id(fill) not in done]


def _by_replicas(fills: list[TensorFill], sync: RankSync) -> dict[_Replicas, list[TensorFill]]:
    """Sorts the fills by the ranks that need the same bytes, in an order that all ranks share."""
    named = {_name_of(fill): fill for fill in fills if _may_have_replicas(fill, sync.rank)}
    # Ranks may have different keys, as the stages of a pipeline do, or have them in another order.
    listings = [
        (ranks, dict.fromkeys(named if names is None else names))
        for ranks, names in sync.gather_distinct(lambda: list(named))
    ]
    # Layers repeat their layouts, and a job may have thousands of ranks.
    known: dict[Hashable, _Replicas] = {}
    shared: dict[_Replicas, list[TensorFill]] = defaultdict(list)
    for name in dict.fromkeys(name for _, names in listings for name in names if name in named):
        layout = named[name].target.layout
        holders = [ranks for ranks, names in listings if name in names]
        case = tuple(ranks[0] for ranks in holders), layout and (layout.grid, layout.replica_axes)
        if case not in known:
            known[case] = _replicas_among(holders, layout, sync.rank)
        shared[known[case]].append(named[name])
    return {
        ranks: its_fills
        for ranks, its_fills in sorted(shared.items())
        if len(ranks) > 1 and sum(fill.source.nbytes for fill in its_fills) >= _MIN_BYTES
    }


def _may_have_replicas(fill: TensorFill, rank: int) -> bool:
    layout = fill.target.layout
    if layout and (layout.replicas == 1 or layout.partial or rank not in layout.grid):
        return False
    return bool(fill.source.nbytes)


def _name_of(fill: TensorFill) -> str:
    """Returns a short text that is equal on ranks that read one tensor in one way."""
    target = fill.target
    layout = target.layout
    # By its hash, since the grid lists every rank. Python salts no hash of integers.
    how = layout and (hash(layout.grid.ranks), layout.grid.shape, layout.splits, layout.flat)
    return xxh3_64_hexdigest(repr((fill.key, how, target.fused_parts)).encode())


def _replicas_among(holders: list[list[int]], layout: Layout | None, rank: int) -> _Replicas:
    ranks = {holder for some in holders for holder in some}
    if layout:
        grid = layout.grid
        first = grid.place(grid.coordinates(layout.first_replica(rank)))
        ranks &= {grid.ranks[first + step] for step in layout.replica_steps}
    return tuple(sorted(ranks))


def _connect(group: GrpcGroup) -> None:
    timeout = group.timeout
    group.timeout = min(timeout, _CONNECT_TIMEOUT)
    group.barrier()
    group.timeout = timeout


def _stream(
    fills: list[TensorFill], group: GrpcGroup, pool: Executor, *, rank: int
) -> Iterator[tuple[Box, Array]]:
    """Yields each slab of this rank's shards, in order. Each is valid until the next."""
    windows = _cut_into_windows(fills, rank)
    size = max(slabs[-1].stop for slabs in windows)
    buffers = [np.empty(size, np.uint8) for _ in windows[:2]]

    def start_reading(number: int) -> tuple[list[Array], list[Future[None]]]:
        buffer = buffers[number % 2]
        runs = _deal(windows[number], group.size, turn=number)
        parts = [buffer[run[0].start : run[-1].stop] if run else buffer[:0] for run in runs]
        # Neighbours stay on one thread, since a remote read fetches what follows it too.
        tasks = _deal(runs[group.rank], _THREADS, turn=0)
        return parts, [pool.submit(_read, slabs, buffer) for slabs in tasks if slabs]

    upcoming = start_reading(0)
    for number, slabs in enumerate(windows):
        parts, reads = upcoming
        if number + 1 < len(windows):
            upcoming = start_reading(number + 1)
        for read in reads:
            read.result()
        group.all_gather(parts, parts[group.rank])
        for slab in slabs:
            yield slab.box, slab.view_in(buffers[number % 2])


def _cut_into_windows(fills: list[TensorFill], rank: int) -> list[list[_Slab]]:
    windows: list[list[_Slab]] = [[]]
    start = 0
    for target, source, _ in fills:
        boxes = [Box.whole(target.shape)]
        if target.layout:
            shard = target.layout.shard(target.shape, rank)
            boxes = [piece.box for piece in shard.pieces] if shard else []
        for box in (slab for piece in boxes for slab in _slabs_of(piece, source.dtype.size)):
            nbytes = box.size * source.dtype.size
            if start and start + nbytes > WINDOW_BYTES:
                windows.append([])
                start = 0
            windows[-1].append(_Slab(source, box, start, start + nbytes))
            start += nbytes + -nbytes % _ALIGNMENT
    return windows


def _slabs_of(box: Box, element_bytes: int) -> Iterator[Box]:
    return box.slabs(SLAB_BYTES // element_bytes)


def _deal(slabs: list[_Slab], readers: int, *, turn: int) -> list[list[_Slab]]:
    """Gives each reader a run of about as many bytes. Where few get one, they take turns."""
    runs: list[list[_Slab]] = [[] for _ in range(readers)]
    if slabs:
        start = slabs[0].start
        total = slabs[-1].stop - start
        busy = min(readers, math.ceil(total / SLAB_BYTES))
        for slab in slabs:
            run = (slab.start - start) * busy // total
            runs[(turn * busy + run) % readers].append(slab)
    return runs


def _read(slabs: list[_Slab], window: Array) -> None:
    for slab in slabs:
        slab.source.read(slab.box, slab.view_in(window))


def _take(slabs: Iterator[tuple[Box, Array]], box: Box, out: Array) -> None:
    """Stands in for a saved tensor's `read`."""
    for wanted in _slabs_of(box, out.itemsize):
        found, values = next(slabs)
        assert found == wanted, "the shards are not read in the order of the stream"
        out[wanted.slices_in(box)] = values
