"""Jobs that run one after another, on a thread that exists only while there are some."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_IDLE_FOR = 5.0


class Turns:
    """Not a `ThreadPoolExecutor`, whose threads would keep a failed program from exiting."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._has_thread = False
        # They end in order, so when this is done, all are.
        self.last: Future[Any] | None = None

    @property
    def idle(self) -> bool:
        return self.last is None or self.last.done()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            self.last = future
            self._jobs.put((job, future))
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            try:
                _run(*self._jobs.get(timeout=_IDLE_FOR))
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._has_thread = False
                        return


def _run(job: Callable[[], Any], future: Future[Any]) -> None:
    try:
        result = job()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
