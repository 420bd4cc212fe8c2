"""From the pieces that exist to the boxes that are wanted: who copies what."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from elastic.sharding.box import Box, Piece, Shape
from elastic.sharding.layout import Layout

# For what follows no rule: each piece, with its holder. They may repeat and overlap.
Listed = Sequence[tuple[int, Piece]]


class GapError(ValueError):
    def __init__(self, name: str, box: Box) -> None:
        super().__init__(f"no piece holds {box} of {name}")
        self.box = box


class Copy(NamedTuple):
    # An index into the wanted boxes.
    wanted: int
    holder: int
    piece: Piece
    # A later term of a partial sum, to be added to what earlier copies have left.
    add: bool = False


def plan(
    name: str,
    shape: Shape,
    source: Layout | Listed,
    wanted: Sequence[Box],
    reader: int = 0,
    present: Container[int] | None = None,
) -> list[Copy]:
    """Each wanted element is read once: from the reader itself, or from a replica picked by turns.

    Only the ranks in `present` are read from, if it is given. Raises `GapError`.
    """
    copies = []
    for index, box in enumerate(wanted):
        if isinstance(source, Layout):
            found = _from_layout(source, shape, box, reader, present)
        else:
            found = _from_list(source, box, reader, present)
        for holder, piece, add in found:
            if holder is None:
                raise GapError(name, piece.box)
            copies.append(Copy(index, holder, piece, add))
    return copies


_Found = Iterator[tuple[int | None, Piece, bool]]


def _from_layout(
    layout: Layout, shape: Shape, box: Box, reader: int, present: Container[int] | None
) -> _Found:
    grid = layout.grid
    replicas = layout.replica_steps
    own = replicas[layout.replica_of(reader)] if reader in grid else 0
    for at in layout.meeting(shape, box):
        pieces = [
            piece.narrow(shared)
            for piece in layout.shard_at(shape, at).pieces
            if (shared := piece.box.intersect(box))
        ]
        for step in layout.term_steps if pieces else ():
            place = grid.place(at) + step
            holder: int | None = reader
            if grid.ranks[place + own] != reader or not (present is None or reader in present):
                turns = range(first := _turn(reader, place), first + len(replicas))
                holders = (grid.ranks[place + replicas[n % len(replicas)]] for n in turns)
                holder = next((h for h in holders if present is None or h in present), None)
            for piece in pieces:
                yield holder, piece, step > 0


def _from_list(listed: Listed, box: Box, reader: int, present: Container[int] | None) -> _Found:
    replicas: dict[Box, dict[int, Piece]] = {}
    for holder, piece in listed:
        if (present is None or holder in present) and (shared := piece.box.intersect(box)):
            replicas.setdefault(shared, {})[holder] = piece
    # In this order a regular tiling leaves only a few boxes open at a time.
    open_boxes = [box] if box.size else []
    for number, shared in enumerate(sorted(replicas)):
        held = replicas[shared]
        holder = reader if reader in held else list(held)[_turn(reader, number) % len(held)]
        before = open_boxes
        open_boxes = []
        for hole in before:
            if filled := hole.intersect(shared):
                yield holder, held[holder].narrow(filled), False
            open_boxes += hole.without(filled) if filled else [hole]
    for hole in open_boxes:
        yield None, Piece.packed(hole), False


def _turn(reader: int, shard: int) -> int:
    """Mixed, since the readers of one shard are often a multiple of the replicas apart."""
    return (reader * 0x9E3779B1 + shard * 0x85EBCA6B) % 2**32 >> 12
