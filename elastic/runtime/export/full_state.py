"""Implements `job.full_state_dict`."""

from collections.abc import Iterator
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import fused
from elastic.checkpoint.state.tensors import Frameworks
from elastic.checkpoint.sync import AbsentError, ByteGather, RankSync, SingleRank
from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.formatting import name_ranks
from elastic.runtime.backend import LocalState
from elastic.runtime.export import barrier, fallback_save, sharded_models
from elastic.runtime.export.gathering import gather_state
from elastic.runtime.export.marks import is_sharded_tensor
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.monitor.heartbeat import progress_reporter

_CALL = "job.full_state_dict"


def full_state_dict(mesh: JobMesh, model: object) -> dict[str, Any]:
    """Returns the whole model's state dict, on the host of every rank."""
    state_dicts = mesh.backend.state_dicts
    local = state_dicts.local_state(model, mesh)
    ranks = SingleRank() if _is_whole_everywhere(mesh, local) else _wait_for_all_ranks(mesh, local)

    def transfer(data: Array, holder: int) -> None:
        if ranks.size > 1:
            state_dicts.broadcast(data, holder, mesh)

    sync = RankSync(ranks, f"call {_CALL}", mesh.backend.timeout)
    try:
        with progress_reporter().phase(_CALL, None):
            whole = gather_state(
                lambda: local, sync, transfer=transfer, from_numpy=state_dicts.from_numpy
            )
    except CheckpointError as error:
        raise TrainingError(f"{_CALL} needs the same model on every rank: {error}") from None
    if whole.in_rank_order:
        raise TrainingError(
            f"{_CALL} cannot put {whole.in_rank_order[0]} in one process's order, since it may be "
            f"a fused weight. {fused.HOW_TO_DECLARE}{_save_before_refusing(local)}"
        )
    return state_dicts.as_state_dict(whole)


def _is_whole_everywhere(mesh: JobMesh, local: LocalState) -> bool:
    """Gives every rank the same answer, so that either all enter the barrier or none."""
    if mesh.pp * mesh.tp * mesh.ep > 1:
        return False
    if any(model.has_sharded_weights for model in _models_in(local)):
        return False
    frameworks = Frameworks()
    return not any(is_sharded_tensor(frameworks, tensor) for tensor in local.tensors.values())


def _models_in(local: LocalState) -> Iterator[sharded_models.ShardedModel]:
    return filter(None, map(sharded_models.owner_of, local.tensors.values()))


def _save_before_refusing(local: LocalState) -> str:
    model = next(_models_in(local), None)
    return f" {fallback_save.save_whole(model)}" if model else ""


def _wait_for_all_ranks(mesh: JobMesh, local: LocalState) -> ByteGather:
    timeout = barrier.longest_timeout(mesh)
    everyone = range(mesh.sizes.world_size)
    try:
        ranks, _ = barrier.wait_for_call(
            mesh, _CALL, message=b"here", timeout=timeout, among=everyone
        )
    except AbsentError as absent:
        outcome = _save_before_refusing(local)
        raise TrainingError(
            f"rank {mesh.rank} called {_CALL}(model), and {name_ranks(absent.ranks)} did not. "
            f"Call it on every rank, and put only the saving under `if job.rank == 0`.{outcome}"
        ) from None
    return ranks
