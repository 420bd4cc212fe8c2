"""Writes a checkpoint's files, so that it appears whole or not at all.

`save`, the agents that persist a snapshot, and `elastic-ckpt` all take the same steps on a
`StagedCheckpoint`: `begin`, `prepare`, `write_rank_file` for each rank, and `commit`.
"""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Self

from elastic.checkpoint import save_plan
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.entries import Entries, TensorEntry, Value
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import STAGED, StoragePath, explain_os_errors
from elastic.checkpoint.storage.index import DATA_FILE, Index
from elastic.checkpoint.storage.safetensors import FileDigest, TensorWrite, write_file
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Shard

log = logging.getLogger(__name__)

# Gives the bytes of one shard of the tensor under a key, in order.
ShardReader = Callable[[Key, Shard], Iterable[memoryview]]

# Each holds a few slabs, or for an object store a part of its upload.
_MAX_THREADS = 4


class StagedCheckpoint:
    """A checkpoint that is being written.

    A new folder is filled under a hidden name, and renamed: it is `staged`. An existing one, or
    one in a bucket, mounted or not, is filled in place, with the index last. The `token` gives its
    files new names, so the checkpoint that is there stays good until its index is replaced.
    """

    def __init__(self, target: StoragePath, token: str, staged: bool) -> None:
        self.target = target
        self.token = token
        self.staged = staged
        self.folder = target.parent / f".{target.name}.{token}.partial" if staged else target
        # Named as a draft of the index is, and removed with those.
        self._marker = self.folder / f".{index.NAME}.{token}.partial"

    @classmethod
    def begin(cls, target: StoragePath) -> Self:
        """Checks that `target` can become a checkpoint, and draws a token. Leaves nothing there."""
        with explain_os_errors("write", target):
            exists = target.exists()
            if exists and not target.is_folder():
                raise CheckpointError(f"{target} is a file, and a checkpoint is a folder.")
            if exists and not index.is_ours(target) and (target / index.NAME).exists():
                raise CheckpointError(
                    f"{target / index.NAME} is another program's. Save to another folder."
                )
            staged = not exists and target.can_appear_whole()
        return cls(target, secrets.token_hex(4), staged)

    def file_of(self, rank: int) -> StoragePath:
        return self.folder / f"rank-{rank:05}.{self.token}.safetensors"

    def prepare(self) -> None:
        """Creates the folder that the files go to."""
        with explain_os_errors("create", self.folder):
            self.folder.make_folder()

    def show_to_other_nodes(self) -> None:
        """Makes `is_shared` true wherever the folder is mounted. A bucket shows no empty folder."""
        if self.folder.is_local and not self.staged:
            with explain_os_errors("write in", self.folder), self._marker.writing():
                pass

    def is_shared(self) -> bool:
        """Whether this node has the folder in which another has called `show_to_other_nodes`."""
        if not self.folder.is_local:
            return True
        return self.folder.is_folder() if self.staged else self._marker.exists()

    def write_rank_file(
        self,
        rank: int,
        entries: Entries,
        read_shard: ShardReader,
        *,
        extra: Sequence[TensorWrite] = (),
    ) -> FileDigest | None:
        """Writes `extra`, and the shards that `save_plan.assign_writers` has given to `rank`.

        Returns None, and makes no file, if that is nothing.
        """
        tensors = list(extra)
        for key, entry in save_plan.tensors_written_by(entries, rank).items():
            shard = entry.written.shard(entry.shape, rank)
            if shard and shard.pieces:
                chunks = partial(read_shard, key, shard)
                tensors.append(TensorWrite(values.name_of(key), entry.dtype, shard.shape, chunks))
        if not tensors:
            return None
        return write_file(self.file_of(rank), tensors)

    def index_of(
        self, digests: Mapping[int, FileDigest | None], entries: Entries, world_size: int
    ) -> Index:
        """Builds the index from what `write_rank_file` has returned for each rank."""
        files = {
            rank: (self.file_of(rank).name, digest)
            for rank, digest in sorted(digests.items())
            if digest is not None
        }
        return Index(saved=time.time(), world_size=world_size, files=files, entries=entries)

    def commit(
        self, new_index: Index, marks: Iterable[str] = (), *, may_have_rival: bool = False
    ) -> None:
        """Makes the checkpoint appear, along with an empty file for each name in `marks`.

        A rival is another process that writes the same state to the same name.
        """
        with explain_os_errors("write", self.target):
            self._check_files_are_visible(new_index)
            for mark in marks:
                (self.folder / mark).replace_with(b"")
            self.folder.sync()
            try:
                (self.folder / index.NAME).replace_with(new_index.to_bytes())
                if self.staged:
                    self.folder.move_to(self.target)
            except OSError as error:
                # In place, the index may have been replaced after all, unless that was refused.
                if self.staged or isinstance(error, PermissionError):
                    self.discard()
                raise
        log.debug("committed %s, with %d data files", self.target, len(new_index.files))
        try:
            if may_have_rival and self.target.may_be_bucket():
                # Its index may yet replace this one, so its files stay until the folder is pruned.
                self._marker.remove()
            else:
                self._remove_older()
        except OSError as error:
            log.debug("cannot remove the older files of %s: %s", self.target, error)

    def discard(self) -> None:
        """Removes what has been written, as far as storage allows."""
        log.debug("discarding the unfinished checkpoint in %s", self.folder)
        try:
            if self.staged:
                self.folder.remove()
                return
            for name in self.folder.names():
                data_file = DATA_FILE.fullmatch(name)
                if data_file and data_file[1] == self.token:
                    (self.folder / name).remove()
            if self.folder.is_local:
                self._marker.remove()
                if self.folder.may_be_bucket() and not self.folder.names():
                    self.folder.remove()
        except OSError as error:
            log.debug("cannot discard %s: %s", self.folder, error)

    def _check_files_are_visible(self, new_index: Index) -> None:
        present = set(self.folder.names())
        for rank, (name, _) in new_index.files.items():
            if name not in present:
                self.discard()
                raise CheckpointError(
                    f"rank 0 cannot see the file that rank {rank} wrote in {self.target}. "
                    "Save to a folder that all nodes share, or to a URL."
                )

    def _remove_older(self) -> None:
        """Removes the checkpoint that was here, and what killed saves to this name have left."""
        target = self.target
        for name in target.names():
            data_file = DATA_FILE.fullmatch(name)
            if (data_file and data_file[1] != self.token) or index.is_draft(name):
                (target / name).remove()
        if not target.is_local:
            target.abort_uploads(lambda path: bool(DATA_FILE.fullmatch(path)))
            return
        for name in target.parent.names():
            staged = STAGED.fullmatch(name)
            if staged and staged[1] == target.name:
                (target.parent / name).remove()


