"""Everything a node is told to do, checked before it does any of it."""

import argparse
import math
import os
import re
import shlex
import shutil
import signal
from collections.abc import Mapping
from dataclasses import dataclass, replace

from elastic.errors import TrainingError
from elastic.launcher.config import paddle_flags, values
from elastic.launcher.config.command import WorkerCommand, read_command
from elastic.launcher.config.paddle import PaddleConfig, read_workers
from elastic.launcher.config.rendezvous import (
    RendezvousConf,
    RendezvousConfig,
    is_static,
    read_conf,
    read_meeting,
)
from elastic.launcher.errors import UsageError
from elastic.launcher.health.hang_limits import read_hang_timeout
from elastic.launcher.platform import devices, slurm
from elastic.mesh import MeshError, MeshSpec
from elastic.net.address import split_host_and_port
from elastic.net.security import ETCD_PASSWORD_VARIABLE, TOKEN_VARIABLE
from elastic.rendezvous.coordinator.membership import MAX_NODES
from elastic.rendezvous.protocol.messages import JobSpec
from elastic.snapshot import config
from elastic.snapshot.config import RecoveryConfig, read_recovery_config


def read_rescue_roots(flag: str | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the folders in which a run may get one of its own, the best first."""
    try:
        return config.read_rescue_roots(flag, environ)
    except TrainingError as error:
        raise UsageError(str(error)) from None


DEFAULT_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
DEFAULT_SHUTDOWN_TIMEOUT = 30.0
# After a crash or a loss there is no step to finish, and a worker may be stuck in a collective.
DEFAULT_ABORT_TIMEOUT = 5.0
# A node that is the whole job has nobody to hold up, so it may be suspended for any time.
_A_YEAR = 365 * 24 * 3600.0
_HOME_PATH = re.compile(r"~[\w.-]*/")
# Scripts log their environment.
_SECRETS = (TOKEN_VARIABLE, ETCD_PASSWORD_VARIABLE)


@dataclass(frozen=True)
class LogConfig:
    directory: str | None
    # For each local rank, a mask of streams: 1 is stdout and 2 is stderr.
    to_file: tuple[int, ...]
    to_console: tuple[int, ...]
    filters: tuple[tuple[str, ...], tuple[str, ...]]
    prefix_template: str


@dataclass(frozen=True)
class LaunchConfig:
    command: WorkerCommand
    meeting: RendezvousConfig
    spec: JobSpec
    workers: int
    role: str
    node_rank: int | None
    node_rank_is_exclusive: bool
    local_addr: str | None
    local_nodes: int | None
    conf: RendezvousConf
    health_command: tuple[str, ...]
    notice_file: str | None
    notice_command: tuple[str, ...]
    warm: bool
    virtual_local_rank: bool
    signals: tuple[signal.Signals, ...]
    # What a scheduler may send to every process before a time limit. Workers get SIGTERM instead.
    time_limit_signals: tuple[signal.Signals, ...]
    shutdown_timeout: float
    abort_timeout: float
    # None if it is to be learned, and infinite if it is off.
    hang_timeout: float | None
    recovery: RecoveryConfig
    # Where a rescue checkpoint may go, the best first. Empty with `--rescue-dir off`.
    rescue_roots: tuple[str, ...]
    logs: LogConfig
    events: str | None
    # None unless the workers may use Paddle.
    paddle: PaddleConfig | None
    # The launcher's, as it was started, less our secrets.
    environment: Mapping[str, str]
    # About a command that works, but probably not as meant.
    warning: str


def read_config(flags: argparse.Namespace, environ: Mapping[str, str]) -> LaunchConfig:
    _refuse_unsupported(flags)
    has_paddles_flags = paddle_flags.translate(flags, environ)
    warning = slurm.warning(flags, environ)
    own_name = flags.rdzv_id
    flags, environ = slurm.fill_in(flags, environ)
    command = read_command(flags, environ)
    workers, paddle = read_workers(flags, command, has_paddles_flags, environ)
    if flags.virtual_local_rank:
        devices.virtual_rank_environment(workers - 1, environ)
    if flags.start_method not in (None, "spawn", "fork", "forkserver"):
        raise UsageError(f"--start-method must be forkserver or spawn, not {flags.start_method!r}.")
    if flags.monitor_interval is not None:
        values.duration("--monitor-interval", flags.monitor_interval)

    local_nodes = node_rank = None
    if flags.local_nodes is not None:
        local_nodes = values.whole_number("--local-nodes", flags.local_nodes, least=1, most=1024)
    if flags.node_rank is not None:
        node_rank = values.whole_number("--node-rank", flags.node_rank, most=MAX_NODES)
    conf = read_conf(flags.rdzv_conf or "")
    spec = _read_spec(flags, conf, workers, local_nodes)
    is_ranked = is_static(flags) and spec.min_nodes == spec.max_nodes > 1
    if is_ranked and node_rank is not None and node_rank >= spec.max_nodes:
        raise UsageError(
            f"--node-rank {node_rank} is too high for --nnodes {spec.max_nodes}. It counts from 0."
        )
    timeout = _read_shutdown_timeout(flags, environ)
    signals = values.signals("--signals-to-handle", flags.signals_to_handle or DEFAULT_SIGNALS)
    meeting = read_meeting(flags, conf, command, spec, environ)
    return LaunchConfig(
        command=command,
        meeting=replace(meeting, is_named=meeting.job == own_name),
        spec=spec,
        workers=workers,
        role=flags.role or "default",
        node_rank=node_rank,
        node_rank_is_exclusive=is_static(flags),
        local_addr=_read_local_addr(flags.local_addr),
        local_nodes=local_nodes,
        conf=conf,
        health_command=_read_words("--health-command", flags.health_command, environ),
        notice_file=_read_notice_file(flags.notice_file),
        notice_command=_read_words("--notice-command", flags.notice_command, environ),
        warm=flags.start_method != "spawn" and command.can_start_warm,
        virtual_local_rank=flags.virtual_local_rank,
        signals=signals,
        time_limit_signals=slurm.time_limit_signals(signals, environ),
        shutdown_timeout=DEFAULT_SHUTDOWN_TIMEOUT if timeout is None else timeout,
        abort_timeout=DEFAULT_ABORT_TIMEOUT if timeout is None else timeout,
        hang_timeout=read_hang_timeout(flags.hang_timeout),
        recovery=_read_recovery(flags, environ),
        rescue_roots=read_rescue_roots(flags.rescue_dir, environ),
        logs=_read_logs(flags, environ, workers),
        events=flags.events or None,
        paddle=paddle,
        environment={name: value for name, value in environ.items() if name not in _SECRETS},
        warning=warning,
    )


def _refuse_unsupported(flags: argparse.Namespace) -> None:
    if flags.numa_binding:
        raise UsageError(
            "--numa-binding is not supported. Bind in the script with os.sched_setaffinity, "
            "or run a numactl wrapper with --no-python."
        )
    if flags.logs_specs not in (None, "", "default"):
        raise UsageError("--logs-specs is not supported. Use --log-dir, --redirects and --tee.")
    if flags.event_log_handler not in (None, "", "null"):
        raise UsageError("--event-log-handler is not supported. Use --events FILE.")


def _read_spec(
    flags: argparse.Namespace, conf: RendezvousConf, workers: int, local_nodes: int | None
) -> JobSpec:
    size = values.job_size(str(local_nodes or 1) if flags.nnodes is None else flags.nnodes)
    least = size.min_nodes
    most = size.max_nodes
    try:
        mesh = MeshSpec.parse("dp=auto" if flags.mesh is None else flags.mesh)
    except MeshError as error:
        raise UsageError(str(error)) from None
    try:
        if not flags.uneven_nodes:
            mesh.check_fits(least, most, workers, only=size.node_counts)
    except MeshError as error:
        hint = " If nodes differ in their number of workers, add --uneven-nodes." * (most > 1)
        raise UsageError(f"{error}{hint}") from None

    max_restarts = 0 if least == most else 3
    if flags.max_restarts is not None:
        max_restarts = values.whole_number("--max-restarts", flags.max_restarts, most=2**63)
        # People write a huge number to mean no limit, and the wire has 32 bits.
        max_restarts = min(max_restarts, 2**32 - 1)
    grow = flags.grow_interval or "0"
    settings = dict(conf.job_settings)
    if most == 1 and local_nodes is None:
        settings["heartbeat_timeout"] = _A_YEAR
    grow_interval = math.inf if grow == "never" else values.duration("--grow-interval", grow)
    return JobSpec(
        **vars(size),
        mesh=str(mesh),
        max_restarts=max_restarts,
        grow_interval=grow_interval,
        **settings,
    )


def _read_recovery(flags: argparse.Namespace, environ: Mapping[str, str]) -> RecoveryConfig:
    try:
        return read_recovery_config(environ, vars(flags))
    except TrainingError as error:
        raise UsageError(str(error)) from None


def _read_notice_file(path: str | None) -> str | None:
    if path and os.path.isdir(path):
        raise UsageError(f"--notice-file {path!r} is a folder. Name a file that will appear.")
    return os.path.abspath(path) if path else None


def _read_words(flag: str, text: str | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(text or ""))
    except ValueError as error:
        raise UsageError(f"{flag} cannot be read: {error}. Check its quotes.") from None
    # No shell runs it, and `test -e ~/notice` would otherwise never succeed.
    words = tuple(values.path(flag, word) if _HOME_PATH.match(word) else word for word in words)
    if words and not shutil.which(words[0], path=environ.get("PATH")):
        raise UsageError(
            f"{flag} names {words[0]!r}, which is not a program here. "
            "It runs without a shell; for one, write sh -c '...'."
        )
    return words


def _read_local_addr(text: str | None) -> str | None:
    if not text:
        return None
    try:
        host, port = split_host_and_port(text, -1)
    except ValueError:
        port = 0
    if port != -1:
        raise UsageError(f"--local-addr must be an address or a name with no port, not {text!r}.")
    return host


def _read_shutdown_timeout(flags: argparse.Namespace, environ: Mapping[str, str]) -> float | None:
    if flags.shutdown_timeout is not None:
        return values.duration("--shutdown-timeout", flags.shutdown_timeout)
    variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    return values.duration(variable, environ[variable]) if environ.get(variable) else None


def _read_logs(flags: argparse.Namespace, environ: Mapping[str, str], workers: int) -> LogConfig:
    redirects = values.streams_by_rank("--redirects", flags.redirects or "0", workers)
    tee = values.streams_by_rank("--tee", flags.tee or "0", workers)
    wanted = values.comma_list(flags.local_ranks_filter or "")
    shown = {values.whole_number("--local-ranks-filter", rank) for rank in wanted}
    if shown and min(shown) >= workers:
        raise UsageError(
            f"--local-ranks-filter would show no worker: local ranks here are 0 to {workers - 1}."
        )
    shown = shown or set(range(workers))
    discard = flags.log_dir == "/dev/null"
    directory = None if discard else flags.log_dir or None
    ranks = range(workers)
    filters = (
        values.comma_list(flags.duplicate_stdout_filters or ""),
        values.comma_list(flags.duplicate_stderr_filters or ""),
    )
    return LogConfig(
        directory=directory,
        to_file=tuple(0 if discard else 3 if directory else redirects[r] | tee[r] for r in ranks),
        to_console=tuple((3 & ~redirects[r] | tee[r]) * (r in shown) for r in ranks),
        filters=((), ()) if discard else filters,
        prefix_template=environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "[rank${rank}]: "),
    )
