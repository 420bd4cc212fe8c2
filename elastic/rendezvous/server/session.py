"""Holds one job on its host: its coordinator, its nodes' streams, and what is to be saved."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol.messages import Reconnect, ToNode
from elastic.rendezvous.protocol.stored import StoredJob
from elastic.rendezvous.server.history import JobHistory, is_attended

# Well above the joins of the largest job, which a new node's event log is sent at once.
MOST_QUEUED = 20_000
# An election in etcd is over before it is worth a line.
_QUIET_STALL = 2.0


@dataclass(eq=False)
class NodeStream:
    """The queue of messages to one node."""

    # As in its `Hello`.
    session: int
    # None ends the stream.
    outgoing: asyncio.Queue[ToNode | None] = field(default_factory=asyncio.Queue)
    on_end: Callable[[], object] | None = None
    ended: bool = False

    def send(self, message: ToNode) -> None:
        """Queues a message, or ends the stream of a node that has stopped reading."""
        if self.outgoing.qsize() >= MOST_QUEUED:
            self.end()
        if not self.ended:
            self.outgoing.put_nowait(message)

    def end(self) -> None:
        """Closes the stream after what is queued."""
        if self.ended:
            return
        self.ended = True
        self.outgoing.put_nowait(None)
        if self.on_end:
            self.on_end()


Batch = list[tuple[NodeStream, ToNode]]


class JobSession:
    """One job's coordinator and streams. Nothing that it decides is sent before it is saved."""

    def __init__(
        self, coordinator: Coordinator, stored: StoredJob, figures_interval: float = math.inf
    ) -> None:
        self.coordinator = coordinator
        self.stored = stored
        # By node id.
        self.streams: dict[str, NodeStream] = {}
        # When to call `advance` next.
        self.due = -math.inf
        # While its record is being saved the job takes events, and decides nothing.
        self.saving: asyncio.Task[None] | None = None
        self.saving_since = math.inf
        self.save_error = ""
        # Of the generation whose members are in storage.
        self.saved_ticket: str | None = None
        # Of the last record that was saved and sent.
        self.published_version = -1
        self.published = asyncio.Event()
        # When to save the step and the goodput, if no decision has been saved by then.
        self.figures_due = math.inf
        self._figures_interval = figures_interval
        self._history = JobHistory(coordinator)

    def stall(self, now: float) -> str:
        """Returns why the job has decided nothing for a while, or "" if it is not stalled."""
        if self.saving is None or now < self.saving_since + _QUIET_STALL:
            return ""
        why = self.save_error.rstrip(".") or "the write has not returned"
        return f"the job's record cannot be saved ({why})"

    def advance(self, now: float) -> tuple[Batch, bool]:
        """Runs the coordinator. Returns what to send, and whether `stored` must be saved first."""
        self.due = self.coordinator.advance(now)
        batch: Batch = []
        for node_id, message in self.coordinator.take_outbox():
            stream = self.streams.get(node_id)
            if stream is None:
                continue
            if isinstance(message, Reconnect):
                del self.streams[node_id]
                stream.send(message)
                stream.end()
            else:
                batch.append((stream, message))

        has_news = self._history.follow()
        must_save = has_news or self.coordinator.record is not self.stored.record
        if is_attended(self.coordinator):
            if must_save or now >= self.figures_due:
                must_save = True
                self.figures_due = now + self._figures_interval
            self.due = min(self.due, self.figures_due)
        if must_save:
            self.stored = self._history.update(self.stored, time.time())
        return batch, must_save

    def end_streams(self, last_message: ToNode | None = None) -> None:
        while self.streams:
            _, stream = self.streams.popitem()
            if last_message is not None:
                stream.send(last_message)
            stream.end()
