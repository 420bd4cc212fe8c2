"""The order of a group's ring: a node's ranks side by side, so that it leaves each node once."""

from collections.abc import Hashable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from elastic.collectives.grpc import trees
from elastic.collectives.grpc.ring_links import RingLinks

# If the members of a larger group each asked the store about all, it would be asked size² times.
MOST_LOOKED_UP = 16


def form_ring(lane: RingLinks, own: int) -> None:
    """At the start of the first call."""
    nodes: Sequence[Hashable]
    if lane.size <= MOST_LOOKED_UP:
        nodes = [lane.node_of(rank) for rank in range(lane.size)]
    else:
        mine = np.array([xxh3_64_intdigest(lane.node_of(own).encode())], np.uint64)
        with lane.in_order_of_rank():
            by_distance = trees.gather_all(lane, mine, [1] * lane.size)
        nodes = np.roll(np.concatenate(by_distance), own).tolist()
    ranks_on: dict[Hashable, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks_on.setdefault(node, []).append(rank)
    lane.set_ring([rank for ranks in ranks_on.values() for rank in ranks], len(ranks_on) == 1)
