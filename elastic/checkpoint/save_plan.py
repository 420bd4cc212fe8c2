"""From each rank's entries to the checkpoint's, and to who writes what. Pure."""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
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

# MERGED
# How the ranks tell each other what their states have in them.
#
# In a large job few tables are equal: with tensor parallelism each node's names its own ranks, and
# each data rank has its own place in a stream. But they are made of few different sections, once
# the ranks of their grids are left out. So each such section, and each grid, is sent only once.


# A part of the state with this many entries, or a list this long, is a section by itself.
_WORTH_A_SECTION = 64


class Description(NamedTuple):
    """Entries that some ranks all have, though perhaps on different grids."""

    # The lowest comes first.
    ranks: tuple[int, ...]
    table: Entries
    # For a grid of the table, those that the ranks have in its place, each with the first that has.
    grids: Mapping[Grid, Mapping[Grid, int]] = {}


class Sections:
    """One rank's table, in pieces that are named by their digests."""

    def __init__(self, table: Entries) -> None:
        self.tables: dict[str, Entries] = {}
        self.pieces: dict[str, Any] = {}
        # For each section its own name, and then those of its grids' ranks.
        self.names: list[list[str]] = []
        for section in _cut(table):
            fields = entries.to_json(section)
            grids = [self._add(grid.pop("ranks")) for grid in fields["grids"]]
            self.tables[name := self._add(fields)] = section
            self.names.append([name, *grids])

    def _add(self, piece: object) -> str:
        name = xxh3_128_hexdigest(json.dumps(piece, separators=(",", ":")).encode())
        self.pieces[name] = piece
        return name


def exchange(
    agreement: RankSync, describe: Callable[[], Entries]
) -> tuple[list[list[int]], list[Description]]:
    """Every rank calls it. Returns the teams of ranks whose tables are equal, and what all have."""
    tables: list[Entries] = []
    sections: list[Sections] = []

    def name_sections() -> list[list[str]]:
        tables.append(describe())
        sections.append(Sections(tables[0] if agreement.size > 1 else {}))
        return sections[0].names

    found = agreement.gather_distinct(name_sections)
    teams = [team for team, _ in found]
    mine = sections[0]
    if len(teams) == 1:
        return teams, [Description(tuple(teams[0]), tables[0])]

    # By the name of each piece, and for each section the names of its grids on each team.
    holders: dict[str, set[int]] = {}
    variants: dict[str, list[tuple[list[int], list[str]]]] = {}
    for team, names in found:
        if isinstance(names, dict):
            raise CheckpointError(
                f"rank {team[0]} has an older release of elastic-run. Install one on all nodes."
            )
        for name, *grids in mine.names if names is None else names:
            variants.setdefault(name, []).append((team, grids))
            for piece in (name, *grids):
                holders.setdefault(piece, set()).add(team[0])

    def owed() -> dict[str, Any]:
        return {
            name: piece
            for name, piece in mine.pieces.items()
            if min(holders[name]) == agreement.rank and len(holders[name]) < len(teams)
        }

    pieces = {name: it for some in agreement.gather(owed) for name, it in some.items()}
    pieces |= mine.pieces
    return teams, [
        _described(pieces[name], mine.tables.get(name), on_teams, pieces)
        for name, on_teams in variants.items()
    ]


def of_each_rank(tables: Iterable[dict[str, Any]]) -> list[Description]:
    """For what is under a `PerRank`, as JSON. Most have nothing there."""
    return [Description((rank,), entries.from_json(it)) for rank, it in enumerate(tables) if it]


def _described(
    fields: dict[str, Any],
    table: Entries | None,
    variants: list[tuple[list[int], list[str]]],
    pieces: dict[str, Any],
) -> Description:
    if table is None:
        rows = zip(fields["grids"], variants[0][1], strict=True)
        table = entries.from_json(fields | {"grids": [g | {"ranks": pieces[n]} for g, n in rows]})
    # In the order in which `to_json` numbers them.
    used = (it.layout.grid for it in table.values() if isinstance(it, TensorEntry) and it.layout)
    grids = {}
    for number, grid in enumerate(dict.fromkeys(used)):
        firsts: dict[str, int] = {}
        for team, names in variants:
            firsts.setdefault(names[number], team[0])
        grids[grid] = {
            Grid(grid.names, grid.shape, tuple(pieces[name])): rank for name, rank in firsts.items()
        }
    return Description(tuple(rank for team, _ in variants for rank in team), table, grids)


