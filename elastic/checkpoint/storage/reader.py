"""A stored checkpoint, as a state whose tensors are read on demand."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from math import prod
from typing import Any

from elastic import descriptors
from elastic.checkpoint.errors import DamagedError
from elastic.checkpoint.state import entries, values
from elastic.checkpoint.state.entries import TensorEntry
from elastic.checkpoint.state.lazy import LazyTensor, run_copies
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.checkpoint.storage.safetensors import FileDigest, TensorFile
from elastic.dtypes import Array
from elastic.sharding.box import Box, Piece, Shape
from elastic.sharding.layout import Layout
from elastic.sharding.planner import Copy, GapError, plan


class CheckpointReader(AbstractContextManager["CheckpointReader"]):
    """An open checkpoint. `state` is the script's, and `extra` what `job.steps` has added."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self.index = index.read_index(folder)
        self._frozen: CheckpointReader | None = _open_frozen(folder, self.index.frozen)
        self._files: dict[int, TensorFile] = {}
        self._opening = threading.Lock()
        self._tensors: dict[Key, LazyTensor] = {}
        # Layers repeat their shapes. Bounded, since a tool that streams asks for each box once.
        self._plan = functools.lru_cache(maxsize=64)(self._make_plan)
        # Files stay open, so that one that is replaced or pruned meanwhile can still be read.
        descriptors.make_room_for(len(self.index.files))
        try:
            frozen = self._frozen.state if self._frozen else {}
            self.state: Any = entries.nest(self.index.entries, self._tensor, frozen)
            self.extra = entries.nest_extra(self.index.entries, self._tensor)
        except index.MALFORMED as error:
            raise index.invalid(folder, error) from None

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        # Its tensors refer back to it, and would otherwise wait for the garbage collector.
        self.state = None
        self.extra = {}
        self._tensors.clear()
        self.index.entries.clear()
        while self._files:
            self._files.popitem()[1].close()
        if self._frozen:
            self._frozen.close()

    @property
    def data_files(self) -> list[tuple[StoragePath, FileDigest]]:
        """Its rank files, and those of its frozen weights."""
        own = [(self.folder / name, digest) for name, digest in self.index.files.values()]
        return own + (self._frozen.data_files if self._frozen else [])

    def _tensor(self, key: Key, entry: TensorEntry) -> LazyTensor:
        if entry.tied is not None:
            key = entry.tied
            first = self.index.entries[key]
            assert isinstance(first, TensorEntry)
            entry = first
        if key not in self._tensors:
            self._tensors[key] = LazyTensor(
                dtype=entry.dtype,
                shape=entry.shape,
                read=functools.partial(self._read, key, entry),
                layout=entry.layout,
                framework=entry.framework,
                is_buffer=entry.is_buffer,
            )
        return self._tensors[key]

    def _read(self, key: Key, entry: TensorEntry, box: Box, out: Array) -> None:
        name = values.name_of(key)

        def read(rank: int, piece: Piece, target: Array) -> None:
            file = self._files.get(rank) or self.file_of(rank)
            slot = file.slots.get(name)
            if slot is None or slot.size != lengths[rank] * entry.dtype.size:
                raise DamagedError.of(
                    file.file, f"it lacks the shard of {name} that it should have"
                )
            file.read(slot, piece, target)

        try:
            copies, lengths = self._plan(entry.layout, entry.replica, entry.shape, box)
        except GapError as gap:
            raise DamagedError.of(self.folder / index.NAME, GapError(name, gap.box)) from None
        run_copies(copies, box, out, read)

    def _make_plan(
        self, layout: Layout, replica: int, shape: Shape, box: Box
    ) -> tuple[list[Copy], dict[int, int]]:
        """Returns the copies that fill a box, and how many elements each file should have."""
        written = entries.as_written(layout, replica)
        copies = plan("", shape, written, box, present=self.index.files)
        shards = {copy.holder: written.shard(shape, copy.holder) for copy in copies}
        return copies, {rank: prod(shard.shape) for rank, shard in shards.items() if shard}

    def file_of(self, rank: int) -> TensorFile:
        """Returns a rank's file, which is opened on first use."""
        with self._opening:
            if rank not in self._files:
                name, digest = self.index.files[rank]
                self._files[rank] = TensorFile(self.folder / name, digest)
            return self._files[rank]


def verify(
    file: StoragePath, digest: FileDigest, progress: Callable[[int], object] = lambda _: None
) -> None:
    """Checks every byte of one of a reader's `data_files`. Raises `DamagedError`."""
    with TensorFile(file, digest) as opened:
        opened.verify(progress)


def _open_frozen(folder: StoragePath, name: str | None) -> CheckpointReader | None:
    if name is None:
        return None
    frozen = index.frozen_beside(folder, name)
    with explain_os_errors("read", frozen):
        if not frozen.exists():
            raise DamagedError(
                f"{folder} has its frozen weights in {frozen}, which does not exist. Copy "
                f"{index.FROZEN}/{name} along with the checkpoint."
            )
    if index.read_index(frozen).frozen:
        raise DamagedError.of(frozen / index.NAME, "it has frozen weights of its own")
    return CheckpointReader(frozen)
