"""A checkpoint that the workers write themselves, where there are no snapshots to write it from."""

import contextlib
import logging
import shlex
from collections.abc import Iterator

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.saving import Extras, SaveOperation
from elastic.checkpoint.state.entries import Entries
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import StoragePath
from elastic.checkpoint.writer import StagedCheckpoint
from elastic.runtime.recovery.context import RecoveryContext
from elastic.snapshot.client import frozen
from elastic.snapshot.client.replicas import Replicas, from_first_rank
from elastic.snapshot.metadata import TrainingProgress
from elastic.snapshot.persist import rescue_folders, run_files
from elastic.snapshot.persist.checkpoint_dir import (
    CheckpointDir,
    CheckpointId,
    generators_slot,
    job_field,
    marks_of,
)

log = logging.getLogger("elastic")

# In seconds.
_PATIENCE = 30.0
_COPY_BYTES = 16 << 20


def await_folder(team: RecoveryContext, folder: CheckpointDir) -> None:
    """Outwaits a short outage, before a checkpoint that no later one would make up for."""
    team.from_rank_0("save a checkpoint", lambda: folder.wait_until_writable(_PATIENCE))


def write_checkpoint(
    team: RecoveryContext,
    folder: CheckpointDir,
    glance: FlatState,
    progress: TrainingProgress,
    generators: bytes,
) -> bool:
    """Every rank calls it. Returns whether it was needed."""

    def look() -> tuple[bool, bool]:
        return folder.lacks(progress), folder.lacks_frozen(progress)

    is_lacking, lacks_frozen = team.from_rank_0("save a checkpoint", look)
    if not is_lacking:
        return False
    if lacks_frozen:
        SaveOperation(frozen.state_of(glance), folder.frozen_of(progress), team.ranks).finish()
    stamp = CheckpointId.of(progress)
    slots = generators_slot(generators)

    def compare(table: Entries, assumed: list[Key]) -> None:
        replicas = Replicas(table, assumed, team.rank)
        keys = team.replica_check.compare(glance, replicas, hash_all=True)
        table.update(from_first_rank(table, keys))

    extras = Extras(job_field(progress), slots, progress.frozen, glance.frozen, marks_of(progress))
    replacements = team.replica_check.values.compare(glance)
    extras = extras._replace(state=glance.extra, compare=compare, replacements=replacements)
    SaveOperation(glance.state, folder.path_of(stamp), team.ranks, extras=extras).finish()
    if team.rank == 0:
        if team.agent:
            team.agent.report_checkpoint(progress.step, str(folder.path_of(stamp)))
        with contextlib.suppress(CheckpointError, OSError):
            # A rescue is only ever its newest state.
            folder.prune(stamp, team.policy.keep if folder is team.folder else 1)
    return True


def find_rescue(team: RecoveryContext) -> CheckpointDir | None:
    """Returns the folder of this run's rescue, if rank 0 sees one. Every rank calls it."""
    if not team.had_snapshot:
        return None
    found = team.from_rank_0(
        "restore the state", lambda: rescue_folders.holding_a_rescue(team.rescue_folders)
    )
    return CheckpointDir(found[0]) if found else None


def open_rescue_folders(team: RecoveryContext, state_bytes: int) -> Iterator[CheckpointDir]:
    """Makes one folder after another that the state fits and all ranks see. All ranks call it."""
    agreement = team.agreement("save a checkpoint")

    def make(path: str) -> bool:
        try:
            rescue_folders.check_room(path, state_bytes)
            rescue_folders.create(path, _run_id_of(team))
        except OSError as error:
            log.debug("no rescue in %s: %s", path, error)
            return False
        return True

    def is_usable(path: str) -> bool:
        if not any(agreement.gather(lambda: team.rank == 0 and make(path))):
            return False
        if all(agreement.gather(lambda: rescue_folders.is_marked(path))):
            return True
        if team.rank == 0:
            rescue_folders.remove_drafts(path)
        return False

    return map(CheckpointDir, filter(is_usable, team.rescue_folders))


def _run_id_of(team: RecoveryContext) -> str:
    if team.agent:
        return team.agent.run_identity().run_id
    try:
        return (team.folder and run_files.read_run_id(team.folder.root)) or team.run
    except CheckpointError as error:
        log.debug("the rescue gets a new run id: %s", error)
        return team.run


def write_rescue(
    team: RecoveryContext, glance: FlatState, progress: TrainingProgress, generators: bytes
) -> None:
    """Rescues the last state, which --checkpoint-dir has refused. Every rank calls it."""
    for folder in open_rescue_folders(team, state_bytes=0):
        try:
            write_checkpoint(team, folder, glance, progress, generators)
        except CheckpointError as error:
            team.say(f"no rescue checkpoint could be written in {folder.root}: {error}")
            if team.rank == 0:
                rescue_folders.remove_drafts(folder.root.path)
            continue
        # A launcher says so itself, when it exits.
        if not team.agent:
            team.say(
                f"the state of step {progress.step} is in a rescue checkpoint in {folder.root}. "
                f"To resume, run again with ELASTIC_CHECKPOINT_DIR={shlex.quote(folder.root.path)}"
            )
        _bring_boundaries(team, progress, folder)
        return


def _bring_boundaries(
    team: RecoveryContext, progress: TrainingProgress, target: CheckpointDir
) -> None:
    """Copies the earlier checkpoints that a launch needs to resume from that one."""

    def bring(source: CheckpointDir) -> None:
        for boundary in progress.kept_boundaries:
            assert boundary.checkpoint
            try:
                _copy(source.root / boundary.checkpoint, target.root / boundary.checkpoint)
            except (CheckpointError, OSError) as error:
                log.warning("The rescue checkpoint lacks %s: %s", boundary.checkpoint, error)

    if source := team.folder:
        # The others wait, since torchrun kills every worker once one has failed.
        team.from_rank_0("save a checkpoint", lambda: bring(source))


def _copy(source: StoragePath, target: StoragePath) -> None:
    """Copies a checkpoint to a local folder, with the frozen weights that it refers to."""
    if target.exists():
        return
    found = index.read_index(source)
    if found.frozen:
        _copy(*(place.parent / index.FROZEN / found.frozen for place in (source, target)))
    draft = StagedCheckpoint.begin(target)
    draft.prepare()
    buffer = memoryview(bytearray(_COPY_BYTES))
    try:
        for name, _seal in found.files.values():
            with (source / name).reading() as read_at, (draft.folder / name).writing() as write:
                for offset in range(0, (source / name).size(), len(buffer)):
                    write(buffer[: read_at(buffer, offset)])
        (draft.folder / index.NAME).replace_with(found.to_bytes())
        draft.folder.move_to(target)
    finally:
        draft.discard()
