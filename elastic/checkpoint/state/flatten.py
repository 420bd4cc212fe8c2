"""Walks one rank's nested state, for snapshots and checkpoints alike.

The walk runs at every snapshot, so it does the least that finds the tensors and tells whether the
structure has changed. `FlatState.describe` turns its result into a checkpoint's table of entries,
which a snapshot needs only when the structure has changed.
"""

import contextlib
import gc
import time
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.entries import Branch, Entries, TensorEntry, Value
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import (
    Fingerprint,
    Frameworks,
    LocalTensor,
    ModelListing,
    Share,
    TensorAccess,
    TensorProber,
)
from elastic.checkpoint.state.values import ByRank, Key, Names, PerRank, UnsupportedError
from elastic.sharding.grid import LayoutError

_PLAIN_DICT = Branch("dict")

# In the order of the walk, each key with its `Branch`, its `Value`, or the tensor itself.
_Nodes = list[tuple[Key, object]]


@dataclass
class StateTable:
    """One rank's state as a checkpoint's entries, with the tensors that they describe."""

    shared: Entries = field(default_factory=dict)
    # What is under a `PerRank`. It is kept apart, since it would make every rank's table unique.
    own: Entries = field(default_factory=dict)
    tensors: dict[Key, LocalTensor] = field(default_factory=dict)
    lazy: dict[Key, LazyTensor] = field(default_factory=dict)


class FlatState:
    """The tensors and plain values of a nested state, by key.

    Without `probe_tensors` it serves only `describe` and `shares`: `tensors`, `trained`, `frozen`
    and `fingerprints` stay empty. Raises `CheckpointError` for what a checkpoint cannot hold.
    """

    def __init__(
        self, state: object, rank: int = 0, size: int = 1, *, probe_tensors: bool = True
    ) -> None:
        began = time.monotonic()
        self.state = state
        # Equal for two walks only if their tables differ in nothing but plain values.
        self.structure: list[object] = []
        self.tensors: dict[Key, TensorAccess] = {}
        # Plain values, encoded.
        self.values: list[tuple[Key, Any]] = []
        # Those of `tensors` that are parameters, or belong to a module or an optimizer.
        self.trained: list[Key] = []
        # A PEFT model's frozen weights, which are not among `tensors`.
        self.frozen: dict[Key, object] = {}
        self.fingerprints: dict[Key, Fingerprint] = {}
        # By the model's id.
        self.listings: dict[int, ModelListing] = {}
        # What `add_extra` has added.
        self.extra: dict[str, Any] = {}

        self._rank = rank
        self._size = size
        self._probe_tensors = probe_tensors
        self._frameworks = Frameworks(state)
        self._probers: dict[type, TensorProber | None] = {}
        # They also keep alive what `state_dict` has made, or a reused address could pass for a tie.
        self._shared_nodes: _Nodes = []
        self._own_nodes: _Nodes = []
        # The script's models, optimizers and dicts, unless they are in a `PerRank`.
        self._objects: dict[Key, object] = {}
        # Where the walk is.
        self._in_model = False
        self._in_per_rank = False

        self._visit([()], [state], depth=0)
        self.seconds = time.monotonic() - began

    def add_extra(self, extra: dict[str, Any]) -> None:
        """Adds what `job.steps` keeps beside the script's state, under `values.EXTRA`."""
        if extra and not self.extra:
            self._shared_nodes.append(((values.EXTRA,), _PLAIN_DICT))
        self.extra |= extra
        self.structure += extra
        self._visit([(values.EXTRA, name) for name in extra], extra.values(), depth=1)

    def describe(self, frozen: Container[Key] | None = None) -> StateTable:
        """Builds the table of entries. The tensors under `frozen` keys are stored elsewhere."""
        if frozen is None:
            frozen = self.frozen
        table = StateTable()
        self._describe_nodes(self._shared_nodes, table.shared, table, frozen=frozen)
        self._describe_nodes(self._own_nodes, table.own, table, frozen=frozen)
        return table

    def shares(self) -> dict[Key, Share]:
        """Finds the models and optimizers of which other ranks have more."""
        found = {key: self._frameworks.share_of(value) for key, value in self._objects.items()}
        return {key: share for key, share in found.items() if share}

    def _visit(self, keys: Iterable[Key], children: Iterable[object], depth: int) -> None:
        """Visits siblings together, since a call for each tensor would be much of the pause."""
        probers = self._probers
        structure = self.structure
        tensors = self.tensors
        trained = self.trained
        in_model = self._in_model
        skips_tensors = not self._probe_tensors
        nodes = self._own_nodes if self._in_per_rank else self._shared_nodes
        last_kind: type | None = None
        probe = None
        for node in zip(keys, children, strict=True):
            key, value = node
            try:
                # Siblings are mostly of one class.
                if type(value) is not last_kind:
                    last_kind = type(value)
                    if last_kind not in probers:
                        probers[last_kind] = self._frameworks.prober_for(last_kind)
                    probe = probers[last_kind]
                if probe is None:
                    self._visit_other(key, value, nodes, depth)
                    continue
                nodes.append(node)
                if skips_tensors:
                    continue
                signature, access, is_trained, fingerprint = probe(value)
            except (UnsupportedError, LayoutError) as error:
                raise unsupported(key, error) from None
            if fingerprint and not self._in_per_rank:
                structure.append("frozen")
                self.frozen[key] = value
                self.fingerprints[key] = fingerprint
                continue
            structure.append(signature)
            tensors[key] = access
            if is_trained or in_model:
                trained.append(key)

    def _visit_other(self, key: Key, value: object, nodes: _Nodes, depth: int) -> None:
        """Visits anything but a framework's tensor."""
        if depth > values.MAX_DEPTH:
            raise CheckpointError(f"{values.shown(key[:5])} contains itself, or nests too deeply.")
        if isinstance(value, dict):
            if not self._in_per_rank:
                # An object comes before its own state dict, under the same key.
                self._objects.setdefault(key, value)
            nodes.append((key, _PLAIN_DICT if type(value) is dict else _branch_of(value)))
            self.structure.append((type(value), *value))
            # Adding tuples is quicker than unpacking one.
            child_keys = [key + (step,) for step in value]  # noqa: RUF005
            self._visit(child_keys, value.values(), depth + 1)
        elif isinstance(value, Names):
            names = list(value)
            nodes.append((key, Value(names, "names")))
            self.structure.append(names)
        elif values.is_plain(value):
            encoded = values.encode(value)
            nodes.append((key, Value(encoded)))
            self.structure.append(None)
            self.values.append((key, encoded))
        elif isinstance(value, list | tuple):
            nodes.append((key, Branch("list" if isinstance(value, list) else "tuple", len(value))))
            self.structure.append((type(value), len(value)))
            self._visit([(*key, step) for step in range(len(value))], value, depth + 1)
        elif isinstance(value, PerRank):
            nodes.append((key, Branch("per_rank", self._size)))
            self.structure.append(PerRank)
            was_in_per_rank = self._in_per_rank
            self._in_per_rank = True
            self._visit([(*key, self._rank)], [value.value], depth + 1)
            self._in_per_rank = was_in_per_rank
        elif isinstance(value, LazyTensor):
            nodes.append((key, value))
        else:
            if not self._in_per_rank:
                self._objects.setdefault(key, value)
            handle = self._frameworks.handle_of(value)
            if handle.listing:
                self.listings[id(value)] = handle.listing
            was_in_model = self._in_model
            self._in_model = not handle.open_ended
            self._visit([key], [handle.state], depth + 1)
            self._in_model = was_in_model

    def _describe_nodes(
        self, nodes: _Nodes, entries: Entries, table: StateTable, *, frozen: Container[Key]
    ) -> None:
        """Fills `entries`, which is one of the table's two. No tie spans both."""
        first_keys: dict[Hashable, Key] = {}
        for key, node in nodes:
            if key and not _is_valid_step(key[-1]):
                raise unsupported(key[:-1], UnsupportedError(f"dict with the key {key[-1]!r}"))
            if isinstance(node, Branch | Value):
                entries[key] = node
                continue
            if key in frozen:
                entries[key] = Value(values.name_of(key), "frozen")
                continue
            tensor: LocalTensor | LazyTensor
            identity: Hashable
            if isinstance(node, LazyTensor):
                tensor = table.lazy[key] = node
                identity = node
            else:
                tensor = table.tensors[key] = self._local_tensor(key, node)
                identity = (tensor.memory.identity(), tensor.shape, tensor.layout)
            if entries is table.own and tensor.layout is not None:
                raise unsupported(key, UnsupportedError("sharded tensor inside a PerRank"))
            first_key = first_keys.setdefault(identity, key)
            entries[key] = TensorEntry(
                dtype=tensor.dtype,
                shape=tensor.shape,
                layout=tensor.layout,
                framework=tensor.framework,
                is_buffer=tensor.is_buffer,
                tied=None if first_key == key else first_key,
            )

    def _local_tensor(self, key: Key, value: object) -> LocalTensor:
        try:
            tensor = self._frameworks.local_tensor(value)
            if tensor is None:
                raise UnsupportedError(values.type_name(value))
            check_shard(key, tensor, self._rank)
        except (UnsupportedError, LayoutError) as error:
            raise unsupported(key, error) from None
        return tensor


