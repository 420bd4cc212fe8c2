"""The process in which an agent writes a checkpoint from a snapshot.

One agent's writer leads: it has every other agent write its own ranks' files, writes whichever
they have not, and commits. Its stdin is a channel to its agent, for the task and the result.
"""

import contextlib
import ctypes
import dataclasses
import logging
import os
import signal
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from elastic import descriptors, logs
from elastic.checkpoint import save_plan
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.entries import Entries, TensorEntry
from elastic.checkpoint.storage import filesystem
from elastic.checkpoint.storage.index import Index
from elastic.checkpoint.storage.safetensors import FileDigest
from elastic.checkpoint.writer import StagedCheckpoint, summed
from elastic.concurrency.threads import in_thread
from elastic.net.rpc import (
    LONG_CONNECT_TIMEOUT,
    SHORT_CONNECT_TIMEOUT,
    RpcConnection,
    describe_failure,
)
from elastic.net.security import Security
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.client.placement import layout_of
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.metadata import NO_SNAPSHOT, Inventory, TrainingProgress
from elastic.snapshot.persist import rescue
from elastic.snapshot.persist.checkpoint_dir import (
    CheckpointDir,
    generators_slot,
    job_field,
    marks_of,
)
from elastic.snapshot.protocol.channel import Channel, expect
from elastic.snapshot.protocol.messages import (
    CheckpointWritten,
    GetInventory,
    Heartbeat,
    RankFile,
    RescueTerms,
    WriterResult,
    WriterTask,
    WriteShare,
)

# By name, since this runs as `__main__`.
log = logging.getLogger("elastic.snapshot.persist.writer")

_MOST_FILES_AT_ONCE = 4
_MOST_AGENTS_AT_ONCE = 1024
# In seconds, for a folder that is out of order when a loop ends. The agent tries once more.
_LAST_SAVE_TIMEOUT = 5.0
_HEARTBEAT_INTERVAL = 0.2
_PR_SET_PDEATHSIG = 1
_PRIVATE_UMASK = 0o077

_T = TypeVar("_T")


class _RankFileWriter:
    """Writes ranks' files of one checkpoint, from a snapshot."""

    def __init__(self, snapshot: Snapshot, staged: StagedCheckpoint) -> None:
        self._snapshot = snapshot
        self._staged = staged
        self._tensors = snapshot.tensors
        # With no plain values, which other nodes hold and only the index needs.
        self.entries: Entries = {
            key: dataclasses.replace(entry, layout=summed(layout_of(entry)))
            for key, entry in snapshot.plan.entries.items()
            if isinstance(entry, TensorEntry)
        }
        save_plan.assign_writers(self.entries)

    def write(self, ranks: Sequence[int]) -> list[RankFile]:
        """Returns the files of those ranks that have anything to write."""
        with ThreadPoolExecutor(_MOST_FILES_AT_ONCE) as pool:
            return [file for file in pool.map(self._write_one, ranks) if file]

    def agents_with_terms(self) -> dict[int, set[str]]:
        """Returns, for each rank whose file has a partial sum, the agents that have its terms."""
        # Tensors that lie alike and have the same writers need the same agents.
        examples = {}
        for key, entry in self._snapshot.plan.tensors.items():
            stored = self.entries[key]
            if layout_of(entry).partial and isinstance(stored, TensorEntry):
                examples[entry.layout, entry.is_buffer, stored.written.grid] = entry
        agents: dict[int, set[str]] = defaultdict(set)
        for (_, _, writers), entry in examples.items():
            for rank in writers.ranks:
                agents[rank] |= self._snapshot.agents_with_terms(entry, rank)
        return agents

    def _write_one(self, rank: int) -> RankFile | None:
        # An agent that was lost while it wrote may have left half of it.
        self._staged.file_of(rank).remove()
        digest = self._staged.write_rank_file(
            rank,
            self.entries,
            lambda key, shard: self._tensors[key].chunks(shard),
            extra=generators_slot(self._snapshot.generators(rank) or None),
        )
        return RankFile(rank, digest.size, digest.checksum) if digest else None


