"""`save`: the ranks agree on what there is, each writes its share, and rank 0 commits."""

import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from elastic.checkpoint import background as behind
from elastic.checkpoint import save_plan
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.save_plan import Description
from elastic.checkpoint.state import entries, flatten, values
from elastic.checkpoint.state.entries import SPREAD, Entries, TensorEntry, Value
from elastic.checkpoint.state.flatten import FlatState, StateTable
from elastic.checkpoint.state.tensors import Share, ranks_of_call
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage import directory
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.checkpoint.storage.safetensors import FileDigest, TensorWrite
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, ByteGather, RankSync
from elastic.checkpoint.writer import StagedCheckpoint
from elastic.dtypes import Array, as_bytes
from elastic.formatting import name_ranks
from elastic.sharding.box import Box
from elastic.sharding.layout import Layout, Shard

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
    """Write `state` to the folder or URL `path`. Every rank calls it, unless `alone`.

    With `background` it returns once this rank's share is copied, and the future tells the rest.
    With `keep`, only that many checkpoints of like name stay beside it.
    """
    if keep is not None and keep < 1:
        raise CheckpointError(f"keep={keep} would keep nothing. Use 1 or more, or None for all.")
    # So that memory holds one copy at most, and no prune meets a save under way.
    behind.wait()
    ranks = ranks_of_call(alone)
    with flatten.gc_paused():
        if not background:
            SaveOperation(state, storage_path(path), ranks, timeout, keep).finish()
            return None
        saving = SaveOperation(state, storage_path(path), ranks, timeout, keep)
        saving.copy_share()
    return behind.start(saving.finish)


class Extras(NamedTuple):
    """What a job's checkpoint has beside its state."""

    job: dict[str, Any] | None = None
    # For this rank's file.
    slots: Sequence[TensorWrite] = ()
    # The name of the frozen weights, and the keys of this rank's.
    frozen: str | None = None
    frozen_keys: Container[Key] = ()
    # Empty files in its folder.
    marks: Sequence[str] = ()
    # Saved under `values.EXTRA`.
    state: dict[str, Any] | None = None
    # In place of `compare_replicas`. It gets the entries, and the keys that count as replicated.
    compare: Callable[[Entries, list[Key]], object] | None = None
    # Encoded values that are saved in place of this rank's.
    replacements: Mapping[Key, Any] = {}


