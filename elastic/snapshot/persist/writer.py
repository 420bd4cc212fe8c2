"""The process in which an agent writes a checkpoint from a snapshot.

One agent's leads: it has every other write its own ranks' files, writes whichever they have not,
and commits. Its order comes as a line of JSON, and its result leaves as one.
"""

import contextlib
import ctypes
import dataclasses
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from elastic import descriptors
from elastic.checkpoint import save_plan
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.entries import Entries, TensorEntry
from elastic.checkpoint.storage import filesystem
from elastic.checkpoint.storage.index import Index
from elastic.checkpoint.storage.safetensors import FileDigest
from elastic.checkpoint.writer import StagedCheckpoint, summed
from elastic.net.rpc import (
    LONG_CONNECT_TIMEOUT,
    SHORT_CONNECT_TIMEOUT,
    Message,
    dial_agent,
    dial_peer,
)
from elastic.net.security import Security
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.client.placement import layout_of
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.metadata import NO_SNAPSHOT, Inventory, SnapshotId, TrainingProgress
from elastic.snapshot.persist import rescue
from elastic.snapshot.persist.checkpoint_dir import (
    CheckpointDir,
    generators_slot,
    job_field,
    marks_of,
)

_MOST_FILES_AT_ONCE = 4
_MOST_HELPERS_AT_ONCE = 1024
# In seconds, for a folder that is out of order when a loop ends. The agent tries once more.
_LAST_PATIENCE = 5.0
_PROGRESS_INTERVAL = 0.2
_PR_SET_PDEATHSIG = 1

_T = TypeVar("_T")


class _CheckpointWriter:
    def __init__(self, snapshot: Snapshot, draft: StagedCheckpoint) -> None:
        self._snapshot = snapshot
        self._draft = draft
        # With no plain values, which other nodes hold and only the index needs.
        self.records: Entries = {}
        for key, record in snapshot.plan.entries.items():
            if isinstance(record, TensorEntry):
                self.records[key] = dataclasses.replace(record, layout=summed(layout_of(record)))
        save_plan.assign_writers(self.records)
        self._tensors = snapshot.tensors

    def write(self, ranks: list[int]) -> dict[int, FileDigest]:
        with ThreadPoolExecutor(_MOST_FILES_AT_ONCE) as pool:
            return {
                r: seal for r, seal in zip(ranks, pool.map(self._one, ranks), strict=True) if seal
            }

    def _one(self, rank: int) -> FileDigest | None:
        # An agent that was lost while it wrote may have left half of it.
        self._draft.file_of(rank).remove()
        return self._draft.write_rank_file(
            rank,
            self.records,
            lambda key, shard: self._tensors[key].chunks(shard),
            extra=generators_slot(self._snapshot.generators(rank) or None),
        )


def _find(name: SnapshotId, memory: SnapshotCatalog, folder: CheckpointDir) -> Snapshot | None:
    """The newest whole one up to that. None if the job has gone on, or storage has it."""
    own = [
        label
        for label in memory.inventories[memory.own].parts
        if label.snapshot <= name and label.is_resumable
    ]
    own.sort(key=lambda label: label.snapshot)
    for patience in (SHORT_CONNECT_TIMEOUT, LONG_CONNECT_TIMEOUT):
        memory.add(memory.fetch_inventories(memory.absent_agents(at_most=name), patience))
        if snapshot := memory.newest_whole(at_most=name):
            return snapshot
        # No later checkpoint is sure to make up for one that was wished for.
        has_gone_on = memory.committed[0] > name and not (own and own[-1].progress.save_request)
        if has_gone_on or not (own and folder.lacks(own[-1].progress)):
            return None
    raise CheckpointError("the nodes that are left do not hold all of the state.")


