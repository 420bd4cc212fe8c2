"""Algorithms for small buffers, in a logarithmic number of steps."""

from collections.abc import Sequence

import numpy as np

from elastic.collectives.grpc.reduction import Reduction
from elastic.collectives.grpc.ring_links import RingLinks
from elastic.dtypes import Array

_NOTHING = np.empty(0, np.uint8)


def barrier(lane: RingLinks) -> None:
    """Each rank hears of all, so none gets past it unless all have made the same call."""
    step = 1
    while step < lane.size:
        lane.send(step, _NOTHING)
        lane.receive(-step, _NOTHING.dtype)
        step *= 2


def gather_all(lane: RingLinks, own: Array, lengths: Sequence[int]) -> list[Array]:
    """Bruck's, along the barrier's paths. `lengths` and the result are by distance."""
    size = lane.size
    ends = [0]
    # Ours first, and then those ever further behind.
    for behind in range(size):
        ends.append(ends[-1] + lengths[-behind])
    known = np.empty(ends[-1], own.dtype)
    known[: len(own)] = own
    step = 1
    most = lane.frame_bytes // own.itemsize
    while step < size:
        count = min(step, size - step)
        sent = known[: ends[count]]
        taken = known[ends[step] : ends[step + count]]
        # By turns, or all would wait to send. An empty message is a frame too.
        for start in range(0, max(len(sent), len(taken), 1), most):
            if start < max(len(sent), 1):
                lane.send(step, sent[start : start + most])
            if start < max(len(taken), 1):
                taken[start : start + most] = lane.receive(-step, own.dtype)
        step *= 2
    return [known[ends[-ahead % size] : ends[-ahead % size + 1]] for ahead in range(size)]


def broadcast(lane: RingLinks, data: Array, root: int) -> None:
    """One frame, down a binomial tree, from the rank that is `root` ahead."""
    parent, children = _family(lane, root)
    if parent:
        data[:] = lane.receive(parent, data.dtype)
    for child in reversed(children):
        lane.send(child, data)


def reduce(lane: RingLinks, data: Array, root: int, reduction: Reduction, out: Array) -> None:
    """Up that tree. Only the root's `out` is written."""
    parent, children = _family(lane, root)
    total = data.astype(reduction.wide)
    for child in children:
        reduction.combine(total, lane.receive(child, reduction.wide), total)
    if parent:
        lane.send(parent, total)
    else:
        reduction.finish(total, out)


def _family(lane: RingLinks, root: int) -> tuple[int, list[int]]:
    """Distances to the parent, which is 0 for the root, and to the children."""
    place = -root % lane.size
    children = []
    step = 1
    while not place & step and place + step < lane.size:
        children.append(step)
        step *= 2
    return -(place & -place), children
