"""Finds the coordinators that an operator means, and sends them the operator's requests."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import grpc

from elastic.net import calls, channels, probe
from elastic.net.address import (
    DEFAULT_PORT,
    DaemonEndpoint,
    host_and_port,
    machine_socket_prefix,
)
from elastic.net.handshake import HandshakeError
from elastic.net.probe import Route, UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.daemon import status
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.admin import AdminRequest, Describe, Done, JobView, Overview
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.admin import AdminRequestError, describe_job

_log = logging.getLogger(__name__)

ANSWER_TIMEOUT = 15.0
STATUS_TIMEOUT = 5.0
# The statuses with which a coordinator refuses a request, and says why.
_REFUSALS = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ABORTED)

# Where to look for coordinators; None is this machine.
Target = DaemonEndpoint | EtcdSettings | None
_Dial = Callable[[], Awaitable[Route]]
_T = TypeVar("_T")


class _Answer(NamedTuple):
    route: Route
    overview: Overview


@dataclass
class _Discovery:
    """What asking every coordinator has found."""

    answers: list[_Answer] = field(default_factory=list)
    # Jobs that are known only from their records in etcd.
    unhosted: list[JobView] = field(default_factory=list)
    # What kept a coordinator from answering, or a key from being read.
    problems: list[str] = field(default_factory=list)

    def jobs(self, name: str | None = None) -> tuple[JobView, ...]:
        hosted = (job for answer in self.answers for job in answer.overview.jobs)
        return tuple(job for job in (*hosted, *self.unhosted) if name in (None, job.name))

    def not_found_error(self, name: str) -> Exception:
        if self.problems:
            return UnreachableError("; ".join([f"job {name} was not found", *self.problems]))
        return AdminRequestError(
            f"there is no job {name}. `elastic-rendezvous status` lists the jobs."
        )


async def describe(
    target: Target, security: Security, job: str | None
) -> tuple[Overview, list[str]]:
    """Returns that job or every job, and what kept any coordinator from answering."""
    found = await _discover(target, security, job)
    if job is not None and not found.jobs(job):
        raise found.not_found_error(job)
    return Overview(found.jobs(job)), found.problems


async def send(request: AdminRequest, target: Target, security: Security) -> str:
    """Sends a request to its job's coordinator, and only once: it may not be safe to repeat."""
    found = await _discover(target, security, request.job)
    routes_by_run = {
        job.run: answer.route
        for answer in found.answers
        for job in answer.overview.jobs
        if job.name == request.job and job.state in status.LIVE_STATES
    }
    if len(routes_by_run) > 1:
        raise AdminRequestError(
            f"{len(routes_by_run)} running jobs are named {request.job}, so none was touched. "
            "Name one coordinator with --endpoint, or signal that job's launchers."
        )
    if not routes_by_run:
        known = found.jobs(request.job)
        if found.problems or not known:
            raise found.not_found_error(request.job)
        raise AdminRequestError(f"job {request.job} is not running: it is {known[0].state}.")
    (route,) = routes_by_run.values()
    done = await _call(route, security, request, reply=Done, timeout=ANSWER_TIMEOUT)
    return done.message


async def _discover(target: Target, security: Security, job: str | None) -> _Discovery:
    """Asks the coordinators at the target for their jobs. Raises if nothing could be learnt."""
    found = _Discovery()
    if isinstance(target, DaemonEndpoint):
        dials = _dials_for(target.addresses)
    elif isinstance(target, EtcdSettings):
        dials = _dials_for(await _read_etcd(target, job, found))
    else:
        dials = {f"@{name}": partial(probe.reach_socket, name) for name in _own_sockets()}
        dials |= _dials_for([("127.0.0.1", DEFAULT_PORT)])

    async def ask(where: str, dial: _Dial) -> None:
        try:
            route = await dial()
            reply = await _call(route, security, Describe(), reply=Overview, timeout=STATUS_TIMEOUT)
            found.answers.append(_Answer(route, reply))
        except UnreachableError as error:
            # On this machine we only guess where coordinators are.
            is_wrong_guess = target is None and isinstance(error, probe.PortClosedError)
            if not is_wrong_guess:
                found.problems.append(f"cannot use {where}: {error}")

    tasks = [asyncio.create_task(ask(where, dial)) for where, dial in dials.items()]
    for task in asyncio.as_completed(tasks):
        await task
        if found.answers and isinstance(target, DaemonEndpoint):
            # Replicas, of which one leads. The others stand by, or are down, or frozen.
            for other in tasks:
                other.cancel()
            await asyncio.wait(tasks)
            return _Discovery(found.answers[:1])
    if found.problems and not (found.answers or found.unhosted):
        raise UnreachableError("; ".join(found.problems))
    found.answers.sort(key=lambda answer: [job.name for job in answer.overview.jobs[:1]])
    return found


