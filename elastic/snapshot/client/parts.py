"""Reads the bytes of parts, from whichever agents hold them."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from elastic import descriptors
from elastic.checkpoint.errors import CheckpointError
from elastic.net.address import AgentAddress
from elastic.net.rpc import describe_failure
from elastic.net.security import Security
from elastic.snapshot.client.placement import PlacementPlan
from elastic.snapshot.metadata import Inventory, PartMetadata, SnapshotId
from elastic.snapshot.protocol.channel import Channel
from elastic.snapshot.protocol.messages import Done, GetInventory, OpenPart, PartOpened, ReadPart

log = logging.getLogger(__name__)

# A round trip costs more than this many bytes do, and small reads mostly follow one another.
_READ_AHEAD = 256 << 10
_MOST_CALLS_AT_ONCE = 64


class LocatedPart(NamedTuple):
    """A part, and the id of an agent that holds it."""

    agent_id: str
    part: PartMetadata


class _PartGoneError(Exception):
    """The agent has dropped the part since it listed it."""


class _PeerReader:
    """Reads from one agent, which keeps each part that has been read until this is closed."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        # These are by snapshot and rank. A file is None where the agent is another node's.
        self._files: dict[tuple[SnapshotId, int], int | None] = {}
        self._read_ahead: dict[tuple[SnapshotId, int], tuple[int, memoryview]] = {}

    def read(self, part: PartMetadata, offset: int, out: memoryview) -> None:
        fd = self._open(part)
        if fd is not None:
            while out:
                received = os.preadv(fd, [out], offset - part.first_byte)
                offset += received
                out = out[received:]
        elif len(out) >= _READ_AHEAD:
            self._fetch(part, offset, out)
        else:
            self._read_buffered(part, offset, out)

    def close(self) -> None:
        self._channel.close()
        for fd in self._files.values():
            if fd is not None:
                os.close(fd)

    def _open(self, part: PartMetadata) -> int | None:
        key = part.snapshot, part.rank
        connection = self._channel.connection
        with self._lock:
            if key not in self._files:
                if not self._channel.call(OpenPart(*key), PartOpened).is_here:
                    raise _PartGoneError
                self._files[key] = connection.receive_file() if connection.is_local else None
            return self._files[key]

    def _read_buffered(self, part: PartMetadata, offset: int, out: memoryview) -> None:
        key = part.snapshot, part.rank
        start, data = self._read_ahead.get(key, (0, memoryview(b"")))
        if not start <= offset <= start + len(data) - len(out):
            start = offset
            data = memoryview(bytearray(min(_READ_AHEAD, part.size - offset)))
            self._fetch(part, offset, data)
            self._read_ahead[key] = start, data
        out[:] = data[offset - start :][: len(out)]

    def _fetch(self, part: PartMetadata, offset: int, out: memoryview) -> None:
        request = ReadPart(part.snapshot, part.rank, start=offset - part.first_byte, size=len(out))
        with self._lock:
            self._channel.call(request, Done)
            self._channel.connection.read_into(out)


