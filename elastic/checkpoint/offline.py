"""One process writes the files that a whole mesh would have, from lazy tensors."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Event

from elastic.checkpoint import save_plan
from elastic.checkpoint.state import values
from elastic.checkpoint.state.entries import TensorEntry, Value
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import Frameworks
from elastic.checkpoint.storage.directory import StagedCheckpoint
from elastic.checkpoint.storage.filesystem import StoragePath
from elastic.checkpoint.storage.index import Index
from elastic.checkpoint.storage.safetensors import FileDigest, TensorWrite, write_file
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Shard

# Each holds a few slabs, or for an object store a part of its upload.
_MOST_THREADS = 4


def write_checkpoint(
    state: object,
    target: StoragePath,
    world_size: int = 1,
    saved: float | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> None:
    """`state` has `LazyTensor`s. One with no layout is replicated over the whole world."""
    survey = FlatState(state, Frameworks())
    everywhere = Layout(Grid.of_ranks(range(world_size)))
    entries = survey.shared
    for key, entry in entries.items():
        if isinstance(entry, TensorEntry):
            # Reading has added the terms up.
            layout = entry.layout or everywhere
            entry.layout = replace(layout, partial=()) if layout.partial else layout
            entry.layout.check(entry.shape)
        elif isinstance(entry, Value):
            entries[key] = Value(entry.encoded)
    tensors = survey.lazy | {
        k: LazyTensor.of_array(h.memory.read()) for k, h in survey.held.items()
    }
    save_plan.assign_writers(entries)
    draft = StagedCheckpoint.begin(target)
    failed = Event()

    def chunks(tensor: LazyTensor, shard: Shard) -> Iterator[memoryview]:
        for chunk in tensor.chunks(shard):
            if failed.is_set():
                raise InterruptedError
            yield chunk
            progress(len(chunk))

    def write(rank: int) -> FileDigest | None:
        outgoing = []
        for key in save_plan.share_of(entries, rank):
            record = entries[key]
            assert isinstance(record, TensorEntry)
            if (shard := record.written.shard(record.shape, rank)) and shard.pieces:
                data = partial(chunks, tensors[key], shard)
                outgoing.append(TensorWrite(values.name_of(key), record.dtype, shard.shape, data))
        return write_file(draft.file_of(rank), outgoing) if outgoing else None

    grids = {it.written.grid for it in entries.values() if isinstance(it, TensorEntry)}
    ranks = sorted({rank for grid in grids for rank in grid.ranks})
    # One more than there are cores, since one is often waiting for the disk.
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) + 1, _MOST_THREADS))
    try:
        draft.prepare()
        seals = dict(zip(ranks, pool.map(write, ranks), strict=True))
    except BaseException:
        failed.set()
        pool.shutdown(cancel_futures=True)
        draft.discard()
        raise
    pool.shutdown()
    files = {rank: (draft.file_of(rank).name, seal) for rank, seal in seals.items() if seal}
    draft.commit(Index(time.time() if saved is None else saved, world_size, files, entries))
