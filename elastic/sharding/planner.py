"""Plans the copies that fill a box of a tensor from the shards that exist."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from elastic.sharding.box import Box, Piece, Shape
from elastic.sharding.layout import Layout

# For a tensor that follows no `Layout`: each piece, with its holder. They may repeat and overlap.
Listed = Sequence[tuple[int, Piece]]


class GapError(ValueError):
    """No rank that is present holds a part that is wanted."""

    def __init__(self, name: str, box: Box) -> None:
        super().__init__(f"no piece holds {box} of {name}")
        self.box = box


class Copy(NamedTuple):
    """A piece to read from a holder's buffer into the wanted box."""

    holder: int
    piece: Piece
    # A later term of a partial sum, to be added to what earlier copies have left.
    add: bool = False


def plan(
    name: str,
    shape: Shape,
    source: Layout | Listed,
    box: Box,
    reader: int = 0,
    present: Container[int] | None = None,
) -> list[Copy]:
    """Returns copies that read each element of `box` once: from `reader` itself, or any replica.

    Only the ranks in `present` are read from, if it is given. Raises `GapError`.
    """
    if isinstance(source, Layout):
        return list(_from_layout(name, source, shape, box, reader=reader, present=present))
    return list(_from_list(name, source, box, reader=reader, present=present))


def _from_layout(
    name: str,
    layout: Layout,
    shape: Shape,
    box: Box,
    *,
    reader: int,
    present: Container[int] | None,
) -> Iterator[Copy]:
    grid = layout.grid
    replicas = layout.replica_steps
    own_replica = replicas[layout.replica_of(reader)] if reader in grid else 0

    def choose_holder(place: int) -> int | None:
        if grid.ranks[place + own_replica] == reader and _is_present(reader, present):
            return reader
        first = _spread(reader, place)
        for number in range(first, first + len(replicas)):
            holder = grid.ranks[place + replicas[number % len(replicas)]]
            if _is_present(holder, present):
                return holder
        return None

    for coordinates in layout.overlapping(shape, box):
        pieces = []
        for piece in layout.shard_at(shape, coordinates).pieces:
            overlap = piece.box.intersect(box)
            if overlap:
                pieces.append(piece.narrow(overlap))
        if not pieces:
            continue
        for term_step in layout.term_steps:
            holder = choose_holder(grid.place(coordinates) + term_step)
            if holder is None:
                raise GapError(name, pieces[0].box)
            for piece in pieces:
                yield Copy(holder, piece, add=term_step > 0)


def _from_list(
    name: str, listed: Listed, box: Box, *, reader: int, present: Container[int] | None
) -> Iterator[Copy]:
    pieces_by_overlap: dict[Box, dict[int, Piece]] = {}
    for holder, piece in listed:
        overlap = piece.box.intersect(box)
        if overlap and _is_present(holder, present):
            pieces_by_overlap.setdefault(overlap, {})[holder] = piece

    holes = [box] if box.size else []
    # In this order, a regular tiling leaves only a few holes at a time.
    for number, overlap in enumerate(sorted(pieces_by_overlap)):
        replicas = pieces_by_overlap[overlap]
        if reader in replicas:
            holder = reader
        else:
            holder = list(replicas)[_spread(reader, number) % len(replicas)]
        remaining: list[Box] = []
        for hole in holes:
            filled = hole.intersect(overlap)
            if filled:
                yield Copy(holder, replicas[holder].narrow(filled))
                remaining += hole.without(filled)
            else:
                remaining.append(hole)
        holes = remaining
    if holes:
        raise GapError(name, holes[0])


def _is_present(rank: int, present: Container[int] | None) -> bool:
    return present is None or rank in present


def _spread(reader: int, shard: int) -> int:
    """Hashes a reader and a shard, so that the reads of a shard are spread over its replicas.

    A plain remainder would not do: its readers are often a multiple of the replicas apart.
    """
    return (reader * 0x9E3779B1 + shard * 0x85EBCA6B) % 2**32 >> 12
