"""One process's state, taken apart into entries."""

import contextlib
import gc
from collections.abc import Container, Hashable, Iterator
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.entries import Branch, Entries, TensorEntry, Value
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import Frameworks, LocalTensor, Share
from elastic.checkpoint.state.values import ByRank, Key, Names, PerRank, UnsupportedError
from elastic.sharding.grid import LayoutError

# MERGED
# Keeping Python's garbage collector out of work that makes many objects and no garbage.


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """With a framework's heap to walk each time, it would double the cost of small tensors."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_DEEPEST = 100


class FlatState:
    def __init__(
        self,
        state: object,
        frameworks: Frameworks,
        rank: int = 0,
        size: int = 1,
        frozen: Container[Key] = (),
        extra: dict[str, Any] | None = None,
    ) -> None:
        """The tensors under the keys in `frozen` are kept elsewhere."""
        # Apart, since what is under a `PerRank` would make every rank's table unique.
        self.shared: Entries = {}
        self.own: Entries = {}
        self.held: dict[Key, LocalTensor] = {}
        self.lazy: dict[Key, LazyTensor] = {}
        # The models, optimizers and state dicts that the program has given, unless in a `PerRank`.
        self._given: dict[Key, object] = {}
        self._frameworks = frameworks
        self._rank = rank
        self._size = size
        self._frozen = frozen
        self._first_keys: dict[Hashable, Key] = {}
        # What `state_dict` has made must outlive the survey, or its address could pass for a tie.
        self._kept: list[object] = []
        self._visit((), state, self.shared)
        if extra:
            self._visit((values.EXTRA,), extra, self.shared)

    def shares(self) -> dict[Key, Share]:
        """Finds the models and optimizers of which other ranks have more."""
        found = {key: self._frameworks.share_of(value) for key, value in self._given.items()}
        return {key: share for key, share in found.items() if share}

    def _visit(self, key: Key, value: Any, table: Entries, depth: int = 0) -> None:
        if depth > _DEEPEST:
            raise CheckpointError(f"{values.shown(key[:5])} contains itself, or nests too deeply.")
        try:
            children = self._enter(key, value, table)
        except UnsupportedError as error:
            raise unsupported(key, error) from None
        except LayoutError as error:
            raise CheckpointError(f"{values.shown(key)}: {error}.") from None
        for child_key, child in children:
            below = self.own if isinstance(value, PerRank) else table
            self._visit(child_key, child, below, depth + 1)

    def _enter(self, key: Key, value: Any, table: Entries) -> list[tuple[Key, object]]:
        if key in self._frozen:
            table[key] = Value(values.name_of(key), "frozen")
        elif held := self._frameworks.hold(value):
            check_shard(key, held, self._rank)
            self.held[key] = held
            self._add_tensor(key, held, (held.memory.identity(), held.shape, held.layout), table)
        elif isinstance(value, LazyTensor):
            self.lazy[key] = value
            self._add_tensor(key, value, value, table)
        elif isinstance(value, dict):
            self._note_given(key, value, table)
            is_ranked = isinstance(value, ByRank)
            kind = "per_rank" if is_ranked else values.dict_kind(value)
            table[key] = Branch(kind, getattr(value, "world_size", 0) if is_ranked else 0)
            if not all(map(_is_key, value)):
                odd = next(step for step in value if not _is_key(step))
                raise UnsupportedError(f"dict with the key {odd!r}")
            return [((*key, step), child) for step, child in value.items()]
        elif isinstance(value, Names):
            table[key] = Value(list(value), "names")
        elif values.is_plain(value):
            table[key] = Value(values.encode(value))
        elif isinstance(value, list | tuple):
            table[key] = Branch("list" if isinstance(value, list) else "tuple", len(value))
            return [((*key, step), child) for step, child in enumerate(value)]
        elif isinstance(value, PerRank):
            table[key] = Branch("per_rank", self._size)
            return [((*key, self._rank), value.value)]
        else:
            self._note_given(key, value, table)
            self._kept.append(state := self._frameworks.unfold(value).state)
            return [(key, state)]
        return []

    def _note_given(self, key: Key, value: object, table: Entries) -> None:
        if table is self.shared:
            # An object comes before its own state, under the same key.
            self._given.setdefault(key, value)

    def _add_tensor(
        self, key: Key, tensor: LocalTensor | LazyTensor, identity: Hashable, table: Entries
    ) -> None:
        if table is self.own and tensor.layout is not None:
            raise UnsupportedError("sharded tensor inside a PerRank")
        # A rank's own tensor is never tied to one that all share.
        first = self._first_keys.setdefault((identity, table is self.own), key)
        tied = first if first != key else None
        table[key] = TensorEntry(
            tensor.dtype, tensor.shape, tensor.layout, tensor.framework, tensor.is_buffer, tied
        )


def check_shard(key: Key, held: LocalTensor, rank: int) -> None:
    shard = held.layout.shard(held.shape, rank) if held.layout else None
    if shard and shard.shape != held.memory.shape and (shard.pieces or 0 not in held.memory.shape):
        raise CheckpointError(
            f"{values.shown(key)} has shape {list(held.shape)} and is {held.layout}, so rank "
            f"{rank} should hold {list(shard.shape)}, but it holds {list(held.memory.shape)}. For "
            "uneven shards, give DTensor.from_local the shape and stride."
        )


def unsupported(key: Key, error: UnsupportedError) -> CheckpointError:
    return CheckpointError(
        f"{values.shown(key)} is a {error}, which a checkpoint cannot hold. Use tensors, numbers, "
        "strings, bytes, None, dicts, lists, tuples, or an object with state_dict()."
    )


def _is_key(step: object) -> bool:
    # NaN is not equal to itself, so nothing could be looked up under it.
    return type(step) is str or (values.is_plain(step) and step == step)