def _lead(
    order: Message, memory: SnapshotCatalog, folder: CheckpointDir, security: Security
) -> Message:
    snapshot = _find(SnapshotId(*order["name"]), memory, folder)
    if snapshot and snapshot.progress.finish and "rescue" not in order:
        folder.wait_until_writable(_LAST_PATIENCE)
    if snapshot is None or not folder.lacks(snapshot.progress):
        return {}
    progress = snapshot.progress
    stamp = CheckpointId.of(progress)
    draft, filled = _draft(snapshot, memory, folder, security)
    try:
        is_lacking = folder.lacks(progress)
        marks = marks_of(progress) if "rescue" in order else folder.marks_for(progress)
    except BaseException:
        draft.discard()
        raise
    if not is_lacking:
        draft.discard()
        return {}
    draft.commit(filled, marks)
    with contextlib.suppress(CheckpointError, OSError):
        # Afterwards, since a node that is leaving may have time for only one checkpoint.
        _write_boundaries(progress, memory, folder, security)
        folder.prune(stamp, order["keep"])
    return {"step": stamp.step, "path": str(draft.target)}


def _write_boundaries(
    progress: TrainingProgress, memory: SnapshotCatalog, folder: CheckpointDir, security: Security
) -> None:
    """A launch that resumes from a checkpoint needs those that it refers to."""
    stored = {stamp.name for stamp in folder.checkpoints()}
    for boundary in progress.kept_boundaries:
        if boundary.checkpoint in stored or boundary.snapshot is None:
            continue
        if snapshot := memory.whole(boundary.snapshot):
            draft, filled = _draft(snapshot, memory, folder, security)
            draft.commit(filled, marks_of(snapshot.progress))


def _draft(
    snapshot: Snapshot, memory: SnapshotCatalog, folder: CheckpointDir, security: Security
) -> tuple[StagedCheckpoint, Index]:
    """Writes all of a checkpoint but its index, and its frozen weights if they are not there."""
    progress = snapshot.progress
    if snapshot.base and folder.lacks_frozen(progress):
        draft = StagedCheckpoint.begin(folder.frozen_of(progress))
        draft.commit(_fill(draft, snapshot.base, memory, security))
    draft = StagedCheckpoint.begin(folder.path_of(CheckpointId.of(progress)))
    filled = _fill(draft, snapshot, memory, security)
    return draft, dataclasses.replace(filled, job=job_field(progress), frozen=progress.frozen)


def _fill(
    draft: StagedCheckpoint, snapshot: Snapshot, memory: SnapshotCatalog, security: Security
) -> Index:
    writing = _CheckpointWriter(snapshot, draft)
    shares = dict[str, list[int]]()
    for rank in range(snapshot.world_size):
        shares.setdefault(snapshot.agent_of(rank) or memory.own, []).append(rank)
    table = snapshot.entries | writing.records
    known = {}
    for agent, inventory in memory.inventories.items():
        labels = [label for label in inventory.parts if label.snapshot == snapshot.name]
        known[agent] = inventory._replace(parts=labels)
    task = {
        "name": snapshot.name,
        "draft": (draft.token, draft.staged),
        "target": str(draft.target),
    }

    def ask(agent: str) -> dict[int, FileDigest] | None:
        contact = memory.inventories[agent].agent
        ranks = shares[agent]
        needed = [known[agent]] if snapshot.is_self_sufficient(agent, ranks) else [*known.values()]
        with contextlib.suppress(OSError), contextlib.closing(dial_peer(contact, security)) as line:
            line.tell("write", ranks=ranks, inventories=needed, **task)
            # That agent gives up on its own scribe, should its storage hang.
            seals = line.outlast(filesystem.note_progress)["seals"]
            return {rank: FileDigest(*seal) for rank, seal in seals}
        return None

    try:
        draft.prepare()
        left = shares.pop(memory.own, [])
        descriptors.make_room_for(len(shares))
        with ThreadPoolExecutor(_MOST_HELPERS_AT_ONCE) as pool:
            answers = pool.map(ask, shares)
            seals = writing.write(left)
            left = []
            for ranks, answer in zip(shares.values(), answers, strict=True):
                seals |= answer or {}
                left += ranks if answer is None else []
        seals |= writing.write(left)
    except BaseException:
        draft.discard()
        raise
    return draft.index_of(seals, table, snapshot.world_size)


