"""Checkpoints that the workers write themselves, where there are no snapshots to write from.

All ranks call each of these functions together.
"""

import logging
import shlex
from collections.abc import Iterator
from dataclasses import replace

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.saving import Extras, SaveOperation
from elastic.checkpoint.state.entries import Entries
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import StoragePath
from elastic.checkpoint.writer import StagedCheckpoint
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.runtime.recovery.state.rng import RngState
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.client import frozen
from elastic.snapshot.client.frozen import FrozenWeights
from elastic.snapshot.client.replicas import Replicas, from_first_rank
from elastic.snapshot.metadata import TrainingProgress
from elastic.snapshot.persist import rescue_folders, run_files
from elastic.snapshot.persist.checkpoint_dir import (
    CheckpointDir,
    generators_slot,
    job_field,
    marks_of,
)

log = logging.getLogger(__name__)

# In seconds.
_OUTAGE_TIMEOUT = 30.0
_COPY_BYTES = 16 << 20
_ACTION = "save a checkpoint"


def inspect_state(context: RecoveryContext, state: object) -> tuple[FlatState, list[Key] | None]:
    """Walks the state. If any rank's has NaN or inf, it also returns which of this rank's have."""
    found: list[tuple[FlatState, list[Key]]] = []

    def inspect() -> tuple[bool, bool]:
        flat = FlatState(state, context.rank, context.size)
        has_gradients = this_extra_state().add_to(flat)
        not_finite = context.finite_checker.not_finite(flat)
        found.append((flat, not_finite))
        return bool(not_finite), has_gradients

    is_not_finite, has_gradients = zip(*context.rank_sync(_ACTION).gather(inspect), strict=True)
    flat, not_finite = found[0]
    if any(is_not_finite):
        return flat, not_finite
    if any(has_gradients):
        this_extra_state().add_pending_gradients(flat, context.rank_sync(_ACTION))
    return flat, None


def name_frozen(
    context: RecoveryContext, flat: FlatState, weights: FrozenWeights, progress: TrainingProgress
) -> TrainingProgress:
    """Returns the progress with the name of the frozen weights, a new one if they changed."""
    each = context.rank_sync(_ACTION).gather(
        lambda: (bool(flat.frozen), weights.have_changed(flat, hash_all=True))
    )
    has_frozen, has_changed = zip(*each, strict=True)
    if any(has_changed):
        weights.rename(flat, any(has_frozen), progress)
    return progress._replace(frozen=weights.name)


def save(
    context: RecoveryContext,
    folder: CheckpointDir,
    *,
    flat: FlatState,
    progress: TrainingProgress,
    outlasts_outage: bool,
    rescues: bool,
) -> bool:
    """Writes a checkpoint. Returns False if the folder has that state already, or a later one.

    If it fails and `rescues`, it writes to a rescue folder before it raises.
    """
    if outlasts_outage:
        context.from_rank_0(_ACTION, lambda: folder.wait_until_writable(_OUTAGE_TIMEOUT))
    try:
        return _write_checkpoint(context, folder, flat=flat, progress=progress)
    except CheckpointError:
        if rescues:
            _write_rescue(context, flat, progress)
        raise


def _write_checkpoint(
    context: RecoveryContext, folder: CheckpointDir, *, flat: FlatState, progress: TrainingProgress
) -> bool:
    generators = RngState(context.device).dump()

    def look() -> tuple[bool, bool, list[str]]:
        marks = folder.marks_for(progress) if folder is context.folder else marks_of(progress)
        return folder.lacks(progress), folder.lacks_frozen(progress), marks

    is_lacking, lacks_frozen, marks = context.from_rank_0(_ACTION, look)
    if not is_lacking:
        return False
    if lacks_frozen:
        weights = frozen.state_of(flat)
        SaveOperation(weights, folder.frozen_of(progress), context.byte_gather).finish()
    checkpoint_id = CheckpointId.of(progress)
    path = folder.path_of(checkpoint_id)
    slots = generators_slot(generators)

    def compare(table: Entries, assumed: list[Key]) -> None:
        replicas = Replicas(table, assumed, context.rank)
        keys = context.replica_check.compare(flat, replicas, hash_all=True)
        table.update(from_first_rank(table, keys))

    extras = Extras(job_field(progress), slots, progress.frozen, flat.frozen, marks)
    replacements = context.replica_check.values.compare(flat)
    extras = extras._replace(state=flat.extra, compare=compare, replacements=replacements)
    SaveOperation(flat.state, path, context.byte_gather, extras=extras).finish()
    if context.rank == 0:
        if context.agent:
            context.agent.report_checkpoint(progress.step, str(path))
        # A rescue is only ever its newest state.
        keep = context.config.keep if folder is context.folder else 1
        try:
            folder.prune(checkpoint_id, keep)
        except (CheckpointError, OSError) as error:
            log.debug("cannot prune %s for now: %s", folder.root, error)
    return True


