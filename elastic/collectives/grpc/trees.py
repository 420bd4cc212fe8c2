"""Algorithms for small buffers, in a logarithmic number of steps.

A `root` is a distance around the ring, and so is 0 on the root itself.
"""

from collections.abc import Sequence

import numpy as np

from elastic.collectives.grpc.reduction import Reduction
from elastic.collectives.grpc.ring_links import RingLinks
from elastic.dtypes import Array

_EMPTY = np.empty(0, np.uint8)


def barrier(links: RingLinks) -> None:
    """Runs a dissemination barrier. No rank passes it unless all have made the same call."""
    step = 1
    while step < links.size:
        links.send(step, _EMPTY)
        links.receive(-step, _EMPTY.dtype)
        step *= 2


def gather_all(links: RingLinks, own: Array, lengths: Sequence[int]) -> list[Array]:
    """Runs Bruck's all-gather, on the barrier's channels. Lengths and parts are by distance."""
    size = links.size
    ends = [0]
    # Ours first, and then those ever further behind.
    for behind in range(size):
        ends.append(ends[-1] + lengths[-behind])
    known = np.empty(ends[-1], own.dtype)
    known[: len(own)] = own
    step = 1
    frame_length = links.frame_bytes // own.itemsize
    while step < size:
        count = min(step, size - step)
        sent = known[: ends[count]]
        received = known[ends[step] : ends[step + count]]
        # Frames alternate, or all would wait to send. An empty message is a frame too.
        for start in range(0, max(len(sent), len(received), 1), frame_length):
            if start < max(len(sent), 1):
                links.send(step, sent[start : start + frame_length])
            if start < max(len(received), 1):
                received[start : start + frame_length] = links.receive(-step, own.dtype)
        step *= 2
    positions = [-distance % size for distance in range(size)]
    return [known[ends[position] : ends[position + 1]] for position in positions]


def broadcast(links: RingLinks, data: Array, root: int) -> None:
    """Sends one frame down a binomial tree."""
    parent, children = _tree_neighbours(links, root)
    if parent:
        data[:] = links.receive(parent, data.dtype)
    for child in reversed(children):
        links.send(child, data)


def reduce(links: RingLinks, data: Array, root: int, *, reduction: Reduction) -> None:
    """Reduces one frame up a binomial tree. Only the root's `data` is written."""
    parent, children = _tree_neighbours(links, root)
    total = data.astype(reduction.accumulator)
    for child in children:
        reduction.combine(total, links.receive(child, reduction.accumulator), total)
    if parent:
        links.send(parent, total)
    else:
        reduction.finish(total, data)


def _tree_neighbours(links: RingLinks, root: int) -> tuple[int, list[int]]:
    """Returns the distances to the parent, which is 0 for the root, and to the children."""
    position = -root % links.size
    children = []
    step = 1
    while not position & step and position + step < links.size:
        children.append(step)
        step *= 2
    return -(position & -position), children
