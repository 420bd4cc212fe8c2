"""Finding the newest state that can be had, and loading it. All ranks do so together."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from elastic import membership
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.checkpoint.sync import RankSync
from elastic.errors import StateLostError
from elastic.formatting import listed
from elastic.net.rpc import LONG_CONNECT_TIMEOUT
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.metadata import NO_SNAPSHOT, Inventory, SnapshotId, TrainingProgress
from elastic.snapshot.persist import checkpoint_dir
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir, CheckpointId, StoredCheckpoint


@dataclass(frozen=True)
class Restored:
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
    def __init__(
        self,
        agreement: RankSync,
        memory: SnapshotCatalog,
        folder: CheckpointDir | None,
        generation: int,
        say: Callable[[str], None],
        resume_from: str | None,
        *,
        run: str | None = None,
        find_rescue: Callable[[], CheckpointDir | None] = lambda: None,
    ) -> None:
        """`run` is None at a job's first start, when it may resume from any run's checkpoint."""
        self._run = run
        self._find_rescue = find_rescue
        self._resume_from = resume_from
        self._agreement = agreement
        self._memory = memory
        self._folder = folder
        self._generation = generation
        self._say = say
        # Newest first, if storage has been looked at.
        self._stamps: list[CheckpointId] = []
        self._troubles: list[str] = []
        self.committed = memory.committed
        # Checkpoints in the folder that have not the names of a job's, if there are no others.
        self.strays: list[str] = []

    def restore(self, load: Callable[[Snapshot | StoredCheckpoint, str], None]) -> Restored | None:
        """Calls `load` with each source and its name, newest first, until one can be read."""
        memory = self._memory
        with contextlib.closing(memory):
            while True:
                try:
                    return self._attempt(load)
                except CheckpointError as error:
                    each = self._agreement.gather(lambda: memory.errors)
                    lost = {id: why for found in each for id, why in found.items()}
                    if not memory.forget(lost):
                        raise StateLostError(str(error)) from None
                    self._troubles = sorted(filter(None, lost.values()))

    def describe_loss(self, had_snapshot: bool) -> str | None:
        """For when memory has not served. None if it was never meant to."""
        name, step = self.committed
        if name == NO_SNAPSHOT and not had_snapshot:
            return None
        what = f"the state of step {step}" if name != NO_SNAPSHOT else "the state"
        why = f" (cannot read from {listed(self._troubles)})" * bool(self._troubles)
        return f"the nodes that are left do not hold all of {what}{why}"

    @property
    def newest_stored(self) -> tuple[int, int]:
        """The loop and step that it has, if storage has been looked at."""
        return self._stamps[0][1:3] if self._stamps else (0, 0)

    def era_for(self, run: str, restored: Restored | None) -> int:
        """Above that of any generation that may still be writing to the folder."""
        stored = self._stamps[0].era if self._stamps else 0
        found = restored and restored.progress
        if found and found.run == run and found.generation < self._generation:
            return max(found.era + self._generation - found.generation, stored + 1)
        return max(stored, found.era if found else 0) + self._generation

    def _attempt(self, load: Callable[[Snapshot | StoredCheckpoint, str], None]) -> Restored | None:
        memory = self._memory
        snapshot = self._newest_snapshot()
        is_latest = snapshot and snapshot.name >= SnapshotId(self._generation - 1, 0)
        if not is_latest and (holders := memory.unasked_holders()):
            found = self._from_rank_0(
                lambda: memory.fetch_inventories(holders, LONG_CONNECT_TIMEOUT)
            )
            memory.add(map(Inventory.read, found))
            snapshot = self._newest_snapshot() if found else snapshot
        if not (snapshot and snapshot.name >= memory.committed[0]) and memory.snapshot_ids:
            found = self._from_rank_0(
                lambda: memory.fetch_inventories(memory.absent_agents(), LONG_CONNECT_TIMEOUT)
            )
            memory.add(map(Inventory.read, found))
            snapshot = self._newest_snapshot() if found else snapshot
        self.committed = max(self.committed, memory.committed)

        # Storage may be slow, and is asked only if it could have something newer.
        newest = max(self.committed[0], SnapshotId(self._generation - 1, 0))
        is_current = snapshot is not None and snapshot.name >= newest
        if self._folder is None and not is_current:
            self._folder = self._find_rescue()
        wanted = self._resume_from
        folder = self._folder
        is_obeyed = not wanted or bool(snapshot and snapshot.progress.resumed_from == wanted)
        try:
            seen = self._look_into(folder) if folder and not (is_current and is_obeyed) else {}
        except CheckpointError as error:
            if snapshot is None or not is_obeyed:
                raise
            seen = {}
            self._say(f"going on from memory, with no look at the checkpoints: {error}")
        self._stamps = sorted({it for some in seen.values() for it in some}, reverse=True)
        if wanted and not is_obeyed:
            if not folder or self._from_rank_0(lambda: folder.resumed_from(self._stamps)) != wanted:
                return self._go_back(wanted, load)
            # What is in memory may be of the training that was given up.
            snapshot = None
            is_current = False
        if folder and not is_current:
            if not (self._stamps or snapshot):
                self.strays = self._from_rank_0(folder.strays)
            newer = [
                it for it in self._stamps if not snapshot or it > CheckpointId.of(snapshot.progress)
            ]
            damage = None
            for stamp in newer:
                if self._run:
                    self._from_rank_0(partial(self._check_lineage, folder, stamp, snapshot))
                try:
                    return load_checkpoint(self._agreement, folder.path_of(stamp), load)
                except CheckpointError as error:
                    if snapshot is None and not isinstance(error, DamagedError):
                        _check_seen_by_all(stamp, seen)
                        raise
                    damage = damage or error
                    self._say(f"passing over the checkpoint {folder.path_of(stamp)}: {error}")
            if damage and not snapshot:
                raise DamagedError(f"no checkpoint in {folder.root} is good. Of the last, {damage}")
        if snapshot is None:
            return None
        snapshot.share(self._agreement)
        load(snapshot, f"the snapshot of step {snapshot.progress.step}")
        return Restored(snapshot.progress, snapshot.frozen_keys, snapshot.world_size, snapshot.name)

    def _check_lineage(
        self, folder: CheckpointDir, stamp: CheckpointId, snapshot: Snapshot | None
    ) -> None:
        """Raises if another job has written that checkpoint since this one began."""
        assert self._run
        if snapshot and snapshot.progress.run == self._run:
            found_era: int | None = snapshot.progress.era - snapshot.progress.generation
        else:
            found_era = folder.found_era(self._run)
        if found_era is not None:
            folder.check_lineage(stamp, self._run, found_era)

    def _go_back(self, wanted: str, load: Callable[[StoredCheckpoint, str], None]) -> Restored:
        folder = self._folder
        origin = storage_path(
            self._from_rank_0(
                lambda: str(checkpoint_dir.resolve_resume_from(wanted, folder, self._stamps))
            )
        )
        restored = load_checkpoint(self._agreement, origin, load)
        if folder:
            self._from_rank_0(lambda: folder.keep(origin))
        return replace(restored, is_chosen=True)

    def _look_into(self, folder: CheckpointDir) -> dict[int, list[CheckpointId]]:
        """By each node's first rank, since a folder that is not shared may be empty on rank 0's."""
        rank = self._agreement.rank

        def look() -> list[CheckpointId] | None:
            if rank == 0 and not self._run:
                folder.check_writable()
            return (
                folder.checkpoints() if rank == 0 or membership.current().local_rank == 0 else None
            )

        found = enumerate(self._agreement.gather(look))
        return {
            rank: [CheckpointId(*it) for it in some] for rank, some in found if some is not None
        }

    def _newest_snapshot(self) -> Snapshot | None:
        """Every rank finds the same, and the round is for one that fails."""
        found: list[Snapshot | None] = []
        if self._memory.snapshot_ids:
            self._agreement.gather(lambda: found.append(self._memory.newest_whole()))
        return found[0] if found else None

    def _from_rank_0(self, work: Callable[[], object]) -> Any:
        return self._agreement.gather(lambda: work() if self._agreement.rank == 0 else None)[0]


def load_checkpoint(
    agreement: RankSync, origin: StoragePath, load: Callable[[StoredCheckpoint, str], None]
) -> Restored:
    """Opens it on every rank, and calls `load` with it and its name."""
    opened: list[StoredCheckpoint] = []
    try:
        agreement.gather(lambda: opened.append(StoredCheckpoint(origin)))
        found = opened[0]
        load(found, str(origin))
        return Restored(found.progress, found.frozen_keys, found.world_size, None, str(origin))
    finally:
        for stored in opened:
            stored.reader.close()


def _check_seen_by_all(stamp: CheckpointId, seen: dict[int, list[CheckpointId]]) -> None:
    if lacking := [rank for rank, stamps in seen.items() if stamp not in stamps]:
        holder = next(rank for rank in seen if rank not in lacking)
        raise CheckpointError(
            f"rank {holder} has {stamp.name} in its --checkpoint-dir, and rank {lacking[0]} has "
            "not. Copy it to every node, or name a folder that all nodes share."
        )
