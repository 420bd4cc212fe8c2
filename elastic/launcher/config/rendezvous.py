"""From the rendezvous flags to where a node goes, and for which job."""

import argparse
import hashlib
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from elastic.launcher.config import values
from elastic.launcher.config.command import WorkerCommand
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
from elastic.net.security import Security, SettingsError, Tls
from elastic.rendezvous import options
from elastic.rendezvous.coordinator.membership import MAX_NAME_LENGTH, MIN_HEARTBEAT_TIMEOUT
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import JobSpec

# MERGED
# `--rdzv-conf KEY=VALUE,...`: torchrun's keys, and ours.


_JOB_TIMES = ("last_call_timeout", "heartbeat_timeout", "grace_period", "healthy_period")
_NODE_TIMES = ("join_timeout", "timeout", "cool_down", "health_timeout")
_KEEP_ALIVE = ("keep_alive_interval", "keep_alive_max_attempt")
_DOCUMENTED = (*_NODE_TIMES, *_JOB_TIMES, *_KEEP_ALIVE, "set_aside_after", "is_host")
# These tune torchrun's store, for which we have no counterpart.
_UNUSED = ("read_timeout", "close_timeout", "store_type", "rank")
# The keys of torchrun's two etcd back ends, and the flag that each stands for.
_ETCD_FLAGS = {
    "etcd_prefix": "etcd_prefix",
    "ca_cert": "etcd_ca",
    "cacert": "etcd_ca",
    "ssl_cert": "etcd_cert",
    "cert": "etcd_cert",
    "ssl_cert_key": "etcd_key",
    "key": "etcd_key",
}


@dataclass(frozen=True)
class RendezvousConf:
    join_timeout: float
    cool_down: float
    health_timeout: float
    is_host: bool | None
    # By the names of JobSpec's fields.
    job_settings: dict[str, Any]
    etcd_flags: dict[str, str]
    etcd_uses_tls: bool


def read_conf(text: str) -> RendezvousConf:
    given = _read_pairs(text)
    if given.get("store_type", "tcp").lower() != "tcp":
        raise UsageError(
            "--rdzv-conf store_type can only be tcp. Give --rdzv-endpoint HOST:PORT, not a file."
        )
    protocol = given.get("protocol", "http").lower()
    if protocol not in ("http", "https"):
        raise UsageError(f"--rdzv-conf protocol must be http or https, not {protocol!r}.")

    def time(key: str, default: float = 0.0, least: float = 0.0) -> float:
        return values.duration(f"--rdzv-conf {key}", given[key], least) if key in given else default

    job: dict[str, Any] = {key: time(key) for key in _JOB_TIMES if key in given}
    if any(key in given for key in _KEEP_ALIVE):
        silence = time("keep_alive_interval", 5) * time("keep_alive_max_attempt", 3)
        job["heartbeat_timeout"] = max(silence, MIN_HEARTBEAT_TIMEOUT)
    elif "heartbeat_timeout" in given:
        job["heartbeat_timeout"] = time("heartbeat_timeout", least=MIN_HEARTBEAT_TIMEOUT)
    if strikes := given.get("set_aside_after"):
        job["set_aside_after"] = values.whole_number("--rdzv-conf set_aside_after", strikes)
    is_host = values.truth("--rdzv-conf is_host", given["is_host"]) if "is_host" in given else None
    return RendezvousConf(
        join_timeout=time("join_timeout", time("timeout", 600)),
        cool_down=time("cool_down", 300),
        health_timeout=time("health_timeout", 600),
        is_host=is_host,
        job_settings=job,
        etcd_flags=_read_etcd_flags(given),
        etcd_uses_tls=protocol == "https",
    )


def _read_etcd_flags(given: dict[str, str]) -> dict[str, str]:
    flags = {}
    for key, flag in _ETCD_FLAGS.items():
        if key in given:
            is_file = flag != "etcd_prefix"
            flags[flag] = values.path(f"--rdzv-conf {key}", given[key]) if is_file else given[key]
    return flags


