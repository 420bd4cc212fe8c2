"""The variables that workers get: torchrun's, Paddle's and ours."""

import dataclasses
import functools
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from elastic.descriptors import memfd_create
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.platform import devices
from elastic.launcher.workers import paddle_env
from elastic.net.address import is_loopback
from elastic.net.security import SECURITY_VARIABLE, Security
from elastic.rendezvous.protocol.messages import Generation, NodeAssignment, StoreAddress
from elastic.runtime.monitor import progress_page

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def node_environment(config: LaunchConfig) -> dict[str, str]:
    """What is the same for every worker that this node will ever start."""
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        # So that a crash in native code leaves a traceback for the failure report.
        "PYTHONFAULTHANDLER": "1",
    }
    if config.workers * (config.flags.local_nodes or 1) > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    if config.spec.min_nodes < config.spec.max_nodes:
        defaults["ELASTIC_RESIZABLE"] = "1"
    paddles_defaults, paddles = paddle_env.node_variables(config)
    return {
        **defaults,
        **paddles_defaults,
        **config.environment,
        **paddles,
        "ELASTIC_LAUNCHER": "1",
        **_security_variables(config.rendezvous.security),
        "LOCAL_WORLD_SIZE": str(config.workers),
        "ROLE_NAME": config.flags.role,
        "TORCHELASTIC_MAX_RESTARTS": str(config.spec.max_restarts),
        "TORCHELASTIC_RUN_ID": config.rendezvous.job,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(
            number.name for number in config.flags.signals_to_handle
        ),
    }


@functools.cache
def _security_variables(security: Security) -> dict[str, str]:
    """Not the token itself, since scripts log their environment."""
    if security == Security():
        return {}
    if tls := security.tls:
        paths = {name: getattr(tls, name) for name in ("ca", "cert", "key")}
        absolute: dict[str, Any] = {k: path and os.path.abspath(path) for k, path in paths.items()}
        security = dataclasses.replace(security, tls=dataclasses.replace(tls, **absolute))
    fd = memfd_create("elastic-security")
    os.write(fd, security.dump())
    return {SECURITY_VARIABLE: f"/proc/{os.getpid()}/fd/{fd}"}


def worker_variables(
    config: LaunchConfig,
    generation: Generation,
    seat: NodeAssignment,
    local_rank: int,
    error_file: str,
    interface: str | None,
    progress: str,
    endpoints: Sequence[str],
) -> dict[str, str]:
    variables = {
        "RANK": seat.first_rank + local_rank,
        "WORLD_SIZE": generation.world_size,
        "GROUP_RANK": seat.group_rank,
        "GROUP_WORLD_SIZE": generation.nodes,
        "ROLE_RANK": seat.role_first_rank + local_rank,
        "ROLE_WORLD_SIZE": seat.role_world_size,
        "MASTER_ADDR": generation.store.address,
        "MASTER_PORT": generation.store.port,
        "TORCHELASTIC_RESTART_COUNT": generation.restart_count,
        "TORCHELASTIC_USE_AGENT_STORE": generation.store.served,
        "TORCHELASTIC_ERROR_FILE": error_file,
        "ELASTIC_GENERATION": generation.number,
        "ELASTIC_MESH": generation.mesh,
        "ELASTIC_NODE_ADDRESS": seat.address,
        progress_page.VARIABLE: progress,
    }
    if interface and _GLOO_INTERFACE not in config.environment:
        variables[_GLOO_INTERFACE] = interface
    variables |= local_rank_variables(config, local_rank)
    if config.paddle:
        variables |= paddle_env.worker_variables(
            generation, seat, local_rank, endpoints, os.path.dirname(error_file)
        )
    return {name: str(value) for name, value in variables.items()}


def local_rank_variables(config: LaunchConfig, local_rank: int) -> dict[str, str]:
    """Those of a worker's that are the same in every generation."""
    variables = {"LOCAL_RANK": str(local_rank)}
    if config.flags.virtual_local_rank:
        variables |= devices.virtual_rank_environment(local_rank, config.environment)
    return variables | paddle_env.local_rank_variables(config, local_rank)


def per_worker_names(config: LaunchConfig) -> list[str]:
    """The variables whose values are not known until a worker starts."""
    generation = Generation(0, "", 0, 0, "", StoreAddress("", 0, False), 0, "")
    seat = NodeAssignment(0, 0, 0, 0, "")
    return list(worker_variables(config, generation, seat, 0, "", "any", "", [""]))


def gloo_interface(address: str, environ: Mapping[str, str]) -> str | None:
    """The interface of this node's address, if gloo would not find a good one by itself.

    gloo advertises what the host name resolves to, which is often loopback or nothing. May block.
    """
    if _GLOO_INTERFACE in environ:
        return None
    owners = {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
    }
    if is_loopback(address):
        return owners.get("127.0.0.1") or owners.get("::1")
    if any(own in owners and not is_loopback(own) for own in _resolve(socket.gethostname())[:1]):
        return None
    return next((owners[own] for own in _resolve(address) if own in owners), None)


def _resolve(host: str) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []
