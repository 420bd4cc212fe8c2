"""Holds an agent's parts of snapshots, in buffers that are used again and again."""

import itertools
import logging
import mmap
import os
import threading
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from elastic import cgroups, descriptors
from elastic.formatting import size
from elastic.snapshot.metadata import NO_SNAPSHOT, PartMetadata, SnapshotId, SnapshotStep

log = logging.getLogger(__name__)

# Plain values and generators vary a little in size.
_SLACK_BYTES = 64 << 10
# One checkpoint may be being written while the next waits.
_KEPT_FOR_SAVING = 2
# A buffer that has been free through so many commits is given back.
_MOST_IDLE_COMMITS = 2


class ShortOfMemoryError(OSError):
    """There is no memory for a buffer."""


class Buffer:
    """Shared memory that outlives a worker, and vanishes with the agent."""

    def __init__(self, number: int, capacity: int) -> None:
        self.number = number
        self.capacity = capacity
        # The pool while it holds a part, and whoever is writing or reading it.
        self.users = 1
        self.idle_commits = 0
        self.fd = descriptors.memfd_create("elastic-snapshot")
        try:
            os.posix_fallocate(self.fd, 0, capacity)
            self.view = memoryview(mmap.mmap(self.fd, capacity))
        except OSError:
            os.close(self.fd)
            raise

    def close(self) -> None:
        # The mapping goes with the last slice of it.
        self.view.release()
        os.close(self.fd)


class _HeldPart(NamedTuple):
    metadata: PartMetadata
    buffer: Buffer


