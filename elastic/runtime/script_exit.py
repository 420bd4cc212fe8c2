"""Tells exit handlers how the script has ended, which Python does not."""

import dis
import functools
import inspect
import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

log = logging.getLogger(__name__)

# By custom, a program that was told to stop exits with this plus the signal's number.
_SIGNAL_EXIT_BASE = 128


class ScriptExit:
    """Wraps `sys.exit`. Python keeps no trace of a `raise SystemExit`, so that has no verdict."""

    def __init__(self) -> None:
        # Of the last `sys.exit`, which the script may have caught. None if there has been none.
        self._code: object = None
        self._was_told_to_stop = False
        self._script_frame = _script_frame()
        plain_exit = sys.exit

        @functools.wraps(plain_exit)
        def noting_exit(code: Any = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                self._code = 0 if code is None else code
                self._was_told_to_stop |= _is_in_signal_handler()
            plain_exit(code)

        sys.exit = noting_exit

    @property
    def is_success(self) -> bool:
        """Whether the script is known to have finished, so that the other ranks will too."""
        if hasattr(sys, "last_value") or self._was_told_to_stop:
            return False
        if self._code is not None:
            return self._code == 0
        return self._script_frame is None or _has_returned(self._script_frame)

    @property
    def is_failure(self) -> bool:
        """Whether it is known to have failed. After a planned stop, others may still be saving."""
        if hasattr(sys, "last_value"):
            return True
        code = self._code
        is_planned = self._was_told_to_stop or (isinstance(code, int) and code > _SIGNAL_EXIT_BASE)
        if code in (None, 0) or is_planned:
            return False
        return self._script_frame is not None and not _has_returned(self._script_frame)


@functools.cache
def watch() -> ScriptExit:
    """Returns this process's `ScriptExit`, which watches from the first call on."""
    return ScriptExit()


def record_error() -> None:
    """Writes the error that has ended the script as torch's `@record` does, unless that has.

    The launcher then knows the cause of other ranks' failures before this process has exited.
    """
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    error = getattr(sys, "last_value", None)
    if not path or error is None:
        return
    details = {"py_callstack": "".join(traceback.format_exception(error))}
    try:
        with open(path, "x", encoding="utf-8") as file:
            json.dump({"message": {"message": repr(error), "extraInfo": details}}, file)
    except OSError as problem:
        log.debug("not recording the error in %s: %s", path, problem)


def _callers() -> Iterator[FrameType]:
    """Yields this thread's frames, innermost first. `inspect.stack` would search all modules."""
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _script_frame() -> FrameType | None:
    """Returns the outermost frame of `__main__`, if this thread is running that."""
    frames = [frame for frame in _callers() if frame.f_globals.get("__name__") == "__main__"]
    return frames[-1] if frames else None


def _has_returned(finished: FrameType) -> bool:
    """Returns False if an exception has ended the frame."""
    return dis.opname[finished.f_code.co_code[finished.f_lasti]].startswith("RETURN")


def _is_in_signal_handler() -> bool:
    handlers = (signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT))
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame in _callers())
