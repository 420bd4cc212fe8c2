"""Chooses the nodes that get each node's copies, so that no one failure takes all of them. Pure.

The domains are nested: a zone has machines, and a machine has nodes. With R replicas, whatever a
snapshot holds is on R + 1 nodes, on R + 1 machines and in two zones, as far as there are so many.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from elastic.snapshot.metadata import Location


class _Level(NamedTuple):
    """The zones, the machines or the nodes."""

    # By node, for those that stay.
    domain_of: dict[int, Hashable]
    # In how many of them each shard must be.
    needed: int

    def domains(self, nodes: Collection[int]) -> set[Hashable]:
        return {self.domain_of[node] for node in nodes if node in self.domain_of}


class FailureDomains:
    """Which of a generation's nodes may be lost together. A node is an index into `locations`."""

    def __init__(
        self,
        locations: Sequence[Location],
        *,
        leaving: Collection[int],
        replicas: int,
        most_copies: int,
    ) -> None:
        """`most_copies` is how many nodes' copies one may have to take for the sake of a zone."""
        self._leaving = sorted(leaving)
        self._replicas = replicas
        staying = sorted(set(range(len(locations))).difference(leaving))
        # Perhaps only one of a machine's launchers has been told its zone.
        known_zones = {location.machine: location.zone for location in locations if location.zone}
        names = [location.zone or known_zones.get(location.machine, "") for location in locations]

        # A zone that has so many of the nodes that the rest cannot take its copies.
        self.oversized_zone = _oversized([names[node] for node in staying], most_copies)
        machines: dict[int, Hashable] = {
            node: (names[node], locations[node].machine) for node in staying
        }
        # Each machine of that one counts as a zone, so that the other zones can still be lost.
        zones: dict[int, Hashable] = {
            node: machines[node] if names[node] == self.oversized_zone else names[node]
            for node in staying
        }
        nodes: dict[int, Hashable] = {node: node for node in staying}
        self._levels = [
            _level(zones, wanted=min(replicas + 1, 2)),
            _level(machines, wanted=replicas + 1),
            _level(nodes, wanted=replicas + 1),
        ]

    def is_spread(self, holders: Collection[int]) -> bool:
        """Whether what those nodes hold needs no further copy."""
        return all(len(level.domains(holders)) >= level.needed for level in self._levels)

    def receivers(self, node: int) -> list[int]:
        """Returns the nodes that get that node's copies. Together with it, they are spread."""
        return self._receivers.get(node, [])

    @cached_property
    def _receivers(self) -> dict[int, list[int]]:
        copysets = self._copysets()
        receivers = {node: others for node, *others in copysets}
        if self._leaving:
            # What a node that leaves holds does not count, so it sends to a whole copyset.
            turns = itertools.cycle(_disjoint_first(copysets))
            receivers.update(zip(self._leaving, turns, strict=False))
        return receivers

    def _copysets(self) -> list[list[int]]:
        """Lists each node that stays, followed by its receivers.

        The nodes form a ring, in which each domain is one stretch, and all send equally far ahead.
        So all get equally many copies, unless a domain is too long to be stepped over. The copies
        that would then stay in it go to the other nodes by turns.
        """
        ring = self._ring()
        offsets = self._offsets(len(ring))
        turns = itertools.cycle(ring)
        copysets = []
        for position, sender in enumerate(ring):
            ahead = [ring[(position + offset) % len(ring)] for offset in offsets]
            copyset = [sender]
            for level in self._levels:
                taken = level.domains(copyset)
                candidates = itertools.chain(ahead, turns)
                while len(taken) < level.needed:
                    node = next(candidates)
                    if level.domain_of[node] not in taken:
                        taken.add(level.domain_of[node])
                        copyset.append(node)
            copysets.append(copyset)
        return copysets

    def _ring(self) -> list[int]:
        """Orders the nodes that stay by zone and machine, and otherwise as their ranks are."""
        zones, machines, nodes = (level.domain_of for level in self._levels)
        first_nodes: dict[Hashable, int] = {}
        for node in nodes:
            first_nodes.setdefault(zones[node], node)
            first_nodes.setdefault(machines[node], node)
        return sorted(
            nodes, key=lambda node: (first_nodes[zones[node]], first_nodes[machines[node]])
        )

    def _offsets(self, nodes: int) -> list[int]:
        """Returns how far ahead in the ring each copy goes: past the longest domain, if it can."""
        longest = 1
        for level in self._levels:
            if level.needed > 1:
                longest = max(longest, *Counter(level.domain_of.values()).values())
        holders = min(self._replicas + 1, nodes)
        return [min(copy * longest, copy * nodes // holders) for copy in range(1, holders)]


def _level(domain_of: dict[int, Hashable], *, wanted: int) -> _Level:
    return _Level(domain_of, needed=min(wanted, len(set(domain_of.values()))))


def _oversized(zones: list[str], most_copies: int) -> str | None:
    """Returns the zone, if any, that has over `most_copies` nodes for each one outside it."""
    for zone, inside in Counter(zones).items():
        outside = len(zones) - inside
        if outside and inside > most_copies * outside:
            return zone
    return None


def _disjoint_first(copysets: list[list[int]]) -> list[list[int]]:
    """Orders them so that the first few share no node."""
    used: set[int] = set()
    disjoint = []
    others = []
    for copyset in copysets:
        if used.isdisjoint(copyset):
            used.update(copyset)
            disjoint.append(copyset)
        else:
            others.append(copyset)
    return disjoint + others