def check_shard(key: Key, tensor: LocalTensor, rank: int) -> None:
    """Refuses a local shard whose shape is not the one that its layout gives this rank."""
    shard = tensor.layout.shard(tensor.shape, rank) if tensor.layout else None
    if shard is None:
        return
    local_shape = tensor.memory.shape
    both_are_empty = not shard.pieces and 0 in local_shape
    if shard.shape != local_shape and not both_are_empty:
        raise CheckpointError(
            f"{values.shown(key)} has shape {list(tensor.shape)} and is {tensor.layout}, so rank "
            f"{rank} should hold {list(shard.shape)}, but it holds {list(local_shape)}. For "
            "uneven shards, give DTensor.from_local the shape and stride."
        )


def unsupported(key: Key, error: UnsupportedError | LayoutError) -> CheckpointError:
    """Returns the error that tells the user which key a checkpoint cannot hold, and why."""
    if isinstance(error, LayoutError):
        return CheckpointError(f"{values.shown(key)}: {error}.")
    return CheckpointError(
        f"{values.shown(key)} is a {error}, which a checkpoint cannot hold. Use tensors, numbers, "
        "strings, bytes, None, dicts, lists, tuples, or an object with state_dict()."
    )


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Keeps the garbage collector out of work that makes many objects and no garbage.

    With a framework's heap to walk each time, it would double the cost of small tensors.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _branch_of(value: dict[Any, Any]) -> Branch:
    if isinstance(value, ByRank):
        return Branch("per_rank", value.world_size)
    return Branch(values.dict_kind(value))


def _is_valid_step(step: object) -> bool:
    # NaN is not equal to itself, so nothing could be looked up under it.
    return type(step) is str or (values.is_plain(step) and step == step)
