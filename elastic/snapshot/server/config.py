"""What the snapshot server needs to know of its launcher's settings."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass

from elastic.net.security import Security
from elastic.snapshot.config import RecoveryConfig
from elastic.snapshot.metadata import Location


@dataclass(frozen=True)
class ServerConfig:
    """The settings of one node's `SnapshotServer`."""

    recovery: RecoveryConfig
    security: Security
    # Of the processes that the server starts.
    environment: Mapping[str, str]
    # A checkpoint writer blocks these, so that it outlasts a signal to every process of the job.
    stop_signals: frozenset[signal.Signals]
    # In seconds, from a stop signal to the exit.
    shutdown_timeout: float
    # On this node.
    workers: int
    # The folders under which a rescue checkpoint may go, the best first.
    rescue_roots: tuple[str, ...]
    # The path or module that the workers run.
    script: str
    job_name: str
    # Otherwise the name is a default, which other jobs share.
    is_job_named: bool
    has_other_machines: bool
    location: Location
