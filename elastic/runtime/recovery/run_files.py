"""The small files beside a job's checkpoints: its name, how far it has come, and `SAVE`."""

import contextlib
import os
import secrets
import threading

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.storage import Place, explained

_RUN_ID, _REACHED, _SAVE = "run-id", "reached", "SAVE"
_LONGEST = 4096
_LOCAL_INTERVAL, _REMOTE_INTERVAL = 0.25, 10.0

# A loop, and how many of its steps are done.
Mark = tuple[int, int]


def run_id(folder: Place, otherwise: str) -> str:
    """That of the first process to have asked."""
    file = folder / _RUN_ID
    with explained("keep the run's id in", file):
        if not file.exists():
            folder.make_folder()
            _create(file, f"{otherwise}\n".encode(errors="replace"))
        return file.read(_LONGEST).decode("utf-8-sig", "replace").strip() or otherwise


def read_mark(folder: Place) -> Mark:
    with contextlib.suppress(OSError, ValueError):
        loop, step = (folder / _REACHED).read(_LONGEST).split()
        return int(loop), int(step)
    return 0, 0


class Porter:
    """On rank 0, during a loop. Storage may hang, so it has a thread, which nobody waits for."""

    def __init__(self, folder: Place) -> None:
        self._folder, self._closed = folder, threading.Event()
        # To be written, if the script cares about replays.
        self.mark: Mark | None = None
        self._written: Mark | None = None
        self._rung = threading.Event()
        self._thread = threading.Thread(target=self._attend, name="porter", daemon=True)
        self._thread.start()

    def was_rung(self) -> bool:
        """Whether somebody has made the file `SAVE` since the last call."""
        if was_rung := self._rung.is_set():
            self._rung.clear()
        return was_rung

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_LOCAL_INTERVAL * (self.mark != self._written))

    def _attend(self) -> None:
        interval = _LOCAL_INTERVAL if self._folder.renames else _REMOTE_INTERVAL
        while not self._closed.wait(interval):
            self._write_mark()
            with contextlib.suppress(OSError, CheckpointError):
                if (bell := self._folder / _SAVE).exists() and not bell.is_folder():
                    bell.remove()
                    self._rung.set()
        self._write_mark()

    def _write_mark(self) -> None:
        if (mark := self.mark) and mark != self._written:
            with contextlib.suppress(OSError, CheckpointError):
                (self._folder / _REACHED).replace_with(b"%d %d\n" % mark)
            self._written = mark


def _create(file: Place, data: bytes) -> None:
    """Unless another process is quicker."""
    if not file.renames:
        file.replace_with(data)
        return
    draft = file.parent / f".{file.name}.{secrets.token_hex(4)}.partial"
    try:
        draft.replace_with(data)
        os.link(draft.path, file.path)
    except FileExistsError:
        pass
    except OSError:
        # A filesystem with no links.
        file.replace_with(data)
    finally:
        draft.remove()
