"""Plans a save: merges the ranks' tables into the checkpoint's, and decides who writes what.

`exchange` tells every rank what the others have. `merge` and `assign_writers` are pure, so all
ranks reach the same plan without another message.
"""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from xxhash import xxh3_128_hexdigest

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import entries, values
from elastic.checkpoint.state.entries import SPREAD, Branch, Entries, Entry, TensorEntry, Value
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import RankSync
from elastic.formatting import count
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout

# A part of the state with this many entries, or a list this long, is a section by itself.
_MIN_SECTION_LENGTH = 64
# Below this, a tensor is not worth dividing among its replicas to even out the work.
SPREAD_BYTES = 32 << 20
# A tensor is divided if it is more than an even part, as if there were this many writers at most.
_MAX_EVEN_PARTS = 8
# Of the replicas of a shard. Whoever loads it opens the file of each of them.
_MAX_WRITERS = 32


class Description(NamedTuple):
    """Entries that some ranks all have, though perhaps on different grids."""

    # The lowest comes first.
    ranks: tuple[int, ...]
    table: Entries
    # For a grid of the table, those that the ranks have in its place, each with its lowest rank.
    grids: Mapping[Grid, Mapping[Grid, int]] = {}


class Sections:
    """One rank's table, in pieces that are named by their digests.

    In a large job few tables are equal: with tensor parallelism each node's names its own ranks,
    and each data rank has its own place in a stream. But they are made of few different sections,
    once the ranks of their grids are left out. So each section, and each grid, is sent only once.
    """

    def __init__(self, table: Entries) -> None:
        self.tables: dict[str, Entries] = {}
        # The JSON of each section, and of each grid's ranks.
        self.pieces: dict[str, Any] = {}
        # For each section its own name, and then those of its grids' ranks.
        self.names: list[list[str]] = []
        for section in _split_into_sections(table):
            fields = entries.to_json(section)
            grid_names = [self._add(grid.pop("ranks")) for grid in fields["grids"]]
            name = self._add(fields)
            self.tables[name] = section
            self.names.append([name, *grid_names])

    def _add(self, piece: object) -> str:
        name = xxh3_128_hexdigest(json.dumps(piece, separators=(",", ":")).encode())
        self.pieces[name] = piece
        return name


class _SectionUse(NamedTuple):
    """Ranks with equal tables that have some section, and the names of their grids for it."""

    ranks: list[int]
    grid_names: list[str]


def exchange(
    sync: RankSync, describe: Callable[[], Entries]
) -> tuple[list[list[int]], list[Description]]:
    """Tells every rank what all have. If `describe` raises on any rank, this does on all.

    Returns the groups of ranks whose tables are equal, and the descriptions to `merge`.
    """
    table: Entries = {}
    mine = Sections(table)

    def name_sections() -> list[list[str]]:
        nonlocal table, mine
        table = describe()
        if sync.size > 1:
            mine = Sections(table)
        return mine.names

    replies = sync.gather_distinct(name_sections)
    groups = [ranks for ranks, _ in replies]
    if len(groups) == 1:
        return groups, [Description(tuple(groups[0]), table)]

    uses: dict[str, list[_SectionUse]] = defaultdict(list)
    # By a piece's name, the lowest rank of each group that has it.
    holders: dict[str, set[int]] = defaultdict(set)
    for ranks, names in replies:
        for section_name, *grid_names in mine.names if names is None else names:
            uses[section_name].append(_SectionUse(ranks, grid_names))
            for piece_name in (section_name, *grid_names):
                holders[piece_name].add(ranks[0])

    def pieces_to_send() -> dict[str, Any]:
        """Of each piece that some group lacks, its lowest holder is the sender."""
        return {
            name: piece
            for name, piece in mine.pieces.items()
            if min(holders[name]) == sync.rank and len(holders[name]) < len(groups)
        }

    pieces: dict[str, Any] = {}
    for sent in sync.gather(pieces_to_send):
        pieces |= sent
    pieces |= mine.pieces

    descriptions = []
    for name, section_uses in uses.items():
        section = mine.tables.get(name) or _parse_section(name, section_uses[0], pieces)
        descriptions.append(_describe_section(section, section_uses, pieces))
    return groups, descriptions


def of_each_rank(tables: Iterable[dict[str, Any]]) -> list[Description]:
    """Reads each rank's JSON of what it has under a `PerRank`. Most have nothing there."""
    return [
        Description((rank,), entries.from_json(table)) for rank, table in enumerate(tables) if table
    ]


def _split_into_sections(table: Entries) -> list[Entries]:
    """Gives each large top-level part, and each long list, a section of its own."""
    sections: list[Entries] = [{}]
    for _, items in itertools.groupby(table.items(), lambda item: item[0][:1]):
        part = list(items)
        is_large = len(part) >= _MIN_SECTION_LENGTH
        if is_large:
            sections.append({})
        for key, entry in part:
            value = entry.encoded if isinstance(entry, Value) else None
            if isinstance(value, list) and len(value) >= _MIN_SECTION_LENGTH:
                sections += [{key: entry}, {}]
            else:
                sections[-1][key] = entry
        if is_large:
            sections.append({})
    return [section for section in sections if section]


