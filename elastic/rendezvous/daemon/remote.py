"""An operator's side: finding coordinators, and asking them."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import grpc

from elastic.rendezvous import channels, probe, stored, wire
from elastic.rendezvous.endpoint import (
    DEFAULT_PORT,
    DaemonEndpoint,
    host_and_port,
    machine_socket_prefix,
)
from elastic.rendezvous.etcd.settings import EtcdSettings
from elastic.rendezvous.orders import Order, OrderError
from elastic.rendezvous.probe import Route, UnreachableError
from elastic.rendezvous.security import Security
from elastic.rendezvous.views import Describe, Done, Overview

ANSWER_TIMEOUT = 15.0
STATUS_TIMEOUT = 5.0

# Where to look; None is this machine.
Place = DaemonEndpoint | EtcdSettings | None
_Coordinators = dict[str, Callable[[], Awaitable[Route]]]
_T = TypeVar("_T")


async def describe(place: Place, security: Security) -> tuple[Overview, list[str]]:
    """Every job there, and what kept any coordinator from answering."""
    answers, problems = await _survey(place, security)
    # Daemon replicas are expected to stand by, as long as one leads.
    if answers and isinstance(place, DaemonEndpoint):
        problems = []
    return Overview(tuple(job for _, overview in answers for job in overview.jobs)), problems


async def give(order: Order, place: Place, security: Security) -> str:
    """Only ever to one coordinator, and only once: an order may not be safe to repeat."""
    answers, problems = await _survey(place, security)
    having = [route for route, seen in answers if any(job.name == order.job for job in seen.jobs)]
    if not having and (problems or len(answers) != 1):
        names = ", ".join(job.name for _, seen in answers for job in seen.jobs) or "none"
        raise OrderError("; ".join([f"no job {order.job} was found (found: {names})", *problems]))
    route = having[0] if having else answers[0][0]
    return (await _call(route, security, order, Done, ANSWER_TIMEOUT)).message


async def _survey(
    place: Place, security: Security
) -> tuple[list[tuple[Route, Overview]], list[str]]:
    answers, problems = [], []

    async def ask(where: str, reach: Callable[[], Awaitable[Route]]) -> None:
        try:
            route = await reach()
            answers.append(
                (route, await _call(route, security, Describe(), Overview, STATUS_TIMEOUT))
            )
        except UnreachableError as error:
            # On this machine we only guess where coordinators are.
            if place is not None or not isinstance(error, probe.PortClosedError):
                problems.append(f"cannot use {where}: {error}")

    coordinators = await _coordinators(place)
    await asyncio.gather(*(ask(where, reach) for where, reach in coordinators.items()))
    if not answers and problems:
        raise UnreachableError("; ".join(problems))
    return answers, problems


async def _coordinators(place: Place) -> _Coordinators:
    if isinstance(place, DaemonEndpoint):
        return _at(place.addresses)
    if isinstance(place, EtcdSettings):
        return _at(await _elected_hosts(place))
    local: _Coordinators = {
        f"@{name}": partial(probe.reach_socket, name) for name in _own_sockets()
    }
    return local | _at([("127.0.0.1", DEFAULT_PORT)])


def _own_sockets() -> list[str]:
    """Those of this user's jobs that have no endpoint."""
    names, prefix = set(), f"@{machine_socket_prefix(os.getuid())}"
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/unix").read_text(errors="replace").split("\n"):
            if (name := line.rpartition(" ")[2]).startswith(prefix):
                names.add(name[1:])
    return sorted(names)


def _at(addresses: Sequence[tuple[str, int]]) -> _Coordinators:
    return {host_and_port(*address): partial(probe.reach, *address) for address in addresses}


async def _elected_hosts(settings: EtcdSettings) -> list[tuple[str, int]]:
    from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError
    from elastic.rendezvous.etcd.tenure import Keys

    etcd = Etcd(settings)
    try:
        entries = await etcd.get_prefix(f"{settings.prefix}/jobs/")
        leader, _ = await etcd.get(Keys.of_daemon(settings.prefix).election)
    except (EtcdUnavailableError, EtcdRefusedError) as error:
        raise UnreachableError(f"cannot use {settings}: {error}") from None
    finally:
        await etcd.close()
    elected = [entry for entry in entries if entry.key.endswith("/host")] + [leader] * bool(leader)
    contacts = [stored.load_contact(f"etcd key {e.key}", e.value) for e in elected if e]
    return [(contact.address, contact.port) for contact in contacts]


async def _call(
    route: Route, security: Security, request: Describe | Order, reply: type[_T], timeout: float
) -> _T:
    method = f"/{wire.OPERATOR_SERVICE}/{wire.OPERATOR_METHODS[type(request)]}"
    async with channels.connect(route, security) as channel:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        try:
            data = await call(
                wire.encode(request), timeout=timeout, metadata=channels.credentials(security)
            )
        except grpc.aio.AioRpcError as error:
            code, codes = error.code(), grpc.StatusCode
            if code in (codes.NOT_FOUND, codes.INVALID_ARGUMENT, codes.ABORTED):
                raise OrderError(error.details()) from None
            why = (
                error.details() if code == channels.STANDBY else channels.rejection(error, security)
            )
            raise UnreachableError(why or channels.no_answer(security)) from None
    return wire.decode(reply, data)
