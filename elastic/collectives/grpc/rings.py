"""Algorithms for large buffers. Each byte crosses each link once, frame after frame.

Arrays are flat, and lists of them are by distance around the ring. A ring sends even its empty
frames, so no rank can finish before every rank's signature has been compared with its neighbour's.
"""

from collections.abc import Iterator, Sequence

from elastic.collectives.grpc.reduction import Reduction
from elastic.collectives.grpc.ring_links import RingLinks
from elastic.dtypes import Array

# Frames that each rank has in flight. A link's window must exceed this, and the one being read.
_DEPTH = 2


def all_reduce(lane: RingLinks, parts: Sequence[Array], reduction: Reduction) -> None:
    """Each part is gathered as soon as it is reduced, while it is still in the cache."""
    for frames in _rounds(parts, lane.frame_bytes // reduction.wide.itemsize):
        _reduce_round(lane, parts, parts[0], frames, reduction, then_send=True)
        _gather_round(lane, parts, frames)


def reduce_scatter(
    lane: RingLinks, parts: Sequence[Array], out: Array, reduction: Reduction
) -> None:
    for frames in _rounds(parts, lane.frame_bytes // reduction.wide.itemsize):
        _reduce_round(lane, parts, out, frames, reduction, then_send=False)


def all_gather(lane: RingLinks, parts: Sequence[Array], own: Array, copy_own: bool) -> None:
    for frames in _rounds(parts, lane.frame_bytes // own.itemsize):
        for frame in frames:
            lane.send(1, own[frame])
            if copy_own:
                parts[0][frame] = own[frame]
        _gather_round(lane, parts, frames)


def broadcast(lane: RingLinks, data: Array, root: int) -> None:
    """Down a chain that starts at the root, which is that far ahead."""
    for frame in _frames(len(data), lane.frame_bytes // data.itemsize):
        if root:
            data[frame] = lane.receive(-1, data.dtype)
        if root != 1:
            lane.send(1, data[frame])


def reduce(lane: RingLinks, data: Array, root: int, reduction: Reduction) -> None:
    """Down a chain that ends at the root."""
    first = lane.size - 1
    arriving = reduction.dtype if root == first - 1 else reduction.wide
    for frame in _frames(len(data), lane.frame_bytes // reduction.wide.itemsize):
        own = data[frame]
        if root == first:
            lane.send(1, own)
        elif root:
            _pass_on(lane, lane.receive(-1, arriving), own, reduction)
        else:
            reduction.combine_last(lane.receive(-1, arriving), own, own)


def swap(lane: RingLinks, to: int, data: Array | None, source: int, out: Array | None) -> None:
    """Straight to one rank and from another, by turns so that neither waits for ever."""
    sent, taken = (0 if side is None else side.nbytes for side in (data, out))
    for start in range(0, max(sent, taken), lane.frame_bytes):
        if data is not None and start < sent:
            lane.send(to, data[start // data.itemsize :][: lane.frame_bytes // data.itemsize])
        if out is not None and start < taken:
            arrived = lane.receive(source, out.dtype)
            out[start // out.itemsize :][: len(arrived)] = arrived


def _reduce_round(
    lane: RingLinks,
    parts: Sequence[Array],
    out: Array,
    frames: list[slice],
    reduction: Reduction,
    then_send: bool,
) -> None:
    for frame in frames:
        lane.send(1, parts[-1][frame])
    arriving = reduction.dtype
    for behind in range(2, lane.size):
        for frame in frames:
            _pass_on(lane, lane.receive(-1, arriving), parts[-behind][frame], reduction)
        arriving = reduction.wide
    for frame in frames:
        reduction.combine_last(lane.receive(-1, arriving), parts[0][frame], done := out[frame])
        if then_send:
            lane.send(1, done)


def _gather_round(lane: RingLinks, parts: Sequence[Array], frames: list[slice]) -> None:
    for behind in range(1, lane.size):
        part = parts[-behind]
        for frame in frames:
            part[frame] = arrived = lane.receive(-1, part.dtype)
            if behind < lane.size - 1:
                lane.send(1, arrived)


def _pass_on(lane: RingLinks, arrived: Array, own: Array, reduction: Reduction) -> None:
    partial = lane.reserve(1, len(own), reduction.wide)
    reduction.combine(arrived, own, partial)
    lane.commit(1, partial)


def _frames(length: int, most: int) -> list[slice]:
    return [slice(start, start + most) for start in range(0, max(length, 1), most)]


def _rounds(parts: Sequence[Array], most: int) -> Iterator[list[slice]]:
    frames = _frames(max(map(len, parts)), most)
    return (frames[start : start + _DEPTH] for start in range(0, len(frames), _DEPTH))