def find_rescue(context: RecoveryContext) -> CheckpointDir | None:
    """Returns the folder of this run's rescue, if rank 0 sees one."""
    if not context.had_snapshot:
        return None
    found = context.from_rank_0(
        "restore the state", lambda: rescue_folders.holding_a_rescue(context.rescue_folders)
    )
    return CheckpointDir(found[0]) if found else None


def open_rescue_folders(context: RecoveryContext, state_bytes: int) -> Iterator[CheckpointDir]:
    """Makes one folder after another that the state fits and all ranks see."""
    ranks = context.rank_sync(_ACTION)

    def make(path: str) -> bool:
        try:
            rescue_folders.check_room(path, state_bytes)
            rescue_folders.create(path, _run_id_of(context))
        except OSError as error:
            log.debug("no rescue in %s: %s", path, error)
            return False
        return True

    def is_usable(path: str) -> bool:
        if not any(ranks.gather(lambda: context.rank == 0 and make(path))):
            return False
        if all(ranks.gather(lambda: rescue_folders.is_marked(path))):
            return True
        if context.rank == 0:
            rescue_folders.remove_drafts(path)
        return False

    return map(CheckpointDir, filter(is_usable, context.rescue_folders))


def _run_id_of(context: RecoveryContext) -> str:
    if context.agent:
        return context.agent.run_identity().run_id
    try:
        return (context.folder and run_files.read_run_id(context.folder.root)) or context.run
    except CheckpointError as error:
        log.debug("the rescue gets a new run id: %s", error)
        return context.run


def _write_rescue(context: RecoveryContext, flat: FlatState, progress: TrainingProgress) -> None:
    """Rescues the last state, which --checkpoint-dir has refused."""
    for folder in open_rescue_folders(context, state_bytes=0):
        try:
            _write_checkpoint(context, folder, flat=flat, progress=progress)
        except CheckpointError as error:
            context.say(f"no rescue checkpoint could be written in {folder.root}: {error}")
            if context.rank == 0:
                rescue_folders.remove_drafts(folder.root.path)
            continue
        # A launcher says so itself, when it exits.
        if not context.agent:
            context.say(
                f"the state of step {progress.step} is in a rescue checkpoint in {folder.root}. "
                f"To resume, run again with ELASTIC_CHECKPOINT_DIR={shlex.quote(folder.root.path)}"
            )
        _bring_boundaries(context, progress, folder)
        return


def _bring_boundaries(
    context: RecoveryContext, progress: TrainingProgress, target: CheckpointDir
) -> None:
    """Copies the earlier checkpoints that a launch needs to resume from that one."""

    def bring(source: CheckpointDir) -> None:
        for boundary in progress.kept_boundaries:
            assert boundary.checkpoint
            try:
                _copy(source.root / boundary.checkpoint, target.root / boundary.checkpoint)
            except (CheckpointError, OSError) as error:
                log.warning("The rescue checkpoint lacks %s: %s", boundary.checkpoint, error)

    source = context.folder
    if source:
        # The others wait, since torchrun kills every worker once one has failed.
        context.from_rank_0(_ACTION, lambda: bring(source))


def _copy(source: StoragePath, target: StoragePath) -> None:
    """Copies a checkpoint to a local folder, with the frozen weights that it refers to."""
    if (target / index.NAME).exists():
        return
    found = index.read_index(source)
    if found.frozen:
        _copy(
            source.parent / index.FROZEN / found.frozen, target.parent / index.FROZEN / found.frozen
        )
    staged = StagedCheckpoint.begin(target)
    staged.prepare()
    buffer = memoryview(bytearray(_COPY_BYTES))
    files = {}
    try:
        for rank, (name, digest) in found.files.items():
            copy = staged.file_of(rank)
            files[rank] = copy.name, digest
            with (source / name).reading() as read_at, copy.writing() as write:
                for offset in range(0, (source / name).size(), len(buffer)):
                    write(buffer[: read_at(buffer, offset)])
    except BaseException:
        staged.discard()
        raise
    staged.commit(replace(found, files=files))
