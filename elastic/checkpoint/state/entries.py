"""A state as a flat table: one entry for each key, containers before what they contain."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from elastic import dtypes
from elastic.checkpoint.state import values
from elastic.checkpoint.state.values import ByRank, Key
from elastic.checkpoint.storage.safetensors import read_shape
from elastic.dtypes import DType
from elastic.sharding.box import Shape
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout, Split

# In place of a replica's number: each has written some of the rows.
SPREAD = -1


class Branch(NamedTuple):
    """A container. What it contains has entries of its own."""

    # One of `values.DICTS`, or list, tuple or per_rank.
    kind: str
    # Of a list or tuple; of per_rank, the world size.
    length: int = 0


class Value(NamedTuple):
    """A plain value."""

    # What `values.encode` has made of it.
    encoded: Any
    # "names" is a list that each rank adds to. "frozen" stands for the tensor of that name among
    # the frozen weights.
    kind: str = "value"

    def __str__(self) -> str:
        return json.dumps(self.encoded)


@dataclass(slots=True)
class TensorEntry:
    """A tensor: its whole shape, how it is sharded, and which ranks write it."""

    dtype: DType
    shape: Shape
    # None until the ranks have agreed on who holds a plain tensor.
    layout: Layout | None
    framework: str
    is_buffer: bool = False
    # The earlier key whose bytes it shares.
    tied: Key | None = None
    # The replica that writes it, or `SPREAD`.
    replica: int = 0

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    @property
    def written(self) -> Layout:
        """Its layout in the files. That has no replicas: each shard is in one rank's file."""
        assert self.layout is not None
        return as_written(self.layout, self.replica)


Entry = Branch | Value | TensorEntry
Entries = dict[Key, Entry]


@lru_cache(maxsize=4096)
def as_written(layout: Layout, replica: int) -> Layout:
    """Returns the layout that a tensor has in the files, if that replica has written it."""
    if replica != SPREAD:
        return layout.only_replica(replica)
    return replace(layout, splits=(*layout.splits, *spreading(layout)))


def spreading(layout: Layout) -> tuple[Split, ...]:
    """Returns the splits that divide a shard's rows among its replicas."""
    return tuple(Split(axis, 0) for axis in layout.replica_axes)


def to_json(entries: Entries) -> dict[str, list[Any]]:
    """Returns the `grids`, `layouts` and `entries` of an index. Each refers to the one before."""
    layout_numbers: dict[Layout, int] = {}
    rows = []
    for key, entry in entries.items():
        row: dict[str, Any] = {"key": [values.encode(step) for step in key]}
        if isinstance(entry, TensorEntry):
            row.update(type="tensor", dtype=entry.dtype.name, shape=entry.shape)
            row["framework"] = entry.framework
            if entry.layout is not None:
                row["layout"] = layout_numbers.setdefault(entry.layout, len(layout_numbers))
            if entry.replica:
                row["replica"] = entry.replica
            if entry.is_buffer:
                row["buffer"] = True
            if entry.tied is not None:
                row["tied"] = [values.encode(step) for step in entry.tied]
        elif isinstance(entry, Value):
            row.update(type=entry.kind, value=entry.encoded)
        else:
            row["type"] = entry.kind
            if entry.kind not in values.DICTS:
                row["length"] = entry.length
        rows.append(row)

    grid_numbers: dict[Grid, int] = {}
    layout_rows = []
    for layout in layout_numbers:
        grid_number = grid_numbers.setdefault(layout.grid, len(grid_numbers))
        layout_rows.append(_layout_to_json(layout, grid_number))
    grid_rows = [
        {"names": grid.names, "shape": grid.shape, "ranks": grid.ranks} for grid in grid_numbers
    ]
    return {"grids": grid_rows, "layouts": layout_rows, "entries": rows}


