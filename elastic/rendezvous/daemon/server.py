"""`elastic-rendezvous serve`: the ports, the storage, and a clean stop."""

import asyncio
import contextlib
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from elastic.formatting import count
from elastic.net.address import host_and_port
from elastic.net.machine import this_machine
from elastic.net.security import Security, SettingsError
from elastic.rendezvous.daemon.sqlite import DataDir
from elastic.rendezvous.daemon.web import serve_web
from elastic.rendezvous.etcd import election
from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError
from elastic.rendezvous.etcd.election import Keys, LeaderLease, first_of
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.job_registry import JobRegistry, log
from elastic.rendezvous.server.service import PortTakenError, RendezvousServer
from elastic.rendezvous.server.storage import LeaderAddress

# MERGED
# One of several daemons on one etcd: it leads, or it stands by to.


LEASE_TTL = 4.0
_RETRY = 0.25


class Replica:
    def __init__(
        self,
        server: RendezvousServer,
        settings: EtcdSettings,
        listening: tuple[str, int],
        keep_past_for: float,
        on_role: Callable[[bool], Awaitable[None]],
    ) -> None:
        self._server = server
        self._settings = settings
        self._listening = listening
        self._keep_past_for = keep_past_for
        self._on_role = on_role
        self._etcd = Etcd(settings)
        self._keys = Keys.of_daemon(settings.prefix)
        self._id = secrets.token_hex(8)
        self._told = ""
        self._admitted = False

    async def run(self) -> None:
        """Until cancelled. Raises if etcd refuses us from the start."""
        try:
            while True:
                try:
                    await self._take_part()
                except (EtcdUnavailableError, EtcdRefusedError) as error:
                    if isinstance(error, EtcdRefusedError) and not self._admitted:
                        raise
                    self._stand_by(f"it cannot use {self._settings}: {error}")
                    await asyncio.sleep(_RETRY)
        finally:
            await self._etcd.close()

    async def _take_part(self) -> None:
        """Lead or follow for one term."""
        key = self._keys.election
        entry, revision = await self._etcd.get(key)
        self._admitted = True
        leader = storage.load_contact(f"etcd key {key}", entry.value) if entry else None
        contact = await self._contact()
        if (
            entry
            and leader
            and not (_has_our_port(leader, contact) or await election.is_dead(leader))
        ):
            where = host_and_port(leader.address, leader.port)
            self._stand_by(f"{leader.name} at {where} leads")
            changed = self._etcd.wait_for_change(key, revision, entry.revision)
            await election.first_of(changed, _until_dead(leader))
            return

        tenure = LeaderLease(self._etcd, self._keys, LEASE_TTL, time.monotonic)
        try:
            if await tenure.campaign(contact, entry.revision if entry else 0):
                await self._lead(tenure)
        finally:
            await self._on_role(False)
            await tenure.resign()

    async def _contact(self) -> LeaderAddress:
        address, port = self._listening
        if address in ("0.0.0.0", "::"):
            address = await self._etcd.own_address()
        return LeaderAddress(self._id, socket.gethostname(), address, port, this_machine())

    async def _lead(self, tenure: LeaderLease) -> None:
        office = JobRegistry("", tenure, keep_past_for=self._keep_past_for)

        async def hold() -> None:
            office.restore(await tenure.load())
            self._told = ""
            log.info(
                "leading, with %s from %s", count(len(office.jobs), "running job"), self._settings
            )
            await self._on_role(True)
            await self._server.hold(office)

        await election.serve_term(hold(), self._etcd, self._keys, tenure, LEASE_TTL)
        self._stand_by("its term has ended")

    def _stand_by(self, why: str) -> None:
        self._server.standby = f"this replica stands by: {why}"
        if why != self._told:
            self._told = why
            log.info("standing by: %s", why)


def _has_our_port(leader: LeaderAddress, us: LeaderAddress) -> bool:
    """Then it is ourselves, or the process that we were before a restart."""
    return (leader.machine, leader.address, leader.port) == (us.machine, us.address, us.port)


async def _until_dead(leader: LeaderAddress) -> None:
    """A connection that we hold open closes the moment its process dies."""
    if not election.can_dial(leader):
        await asyncio.Event().wait()
    while not await election.is_dead(leader):
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(leader.address, leader.port)
            with contextlib.closing(writer):
                while await reader.read(4096):
                    pass
        await asyncio.sleep(_RETRY / 5)


_SERVING = health_pb2.HealthCheckResponse.SERVING
_NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


@dataclass(frozen=True)
class DaemonConfig:
    listen: tuple[str, int]
    http: tuple[str, int] | None
    storage: Path | EtcdSettings
    security: Security
    keep_past_for: float


async def serve(config: DaemonConfig) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    server = RendezvousServer(config.security)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server.grpc)

    async def on_role(leading: bool) -> None:
        await checks.set(codec.SERVICE, _SERVING if leading else _NOT_SERVING)

    async with contextlib.AsyncExitStack() as stack:
        office = None
        if isinstance(config.storage, Path):
            ledger = stack.enter_context(contextlib.closing(DataDir(config.storage)))
            office = JobRegistry("", ledger, keep_past_for=config.keep_past_for)
            office.restore(ledger.load())
            log.info("%s in %s", count(len(office.jobs), "running job"), config.storage)
        await on_role(office is not None)
        if config.http:
            try:
                web = await serve_web(*config.http, server.overview, config.security)
            except OSError:
                raise _cannot_listen("--http", config.http) from None
            stack.push_async_callback(web.close)
            scheme = "https" if config.security.tls else "http"
            log.info("status page at %s://%s/", scheme, host_and_port(config.http[0], web.port))
        try:
            listening = config.listen[0], await server.start(host_and_port(*config.listen))
        except PortTakenError:
            raise _cannot_listen("--listen", config.listen) from None
        stack.push_async_callback(server.stop)
        stack.push_async_callback(checks.enter_graceful_shutdown)
        log.info("listening on %s", host_and_port(*listening))

        if isinstance(config.storage, EtcdSettings):
            work = Replica(server, config.storage, listening, config.keep_past_for, on_role).run()
        else:
            assert office is not None
            work = server.hold(office)
        await first_of(work, stopping.wait())
    log.info("stopped; running jobs go on, and reconnect when a daemon is back")


def _cannot_listen(flag: str, address: tuple[str, int]) -> SettingsError:
    """gRPC does not say why, so ask the kernel."""
    why = "Address already in use"
    try:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        socket.create_server(address, family=family).close()
    except OSError as error:
        why = str(error.strerror).partition(" (while")[0]
    return SettingsError(f"cannot listen on {host_and_port(*address)}: {why}. Give another {flag}.")
