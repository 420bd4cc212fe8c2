"""One job on its host: a coordinator, its nodes' streams, and the rule that saving comes first."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from elastic.rendezvous.coordinator import Coordinator
from elastic.rendezvous.messages import Dismissal, ToNode
from elastic.rendezvous.stored import StoredJob
from elastic.rendezvous.views import GenerationView

REMEMBERED_GENERATIONS = 100
# Well above the joins of the largest job, which a new node's event log is sent at once.
MOST_QUEUED = 20_000
# An election in etcd is over before it is worth a line.
_QUIET_STALL = 2.0


@dataclass(eq=False)
class Stream:
    session: int
    # None ends the stream.
    outgoing: asyncio.Queue[ToNode | None] = field(default_factory=asyncio.Queue)
    on_end: Callable[[], object] | None = None
    ended: bool = False

    def send(self, message: ToNode | None) -> None:
        if self.ended:
            return
        self.ended = message is None or self.outgoing.qsize() >= MOST_QUEUED
        self.outgoing.put_nowait(None if self.ended else message)
        if self.ended and self.on_end:
            self.on_end()


Batch = list[tuple[Stream, ToNode]]


class HostedJob:
    def __init__(self, coordinator: Coordinator, stored: StoredJob) -> None:
        self.coordinator = coordinator
        self.stored = stored
        self.streams: dict[str, Stream] = {}
        self.due = -math.inf
        # While its record is being saved the job takes events, and decides nothing.
        self.saving: asyncio.Task[None] | None = None
        self.saving_since = math.inf
        self.save_error = ""
        self.saved_ticket: str | None = None
        self.published_version = -1
        self.published = asyncio.Event()

    def stall(self, now: float) -> str:
        """Why the job has decided nothing for a while, if it has not."""
        if self.saving is None or now < self.saving_since + _QUIET_STALL:
            return ""
        why = self.save_error.rstrip(".") or "the write has not returned"
        return f"the job's record cannot be saved ({why})"

    def turn(self, now: float) -> tuple[Batch, bool]:
        """What to send, and whether `stored` has changed and must be saved before that."""
        coordinator = self.coordinator
        self.due = coordinator.advance(now)
        batch: Batch = []
        for node_id, message in coordinator.take_outbox():
            if not isinstance(message, Dismissal):
                if stream := self.streams.get(node_id):
                    batch.append((stream, message))
            elif stream := self.streams.pop(node_id, None):
                stream.send(message)
                stream.send(None)

        record, stored = coordinator.record, self.stored
        if record is stored.record:
            return batch, False
        generations, new = stored.generations, record.generation
        if new and not (generations and generations[-1].number == new.number):
            view = GenerationView(
                new.number, time.time(), new.nodes, new.world_size, new.mesh, new.reason
            )
            generations = (*generations, view)[-REMEMBERED_GENERATIONS:]
        self.stored = replace(
            stored,
            record=record,
            updated=time.time(),
            generations=generations,
            members=coordinator.members,
        )
        return batch, True

    def end_streams(self, *last_words: ToNode) -> None:
        while self.streams:
            _, stream = self.streams.popitem()
            for message in (*last_words, None):
                stream.send(message)