def _read_pairs(text: str) -> dict[str, str]:
    given = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if key not in (*_DOCUMENTED, *_UNUSED, *_ETCD_FLAGS, "protocol"):
            raise UsageError(f"--rdzv-conf has no key {key!r}. Use {', '.join(_DOCUMENTED)}.")
        if not value:
            raise UsageError(f"--rdzv-conf {key} has no value. Write it as {key}=VALUE.")
        given[key] = value
    return given


DEFAULT_MASTER_PORT = 29500
_ETCD_BACKENDS = ("etcd", "etcd-v2")

Endpoint = NetworkEndpoint | MachineEndpoint | DaemonEndpoint | EtcdSettings


@dataclass(frozen=True)
class RendezvousConfig:
    endpoint: Endpoint
    job: str
    # Why a node might wait alone, if its flags suggest a reason.
    advice: str = ""
    # A job on one node may have its store on --master-port, as with torchrun.
    store_port: int = 0
    # A digest, if the job's name does not tell it from another with the same script.
    arguments: str = ""
    security: Security = Security()  # noqa: RUF009
    # By the user, and not after its script or by Slurm.
    is_named: bool = False


def read_meeting(
    flags: argparse.Namespace,
    conf: RendezvousConf,
    command: WorkerCommand,
    spec: JobSpec,
    environ: Mapping[str, str],
) -> RendezvousConfig:
    try:
        security = options.read_security(flags, environ)
        endpoint = None if flags.standalone else _read_endpoint(flags, conf, environ)
    except SettingsError as error:
        raise UsageError(str(error)) from None
    meeting = _name_job(flags, command, spec, endpoint)
    must_host = isinstance(meeting.endpoint, EtcdSettings) or (
        isinstance(meeting.endpoint, NetworkEndpoint) and conf.is_host
    )
    if must_host and security.tls and not security.tls.cert:
        raise UsageError(
            "this launcher may host the coordinator, so TLS needs --tls-cert and --tls-key too."
        )
    return replace(meeting, security=security)


def is_static(flags: argparse.Namespace) -> bool:
    return flags.rdzv_backend in (None, "static")


def _name_job(
    flags: argparse.Namespace, command: WorkerCommand, spec: JobSpec, endpoint: Endpoint | None
) -> RendezvousConfig:
    job_id = flags.rdzv_id if flags.rdzv_id not in ("", "none") else None
    if job_id and len(job_id) > MAX_NAME_LENGTH:
        raise UsageError(f"--rdzv-id can have at most {MAX_NAME_LENGTH} characters. Shorten it.")
    script = os.path.basename(command.target.rstrip("/"))[:64]
    port = endpoint.port if isinstance(endpoint, NetworkEndpoint) else None
    sockets = machine_socket_prefix(os.getuid())

    if flags.standalone or spec.max_nodes == 1 or port == 0:
        if spec.max_nodes > 1 and flags.local_nodes is None:
            culprit = "--standalone" if flags.standalone else "an endpoint with port 0"
            raise UsageError(
                f"{culprit} makes a job that no other node can find, but --nnodes is "
                f"{flags.nnodes}. Leave it out, or add --local-nodes."
            )
        if flags.local_nodes is not None and int(flags.local_nodes) < spec.min_nodes:
            raise UsageError(
                f"--nnodes {flags.nnodes} needs more than --local-nodes {flags.local_nodes}, and "
                "no other node can find this job. Raise --local-nodes."
            )
        unique = secrets.token_hex(8)
        static = is_static(flags) and flags.master_port and not flags.rdzv_endpoint
        return RendezvousConfig(
            MachineEndpoint(sockets + unique),
            job_id or f"{script}-{unique[:8]}",
            store_port=port if port and static and flags.local_nodes is None else 0,
        )

    if endpoint is None:
        target = command.target if command.kind == "module" else os.path.realpath(command.target)
        # A module's name, or a relative path among the arguments, means nothing without the folder.
        job = job_id or f"{script}-{_digest(os.getcwd(), target, *command.arguments)[:8]}"
        same = "--rdzv-id" if job_id else "folder, script and arguments"
        advice = f"Nodes need the same {same}, and on other machines --rdzv-endpoint."
        return RendezvousConfig(MachineEndpoint(sockets + _digest(job)[:32]), job, advice)

    if job_id:
        return RendezvousConfig(endpoint, job_id)
    if not isinstance(endpoint, NetworkEndpoint):
        # Two people's `train.py` would become one job.
        flag = "--job_id" if flags.master else "--rdzv-id"
        raise UsageError(f"{endpoint} may serve many jobs, so name this one with {flag}.")
    # Static jobs often pass each node its own arguments, and their node ranks keep them apart.
    if is_static(flags) and (flags.node_rank is not None or not flags.rdzv_endpoint):
        advice = "Nodes that run different scripts need one --rdzv-id."
        # Node rank 0 may be left out, so the arguments cannot be a part of the name.
        arguments = _digest(*command.arguments)[:16] if flags.node_rank is None else ""
        return RendezvousConfig(endpoint, script, advice, arguments=arguments)
    advice = "Nodes whose script or arguments differ need one --rdzv-id."
    return RendezvousConfig(endpoint, f"{script}-{_digest(script, *command.arguments)[:8]}", advice)


