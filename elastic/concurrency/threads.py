"""Runs work on daemon threads.

Python joins a `ThreadPoolExecutor`'s threads at exit, so work that never ends, such as a write to
storage that hangs, would keep a failed program alive. These threads do not.
"""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio

_T = TypeVar("_T")

_IDLE_SECONDS = 5.0


def start_thread(work: Callable[..., object], *arguments: object, name: str | None = None) -> None:
    """Runs `work(*arguments)` on a thread that nobody waits for. An error in it is printed."""
    threading.Thread(target=work, args=arguments, name=name, daemon=True).start()


def in_thread(
    work: Callable[..., _T], *arguments: object, name: str | None = None, daemon: bool = True
) -> Future[_T]:
    """Runs `work(*arguments)` on a thread of its own. The future has its result or error.

    Without `daemon`, the process waits for it at exit.
    """
    future: Future[_T] = _running_future()
    job = functools.partial(work, *arguments)
    threading.Thread(target=_run, args=(job, future), name=name, daemon=daemon).start()
    return future


def off_loop(work: Callable[..., _T], *arguments: object) -> "asyncio.Future[_T]":
    """`asyncio.to_thread`, for work that may never end."""
    # Workers use this module too, and need no asyncio.
    import asyncio

    return asyncio.wrap_future(in_thread(work, *arguments))


class SerialExecutor:
    """Runs jobs one after another, on a thread that exists only while there are some."""

    def __init__(self, name: str, *, keeps_thread: bool = False) -> None:
        """`keeps_thread` starts it now and for good, so that no job fails for lack of one."""
        self._name = name
        self._idle_seconds = None if keeps_thread else _IDLE_SECONDS
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._has_thread = False
        # Jobs end in order, so when this one is done, all are.
        self.last: Future[Any] | None = None
        if keeps_thread:
            self.submit(lambda: None)

    @property
    def idle(self) -> bool:
        return self.last is None or self.last.done()

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = _running_future()
        with self._lock:
            self.last = future
            self._jobs.put((job, future))
            if not self._has_thread:
                self._has_thread = True
                start_thread(self._work, name=self._name)
        return future

    def _work(self) -> None:
        while True:
            try:
                # In no variable, which would keep the job's tensors alive while the thread idles.
                _run(*self._jobs.get(timeout=self._idle_seconds))
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._has_thread = False
                        return


def _running_future() -> Future[Any]:
    """Makes a future that can no longer be cancelled."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def _run(job: Callable[[], _T], future: Future[_T]) -> None:
    try:
        result = job()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