class CheckpointWriter:
    """Carries out one task. Methods raise `CheckpointError` and `OSError`."""

    def __init__(self, task: WriterTask, catalog: SnapshotCatalog) -> None:
        self._task = task
        self._catalog = catalog
        self._security = Security.load(task.security)

    def run(self) -> WriterResult:
        folder = CheckpointDir(self._task.directory)
        if self._task.share:
            return self._write_share(self._task.share, folder)
        if self._task.rescue:
            return self._rescue(self._task.rescue)
        return WriterResult(written=self._save(folder))

    # Leading

    def find_snapshot(self, folder: CheckpointDir) -> Snapshot | None:
        """Returns the newest whole snapshot up to the task's.

        Returns None if there is none, but the job has gone on or storage has it.
        """
        catalog = self._catalog
        wanted = self._task.snapshot
        own_parts = [
            part
            for part in catalog.inventories[catalog.own_id].parts
            if part.snapshot <= wanted and part.is_resumable
        ]
        own_parts.sort(key=lambda part: part.snapshot)
        for timeout in (SHORT_CONNECT_TIMEOUT, LONG_CONNECT_TIMEOUT):
            self._ask_absent_agents(timeout)
            snapshot = catalog.newest_whole(at_most=wanted)
            if snapshot:
                return snapshot
            if not own_parts:
                return None
            progress = own_parts[-1].progress
            committed, _ = catalog.committed
            # No later checkpoint is sure to make up for one that was requested.
            has_gone_on = committed > wanted and not progress.save_request
            if has_gone_on or not folder.lacks(progress):
                return None
        raise CheckpointError("the nodes that are left do not hold all of the state.")

    def write_files(self, staged: StagedCheckpoint, snapshot: Snapshot) -> Index:
        """Has every rank's file written, by its own agent if that can. Returns their index."""
        own_id = self._catalog.own_id
        writer = _RankFileWriter(snapshot, staged)
        table = snapshot.entries | writer.entries
        ranks_by_agent: dict[str, list[int]] = {}
        for rank in range(snapshot.world_size):
            ranks_by_agent.setdefault(snapshot.agent_of(rank) or own_id, []).append(rank)
        own_ranks = ranks_by_agent.pop(own_id, [])
        shares = self._shares(
            staged, snapshot, ranks_by_agent=ranks_by_agent, terms_at=writer.agents_with_terms()
        )

        try:
            staged.prepare()
            if shares:
                staged.show_to_other_nodes()
            descriptors.make_room_for(len(shares))
            unwritten: list[int] = []
            with ThreadPoolExecutor(_MOST_AGENTS_AT_ONCE) as pool:
                results = pool.map(self._request_share, shares.keys(), shares.values())
                files = writer.write(own_ranks)
                for share, result in zip(shares.values(), results, strict=True):
                    if result.error is None:
                        files += result.files
                    else:
                        log.debug("writing ranks %s here: %s", share.ranks, result.error)
                        unwritten += share.ranks
            files += writer.write(unwritten)
        except BaseException:
            staged.discard()
            raise
        digests = {file.rank: FileDigest(file.size, file.checksum) for file in files}
        return staged.index_of(digests, table, snapshot.world_size)

    def _save(self, folder: CheckpointDir) -> CheckpointWritten | None:
        """Writes the checkpoint, unless the folder has no need of it."""
        return self._retry_without_lost(partial(self._try_to_save, folder))

    def _try_to_save(self, folder: CheckpointDir) -> CheckpointWritten | None:
        snapshot = self.find_snapshot(folder)
        if snapshot is None:
            log.debug("no checkpoint, since %s is gone and not needed", self._task.snapshot)
            return None
        progress = snapshot.progress
        if progress.finish and not self._task.rescue:
            folder.wait_until_writable(_LAST_SAVE_TIMEOUT)
        if not folder.lacks(progress):
            log.debug("%s has step %d already, or a later one", folder.root, progress.step)
            return None

        staged, index = self._stage(snapshot, folder)
        try:
            # A later generation may have written meanwhile.
            is_still_lacking = folder.lacks(progress)
            marks = marks_of(progress) if self._task.rescue else folder.marks_for(progress)
        except BaseException:
            staged.discard()
            raise
        if not is_still_lacking:
            staged.discard()
            return None
        # When a job falls apart, several nodes may each save what they can reach.
        staged.commit(index, marks, may_have_rival=True)

        try:
            # Afterwards, since a node that is leaving may have time for only one checkpoint.
            self._write_boundaries(progress, folder)
            folder.prune(CheckpointId.of(progress), self._task.keep)
        except (CheckpointError, OSError) as error:
            log.debug("cannot write the boundaries, or prune: %s", error)
        return CheckpointWritten(progress.step, str(staged.target))

    def _write_boundaries(self, progress: TrainingProgress, folder: CheckpointDir) -> None:
        """Writes the earlier states that a launch needs to resume from that one."""
        stored = {checkpoint.name for checkpoint in folder.checkpoints()}
        for boundary in progress.kept_boundaries:
            if boundary.checkpoint in stored or boundary.snapshot is None:
                continue
            snapshot = self._catalog.whole(boundary.snapshot)
            if snapshot:
                staged, index = self._stage(snapshot, folder)
                staged.commit(index, marks_of(snapshot.progress), may_have_rival=True)

    def _stage(self, snapshot: Snapshot, folder: CheckpointDir) -> tuple[StagedCheckpoint, Index]:
        """Writes all of a checkpoint but its index, and its frozen weights if those are missing."""
        progress = snapshot.progress
        if snapshot.base and folder.lacks_frozen(progress):
            frozen = StagedCheckpoint.begin(folder.frozen_of(progress))
            frozen.commit(self.write_files(frozen, snapshot.base), may_have_rival=True)
        staged = StagedCheckpoint.begin(folder.path_of(CheckpointId.of(progress)))
        index = self.write_files(staged, snapshot)
        return staged, dataclasses.replace(index, job=job_field(progress), frozen=progress.frozen)

    def _shares(
        self,
        staged: StagedCheckpoint,
        snapshot: Snapshot,
        *,
        ranks_by_agent: dict[str, list[int]],
        terms_at: dict[int, set[str]],
    ) -> dict[str, WriteShare]:
        """Returns the request for each agent, with only the inventories that it needs."""
        inventories = {}
        for agent_id, inventory in self._catalog.inventories.items():
            parts = [part for part in inventory.parts if part.snapshot == snapshot.id]
            inventories[agent_id] = inventory._replace(parts=parts)
        shares = {}
        for agent_id, ranks in ranks_by_agent.items():
            if snapshot.has_whole_node(agent_id, ranks):
                needed = {agent_id}.union(*(terms_at.get(rank, ()) for rank in ranks))
            else:
                needed = set(inventories)
            shares[agent_id] = WriteShare(
                snapshot=snapshot.id,
                ranks=ranks,
                target=str(staged.target),
                token=staged.token,
                is_staged=staged.staged,
                inventories=[inventories[other] for other in sorted(needed)],
            )
        return shares

    def _request_share(self, agent_id: str, share: WriteShare) -> WriterResult:
        agent = self._catalog.inventories[agent_id].agent
        try:
            with contextlib.closing(Channel.to_peer(agent, self._security)) as channel:
                # That agent gives up on its own writer, should its storage hang.
                return channel.call(share, WriterResult, on_heartbeat=filesystem.note_progress)
        except OSError as error:
            return WriterResult(error=describe_failure(agent, error))

    def _ask_absent_agents(self, timeout: float) -> None:
        absent = self._catalog.absent_agents(at_most=self._task.snapshot)
        self._catalog.add(self._catalog.fetch_inventories(absent, timeout))

    def _retry_without_lost(self, work: Callable[[], _T]) -> _T:
        """Runs `work` again for as long as it fails on a part that can be left out."""
        while True:
            try:
                return work()
            except CheckpointError:
                # Another node may have a copy of what the lost one had.
                if not self._catalog.forget(self._catalog.errors):
                    raise

    # The other tasks

    def _write_share(self, share: WriteShare, folder: CheckpointDir) -> WriterResult:
        self._catalog.add(share.inventories)
        snapshot = Snapshot(self._catalog, share.snapshot)
        if snapshot.is_base:
            target = folder.frozen_of(snapshot.progress)
        else:
            target = folder.path_of(CheckpointId.of(snapshot.progress))
        staged = StagedCheckpoint(target, share.token, share.is_staged)
        # Without a folder in common the leader writes it all, so that one node has it whole.
        if not staged.is_shared():
            return WriterResult(error=f"{folder.root} is not shared")
        return WriterResult(files=_RankFileWriter(snapshot, staged).write(share.ranks))

    def _rescue(self, terms: RescueTerms) -> WriterResult:
        catalog = self._catalog
        wanted = self._task.snapshot
        self._ask_absent_agents(SHORT_CONNECT_TIMEOUT)
        survives = partial(rescue.survives_without_leavers, catalog, wanted)
        if not terms.is_over and self._retry_without_lost(survives):
            inventories = catalog.inventories.values()
            leaving = [inventory.agent.id for inventory in inventories if inventory.is_leaving]
            return WriterResult(is_rescue_needless=True, leaving_agents=leaving)

        folders = rescue.used_first(terms.folders)
        first_folder = CheckpointDir(folders[0])
        snapshot = self._retry_without_lost(partial(self.find_snapshot, first_folder))
        if snapshot is None:
            return WriterResult(written=rescue.newest_in(first_folder))
        # So that those who have not answered are not waited for again.
        silent = catalog.absent_agents(at_most=wanted)
        catalog.add(Inventory(agent, [], NO_SNAPSHOT, 0) for agent in silent)
        return rescue.write(snapshot, catalog, terms._replace(folders=folders), save=self._save)


