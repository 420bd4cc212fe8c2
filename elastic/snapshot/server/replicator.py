"""Sends one worker's under-replicated shards to other nodes, while it trains on."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from elastic.net.address import AgentAddress
from elastic.net.rpc import describe_failure
from elastic.net.security import Security
from elastic.snapshot.metadata import PartMetadata, SnapshotId
from elastic.snapshot.protocol.channel import Channel, expect
from elastic.snapshot.protocol.messages import CopyAccepted, CopyPart, Done
from elastic.snapshot.server.buffer_pool import Buffer, BufferPool

log = logging.getLogger(__name__)


class ReplicationResult(NamedTuple):
    """How the copies of one part have fared."""

    seconds: float = 0.0
    # Of this node's cores. Taking in its neighbour's copy costs about the same again.
    cpu_seconds: float = 0.0
    error: str = ""
    is_short_of_memory: bool = False


class Replicator:
    """Sends parts one after another. Only its own thread touches its connections."""

    def __init__(self, pool: BufferPool, security: Security) -> None:
        self._pool = pool
        self._security = security
        # No `SerialExecutor`, whose thread would linger after each generation, and die at the exit.
        self._executor = ThreadPoolExecutor(1, "replicator")
        self._has_sent = False
        self._channels: dict[AgentAddress, Channel] = {}
        # The last frozen weights that have failed to arrive, and how.
        self._failed_base: SnapshotId | None = None
        self._base_failure = ReplicationResult()

    def send(
        self, part: PartMetadata, receivers: Sequence[AgentAddress]
    ) -> Future[ReplicationResult]:
        """Begins to send a part, as the receivers are to keep it: as a copy, or whole.

        If frozen weights have gone just before and failed to arrive, so does this.
        """
        buffer = self._pool.open(part.snapshot, part.rank)
        self._has_sent = True
        return self._executor.submit(self._replicate, part, buffer, receivers)

    def close(self) -> None:
        """Hangs up, but after a copy that is on its way, since that may complete a snapshot."""
        if self._has_sent:
            self._executor.submit(self._hang_up)
        self._executor.shutdown(wait=False)

    def _replicate(
        self, part: PartMetadata, buffer: Buffer, receivers: Sequence[AgentAddress]
    ) -> ReplicationResult:
        try:
            if part.base and part.base == self._failed_base:
                return self._base_failure
            result = self._send_to_all(part, buffer, receivers)
        finally:
            self._pool.release(buffer)
        if result.error or result.is_short_of_memory:
            log.debug("cannot copy rank %d's part of %s: %s", part.rank, part.snapshot, result)
            if part.is_base:
                self._failed_base = part.snapshot
                self._base_failure = result
        return result

    def _send_to_all(
        self, part: PartMetadata, buffer: Buffer, receivers: Sequence[AgentAddress]
    ) -> ReplicationResult:
        began = time.monotonic()
        cpu_began = time.thread_time()
        offer = CopyPart(part, self._pool.committed)
        for receiver in receivers:
            try:
                channel = self._channel_to(receiver)
                if not channel.call(offer, CopyAccepted).has_memory:
                    return ReplicationResult(is_short_of_memory=True)
                channel.connection.write(buffer.view[part.first_byte : part.size])
                expect(channel.receive(), Done)
            except OSError as error:
                self._hang_up()
                return ReplicationResult(error=describe_failure(receiver, error))
        return ReplicationResult(time.monotonic() - began, time.thread_time() - cpu_began)

    def _channel_to(self, receiver: AgentAddress) -> Channel:
        if receiver not in self._channels:
            self._channels[receiver] = Channel.to_peer(receiver, self._security)
        return self._channels[receiver]

    def _hang_up(self) -> None:
        for channel in self._channels.values():
            channel.close()
        self._channels.clear()
