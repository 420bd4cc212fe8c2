"""Makes the variables that `paddle.distributed.launch` gives its workers."""

import json
import os
from collections.abc import Sequence

from elastic.launcher.config.node import LaunchConfig
from elastic.rendezvous.protocol.messages import Generation, NodeAssignment

# Linux starts no program that has a variable of 128 KiB.
_LONGEST_VALUE = 100_000


def node_defaults(config: LaunchConfig) -> dict[str, str]:
    """Returns the node's variables that give way to the user's own."""
    if config.paddle is None:
        return {}
    devices = config.paddle.devices
    defaults = {"PADDLE_AUTO_CLUSTER": "0"}
    if devices.backend:
        defaults["PADDLE_DISTRI_BACKEND"] = devices.backend
    if devices.backend == "xccl":
        defaults["PADDLE_XCCL_BACKEND"] = devices.kind
    if config.paddle.is_certain:
        # Paddle takes this one as the sign that it was launched.
        defaults["POD_NAME"] = f"elastic-{os.getpid()}"
    return defaults


def node_variables(config: LaunchConfig) -> dict[str, str]:
    """Returns the node's variables that replace the user's own."""
    if config.paddle is None:
        return {}
    variables = {"PADDLE_LOCAL_SIZE": str(config.workers)}
    if config.logs.directory:
        variables["PADDLE_LOG_DIR"] = os.path.abspath(config.logs.directory)
    return variables


def local_rank_variables(config: LaunchConfig, local_rank: int) -> dict[str, str]:
    """Returns those of a worker's variables that are the same in every generation."""
    if config.paddle is None:
        return {}
    variables = {"PADDLE_LOCAL_RANK": str(local_rank), "PADDLE_RANK_IN_NODE": str(local_rank)}
    devices = config.paddle.devices
    if devices.by_worker:
        sees_one = config.flags.virtual_local_rank and devices.kind == "gpu"
        selected = "0" if sees_one else devices.by_worker[local_rank]
        variables[f"FLAGS_selected_{devices.kind}s"] = selected
    return variables


def worker_variables(
    generation: Generation,
    assignment: NodeAssignment,
    *,
    local_rank: int,
    endpoints: Sequence[str],
    scratch: str,
) -> dict[str, str]:
    """Returns the variables of one worker in one generation. May write a file in `scratch`."""
    rank = assignment.first_rank + local_rank
    port = generation.store.port
    if generation.store.served:
        # torch is warm too, and its store has that port. Each node reserves one below its workers'.
        port = int(endpoints[0].rpartition(":")[2]) - 1
    overflow_file = os.path.join(scratch, f"paddle-{local_rank}.json")
    return {
        "PADDLE_MASTER": f"{generation.store.address}:{port}",
        "PADDLE_NNODES": str(generation.nodes),
        "PADDLE_GLOBAL_SIZE": str(generation.world_size),
        "PADDLE_TRAINERS_NUM": str(generation.world_size),
        "PADDLE_GLOBAL_RANK": str(rank),
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        **_all_endpoints(",".join(endpoints), overflow_file),
    }


def _all_endpoints(text: str, overflow_file: str) -> dict[str, str]:
    """Puts the list in its variable or, if it is too long for one, in a file that Paddle reads."""
    variables = {"PADDLE_TRAINER_ENDPOINTS": text}
    if len(text) <= _LONGEST_VALUE:
        return variables
    with open(overflow_file, "w", encoding="utf-8") as file:
        json.dump(variables, file)
    return {"PADDLE_BACKUP_ENV_PATH": overflow_file}
