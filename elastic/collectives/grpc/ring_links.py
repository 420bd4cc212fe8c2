"""The links of a group's collectives, as an algorithm sees them: by distance around a ring.

Every frame carries its call's number and signature, so no rank takes in data of another call.
"""

import contextlib
import math
import struct
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from elastic.collectives.group import Call, Signature
from elastic.collectives.grpc.communicator import Communicator
from elastic.collectives.grpc.diagnosis import FaultDiagnosis
from elastic.collectives.grpc.transport.base import (
    FRAME_BYTES,
    ClosedError,
    RecvChannel,
    SendChannel,
)
from elastic.dtypes import Array

_NAME = "collectives"
_NUMBER = struct.Struct("<Q")
# A frame in shared memory should still be in the cache when it is read.
_LOCAL_FRAME_BYTES = 512 << 10


class RingLinks:
    def __init__(self, circle: Communicator, inquest: FaultDiagnosis) -> None:
        self._circle = circle
        self._inquest = inquest
        self.size = circle.group.size
        # The ring: this rank and those after it. Empty until the first call.
        self.ahead: list[int] = []
        self.frame_bytes = FRAME_BYTES
        self._outlets: dict[int, SendChannel] = {}
        self._inlets: dict[int, RecvChannel] = {}
        self._number = 0
        self._signature = Signature("")
        self._header = b""
        self._timeout = self._deadline = math.inf
        self._waiting_for: int | None = None

    def begin(self, call: Call, timeout: float) -> None:
        self._circle.check()
        self._number = self._inquest.reached = call.number
        self._signature = call.signature
        self._header = _NUMBER.pack(call.number) + _digest(call.signature)
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def end(self) -> None:
        self._inquest.finished = self._number

    def node_of(self, rank: int) -> str:
        self._waiting_for = rank
        return self._circle.contact(rank, self._check).node

    @contextlib.contextmanager
    def in_order_of_rank(self) -> Iterator[None]:
        """A ring for finding the real one. Its frames belong to no call."""
        own = self._circle.group.rank
        header = self._header
        self.ahead = [*range(own, self.size), *range(own)]
        self._header = bytes(len(header))
        try:
            yield
        finally:
            self.ahead = []
            self._header = header

    def set_ring(self, ring: list[int], is_on_one_node: bool) -> None:
        own = ring.index(self._circle.group.rank)
        self.ahead = ring[own:] + ring[:own]
        self.frame_bytes = _LOCAL_FRAME_BYTES if is_on_one_node else FRAME_BYTES
        for rank in {self.ahead[1 % self.size], self.ahead[-1]} - {self.ahead[0]}:
            self._waiting_for = rank
            self._circle.watch(rank, self._check)

    def drop_links(self) -> None:
        self._outlets = {}
        self._inlets = {}

    def distance_to(self, rank: int) -> int:
        return self.ahead.index(rank)

    def send(self, distance: int, data: Array) -> None:
        """`data` is flat, and at most a frame."""
        rank = self._waiting_for = self.ahead[distance]
        try:
            outlet = self._outlets.get(rank) or self._connect(rank)
            outlet.send(self._header, data.view(np.uint8), self._check)
        except ClosedError:
            self._circle.explain_closed(rank)

    def reserve(self, distance: int, count: int, dtype: np.dtype[Any]) -> Array:
        rank = self._waiting_for = self.ahead[distance]
        try:
            outlet = self._outlets.get(rank) or self._connect(rank)
            return outlet.reserve(count * dtype.itemsize, self._check).view(dtype)
        except ClosedError:
            self._circle.explain_closed(rank)

    def commit(self, distance: int, data: Array) -> None:
        rank = self.ahead[distance]
        try:
            self._outlets[rank].commit(self._header, data.view(np.uint8), self._check)
        except ClosedError:
            self._circle.explain_closed(rank)

    def receive(self, distance: int, dtype: np.dtype[Any]) -> Array:
        """Valid until the next receive from there."""
        rank = self._waiting_for = self.ahead[distance]
        try:
            if (inlet := self._inlets.get(rank)) is None:
                inlet = self._inlets[rank] = self._circle.inlet(rank, _NAME, self._check)
            header, data = inlet.receive(self._check)
        except ClosedError:
            self._circle.explain_closed(rank)
        if header != self._header:
            self.disagree()
        return data.view(dtype)

    def disagree(self) -> None:
        self._inquest.on_mismatch(self._number)

    def _connect(self, rank: int) -> SendChannel:
        outlet = self._outlets[rank] = self._circle.outlet(rank, _NAME, self._check)
        return outlet

    def _check(self) -> None:
        self._circle.check()
        if time.monotonic() > self._deadline:
            what = str(self._signature)
            self._inquest.on_timeout(self._number, what, self._timeout, self._waiting_for)


@lru_cache(maxsize=4096)
def _digest(signature: Signature) -> bytes:
    return xxh3_128_digest(repr((str(signature), signature.shapes)).encode())
