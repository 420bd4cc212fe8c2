"""Sends and receives. Messages from one rank with one tag arrive in order.

Each peer has a thread that sends to it and one that reads from it. A channel is read only while a
receive is waiting for that peer, so an eager sender is held back.
"""

import struct
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from elastic.collectives.group import Check
from elastic.collectives.grpc.communicator import Communicator
from elastic.collectives.grpc.diagnosis import FaultDiagnosis
from elastic.collectives.grpc.host import Copy
from elastic.collectives.grpc.matching import DTYPES, MessageMatcher, P2POp
from elastic.collectives.grpc.transport.base import FRAME_BYTES, ClosedError
from elastic.concurrency.backoff import Backoff
from elastic.concurrency.threads import SerialExecutor
from elastic.dtypes import DType

# Of messages that stand ahead of the one whose tag is wanted.
MAX_UNEXPECTED_BYTES = 256 << 20

_PURPOSE = "p2p"
# On every frame: the tag, the bytes of the whole message, and the index of its dtype.
_HEADER = struct.Struct("<qQQ")
# The least time in which the rest of an unexpected message may arrive.
_UNEXPECTED_TIMEOUT = 60.0


@dataclass(eq=False, kw_only=True)
class HostP2POp(P2POp):
    """A send or a receive whose data is a NumPy array."""

    timeout: float = 0.0
    # For a receive into a copy of its tensor.
    write_back: Copy | None = None
    posted_at: float = field(default_factory=time.monotonic)


class _StopReadingError(Exception):
    """No receive needs that peer any more."""