def _parse_section(name: str, use: _SectionUse, pieces: dict[str, Any]) -> Entries:
    fields = pieces[name]
    grids = [
        grid | {"ranks": pieces[grid_name]}
        for grid, grid_name in zip(fields["grids"], use.grid_names, strict=True)
    ]
    return entries.from_json(fields | {"grids": grids})


def _describe_section(
    section: Entries, uses: list[_SectionUse], pieces: dict[str, Any]
) -> Description:
    # In the order in which `to_json` numbers them.
    section_grids = dict.fromkeys(
        entry.layout.grid
        for entry in section.values()
        if isinstance(entry, TensorEntry) and entry.layout
    )
    grids = {}
    for number, grid in enumerate(section_grids):
        lowest_ranks: dict[str, int] = {}
        for use in uses:
            lowest_ranks.setdefault(use.grid_names[number], use.ranks[0])
        grids[grid] = {
            Grid(grid.names, grid.shape, tuple(pieces[name])): rank
            for name, rank in lowest_ranks.items()
        }
    ranks = tuple(rank for use in uses for rank in use.ranks)
    return Description(ranks, section, grids)


def merge(descriptions: Sequence[Description]) -> tuple[Entries, list[Key]]:
    """Returns the checkpoint's entries, or raises if the ranks disagree on one.

    Also returns the tensors that count as replicated without having said so. The caller must
    compare their replicas.
    """
    by_key: dict[Key, list[tuple[Description, Entry]]] = defaultdict(list)
    for description in descriptions:
        for key, entry in description.table.items():
            by_key[key].append((description, entry))

    merged: Entries = {}
    grid_cache: dict[Hashable, Grid] = {}
    assumed_replicated = []
    for key, versions in by_key.items():
        _check_agree(key, versions)
        _, first = versions[0]
        if isinstance(first, TensorEntry):
            tensors = [(owner, each) for owner, each in versions if isinstance(each, TensorEntry)]
            layout = _on_grid(first.layout, _cached_whole_grid(key, tensors, grid_cache))
            tied = _common_tie([each for _, each in tensors], merged)
            merged[key] = TensorEntry(
                dtype=first.dtype,
                shape=first.shape,
                layout=layout,
                framework=first.framework,
                is_buffer=first.is_buffer,
                tied=tied,
            )
            declared_replicas = first.layout.replicas if first.layout else 1
            if layout.replicas > declared_replicas and not first.is_buffer and tied is None:
                assumed_replicated.append(key)
        elif isinstance(first, Value) and first.kind == "names":
            lists = (each.encoded for _, each in versions if isinstance(each, Value))
            merged[key] = Value(list(dict.fromkeys(itertools.chain.from_iterable(lists))))
        else:
            merged[key] = first
    return merged, assumed_replicated


def refuse(key: Key, one: int, other: int, has: str = "", other_has: str = "") -> NoReturn:
    """Raises the error for a key that differs between two ranks."""
    what = f": {has[:80]} and {other_has[:80]}" if has != other_has else ""
    raise CheckpointError(
        f"{values.shown(key)} differs between ranks {one} and {other}{what}. A plain tensor or "
        "value counts as replicated. If it is meant to differ, wrap it in elastic.PerRank; if it "
        "is a module's buffer, save the module and not its state_dict(); if it is a weight that "
        "trains, give the model to elastic.parallelize."
    )


def _check_agree(key: Key, versions: list[tuple[Description, Entry]]) -> None:
    first_owner, first = versions[0]
    for owner, entry in versions[1:]:
        if _summary(entry) != _summary(first) or _are_sharded_differently(first, entry):
            ranks = first_owner.ranks[0], owner.ranks[0]
            refuse(key, *ranks, has=_summary(first), other_has=_summary(entry))


def _summary(entry: Entry) -> str:
    """Says what the ranks must agree on, in the words of the error that they get if they do not."""
    if isinstance(entry, TensorEntry):
        layout = f" ({entry.layout})" if entry.layout else ""
        return f"{entry.dtype}{list(entry.shape)}{layout}"
    if isinstance(entry, Branch):
        if entry.kind in values.DICTS:
            return "a dict"
        return f"a {entry.kind} of {count(entry.length, 'item')}"
    return "names" if entry.kind == "names" else str(entry)


def _are_sharded_differently(one: Entry, other: Entry) -> bool:
    if not (isinstance(one, TensorEntry) and isinstance(other, TensorEntry)):
        return False
    a = one.layout
    b = other.layout
    if a is None or b is None:
        return False
    return (a.splits, a.flat, a.partial) != (b.splits, b.flat, b.partial)


