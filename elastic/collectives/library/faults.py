"""A group's first fault, which ends every wait, and which its members share through the store."""

import contextlib
import json
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NoReturn

from elastic.collectives import errors
from elastic.collectives.errors import CollectiveError, CollectiveTimeoutError, PeerLostError
from elastic.collectives.group import Group
from elastic.collectives.library.folder import Folder
from elastic.collectives.library.kit import Kit
from elastic.phrases import name_ranks

# The libraries raise one type for everything, so their words are all there is to go by.
_KINDS: list[tuple[str, type[CollectiveError]]] = [
    ("timed out|timeout", CollectiveTimeoutError),
    ("connection (closed|reset|refused)|broken pipe|remote process exited", PeerLostError),
]
_LONGEST_TEXT = 1000
_ASK_EVERY = 0.5


class Faults:
    def __init__(self, group: Group, kit: Kit, store: Folder, stop: Callable[[], None]) -> None:
        self._group, self._library, self._store, self._stop = group, kit.name, store, stop
        # A library that can be stopped tells its peers by hanging up.
        self._ask_every = _ASK_EVERY if kit.lacks.stopping else math.inf
        self._lock = threading.Lock()
        # The error's name, its text, and the job's ranks that are to blame.
        self.first: tuple[str, str, list[int]] | None = None
        # By a fault, or by being closed.
        self.ended: Future[None] = Future()

    def name(self, *ranks: int) -> str:
        return name_ranks([self._group.ranks[rank] for rank in ranks])

    def check(self) -> None:
        if self.first:
            kind, text, ranks = self.first
            raise self._group.error(getattr(errors, kind), text, ranks)
        if self.ended.done():
            raise CollectiveError(f"group {self._group.name} has been closed.")

    def ask(self) -> None:
        """Like `check`, and for another rank's fault too."""
        if not self.ended.done() and self._store.check(["fault"]):
            self._settle(self._store.get("fault"))
        self.check()

    def watch(self) -> Callable[[], None]:
        """A `check` for one wait, which in a long one asks now and then."""
        asked = time.monotonic()

        def check() -> None:
            nonlocal asked
            if time.monotonic() - asked >= self._ask_every:
                asked = time.monotonic()
                # The store may have gone with a rank that has finished.
                with contextlib.suppress(RuntimeError):
                    self.ask()
            self.check()

        return check

    def declare(self, kind: type[CollectiveError], text: str, ranks: Sequence[int] = ()) -> None:
        if self.ended.done():
            return
        fault = json.dumps([kind.__name__, text, [self._group.ranks[rank] for rank in ranks]])
        # Before we hang up, so that the others report this and not their lost connection.
        with contextlib.suppress(RuntimeError):
            fault = self._store.settle("fault", fault)
        self._settle(fault)

    def fail(self, kind: type[CollectiveError], text: str, ranks: Sequence[int] = ()) -> NoReturn:
        self.declare(kind, text, ranks)
        self.check()
        raise AssertionError("a group with a fault has ended")

    def close(self) -> bool:
        """Whether this has ended the group."""
        with self._lock:
            if is_first := not self.ended.done():
                self.ended.set_result(None)
            return is_first

    def wait(self, future: Future[Any], deadline: float) -> bool:
        """False if it is late."""
        watch = self.watch()
        while not future.done() and (left := deadline - time.monotonic()) > 0:
            wait([future, self.ended], min(left, self._ask_every), FIRST_COMPLETED)
            if not future.done():
                watch()
        if self.first or not future.done():
            self.check()
        return future.done()

    @contextlib.contextmanager
    def translated(self, peers: Sequence[int]) -> Iterator[None]:
        """`peers` are the only ranks that the library is dealing with, if that is known."""
        try:
            yield
        except CollectiveError:
            raise
        except Exception as error:
            said = " ".join(str(error).split())[:_LONGEST_TEXT] or type(error).__name__
            kinds = (kind for words, kind in _KINDS if re.search(words, said, re.IGNORECASE))
            other = f" with {self.name(*peers)}" if peers else ""
            text = f"{self._library} has failed on {self.name(self._group.rank)}{other}: {said}"
            kind = next(kinds, CollectiveError)
            self.declare(kind, text, () if kind is CollectiveError else peers)
        else:
            return
        self.check()

    def _settle(self, fault: str | bytes) -> None:
        with self._lock:
            if self.ended.done():
                return
            self.first = tuple(json.loads(fault))
            self.ended.set_result(None)
            self._stop()
