"""Pairs the messages that arrive with the receives that want them, by sender and tag.

As in MPI there are two queues: posted receives, which wait for their message, and unexpected
messages, which arrived ahead of their receive. Each is matched oldest first.
"""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from elastic import dtypes
from elastic.collectives.errors import CallMismatchError, CollectiveError
from elastic.collectives.faults import FaultState
from elastic.collectives.group import Tensor
from elastic.dtypes import DType
from elastic.formatting import size

# A message's header gives its dtype as an index into this.
DTYPES = list(dtypes.BY_NAME.values())

# What an unexpected message costs besides its data, so that empty ones are bounded too.
_OVERHEAD_BYTES = 1000


@dataclass(eq=False)
class P2POp:
    """A send, a receive, or an unexpected message."""

    # For a receive, None takes from anyone.
    peer: int | None
    tag: int
    dtype: DType
    # Flat.
    data: Tensor
    # Ends with the peer's rank.
    future: Future[int] = field(default_factory=Future, kw_only=True)

    def __str__(self) -> str:
        return f"{len(self.data)} of {self.dtype} with tag {self.tag}"

    def accepts(self, sender: int | None, tag: int) -> bool:
        """Returns whether this receive takes a message with that sender and tag."""
        return self.tag == tag and self.peer in (None, sender)


_Op = TypeVar("_Op", bound=P2POp)


class MessageMatcher(Generic[_Op]):
    """One rank's two queues in one group. Any thread may use it. It moves no data."""

    def __init__(self, faults: FaultState, max_unexpected_bytes: int) -> None:
        self._faults = faults
        self._max_unexpected_bytes = max_unexpected_bytes
        self._lock = threading.Lock()
        self._posted: list[_Op] = []
        self._unexpected: list[_Op] = []
        self._lost_senders: set[int] = set()

    def post(self, receive: _Op) -> _Op | None:
        """Takes the unexpected message that a receive wants, or else queues the receive."""
        with self._lock:
            for message in self._unexpected:
                if receive.accepts(message.peer, message.tag):
                    self._unexpected.remove(message)
                    return message
            self._posted.append(receive)
            return None

    def deliver(self, message: _Op) -> _Op | None:
        """Takes the posted receive that wants a message, or else queues the message."""
        with self._lock:
            receive = self._take(message.peer, message.tag)
            if receive is None:
                self._unexpected.append(message)
            return receive

    def take_receive(self, sender: int, tag: int) -> _Op | None:
        """Takes the posted receive for a message whose data is still to be read."""
        with self._lock:
            return self._take(sender, tag)

    def put_back(self, receive: _Op) -> None:
        """Queues a receive again, after its message has broken off."""
        with self._lock:
            self._posted.append(receive)

    def take_all_receives(self) -> list[_Op]:
        with self._lock:
            receives = self._posted
            self._posted = []
        return receives

    def oldest_receive(self, *peers: int | None) -> _Op | None:
        """Returns the oldest posted receive that names one of those peers. None names anyone."""
        with self._lock:
            return next((receive for receive in self._posted if receive.peer in peers), None)

    def lose_sender(self, peer: int) -> bool:
        """Notes that a peer will send no more, and returns whether a posted receive needed it."""
        self._lost_senders.add(peer)
        if len(self._lost_senders) < self._faults.group.size - 1:
            # A receive from anyone can do with any that is left.
            return self.oldest_receive(peer) is not None
        return self.oldest_receive(peer, None) is not None

    def check_fit(self, receive: _Op, *, sender: int, dtype: DType, count: int) -> None:
        """Fails the group unless a message has the dtype and the length of its receive."""
        if dtype == receive.dtype and count == len(receive.data):
            return
        faults = self._faults
        rank = faults.group.rank
        text = (
            f"{faults.name(sender)} sends {count} of {dtype}, and {faults.name(rank)} receives "
            f"{receive}."
        )
        faults.fail(CallMismatchError, text, [sender, rank])

    def check_room(self, sender: int, tag: int) -> None:
        """Fails the group if it cannot hold one more unexpected message."""
        # The new message is not counted, or any large one could block another's tag.
        held = sum(
            len(message.data) * message.dtype.size + _OVERHEAD_BYTES
            for message in list(self._unexpected)
        )
        if held > self._max_unexpected_bytes:
            faults = self._faults
            text = (
                f"{faults.name(faults.group.rank)} holds {size(held)} of messages that it has not "
                f"asked for, and {faults.name(sender)} sends more, with tag {tag}. Check the "
                "tags, or receive in the order of sending."
            )
            faults.fail(CollectiveError, text, [sender])

    def _take(self, sender: int | None, tag: int) -> _Op | None:
        for receive in self._posted:
            if receive.accepts(sender, tag):
                self._posted.remove(receive)
                return receive
        return None
