"""From the rendezvous flags to where a node goes, and for which job."""

import argparse
import hashlib
import os
import secrets
from dataclasses import dataclass

from elastic.launcher import values
from elastic.launcher.command import Command
from elastic.launcher.errors import UsageError
from elastic.rendezvous.admission import MAX_NAME_LENGTH, MIN_HEARTBEAT_TIMEOUT
from elastic.rendezvous.endpoint import (
    Endpoint,
    MachineEndpoint,
    NetworkEndpoint,
    is_loopback,
    split_host_and_port,
)

# torchrun's, so that firewall rules carry over.
DEFAULT_PORT = 29400
DEFAULT_MASTER_PORT = 29500

_JOB_TIMES = ("last_call_timeout", "heartbeat_timeout", "grace_period", "healthy_period")
_KEEP_ALIVE = ("keep_alive_interval", "keep_alive_max_attempt")
# These tune torchrun's store, for which we have no counterpart.
_UNUSED = ("read_timeout", "close_timeout", "store_type", "rank")


@dataclass(frozen=True)
class RendezvousConf:
    join_timeout: float
    is_host: bool | None
    # By the names of JobSpec's fields.
    job_times: dict[str, float]


@dataclass(frozen=True)
class Meeting:
    endpoint: Endpoint
    job: str
    # Why a node might wait alone, if its flags suggest a reason.
    advice: str = ""
    # A job on one node may have its store on --master-port, as with torchrun.
    store_port: int = 0


def read_conf(text: str) -> RendezvousConf:
    given = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        known = ("join_timeout", "timeout", "is_host", *_JOB_TIMES, *_KEEP_ALIVE)
        if key not in known + _UNUSED:
            raise UsageError(f"--rdzv-conf has no key {key!r}. Use {', '.join(known)}.")
        if not value:
            raise UsageError(f"--rdzv-conf {key} has no value. Write it as {key}=VALUE.")
        given[key] = value
    if given.get("store_type", "tcp").lower() != "tcp":
        raise UsageError(
            "--rdzv-conf store_type can only be tcp. Give --rdzv-endpoint HOST:PORT, not a file."
        )

    def time(key: str, default: float = 0.0, least: float = 0.0) -> float:
        return values.duration(f"--rdzv-conf {key}", given[key], least) if key in given else default

    job_times = {key: time(key) for key in _JOB_TIMES if key in given}
    if any(key in given for key in _KEEP_ALIVE):
        silence = time("keep_alive_interval", 5) * time("keep_alive_max_attempt", 3)
        job_times["heartbeat_timeout"] = max(silence, MIN_HEARTBEAT_TIMEOUT)
    elif "heartbeat_timeout" in given:
        job_times["heartbeat_timeout"] = time("heartbeat_timeout", least=MIN_HEARTBEAT_TIMEOUT)
    is_host = values.truth("--rdzv-conf is_host", given["is_host"]) if "is_host" in given else None
    return RendezvousConf(time("join_timeout", time("timeout", 600)), is_host, job_times)


def read_meeting(
    flags: argparse.Namespace, conf: RendezvousConf, command: Command, max_nodes: int
) -> Meeting:
    _check_backend(flags.rdzv_backend)
    job_id = flags.rdzv_id if flags.rdzv_id not in ("", "none") else None
    if job_id and len(job_id) > MAX_NAME_LENGTH:
        raise UsageError(f"--rdzv-id can have at most {MAX_NAME_LENGTH} characters. Shorten it.")
    script = os.path.basename(command.target.rstrip("/"))[:64]
    address = None if flags.standalone else _read_address(flags)

    if flags.standalone or max_nodes == 1 or (address and address[1] == 0):
        if max_nodes > 1 and flags.local_nodes is None:
            culprit = "--standalone" if flags.standalone else "an endpoint with port 0"
            raise UsageError(
                f"{culprit} makes a job that no other node can find, but --nnodes is "
                f"{flags.nnodes}. Leave it out, or add --local-nodes."
            )
        token = secrets.token_hex(8)
        static = address and is_static(flags) and flags.master_port and not flags.rdzv_endpoint
        return Meeting(
            MachineEndpoint(f"elastic/{token}"),
            job_id or f"{script}-{token[:8]}",
            store_port=address[1] if address and static and flags.local_nodes is None else 0,
        )

    if address is None:
        target = command.target if command.kind == "module" else os.path.realpath(command.target)
        job = job_id or f"{script}-{_digest(target, *command.arguments)[:8]}"
        endpoint = MachineEndpoint(f"elastic/{os.getuid()}/{_digest(job)[:32]}")
        same = "--rdzv-id" if job_id else "script and arguments"
        advice = f"Nodes need the same {same}, and on other machines --rdzv-endpoint."
        return Meeting(endpoint, job, advice)

    host, port = address
    is_host = conf.is_host
    private = is_loopback(host) and not is_host and is_loopback(flags.local_addr or host)
    if is_host is None and is_static(flags) and (flags.node_rank or "").strip() == "0":
        # As with torchrun, even if the address leads here through NAT.
        is_host = True
    network = NetworkEndpoint(host, port, is_host, private)
    if job_id:
        return Meeting(network, job_id)
    # Static jobs often pass each node its own arguments, and their node ranks keep them apart.
    if is_static(flags) and (flags.node_rank is not None or not flags.rdzv_endpoint):
        return Meeting(network, script, "Nodes that run different scripts need one --rdzv-id.")
    advice = "Nodes whose script or arguments differ need one --rdzv-id."
    return Meeting(network, f"{script}-{_digest(script, *command.arguments)[:8]}", advice)


def is_static(flags: argparse.Namespace) -> bool:
    return flags.rdzv_backend in (None, "static")


def _check_backend(backend: str | None) -> None:
    if backend not in (None, "static", "c10d"):
        raise UsageError(
            f"--rdzv-backend {backend} is not supported. Use c10d, with one of the job's "
            "machines as --rdzv-endpoint."
        )


def _read_address(flags: argparse.Namespace) -> tuple[str, int] | None:
    if flags.rdzv_endpoint:
        flag, text, port = "--rdzv-endpoint", flags.rdzv_endpoint, DEFAULT_PORT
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
