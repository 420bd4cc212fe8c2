"""Calls under way. `result` does their last, local part, in order with the caller's stream."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from elastic.collectives.errors import CollectiveTimeoutError
from elastic.collectives.group import Call
from elastic.collectives.library.links import Links
from elastic.collectives.library.mail import Letter
from elastic.collectives.library.plans import Plan
from elastic.phrases import seconds


class LibraryWork(ABC):
    def __init__(self, links: Links, future: Future[Any]) -> None:
        self._links, self._faults, self._future = links, links.faults, future
        self._stream, self._deadline = links.streams.current(), time.monotonic() + links.timeout
        self._lock, self._is_finished = threading.Lock(), False
        self._sender: int | None = None

    def done(self) -> bool:
        if self._is_finished or self._faults.ended.done():
            return True
        return self._has_run() if self._future.done() else self._is_late()

    def result(self) -> int | None:
        with self._lock:
            if not self._is_finished:
                if not self._faults.wait(self._future, self._deadline):
                    self._time_out()
                with self._links.streams.back_on(self._stream):
                    self._finish(self._future.result())
                self._is_finished = True
        return self._sender

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _has_run(self) -> bool:
        return True

    @abstractmethod
    def _finish(self, outcome: Any) -> None: ...

    @abstractmethod
    def _time_out(self) -> NoReturn: ...


class CollectiveWork(LibraryWork):
    """Its future has the library's own task, once that has been launched."""

    def __init__(self, links: Links, future: Future[Any], plan: Plan, call: Call) -> None:
        super().__init__(links, future)
        self._plan, self._call = plan, call

    def _has_run(self) -> bool:
        return bool(
            self._future.exception() or self._future.result().is_completed() or self._is_late()
        )

    def _finish(self, outcome: Any) -> None:
        check = partial(self._check, self._faults.watch())
        with self._links.everyone.translated():
            self._links.streams.follow_task(outcome, check)
            if self._call.signature.name == "barrier":
                self._links.streams.drain(check)
        # An aborted library may end a call as if it had worked.
        if self._faults.first:
            self._faults.check()
        self._plan.finish()

    def _check(self, watch: Callable[[], None]) -> None:
        watch()
        if self._is_late():
            self._time_out()

    def _time_out(self) -> NoReturn:
        absent = self._links.everyone.absent()
        what = f"call {self._call.number}, {self._call.signature}"
        text = (
            f"{self._faults.name(*absent)} did not come to {what}"
            if absent
            else f"{self._links.kit.name} did not finish {what}"
        )
        text += f", within {seconds(self._links.timeout)}."
        self._faults.fail(CollectiveTimeoutError, text, absent)


class MessageWork(LibraryWork):
    def __init__(
        self,
        links: Links,
        future: Future[int],
        letter: Letter,
        put_back: Callable[[], None] | None = None,
    ) -> None:
        """Only a receive has something to put back."""
        super().__init__(links, future)
        self._letter, self._put_back = letter, put_back

    def _finish(self, outcome: int) -> None:
        self._sender = outcome
        if self._put_back:
            self._put_back()

    def _time_out(self) -> NoReturn:
        name, peer = self._faults.name, self._letter.peer
        peers = [] if peer is None else [peer]
        verb = "send" if self._put_back else "receive"
        text = (
            f"{name(self._links.group.rank)} has waited {seconds(self._links.timeout)} for "
            f"{name(*peers) if peers else 'anyone'} to {verb} {self._letter}."
        )
        self._faults.fail(CollectiveTimeoutError, text, peers)