def _read_endpoint(
    flags: argparse.Namespace, conf: RendezvousConf, environ: Mapping[str, str]
) -> Endpoint | None:
    backend = flags.rdzv_backend
    text = flags.rdzv_endpoint or ""
    if backend in _ETCD_BACKENDS:
        return _read_etcd(flags, conf, environ)
    if backend not in (None, "static", "c10d", "daemon"):
        raise UsageError(
            f"--rdzv-backend {backend} is not supported. Use etcd, daemon, or c10d with one of "
            "the job's machines as --rdzv-endpoint."
        )
    for flag, _, _ in options.ETCD_FLAGS:
        if getattr(flags, flag[2:].replace("-", "_")):
            raise UsageError(f"{flag} has no effect without --rdzv-backend etcd. Add that.")
    if backend == "daemon" or "," in text:
        addresses = options.read_addresses("--rdzv-endpoint", text or "127.0.0.1", DEFAULT_PORT)
        return DaemonEndpoint(addresses)
    if (address := _read_address(flags)) is None:
        return None
    host, port = address
    is_host = conf.is_host
    private = is_loopback(host) and not is_host and is_loopback(flags.local_addr or host)
    # Paddle's --master may be any node.
    is_first = (flags.node_rank or "").strip() == "0" and not flags.master
    if is_host is None and is_static(flags) and is_first:
        # As with torchrun, even if the address leads here through NAT.
        is_host = True
    return NetworkEndpoint(host, port, is_host, private)


def _read_etcd(
    flags: argparse.Namespace, conf: RendezvousConf, environ: Mapping[str, str]
) -> EtcdSettings:
    from_conf = {name: value for name, value in conf.etcd_flags.items() if not getattr(flags, name)}
    merged = argparse.Namespace(**vars(flags) | from_conf)
    flag = "--master" if flags.master else "--rdzv-endpoint"
    etcd = options.read_etcd(flag, flags.rdzv_endpoint or "127.0.0.1", merged, environ)
    return replace(etcd, tls=etcd.tls or Tls()) if conf.etcd_uses_tls else etcd


def _read_address(flags: argparse.Namespace) -> tuple[str, int] | None:
    if flags.rdzv_endpoint:
        flag = "--master" if flags.master else "--ips" if flags.ips else "--rdzv-endpoint"
        text = flags.rdzv_endpoint
        port = DEFAULT_PORT
    elif flags.master_addr or flags.master_port:
        flag = "--master-addr"
        text = flags.master_addr or "127.0.0.1"
        given = flags.master_port or str(DEFAULT_MASTER_PORT)
        port = values.whole_number("--master-port", given, most=65535)
    else:
        return None
    try:
        return split_host_and_port(text, port)
    except ValueError as error:
        raise UsageError(f"{flag} {text!r} is not an address: {error}.") from None


def _digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()
