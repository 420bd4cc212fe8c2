"""The channels of a group's collectives, as an algorithm sees them: by distance around a ring.

Every frame carries its call's number and signature, so no rank takes in data of another call.
"""

import contextlib
import math
import struct
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from xxhash import xxh3_128_digest

from elastic.collectives.group import Call, Signature
from elastic.collectives.grpc.communicator import Communicator
from elastic.collectives.grpc.diagnosis import FaultDiagnosis
from elastic.collectives.grpc.transport.base import FRAME_BYTES, ClosedError
from elastic.dtypes import Array

_PURPOSE = "collectives"
_NUMBER = struct.Struct("<Q")
# A frame in shared memory should still be in the cache when it is read.
_LOCAL_FRAME_BYTES = 512 << 10


class RingLinks:
    """Sends and receives the frames of one call at a time."""

    def __init__(self, communicator: Communicator, diagnosis: FaultDiagnosis) -> None:
        self._communicator = communicator
        self._diagnosis = diagnosis
        self.rank = communicator.group.rank
        self.size = communicator.group.size
        # The rank at each distance: ours at 0, the previous one at -1. Empty until the first call.
        self.ring: list[int] = []
        self.frame_bytes = FRAME_BYTES
        # The current call.
        self._number = 0
        self._signature = Signature("")
        self._header = b""
        self._timeout = math.inf
        self._deadline = math.inf
        self._waiting_for: int | None = None

    def begin_call(self, call: Call, timeout: float) -> None:
        self._communicator.check()
        self._diagnosis.last_begun = call.number
        self._number = call.number
        self._signature = call.signature
        self._header = _NUMBER.pack(call.number) + _digest(call.signature)
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def end_call(self) -> None:
        self._diagnosis.last_finished = self._number

    def node_of(self, rank: int) -> str:
        """Returns a member's node, once that member has made the group."""
        self._waiting_for = rank
        return self._communicator.wait_for_address(rank, self._check).node

    @contextlib.contextmanager
    def ring_by_rank(self) -> Iterator[None]:
        """Provides a ring on which to find the real one. Its frames belong to no call."""
        header = self._header
        self.ring = [*range(self.rank, self.size), *range(self.rank)]
        self._header = bytes(len(header))
        try:
            yield
        finally:
            self.ring = []
            self._header = header

    def set_ring(self, ring: list[int], *, is_on_one_node: bool) -> None:
        """Fixes the order, and watches both neighbours so that a fault reaches every member."""
        position = ring.index(self.rank)
        self.ring = ring[position:] + ring[:position]
        self.frame_bytes = _LOCAL_FRAME_BYTES if is_on_one_node else FRAME_BYTES
        neighbours = {self.ring[1 % self.size], self.ring[-1]} - {self.rank}
        for rank in neighbours:
            self._waiting_for = rank
            self._communicator.watch(rank, self._check)

    def distance_to(self, rank: int) -> int:
        return self.ring.index(rank)

    def send(self, distance: int, data: Array) -> None:
        """Sends a flat array of at most `frame_bytes`."""
        rank = self.ring[distance]
        self._waiting_for = rank
        try:
            channel = self._communicator.channel_to(rank, _PURPOSE, self._check)
            channel.send(self._header, data.view(np.uint8), self._check)
        except ClosedError:
            self._communicator.fail_closed(rank)

    def reserve(self, distance: int, count: int, dtype: np.dtype[Any]) -> Array:
        """Returns the next frame's memory, to fill and then `commit`."""
        rank = self.ring[distance]
        self._waiting_for = rank
        try:
            channel = self._communicator.channel_to(rank, _PURPOSE, self._check)
            return channel.reserve(count * dtype.itemsize, self._check).view(dtype)
        except ClosedError:
            self._communicator.fail_closed(rank)

    def commit(self, distance: int, data: Array) -> None:
        """Sends what `reserve` has returned."""
        rank = self.ring[distance]
        try:
            channel = self._communicator.send_channels[rank, _PURPOSE]
            channel.commit(self._header, data.view(np.uint8), self._check)
        except ClosedError:
            self._communicator.fail_closed(rank)

    def receive(self, distance: int, dtype: np.dtype[Any]) -> Array:
        """Returns the next frame, which is valid until the next receive from that rank."""
        rank = self.ring[distance]
        self._waiting_for = rank
        try:
            channel = self._communicator.channel_from(rank, _PURPOSE, self._check)
            header, data = channel.receive(self._check)
        except ClosedError:
            self._communicator.fail_closed(rank)
        if header != self._header:
            self.fail_mismatch()
        return data.view(dtype)

    def fail_mismatch(self) -> NoReturn:
        """Fails the group, because its members disagree on the current call."""
        self._diagnosis.fail_mismatch(self._number)

    def _check(self) -> None:
        self._communicator.check()
        if time.monotonic() > self._deadline:
            self._diagnosis.fail_timeout(
                str(self._signature),
                number=self._number,
                timeout=self._timeout,
                peer=self._waiting_for,
            )


@lru_cache(maxsize=4096)
def _digest(signature: Signature) -> bytes:
    # With the shapes, since the text leaves out all but the first few.
    return xxh3_128_digest(repr((str(signature), signature.shapes)).encode())
