"""Knows which other launchers to ask for the coordinator, and collects their reports."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from elastic.concurrency.backoff import Backoff
from elastic.net.address import is_loopback
from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.embedded import succession
from elastic.rendezvous.embedded.peer_client import PeerSurvey
from elastic.rendezvous.protocol.messages import Peer, PeerReport

# The nodes that are no peers may be thousands. Each asks only a few, and pauses for each node.
_PEERS_SAMPLED = 3
_PAUSE_PER_NODE = 0.001
# How long a new node waits for the folder's list of peers before it tries the endpoint.
_FOLDER_PATIENCE = 2.0


class PeerDiscovery:
    """Asks the peers in the job's record, and those that `read_folder` finds in its folder."""

    def __init__(
        self,
        node_id: str,
        *,
        participant: Participant,
        survey: PeerSurvey,
        read_folder: Callable[[], Awaitable[list[Peer]]],
    ) -> None:
        # The host that has fallen silent, for which no survey waits.
        self.silent_id = ""
        self._node_id = node_id
        self._participant = participant
        self._survey = survey
        self._read_folder = read_folder
        self._folder_peers: list[Peer] = []
        self._reading: asyncio.Task[None] | None = None
        self._read_again_at = -math.inf
        self._backoff = Backoff(first=2.0, longest=60.0, growth=2)

    def pause(self) -> float:
        """Returns how long to hold back: not at all, unless this node is one of a crowd."""
        record = self._participant.record
        peers = succession.known_peers(self._participant)
        if not (peers and record and record.generation) or self._node_id in peers:
            return 0.0
        return _PAUSE_PER_NODE * record.generation.nodes * (1 - random.random())

    async def ask(self, own: PeerReport, only_id: str = "") -> dict[str, PeerReport]:
        """Returns the reports of the peers that answer and are of the same job, by id."""
        known = {peer.id: peer for peer in self._folder_peers}
        known |= succession.known_peers(self._participant)
        known.pop(self._node_id, None)
        peers = [peer for peer in known.values() if only_id in ("", peer.id)]
        if self.pause():
            peers = random.sample(peers, min(len(peers), _PEERS_SAMPLED))

        reports = {}
        for peer_id, report in (await self._survey.ask(peers, self.silent_id)).items():
            if report.coordinator and is_loopback(report.coordinator.address):
                on_its_machine = replace(report.coordinator, address=known[peer_id].address)
                report = replace(report, coordinator=on_its_machine)
            if succession.is_same_job(own, report):
                reports[peer_id] = report
        return reports

    def unreachable(self, reports: dict[str, PeerReport]) -> tuple[str, ...]:
        """Returns the `Hello.unreachable` of a host whose survey has brought these reports."""
        accepting = self._survey.accepting - {self.silent_id}
        return succession.unreachable_peers(
            self._node_id, self._participant, answered=reports, accepting=accepting
        )

    async def consult_folder(self) -> None:
        """Reads the folder again if that is due. Only a node that has no record waits for it."""
        if time.monotonic() < self._read_again_at:
            return
        self._read_again_at = math.inf
        self._reading = asyncio.create_task(self._read())
        if self._participant.record is None:
            await asyncio.wait([self._reading], timeout=_FOLDER_PATIENCE)

    def close(self) -> None:
        self._survey.close()
        if self._reading:
            self._reading.cancel()

    async def _read(self) -> None:
        self._folder_peers = await self._read_folder()
        self._read_again_at = time.monotonic() + self._backoff.next_delay()
