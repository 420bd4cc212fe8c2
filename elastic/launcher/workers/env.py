"""Makes the variables that workers get: torchrun's, Paddle's and ours."""

import functools
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

from elastic.descriptors import memfd_create
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.platform import devices
from elastic.launcher.workers import paddle_env
from elastic.net.address import is_loopback
from elastic.net.security import INSECURE_VARIABLE, SECURITY_VARIABLE, TOKEN_PATH_VARIABLE, Security
from elastic.rendezvous.protocol.messages import Generation, NodeAssignment, StoreAddress
from elastic.runtime.devices import DEVICE_FLAG_VARIABLE, DEVICE_KINDS
from elastic.runtime.monitor import progress_page

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class GenerationEnv:
    """What this node's workers are told of their generation."""

    generation: Generation
    assignment: NodeAssignment
    # None leaves the choice to gloo.
    gloo_interface: str | None
    # For each local rank, where it finds the page for its progress.
    progress_pages: Sequence[str]
    # For each rank of the generation, if the workers may use Paddle.
    paddle_endpoints: Sequence[str]


def node_environment(config: LaunchConfig) -> dict[str, str]:
    """Returns the variables that are the same for every worker that this node will ever start.

    `--health-command` and `--notice-command` get them too.
    """
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        # So that a crash in native code leaves a traceback for the failure report.
        "PYTHONFAULTHANDLER": "1",
    }
    if config.workers * (config.flags.local_nodes or 1) > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    if config.spec.min_nodes < config.spec.max_nodes:
        defaults["ELASTIC_RESIZABLE"] = "1"
    if config.counted in DEVICE_KINDS:
        defaults[DEVICE_FLAG_VARIABLE] = config.counted
    signal_names = [number.name for number in config.flags.signals_to_handle]
    return {
        **defaults,
        **paddle_env.node_defaults(config),
        **config.environment,
        **paddle_env.node_variables(config),
        **_security_variables(config.rendezvous.security),
        "ELASTIC_LAUNCHER": "1",
        "LOCAL_WORLD_SIZE": str(config.workers),
        "ROLE_NAME": config.flags.role,
        "TORCHELASTIC_MAX_RESTARTS": str(config.spec.max_restarts),
        "TORCHELASTIC_RUN_ID": config.rendezvous.job,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(signal_names),
    }


def local_rank_variables(config: LaunchConfig, local_rank: int) -> dict[str, str]:
    """Returns those of a worker's own variables that are the same in every generation."""
    variables = {"LOCAL_RANK": str(local_rank)}
    if config.flags.virtual_local_rank:
        variables |= devices.virtual_rank_environment(local_rank, config.environment)
    return variables | paddle_env.local_rank_variables(config, local_rank)


def worker_variables(
    config: LaunchConfig, env: GenerationEnv, *, local_rank: int, error_file: str
) -> dict[str, str]:
    """Returns what one worker of a generation gets beyond `node_environment`."""
    generation = env.generation
    assignment = env.assignment
    variables = {
        "RANK": assignment.first_rank + local_rank,
        "WORLD_SIZE": generation.world_size,
        "GROUP_RANK": assignment.group_rank,
        "GROUP_WORLD_SIZE": generation.nodes,
        "ROLE_RANK": assignment.role_first_rank + local_rank,
        "ROLE_WORLD_SIZE": assignment.role_world_size,
        "MASTER_ADDR": generation.store.address,
        "MASTER_PORT": generation.store.port,
        "TORCHELASTIC_RESTART_COUNT": generation.restart_count,
        "TORCHELASTIC_USE_AGENT_STORE": generation.store.served,
        "TORCHELASTIC_ERROR_FILE": error_file,
        "ELASTIC_GENERATION": generation.number,
        "ELASTIC_MESH": generation.mesh,
        "ELASTIC_NODE_ADDRESS": assignment.address,
        "ELASTIC_SCRATCH": os.path.dirname(error_file),
        progress_page.VARIABLE: env.progress_pages[local_rank],
    }
    if env.gloo_interface and _GLOO_INTERFACE not in config.environment:
        variables[_GLOO_INTERFACE] = env.gloo_interface
    variables |= local_rank_variables(config, local_rank)
    if config.paddle:
        variables |= paddle_env.worker_variables(
            generation,
            assignment,
            local_rank=local_rank,
            endpoints=env.paddle_endpoints,
            scratch=os.path.dirname(error_file),
        )
    return {name: str(value) for name, value in variables.items()}


def per_worker_names(config: LaunchConfig) -> list[str]:
    """Returns the names of the variables whose values are not known until a worker starts."""
    # Only the names matter, so any generation will do.
    blank = GenerationEnv(
        generation=Generation(0, "", 0, 0, "", StoreAddress("", 0, False), 0, ""),
        assignment=NodeAssignment(0, 0, 0, 0, ""),
        gloo_interface="any",
        progress_pages=[""],
        paddle_endpoints=[""],
    )
    return list(worker_variables(config, blank, local_rank=0, error_file=""))


def gloo_interface(address: str, environ: Mapping[str, str]) -> str | None:
    """Returns the interface of this node's address, unless gloo would find a good one by itself.

    gloo advertises what the host name resolves to, which is often loopback or nothing. May block.
    """
    if _GLOO_INTERFACE in environ:
        return None
    interface_of = {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
    }
    if is_loopback(address):
        return interface_of.get("127.0.0.1") or interface_of.get("::1")
    advertised = _resolve(socket.gethostname())
    if advertised and advertised[0] in interface_of and not is_loopback(advertised[0]):
        return None
    return next((interface_of[ip] for ip in _resolve(address) if ip in interface_of), None)


def _resolve(host: str) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


@functools.cache
def _security_variables(security: Security) -> dict[str, str]:
    """Names a file that has the token, and not the token itself: scripts log their environment."""
    if security == Security():
        return {INSECURE_VARIABLE: "1"}
    fd = memfd_create("elastic-security")
    os.write(fd, security.dump())
    variables = {SECURITY_VARIABLE: f"/proc/{os.getpid()}/fd/{fd}"}
    # With TLS, the token alone would not do.
    token_path = None if security.tls else security.token_path
    return variables | {TOKEN_PATH_VARIABLE: token_path or ""}
