"""Builds a node's whole configuration, and checks it before the node does anything."""

import argparse
import logging
import shutil
import signal
from collections.abc import Mapping
from dataclasses import dataclass, replace

from elastic.errors import TrainingError
from elastic.launcher.config import paddle_flags
from elastic.launcher.config.command import WorkerCommand, read_command
from elastic.launcher.config.flags import (
    DEFAULT_ABORT_TIMEOUT,
    DEFAULT_ELASTIC_RESTARTS,
    DEFAULT_SHUTDOWN_TIMEOUT,
    Flags,
    read_flags,
)
from elastic.launcher.config.paddle import PaddleConfig, read_workers
from elastic.launcher.config.rendezvous import RendezvousConfig, read_rendezvous
from elastic.launcher.errors import UsageError
from elastic.launcher.platform import devices, slurm
from elastic.mesh import MeshError
from elastic.net.security import ETCD_PASSWORD_VARIABLE, TOKEN_VARIABLE, SettingsError
from elastic.options import OptionError
from elastic.rendezvous.protocol.messages import JobSpec, Size
from elastic.snapshot.config import RecoveryConfig, read_recovery_config, read_rescue_roots

_log = logging.getLogger(__name__)

_BOTH_STREAMS = 3
_A_YEAR = 365 * 24 * 3600.0
# Workers do not get these, since scripts log their environment.
_SECRETS = (TOKEN_VARIABLE, ETCD_PASSWORD_VARIABLE)


@dataclass(frozen=True)
class LogConfig:
    """Where the workers' output goes."""

    directory: str | None
    # For each local rank, a mask of streams: 1 is stdout and 2 is stderr.
    to_file: tuple[int, ...]
    to_console: tuple[int, ...]
    # For stdout and for stderr, the texts whose lines are copied to a file of their own.
    filters: tuple[tuple[str, ...], tuple[str, ...]]
    prefix_template: str


@dataclass(frozen=True)
class LaunchConfig:
    """The flags, and what follows from several of them or from the machine."""

    flags: Flags
    command: WorkerCommand
    rendezvous: RendezvousConfig
    # What all nodes of the job must agree on.
    spec: JobSpec
    workers: int
    # Whether workers are forked from a server that has made their imports.
    warm: bool
    # What a scheduler may send to every process before a time limit. Workers get SIGTERM instead.
    time_limit_signals: tuple[signal.Signals, ...]
    # The seconds that workers get to stop when that is planned, and after a failure.
    shutdown_timeout: float
    abort_timeout: float
    recovery: RecoveryConfig
    # Where a rescue checkpoint may go, the best first. Empty with `--rescue-dir off`.
    rescue_roots: tuple[str, ...]
    logs: LogConfig
    # None unless the workers may use Paddle.
    paddle: PaddleConfig | None
    # The launcher's, as it was started, less our secrets.
    environment: Mapping[str, str]
    # About a command that works, but probably not as meant.
    warning: str

    @property
    def is_single_node(self) -> bool:
        """Whether this node is the whole job, so that no other can take its place."""
        return self.spec.max_nodes == 1 and not self.flags.local_nodes

    @property
    def counted(self) -> str:
        """The value of `--nproc-per-node`, such as `gpu`, in lower case."""
        return (self.flags.nproc_per_node or "").strip().lower()


def read_config(typed: argparse.Namespace, environ: Mapping[str, str]) -> LaunchConfig:
    """Makes the configuration from what `parse_flags` returns, or raises a `UsageError`."""
    try:
        return _read_config(typed, environ)
    except (OptionError, SettingsError, TrainingError) as error:
        raise UsageError(str(error)) from None