class PointToPoint:
    """Carries out one group's sends and receives."""

    def __init__(self, communicator: Communicator, diagnosis: FaultDiagnosis) -> None:
        self._communicator = communicator
        self._diagnosis = diagnosis
        self._rank = communicator.group.rank
        self._size = communicator.group.size
        self._matcher = MessageMatcher[HostP2POp](communicator, MAX_UNEXPECTED_BYTES)
        # Both by peer.
        self._senders: dict[int, SerialExecutor] = {}
        self._readers: dict[int, SerialExecutor] = {}

    def send(self, send: HostP2POp) -> Future[int]:
        """Starts a send, behind earlier ones to the same peer."""
        assert send.peer is not None
        sender = _executor_for(send.peer, self._senders, "elastic-send")
        return sender.submit(partial(self._send, send.peer, send))

    def receive(self, receive: HostP2POp) -> Future[int]:
        """Starts a receive, or completes it at once if its message is here."""
        message = self._matcher.post(receive)
        if message:
            self._copy_into(receive, message)
        else:
            peers = range(self._size) if receive.peer is None else [receive.peer]
            for peer in peers:
                reader = _executor_for(peer, self._readers, "elastic-receive")
                reader.submit(partial(self._read_while_wanted, peer))
        return receive.future

    def last_sends(self) -> list[Future[int]]:
        """Returns the last send to each peer. Once those are done, all are."""
        return [sender.last for sender in list(self._senders.values()) if sender.last]

    def _send(self, peer: int, send: HostP2POp) -> int:
        self._communicator.check()
        if peer == self._rank:
            self._deliver(HostP2POp(peer, send.tag, send.dtype, send.data.copy()))
            return peer
        data = send.data.view(np.uint8)
        check = partial(self._check, send, "a send", peer)
        header = _HEADER.pack(send.tag, len(data), DTYPES.index(send.dtype))
        try:
            channel = self._communicator.channel_to(peer, _PURPOSE, check)
            # An empty message is a frame too.
            for start in range(0, max(len(data), 1), FRAME_BYTES):
                channel.send(header, data[start : start + FRAME_BYTES], check)
        except ClosedError:
            self._communicator.fail_closed(peer)
        return peer

    def _read_while_wanted(self, peer: int) -> None:
        def check() -> None:
            receive = self._oldest_receive_from(peer)
            if receive is None:
                raise _StopReadingError
            self._check(receive, "a receive", receive.peer)

        try:
            if peer == self._rank:
                self._watch_deadline(check)
            while self._oldest_receive_from(peer):
                check()
                self._read_message(peer, check)
        except _StopReadingError:
            pass
        except Exception as error:
            # Whoever waits for a receive raises it.
            for receive in self._matcher.take_all_receives():
                receive.future.set_exception(error)

    def _watch_deadline(self, check: Check) -> None:
        """Polls until `check` raises. A receive from this rank itself has no channel to read."""
        backoff = Backoff(longest=0.01)
        while True:
            check()
            backoff.sleep()

    def _read_message(self, peer: int, check: Check) -> None:
        """Reads a peer's next message: straight into its receive, if that has been posted."""
        receive = None
        try:
            channel = self._communicator.channel_from(peer, _PURPOSE, check)
            header, frame = channel.receive(check)
            tag, nbytes, dtype_index = _HEADER.unpack(header)
            dtype = DTYPES[dtype_index]
            count = nbytes // dtype.size

            receive = self._matcher.take_receive(peer, tag)
            if receive:
                self._matcher.check_fit(receive, sender=peer, dtype=dtype, count=count)
            target = receive or self._allocate(peer, tag=tag, dtype=dtype, count=count)
            data = target.data.view(np.uint8)
            data[: len(frame)] = frame
            check_rest = partial(self._check, target, "a receive", peer)
            for start in range(FRAME_BYTES, nbytes, FRAME_BYTES):
                _, frame = channel.receive(check_rest)
                data[start : start + FRAME_BYTES] = frame

            if receive:
                _complete(receive, peer)
            else:
                self._deliver(target)
        except BaseException as error:
            if receive and not receive.future.done():
                # So that it fails with the others.
                self._matcher.put_back(receive)
            if isinstance(error, ClosedError):
                self._on_closed(peer, is_mid_message=receive is not None)
            raise

    def _on_closed(self, peer: int, *, is_mid_message: bool) -> None:
        """Fails the group, unless only a receive from anyone waits, and others may still send."""
        was_needed = self._matcher.lose_sender(peer)
        if was_needed or is_mid_message:
            self._communicator.fail_closed(peer)
        self._communicator.check()
        raise _StopReadingError

    def _allocate(self, peer: int, *, tag: int, dtype: DType, count: int) -> HostP2POp:
        """Makes room for an unexpected message."""
        self._matcher.check_room(peer, tag)
        behind = self._oldest_receive_from(peer)
        timeout = max(behind.timeout if behind else 0.0, _UNEXPECTED_TIMEOUT)
        return HostP2POp(peer, tag, dtype, np.empty(count, dtype.numpy), timeout=timeout)

    def _deliver(self, message: HostP2POp) -> None:
        receive = self._matcher.deliver(message)
        if receive:
            self._copy_into(receive, message)

    def _copy_into(self, receive: HostP2POp, message: HostP2POp) -> None:
        assert message.peer is not None
        try:
            self._matcher.check_fit(
                receive, sender=message.peer, dtype=message.dtype, count=len(message.data)
            )
            receive.data[:] = message.data
            _complete(receive, message.peer)
        except Exception as error:
            receive.future.set_exception(error)

    def _oldest_receive_from(self, peer: int) -> HostP2POp | None:
        if peer == self._rank and self._size > 1:
            # The other peers' readers keep the deadline of a receive from anyone.
            return self._matcher.oldest_receive(peer)
        return self._matcher.oldest_receive(peer, None)

    def _check(self, op: HostP2POp, kind: str, peer: int | None) -> None:
        self._communicator.check()
        if time.monotonic() > op.posted_at + op.timeout:
            what = f"{kind} by {self._communicator.name(self._rank)} of {op}"
            self._diagnosis.fail_timeout(what, number=0, timeout=op.timeout, peer=peer)


def _executor_for(peer: int, executors: dict[int, SerialExecutor], name: str) -> SerialExecutor:
    # `setdefault` is atomic, so two threads that both find none still get the same one.
    return executors.get(peer) or executors.setdefault(peer, SerialExecutor(name))


def _complete(receive: HostP2POp, sender: int) -> None:
    if receive.write_back:
        receive.write_back()
    receive.future.set_result(sender)
