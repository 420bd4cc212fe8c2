"""Algorithms for large buffers. Each byte crosses each link once, frame after frame.

Arrays are flat, and lists of them are by distance around the ring. A ring sends even its empty
frames, so no rank can finish before every rank's signature has been compared with its neighbour's.
"""

from collections.abc import Iterator, Sequence

from elastic.collectives.grpc.reduction import Reduction
from elastic.collectives.grpc.ring_links import RingLinks
from elastic.dtypes import Array

# On each rank. A channel's window must exceed this, and the one being read.
_FRAMES_IN_FLIGHT = 2


def all_reduce(links: RingLinks, parts: Sequence[Array], reduction: Reduction) -> None:
    """Reduces in place. Each part is gathered right after it is reduced, while in the cache."""
    for frames in _rounds(parts, links.frame_bytes // reduction.accumulator.itemsize):
        _reduce_round(links, parts, frames, out=parts[0], reduction=reduction, then_send=True)
        _gather_round(links, parts, frames)


def reduce_scatter(
    links: RingLinks, parts: Sequence[Array], out: Array, *, reduction: Reduction
) -> None:
    """Reduces every rank's term of this rank's part into `out`."""
    for frames in _rounds(parts, links.frame_bytes // reduction.accumulator.itemsize):
        _reduce_round(links, parts, frames, out=out, reduction=reduction, then_send=False)


def all_gather(links: RingLinks, parts: Sequence[Array], own: Array, *, copy_own: bool) -> None:
    """Fills `parts`. Without `copy_own`, this rank's own part is there already."""
    for frames in _rounds(parts, links.frame_bytes // own.itemsize):
        for frame in frames:
            links.send(1, own[frame])
            if copy_own:
                parts[0][frame] = own[frame]
        _gather_round(links, parts, frames)


def broadcast(links: RingLinks, data: Array, root: int) -> None:
    """Sends down a chain that starts at the root, which is that far ahead."""
    for frame in _frames(len(data), links.frame_bytes // data.itemsize):
        if root:
            data[frame] = links.receive(-1, data.dtype)
        if root != 1:
            links.send(1, data[frame])


def reduce(links: RingLinks, data: Array, root: int, *, reduction: Reduction) -> None:
    """Reduces along a chain that ends at the root, which is that far ahead."""
    # The chain starts just after the root. Its first rank sends a term, and not a partial result.
    first = links.size - 1
    arriving = reduction.dtype if root == first - 1 else reduction.accumulator
    for frame in _frames(len(data), links.frame_bytes // reduction.accumulator.itemsize):
        own = data[frame]
        if root == first:
            links.send(1, own)
        elif root:
            _reduce_and_forward(links, links.receive(-1, arriving), own, reduction=reduction)
        else:
            reduction.combine_last(links.receive(-1, arriving), own, own)


def send_and_receive(
    links: RingLinks, distance: int, *, data: Array | None, out: Array | None
) -> None:
    """Sends `data` that far ahead, and receives `out` from as far behind.

    Their frames alternate, so that neither direction waits for ever.
    """
    send_bytes = 0 if data is None else data.nbytes
    receive_bytes = 0 if out is None else out.nbytes
    for start in range(0, max(send_bytes, receive_bytes), links.frame_bytes):
        if data is not None and start < send_bytes:
            rest = data[start // data.itemsize :]
            links.send(distance, rest[: links.frame_bytes // data.itemsize])
        if out is not None and start < receive_bytes:
            arrived = links.receive(-distance, out.dtype)
            out[start // out.itemsize :][: len(arrived)] = arrived


def _reduce_round(
    links: RingLinks,
    parts: Sequence[Array],
    frames: list[slice],
    *,
    out: Array,
    reduction: Reduction,
    then_send: bool,
) -> None:
    """Takes those frames of every part once around the ring, each rank adding its term."""
    for frame in frames:
        links.send(1, parts[-1][frame])
    arriving = reduction.dtype
    for behind in range(2, links.size):
        for frame in frames:
            arrived = links.receive(-1, arriving)
            _reduce_and_forward(links, arrived, parts[-behind][frame], reduction=reduction)
        arriving = reduction.accumulator
    for frame in frames:
        total = out[frame]
        reduction.combine_last(links.receive(-1, arriving), parts[0][frame], total)
        if then_send:
            links.send(1, total)


def _gather_round(links: RingLinks, parts: Sequence[Array], frames: list[slice]) -> None:
    """Receives those frames of the other parts, and forwards them. Ours have been sent."""
    for behind in range(1, links.size):
        part = parts[-behind]
        for frame in frames:
            arrived = links.receive(-1, part.dtype)
            part[frame] = arrived
            if behind < links.size - 1:
                links.send(1, arrived)


def _reduce_and_forward(
    links: RingLinks, arrived: Array, own: Array, *, reduction: Reduction
) -> None:
    """Adds our term straight into the next rank's channel, which saves a copy."""
    partial = links.reserve(1, len(own), reduction.accumulator)
    reduction.combine(arrived, own, partial)
    links.commit(1, partial)


def _frames(length: int, frame_length: int) -> list[slice]:
    return [slice(start, start + frame_length) for start in range(0, max(length, 1), frame_length)]


def _rounds(parts: Sequence[Array], frame_length: int) -> Iterator[list[slice]]:
    """Splits the longest part into frames, and groups those that are in flight together."""
    frames = _frames(max(map(len, parts)), frame_length)
    return (
        frames[start : start + _FRAMES_IN_FLIGHT]
        for start in range(0, len(frames), _FRAMES_IN_FLIGHT)
    )
