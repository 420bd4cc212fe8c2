"""Finds the snapshots that can still be put together from the agents' parts."""

import copy
from collections.abc import Iterable, Iterator, Sequence

from elastic.net.address import AgentAddress
from elastic.net.security import Security
from elastic.snapshot.client.parts import PartStore
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.metadata import NO_SNAPSHOT, Inventory, SnapshotId


class SnapshotCatalog(PartStore):
    """The snapshots in the agents' memory, as far as their inventories are known."""

    def __init__(
        self,
        socket_name: str,
        own_id: str,
        security: Security,
        known: Iterable[Inventory],
        holders: Sequence[AgentAddress] = (),
    ) -> None:
        """`holders` are agents outside the generation that are known to have had parts."""
        super().__init__(socket_name, own_id, security, known)
        self._holders = holders

    @property
    def committed(self) -> tuple[SnapshotId, int]:
        """The newest snapshot that any agent knows to have been whole, and its step."""
        known = (
            (inventory.committed, inventory.committed_step)
            for inventory in self.inventories.values()
        )
        return max(known, default=(NO_SNAPSHOT, 0))

    @property
    def snapshot_ids(self) -> list[SnapshotId]:
        """The snapshots that a job may go on from, whole or not, newest first."""
        found = {part.snapshot for part in self.parts() if part.is_resumable and not part.is_copy}
        return sorted(found, reverse=True)

    def whole(self, snapshot_id: SnapshotId) -> Snapshot | None:
        """Returns that snapshot, if all of it can be had."""
        if not self.has_plan_of(snapshot_id):
            return None
        snapshot = Snapshot(self, snapshot_id)
        return snapshot if snapshot.is_whole else None

    def newest_whole(self, at_most: SnapshotId | None = None) -> Snapshot | None:
        """Returns the newest snapshot, up to `at_most`, of which all can be had."""
        return next((found for found in self._snapshots(at_most) if found.is_whole), None)

    def of_staying_nodes(self) -> "SnapshotCatalog":
        """Returns a view without the agents that are leaving. It shares the connections."""
        view = copy.copy(self)
        view.inventories = {
            agent_id: inventory
            for agent_id, inventory in self.inventories.items()
            if not inventory.is_leaving
        }
        return view

    def absent_agents(self, at_most: SnapshotId | None = None) -> list[AgentAddress]:
        """Returns the agents with no inventory here that had a part in these snapshots.

        They may now be spares.
        """
        agents = {
            agent.id: agent
            for snapshot in self._snapshots(at_most)
            for agent in snapshot.plan.peers
        }
        return [agent for agent in agents.values() if agent.id not in self.inventories]

    def unasked_holders(self) -> list[AgentAddress]:
        return [agent for agent in self._holders if agent.id not in self.inventories]

    def _snapshots(self, at_most: SnapshotId | None) -> Iterator[Snapshot]:
        for snapshot_id in self.snapshot_ids:
            if at_most is None or snapshot_id <= at_most:
                yield Snapshot(self, snapshot_id)
