"""Sends one worker's scarce pieces to other nodes, while it trains on."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from elastic.net.rpc import AgentAddress, RpcConnection, dial_peer, trouble_with
from elastic.net.security import Security
from elastic.snapshot.metadata import PartMetadata, SnapshotId
from elastic.snapshot.server.buffer_pool import Buffer, BufferPool


class ReplicationResult(NamedTuple):
    seconds: float = 0.0
    # Of this node's cores. Taking in its neighbour's copy costs about the same again.
    work: float = 0.0
    trouble: str = ""
    is_short_of_memory: bool = False


class Replicator:
    def __init__(self, shelf: BufferPool, security: Security) -> None:
        self._shelf = shelf
        self._security = security
        self._lines: dict[AgentAddress, RpcConnection] = {}
        self._failed_base: tuple[SnapshotId, ReplicationResult] | None = None
        self._thread = ThreadPoolExecutor(1, "courier")

    def send(self, label: PartMetadata, receivers: list[AgentAddress]) -> Future[ReplicationResult]:
        """`label` is the one that they are to keep: of a copy, or of the whole part.

        If frozen weights have gone just before and failed to arrive, so does this.
        """
        buffer = self._shelf.open(label.snapshot, label.rank)
        return self._thread.submit(self._in_turn, label, buffer, receivers)

    def close(self) -> None:
        """A copy that is on its way goes on, since it may complete a snapshot."""
        self._thread.submit(self._hang_up)
        self._thread.shutdown(wait=False)

    def _in_turn(
        self, label: PartMetadata, buffer: Buffer, receivers: list[AgentAddress]
    ) -> ReplicationResult:
        if (failed := self._failed_base) and failed[0] == label.base:
            self._shelf.release(buffer)
            return failed[1]
        delivery = self._deliver(label, buffer, receivers)
        if label.is_base and (delivery.trouble or delivery.is_short_of_memory):
            self._failed_base = label.snapshot, delivery
        return delivery

    def _deliver(
        self, label: PartMetadata, buffer: Buffer, receivers: list[AgentAddress]
    ) -> ReplicationResult:
        shelf = self._shelf
        began = time.monotonic()
        worked = time.thread_time()
        committed = shelf.committed, shelf.committed_step
        try:
            for contact in receivers:
                if contact not in self._lines:
                    self._lines[contact] = dial_peer(contact, self._security)
                line = self._lines[contact]
                if line.ask("copy", label=label, committed=committed)["is_short"]:
                    return ReplicationResult(is_short_of_memory=True)
                line.write(buffer.view[label.origin : label.size])
                line.answer()
        except OSError as error:
            self._hang_up()
            return ReplicationResult(trouble=trouble_with(contact, error))
        finally:
            shelf.release(buffer)
        return ReplicationResult(time.monotonic() - began, time.thread_time() - worked)

    def _hang_up(self) -> None:
        while self._lines:
            self._lines.popitem()[1].close()
