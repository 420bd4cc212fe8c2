"""A checkpoint that the workers write themselves, where there are no snapshots to write it from."""

import contextlib

from elastic.checkpoint.entries import Entries
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.saving import Extras, Saving
from elastic.checkpoint.values import Key
from elastic.runtime.recovery import frozen
from elastic.runtime.recovery.folder import Folder, Stamp, generators_slot, job_field, marks_of
from elastic.runtime.recovery.glance import Glance
from elastic.runtime.recovery.parts import Progress
from elastic.runtime.recovery.replicas import Replicas, from_first_rank
from elastic.runtime.recovery.team import Team

# In seconds.
_PATIENCE = 30.0


def await_folder(team: Team, folder: Folder) -> None:
    """Outwaits a short outage, before a checkpoint that no later one would make up for."""
    team.from_rank_0("save a checkpoint", lambda: folder.await_writable(_PATIENCE))


def write_checkpoint(
    team: Team, folder: Folder, glance: Glance, progress: Progress, generators: bytes
) -> bool:
    """Every rank calls it. Returns whether it was needed."""

    def look() -> tuple[bool, bool]:
        return folder.lacks(progress), folder.lacks_frozen(progress)

    is_lacking, lacks_frozen = team.from_rank_0("save a checkpoint", look)
    if not is_lacking:
        return False
    if lacks_frozen:
        Saving(frozen.state_of(glance), folder.frozen_of(progress), team.ranks).finish()
    stamp, slots = Stamp.of(progress), generators_slot(generators)

    def compare(table: Entries, assumed: list[Key]) -> None:
        replicas = Replicas(table, assumed, team.rank)
        keys = team.replica_check.compare(glance, replicas, hash_all=True)
        table.update(from_first_rank(table, keys))

    extras = Extras(job_field(progress), slots, progress.frozen, glance.frozen, marks_of(progress))
    extras = extras._replace(state=glance.extra, compare=compare)
    Saving(glance.state, folder.at(stamp), team.ranks, extras=extras).finish()
    if team.rank == 0:
        team.tell("stored", step=progress.step, path=str(folder.at(stamp)))
        with contextlib.suppress(CheckpointError, OSError):
            # A rescue is only ever its newest state.
            folder.prune(stamp, team.policy.keep if team.folder else 1)
    return True
