"""What the agents hold, and the connections over which it is read."""

import contextlib
import copy
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from elastic import descriptors
from elastic.checkpoint.errors import CheckpointError
from elastic.net.rpc import AgentAddress, RpcConnection, dial_agent, dial_peer, trouble_with
from elastic.net.security import Security
from elastic.snapshot.client.placement import PlacementPlan
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.metadata import NO_SNAPSHOT, Inventory, PartMetadata, SnapshotId

# A round trip costs more than this many bytes do, and small reads mostly follow one another.
_READ_AHEAD = 256 << 10
_MOST_CALLS_AT_ONCE = 64


class _GoneError(Exception):
    pass


class _PeerReader:
    """One agent's. A part that has been opened stays there until this is closed."""

    def __init__(self, line: RpcConnection) -> None:
        self._line = line
        self._lock = threading.Lock()
        # None where the agent is another node's.
        self._files: dict[tuple[SnapshotId, int], int | None] = {}
        self._ahead: dict[tuple[SnapshotId, int], tuple[int, memoryview]] = {}

    def open(self, label: PartMetadata) -> int | None:
        with self._lock:
            if (part := (label.snapshot, label.rank)) not in self._files:
                if not self._line.ask("open", name=label.snapshot, rank=label.rank)["is_here"]:
                    raise _GoneError
                self._files[part] = self._line.receive_file() if self._line.is_local else None
            return self._files[part]

    def read(self, label: PartMetadata, offset: int, out: memoryview) -> None:
        if (fd := self.open(label)) is not None:
            while out:
                got = os.preadv(fd, [out], offset - label.origin)
                offset = offset + got
                out = out[got:]
        elif len(out) >= _READ_AHEAD:
            self._fetch(label, offset, out)
        else:
            start, data = self._ahead.get((label.snapshot, label.rank), (0, memoryview(b"")))
            if not start <= offset <= start + len(data) - len(out):
                start = offset
                data = memoryview(bytearray(min(_READ_AHEAD, label.size - offset)))
                self._fetch(label, offset, data)
                self._ahead[label.snapshot, label.rank] = start, data
            out[:] = data[offset - start :][: len(out)]

    def close(self) -> None:
        self._line.close()
        for fd in self._files.values():
            if fd is not None:
                os.close(fd)

    def _fetch(self, label: PartMetadata, offset: int, out: memoryview) -> None:
        with self._lock:
            start = offset - label.origin
            self._line.ask("read", name=label.snapshot, rank=label.rank, start=start, size=len(out))
            self._line.read_into(out)


