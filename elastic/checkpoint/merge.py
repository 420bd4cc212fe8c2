"""From each rank's entries to the checkpoint's, and to who writes what. Pure."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NoReturn

from elastic.checkpoint import values
from elastic.checkpoint.entries import SPREAD, Branch, Entries, Entry, Record, Value
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.values import Key
from elastic.phrases import count
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout

# Below this, a tensor is not worth cutting up to even out the work.
SPREAD_BYTES = 32 << 20
_MOST_SPREAD = 8

# Ranks, and the entry that they all have.
_Offer = tuple[tuple[int, ...], Entry]


def merge(tables: Sequence[tuple[tuple[int, ...], Entries]]) -> tuple[Entries, list[Key]]:
    """Also the tensors that count as replicated without having said so, and must be compared."""
    offers: dict[Key, list[_Offer]] = defaultdict(list)
    for ranks, table in tables:
        for key, entry in table.items():
            offers[key].append((ranks, entry))
    merged: Entries = {}
    assumed = []
    for key, offered in offers.items():
        first = offered[0][1]
        for offer in offered[1:]:
            if _describe(offer[1]) != _describe(first) or _differ(first, offer[1]):
                refuse(key, offered[0][0][0], offer[0][0], _describe(first), _describe(offer[1]))
        if isinstance(first, Record):
            record = merged[key] = _merge_tensor(key, offered, merged)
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


def assign_writers(entries: Entries) -> dict[int, list[Key]]:
    """Sets each record's replica so that the bytes are spread. Returns each rank's keys."""
    teams: dict[tuple[int, ...], list[Record]] = defaultdict(list)
    records = {k: e for k, e in entries.items() if isinstance(e, Record) and e.tied is None}
    for record in records.values():
        assert record.layout is not None
        if record.layout.replicas > 1 and not record.is_buffer:
            teams[_first_replicas(record.layout)].append(record)
    for team, members in teams.items():
        loads = [(0, replica) for replica in range(len(team))]
        share = max(SPREAD_BYTES, sum(r.nbytes for r in members) // min(len(team), _MOST_SPREAD))
        for record in sorted(members, key=lambda record: -record.nbytes):
            if record.nbytes > share and record.shape and record.layout and not record.layout.flat:
                record.replica = SPREAD
            else:
                load, record.replica = loads[0]
                heapq.heapreplace(loads, (load + record.nbytes, record.replica))

    keys: dict[int, list[Key]] = defaultdict(list)
    for key, record in records.items():
        for rank in record.written.grid.ranks if record.nbytes else ():
            keys[rank].append(key)
    return keys


def _merge_tensor(key: Key, offered: list[_Offer], merged: Entries) -> Record:
    records = [(ranks, entry) for ranks, entry in offered if isinstance(entry, Record)]
    first = records[0][1]
    if first.layout is None:
        layout = _replicated(tuple(ranks for ranks, _ in records))
    else:
        layouts = tuple(dict.fromkeys(record.layout for _, record in records))
        if (found := _stacked(layouts)) is None:
            other = next(ranks for ranks, record in records if record.layout != first.layout)
            refuse(key, records[0][0][0], other[0], "one mesh", "another that overlaps it")
        layout = found
        if absent := _absent(layout.grid, tuple(ranks for ranks, _ in records)):
            raise CheckpointError(
                f"{values.shown(key)} is laid out over rank {absent[0]}, whose state lacks it. "
                "Every rank of a tensor's mesh must pass it, even with an empty shard."
            )
    tied = first.tied if all(record.tied == first.tied for _, record in records) else None
    target = merged.get(tied) if tied is not None else None
    if not (isinstance(target, Record) and target.tied is None):
        tied = None
    return Record(first.dtype, first.shape, layout, first.framework, first.is_buffer, tied)


@lru_cache(maxsize=256)
def _replicated(teams: tuple[tuple[int, ...], ...]) -> Layout:
    return Layout(Grid.of_ranks(sorted(rank for team in teams for rank in team)))


@lru_cache(maxsize=256)
def _absent(grid: Grid, teams: tuple[tuple[int, ...], ...]) -> list[int]:
    return sorted(set(grid.ranks).difference(*teams))


@lru_cache(maxsize=256)
def _stacked(layouts: tuple[Layout, ...]) -> Layout | None:
    """One layout on several meshes, as tensor parallelism under DDP has, gains an axis."""
    first, grid = layouts[0], layouts[0].grid
    if len(layouts) == 1:
        return first
    ranks = tuple(rank for layout in layouts for rank in layout.grid.ranks)
    alike = all(it.grid.shape == grid.shape and replace(it, grid=grid) == first for it in layouts)
    if not alike or len(set(ranks)) < len(ranks):
        return None
    # Last, so that the cuts keep their axes.
    by_place = zip(*(layout.grid.ranks for layout in layouts), strict=True)
    ranks = tuple(rank for replicas in by_place for rank in replicas)
    return replace(first, grid=Grid((*grid.names, "replicas"), (*grid.shape, len(layouts)), ranks))


@lru_cache(maxsize=256)
def _first_replicas(layout: Layout) -> tuple[int, ...]:
    return tuple(layout.grid.ranks[step] for step in layout.replica_steps)


def _differ(one: Entry, other: Entry) -> bool:
    if isinstance(one, Record) and isinstance(other, Record) and one.layout and other.layout:
        cuts = [(it.splits, it.flat, it.partial) for it in (one.layout, other.layout)]
        return cuts[0] != cuts[1]
    return False


def _describe(entry: Entry) -> str:
    if isinstance(entry, Record):
        return f"{entry.dtype}{list(entry.shape)}" + f" ({entry.layout})" * bool(entry.layout)
    if isinstance(entry, Branch):
        if entry.kind in values.DICTS:
            return "a dict"
        return f"a {entry.kind} of {count(entry.length, 'item')}"
    return "names" if entry.kind == "names" else str(entry)
