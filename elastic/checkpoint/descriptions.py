"""How the ranks tell each other what their states have in them.

In a large job few tables are equal: with tensor parallelism each node's names its own ranks, and
each data rank has its own place in a stream. But they are made of few different sections, once
the ranks of their grids are left out. So each such section, and each grid, is sent only once.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from elastic.checkpoint import entries
from elastic.checkpoint.entries import Entries, Record, Value
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.ranks import Agreement
from elastic.sharding.grid import Grid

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
    agreement: Agreement, describe: Callable[[], Entries]
) -> tuple[list[list[int]], list[Description]]:
    """Every rank calls it. Returns the teams of ranks whose tables are equal, and what all have."""
    tables: list[Entries] = []
    sections: list[Sections] = []

    def name_sections() -> list[list[str]]:
        tables.append(describe())
        sections.append(Sections(tables[0] if agreement.size > 1 else {}))
        return sections[0].names

    found = agreement.gather_distinct(name_sections)
    teams, mine = [team for team, _ in found], sections[0]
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
    used = (it.layout.grid for it in table.values() if isinstance(it, Record) and it.layout)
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
