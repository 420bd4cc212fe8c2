"""Chooses and runs the algorithm for a collective call.

Each algorithm begins by sending to the next rank and receiving from the previous one. So ranks that
have made different calls still exchange a frame, and find that out from its header.
"""

import logging
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from elastic.collectives.group import Signature
from elastic.collectives.grpc import rings, trees
from elastic.collectives.grpc.reduction import Reduction, reduction_of
from elastic.collectives.grpc.ring_links import RingLinks
from elastic.dtypes import Array

logger = logging.getLogger(__name__)

# Of all ranks' data together: up to this, each may as well get all of it.
GATHER_BYTES = 64 << 10
# Of one rank's data: up to this, steps cost more than bytes do.
TREE_BYTES = 64 << 10
# Of the mean part of an all-gather: up to this, a ring's step for each rank costs more than bytes.
PART_BYTES = 4 << 10
# If the members of a larger group each asked the store about all, it would be asked size² times.
MAX_LOOKED_UP = 16
# With up to this many ranks, an all-reduce is quicker on a ring than on a tree.
_FEW_RANKS = 4

Arrays = Sequence[Array]


def run(links: RingLinks, signature: Signature, *, inputs: Arrays, outputs: Arrays) -> None:
    """Runs a call on flat arrays. A group's first call also orders its ring."""
    if not links.ring:
        _form_ring(links)
    if links.size > 1:
        _ALGORITHMS[signature.name](links, signature, inputs, outputs)
    elif inputs and outputs:
        outputs[0][:] = inputs[0]


def _form_ring(links: RingLinks) -> None:
    """Puts each node's ranks side by side, so that the ring leaves each node once."""
    nodes: Sequence[Hashable]
    if links.size <= MAX_LOOKED_UP:
        nodes = [links.node_of(rank) for rank in range(links.size)]
    else:
        own = np.array([xxh3_64_intdigest(links.node_of(links.rank).encode())], np.uint64)
        with links.ring_by_rank():
            by_distance = trees.gather_all(links, own, [1] * links.size)
        nodes = np.roll(np.concatenate(by_distance), links.rank).tolist()
    ranks_by_node: dict[Hashable, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks_by_node.setdefault(node, []).append(rank)
    logger.debug("a ring of %d ranks spans %d nodes", links.size, len(ranks_by_node))
    ring = [rank for ranks in ranks_by_node.values() for rank in ranks]
    links.set_ring(ring, is_on_one_node=len(ranks_by_node) == 1)


def _all_reduce(links: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    data = outputs[0]
    reduction = _reduction(links, signature)
    if _is_small(links, data.nbytes):
        _all_reduce_small(links, data, reduction)
        return
    length = -(-len(data) // links.size)
    parts = [data[rank * length : (rank + 1) * length] for rank in links.ring]
    rings.all_reduce(links, parts, reduction)


def _reduce_scatter(
    links: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays
) -> None:
    reduction = _reduction(links, signature)
    nbytes = sum(part.nbytes for part in inputs)
    if links.size > 2 and nbytes <= TREE_BYTES and _is_small(links, nbytes):
        data = np.concatenate(inputs)
        _all_reduce_small(links, data, reduction)
        start = sum(map(len, inputs[: links.rank]))
        outputs[0][:] = data[start : start + len(inputs[links.rank])]
    else:
        parts = [inputs[rank] for rank in links.ring]
        rings.reduce_scatter(links, parts, outputs[0], reduction=reduction)


def _is_small(links: RingLinks, nbytes: int) -> bool:
    """Returns whether an all-reduce of that size is quicker in few steps than on the ring."""
    if nbytes * links.size <= GATHER_BYTES:
        return True
    return nbytes <= TREE_BYTES and links.size > _FEW_RANKS


def _all_reduce_small(links: RingLinks, data: Array, reduction: Reduction) -> None:
    rank_zero = links.distance_to(0)
    if data.nbytes * links.size <= GATHER_BYTES:
        parts = trees.gather_all(links, data, [len(data)] * links.size)
        # In the same order everywhere, for the same bits.
        first, *others, last = parts[rank_zero:] + parts[:rank_zero]
        total = first.astype(reduction.accumulator, copy=False)
        for part in others:
            reduction.combine(total, part, total)
        reduction.combine_last(total, last, data)
    else:
        trees.barrier(links)
        trees.reduce(links, data, rank_zero, reduction=reduction)
        trees.broadcast(links, data, rank_zero)


def _all_gather(links: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    own = inputs[0]
    parts = [outputs[rank] for rank in links.ring]
    limit = max(GATHER_BYTES, PART_BYTES * links.size)
    if links.size > 2 and sum(part.nbytes for part in parts) <= limit:
        gathered = trees.gather_all(links, own, [len(part) for part in parts])
        for part, arrived in zip(parts, gathered, strict=True):
            part[:] = arrived
    else:
        rings.all_gather(links, parts, own, copy_own=not np.may_share_memory(own, parts[0]))


def _broadcast(links: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    (data,) = inputs or outputs
    root = links.distance_to(_root(signature))
    trees.barrier(links)
    if data.nbytes <= TREE_BYTES:
        trees.broadcast(links, data, root)
    else:
        rings.broadcast(links, data, root)


def _reduce(links: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    (data,) = outputs or inputs
    root = links.distance_to(_root(signature))
    reduction = _reduction(links, signature)
    trees.barrier(links)
    if data.nbytes <= TREE_BYTES:
        trees.reduce(links, data, root, reduction=reduction)
    else:
        rings.reduce(links, data, root, reduction=reduction)


def _gather(links: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    _exchange_parts(links, {_root(signature): inputs[0]}, dict(enumerate(outputs)))


def _scatter(links: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    _exchange_parts(links, dict(enumerate(inputs)), {_root(signature): outputs[0]})


def _all_to_all(links: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    _exchange_parts(links, dict(enumerate(inputs)), dict(enumerate(outputs)))


def _barrier(links: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    trees.barrier(links)


def _exchange_parts(links: RingLinks, sends: dict[int, Array], receives: dict[int, Array]) -> None:
    """Sends each part straight to its rank."""
    # Only two ranks know a part's size. Both hash it, and all check that the hashes cancel out.
    checksum = 0
    for target, part in sends.items():
        checksum ^= xxh3_64_intdigest(b"%d %d %d" % (links.rank, target, len(part)))
    for source, part in receives.items():
        checksum ^= xxh3_64_intdigest(b"%d %d %d" % (source, links.rank, len(part)))
    checksums = trees.gather_all(links, np.array([checksum], np.uint64), [1] * links.size)
    if np.bitwise_xor.reduce(np.concatenate(checksums)):
        links.fail_mismatch()

    if links.rank in sends:
        receives[links.rank][:] = sends[links.rank]
    for distance in range(1, links.size):
        data = sends.get(links.ring[distance])
        out = receives.get(links.ring[-distance])
        rings.send_and_receive(links, distance, data=data, out=out)


def _reduction(links: RingLinks, signature: Signature) -> Reduction:
    return reduction_of(signature.op, signature.dtype, links.size)


def _root(signature: Signature) -> int:
    assert signature.root is not None
    return signature.root


_ALGORITHMS: dict[str, Callable[[RingLinks, Signature, Arrays, Arrays], None]] = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "broadcast": _broadcast,
    "reduce": _reduce,
    "gather": _gather,
    "scatter": _scatter,
    "all_to_all": _all_to_all,
    "barrier": _barrier,
}
