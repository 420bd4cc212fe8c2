"""Finds the newest state that can be read, in memory or in storage, and loads it.

All ranks do so together.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from elastic import membership
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.checkpoint.sync import RankSync
from elastic.errors import StateLostError
from elastic.formatting import listed
from elastic.net.address import AgentAddress
from elastic.net.rpc import LONG_CONNECT_TIMEOUT
from elastic.runtime.recovery import direct_save
from elastic.runtime.recovery.context import RecoveryContext
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.metadata import NO_SNAPSHOT, Inventory, SnapshotId, TrainingProgress
from elastic.snapshot.persist import checkpoint_dir
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir, StoredCheckpoint

log = logging.getLogger(__name__)

_T = TypeVar("_T")

Source = Snapshot | StoredCheckpoint
# Loads a source into the script's state. It also takes what messages call that source.
Loader = Callable[[Source, str], None]


@dataclass(frozen=True)
class Restored:
    """What has been loaded, and from where."""

    progress: TrainingProgress
    frozen_keys: frozenset[Key]
    # Of the job that saved it.
    world_size: int
    # One of the two.
    snapshot: SnapshotId | None = None
    checkpoint: str | None = None
    # By `--resume-from`.
    is_chosen: bool = False


class Restorer:
    """One search for the job's newest state. It leaves nothing behind, so another may follow."""

    def __init__(self, context: RecoveryContext) -> None:
        self._context = context
        self.ranks = context.rank_sync("restore the state")
        self.catalog = context.snapshot_catalog()
        # The newest snapshot that is known to have been whole, and its step.
        self.committed = self.catalog.committed
        # Checkpoints in the folder that have not the names of a job's, if there are no others.
        self.strays: list[str] = []
        self._folder = context.folder
        # Newest first, if storage has been listed.
        self._stored: list[CheckpointId] = []
        self._read_errors: list[str] = []

    def restore(self, load: Loader) -> Restored | None:
        """Calls `load` with each source, newest first, until one can be read."""
        catalog = self.catalog
        with contextlib.closing(catalog):
            while True:
                try:
                    return self._attempt(load)
                except CheckpointError as error:
                    each = self.ranks.gather(lambda: catalog.errors)
                    lost = {source: why for errors in each for source, why in errors.items()}
                    if not catalog.forget(lost):
                        raise StateLostError(str(error)) from None
                    log.debug("trying again without %s: %s", sorted(lost), error)
                    self._read_errors = sorted(filter(None, lost.values()))

    def describe_loss(self) -> str | None:
        """Says why memory has not served. Returns None if it was never meant to."""
        snapshot, step = self.committed
        if snapshot == NO_SNAPSHOT and not self._context.had_snapshot:
            return None
        what = "the state" if snapshot == NO_SNAPSHOT else f"the state of step {step}"
        why = f" (cannot read from {listed(self._read_errors)})" if self._read_errors else ""
        return f"the nodes that are left do not hold all of {what}{why}"

    @property
    def newest_stored(self) -> tuple[int, int]:
        """The loop and step of the newest checkpoint, if storage has been listed."""
        return (self._stored[0].loop, self._stored[0].step) if self._stored else (0, 0)

    def era_after(self, restored: Restored | None) -> int:
        """Returns this generation's era: above that of any that may still write to the folder."""
        generation = self._context.generation
        stored_era = self._stored[0].era if self._stored else 0
        if restored is None:
            return stored_era + generation
        saved = restored.progress
        if saved.run == self._context.run and saved.generation < generation:
            return max(saved.era + generation - saved.generation, stored_era + 1)
        return max(stored_era, saved.era) + generation

    def _attempt(self, load: Loader) -> Restored | None:
        snapshot = self._search_memory()
        self.committed = max(self.committed, self.catalog.committed)
        # Storage may be slow, and is listed only if it could have something newer.
        is_current = _is_at_least(snapshot, max(self.committed[0], self._last_generation))
        if self._folder is None and not is_current:
            self._folder = direct_save.find_rescue(self._context)
        folder = self._folder

        resume_from = self._context.config.resume_from
        if snapshot and snapshot.progress.resumed_from == resume_from:
            resume_from = None
        listings = {}
        if folder and (resume_from or not is_current):
            listings = self._list_folder(folder, may_fail=bool(snapshot and not resume_from))
        self._stored = sorted(set().union(*listings.values()), reverse=True)

        if resume_from:
            if not self._has_gone_back(resume_from):
                return self._go_back(resume_from, load)
            # What is in memory may be of the training that was given up.
            snapshot = None
            is_current = False
        if folder and not is_current:
            restored = self._load_newer_checkpoint(folder, load, snapshot=snapshot, seen=listings)
            if restored:
                return restored
        return load_snapshot(self.ranks, snapshot, load) if snapshot else None

    # Memory

    @property
    def _last_generation(self) -> SnapshotId:
        """Every snapshot of the generation before this one has a greater id."""
        return SnapshotId(self._context.generation - 1, 0)

    def _search_memory(self) -> Snapshot | None:
        """Returns the newest whole snapshot. It asks agents outside the generation if need be."""
        catalog = self.catalog
        snapshot = self._newest_whole()
        holders = catalog.unasked_holders()
        if holders and not _is_at_least(snapshot, self._last_generation):
            has_learnt = self._ask_agents(lambda: holders)
            snapshot = self._newest_whole() if has_learnt else snapshot
        if catalog.snapshot_ids and not _is_at_least(snapshot, catalog.committed[0]):
            has_learnt = self._ask_agents(catalog.absent_agents)
            snapshot = self._newest_whole() if has_learnt else snapshot
        log.debug("the newest whole snapshot is %s", snapshot and snapshot.id)
        return snapshot

    def _newest_whole(self) -> Snapshot | None:
        if not self.catalog.snapshot_ids:
            return None
        return on_all_ranks(self.ranks, self.catalog.newest_whole)

    def _ask_agents(self, agents: Callable[[], list[AgentAddress]]) -> bool:
        """Has rank 0 ask those agents what they hold. Returns whether any has answered."""
        catalog = self.catalog

        def fetch() -> list[list[Any]]:
            inventories = catalog.fetch_inventories(agents(), LONG_CONNECT_TIMEOUT)
            return [inventory.to_json() for inventory in inventories]

        found = self._from_rank_0(fetch)
        catalog.add(map(Inventory.from_json, found))
        return bool(found)

    # Storage

    def _list_folder(
        self, folder: CheckpointDir, *, may_fail: bool
    ) -> dict[int, list[CheckpointId]]:
        """Lists it on each node's first rank, since one that is not shared may differ by node."""
        context = self._context

        def list_checkpoints() -> list[CheckpointId] | None:
            if context.rank == 0 and not context.has_trained:
                folder.check_writable()
            is_first_on_node = context.rank == 0 or membership.current().local_rank == 0
            return folder.checkpoints() if is_first_on_node else None

        try:
            each = self.ranks.gather(list_checkpoints)
        except CheckpointError as error:
            if not may_fail:
                raise
            context.say_once(f"going on from memory, with no look at the checkpoints: {error}")
            return {}
        return {
            rank: [CheckpointId(*fields) for fields in listing]
            for rank, listing in enumerate(each)
            if listing is not None
        }

    def _load_newer_checkpoint(
        self,
        folder: CheckpointDir,
        load: Loader,
        *,
        snapshot: Snapshot | None,
        seen: dict[int, list[CheckpointId]],
    ) -> Restored | None:
        """Loads the newest good checkpoint, unless the snapshot is at least as new."""
        candidates = self._stored
        if snapshot:
            in_memory = CheckpointId.of(snapshot.progress)
            candidates = [checkpoint for checkpoint in candidates if checkpoint > in_memory]
        elif not candidates:
            self.strays = self._from_rank_0(folder.other_checkpoints)
        first_error = None
        for checkpoint in candidates:
            # At its first start, a job may resume from any run's checkpoint.
            if self._context.has_trained:
                self._from_rank_0(partial(self._check_lineage, folder, checkpoint, snapshot))
            path = folder.path_of(checkpoint)
            try:
                return load_checkpoint(self.ranks, path, load)
            except CheckpointError as error:
                if snapshot is None and not isinstance(error, DamagedError):
                    _check_seen_by_all(checkpoint, seen)
                    raise
                first_error = first_error or error
                self._context.say_once(f"passing over the checkpoint {path}: {error}")
        if first_error and not snapshot:
            raise DamagedError(
                f"no checkpoint in {folder.root} is good. Of the last, {first_error}"
            )
        return None

    def _check_lineage(
        self, folder: CheckpointDir, checkpoint: CheckpointId, snapshot: Snapshot | None
    ) -> None:
        """Raises if another job has written that checkpoint since this one began."""
        run = self._context.run
        if snapshot and snapshot.progress.run == run:
            found_era: int | None = snapshot.progress.era - snapshot.progress.generation
        else:
            found_era = folder.found_era(run)
        if found_era is not None:
            folder.check_lineage(checkpoint, run, found_era)

    def _has_gone_back(self, resume_from: str) -> bool:
        """Returns whether the newest checkpoint already follows from that `--resume-from`."""
        folder = self._folder
        if folder is None:
            return False
        obeyed: str | None = self._from_rank_0(lambda: folder.resumed_from(self._stored))
        return obeyed == resume_from

    def _go_back(self, resume_from: str, load: Loader) -> Restored:
        """Loads the checkpoint that `--resume-from` names, and keeps it from being pruned."""
        folder = self._folder
        location = self._from_rank_0(
            lambda: str(checkpoint_dir.resolve_resume_from(resume_from, folder, self._stored))
        )
        path = storage_path(location)
        restored = load_checkpoint(self.ranks, path, load)
        if folder:
            self._from_rank_0(lambda: folder.keep(path))
        return replace(restored, is_chosen=True)

    def _from_rank_0(self, work: Callable[[], object]) -> Any:
        return self._context.from_rank_0("restore the state", work)


