"""The parts of snapshots that one agent holds, in buffers that are used again and again."""

import itertools
import mmap
import os
import threading
from collections.abc import Callable, Container

from elastic import cgroups
from elastic.descriptors import memfd_create
from elastic.formatting import size
from elastic.snapshot.metadata import NO_SNAPSHOT, PartMetadata, SnapshotId

# Values and generators vary a little in size.
_SLACK = 64 << 10
# One checkpoint may be being written while the next waits.
_KEPT_FOR_SAVING = 2


class ShortOfMemoryError(OSError):
    pass


class Buffer:
    """Shared memory that outlives a worker, and vanishes with the agent."""

    def __init__(self, number: int, capacity: int) -> None:
        self.number = number
        self.capacity = capacity
        # The shelf while it is a part, and whoever is writing or reading it.
        self.users = 1
        self.idle_commits = 0
        self.fd = memfd_create("elastic-snapshot")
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


class BufferPool:
    """Any thread may call it."""

    def __init__(self) -> None:
        self.committed = NO_SNAPSHOT
        self.committed_step = 0
        # No checkpoint is still to be written from this or an older one.
        self._saved = NO_SNAPSHOT
        self._parts: dict[tuple[SnapshotId, int], tuple[PartMetadata, Buffer]] = {}
        self._buffers: dict[int, Buffer] = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        # Apart, since it takes long, and what is free must be read after the last has been taken.
        self._allocating = threading.Lock()

    def labels(self) -> list[PartMetadata]:
        with self._lock:
            return [label for label, _ in self._parts.values()]

    def existing(self, numbers: list[int]) -> list[int]:
        return [number for number in numbers if number in self._buffers]

    def lend(self, needed: int, preferred: Container[int] = ()) -> Buffer:
        """Until `put` or `release`. Raises `ShortOfMemoryError`."""
        with self._lock:
            free = (it for it in self._buffers.values() if not it.users)
            fitting = [it for it in free if needed <= it.capacity <= 2 * (needed + _SLACK)]
            if fitting:
                best = min(fitting, key=lambda it: (it.number not in preferred, it.capacity))
                best.users = 1
                best.idle_commits = 0
                return best
        with self._allocating:
            capacity = needed + _SLACK
            if capacity > cgroups.spare_memory():
                self._close_free(0)
                if capacity > (spare := cgroups.spare_memory()):
                    raise ShortOfMemoryError(f"it needs {size(needed)}, and {size(spare)} is spare")
            try:
                buffer = Buffer(next(self._numbers), capacity)
            except OSError as error:
                raise ShortOfMemoryError(f"it needs {size(needed)}: {error.strerror}") from None
            with self._lock:
                self._buffers[buffer.number] = buffer
            return buffer

    def put(self, label: PartMetadata, buffer: Buffer) -> None:
        with self._lock:
            if replaced := self._parts.get((label.snapshot, label.rank)):
                replaced[1].users -= 1
            self._parts[label.snapshot, label.rank] = label, buffer

    def open(self, name: SnapshotId, rank: int) -> Buffer:
        """It keeps its bytes until `release`. Raises `KeyError`."""
        with self._lock:
            buffer = self._parts[name, rank][1]
            buffer.users += 1
            return buffer

    def release(self, buffer: Buffer) -> None:
        with self._lock:
            buffer.users -= 1

    def commit(self, name: SnapshotId, step: int) -> bool:
        """Returns whether that is news. Only this lets go of a snapshot that was whole."""
        with self._lock:
            if name <= self.committed:
                return False
            self.committed = name
            self.committed_step = step
            for buffer in self._buffers.values():
                buffer.idle_commits += not buffer.users
            self._drop_old()
            # Where no snapshot follows, as on a spare, no buffer is needed.
            self._close_free(2 if any(key[0] >= name for key in self._parts) else 0)
            return True

    def saved(self, name: SnapshotId) -> None:
        with self._lock:
            self._saved = max(self._saved, name)
            self._drop_old()

    def abandon(self, generation: int, rank: int, base: SnapshotId | None = None) -> None:
        """That rank has begun another snapshot, so one that is not committed never will be.

        `base` has the frozen weights of the new one.
        """
        with self._lock:
            floor = max(self.committed, SnapshotId(generation, 0))

            def is_abandoned(label: PartMetadata) -> bool:
                is_needed = label.snapshot == base or label.progress.is_boundary_copy
                return label.rank == rank and label.snapshot > floor and not is_needed

            self._drop(is_abandoned)

    def settle(self, generation: int, restored: SnapshotId | None) -> None:
        """A generation has made its choice among what the earlier ones left unfinished."""
        with self._lock:
            first = SnapshotId(generation, 0)
            self._drop(lambda it: self.committed < it.snapshot < first and it.snapshot != restored)

    def close(self) -> None:
        with self._lock:
            self._drop(lambda _: True)
            self._close_free(0)

    def _drop_old(self) -> None:
        waiting = {
            it.snapshot
            for it, _ in self._parts.values()
            if it.to_save and it.snapshot > self._saved
        }
        kept = sorted(waiting)[-_KEPT_FOR_SAVING:]
        self._drop(lambda it: it.snapshot < self.committed and it.snapshot not in kept)

    def _drop(self, is_unwanted: Callable[[PartMetadata], bool]) -> None:
        """Boundaries and frozen weights stay for as long as a part that stays needs them."""
        labels = self.labels()
        staying = {it.snapshot: it.progress for it in labels if not (it.is_base or is_unwanted(it))}
        boundaries = {
            boundary.snapshot
            for progress in staying.values()
            for boundary in progress.kept_boundaries
        }
        bases = {it.base for it in labels if it.snapshot in staying or it.snapshot in boundaries}
        needed = boundaries | bases
        for key, (label, buffer) in list(self._parts.items()):
            if is_unwanted(label) and label.snapshot not in needed:
                del self._parts[key]
                buffer.users -= 1

    def _close_free(self, idle_commits: int) -> None:
        with self._lock:
            for buffer in list(self._buffers.values()):
                if not buffer.users and buffer.idle_commits >= idle_commits:
                    self._buffers.pop(buffer.number).close()
