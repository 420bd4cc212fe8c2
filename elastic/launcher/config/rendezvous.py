"""Decides, from the rendezvous flags, which coordinator a node goes to and for which job."""

import argparse
import hashlib
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from elastic.launcher.config.command import WorkerCommand
from elastic.launcher.config.flags import DEFAULT_MASTER_PORT, Flags
from elastic.launcher.errors import UsageError
from elastic.net.address import (
    DEFAULT_PORT,
    DaemonEndpoint,
    MachineEndpoint,
    NetworkEndpoint,
    is_loopback,
    machine_socket_prefix,
    split_host_and_port,
)
from elastic.net.security import TOKEN_VARIABLE, Security, Tls
from elastic.rendezvous import options
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import JobSpec

_ETCD_BACKENDS = ("etcd", "etcd-v2")
_LONGEST_SCRIPT_NAME = 64

Endpoint = NetworkEndpoint | MachineEndpoint | DaemonEndpoint | EtcdSettings


@dataclass(frozen=True)
class RendezvousConfig:
    """Where a node finds its coordinator, and the job that it asks for there."""

    endpoint: Endpoint
    job: str
    # Why a node might wait alone, if its flags suggest a reason.
    advice: str = ""
    # A job on one node may have its store on --master-port, as with torchrun.
    store_port: int = 0
    # A digest, if the job's name does not tell it from another with the same script.
    arguments: str = ""
    security: Security = field(default_factory=Security)
    # By the user, and not after its script or by Slurm.
    is_named: bool = False


def read_rendezvous(
    flags: Flags,
    *,
    typed: argparse.Namespace,
    command: WorkerCommand,
    spec: JobSpec,
    environ: Mapping[str, str],
) -> RendezvousConfig:
    """Chooses the endpoint and the job's name. `typed` has the flags that `Flags` does not."""
    security = options.read_security(typed, environ)
    endpoint = None if flags.standalone else _read_endpoint(flags, typed, environ)
    port = endpoint.port if isinstance(endpoint, NetworkEndpoint) else None
    if flags.standalone or spec.max_nodes == 1 or port == 0:
        _check_can_be_private(flags, typed, spec)
        config = _private_job(flags, command, port)
    elif endpoint is None:
        config = _job_on_this_machine(flags, command)
    elif flags.rdzv_id:
        config = RendezvousConfig(endpoint, flags.rdzv_id)
    elif isinstance(endpoint, NetworkEndpoint):
        config = _job_named_after_script(flags, command, endpoint)
    else:
        # Two people's `train.py` would become one job.
        flag = "--job_id" if typed.master else "--rdzv-id"
        raise UsageError(f"{endpoint} may serve many jobs, so name this one with {flag}.")

    may_host = isinstance(config.endpoint, EtcdSettings) or (
        isinstance(config.endpoint, NetworkEndpoint) and flags.rdzv_conf.is_host
    )
    if may_host and security.tls and not security.tls.cert:
        raise UsageError(
            "this launcher may host the coordinator, so TLS needs --tls-cert and --tls-key too."
        )
    is_token_unshared = security.is_default_token and security.token_path is None
    needs_other_launchers = spec.min_nodes > (flags.local_nodes or 1)
    if is_token_unshared and needs_other_launchers and not security.tls:
        raise UsageError(
            "neither your home nor the temporary folder can keep a token, so no other node could "
            f"have it. Give every node the same in --token-file or {TOKEN_VARIABLE}."
        )
    return replace(config, security=security)


# The job's name


def _check_can_be_private(flags: Flags, typed: argparse.Namespace, spec: JobSpec) -> None:
    if flags.local_nodes is None:
        if spec.max_nodes > 1:
            culprit = "--standalone" if flags.standalone else "an endpoint with port 0"
            raise UsageError(
                f"{culprit} makes a job that no other node can find, but --nnodes is "
                f"{typed.nnodes}. Leave it out, or add --local-nodes."
            )
    elif flags.local_nodes < spec.min_nodes:
        raise UsageError(
            f"--nnodes {typed.nnodes} needs more than --local-nodes {flags.local_nodes}, and "
            "no other node can find this job. Raise --local-nodes."
        )


def _private_job(flags: Flags, command: WorkerCommand, port: int | None) -> RendezvousConfig:
    """Names a job that no other launcher can find."""
    unique = secrets.token_hex(8)
    store_port = 0
    has_master_port = flags.master_port is not None and not flags.rdzv_endpoint
    if port and has_master_port and flags.is_static and flags.local_nodes is None:
        store_port = port
    return RendezvousConfig(
        endpoint=_machine_endpoint(unique),
        job=flags.rdzv_id or f"{_script_name(command)}-{unique[:8]}",
        store_port=store_port,
    )


