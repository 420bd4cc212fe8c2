"""Keeps the script's files as they are while a restart repeats code that had run to its end.

The code after a first loop may write `best.pt`, which a second loop has replaced since. Repeating
it must not bring the older one back. So a file that it replaces or removes gets a hidden link
first, and is put back when the script reaches its next loop.
"""

import atexit
import contextlib
import functools
import logging
import os
import pkgutil
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

from elastic.runtime.wrapping import Function, wrap_in_place

log = logging.getLogger(__name__)

# These open their files outside Python, where no audit event is raised.
_NATIVE_SAVERS = (
    "torch:save",
    "safetensors.numpy:save_file",
    "safetensors.torch:save_file",
    "safetensors.torch:save_model",
)


class FileRollback:
    """Backs up the files that the script changes after `begin`, until `restore`."""

    def __init__(self) -> None:
        # The process and the thread that run the script, while it repeats code.
        self._writer: tuple[int, int] | None = None
        self._paths: set[Path] = set()
        sys.addaudithook(self._on_event)
        for name in _NATIVE_SAVERS:
            if name.partition(":")[0] in sys.modules:
                wrap_in_place(pkgutil.resolve_name(name), self._save)
        atexit.register(self.restore)

    def begin(self) -> None:
        """Starts to back up what the calling thread replaces or removes."""
        self._writer = os.getpid(), threading.get_ident()

    def restore(self) -> None:
        """Puts the backups back. No rank may still read what the repeated code has written."""
        if self._writer is None or self._writer[0] != os.getpid():
            return
        self._writer = None
        still_open = {os.path.realpath(file) for file in Path("/proc/self/fd").iterdir()}
        while self._paths:
            path = self._paths.pop()
            # Another rank may have been quicker.
            with contextlib.suppress(FileNotFoundError):
                if str(path) not in still_open:
                    # It copies where a mounted bucket cannot rename.
                    shutil.move(_backup_of(path), path, shutil.copyfile)
                # A rename does nothing if both are the same file.
                _backup_of(path).unlink()

    def _save(self, saver: Function, /, *arguments: Any, **keywords: Any) -> Any:
        for argument in (*arguments[1:2], keywords.get("f"), keywords.get("filename")):
            self._back_up(argument, is_rewritten=True)
        return saver(*arguments, **keywords)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._writer is None:
            return
        if event == "open" and arguments[2] & os.O_TRUNC:
            self._back_up(arguments[0], is_rewritten=True)
        # The last ones are folders that the paths are relative to, or -1.
        elif event == "os.rename" and arguments[2:] == (-1, -1):
            self._back_up(arguments[0], is_rewritten=False)
            self._back_up(arguments[1], is_rewritten=False)
        elif event == "os.remove" and arguments[1] == -1:
            self._back_up(arguments[0], is_rewritten=False)

    def _back_up(self, given: object, *, is_rewritten: bool) -> None:
        writer = self._writer
        if writer != (os.getpid(), threading.get_ident()):
            return
        if not isinstance(given, str | os.PathLike):
            return
        path = Path(os.path.realpath(given))
        if path in self._paths:
            return
        self._paths.add(path)
        # What follows raises events too.
        self._writer = None
        try:
            _make_backup(path, is_rewritten=is_rewritten)
        except OSError as error:
            log.debug("%s cannot be kept as it is: %s", path, error)
        finally:
            self._writer = writer


@functools.cache
def this_file_rollback() -> FileRollback:
    """Returns the process's one. Call it only to repeat code: an audit hook cannot be removed."""
    return FileRollback()


def _backup_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.before-restart")


def _make_backup(path: Path, *, is_rewritten: bool) -> None:
    # An empty file may be a lock, which must stay the same file.
    if not (path.is_file() and path.stat().st_size):
        return
    try:
        os.link(path, _backup_of(path))
    except FileExistsError:
        # Of another rank, or of a restart that was cut short. Being older, it is the right one.
        pass
    except OSError:
        # A filesystem with no links.
        shutil.copy2(path, _backup_of(path))
    if is_rewritten and path.samefile(_backup_of(path)):
        path.unlink()