class BufferPool:
    """Any thread may call it. A snapshot that was whole goes only once a newer one is committed."""

    def __init__(self) -> None:
        # Guards the fields below, and every buffer's counters.
        self._lock = threading.RLock()
        # The newest snapshot that is known to have been whole.
        self.committed = SnapshotStep(NO_SNAPSHOT, 0)
        # No checkpoint is still to be written from this or an older one.
        self._saved = NO_SNAPSHOT
        # By snapshot and rank.
        self._parts: dict[tuple[SnapshotId, int], _HeldPart] = {}
        self._buffers: dict[int, Buffer] = {}
        self._numbers = itertools.count()
        # Apart, since allocating takes long, and spare memory must be read after the last has.
        self._allocation_lock = threading.Lock()

    def parts(self) -> list[PartMetadata]:
        with self._lock:
            return [held.metadata for held in self._parts.values()]

    def existing(self, numbers: Iterable[int]) -> list[int]:
        """Returns those of the buffers' numbers that have not been given back."""
        with self._lock:
            return [number for number in numbers if number in self._buffers]

    def acquire(self, needed: int, preferred: Container[int] = ()) -> Buffer:
        """Returns a buffer to use until `put` or `release`. Raises `ShortOfMemoryError`."""
        with self._lock:
            largest = 2 * (needed + _SLACK_BYTES)
            fitting = [
                buffer
                for buffer in self._buffers.values()
                if not buffer.users and needed <= buffer.capacity <= largest
            ]
            if fitting:
                best = min(fitting, key=lambda free: (free.number not in preferred, free.capacity))
                best.users = 1
                best.idle_commits = 0
                return best
        return self._allocate(needed)

    def put(self, part: PartMetadata, buffer: Buffer) -> None:
        """Takes over an acquired buffer, which now holds that part."""
        with self._lock:
            replaced = self._parts.get((part.snapshot, part.rank))
            if replaced:
                replaced.buffer.users -= 1
            self._parts[part.snapshot, part.rank] = _HeldPart(part, buffer)

    def open(self, snapshot: SnapshotId, rank: int) -> Buffer:
        """Returns a part's buffer, which keeps its bytes until `release`. Raises `KeyError`."""
        with self._lock:
            buffer = self._parts[snapshot, rank].buffer
            buffer.users += 1
            return buffer

    def release(self, buffer: Buffer) -> None:
        with self._lock:
            buffer.users -= 1

    def retire(self, buffer: Buffer) -> None:
        """Gives up an acquired buffer that must never be used again."""
        with self._lock:
            del self._buffers[buffer.number]
            buffer.close()

    def commit(self, snapshot: SnapshotId, step: int) -> None:
        """Records that a snapshot is whole, and drops the older ones."""
        with self._lock:
            if snapshot <= self.committed.snapshot:
                return
            log.debug("%s, of step %d, is committed", snapshot, step)
            self.committed = SnapshotStep(snapshot, step)
            for buffer in self._buffers.values():
                if not buffer.users:
                    buffer.idle_commits += 1
            self._drop_superseded()
            # Where no snapshot follows, as on a spare, no buffer is needed.
            takes_part = any(part.snapshot >= snapshot for part in self.parts())
            self._close_free(_MOST_IDLE_COMMITS if takes_part else 0)

    def mark_saved(self, snapshot: SnapshotId) -> None:
        """Records that no checkpoint is still to be written from that snapshot, or an older one."""
        with self._lock:
            self._saved = max(self._saved, snapshot)
            self._drop_superseded()

    def abandon(self, generation: int, rank: int, base: SnapshotId | None = None) -> None:
        """Drops a rank's uncommitted parts, which never will be now that it has begun another.

        `base` has the frozen weights of the new one.
        """
        with self._lock:
            floor = max(self.committed.snapshot, SnapshotId(generation, 0))

            def is_abandoned(part: PartMetadata) -> bool:
                is_needed = part.snapshot == base or part.progress.is_boundary_copy
                return part.rank == rank and part.snapshot > floor and not is_needed

            self._drop(is_abandoned)

    def drop_unrestored(self, generation: int, restored: SnapshotId | None) -> None:
        """Drops what earlier generations left uncommitted, but for what this one has restored."""
        first = SnapshotId(generation, 0)

        def is_passed_over(part: PartMetadata) -> bool:
            return self.committed.snapshot < part.snapshot < first and part.snapshot != restored

        with self._lock:
            self._drop(is_passed_over)

    def close(self) -> None:
        with self._lock:
            self._drop(lambda _: True)
            self._close_free()

    def _allocate(self, needed: int) -> Buffer:
        capacity = needed + _SLACK_BYTES
        with self._allocation_lock:
            if capacity > cgroups.spare_memory():
                self._close_free()
                spare = cgroups.spare_memory()
                if capacity > spare:
                    raise ShortOfMemoryError(f"it needs {size(needed)}, and {size(spare)} is spare")
            # A node may hold many others' copies. Each is a file, a mapping and a connection.
            descriptors.make_room_for(3 * len(self._buffers))
            try:
                buffer = Buffer(next(self._numbers), capacity)
            except OSError as error:
                raise ShortOfMemoryError(f"it needs {size(needed)}: {error.strerror}") from None
            with self._lock:
                self._buffers[buffer.number] = buffer
        log.debug("allocated buffer %d, of %d bytes", buffer.number, capacity)
        return buffer

    def _drop_superseded(self) -> None:
        unsaved = {
            part.snapshot for part in self.parts() if part.to_save and part.snapshot > self._saved
        }
        kept = sorted(unsaved)[-_KEPT_FOR_SAVING:]
        committed = self.committed.snapshot
        self._drop(lambda part: part.snapshot < committed and part.snapshot not in kept)

    def _drop(self, is_unwanted: Callable[[PartMetadata], bool]) -> None:
        """Drops parts, but not the boundaries and frozen weights that a part which stays needs."""
        parts = self.parts()
        staying = {
            part.snapshot: part.progress
            for part in parts
            if not (part.is_base or is_unwanted(part))
        }
        boundaries = {
            boundary.snapshot
            for progress in staying.values()
            for boundary in progress.kept_boundaries
        }
        bases = {
            part.base for part in parts if part.snapshot in staying or part.snapshot in boundaries
        }
        needed = boundaries | bases
        for part in parts:
            if is_unwanted(part) and part.snapshot not in needed:
                dropped = self._parts.pop((part.snapshot, part.rank))
                dropped.buffer.users -= 1

    def _close_free(self, least_idle_commits: int = 0) -> None:
        with self._lock:
            for buffer in list(self._buffers.values()):
                if not buffer.users and buffer.idle_commits >= least_idle_commits:
                    del self._buffers[buffer.number]
                    buffer.close()