def _cut(table: Entries) -> list[Entries]:
    sections: list[Entries] = [{}]
    for _, found in itertools.groupby(table.items(), lambda item: item[0][:1]):
        part = list(found)
        if is_large := len(part) >= _WORTH_A_SECTION:
            sections.append({})
        for key, entry in part:
            value = entry.encoded if isinstance(entry, Value) else None
            if isinstance(value, list) and len(value) >= _WORTH_A_SECTION:
                sections += [{key: entry}, {}]
            else:
                sections[-1][key] = entry
        if is_large:
            sections.append({})
    return [section for section in sections if section]


# Below this, a tensor is not worth cutting up to even out the work.
SPREAD_BYTES = 32 << 20
_MOST_SPREAD = 8
# Of the replicas of a shard. Whoever loads it opens the file of each of them.
_MOST_WRITERS = 32

_Offer = tuple[Description, Entry]
_Grids = dict[Hashable, Grid]


def merge(descriptions: Sequence[Description]) -> tuple[Entries, list[Key]]:
    """Also the tensors that count as replicated without having said so, and must be compared."""
    offers: dict[Key, list[_Offer]] = defaultdict(list)
    for description in descriptions:
        for key, entry in description.table.items():
            offers[key].append((description, entry))
    merged: Entries = {}
    grids: _Grids = {}
    assumed = []
    for key, offered in offers.items():
        lowest, first = offered[0]
        for other, entry in offered[1:]:
            if _describe(entry) != _describe(first) or _differ(first, entry):
                refuse(key, lowest.ranks[0], other.ranks[0], _describe(first), _describe(entry))
        if isinstance(first, TensorEntry):
            record = merged[key] = _merge_tensor(key, offered, merged, grids)
            replicas = record.layout.replicas if record.layout else 1
            declared = first.layout.replicas if first.layout else 1
            if replicas > declared and not (record.is_buffer or record.tied is not None):
                assumed.append(key)
        elif isinstance(first, Value) and first.kind == "names":
            lists = (entry.encoded for _, entry in offered if isinstance(entry, Value))
            merged[key] = Value(list(dict.fromkeys(name for some in lists for name in some)))
        else:
            merged[key] = first
    return merged, assumed


def refuse(key: Key, one: int, other: int, has: str = "", other_has: str = "") -> NoReturn:
    what = f": {has[:80]} and {other_has[:80]}" if has != other_has else ""
    raise CheckpointError(
        f"{values.shown(key)} differs between ranks {one} and {other}{what}. A plain tensor or "
        "value counts as replicated. If it is meant to differ, wrap it in elastic.PerRank; if it "
        "is a module's buffer, save the module and not its state_dict()."
    )


