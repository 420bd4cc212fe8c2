"""Derives the snapshot server's settings from the launcher's."""

from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.platform import slurm
from elastic.launcher.process.spawn_server import STOP_SIGNALS
from elastic.net.machine import this_host
from elastic.snapshot.metadata import Location
from elastic.snapshot.server.config import ServerConfig


def snapshot_server_config(config: LaunchConfig) -> ServerConfig:
    """Picks out what the snapshot server needs, since it imports nothing of the launcher."""
    return ServerConfig(
        recovery=config.recovery,
        security=config.rendezvous.security,
        environment=config.environment,
        stop_signals=STOP_SIGNALS,
        shutdown_timeout=config.shutdown_timeout,
        workers=config.workers,
        rescue_roots=config.rescue_roots,
        script=config.command.target,
        job_name=config.rendezvous.job,
        is_job_named=config.rendezvous.is_named,
        has_other_machines=config.spec.max_nodes > (config.flags.local_nodes or 1),
        location=Location(
            machine=config.flags.machine or this_host(),
            zone=config.flags.zone or slurm.zone(config.environment),
        ),
    )
