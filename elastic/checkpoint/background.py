"""Saves that run behind the training. None is lost at exit, and none fails unnoticed."""

import atexit
import concurrent.futures.thread  # noqa: F401
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

from elastic.checkpoint.errors import CheckpointError

log = logging.getLogger(__name__)


class _Save(Future[None]):
    was_asked = False

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_asked = True
        return error


_last: tuple[threading.Thread, _Save] | None = None


def start(work: Callable[[], None]) -> Future[None]:
    """The last one must have ended."""
    global _last
    future = _Save()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            log.error("a save in the background has failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    _last = threading.Thread(target=run, name="elastic-checkpoint"), future
    _last[0].start()
    return future


def wait() -> None:
    if _last and _last[0] is not threading.current_thread():
        _last[0].join()


def raise_unnoticed_failure() -> None:
    if _last and _last[1].done() and not _last[1].was_asked and (error := _last[1].exception()):
        raise CheckpointError(f"the last save, in the background, has failed: {error}") from error


def _finish() -> None:
    wait()
    try:
        raise_unnoticed_failure()
    except CheckpointError:
        # No exit handler can set the exit code in any other way.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _forget() -> None:
    global _last
    _last = None


os.register_at_fork(after_in_child=_forget)
# These run last to first, and this must come before the one that ends the pools that S3 needs.
threading._register_atexit(_finish)  # type: ignore[attr-defined]
