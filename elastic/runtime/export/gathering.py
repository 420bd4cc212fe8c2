"""Joining the ranks' local state dicts into that of the uncut model, on the host."""

import base64
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from elastic.checkpoint import save_plan
from elastic.checkpoint.state.entries import Entries, TensorEntry
from elastic.checkpoint.state.flatten import FlatState, StateTable
from elastic.checkpoint.state.lazy import view_of
from elastic.checkpoint.state.tensors import LocalTensor
from elastic.checkpoint.sync import RankSync
from elastic.dtypes import Array, as_bytes
from elastic.runtime.export import whole_models
from elastic.sharding.box import Box

# Takes a flat array of bytes and the rank that has filled it. Fills it on the ranks that receive.
Transfer = Callable[[Array, int], None]


@dataclass
class LocalState:
    """One rank's state dict, under the keys that the model has with no wrappers."""

    # Of `tensors` and `objects` together, in the model's order.
    keys: list[str]
    tensors: dict[str, Any]
    # The modules' names in order, including those that stand in for another rank's.
    modules: list[str]
    # What is not a tensor, such as a module's extra state.
    objects: dict[str, Any] = field(default_factory=dict)
    # Each parameter's place in the uncut model, which shows the ties that no one rank sees.
    numbers: dict[str, str] = field(default_factory=dict)
    # What torch records about each module, by its name.
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class WholeState:
    values: OrderedDict[str, Any]
    metadata: dict[str, Any]


def gather_state(
    describe: Callable[[], LocalState],
    agreement: RankSync,
    *,
    transfer: Transfer,
    from_numpy: Callable[[Array], object] | None,
) -> WholeState:
    """Gathers the whole state, one shard at a time. Every rank of the agreement calls it.

    A rank that only sends passes no `from_numpy`, and gets no tensors.
    Raises `CheckpointError`, on all ranks, if one cannot describe its state.
    """
    local: LocalState
    survey: StateTable

    def survey_tensors() -> Entries:
        nonlocal local, survey
        local = describe()
        survey = FlatState(
            local.tensors, agreement.rank, agreement.size, probe_tensors=False
        ).describe()
        return survey.shared

    _, tables = save_plan.exchange(agreement, survey_tensors)
    records, _ = save_plan.merge(tables)
    found = agreement.gather_distinct(lambda: _outline_of(local))
    outlines = [outline or _outline_of(local) for _, outline in found]

    numbers = {key: number for outline in outlines for key, number in outline["numbers"].items()}
    values: dict[str, Any] = {}
    tensor_by_number: dict[str, Any] = {}
    for path, record in records.items():
        if not isinstance(record, TensorEntry):
            continue
        key = str(path[0])
        if record.tied:
            values[key] = values[str(record.tied[0])]
        elif numbers.get(key) in tensor_by_number:
            values[key] = tensor_by_number[numbers[key]]
        else:
            own = survey.tensors.get(path)
            if from_numpy:
                values[key] = from_numpy(_receive(record, own, agreement.rank, transfer))
            else:
                _send(record, own, agreement.rank, transfer)
                values[key] = None
        if key in numbers:
            tensor_by_number[numbers[key]] = values[key]

    metadata: dict[str, Any] = {}
    # In reverse, so that the lowest rank's value counts, as it does for a buffer.
    for outline in reversed(outlines):
        objects, their_metadata = pickle.loads(base64.b64decode(outline["pickled"]))
        values.update(objects)
        metadata.update(their_metadata)
    ordered = OrderedDict((key, values[key]) for key in uncut_order(outlines))
    whole_models.note_gathered(ordered)
    return WholeState(ordered, metadata)


def _receive(record: TensorEntry, own: LocalTensor | None, rank: int, transfer: Transfer) -> Array:
    """Assembles one tensor, and sends this rank's shard of it if that is needed."""
    layout = record.written
    whole = np.zeros(record.shape, record.dtype.numpy)
    for holder in layout.grid.ranks:
        shard = layout.shard(record.shape, holder)
        if not (shard and shard.pieces and record.nbytes):
            continue
        buffer = np.empty(shard.shape, record.dtype.numpy)
        if own and holder == rank:
            buffer[...] = own.memory.read()
        transfer(np.asarray(as_bytes(buffer)), holder)
        for piece in shard.pieces:
            region = piece.box.slices_in(Box.whole(record.shape))
            if layout.partial:
                whole[region] += view_of(buffer, piece)
            else:
                whole[region] = view_of(buffer, piece)
    return whole


def _send(record: TensorEntry, own: LocalTensor | None, rank: int, transfer: Transfer) -> None:
    """Sends this rank's shard of one tensor, unless a lower rank has the same."""
    shard = record.written.shard(record.shape, rank)
    if own and shard and shard.pieces and record.nbytes:
        transfer(np.asarray(as_bytes(own.memory.read())), rank)


def _outline_of(local: LocalState) -> dict[str, Any]:
    pickled = base64.b64encode(pickle.dumps((local.objects, local.metadata))).decode()
    return {
        "keys": local.keys,
        "modules": local.modules,
        "numbers": local.numbers,
        "pickled": pickled,
    }


def uncut_order(outlines: Sequence[dict[str, Any]]) -> list[str]:
    """Sorts all ranks' keys as the uncut model lists them, from each rank's keys and modules."""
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
    """For `a.b.c`: `a`, `a.b` and `a.b.c`."""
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
