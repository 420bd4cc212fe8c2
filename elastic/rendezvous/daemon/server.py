"""Runs `elastic-rendezvous serve`: opens the storage and the ports, and stops cleanly."""

import asyncio
import contextlib
import logging
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from elastic.concurrency.tasks import first_of
from elastic.formatting import count
from elastic.net.address import host_and_port
from elastic.net.security import Security, SettingsError
from elastic.rendezvous.daemon.replica import Replica
from elastic.rendezvous.daemon.sqlite import DataDir
from elastic.rendezvous.daemon.web import serve_web
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.server.job_registry import JobRegistry
from elastic.rendezvous.server.service import PortTakenError, RendezvousServer

_log = logging.getLogger(__name__)

# Seconds between saves of a job's figures. Not in etcd, which keeps every version of a key.
_FIGURES_INTERVAL = 10.0
_SERVING = health_pb2.HealthCheckResponse.SERVING
_NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


@dataclass(frozen=True)
class DaemonConfig:
    """The flags of `serve`."""

    listen: tuple[str, int]
    http: tuple[str, int] | None
    # A data folder for a daemon that runs alone, or the etcd that replicas share.
    storage: Path | EtcdSettings
    security: Security
    # Seconds for which a job that has ended is listed.
    keep_past_for: float


async def serve(config: DaemonConfig) -> None:
    """Serves until SIGTERM or SIGINT."""
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    server = RendezvousServer(config.security)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server.grpc)

    async def on_role(leading: bool) -> None:
        await health_service.set(codec.SERVICE, _SERVING if leading else _NOT_SERVING)

    async with contextlib.AsyncExitStack() as stack:
        registry = None
        if isinstance(config.storage, Path):
            database = stack.enter_context(contextlib.closing(DataDir(config.storage)))
            registry = JobRegistry(
                "", database, keep_past_for=config.keep_past_for, figures_interval=_FIGURES_INTERVAL
            )
            registry.restore(database.load())
            _log.info("%s in %s", count(len(registry.jobs), "running job"), config.storage)
        await on_role(registry is not None)
        if config.http:
            try:
                web = await serve_web(*config.http, server.overview, config.security)
            except OSError:
                raise _cannot_listen("--http", config.http) from None
            stack.push_async_callback(web.close)
            scheme = "https" if config.security.tls else "http"
            _log.info("status page at %s://%s/", scheme, host_and_port(config.http[0], web.port))
        try:
            port = await server.start(host_and_port(*config.listen))
        except PortTakenError:
            raise _cannot_listen("--listen", config.listen) from None
        stack.push_async_callback(server.stop)
        stack.push_async_callback(health_service.enter_graceful_shutdown)
        listening_on = (config.listen[0], port)
        _log.info("listening on %s", host_and_port(*listening_on))

        if isinstance(config.storage, EtcdSettings):
            replica = Replica(
                server,
                config.storage,
                listening_on=listening_on,
                keep_past_for=config.keep_past_for,
                on_role=on_role,
            )
            work = replica.run()
        else:
            assert registry is not None
            work = server.serve(registry)
        await first_of(work, stopping.wait())
    _log.info("stopped; running jobs go on, and reconnect when a daemon is back")


def _cannot_listen(flag: str, address: tuple[str, int]) -> SettingsError:
    """Builds the error for a port. gRPC does not say why it failed, so this asks the kernel."""
    why = "Address already in use"
    try:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        socket.create_server(address, family=family).close()
    except OSError as error:
        why = str(error.strerror).partition(" (while")[0]
    return SettingsError(f"cannot listen on {host_and_port(*address)}: {why}. Give another {flag}.")