def _common_tie(versions: list[TensorEntry], merged: Entries) -> Key | None:
    """Returns the stored tensor that this one is tied to on all of its ranks."""
    tied = versions[0].tied
    if tied is None or any(entry.tied != tied for entry in versions):
        return None
    target = merged.get(tied)
    return tied if isinstance(target, TensorEntry) and target.tied is None else None


def _cached_whole_grid(
    key: Key, versions: list[tuple[Description, TensorEntry]], cache: dict[Hashable, Grid]
) -> Grid:
    # Many tensors lie on the same grids, and finding their union takes time for every rank.
    where = tuple([(id(owner), entry.layout and entry.layout.grid) for owner, entry in versions])
    grid = cache.get(where)
    if grid is None:
        grid = cache[where] = _whole_grid(key, versions)
    return grid


def _whole_grid(key: Key, versions: list[tuple[Description, TensorEntry]]) -> Grid:
    """Returns the grid of all the ranks that have a tensor."""
    ranks = {rank for owner, _ in versions for rank in owner.ranks}
    lowest_ranks: dict[Grid, int] = {}
    for owner, entry in versions:
        if entry.layout is None:
            return Grid.of_ranks(sorted(ranks))
        own_grid = entry.layout.grid
        for grid, rank in owner.grids.get(own_grid, {own_grid: owner.ranks[0]}).items():
            lowest_ranks[grid] = min(rank, lowest_ranks.get(grid, rank))
    grids = sorted(lowest_ranks, key=lowest_ranks.__getitem__)
    whole = _stack_grids(grids)
    if whole is None:
        one, other = (lowest_ranks[grid] for grid in grids[:2])
        refuse(key, one, other, has="one mesh", other_has="another that overlaps it")
    absent = set(whole.ranks) - ranks
    if absent:
        raise CheckpointError(
            f"{values.shown(key)} is laid out over rank {min(absent)}, whose state lacks it. "
            "Every rank of a tensor's mesh must pass it, even with an empty shard."
        )
    return whole


def _stack_grids(grids: list[Grid]) -> Grid | None:
    """Joins disjoint grids of one shape, as tensor parallelism under DDP has, along a new axis."""
    first = grids[0]
    if len(grids) == 1:
        return first
    if any(grid.shape != first.shape for grid in grids):
        return None
    # The new axis comes last, so that the splits keep theirs.
    by_position = zip(*(grid.ranks for grid in grids), strict=True)
    ranks = tuple(rank for replicas in by_position for rank in replicas)
    if len(set(ranks)) < len(ranks):
        return None
    return Grid((*first.names, "replicas"), (*first.shape, len(grids)), ranks)


@lru_cache(maxsize=4096)
def _on_grid(layout: Layout | None, grid: Grid) -> Layout:
    return replace(layout, grid=grid) if layout else Layout(grid)


def assign_writers(merged: Entries) -> None:
    """Sets which replica writes each tensor, so that the ranks write about as many bytes each."""
    by_replicas: dict[tuple[int, ...], list[TensorEntry]] = defaultdict(list)
    for _, entry in _stored_tensors(merged):
        assert entry.layout is not None
        # Buffers may differ between replicas, and the first replica's are the ones that count.
        if entry.layout.replicas > 1 and not entry.is_buffer:
            by_replicas[_replicas_of_first_shard(entry.layout)].append(entry)

    for replicas, tensors in by_replicas.items():
        total_bytes = sum(entry.nbytes for entry in tensors)
        spread_above = max(SPREAD_BYTES, total_bytes // min(len(replicas), _MAX_EVEN_PARTS))
        # A heap of (bytes so far, replica). The largest tensor goes to whoever has least.
        loads = [(0, replica) for replica in range(min(len(replicas), _MAX_WRITERS))]
        for entry in sorted(tensors, key=lambda entry: -entry.nbytes):
            has_rows = entry.shape and entry.layout and not entry.layout.flat
            if entry.nbytes > spread_above and has_rows:
                entry.replica = SPREAD
            else:
                load, replica = loads[0]
                entry.replica = replica
                heapq.heapreplace(loads, (load + entry.nbytes, replica))


def tensors_written_by(merged: Entries, rank: int) -> dict[Key, TensorEntry]:
    """Returns the tensors of which `rank` writes its shard, once the writers are assigned."""
    return {
        key: entry
        for key, entry in _stored_tensors(merged)
        if entry.nbytes and rank in entry.written.grid
    }


def _stored_tensors(merged: Entries) -> Iterator[tuple[Key, TensorEntry]]:
    for key, entry in merged.items():
        if isinstance(entry, TensorEntry) and entry.tied is None:
            yield key, entry


@lru_cache(maxsize=256)
def _replicas_of_first_shard(layout: Layout) -> tuple[int, ...]:
    return tuple(layout.grid.ranks[step] for step in layout.replica_steps)
