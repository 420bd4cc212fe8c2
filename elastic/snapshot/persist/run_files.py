"""Keeps the small files beside a job's checkpoints: `run-id`, `reached` and `SAVE`."""

import logging
import os
import secrets
import threading
import time
from typing import NamedTuple

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.snapshot.checkpoint_id import CheckpointDirStatus, CheckpointId, DueCheckpoint
from elastic.snapshot.metadata import SaveRequest
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir
from elastic.snapshot.persist.rescue_folders import RUN_ID

log = logging.getLogger(__name__)

_REACHED = "reached"
_SAVE = "SAVE"
_LONGEST = 4096
# In seconds, between two polls of a folder, of a mounted bucket and of an object store.
_LOCAL_INTERVAL = 0.25
_MOUNTED_INTERVAL = 2.0
_REMOTE_INTERVAL = 10.0

# A loop, and how many of its steps are done.
Mark = tuple[int, int]


def read_run_id(folder: StoragePath) -> str | None:
    """Returns the run's id, or None if the folder is there and has none."""
    file = folder / RUN_ID
    with explain_os_errors("read the run's id from", file):
        try:
            return file.read(_LONGEST).decode("utf-8-sig", "replace").strip() or None
        except FileNotFoundError:
            if folder.is_local and not folder.is_folder():
                raise
            return None


def keep_run_id(folder: StoragePath, proposed: str) -> str:
    """Stores the proposed id, unless another process has stored one. Returns which holds."""
    file = folder / RUN_ID
    with explain_os_errors("keep the run's id in", file):
        if not file.exists():
            folder.make_folder()
            _create(file, f"{proposed}\n".encode(errors="replace"))
    return read_run_id(folder) or proposed


def read_mark(folder: StoragePath) -> Mark:
    """Returns how far any launch has trained, as far as the folder says."""
    try:
        loop, step = (folder / _REACHED).read(_LONGEST).split()
        return int(loop), int(step)
    except (OSError, ValueError) as error:
        log.debug("cannot tell how far the job has come: %s", error)
        return 0, 0


class _SaveFile(NamedTuple):
    """A file `SAVE`, by which a user asks for a checkpoint."""

    # The file may be touched again while a checkpoint is on its way.
    version: str
    # None until the job has taken it up.
    due: DueCheckpoint | None = None


class CheckpointDirWatcher:
    """Polls the folder on rank 0, during a loop: for `SAVE`, and for the `awaited` checkpoints.

    Storage may hang, so it has a thread, which nobody waits for.
    """

    def __init__(self, folder: CheckpointDir) -> None:
        self._folder = folder
        # To be written, if the script cares about replays.
        self.mark: Mark | None = None
        self._written: Mark | None = None
        self.awaited: frozenset[DueCheckpoint] = frozenset()
        self.status = CheckpointDirStatus()
        self._request: _SaveFile | None = None
        self._request_lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="folder watcher", daemon=True)
        self._thread.start()

    def take_request(self, now: CheckpointId) -> bool:
        """Whether a new `SAVE` is there. It is deleted once the folder has `now`, or later."""
        with self._request_lock:
            if self._request is None or self._request.due:
                return False
            self._request = self._request._replace(due=DueCheckpoint(SaveRequest.SAVE, now))
            return True

    def close(self) -> None:
        """Stops after one more poll, and waits briefly for that if it has anything to write."""
        self._closed.set()
        has_work = self.mark != self._written or self._request is not None
        self._thread.join(_LOCAL_INTERVAL if has_work else 0)

    def _poll(self) -> None:
        root = self._folder.root
        interval = _REMOTE_INTERVAL
        if root.is_local:
            interval = _MOUNTED_INTERVAL if root.may_be_bucket() else _LOCAL_INTERVAL
        is_closed = False
        while not is_closed:
            is_closed = self._closed.wait(interval)
            for task in (self._write_mark, self._check_request, self._check_awaited):
                try:
                    task()
                except (OSError, CheckpointError) as error:
                    log.debug("cannot use %s for now: %s", root, error)

    def _write_mark(self) -> None:
        mark = self.mark
        if mark and mark != self._written:
            (self._folder.root / _REACHED).replace_with(b"%d %d\n" % mark)
            self._written = mark

    def _check_request(self) -> None:
        file = self._folder.root / _SAVE
        request = self._request
        is_served = request and request.due and self._folder.has(request.due)
        version = file.version() if file.exists() and not file.is_folder() else None
        if version and (request is None or request.version != version):
            request = _SaveFile(version)
        elif is_served:
            if version:
                file.remove()
            request = None
        else:
            return
        with self._request_lock:
            self._request = request

    def _check_awaited(self) -> None:
        began = time.monotonic()
        awaited = self.awaited
        found = frozenset(due for due in awaited if self._folder.has(due))
        self.status = CheckpointDirStatus(began, found, awaited - found)


def _create(file: StoragePath, data: bytes) -> None:
    """Creates a file whole, unless another process is quicker."""
    if not file.is_local:
        file.replace_with(data)
        return
    staged = file.parent / f".{file.name}.{secrets.token_hex(4)}.partial"
    try:
        staged.replace_with(data)
        os.link(staged.path, file.path)
    except FileExistsError:
        log.debug("another process has created %s", file)
    except OSError:
        # A filesystem with no links.
        if not file.exists():
            file.replace_with(data)
    finally:
        staged.remove()
