"""From the rendezvous flags to where a node goes, and for which job."""

import argparse
import hashlib
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace

from elastic.launcher import values
from elastic.launcher.command import Command
from elastic.launcher.conf import RendezvousConf
from elastic.launcher.errors import UsageError
from elastic.rendezvous import options
from elastic.rendezvous.admission import MAX_NAME_LENGTH
from elastic.rendezvous.endpoint import (
    DEFAULT_PORT,
    DaemonEndpoint,
    MachineEndpoint,
    NetworkEndpoint,
    is_loopback,
    machine_socket_prefix,
    split_host_and_port,
)
from elastic.rendezvous.etcd.settings import EtcdSettings
from elastic.rendezvous.messages import JobSpec
from elastic.rendezvous.security import Security, SettingsError, Tls

DEFAULT_MASTER_PORT = 29500
_ETCD_BACKENDS = ("etcd", "etcd-v2")

Endpoint = NetworkEndpoint | MachineEndpoint | DaemonEndpoint | EtcdSettings


@dataclass(frozen=True)
class Meeting:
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
    command: Command,
    spec: JobSpec,
    environ: Mapping[str, str],
) -> Meeting:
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
    flags: argparse.Namespace, command: Command, spec: JobSpec, endpoint: Endpoint | None
) -> Meeting:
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
        return Meeting(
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
        return Meeting(MachineEndpoint(sockets + _digest(job)[:32]), job, advice)

    if job_id:
        return Meeting(endpoint, job_id)
    if not isinstance(endpoint, NetworkEndpoint):
        # Two people's `train.py` would become one job.
        flag = "--job_id" if flags.master else "--rdzv-id"
        raise UsageError(f"{endpoint} may serve many jobs, so name this one with {flag}.")
    # Static jobs often pass each node its own arguments, and their node ranks keep them apart.
    if is_static(flags) and (flags.node_rank is not None or not flags.rdzv_endpoint):
        advice = "Nodes that run different scripts need one --rdzv-id."
        # Node rank 0 may be left out, so the arguments cannot be a part of the name.
        arguments = _digest(*command.arguments)[:16] if flags.node_rank is None else ""
        return Meeting(endpoint, script, advice, arguments=arguments)
    advice = "Nodes whose script or arguments differ need one --rdzv-id."
    return Meeting(endpoint, f"{script}-{_digest(script, *command.arguments)[:8]}", advice)


def _read_endpoint(
    flags: argparse.Namespace, conf: RendezvousConf, environ: Mapping[str, str]
) -> Endpoint | None:
    backend, text = flags.rdzv_backend, flags.rdzv_endpoint or ""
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
        text, port = flags.rdzv_endpoint, DEFAULT_PORT
    elif flags.master_addr or flags.master_port:
        flag, text = "--master-addr", flags.master_addr or "127.0.0.1"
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
