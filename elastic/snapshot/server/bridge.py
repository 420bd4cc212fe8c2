"""Carries calls from the server's threads to the agent's event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from elastic.concurrency.threads import in_thread

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class LoopBridge:
    """Any thread may call it. It is made on the loop, where the callbacks run."""

    def __init__(
        self,
        *,
        say: Callable[[str], None],
        event: Callable[[str, str, dict[str, object]], None],
        on_trained: Callable[[int, int, float | None], None],
        on_change: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._say = say
        self._event = event
        self._on_trained = on_trained
        self._on_change = on_change
        self._topics_said: set[str] = set()
        self._lock = threading.Lock()

    def say(self, text: str) -> None:
        """Prints a line for the user."""
        self._post(self._say, text)

    def say_once(self, topic: str, text: str) -> None:
        """Prints a line, unless one on that topic has been printed."""
        with self._lock:
            if topic in self._topics_said:
                return
            self._topics_said.add(topic)
        self.say(text)

    def event(self, kind: str, event_id: str, **fields: object) -> None:
        """Writes a line of `--events`."""
        self._post(self._event, kind, event_id, fields)

    def report_trained(self, generation: int, step: int, taken_at: float | None) -> None:
        """Tells the loop that a generation has trained, and which step of it is kept."""
        self._post(self._on_trained, generation, step, taken_at)

    def wake(self) -> None:
        """Has the loop look again at whatever it is waiting for."""
        self._post(self._on_change)

    def in_background(self, work: Callable[[], _T]) -> Future[_T]:
        """Runs `work` on a thread, and wakes the loop when it ends."""
        future = in_thread(work)
        future.add_done_callback(self._on_work_done)
        return future

    def _on_work_done(self, future: Future[_T]) -> None:
        # Often nobody asks for the result.
        error = future.exception()
        if isinstance(error, OSError):
            log.debug("work in the background has failed: %s", error)
        elif error:
            log.error("work in the background has failed", exc_info=error)
        self.wake()

    def _post(self, callback: Callable[..., object], *arguments: object) -> None:
        # A thread may outlive the loop by a moment.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *arguments)