def from_json(table: dict[str, Any]) -> Entries:
    """Undoes `to_json`. Raises `ValueError`, `TypeError` or `LookupError`."""
    grids = [
        Grid(tuple(map(str, row["names"])), _numbers(row["shape"]), _numbers(row["ranks"]))
        for row in table["grids"]
    ]
    layouts = [_layout_from_json(row, grids[row["grid"]]) for row in table["layouts"]]
    entries: Entries = {}
    for row in table["entries"]:
        key = tuple(map(values.decode, row["key"]))
        kind = row["type"]
        if kind == "tensor":
            entries[key] = TensorEntry(
                dtype=dtypes.BY_NAME[row["dtype"]],
                shape=read_shape(row["shape"]),
                layout=layouts[row["layout"]] if "layout" in row else None,
                framework=str(row["framework"]),
                is_buffer="buffer" in row,
                tied=tuple(map(values.decode, row["tied"])) if "tied" in row else None,
                replica=int(row.get("replica", 0)),
            )
        elif kind in ("value", "names", "frozen"):
            entries[key] = Value(row["value"], kind)
        elif kind in values.DICTS:
            entries[key] = Branch(kind)
        elif kind in ("list", "tuple", "per_rank"):
            (length,) = _numbers([row["length"]])
            entries[key] = Branch(kind, length)
        else:
            raise ValueError(f"{kind!r} is not a type of entry")
    return entries


def nest(
    entries: Entries, tensor_of: Callable[[Key, TensorEntry], object], frozen: Mapping[str, object]
) -> Any:
    """Builds the script's nested state from its entries. Raises as `from_json` does."""
    own = {key: entry for key, entry in entries.items() if not is_extra(key)}
    return _nest(own, tensor_of, frozen)


def nest_extra(entries: Entries, tensor_of: Callable[[Key, TensorEntry], object]) -> dict[str, Any]:
    """Builds what `job.steps` has kept beside the state, which may be nothing."""
    extra = {key: entry for key, entry in entries.items() if is_extra(key)}
    root: dict[str, dict[str, Any]] = _nest({(): Branch("dict"), **extra}, tensor_of, {})
    return root.get(values.EXTRA, {})


def is_extra(key: Key) -> bool:
    """Returns whether a key is of what `job.steps` keeps beside the script's state."""
    return key[:1] == (values.EXTRA,)


def _nest(
    entries: Entries, tensor_of: Callable[[Key, TensorEntry], object], frozen: Mapping[str, object]
) -> Any:
    children: dict[Key, list[tuple[Any, object]]] = {}
    built: Any = None
    # Backwards, so that a container's children are built before it.
    for key, entry in reversed(entries.items()):
        if isinstance(entry, TensorEntry):
            built = tensor_of(key, entry)
        elif isinstance(entry, Value) and entry.kind == "frozen":
            built = frozen[entry.encoded]
        elif isinstance(entry, Value):
            built = values.decode(entry.encoded)
        else:
            built = _container(entry, dict(reversed(children.pop(key, []))))
        if key:
            children.setdefault(key[:-1], []).append((key[-1], built))
    if children or next(iter(entries), None) != ():
        raise ValueError("an entry has no container")
    return built


def _container(branch: Branch, items: dict[Any, object]) -> object:
    if branch.kind in values.DICTS:
        return values.DICTS[branch.kind](items)
    if branch.kind == "per_rank":
        by_rank = ByRank(sorted(items.items()))
        by_rank.world_size = branch.length
        return by_rank
    in_order = [items[index] for index in range(branch.length)]
    return tuple(in_order) if branch.kind == "tuple" else in_order


def _layout_to_json(layout: Layout, grid_number: int) -> dict[str, Any]:
    splits = [
        {"axis": split.axis, "dim": split.dim}
        | _non_empty(parts=split.parts, sizes=split.sizes, fused=split.is_fused)
        | _non_empty(fleet_shards=split.fleet_shards)
        for split in layout.splits
    ]
    flat = vars(layout.flat) if layout.flat else None
    return {"grid": grid_number} | _non_empty(splits=splits, flat=flat, partial=layout.partial)


def _non_empty(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _layout_from_json(row: dict[str, Any], grid: Grid) -> Layout:
    splits = []
    for split in row.get("splits", ()):
        axis, dim, shards = _numbers([split["axis"], split["dim"], split.get("fleet_shards", 0)])
        parts = _numbers(split.get("parts", ()))
        sizes = _numbers(split.get("sizes", ()))
        is_fused = "fused" in split
        splits.append(
            Split(axis, dim, parts=parts, sizes=sizes, is_fused=is_fused, fleet_shards=shards)
        )
    flat = None
    if row.get("flat"):
        flat = Flat(*_numbers([row["flat"][name] for name in ("axis", "start", "step")]))
    return Layout(grid, tuple(splits), flat=flat, partial=_numbers(row.get("partial", ())))


def _numbers(items: Any) -> tuple[int, ...]:
    if not all(type(item) is int and item >= 0 for item in items):
        raise ValueError(f"{str(items)[:80]} should be whole numbers")
    return tuple(items)