class SnapshotCatalog:
    def __init__(
        self,
        agent: str,
        own: str,
        security: Security,
        known: list[Inventory],
        holders: Sequence[AgentAddress] = (),
    ) -> None:
        """`agent` names the socket of this node's agent, whose id is `own`.

        `holders` are agents outside the generation that the coordinator knows to have had parts.
        """
        self._holders = holders
        self.inventories = {inventory.agent.id: inventory for inventory in known}
        self.own = own
        # What has failed to be read, as `_key_of` begins, and why.
        self.errors: dict[str, str] = {}
        self._agent = agent
        self._security = security
        self._shelves: dict[str, _PeerReader] = {}
        self._dialling = threading.Lock()
        self._plans: dict[SnapshotId, PlacementPlan] = {}

    @property
    def committed(self) -> tuple[SnapshotId, int]:
        """And its step."""
        known = ((it.committed, it.committed_step) for it in self.inventories.values())
        return max(known, default=(NO_SNAPSHOT, 0))

    @property
    def snapshot_ids(self) -> list[SnapshotId]:
        """Newest first."""
        labels = (label for it in self.inventories.values() for label in it.parts)
        return sorted(
            {it.snapshot for it in labels if it.is_resumable and not it.is_copy}, reverse=True
        )

    def whole(self, name: SnapshotId) -> Snapshot | None:
        """Returns that snapshot, if all of it can be had."""
        labels = (label for inventory in self.inventories.values() for label in inventory.parts)
        if not any(label.snapshot == name and not label.is_copy for label in labels):
            return None
        snapshot = Snapshot(self, name)
        return snapshot if snapshot.is_covered else None

    def newest_whole(self, at_most: SnapshotId | None = None) -> Snapshot | None:
        found = (
            Snapshot(self, name) for name in self.snapshot_ids if not at_most or name <= at_most
        )
        return next((snapshot for snapshot in found if snapshot.is_covered), None)

    def of_staying_nodes(self) -> "SnapshotCatalog":
        """Returns a view without the agents that are leaving. It shares the connections."""
        view = copy.copy(self)
        view.inventories = {
            agent: inventory
            for agent, inventory in self.inventories.items()
            if not inventory.is_leaving
        }
        return view

    def absent_agents(self, at_most: SnapshotId | None = None) -> list[AgentAddress]:
        """Agents that had a part in these snapshots, and may now be spares."""
        names = (name for name in self.snapshot_ids if not at_most or name <= at_most)
        peers = {it.id: it for name in names for it in Snapshot(self, name).plan.peers}
        return [contact for id, contact in peers.items() if id not in self.inventories]

    def unasked_holders(self) -> list[AgentAddress]:
        return [contact for contact in self._holders if contact.id not in self.inventories]

    def fetch_inventories(self, contacts: list[AgentAddress], patience: float) -> list[Inventory]:
        """Of those that answer."""

        def ask(contact: AgentAddress) -> Inventory | None:
            with (
                contextlib.suppress(OSError),
                contextlib.closing(dial_peer(contact, self._security, patience)) as line,
            ):
                return Inventory.read(line.ask("list")["inventory"])._replace(agent=contact)
            return None

        with ThreadPoolExecutor(_MOST_CALLS_AT_ONCE) as pool:
            return list(filter(None, pool.map(ask, contacts)))

    def add(self, inventories: Iterable[Inventory]) -> None:
        self.inventories.update((inventory.agent.id, inventory) for inventory in inventories)

    def forget(self, trouble: Iterable[str]) -> bool:
        """Returns whether any of it had counted."""
        lost = tuple(trouble)
        before = dict(self.inventories)
        for agent, inventory in before.items():
            left = [it for it in inventory.parts if not _key_of(agent, it).startswith(lost)]
            self.inventories[agent] = inventory._replace(parts=left)
        return self.inventories != before

    def plan_in(self, agent: str, label: PartMetadata) -> PlacementPlan:
        if label.snapshot not in self._plans:
            text = self.bytes_of(agent, label, 0, label.plan_size)
            self._plans[label.snapshot] = PlacementPlan.from_bytes(text)
        return self._plans[label.snapshot]

    def bytes_of(self, agent: str, label: PartMetadata, start: int, stop: int) -> bytearray:
        self.read(agent, label, start, memoryview(data := bytearray(stop - start)))
        return data

    def read(self, agent: str, label: PartMetadata, offset: int, out: memoryview) -> None:
        contact = self.inventories[agent].agent
        try:
            with self._dialling:
                if agent not in self._shelves:
                    self._shelves[agent] = _PeerReader(self._dial(contact))
            self._shelves[agent].read(label, offset, out)
        except _GoneError:
            # One that was kept only for a checkpoint goes when that is written.
            self.errors[_key_of(agent, label)] = ""
            raise CheckpointError("a newer snapshot has taken this one's place.") from None
        except OSError as error:
            self.errors[agent] = trouble_with(contact, error)
            raise CheckpointError(f"cannot read a snapshot from {self.errors[agent]}.") from None

    def close(self) -> None:
        while self._shelves:
            self._shelves.popitem()[1].close()

    def _dial(self, contact: AgentAddress) -> RpcConnection:
        descriptors.make_room_for(len(self._shelves))
        is_own = contact.id == self.own
        return dial_agent(self._agent) if is_own else dial_peer(contact, self._security)


def _key_of(agent: str, label: PartMetadata) -> str:
    return f"{agent}/{label.snapshot}"
