"""Sends and receives. Messages from one rank with one tag arrive in order.

A rank's link is read only while a receive is waiting for it, so an eager sender is held back.
"""

import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from elastic.collectives.errors import CallMismatchError, CollectiveError
from elastic.collectives.grpc.communicator import Communicator
from elastic.collectives.grpc.diagnosis import FaultDiagnosis
from elastic.collectives.grpc.transport.base import (
    FRAME_BYTES,
    Check,
    ClosedError,
    RecvChannel,
    SendChannel,
)
from elastic.concurrency.threads import SerialExecutor
from elastic.dtypes import BY_NAME, Array, DType
from elastic.formatting import size

# Of messages that stand ahead of the one whose tag is wanted.
MOST_SET_ASIDE = 256 << 20

_LANE = "mail"
# Tag, bytes, and the dtype's place in the table.
_HEADER = struct.Struct("<qQQ")
_DTYPES = list(BY_NAME.values())


@dataclass(eq=False)
class P2POp:
    peer: int | None
    tag: int
    dtype: DType
    data: Array
    timeout: float = 0.0
    finish: Callable[[], object] | None = None
    posted: float = field(default_factory=time.monotonic)
    future: Future[int] = field(default_factory=Future)

    def __str__(self) -> str:
        return f"{len(self.data)} of {self.dtype} with tag {self.tag}"


class _UnwantedError(Exception):
    """No receive waits for that rank any more."""