def _help(order: Message, memory: SnapshotCatalog, folder: CheckpointDir) -> Message:
    memory.add(map(Inventory.read, order["inventories"]))
    snapshot = Snapshot(memory, SnapshotId(*order["name"]))
    progress = snapshot.progress
    target = (
        folder.frozen_of(progress)
        if snapshot.is_base
        else folder.path_of(CheckpointId.of(progress))
    )
    draft = StagedCheckpoint(target, *order["draft"])
    # Without a folder in common the leader writes it all, so that one node has it whole.
    if draft.folder.is_local and not draft.folder.is_folder():
        return {"error": f"{folder.root} is not shared"}
    return {"seals": list(_CheckpointWriter(snapshot, draft).write(order["ranks"]).items())}


def _rescue(order: Message, memory: SnapshotCatalog, security: Security) -> Message:
    name = SnapshotId(*order["name"])
    terms = order["rescue"]
    memory.add(memory.fetch_inventories(memory.absent_agents(at_most=name), SHORT_CONNECT_TIMEOUT))
    is_safe = partial(rescue.survives_without_leavers, memory, name)
    if not terms["is_over"] and _with_what_is_left(memory, is_safe):
        return {"spared": [agent for agent, it in memory.inventories.items() if it.is_leaving]}
    folders = rescue.used_first(terms["folders"])
    snapshot = _with_what_is_left(memory, lambda: _find(name, memory, CheckpointDir(folders[0])))
    if snapshot is None:
        return rescue.describe(folders[0])
    # So that those who have not answered are not waited for again.
    memory.add(
        Inventory(contact, [], NO_SNAPSHOT, 0) for contact in memory.absent_agents(at_most=name)
    )
    return rescue.write(
        snapshot,
        memory=memory,
        folders=folders,
        time_left=terms["time_left"],
        run_id=terms["run_id"],
        write_to=lambda folder: _with_what_is_left(
            memory, lambda: _lead(order, memory, folder, security)
        ),
    )


def _carry_out(order: Message) -> Message:
    security = Security.load(order["security"].encode())
    folder = CheckpointDir(order["directory"])
    with contextlib.closing(dial_agent(order["agent"])) as line:
        own = Inventory.read(line.ask("list")["inventory"])
    memory = SnapshotCatalog(order["agent"], own.agent.id, security, [own])
    if "ranks" in order:
        return _help(order, memory, folder)
    if "rescue" in order:
        return _rescue(order, memory, security)
    return _with_what_is_left(memory, lambda: _lead(order, memory, folder, security))


def _with_what_is_left(memory: SnapshotCatalog, work: Callable[[], _T]) -> _T:
    while True:
        try:
            return work()
        except CheckpointError:
            # Another node may have a copy of what the lost one had.
            if not memory.forget(memory.errors):
                raise


def _end_with_agent() -> None:
    os.read(0, 1)
    os._exit(1)


class _ProgressReporter:
    """Prints an empty line now and then, by which the agent tells slow storage from a hang."""

    def __init__(self) -> None:
        self._next = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) >= self._next:
            self._next = now + _PROGRESS_INTERVAL
            os.write(1, b"\n")


def main() -> None:
    # `_end_with_agent` cannot run while this process is stopped, or a call holds the interpreter.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    filesystem.watch_progress(_ProgressReporter())
    order: Any = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_agent, daemon=True).start()
    if order.get("is_private"):
        os.umask(0o077)
    try:
        result = _carry_out(order)
    except (CheckpointError, OSError) as error:
        result = {"error": str(error)}
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
