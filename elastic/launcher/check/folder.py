"""A node's test of `--checkpoint-dir`. Its files are hidden, and no job takes them for its own."""

import contextlib
import hashlib
import os
import shutil
import time

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.storage import Place, place
from elastic.runtime.recovery.folder import Stamp
from elastic.runtime.recovery.line import Message

_SIZE = 1 << 20


class FolderTest:
    """Methods raise `OSError`."""

    def __init__(self, directory: str, job: str, rank: int) -> None:
        self._directory, self._rank, self._mark = directory, rank, 0
        self._prefix = f".elastic-check-{hashlib.sha256(os.fsencode(job)).hexdigest()[:8]}-"
        self._place: Place | None = None

    def write(self, mark: int, leads: bool) -> Message:
        """`mark` is new for each check, so that a file left by an earlier one proves nothing."""
        if not self._directory:
            return {"has_none": True}
        try:
            folder = place(self._directory)
        except CheckpointError as error:
            return {"trouble": str(error).rstrip(".")}
        self._place, self._mark = folder, int(mark)
        folder.make_folder()
        # As a checkpoint is written: synced, and then renamed.
        self._file_of(self._rank).replace_with(self._content_of(self._rank).ljust(_SIZE))
        return {
            "free": shutil.disk_usage(folder.path).free if folder.renames else None,
            "newest": self._newest_size(folder) if leads else 0,
        }

    def read(self, ranks: list[int], patience: float) -> list[int]:
        """Those whose files are here. A network filesystem may take a moment to show them."""
        deadline, unseen = time.monotonic() + patience, set(ranks)
        while True:
            for rank in sorted(unseen):
                expected = self._content_of(rank)
                with contextlib.suppress(OSError):
                    if self._file_of(rank).read(len(expected)) == expected:
                        unseen.remove(rank)
            if not unseen or time.monotonic() > deadline:
                return [rank for rank in ranks if rank not in unseen]
            time.sleep(0.25)

    def sweep(self) -> None:
        """Also what a node that was killed has left."""
        for name in self._place.names() if self._place else ():
            if self._place and name.removeprefix(".").startswith((self._prefix, self._prefix[1:])):
                (self._place / name).remove()

    def remove_own(self) -> None:
        if self._place:
            self._file_of(self._rank).remove()

    def _file_of(self, rank: int) -> Place:
        assert self._place is not None
        return self._place / f"{self._prefix}{self._mark:x}-{rank:d}"

    def _content_of(self, rank: int) -> bytes:
        return f"A test by elastic-run --check: {self._mark:x}-{rank:d}. Delete it.\n".encode()

    @staticmethod
    def _newest_size(folder: Place) -> int:
        # A running job may prune it meanwhile.
        with contextlib.suppress(OSError):
            if folder.renames and (stamps := list(filter(None, map(Stamp.parse, folder.names())))):
                newest = folder / max(stamps).name
                return sum((newest / name).size() for name in newest.names())
        return 0
