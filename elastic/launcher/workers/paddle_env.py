"""The variables that `paddle.distributed.launch` gives its workers."""

import json
import os
from collections.abc import Sequence

from elastic.launcher.config.node import LaunchConfig
from elastic.rendezvous.protocol.messages import Generation, NodeAssignment

# Linux starts no program that has a variable of 128 KiB.
_LONGEST_VALUE = 100_000


def node_variables(config: LaunchConfig) -> tuple[dict[str, str], dict[str, str]]:
    """Those that give way to the user's, and those that do not."""
    if config.paddle is None:
        return {}, {}
    devices = config.paddle.devices
    defaults = {"PADDLE_AUTO_CLUSTER": "0"}
    if devices.backend:
        defaults["PADDLE_DISTRI_BACKEND"] = devices.backend
    if devices.backend == "xccl":
        defaults["PADDLE_XCCL_BACKEND"] = devices.kind
    if config.paddle.is_certain:
        # Paddle takes this one as the sign that it was launched.
        defaults["POD_NAME"] = f"elastic-{os.getpid()}"
    fixed = {"PADDLE_LOCAL_SIZE": str(config.workers)}
    if config.logs.directory:
        fixed["PADDLE_LOG_DIR"] = os.path.abspath(config.logs.directory)
    return defaults, fixed


def local_rank_variables(config: LaunchConfig, local_rank: int) -> dict[str, str]:
    if config.paddle is None:
        return {}
    variables = dict.fromkeys(("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"), str(local_rank))
    if (devices := config.paddle.devices).by_worker:
        sees_one = config.flags.virtual_local_rank and devices.kind == "gpu"
        place = "0" if sees_one else devices.by_worker[local_rank]
        variables[f"FLAGS_selected_{devices.kind}s"] = place
    return variables


def worker_variables(
    generation: Generation,
    seat: NodeAssignment,
    local_rank: int,
    endpoints: Sequence[str],
    scratch: str,
) -> dict[str, str]:
    store = generation.store
    rank = seat.first_rank + local_rank
    # If torch is warm too, its store has that port. Each node reserves one below its workers'.
    port = int(endpoints[0].rpartition(":")[2]) - 1 if store.served else store.port
    return {
        "PADDLE_MASTER": f"{store.address}:{port}",
        "PADDLE_NNODES": str(generation.nodes),
        "PADDLE_GLOBAL_SIZE": str(generation.world_size),
        "PADDLE_TRAINERS_NUM": str(generation.world_size),
        "PADDLE_GLOBAL_RANK": str(rank),
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        **_all_endpoints(",".join(endpoints), os.path.join(scratch, f"paddle-{local_rank}.json")),
    }


def _all_endpoints(text: str, overflow: str) -> dict[str, str]:
    variables = {"PADDLE_TRAINER_ENDPOINTS": text}
    if len(text) <= _LONGEST_VALUE:
        return variables
    with open(overflow, "w", encoding="utf-8") as file:
        json.dump(variables, file)
    return {"PADDLE_BACKUP_ENV_PATH": overflow}