class PointToPoint:
    def __init__(self, circle: Communicator, inquest: FaultDiagnosis) -> None:
        self._circle = circle
        self._inquest = inquest
        self._own = circle.group.rank
        self._lock = threading.Lock()
        self._waiting: list[P2POp] = []
        self._set_aside: list[P2POp] = []
        self._senders: dict[int, SerialExecutor] = defaultdict(
            partial(SerialExecutor, "elastic-send")
        )
        self._readers: dict[int, SerialExecutor] = defaultdict(
            partial(SerialExecutor, "elastic-receive")
        )
        self._outlets: dict[int, SendChannel] = {}
        self._inlets: dict[int, RecvChannel] = {}
        self._closed: set[int] = set()

    def sends_under_way(self) -> list[Future[int]]:
        return [turns.last for turns in list(self._senders.values()) if turns.last]

    def drop_links(self) -> None:
        self._outlets = {}
        self._inlets = {}

    def send(self, letter: P2POp) -> Future[int]:
        assert letter.peer is not None
        with self._lock:
            turns = self._senders[letter.peer]
        return turns.submit(partial(self._send, letter.peer, letter))

    def receive(self, letter: P2POp) -> Future[int]:
        with self._lock:
            early = next((it for it in self._set_aside if _matches(letter, it.peer, it.tag)), None)
            (self._set_aside.remove if early else self._waiting.append)(early or letter)
            peers = range(self._circle.group.size) if letter.peer is None else [letter.peer]
            for peer in () if early else peers:
                self._readers[peer].submit(partial(self._read, peer))
        if early:
            self._hand_over(early, letter)
        return letter.future

    def _send(self, peer: int, letter: P2POp) -> int:
        self._circle.check()
        if peer == self._own:
            self._deliver(P2POp(peer, letter.tag, letter.dtype, letter.data.copy()))
            return peer
        data = letter.data.view(np.uint8)
        check = partial(self._check, letter, "a send", peer)
        header = _HEADER.pack(letter.tag, len(data), _DTYPES.index(letter.dtype))
        try:
            if peer not in self._outlets:
                self._outlets[peer] = self._circle.outlet(peer, _LANE, check)
            for start in range(0, max(len(data), 1), FRAME_BYTES):
                self._outlets[peer].send(header, data[start : start + FRAME_BYTES], check)
        except ClosedError:
            self._circle.explain_closed(peer)
        return peer

    def _read(self, peer: int) -> None:
        def check() -> None:
            if (letter := self._oldest_for(peer)) is None:
                raise _UnwantedError
            self._check(letter, "a receive", letter.peer)

        try:
            while self._oldest_for(peer):
                check()
                if peer == self._own:
                    time.sleep(0.01)  # It has no link, and only its deadline to watch.
                else:
                    self._read_one(peer, check)
        except _UnwantedError:
            pass
        except Exception as error:
            self._fail_waiting(error)

    def _read_one(self, peer: int, check: Check) -> None:
        taken = None
        try:
            if peer not in self._inlets:
                self._inlets[peer] = self._circle.inlet(peer, _LANE, check)
            header, frame = self._inlets[peer].receive(check)
            tag, nbytes, kind = _HEADER.unpack(header)
            dtype = _DTYPES[kind]
            timeout = getattr(self._oldest_for(peer), "timeout", 0.0)
            if taken := self._take(peer, tag):
                self._check_fit(peer, dtype, nbytes // dtype.size, taken)
            letter = taken or self._make_room(peer, tag, dtype, nbytes)
            letter.timeout = letter.timeout or max(timeout, 60)
            data = letter.data.view(np.uint8)
            rest = partial(self._check, letter, "a receive", peer)
            data[: len(frame)] = frame
            for start in range(FRAME_BYTES, nbytes, FRAME_BYTES):
                data[start : start + FRAME_BYTES] = self._inlets[peer].receive(rest)[1]
            if taken:
                _finish(taken, peer)
            else:
                self._deliver(letter)
        except BaseException as error:
            if taken and not taken.future.done():
                with self._lock:
                    self._waiting.append(taken)
            if isinstance(error, ClosedError):
                self._on_closed(peer, amid=taken is not None)
            raise

    def _on_closed(self, peer: int, amid: bool) -> None:
        """A receive from anyone can do without those who have finished."""
        self._closed.add(peer)
        needed = any(letter.peer == peer for letter in list(self._waiting))
        if amid or needed or len(self._closed) == self._circle.group.size - 1:
            self._circle.explain_closed(peer)
        self._circle.check()
        raise _UnwantedError

    def _make_room(self, peer: int, tag: int, dtype: DType, nbytes: int) -> P2POp:
        # One message is always let through, or any large one could block another's tag.
        held = sum(letter.data.nbytes + 1000 for letter in list(self._set_aside))
        if held > MOST_SET_ASIDE:
            circle = self._circle
            text = (
                f"{circle.name(self._own)} holds {size(held)} of messages that it has not asked "
                f"for, and {circle.name(peer)} sends more, with tag {tag}. Check the tags, or "
                "receive in the order of sending."
            )
            circle.fail(CollectiveError, text, [peer])
        return P2POp(peer, tag, dtype, np.empty(nbytes // dtype.size, dtype.numpy))

    def _deliver(self, arrived: P2POp) -> None:
        with self._lock:
            letter = next(
                (it for it in self._waiting if _matches(it, arrived.peer, arrived.tag)), None
            )
            (self._waiting.remove if letter else self._set_aside.append)(letter or arrived)
        if letter:
            self._hand_over(arrived, letter)

    def _hand_over(self, arrived: P2POp, letter: P2POp) -> None:
        assert arrived.peer is not None
        try:
            self._check_fit(arrived.peer, arrived.dtype, len(arrived.data), letter)
            letter.data[:] = arrived.data
            _finish(letter, arrived.peer)
        except Exception as error:
            letter.future.set_exception(error)

    def _take(self, peer: int, tag: int) -> P2POp | None:
        with self._lock:
            if letter := next((it for it in self._waiting if _matches(it, peer, tag)), None):
                self._waiting.remove(letter)
            return letter

    def _oldest_for(self, peer: int) -> P2POp | None:
        asked = (None, peer) if peer != self._own or self._circle.group.size == 1 else (peer,)
        with self._lock:
            return next((letter for letter in self._waiting if letter.peer in asked), None)

    def _fail_waiting(self, error: Exception) -> None:
        with self._lock:
            failed = self._waiting
            self._waiting = []
        for letter in failed:
            letter.future.set_exception(error)

    def _check_fit(self, peer: int, dtype: DType, count: int, letter: P2POp) -> None:
        if (dtype, count) != (letter.dtype, len(letter.data)):
            circle = self._circle
            sent = f"{circle.name(peer)} sends {count} of {dtype}"
            text = f"{sent}, and {circle.name(self._own)} receives {letter}."
            circle.fail(CallMismatchError, text, [peer, self._own])

    def _check(self, letter: P2POp, verb: str, peer: int | None) -> None:
        self._circle.check()
        if time.monotonic() > letter.posted + letter.timeout:
            what = f"{verb} by {self._circle.name(self._own)} of {letter}"
            self._inquest.on_timeout(0, what, letter.timeout, peer)


def _matches(wanted: P2POp, peer: int | None, tag: int) -> bool:
    return wanted.tag == tag and wanted.peer in (None, peer)


def _finish(letter: P2POp, sender: int) -> None:
    if letter.finish:
        letter.finish()
    letter.future.set_result(sender)