class _HeartbeatSender:
    """Sends a heartbeat now and then, by which the agent tells slow storage from a hang."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._next_at = 0.0

    def on_progress(self) -> None:
        now = time.monotonic()
        if now >= self._next_at:
            self._next_at = now + _HEARTBEAT_INTERVAL
            self._channel.send(Heartbeat())


def _own_catalog(task: WriterTask) -> SnapshotCatalog:
    """Returns a catalog that knows only of this node's parts."""
    with contextlib.closing(Channel.to_agent(task.agent_socket)) as channel:
        own = channel.call(GetInventory(), Inventory)
    return SnapshotCatalog(task.agent_socket, own.agent.id, Security.load(task.security), [own])


def _exit_with_agent(channel: Channel) -> None:
    # The agent sends nothing after the task, so this returns only when it has gone.
    with contextlib.suppress(OSError):
        channel.receive()
    os._exit(1)


def main() -> None:
    """Carries out the task that the agent sends, and sends the result."""
    # `_exit_with_agent` cannot run while this process is stopped, or a call holds the interpreter.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    logs.configure()
    agent = Channel(RpcConnection(socket.socket(fileno=sys.stdin.fileno())))
    filesystem.watch_progress(_HeartbeatSender(agent).on_progress)
    task = expect(agent.receive(), WriterTask)
    in_thread(_exit_with_agent, agent)
    if task.is_private:
        os.umask(_PRIVATE_UMASK)
    try:
        result = CheckpointWriter(task, _own_catalog(task)).run()
    except (CheckpointError, OSError) as error:
        result = WriterResult(error=str(error))
    agent.send(result)


if __name__ == "__main__":
    main()