def _read_config(typed: argparse.Namespace, environ: Mapping[str, str]) -> LaunchConfig:
    # Paddle's flags and Slurm's allocation supply the text of flags that were left out.
    has_paddle_flags = paddle_flags.translate(typed, environ)
    warning = slurm.warning(typed, environ)
    typed_name = typed.rdzv_id
    typed, environ = slurm.fill_in(typed, environ)

    flags = read_flags(vars(typed), environ)
    command = read_command(flags, typed.command, environ)
    workers, paddle = read_workers(
        typed, command, has_paddle_flags=has_paddle_flags, environ=environ
    )
    if flags.virtual_local_rank:
        # Raises if the last worker would have no GPU.
        devices.virtual_rank_environment(workers - 1, environ)
    _check_program("--health-command", flags.health_command, environ)
    _check_program("--notice-command", flags.notice_command, environ)
    spec = _read_spec(flags, workers)
    _check_node_rank(flags, spec)
    rendezvous = read_rendezvous(flags, typed=typed, command=command, spec=spec, environ=environ)
    _log.debug("job %s at %s: %d workers, %s", rendezvous.job, rendezvous.endpoint, workers, spec)

    shutdown_timeout = flags.shutdown_timeout
    if shutdown_timeout is None:
        shutdown_timeout = DEFAULT_SHUTDOWN_TIMEOUT
    abort_timeout = flags.abort_timeout
    if abort_timeout is None:
        abort_timeout = min(DEFAULT_ABORT_TIMEOUT, shutdown_timeout)
    return LaunchConfig(
        flags=flags,
        command=command,
        rendezvous=replace(rendezvous, is_named=rendezvous.job == typed_name),
        spec=spec,
        workers=workers,
        warm=flags.start_method != "spawn" and command.can_start_warm,
        time_limit_signals=slurm.time_limit_signals(flags.signals_to_handle, environ),
        shutdown_timeout=shutdown_timeout,
        abort_timeout=abort_timeout,
        recovery=read_recovery_config(environ, vars(typed)),
        rescue_roots=read_rescue_roots(typed.rescue_dir, environ),
        logs=_read_logs(flags, workers, environ),
        paddle=paddle,
        environment={name: value for name, value in environ.items() if name not in _SECRETS},
        warning=warning,
    )


def _check_program(flag: str, words: tuple[str, ...], environ: Mapping[str, str]) -> None:
    if words and not shutil.which(words[0], path=environ.get("PATH")):
        raise UsageError(
            f"{flag} names {words[0]!r}, which is not a program here. "
            "It runs without a shell; for one, write sh -c '...'."
        )


def _check_node_rank(flags: Flags, spec: JobSpec) -> None:
    has_fixed_ranks = flags.is_static and spec.min_nodes == spec.max_nodes > 1
    if has_fixed_ranks and flags.node_rank is not None and flags.node_rank >= spec.max_nodes:
        raise UsageError(
            f"--node-rank {flags.node_rank} is too high for --nnodes {spec.max_nodes}. "
            "It counts from 0."
        )


def _read_spec(flags: Flags, workers: int) -> JobSpec:
    size = flags.nnodes or Size.of([flags.local_nodes or 1])
    if not flags.uneven_nodes:
        _check_mesh_fits(flags, size, workers)
    max_restarts = flags.max_restarts
    if max_restarts is None:
        max_restarts = 0 if size.min_nodes == size.max_nodes else DEFAULT_ELASTIC_RESTARTS
    conf = flags.rdzv_conf
    # A node that is the whole job has nobody to hold up, so it may be suspended for any time.
    is_single_node = size.max_nodes == 1 and flags.local_nodes is None
    return JobSpec(
        min_nodes=size.min_nodes,
        max_nodes=size.max_nodes,
        node_counts=size.node_counts,
        mesh=str(flags.mesh),
        max_restarts=max_restarts,
        grow_interval=flags.grow_interval,
        last_call_timeout=conf.last_call_timeout,
        heartbeat_timeout=_A_YEAR if is_single_node else conf.heartbeat_timeout,
        grace_period=conf.grace_period,
        healthy_period=conf.healthy_period,
        set_aside_after=conf.set_aside_after,
    )


def _check_mesh_fits(flags: Flags, size: Size, workers: int) -> None:
    try:
        flags.mesh.check_fits(size.min_nodes, size.max_nodes, workers, only=size.node_counts)
    except MeshError as error:
        message = str(error)
        if size.max_nodes > 1:
            message += " If nodes differ in their number of workers, add --uneven-nodes."
        raise UsageError(message) from None


def _read_logs(flags: Flags, workers: int, environ: Mapping[str, str]) -> LogConfig:
    shown = flags.local_ranks_filter or range(workers)
    if min(shown) >= workers:
        raise UsageError(
            f"--local-ranks-filter would show no worker: local ranks here are 0 to {workers - 1}."
        )
    discards_files = flags.log_dir == "/dev/null"
    to_file = []
    to_console = []
    for rank in range(workers):
        redirected = flags.redirects.of(rank)
        teed = flags.tee.of(rank)
        if discards_files:
            to_file.append(0)
        elif flags.log_dir:
            to_file.append(_BOTH_STREAMS)
        else:
            to_file.append(redirected | teed)
        to_console.append((_BOTH_STREAMS & ~redirected) | teed if rank in shown else 0)
    filters = (flags.duplicate_stdout_filters, flags.duplicate_stderr_filters)
    return LogConfig(
        directory=None if discards_files else flags.log_dir,
        to_file=tuple(to_file),
        to_console=tuple(to_console),
        filters=((), ()) if discards_files else filters,
        prefix_template=environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "[rank${rank}]: "),
    )
