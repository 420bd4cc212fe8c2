"""Decides who tests whom. No node has more than a few partners, however many nodes there are."""

import itertools
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

MOST_PEERS = 16
# Of the median node's bandwidth.
SLOW = 0.5

Pair = tuple[int, int]


def peers_of_each(nodes: Sequence[int]) -> dict[int, list[int]]:
    """Gives each node all the others. Or of many, its neighbours and some spread over the rest."""
    size = len(nodes)
    if size <= MOST_PEERS + 1:
        return {node: [peer for peer in nodes if peer != node] for node in nodes}
    spread = (size * step // (MOST_PEERS - 1) for step in range(1, MOST_PEERS - 1))
    offsets = sorted({1, size - 1, *spread})
    return {
        node: [nodes[(i + offset) % size] for offset in offsets] for i, node in enumerate(nodes)
    }


def without_broken_links(nodes: Sequence[int], errors: Mapping[Pair, str]) -> list[int]:
    """Leaves out one end of each broken link: the one that has more of them."""
    links = {frozenset(pair) for pair, error in errors.items() if error}
    counts = Counter(node for link in links for node in link)
    out: set[int] = set()
    for link in sorted(links, key=lambda ends: (-max(counts[end] for end in ends), sorted(ends))):
        if not link & out:
            out.add(max(link, key=lambda node: (counts[node], node)))
    return [node for node in nodes if node not in out]


def ring_rounds(nodes: Sequence[int]) -> list[list[Pair]]:
    """Pairs each node with either neighbour, in rounds that have no node twice."""
    links = list(itertools.pairwise(nodes))
    rounds = [links[0::2], links[1::2], []]
    if len(nodes) > 2:
        rounds[2 if len(nodes) % 2 else 1].append((nodes[-1], nodes[0]))
    return [pairs for pairs in rounds if pairs]


def typical(speeds: Mapping[int, float]) -> float:
    """Returns the median of the nodes' best speeds, without those that always failed (0)."""
    return statistics.median_high([speed for speed in speeds.values() if speed] or [0.0])


def suspects(speeds: Mapping[int, float]) -> list[int]:
    """Returns the nodes that are slow, or that failed with every partner."""
    least = SLOW * typical(speeds)
    return [node for node, speed in speeds.items() if not speed or speed < least]


def second_chances(speeds: Mapping[int, float], tried: Mapping[int, int]) -> list[Pair]:
    """Pairs each suspect with a fast node, since a pair is as slow as its slower half."""
    doubtful = set(suspects(speeds))
    fast = sorted(speeds.keys() - doubtful, key=lambda node: (tried[node], -speeds[node]))
    return list(zip(fast, sorted(doubtful, key=lambda node: (tried[node], node)), strict=False))