def summed(layout: Layout) -> Layout:
    """Returns the layout that a tensor has once reading it has added its partial terms up."""
    return replace(layout, partial=()) if layout.partial else layout


def write_checkpoint(
    state: object,
    target: StoragePath,
    world_size: int = 1,
    *,
    saved: float | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> None:
    """Writes, in one process, the files that `world_size` ranks would have written.

    `state` has `LazyTensor`s. One with no layout is replicated over the whole world. `saved` is
    the time to record, and `progress` is told each number of bytes written.
    """
    table = FlatState(state, probe_tensors=False).describe()
    entries = table.shared
    _settle_entries(entries, world_size)
    save_plan.assign_writers(entries)
    tensors = dict(table.lazy)
    for key, tensor in table.tensors.items():
        tensors[key] = LazyTensor.of_array(tensor.memory.read())
    checkpoint = StagedCheckpoint.begin(target)
    failed = Event()

    def read_shard(key: Key, shard: Shard) -> Iterator[memoryview]:
        for chunk in tensors[key].chunks(shard):
            if failed.is_set():
                raise InterruptedError
            yield chunk
            progress(len(chunk))

    def write(rank: int) -> FileDigest | None:
        return checkpoint.write_rank_file(rank, entries, read_shard)

    grids = {entry.written.grid for entry in entries.values() if isinstance(entry, TensorEntry)}
    ranks = sorted({rank for grid in grids for rank in grid.ranks})
    # One more than there are cores, since one is often waiting for the disk.
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) + 1, _MAX_THREADS))
    try:
        checkpoint.prepare()
        digests = dict(zip(ranks, pool.map(write, ranks), strict=True))
    except BaseException:
        failed.set()
        pool.shutdown(cancel_futures=True)
        checkpoint.discard()
        raise
    pool.shutdown()
    new_index = checkpoint.index_of(digests, entries, world_size)
    if saved is not None:
        new_index = replace(new_index, saved=saved)
    checkpoint.commit(new_index)


def _settle_entries(entries: Entries, world_size: int) -> None:
    """Does what merging the ranks' tables would: each tensor gets a layout, and names a value."""
    replicated = Layout(Grid.of_ranks(range(world_size)))
    for key, entry in entries.items():
        if isinstance(entry, TensorEntry):
            entry.layout = summed(entry.layout or replicated)
            entry.layout.check(entry.shape)
        elif isinstance(entry, Value):
            entries[key] = Value(entry.encoded)