def _job_on_this_machine(flags: Flags, command: WorkerCommand) -> RendezvousConfig:
    """Names a job that this user's other launchers on this machine can join."""
    if flags.rdzv_id:
        job = flags.rdzv_id
        must_match = "--rdzv-id"
    else:
        target = command.target if command.kind == "module" else os.path.realpath(command.target)
        # A module's name, or a relative path among the arguments, means nothing without the folder.
        digest = _digest(os.getcwd(), target, *command.arguments)
        job = f"{_script_name(command)}-{digest[:8]}"
        must_match = "folder, script and arguments"
    advice = f"Nodes need the same {must_match}, and on other machines --rdzv-endpoint."
    return RendezvousConfig(_machine_endpoint(_digest(job)[:32]), job, advice)


def _job_named_after_script(
    flags: Flags, command: WorkerCommand, endpoint: NetworkEndpoint
) -> RendezvousConfig:
    script = _script_name(command)
    # Static jobs often pass each node its own arguments, and their node ranks keep them apart.
    if flags.is_static and (flags.node_rank is not None or not flags.rdzv_endpoint):
        advice = "Nodes that run different scripts need one --rdzv-id."
        # Node rank 0 may be left out, so the arguments cannot be a part of the name.
        arguments = _digest(*command.arguments)[:16] if flags.node_rank is None else ""
        return RendezvousConfig(endpoint, script, advice, arguments=arguments)
    advice = "Nodes whose script or arguments differ need one --rdzv-id."
    return RendezvousConfig(endpoint, f"{script}-{_digest(script, *command.arguments)[:8]}", advice)


def _script_name(command: WorkerCommand) -> str:
    return os.path.basename(command.target.rstrip("/"))[:_LONGEST_SCRIPT_NAME]


def _machine_endpoint(key: str) -> MachineEndpoint:
    return MachineEndpoint(machine_socket_prefix(os.getuid()) + key)


def _digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()


# The endpoint


def _read_endpoint(
    flags: Flags, typed: argparse.Namespace, environ: Mapping[str, str]
) -> Endpoint | None:
    """Returns None if the flags name no endpoint."""
    backend = flags.rdzv_backend
    if backend in _ETCD_BACKENDS:
        return _read_etcd(flags, typed, environ)
    if backend not in ("static", "c10d", "daemon"):
        raise UsageError(
            f"--rdzv-backend {backend} is not supported. Use etcd, daemon, or c10d with one of "
            "the job's machines as --rdzv-endpoint."
        )
    for option in options.ETCD_OPTIONS:
        if getattr(typed, option.name):
            raise UsageError(f"{option.flag} has no effect without --rdzv-backend etcd. Add that.")
    if backend == "daemon" or "," in (flags.rdzv_endpoint or ""):
        text = flags.rdzv_endpoint or "127.0.0.1"
        return DaemonEndpoint(options.read_addresses("--rdzv-endpoint", text, DEFAULT_PORT))
    return _read_embedded(flags, typed)


def _read_etcd(flags: Flags, typed: argparse.Namespace, environ: Mapping[str, str]) -> EtcdSettings:
    merged = argparse.Namespace(**vars(typed))
    for name, text in flags.rdzv_conf.etcd_flags.items():
        if not getattr(merged, name):
            setattr(merged, name, text)
    flag = "--master" if typed.master else "--rdzv-endpoint"
    etcd = options.read_etcd(flag, flags.rdzv_endpoint or "127.0.0.1", merged, environ)
    if flags.rdzv_conf.etcd_uses_tls and not etcd.tls:
        return replace(etcd, tls=Tls())
    return etcd


def _read_embedded(flags: Flags, typed: argparse.Namespace) -> NetworkEndpoint | None:
    if flags.rdzv_endpoint:
        flag = _flag_behind_endpoint(typed)
        text = flags.rdzv_endpoint
        default_port = DEFAULT_PORT
    elif flags.master_addr or flags.master_port is not None:
        flag = "--master-addr"
        text = flags.master_addr or "127.0.0.1"
        default_port = DEFAULT_MASTER_PORT if flags.master_port is None else flags.master_port
    else:
        return None
    try:
        host, port = split_host_and_port(text, default_port)
    except ValueError as error:
        raise UsageError(f"{flag} {text!r} is not an address: {error}.") from None

    is_host = flags.rdzv_conf.is_host
    private = is_loopback(host) and not is_host and is_loopback(flags.local_addr or host)
    # Paddle's --master may be any node.
    is_first = flags.node_rank == 0 and not typed.master
    if is_host is None and flags.is_static and is_first:
        # As with torchrun, even if the address leads here through NAT.
        is_host = True
    return NetworkEndpoint(host, port, is_host, private)


def _flag_behind_endpoint(typed: argparse.Namespace) -> str:
    if typed.master:
        return "--master"
    return "--ips" if typed.ips else "--rdzv-endpoint"
