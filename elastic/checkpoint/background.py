"""Runs a save while training goes on. None is lost at exit, and none fails unnoticed."""

import atexit
import concurrent.futures.thread  # noqa: F401 (for the order of the exit hooks, at the end)
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

from elastic.checkpoint.errors import CheckpointError
from elastic.concurrency.threads import in_thread

log = logging.getLogger(__name__)


class _SaveFuture(Future[None]):
    """A future that remembers whether the script has looked at its outcome."""

    was_checked = False

    def result(self, timeout: float | None = None) -> None:
        error = self.exception(timeout)
        if error:
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_checked = True
        return error


class _BackgroundSave:
    def __init__(self, work: Callable[[], None]) -> None:
        self.future = _SaveFuture()
        self.future.set_running_or_notify_cancel()
        self._thread_id: int | None = None
        # Unlike `future`, this is done only once the script's callbacks have run too.
        self._ended = in_thread(self._run, work, name="elastic-checkpoint", daemon=False)

    def wait(self) -> None:
        # A callback of the future runs on the save's own thread, and may save or load.
        if threading.get_ident() != self._thread_id:
            self._ended.result()

    def _run(self, work: Callable[[], None]) -> None:
        self._thread_id = threading.get_ident()
        try:
            work()
        except BaseException as error:
            log.error("a save in the background has failed: %s", error)
            self.future.set_exception(error)
        else:
            self.future.set_result(None)


_last_save: _BackgroundSave | None = None


def start(work: Callable[[], None]) -> Future[None]:
    """Starts a save on a thread. The caller must have waited for the last one."""
    global _last_save
    _last_save = _BackgroundSave(work)
    return _last_save.future


def wait() -> None:
    """Waits for the save that is under way, if there is one."""
    if _last_save:
        _last_save.wait()


def raise_unnoticed_failure() -> None:
    """Raises the last save's error, unless the script has already seen it."""
    if _last_save is None:
        return
    future = _last_save.future
    if not future.done() or future.was_checked:
        return
    error = future.exception()
    if error:
        raise CheckpointError(f"the last save, in the background, has failed: {error}") from error


def _finish_at_exit() -> None:
    wait()
    try:
        raise_unnoticed_failure()
    except CheckpointError:
        # No exit handler can set the exit code in any other way.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _forget_parents_save() -> None:
    global _last_save
    _last_save = None


os.register_at_fork(after_in_child=_forget_parents_save)
# These run last to first, and this must come before the one that ends the pools that S3 needs.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
