"""Who tests whom. No node has more than a few partners, however many nodes there are."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

MOST_PEERS = 16
# Of the median node's bandwidth.
SLOW = 0.5

Pair = tuple[int, int]


def peers_of(place: int, nodes: Sequence[int]) -> list[int]:
    """All the others. Or of many, its neighbours on the ring, and some spread over the rest."""
    size = len(nodes)
    if size <= MOST_PEERS + 1:
        return [node for node in nodes if node != nodes[place]]
    spread = (size * step // (MOST_PEERS - 1) for step in range(1, MOST_PEERS - 1))
    return [nodes[(place + offset) % size] for offset in sorted({1, size - 1, *spread})]


def without_broken_links(nodes: Sequence[int], broken: Iterable[Pair]) -> list[int]:
    """Those that are left when, of each broken link, the end that has more of them is out."""
    links = {frozenset(pair) for pair in broken}
    counts = Counter(node for link in links for node in link)
    out: set[int] = set()
    for link in sorted(links, key=lambda it: (-max(counts[node] for node in it), sorted(it))):
        if not link & out:
            out.add(max(link, key=lambda node: (counts[node], node)))
    return [node for node in nodes if node not in out]


def ring_rounds(nodes: Sequence[int]) -> list[list[Pair]]:
    """Each node with either neighbour, and in one pair at a time."""
    links = list(itertools.pairwise(nodes))
    rounds = [links[0::2], links[1::2], []]
    if len(nodes) > 2:
        rounds[2 if len(nodes) % 2 else 1].append((nodes[-1], nodes[0]))
    return [pairs for pairs in rounds if pairs]


def typical(speeds: Mapping[int, float]) -> float:
    """`speeds` has each node's best with any partner, which is 0 if all failed."""
    return statistics.median_high([speed for speed in speeds.values() if speed] or [0.0])


def suspects(speeds: Mapping[int, float]) -> list[int]:
    least = SLOW * typical(speeds)
    return [node for node, speed in speeds.items() if not speed or speed < least]


def second_chances(speeds: Mapping[int, float], tried: Mapping[int, int]) -> list[Pair]:
    """A node is as slow as its slower partner, so a suspect is tried with one that is fast."""
    doubtful = set(suspects(speeds))
    fast = sorted(speeds.keys() - doubtful, key=lambda node: (tried[node], -speeds[node]))
    return list(zip(fast, sorted(doubtful, key=lambda node: (tried[node], node)), strict=False))
