"""`job.full_state_dict`: the state dict of the uncut model."""

from functools import partial
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.tensors import Frameworks
from elastic.checkpoint.sync import AbsentError, ByteGather, RankSync, SingleRank
from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.formatting import name_ranks
from elastic.runtime.export import cut_models, fallback_save, meeting
from elastic.runtime.export.gathering import LocalState, gather_state
from elastic.runtime.export.marks import is_shard
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.monitor.heartbeat import progress_reporter

_CALL = "job.full_state_dict"


def full_state_dict(mesh: JobMesh, model: Any) -> dict[str, Any]:
    state_dicts = mesh.backend.state_dicts
    local = state_dicts.local_state(model, mesh)
    ranks = SingleRank() if _is_whole_everywhere(mesh, local) else _meet(mesh, local)

    def transfer(data: Array, holder: int) -> None:
        if ranks.size > 1:
            state_dicts.broadcast(data, holder, mesh)

    agreement = RankSync(ranks, f"call {_CALL}", mesh.backend.timeout)
    try:
        with progress_reporter().phase(_CALL, None):
            whole = gather_state(
                lambda: local, agreement, transfer=transfer, from_numpy=state_dicts.from_numpy
            )
    except CheckpointError as error:
        raise TrainingError(f"{_CALL} needs the same model on every rank: {error}") from None
    return state_dicts.as_state_dict(whole)


def _is_whole_everywhere(mesh: JobMesh, local: LocalState) -> bool:
    """Every rank comes to the same answer, so that either all of them meet or none."""
    if mesh.pp * mesh.tp * mesh.ep > 1:
        return False
    owners = filter(None, map(cut_models.owner_of, local.tensors.values()))
    if any(owner.has_cut_weights for owner in owners):
        return False
    return not any(map(partial(is_shard, Frameworks()), local.tensors.values()))


def _meet(mesh: JobMesh, local: LocalState) -> ByteGather:
    patience = meeting.longest_patience(mesh)
    everyone = range(mesh.sizes.world_size)
    try:
        ranks, _ = meeting.meet(mesh, _CALL, message=b"here", patience=patience, among=everyone)
    except AbsentError as absent:
        owners = filter(None, map(cut_models.owner_of, local.tensors.values()))
        model = next(owners, None)
        outcome = f" {fallback_save.save_whole(model)}" if model else ""
        raise TrainingError(
            f"rank {mesh.rank} called {_CALL}(model), and {name_ranks(absent.ranks)} did not. "
            f"Call it on every rank, and put only the saving under `if job.rank == 0`.{outcome}"
        ) from None
    return ranks
