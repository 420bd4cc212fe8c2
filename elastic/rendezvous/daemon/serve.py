"""`elastic-rendezvous serve`: the ports, the storage, and a clean stop."""

import asyncio
import contextlib
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from elastic.phrases import count
from elastic.rendezvous import wire
from elastic.rendezvous.daemon.data_dir import DataDir
from elastic.rendezvous.daemon.replica import Replica
from elastic.rendezvous.daemon.web import serve_web
from elastic.rendezvous.endpoint import host_and_port
from elastic.rendezvous.etcd.election import first_of
from elastic.rendezvous.etcd.settings import EtcdSettings
from elastic.rendezvous.office import Office, log
from elastic.rendezvous.security import Security, SettingsError
from elastic.rendezvous.server import PortTakenError, RendezvousServer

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
        await checks.set(wire.SERVICE, _SERVING if leading else _NOT_SERVING)

    async with contextlib.AsyncExitStack() as stack:
        office = None
        if isinstance(config.storage, Path):
            ledger = stack.enter_context(contextlib.closing(DataDir(config.storage)))
            office = Office("", ledger, keep_past_for=config.keep_past_for)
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