class SaveOperation:
    _survey: StateTable
    _shares: dict[Key, Share]

    def __init__(
        self,
        state: object,
        target: StoragePath,
        ranks: ByteGather,
        timeout: float = DEFAULT_TIMEOUT,
        keep: int | None = None,
        extras: Extras | None = None,
    ) -> None:
        """Does all but the writing. Nothing is in storage if this raises."""
        self._extras = extras or Extras()
        self._agreement = agreement = RankSync(ranks, f"save {target}", timeout)
        self._rank = ranks.rank
        self._keep = keep
        self._copies: dict[Key, Array] = {}
        self._copy_error: Exception | None = None

        # The program may change its folder before a background save ends.
        target = target.absolute()

        def describe() -> Entries:
            behind.raise_unnoticed_failure()
            flat = FlatState(state, ranks.rank, ranks.size, probe_tensors=False)
            flat.add_extra(self._extras.state or {})
            self._survey = flat.describe(self._extras.frozen_keys)
            self._shares = flat.shares()
            replacements = self._extras.replacements.items()
            return self._survey.shared | {key: Value(encoded) for key, encoded in replacements}

        def own_and_draft() -> object:
            _check_has_all_parts(self._shares, tables, target, is_alone=ranks.size == 1)
            draft = StagedCheckpoint.begin(target) if ranks.rank == 0 else None
            own = self._survey.own
            return own and entries.to_json(own), draft and (draft.token, draft.staged)

        _, tables = save_plan.exchange(agreement, describe)
        replies = agreement.gather(own_and_draft)
        tables += save_plan.of_each_rank(own for own, _ in replies)
        self._draft = StagedCheckpoint(target, *replies[0][1])
        self._entries, assumed = save_plan.merge(tables)
        if assumed and self._extras.compare:
            self._extras.compare(self._entries, assumed)
        elif assumed:
            compare_replicas(agreement, self._survey, self._entries, assumed)
        save_plan.assign_writers(self._entries)
        self._share = save_plan.tensors_written_by(self._entries, ranks.rank)

    def copy_share(self) -> None:
        """After this the state may change. A failure waits for `finish`, which tells the others."""
        try:
            self._copies = {key: np.array(self._to_write(key), order="C") for key in self._share}
        except Exception as error:
            self._copy_error = error
        self._survey.tensors.clear()

    def finish(self) -> None:
        try:
            seals = self._agreement.gather(self._write)
        except BaseException:
            self._draft.discard()
            raise
        finally:
            self._copies.clear()
        self._agreement.gather(lambda: self._commit(seals) if self._rank == 0 else None)

    def _record(self, key: Key) -> TensorEntry:
        record = self._entries[key]
        assert isinstance(record, TensorEntry)
        return record

    def _to_write(self, key: Key) -> Array:
        if key in self._copies:
            return self._copies[key]
        record = self._record(key)
        array = self._survey.tensors[key].memory.read()
        if record.replica != SPREAD:
            return array
        assert record.layout is not None
        rows = Layout(record.layout.grid, entries.spreading(record.layout))
        shard = rows.shard(array.shape, self._rank)
        whole = Box.whole(array.shape)
        return array[shard.pieces[0].box.slices_in(whole)] if shard and shard.pieces else array[:0]

    def _chunks(self, key: Key, _: Shard) -> Iterator[memoryview]:
        yield as_bytes(self._to_write(key))

    def _write(self) -> FileDigest | None:
        if self._copy_error:
            raise self._copy_error
        if self._share or self._extras.slots or self._rank == 0:
            self._draft.prepare()
        return self._draft.write_rank_file(
            self._rank, self._entries, self._chunks, extra=self._extras.slots
        )

    def _commit(self, seals: list[Any]) -> None:
        draft = self._draft
        extras = self._extras
        digests = {rank: FileDigest(*seal) for rank, seal in enumerate(seals) if seal}
        finished = draft.index_of(digests, self._entries, len(seals))
        draft.commit(replace(finished, job=extras.job, frozen=extras.frozen), extras.marks)
        try:
            if self._keep is not None:
                directory.prune(draft.target, self._keep)
        except (OSError, CheckpointError) as error:
            behind.log.warning("%s is saved, but older ones remain: %s", draft.target, error)


def _check_has_all_parts(
    shares: dict[Key, Share], tables: list[Description], target: StoragePath, *, is_alone: bool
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
        holders = {rank for table in tables if key in table.table for rank in table.ranks}
        if absent := [rank for rank in share.ranks if rank not in holders]:
            raise CheckpointError(
                f"a part of {name} is on {name_ranks(absent)}, whose state lacks it. Put it in "
                "the state of every rank, under one key."
            )


def compare_replicas(
    agreement: RankSync, survey: StateTable, table: Entries, keys: list[Key]
) -> None:
    """Refuses a tensor that counts as replicated, and is not."""
    mine: dict[str, dict[int, str]] = {}

    def digest() -> dict[str, str]:
        groups: dict[Layout, int] = {}
        for number, key in enumerate(keys):
            record = table[key]
            assert isinstance(record, TensorEntry) and record.layout is not None
            layout = record.layout
            group = groups.setdefault(layout, len(groups))
            if agreement.rank in layout.grid:
                data = as_bytes(survey.tensors[key].memory.read())
                shard = f"{group}/{layout.first_replica(agreement.rank)}"
                mine.setdefault(shard, {})[number] = xxh3_64(data).hexdigest()
        return {k: xxh3_64_hexdigest("".join(v.values()).encode()) for k, v in mine.items()}

    firsts: dict[str, tuple[int, str]] = {}
    for rank, digests in enumerate(agreement.gather(digest)):
        for shard, found in digests.items():
            first, expected = firsts.setdefault(shard, (rank, found))
            if found != expected:
                both = agreement.rank in (first, rank)
                each = agreement.gather(partial(dict, mine[shard] if both else {}))
                number = next(n for n in each[first] if each[first][n] != each[rank][n])
                save_plan.refuse(keys[int(number)], first, rank)