def assign_writers(entries: Entries) -> None:
    """Sets each record's replica so that the bytes are spread."""
    teams: dict[tuple[int, ...], list[TensorEntry]] = defaultdict(list)
    for _, record in _stored(entries):
        assert record.layout is not None
        if record.layout.replicas > 1 and not record.is_buffer:
            teams[_first_replicas(record.layout)].append(record)
    for team, members in teams.items():
        loads = [(0, replica) for replica in range(min(len(team), _MOST_WRITERS))]
        share = max(SPREAD_BYTES, sum(r.nbytes for r in members) // min(len(team), _MOST_SPREAD))
        for record in sorted(members, key=lambda record: -record.nbytes):
            if record.nbytes > share and record.shape and record.layout and not record.layout.flat:
                record.replica = SPREAD
            else:
                load, record.replica = loads[0]
                heapq.heapreplace(loads, (load + record.nbytes, record.replica))


def tensors_written_by(entries: Entries, rank: int) -> dict[Key, TensorEntry]:
    """Returns the tensors of which `rank` writes its shard, once the writers are assigned."""
    return {
        key: entry for key, entry in _stored(entries) if entry.nbytes and rank in entry.written.grid
    }


def _stored(entries: Entries) -> list[tuple[Key, TensorEntry]]:
    return [
        (key, it) for key, it in entries.items() if isinstance(it, TensorEntry) and it.tied is None
    ]


def _merge_tensor(key: Key, offered: list[_Offer], merged: Entries, grids: _Grids) -> TensorEntry:
    records = [(it, entry) for it, entry in offered if isinstance(entry, TensorEntry)]
    first = records[0][1]
    # Many tensors lie on the same grids, and finding their union takes time for every rank.
    where = tuple([(id(it), record.layout and record.layout.grid) for it, record in records])
    if (grid := grids.get(where)) is None:
        grid = grids[where] = _whole_grid(key, records)
    tied = first.tied if all(record.tied == first.tied for _, record in records) else None
    target = merged.get(tied) if tied is not None else None
    if not (isinstance(target, TensorEntry) and target.tied is None):
        tied = None
    layout = _moved(first.layout, grid)
    return TensorEntry(first.dtype, first.shape, layout, first.framework, first.is_buffer, tied)


def _whole_grid(key: Key, records: list[tuple[Description, TensorEntry]]) -> Grid:
    ranks = {rank for it, _ in records for rank in it.ranks}
    # Each with the lowest rank that has the tensor on it.
    firsts: dict[Grid, int] = {}
    for it, record in records:
        if record.layout is None:
            return Grid.of_ranks(sorted(ranks))
        own = record.layout.grid
        for grid, rank in it.grids.get(own, {own: it.ranks[0]}).items():
            firsts[grid] = min(rank, firsts.get(grid, rank))
    grids = sorted(firsts, key=firsts.__getitem__)
    if (whole := _stacked(grids)) is None:
        refuse(key, firsts[grids[0]], firsts[grids[1]], "one mesh", "another that overlaps it")
    if absent := set(whole.ranks) - ranks:
        raise CheckpointError(
            f"{values.shown(key)} is laid out over rank {min(absent)}, whose state lacks it. "
            "Every rank of a tensor's mesh must pass it, even with an empty shard."
        )
    return whole


def _stacked(grids: list[Grid]) -> Grid | None:
    """One layout on several meshes, as tensor parallelism under DDP has, gains an axis."""
    first = grids[0]
    if len(grids) == 1:
        return first
    if any(grid.shape != first.shape for grid in grids):
        return None
    # Last, so that the cuts keep their axes.
    by_place = zip(*(grid.ranks for grid in grids), strict=True)
    ranks = tuple(rank for replicas in by_place for rank in replicas)
    if len(set(ranks)) < len(ranks):
        return None
    return Grid((*first.names, "replicas"), (*first.shape, len(grids)), ranks)


@lru_cache(maxsize=4096)
def _moved(layout: Layout | None, grid: Grid) -> Layout:
    return replace(layout, grid=grid) if layout else Layout(grid)


@lru_cache(maxsize=256)
def _first_replicas(layout: Layout) -> tuple[int, ...]:
    return tuple(layout.grid.ranks[step] for step in layout.replica_steps)


def _differ(one: Entry, other: Entry) -> bool:
    if (
        isinstance(one, TensorEntry)
        and isinstance(other, TensorEntry)
        and one.layout
        and other.layout
    ):
        cuts = [(it.splits, it.flat, it.partial) for it in (one.layout, other.layout)]
        return cuts[0] != cuts[1]
    return False


def _describe(entry: Entry) -> str:
    if isinstance(entry, TensorEntry):
        return f"{entry.dtype}{list(entry.shape)}" + f" ({entry.layout})" * bool(entry.layout)
    if isinstance(entry, Branch):
        if entry.kind in values.DICTS:
            return "a dict"
        return f"a {entry.kind} of {count(entry.length, 'item')}"
    return "names" if entry.kind == "names" else str(entry)
