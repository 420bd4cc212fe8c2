"""Decides, in the checkpoint writer, whether a snapshot needs a rescue, and where that fits.

Where there are no snapshots, the workers write the rescue: see `runtime/recovery/direct_save.py`.
"""

import logging
from collections.abc import Callable, Sequence

from elastic.checkpoint.errors import CheckpointError
from elastic.formatting import seconds
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.metadata import SnapshotId
from elastic.snapshot.persist import rescue_folders
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir
from elastic.snapshot.persist.rescue_folders import UnfitFolderError
from elastic.snapshot.protocol.messages import CheckpointWritten, RescueTerms, WriterResult

log = logging.getLogger(__name__)

# A short probe may underrate a disk by this factor, and a state must not be given up on a guess.
_PROBE_ERROR = 2


def survives_without_leavers(catalog: SnapshotCatalog, snapshot: SnapshotId) -> bool:
    """Whether the nodes that stay hold a whole snapshot, or have gone on from that one.

    A node says that it is leaving before it asks this, so two cannot each count on the other.
    """
    staying = catalog.of_staying_nodes()
    committed, _ = staying.committed
    return committed > snapshot or staying.newest_whole(at_most=snapshot) is not None


def write(
    snapshot: Snapshot,
    catalog: SnapshotCatalog,
    terms: RescueTerms,
    *,
    save: Callable[[CheckpointDir], object],
) -> WriterResult:
    """Has `save` write the snapshot to the first of the folders that it fits."""
    state_bytes = _bytes_to_write(snapshot, catalog)
    nodes = sum(1 for inventory in catalog.inventories.values() if inventory.parts)
    errors = []
    for path in terms.folders:
        folder = CheckpointDir(path)
        try:
            if folder.lacks(snapshot.progress):
                rescue_folders.check_room(path, state_bytes)
                _check_time(path, state_bytes=state_bytes, nodes=nodes, time_left=terms.time_left)
                rescue_folders.create(path, terms.run_id)
                save(folder)
            return WriterResult(written=newest_in(folder))
        except (CheckpointError, OSError) as error:
            log.debug("no rescue in %s: %s", path, error)
            errors.append(str(error).rstrip("."))
            rescue_folders.remove_drafts(path)
    return WriterResult(error="; ".join(dict.fromkeys(errors)))


def newest_in(folder: CheckpointDir) -> CheckpointWritten | None:
    """Returns the folder's newest checkpoint, if it has any."""
    checkpoints = folder.checkpoints()
    if not checkpoints:
        return None
    newest = checkpoints[0]
    return CheckpointWritten(newest.step, str(folder.path_of(newest)))


def used_first(folders: Sequence[str]) -> list[str]:
    """Puts the folders that hold a rescue first, so that a later state replaces it."""
    return list(dict.fromkeys([*rescue_folders.holding_a_rescue(folders), *folders]))


def _bytes_to_write(snapshot: Snapshot, catalog: SnapshotCatalog) -> int:
    """Adds up the snapshot, the end states of earlier loops that go with it, and frozen weights."""
    states = [snapshot]
    for boundary in snapshot.progress.kept_boundaries:
        state = catalog.whole(boundary.snapshot) if boundary.snapshot else None
        if state:
            states.append(state)
    bases = {state.base.id: state.base for state in states if state.base}
    return sum(state.plan.nbytes for state in [*states, *bases.values()])


def _check_time(path: str, *, state_bytes: int, nodes: int, time_left: float) -> None:
    least = rescue_folders.seconds_to_write(path, state_bytes, nodes) / _PROBE_ERROR
    if least > time_left:
        raise UnfitFolderError(
            f"writing to {path} would take at least {seconds(least)}, and "
            f"{seconds(time_left)} of --shutdown-timeout are left"
        )