def _dials_for(addresses: Sequence[tuple[str, int]]) -> dict[str, _Dial]:
    return {host_and_port(*address): partial(probe.reach, *address) for address in addresses}


def _own_sockets() -> list[str]:
    """Returns the names of the abstract sockets of this user's jobs that have no endpoint."""
    try:
        table = Path("/proc/net/unix").read_text(errors="replace")
    except OSError as error:
        _log.debug("cannot list this machine's sockets: %s", error)
        return []
    paths = {line.rpartition(" ")[2] for line in table.split("\n")}
    prefix = f"@{machine_socket_prefix(os.getuid())}"
    return sorted(path.removeprefix("@") for path in paths if path.startswith(prefix))


async def _read_etcd(
    settings: EtcdSettings, job: str | None, found: _Discovery
) -> list[tuple[str, int]]:
    """Returns the addresses of the elected hosts. Jobs that have none are added to `found`."""
    # Late, since only --etcd needs etcd's stubs.
    from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError
    from elastic.rendezvous.etcd.election import Keys, can_dial

    etcd = Etcd(settings)
    daemon_keys = Keys.of_daemon(settings.prefix)
    # Other jobs' hosts may be other people's, with other tokens.
    scope = f"{settings.prefix}/jobs/" if job is None else Keys.of_job(settings.prefix, job).scope
    try:
        values = {entry.key: entry.value for entry in await etcd.get_prefix(scope)}
        leader, _ = await etcd.get(daemon_keys.election)
        leaderless_jobs = [] if leader else await etcd.get_prefix(daemon_keys.scope)
    except (EtcdUnavailableError, EtcdRefusedError) as error:
        raise UnreachableError(f"cannot use {settings}: {error}") from None
    finally:
        await etcd.close()

    # The daemon matters unless the one job that is asked for has turned up outside it.
    elected = {key: value for key, value in values.items() if key.endswith("/host")}
    if leader and (job is None or not elected):
        elected[leader.key] = leader.value
    if leaderless_jobs and (job is None or not values):
        found.problems.append(f"{settings} holds a daemon's jobs, but no replica leads")
    _add_unhosted_jobs(values, found)

    addresses = []
    for key, value in elected.items():
        try:
            host = storage.load_leader_address(f"etcd key {key}", value)
        except storage.FormatError as error:
            found.problems.append(str(error))
            continue
        if can_dial(host):
            addresses.append((host.address, host.port))
        else:
            found.problems.append(f"{host.name} listens only on its own loopback. Ask from there")
    return addresses


def _add_unhosted_jobs(values: dict[str, bytes], found: _Discovery) -> None:
    for key, value in values.items():
        host_key = key.removesuffix("record") + "host"
        if not key.endswith("/record") or host_key in values:
            continue
        try:
            stored = storage.load_job(f"etcd key {key}", value, None)
        except storage.FormatError as error:
            found.problems.append(str(error))
            continue
        found.unhosted.append(describe_job(stored, None, "no launcher hosts its coordinator"))


async def _call(
    route: Route,
    security: Security,
    request: Describe | AdminRequest,
    *,
    reply: type[_T],
    timeout: float,
) -> _T:
    method = f"/{codec.OPERATOR_SERVICE}/{codec.OPERATOR_METHODS[type(request)]}"
    try:
        encoded = codec.encode(request)
        data = await calls.call(route, security, method, request=encoded, timeout=timeout)
    except HandshakeError as error:
        raise UnreachableError(channels.explain_handshake(error, route, security)) from None
    except grpc.aio.AioRpcError as error:
        if error.code() in _REFUSALS:
            raise AdminRequestError(error.details()) from None
        if error.code() == channels.STANDBY:
            why = error.details()
        else:
            why = channels.explain_rejection(error, security)
        raise UnreachableError(why or channels.explain_no_answer(route, security)) from None
    return codec.decode(reply, data)
