"""Joins the ranks' local state dicts into that of the whole model, on the host."""

import base64
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

import numpy as np

from elastic.checkpoint import save_plan
from elastic.checkpoint.state import fused
from elastic.checkpoint.state.entries import Entries, TensorEntry
from elastic.checkpoint.state.flatten import FlatState, StateTable
from elastic.checkpoint.state.lazy import view_of
from elastic.checkpoint.state.tensors import LocalTensor
from elastic.checkpoint.sync import RankSync
from elastic.dtypes import Array, as_bytes
from elastic.runtime.backend import LocalState, WholeState
from elastic.runtime.export import whole_models
from elastic.sharding.box import Box

# Takes a flat array of bytes and the rank that has filled it. Fills it on the ranks that receive.
Transfer = Callable[[Array, int], None]


class _Outline(TypedDict):
    """A `LocalState` without its tensors, as JSON."""

    keys: list[str]
    modules: list[str]
    numbers: dict[str, str]
    # Its objects and metadata.
    pickled: str


def gather_state(
    describe: Callable[[], LocalState],
    sync: RankSync,
    *,
    transfer: Transfer,
    from_numpy: Callable[[Array], object] | None,
) -> WholeState:
    """Gathers the whole state, one shard at a time. Every rank of `sync` calls it.

    A rank that only sends passes no `from_numpy`, and gets no tensors.
    Raises `CheckpointError`, on all ranks, if one cannot describe its state.
    """
    local: LocalState
    table: StateTable

    def describe_tensors() -> Entries:
        nonlocal local, table
        local = describe()
        flat = FlatState(local.tensors, sync.rank, sync.size, probe_tensors=False)
        table = flat.describe()
        return table.shared

    _, tables = save_plan.exchange(sync, describe_tensors)
    entries, _ = save_plan.merge(tables)
    found = sync.gather_distinct(lambda: _outline_of(local))
    outlines = [outline or _outline_of(local) for _, outline in found]

    numbers = {key: number for outline in outlines for key, number in outline["numbers"].items()}
    values: dict[str, Any] = {}
    tensor_by_number: dict[str, Any] = {}
    in_rank_order = []
    for path, entry in entries.items():
        if not isinstance(entry, TensorEntry):
            continue
        key = str(path[0])
        if fused.is_in_rank_order(entry.layout):
            in_rank_order.append(key)
        if entry.tied:
            values[key] = values[str(entry.tied[0])]
        elif numbers.get(key) in tensor_by_number:
            # Tied across pipeline stages.
            values[key] = tensor_by_number[numbers[key]]
        else:
            own = table.tensors.get(path)
            if from_numpy:
                values[key] = from_numpy(_receive(entry, own, sync.rank, transfer=transfer))
            else:
                _send(entry, own, sync.rank, transfer=transfer)
                values[key] = None
        if key in numbers:
            tensor_by_number[numbers[key]] = values[key]

    metadata: dict[str, Any] = {}
    # In reverse, so that the lowest rank's value counts, as it does for a buffer.
    for outline in reversed(outlines):
        objects, their_metadata = pickle.loads(base64.b64decode(outline["pickled"]))
        values.update(objects)
        metadata.update(their_metadata)
    ordered = OrderedDict((key, values[key]) for key in _ordered_keys(outlines))
    whole_models.note_gathered(ordered)
    return WholeState(ordered, metadata, in_rank_order)


def _receive(
    entry: TensorEntry, own: LocalTensor | None, rank: int, *, transfer: Transfer
) -> Array:
    """Assembles one tensor, and sends this rank's shard of it if that is needed."""
    layout = entry.written
    whole = np.zeros(entry.shape, entry.dtype.numpy)
    for holder in layout.grid.ranks:
        shard = layout.shard(entry.shape, holder)
        if not (shard and shard.pieces and entry.nbytes):
            continue
        buffer = np.empty(shard.shape, entry.dtype.numpy)
        if own and holder == rank:
            buffer[...] = own.memory.read()
        transfer(np.asarray(as_bytes(buffer)), holder)
        for piece in shard.pieces:
            region = piece.box.slices_in(Box.whole(entry.shape))
            if layout.partial:
                whole[region] += view_of(buffer, piece)
            else:
                whole[region] = view_of(buffer, piece)
    return whole


def _send(entry: TensorEntry, own: LocalTensor | None, rank: int, *, transfer: Transfer) -> None:
    """Sends this rank's shard of one tensor, unless a lower rank has the same."""
    shard = entry.written.shard(entry.shape, rank)
    if own and shard and shard.pieces and entry.nbytes:
        transfer(np.asarray(as_bytes(own.memory.read())), rank)


def _outline_of(local: LocalState) -> _Outline:
    pickled = base64.b64encode(pickle.dumps((local.objects, local.metadata))).decode()
    return {
        "keys": local.keys,
        "modules": local.modules,
        "numbers": local.numbers,
        "pickled": pickled,
    }


def _ordered_keys(outlines: Sequence[_Outline]) -> list[str]:
    """Sorts all ranks' keys as the whole model lists them, from each rank's keys and modules."""
    children: dict[str, list[str]] = defaultdict(list)
    for outline in outlines:
        with_keys = _children_by_parent(outline["keys"])
        modules = _children_by_parent(outline["modules"])
        for parent in with_keys.keys() | modules.keys():
            own_order = _interleave(with_keys[parent], modules[parent])
            children[parent] = _interleave(children[parent], own_order)
    position = {name: index for names in children.values() for index, name in enumerate(names)}
    keys = {key for outline in outlines for key in outline["keys"]}
    return sorted(keys, key=lambda key: [position[name] for name in _ancestry(key)])


def _ancestry(name: str) -> list[str]:
    """Returns `a`, `a.b` and `a.b.c` for `a.b.c`."""
    steps = name.split(".")
    return [".".join(steps[:depth]) for depth in range(1, len(steps) + 1)]


def _children_by_parent(names: Iterable[str]) -> dict[str, list[str]]:
    children: dict[str, list[str]] = defaultdict(list)
    ancestors = dict.fromkeys(ancestor for name in names if name for ancestor in _ancestry(name))
    for name in ancestors:
        children[name.rpartition(".")[0]].append(name)
    return children


def _interleave(first: list[str], second: list[str]) -> list[str]:
    """Adds to `first` what only `second` has, each before the next name that both have."""
    shared = set(first)
    before: dict[str, list[str]] = {}
    waiting: list[str] = []
    for name in second:
        if name in shared:
            before[name] = waiting
            waiting = []
        else:
            waiting.append(name)
    merged = [added for name in first for added in (*before.get(name, ()), name)]
    return merged + waiting
