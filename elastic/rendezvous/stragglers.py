"""Which nodes are steadily slower than the rest.

In a synchronous job every node's steps take as long as the slowest's. What differs is how much of
a step a node works, and how much of it it waits for the others.
"""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping

from elastic.phrases import brief_seconds
from elastic.rendezvous.messages import Vitals

SHORTEST_WINDOW = 2.0
# A node is named, and cleared again, after so many windows in a row.
WINDOWS = 5
_FEWEST_STEPS = 2
_RATIO = 1.25
# A node whose extra work is a small part of the step holds nobody up.
_SHARE_OF_STEP = 0.15


class Stragglers:
    """Of one generation."""

    def __init__(self) -> None:
        # By node id: how much slower it is.
        self.slow: dict[str, str] = {}
        self._start: Mapping[str, Vitals] = {}
        self._started = 0.0
        # Windows in a row that speak against what we hold of the node.
        self._against: dict[str, int] = {}

    def is_due(self, now: float) -> bool:
        return now >= self._started + SHORTEST_WINDOW

    def compare(
        self, nodes: Mapping[str, Vitals], kinds: Mapping[str, Hashable], now: float
    ) -> list[str]:
        """Nodes of one kind have the same work to do. Returns those that are newly slow."""
        start = self._start
        if start.keys() != nodes.keys() or not all(vitals.steps for vitals in start.values()):
            # A first step says little about the others.
            self._start, self._started = dict(nodes), now
            return []
        if any(nodes[node].steps - start[node].steps < _FEWEST_STEPS for node in nodes):
            return []
        self._start, self._started = dict(nodes), now

        alike: dict[Hashable, list[tuple[float, float, str]]] = defaultdict(list)
        for node, vitals in nodes.items():
            steps = vitals.steps - start[node].steps
            worked = max(vitals.worked - start[node].worked, 0.0) / steps
            alike[kinds[node]].append(
                (worked, (vitals.seconds - start[node].seconds) / steps, node)
            )
        found = []
        for peers in alike.values():
            usual = statistics.median_low(worked for worked, _, _ in peers)
            for worked, step_time, node in peers:
                is_slow = worked > max(_RATIO * usual, usual + _SHARE_OF_STEP * step_time)
                was_slow = node in self.slow
                if self._settle(node, is_slow) and is_slow:
                    self.slow[node] = (
                        f"works {brief_seconds(worked)} a step, and the others "
                        f"{brief_seconds(usual)}"
                    )
                    found += [node] * (not was_slow)
        return found

    def _settle(self, node: str, is_slow: bool) -> bool:
        """Whether this window's finding is now what we hold."""
        against = self._against.pop(node, 0) + 1
        if is_slow != (node in self.slow) and against < WINDOWS:
            self._against[node] = against
            return False
        if not is_slow:
            self.slow.pop(node, None)
        return True
