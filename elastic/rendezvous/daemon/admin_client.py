"""An operator's side: finding coordinators, and asking them."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import grpc

from elastic.net import channels, probe
from elastic.net.address import (
    DEFAULT_PORT,
    DaemonEndpoint,
    host_and_port,
    machine_socket_prefix,
)
from elastic.net.probe import Route, UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.daemon import status
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.admin import Describe, Done, JobView, Overview
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.admin import AdminRequestError, Order, describe_job

ANSWER_TIMEOUT = 15.0
STATUS_TIMEOUT = 5.0

# Where to look; None is this machine.
Place = DaemonEndpoint | EtcdSettings | None
_Coordinators = dict[str, Callable[[], Awaitable[Route]]]
_T = TypeVar("_T")


@dataclass
class _Survey:
    answers: list[tuple[Route, Overview]] = field(default_factory=list)
    # Known only from their records in etcd.
    unhosted: list[JobView] = field(default_factory=list)
    # What kept a coordinator from answering, or a key from being read.
    problems: list[str] = field(default_factory=list)

    def jobs(self, name: str | None = None) -> tuple[JobView, ...]:
        hosted = (job for _, overview in self.answers for job in overview.jobs)
        return tuple(job for job in (*hosted, *self.unhosted) if name in (None, job.name))

    def absence(self, name: str) -> Exception:
        if self.problems:
            return UnreachableError("; ".join([f"job {name} was not found", *self.problems]))
        return AdminRequestError(
            f"there is no job {name}. `elastic-rendezvous status` lists the jobs."
        )


async def describe(place: Place, security: Security, job: str | None) -> tuple[Overview, list[str]]:
    """That job or every job, and what kept any coordinator from answering."""
    survey = await _survey(place, security, job)
    if job is not None and not survey.jobs(job):
        raise survey.absence(job)
    return Overview(survey.jobs(job)), survey.problems


async def give(order: Order, place: Place, security: Security) -> str:
    """Only ever to one coordinator, and only once: an order may not be safe to repeat."""
    survey = await _survey(place, security, order.job)
    hosts = {
        job.run: route
        for route, overview in survey.answers
        for job in overview.jobs
        if job.name == order.job and job.state in status.LIVE_STATES
    }
    if len(hosts) > 1:
        raise AdminRequestError(
            f"{len(hosts)} running jobs are named {order.job}, so none was touched. "
            "Name one coordinator with --endpoint, or signal that job's launchers."
        )
    if not hosts:
        known = survey.jobs(order.job)
        if survey.problems or not known:
            raise survey.absence(order.job)
        raise AdminRequestError(f"job {order.job} is not running: it is {known[0].state}.")
    (route,) = hosts.values()
    return (await _call(route, security, order, Done, ANSWER_TIMEOUT)).message


async def _survey(place: Place, security: Security, job: str | None) -> _Survey:
    survey = _Survey()
    if isinstance(place, DaemonEndpoint):
        coordinators = _at(place.addresses)
    elif isinstance(place, EtcdSettings):
        coordinators = _at(await _read_etcd(place, job, survey))
    else:
        coordinators = {f"@{name}": partial(probe.reach_socket, name) for name in _own_sockets()}
        coordinators |= _at([("127.0.0.1", DEFAULT_PORT)])

    async def ask(where: str, reach: Callable[[], Awaitable[Route]]) -> None:
        try:
            route = await reach()
            overview = await _call(route, security, Describe(), Overview, STATUS_TIMEOUT)
            survey.answers.append((route, overview))
        except UnreachableError as error:
            # On this machine we only guess where coordinators are.
            if place is not None or not isinstance(error, probe.PortClosedError):
                survey.problems.append(f"cannot use {where}: {error}")

    asking = [ask(where, reach) for where, reach in coordinators.items()]
    if isinstance(place, DaemonEndpoint):
        # Replicas, of which one leads. The others stand by, or are down, or frozen.
        tasks = [asyncio.create_task(each) for each in asking]
        for ended in asyncio.as_completed(tasks):
            await ended
            if survey.answers:
                break
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if survey.answers:
            return _Survey(survey.answers[:1])
    else:
        await asyncio.gather(*asking)
    if survey.problems and not (survey.answers or survey.unhosted):
        raise UnreachableError("; ".join(survey.problems))
    survey.answers.sort(key=lambda answer: [job.name for job in answer[1].jobs[:1]])
    return survey


def _own_sockets() -> list[str]:
    """Those of this user's jobs that have no endpoint."""
    names = set()
    prefix = f"@{machine_socket_prefix(os.getuid())}"
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/unix").read_text(errors="replace").split("\n"):
            if (name := line.rpartition(" ")[2]).startswith(prefix):
                names.add(name[1:])
    return sorted(names)


