"""Which algorithm serves a call.

Each begins by sending to the next rank and hearing from the last, so ranks that have made
different calls still meet, and find that out.
"""

from collections.abc import Callable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from elastic.collectives.group import Signature
from elastic.collectives.grpc import rings, trees
from elastic.collectives.grpc.reduction import Reduction, reduction_of
from elastic.collectives.grpc.ring_links import RingLinks
from elastic.dtypes import Array

# Of all ranks' data together: up to this, each may as well get all of it.
GATHER_BYTES = 64 << 10
# Of one rank's data: up to this, steps cost more than bytes do.
TREE_BYTES = 64 << 10
# Of the mean part of an all-gather: up to this, a ring's step for each rank costs more than bytes.
PART_BYTES = 4 << 10

Arrays = Sequence[Array]


def carry_out(lane: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    if lane.size > 1:
        _ALGORITHMS[signature.name](lane, signature, inputs, outputs)
    elif inputs and outputs:
        outputs[0][:] = inputs[0]


def _all_reduce(lane: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    data = outputs[0]
    reduction = _reduction(lane, signature)
    if not _reduce_small(lane, data, reduction):
        step = -(-len(data) // lane.size)
        parts = [data[rank * step : (rank + 1) * step] for rank in lane.ahead]
        rings.all_reduce(lane, parts, reduction)


def _reduce_scatter(lane: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    reduction = _reduction(lane, signature)
    own = lane.ahead[0]
    if lane.size > 2 and sum(part.nbytes for part in inputs) <= TREE_BYTES:
        data = np.concatenate(inputs)
        if _reduce_small(lane, data, reduction):
            outputs[0][:] = data[sum(map(len, inputs[:own])) :][: len(inputs[own])]
            return
    rings.reduce_scatter(lane, [inputs[rank] for rank in lane.ahead], outputs[0], reduction)


def _reduce_small(lane: RingLinks, data: Array, reduction: Reduction) -> bool:
    """In place, if it is small enough."""
    if data.nbytes * lane.size <= GATHER_BYTES:
        parts = trees.gather_all(lane, data, [len(data)] * lane.size)
        first = lane.distance_to(0)
        # In the same order everywhere, for the same bits.
        total, *others, last = parts[first:] + parts[:first]
        total = total.astype(reduction.wide, copy=False)
        for part in others:
            reduction.combine(total, part, total)
        reduction.combine_last(total, last, data)
    elif data.nbytes <= TREE_BYTES and lane.size > 4:
        trees.barrier(lane)
        trees.reduce(lane, data, lane.distance_to(0), reduction, data)
        trees.broadcast(lane, data, lane.distance_to(0))
    else:
        return False
    return True


def _all_gather(lane: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    own = inputs[0]
    parts = [outputs[rank] for rank in lane.ahead]
    most = max(GATHER_BYTES, PART_BYTES * lane.size)
    if lane.size > 2 and sum(part.nbytes for part in parts) <= most:
        gathered = trees.gather_all(lane, own, [len(part) for part in parts])
        for part, arrived in zip(parts, gathered, strict=True):
            part[:] = arrived
    else:
        rings.all_gather(lane, parts, own, copy_own=not np.may_share_memory(own, parts[0]))


def _broadcast(lane: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    (data,) = inputs or outputs
    root = _root(lane, signature)
    trees.barrier(lane)
    (trees if data.nbytes <= TREE_BYTES else rings).broadcast(lane, data, root)


def _reduce(lane: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    data = (outputs or inputs)[0]
    root = _root(lane, signature)
    trees.barrier(lane)
    if data.nbytes <= TREE_BYTES:
        trees.reduce(lane, data, root, _reduction(lane, signature), data)
    else:
        rings.reduce(lane, data, root, _reduction(lane, signature))


def _gather(lane: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    _deal(lane, {lane.ahead[_root(lane, signature)]: inputs[0]}, dict(enumerate(outputs)))


def _scatter(lane: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    _deal(lane, dict(enumerate(inputs)), {lane.ahead[_root(lane, signature)]: outputs[0]})


def _all_to_all(lane: RingLinks, signature: Signature, inputs: Arrays, outputs: Arrays) -> None:
    _deal(lane, dict(enumerate(inputs)), dict(enumerate(outputs)))


def _deal(lane: RingLinks, sends: dict[int, Array], receives: dict[int, Array]) -> None:
    """Only two ranks know each part's size, so all first check that those hashes cancel out."""
    own = lane.ahead[0]
    balance = 0
    for source, target, part in [
        *((own, rank, part) for rank, part in sends.items()),
        *((rank, own, part) for rank, part in receives.items()),
    ]:
        balance ^= xxh3_64_intdigest(b"%d %d %d" % (source, target, len(part)))
    balances = trees.gather_all(lane, np.array([balance], np.uint64), [1] * lane.size)
    if np.bitwise_xor.reduce(np.concatenate(balances)):
        lane.disagree()
    if own in sends:
        receives[own][:] = sends[own]
    for step in range(1, lane.size):
        rings.swap(lane, step, sends.get(lane.ahead[step]), -step, receives.get(lane.ahead[-step]))


def _reduction(lane: RingLinks, signature: Signature) -> Reduction:
    return reduction_of(signature.op, signature.dtype, lane.size)


def _root(lane: RingLinks, signature: Signature) -> int:
    assert signature.root is not None
    return lane.distance_to(signature.root)


_ALGORITHMS: dict[str, Callable[[RingLinks, Signature, Arrays, Arrays], None]] = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "broadcast": _broadcast,
    "reduce": _reduce,
    "gather": _gather,
    "scatter": _scatter,
    "all_to_all": _all_to_all,
    "barrier": lambda lane, *_: trees.barrier(lane),
}
