"""`save`: the ranks agree on what there is, each writes its shards, and rank 0 commits."""

import contextlib
import logging
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, overload

import numpy as np
from xxhash import xxh3_64_hexdigest

from elastic import membership
from elastic.checkpoint import background as background_saves
from elastic.checkpoint import save_plan
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.save_plan import Description
from elastic.checkpoint.state import entries, values
from elastic.checkpoint.state.entries import SPREAD, Entries, TensorEntry, Value
from elastic.checkpoint.state.flatten import FlatState, StateTable, gc_paused
from elastic.checkpoint.state.tensors import Share, TensorAccess, ranks_of_call
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage import directory
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.checkpoint.storage.safetensors import FileDigest, TensorWrite
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, ByteGather, RankSync
from elastic.checkpoint.writer import StagedCheckpoint
from elastic.dtypes import Array, as_bytes
from elastic.formatting import name_ranks
from elastic.sharding.layout import Layout

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str]


@overload
def save(
    state: object,
    path: _Path,
    *,
    background: Literal[False] = False,
    keep: int | None = None,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> None: ...


@overload
def save(
    state: object,
    path: _Path,
    *,
    background: Literal[True],
    keep: int | None = None,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Future[None]: ...


def save(
    state: object,
    path: _Path,
    *,
    background: bool = False,
    keep: int | None = None,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Future[None] | None:
    """Writes `state` to the folder or URL `path`. Every rank calls it, unless `alone`.

    With `background` it returns once this rank's shards are copied, and the future tells the rest.
    With `keep`, only that many checkpoints of like name stay beside it.
    """
    if keep is not None and keep < 1:
        raise CheckpointError(f"keep={keep} would keep nothing. Use 1 or more, or None for all.")
    # So that memory holds one copy at most, and no prune meets a save under way.
    background_saves.wait()
    ranks = ranks_of_call(alone)
    with gc_paused():
        operation = SaveOperation(state, storage_path(path), ranks, timeout=timeout, keep=keep)
        if not background:
            operation.finish()
            return None
        operation.copy_shards()
    return background_saves.start(operation.finish)


@contextlib.contextmanager
def _marked_as_saving() -> Iterator[None]:
    """Tells the launcher, to which an upload or a wait for a slower rank looks like a hang."""
    scratch = membership.current().scratch
    with contextlib.ExitStack() as afterwards:
        if scratch:
            mark = Path(membership.save_mark(scratch, os.getpid()))
            try:
                mark.touch()
                afterwards.callback(mark.unlink, missing_ok=True)
            except OSError as error:
                # A worker in a container may not see its launcher's folder.
                log.debug("cannot tell the launcher of this save: %s", error)
        yield


class Extras(NamedTuple):
    """What a checkpoint of `job.steps` has beside the script's state."""

    # The index's `job` field.
    job: dict[str, Any] | None = None
    # More tensors for this rank's file.
    slots: Sequence[TensorWrite] = ()
    # The name of the frozen weights, and the keys of this rank's.
    frozen: str | None = None
    frozen_keys: Container[Key] = ()
    # Empty files to put in its folder.
    marks: Sequence[str] = ()
    # Saved under `values.EXTRA`.
    state: dict[str, Any] | None = None
    # In place of `compare_replicas`. It gets the entries, and the keys that count as replicated.
    compare: Callable[[Entries, list[Key]], object] | None = None
    # Encoded values that are saved in place of this rank's.
    replacements: Mapping[Key, Any] = {}


class SaveOperation:
    """One rank's side of one save. Every rank makes one, and calls `finish`.

    Making it agrees with the other ranks on the entries, and on who writes which. Nothing is in
    storage if that raises.
    """

    _table: StateTable
    _shares: dict[Key, Share]

    def __init__(
        self,
        state: object,
        target: StoragePath,
        ranks: ByteGather,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        keep: int | None = None,
        extras: Extras | None = None,
    ) -> None:
        self._sync = RankSync(ranks, f"save {target}", timeout)
        self._rank = ranks.rank
        self._keep = keep
        self._extras = extras or Extras()
        self._copies: dict[Key, Array] = {}
        self._copy_error: Exception | None = None
        # The script may change its working directory before a background save ends.
        target = target.absolute()

        _, descriptions = save_plan.exchange(self._sync, lambda: self._describe(state))
        replies = self._sync.gather(lambda: self._begin(target, descriptions))
        _, (token, staged) = replies[0]
        self._checkpoint = StagedCheckpoint(target, token, staged)
        descriptions += save_plan.of_each_rank(own for own, _ in replies)

        self._entries, assumed_replicated = save_plan.merge(descriptions)
        if assumed_replicated and self._extras.compare:
            self._extras.compare(self._entries, assumed_replicated)
        elif assumed_replicated:
            compare_replicas(self._sync, self._table, self._entries, assumed_replicated)
        save_plan.assign_writers(self._entries)
        self._to_write = save_plan.tensors_written_by(self._entries, self._rank)
        log.debug("rank %d writes %d tensors of %s", self._rank, len(self._to_write), target)

    def copy_shards(self) -> None:
        """Copies what this rank will write, so that the state may change before `finish`."""
        try:
            self._copies = {key: np.array(self._shard(key), order="C") for key in self._to_write}
        except Exception as error:
            # `finish` raises it, and so tells the other ranks.
            self._copy_error = error
        self._table.tensors.clear()

    @_marked_as_saving()
    def finish(self) -> None:
        """Writes this rank's file. Once all ranks have, rank 0 commits the checkpoint."""
        try:
            digests = self._sync.gather(self._write)
        except BaseException:
            self._checkpoint.discard()
            raise
        finally:
            self._copies.clear()
        self._sync.gather(lambda: self._commit(digests) if self._rank == 0 else None)

    def _describe(self, state: object) -> Entries:
        background_saves.raise_unnoticed_failure()
        flat = FlatState(state, self._rank, self._sync.size, probe_tensors=False)
        flat.add_extra(self._extras.state or {})
        self._table = flat.describe(self._extras.frozen_keys)
        self._shares = flat.shares()
        replaced = {key: Value(encoded) for key, encoded in self._extras.replacements.items()}
        return self._table.shared | replaced

    def _begin(
        self, target: StoragePath, descriptions: list[Description]
    ) -> tuple[dict[str, Any], tuple[str, bool] | None]:
        """Returns this rank's `PerRank` entries and, on rank 0, where the files will go."""
        _check_has_all_parts(self._shares, descriptions, target, is_alone=self._sync.size == 1)
        own = entries.to_json(self._table.own) if self._table.own else {}
        if self._rank != 0:
            return own, None
        checkpoint = StagedCheckpoint.begin(target)
        return own, (checkpoint.token, checkpoint.staged)

    def _shard(self, key: Key) -> Array:
        """Returns what this rank writes of a tensor."""
        if key in self._copies:
            return self._copies[key]
        entry = self._to_write[key]
        memory = self._table.tensors[key].memory
        if entry.replica != SPREAD:
            return memory.read()
        # Each replica writes some of the rows.
        assert entry.layout is not None
        by_rows = Layout(entry.layout.grid, entries.spreading(entry.layout))
        rows = by_rows.shard(memory.shape, self._rank)
        if not (rows and rows.pieces):
            return memory.read_rows(0, 0)
        box = rows.pieces[0].box
        return memory.read_rows(box.offsets[0], box.offsets[0] + box.shape[0])

    def _write(self) -> FileDigest | None:
        if self._copy_error:
            raise self._copy_error
        if self._to_write or self._extras.slots or self._rank == 0:
            self._checkpoint.prepare()
        return self._checkpoint.write_rank_file(
            self._rank,
            self._entries,
            lambda key, _: [as_bytes(self._shard(key))],
            extra=self._extras.slots,
        )

    def _commit(self, replies: list[Any]) -> None:
        checkpoint = self._checkpoint
        extras = self._extras
        digests = {rank: FileDigest(*reply) for rank, reply in enumerate(replies) if reply}
        index = checkpoint.index_of(digests, self._entries, world_size=len(replies))
        checkpoint.commit(replace(index, job=extras.job, frozen=extras.frozen), extras.marks)
        if self._keep is None:
            return
        try:
            directory.prune(checkpoint.target, self._keep)
        except (OSError, CheckpointError) as error:
            log.warning("%s is saved, but older ones remain: %s", checkpoint.target, error)


def _check_has_all_parts(
    shares: dict[Key, Share],
    descriptions: list[Description],
    target: StoragePath,
    *,
    is_alone: bool,
) -> None:
    """Refuses to save a model or an optimizer without the ranks that have the rest of it."""
    for key, share in shares.items():
        name = values.shown(key)
        if is_alone:
            outcome = f" {share.save_whole(str(target))}" if share.save_whole else ""
            raise CheckpointError(
                f"{name} is spread over {name_ranks(share.ranks)}, so alone=True would save only "
                f"this rank's part of it. Call save on every rank, without alone.{outcome}"
            )
        holders: set[int] = set()
        for description in descriptions:
            if key in description.table:
                holders.update(description.ranks)
        absent = [rank for rank in share.ranks if rank not in holders]
        if absent:
            raise CheckpointError(
                f"a part of {name} is on {name_ranks(absent)}, whose state lacks it. Put it in "
                "the state of every rank, under one key."
            )


def compare_replicas(sync: RankSync, table: StateTable, merged: Entries, keys: list[Key]) -> None:
    """Refuses a tensor that counts as replicated, and is not. Every rank calls it.

    The ranks that should hold the same shards send one digest for all of them. Only if two differ
    do they send one for each tensor, to name it.
    """
    # For each set of replicas that this rank is in: each tensor's digest, by its index in `keys`.
    tensor_digests: dict[str, dict[int, str]] = {}

    def digest_by_replica_set(digest_of: Callable[[TensorAccess], str]) -> dict[str, str]:
        layout_numbers: dict[Layout, int] = {}
        for number, key in enumerate(keys):
            entry = merged[key]
            assert isinstance(entry, TensorEntry) and entry.layout is not None
            layout = entry.layout
            layout_number = layout_numbers.setdefault(layout, len(layout_numbers))
            if sync.rank in layout.grid:
                replica_set = f"{layout_number}/{layout.first_replica(sync.rank)}"
                memory = table.tensors[key].memory
                tensor_digests.setdefault(replica_set, {})[number] = digest_of(memory)
        return {
            replica_set: xxh3_64_hexdigest("".join(digests.values()).encode())
            for replica_set, digests in tensor_digests.items()
        }

    def refuse(replica_set: str, one: int, other: int) -> NoReturn:
        mine = tensor_digests[replica_set] if sync.rank in (one, other) else {}
        gathered = sync.gather(lambda: mine)
        number = next(n for n in gathered[one] if gathered[one][n] != gathered[other][n])
        save_plan.refuse(keys[int(number)], one, other)

    def find_difference(digest_of: Callable[[TensorAccess], str]) -> tuple[str, int, int] | None:
        first_seen: dict[str, tuple[int, str]] = {}
        for rank, digests in enumerate(sync.gather(partial(digest_by_replica_set, digest_of))):
            for replica_set, digest in digests.items():
                first_rank, expected = first_seen.setdefault(replica_set, (rank, digest))
                if digest != expected:
                    return replica_set, first_rank, rank
        return None

    if not find_difference(lambda memory: memory.digest().hex()):
        return
    # That digest leaves a tensor on its device, but differs between kinds of device.
    difference = find_difference(lambda memory: xxh3_64_hexdigest(as_bytes(memory.read())))
    if difference:
        refuse(*difference)
