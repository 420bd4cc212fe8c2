"""Writing a rescue checkpoint: the state of a job that ends unfinished, with nowhere else to go.

The scribe writes one from a snapshot. Where there are no snapshots, the workers write it.
"""

import logging
from collections.abc import Callable

from elastic.checkpoint.errors import CheckpointError
from elastic.formatting import seconds
from elastic.net.rpc import Message
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.metadata import SnapshotId
from elastic.snapshot.persist import rescue_folders
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir
from elastic.snapshot.persist.rescue_folders import UnfitFolderError

log = logging.getLogger(__name__)

# A short probe underrates a disk, and a state must not be given up on a guess.
_PROBE_ERROR = 2


def survives_without_leavers(memory: SnapshotCatalog, name: SnapshotId) -> bool:
    """Whether the nodes that stay hold a whole snapshot, or have gone on from that one.

    A node says that it is leaving before it asks this, so two cannot each count on the other.
    """
    staying = memory.of_staying_nodes()
    return staying.committed[0] > name or staying.newest_whole(at_most=name) is not None


def write(
    snapshot: Snapshot,
    *,
    memory: SnapshotCatalog,
    folders: list[str],
    time_left: float,
    run_id: str,
    write_to: Callable[[CheckpointDir], object],
) -> Message:
    """Writes the snapshot to the first folder that it fits, and returns what `describe` does."""
    state_bytes = _bytes_to_write(snapshot, memory)
    nodes = sum(bool(inventory.parts) for inventory in memory.inventories.values())
    troubles = []
    for path in folders:
        folder = CheckpointDir(path)
        try:
            if folder.lacks(snapshot.progress):
                rescue_folders.check_room(path, state_bytes)
                _check_time(path, state_bytes=state_bytes, nodes=nodes, time_left=time_left)
                rescue_folders.create(path, run_id)
                write_to(folder)
            return describe(path)
        except (CheckpointError, OSError) as error:
            troubles.append(str(error).rstrip("."))
            rescue_folders.remove_drafts(path)
    return {"error": "; ".join(dict.fromkeys(troubles))}


def describe(path: str) -> Message:
    """Returns the step and path of the folder's newest checkpoint, and nothing if it has none."""
    folder = CheckpointDir(path)
    for stamp in folder.checkpoints():
        return {"step": stamp.step, "path": str(folder.path_of(stamp))}
    return {}


def used_first(folders: list[str]) -> list[str]:
    """So that a later state replaces the rescue that is there."""
    return list(dict.fromkeys([*rescue_folders.holding_a_rescue(folders), *folders]))


def _bytes_to_write(snapshot: Snapshot, memory: SnapshotCatalog) -> int:
    """Of the snapshot, the end states of earlier loops that go with it, and frozen weights."""
    names = [boundary.snapshot for boundary in snapshot.progress.kept_boundaries]
    states = [snapshot, *filter(None, (memory.whole(name) for name in names if name))]
    bases = {state.base.name: state.base for state in states if state.base}
    return sum(state.plan.nbytes for state in [*states, *bases.values()])


def _check_time(path: str, *, state_bytes: int, nodes: int, time_left: float) -> None:
    least = rescue_folders.seconds_to_write(path, state_bytes, nodes) / _PROBE_ERROR
    if least > time_left:
        raise UnfitFolderError(
            f"writing to {path} would take at least {seconds(least)}, and "
            f"{seconds(time_left)} of --shutdown-timeout are left"
        )