def _at(addresses: Sequence[tuple[str, int]]) -> _Coordinators:
    return {host_and_port(*address): partial(probe.reach, *address) for address in addresses}


async def _read_etcd(
    settings: EtcdSettings, job: str | None, survey: _Survey
) -> list[tuple[str, int]]:
    """The elected hosts to ask. What has no host goes into the survey."""
    from elastic.rendezvous.etcd import election
    from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError
    from elastic.rendezvous.etcd.election import Keys

    etcd = Etcd(settings)
    prefix = settings.prefix
    daemon = Keys.of_daemon(prefix)
    # Other jobs' hosts may be other people's, and have no business with this job's token.
    scope = f"{prefix}/jobs/" if job is None else Keys.of_job(prefix, job).scope
    try:
        values = {entry.key: entry.value for entry in await etcd.get_prefix(scope)}
        leader, _ = await etcd.get(daemon.election)
        leaderless = leader is None and await etcd.get_prefix(daemon.scope)
    except (EtcdUnavailableError, EtcdRefusedError) as error:
        raise UnreachableError(f"cannot use {settings}: {error}") from None
    finally:
        await etcd.close()

    elected = {key: value for key, value in values.items() if key.endswith("/host")}
    if leader and not (elected and job is not None):
        elected[leader.key] = leader.value
    if leaderless and not (values and job is not None):
        survey.problems.append(f"{settings} holds a daemon's jobs, but no replica leads")
    for key, value in values.items():
        if key.endswith("/record") and f"{key.removesuffix('record')}host" not in values:
            try:
                record = storage.load_job(f"etcd key {key}", value, None)
            except storage.FormatError as error:
                survey.problems.append(str(error))
                continue
            view = describe_job(record, None)
            if record.record.outcome is None:
                view = replace(view, reason="no launcher hosts its coordinator")
            survey.unhosted.append(view)

    addresses = []
    for key, value in elected.items():
        try:
            host = storage.load_contact(f"etcd key {key}", value)
        except storage.FormatError as error:
            survey.problems.append(str(error))
            continue
        if election.can_dial(host):
            addresses.append((host.address, host.port))
        else:
            survey.problems.append(f"{host.name} listens only on its own loopback. Ask from there")
    return addresses


async def _call(
    route: Route, security: Security, request: Describe | Order, reply: type[_T], timeout: float
) -> _T:
    method = f"/{codec.OPERATOR_SERVICE}/{codec.OPERATOR_METHODS[type(request)]}"
    async with channels.connect(route, security) as channel:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        try:
            data = await call(
                codec.encode(request), timeout=timeout, metadata=channels.token_metadata(security)
            )
        except grpc.aio.AioRpcError as error:
            code = error.code()
            codes = grpc.StatusCode
            if code in (codes.NOT_FOUND, codes.INVALID_ARGUMENT, codes.ABORTED):
                raise AdminRequestError(error.details()) from None
            why = (
                error.details()
                if code == channels.STANDBY
                else channels.explain_rejection(error, security)
            )
            raise UnreachableError(why or channels.explain_no_answer(route, security)) from None
    return codec.decode(reply, data)