class PartStore:
    """The parts that agents are known to hold, and connections to them. Any thread may read."""

    def __init__(
        self, socket_name: str, own_id: str, security: Security, known: Iterable[Inventory]
    ) -> None:
        """`socket_name` and `own_id` are those of this node's agent."""
        self.own_id = own_id
        # By the agent's id.
        self.inventories = {inventory.agent.id: inventory for inventory in known}
        # Why reads have failed: by an agent's id, or with no text by `_key_of` a part that is gone.
        self.errors: dict[str, str] = {}
        self._socket_name = socket_name
        self._security = security
        self._readers: dict[str, _PeerReader] = {}
        self._readers_lock = threading.Lock()
        self._plans: dict[SnapshotId, PlacementPlan] = {}

    def parts(self) -> Iterator[PartMetadata]:
        for inventory in self.inventories.values():
            yield from inventory.parts

    def parts_of(self, snapshot: SnapshotId) -> list[LocatedPart]:
        return [
            LocatedPart(agent_id, part)
            for agent_id, inventory in self.inventories.items()
            for part in inventory.parts
            if part.snapshot == snapshot
        ]

    def has_plan_of(self, snapshot: SnapshotId) -> bool:
        """Whether any part of that snapshot is more than a copy, which has no plan."""
        return any(part.snapshot == snapshot and not part.is_copy for part in self.parts())

    def fetch_inventories(self, agents: list[AgentAddress], timeout: float) -> list[Inventory]:
        """Returns the inventories of those agents that can be reached within `timeout` seconds."""

        def fetch(agent: AgentAddress) -> Inventory | None:
            try:
                with contextlib.closing(Channel.to_peer(agent, self._security, timeout)) as channel:
                    return channel.call(GetInventory(), Inventory)._replace(agent=agent)
            except OSError as error:
                log.debug("no inventory from %s", describe_failure(agent, error))
                return None

        with ThreadPoolExecutor(_MOST_CALLS_AT_ONCE) as pool:
            return [inventory for inventory in pool.map(fetch, agents) if inventory]

    def add(self, inventories: Iterable[Inventory]) -> None:
        for inventory in inventories:
            self.inventories[inventory.agent.id] = inventory

    def forget(self, failed: Iterable[str]) -> bool:
        """Drops the parts that those keys of `errors` stand for. Returns whether there were any."""
        prefixes = tuple(failed)
        has_dropped = False
        for agent_id, inventory in self.inventories.items():
            left = [
                part for part in inventory.parts if not _key_of(agent_id, part).startswith(prefixes)
            ]
            if len(left) < len(inventory.parts):
                log.debug("going on without some parts at %s", inventory.agent.address)
                self.inventories[agent_id] = inventory._replace(parts=left)
                has_dropped = True
        return has_dropped

    def plan_in(self, source: LocatedPart) -> PlacementPlan:
        """Returns the plan of a part's snapshot, which is read only once."""
        snapshot = source.part.snapshot
        if snapshot not in self._plans:
            text = self.read_bytes(source, 0, source.part.plan_size)
            self._plans[snapshot] = PlacementPlan.from_bytes(text)
        return self._plans[snapshot]

    def read_bytes(self, source: LocatedPart, start: int, stop: int) -> bytearray:
        data = bytearray(stop - start)
        self.read(source, start, memoryview(data))
        return data

    def read(self, source: LocatedPart, offset: int, out: memoryview) -> None:
        """Fills `out` from that offset. Adds to `errors` before it raises `CheckpointError`."""
        agent_id, part = source
        agent = self.inventories[agent_id].agent
        try:
            self._reader_of(agent).read(part, offset, out)
        except _PartGoneError:
            # One that was kept only for a checkpoint goes when that is written.
            self.errors[_key_of(agent_id, part)] = ""
            raise CheckpointError("a newer snapshot has taken this one's place.") from None
        except OSError as error:
            failure = describe_failure(agent, error)
            self.errors[agent_id] = failure
            raise CheckpointError(f"cannot read a snapshot from {failure}.") from None

    def close(self) -> None:
        """Hangs up, which lets the agents drop what has been read. A later read connects again."""
        for reader in self._readers.values():
            reader.close()
        self._readers.clear()

    def _reader_of(self, agent: AgentAddress) -> _PeerReader:
        with self._readers_lock:
            if agent.id not in self._readers:
                descriptors.make_room_for(len(self._readers))
                if agent.id == self.own_id:
                    channel = Channel.to_agent(self._socket_name)
                else:
                    channel = Channel.to_peer(agent, self._security)
                self._readers[agent.id] = _PeerReader(channel)
            return self._readers[agent.id]


def _key_of(agent_id: str, part: PartMetadata) -> str:
    return f"{agent_id}/{part.snapshot}"