def on_all_ranks(ranks: RankSync, work: Callable[[], _T]) -> _T:
    """Returns this rank's own result of `work`. If that raises on any rank, this does on all."""
    results: list[_T] = []
    ranks.gather(lambda: results.append(work()))
    return results[0]


def load_snapshot(ranks: RankSync, snapshot: Snapshot, load: Loader) -> Restored:
    """Calls `load` with a snapshot that every rank has found."""
    log.debug("loading %s", snapshot.id)
    snapshot.share(ranks)
    load(snapshot, f"the snapshot of step {snapshot.progress.step}")
    return Restored(
        snapshot.progress, snapshot.frozen_keys, snapshot.world_size, snapshot=snapshot.id
    )


def load_checkpoint(ranks: RankSync, path: StoragePath, load: Loader) -> Restored:
    """Opens a checkpoint on every rank, and calls `load` with it."""
    log.debug("loading %s", path)
    with contextlib.ExitStack() as stack:

        def open_checkpoint() -> StoredCheckpoint:
            checkpoint = StoredCheckpoint(path)
            stack.callback(checkpoint.reader.close)
            return checkpoint

        stored = on_all_ranks(ranks, open_checkpoint)
        load(stored, str(path))
        return Restored(
            stored.progress, stored.frozen_keys, stored.world_size, checkpoint=str(path)
        )


def _is_at_least(snapshot: Snapshot | None, snapshot_id: SnapshotId) -> bool:
    return snapshot is not None and snapshot.id >= snapshot_id


def _check_seen_by_all(checkpoint: CheckpointId, seen: dict[int, list[CheckpointId]]) -> None:
    lacking = [rank for rank, listing in seen.items() if checkpoint not in listing]
    if lacking:
        holder = next(rank for rank in seen if rank not in lacking)
        raise CheckpointError(
            f"rank {holder} has {checkpoint.name} in its --checkpoint-dir, and rank {lacking[0]} "
            "has not. Copy it to every node, or name a folder that all nodes share."
        )
