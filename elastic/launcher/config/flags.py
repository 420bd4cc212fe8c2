"""The table of `elastic-run`'s flags.

To add a flag, add a field to `Flags`, and use it as `config.flags.NAME`. The field gives the flag
its name, its `PET_` variable, its line in `--help` and its row in `docs/reference/flags.md`. Then
run `python -m tests.project.flags_page` and `python -m tests.project.public_surface`.

Workers' variables come from `workers/env.py`. Any other set-up of a worker's process must reach
both ways of starting one: cold, in `process/reaper.py`, and forked, in `forkserver/server.py`. If
`--check` must not obey the flag, reset it in `preflight/cli.py`.
"""
# The calls in `Flags` make fields, and not shared defaults.
# ruff: noqa: RUF009

import dataclasses
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from elastic.launcher.config import paddle_flags, parsers
from elastic.launcher.config.parsers import StreamMasks
from elastic.launcher.config.rdzv_conf import RendezvousConf, parse_rdzv_conf
from elastic.mesh import MeshSpec
from elastic.options import Option, comma_list, duration, read_options, whole_number
from elastic.rendezvous.coordinator.membership import MAX_NODES
from elastic.rendezvous.options import ETCD_OPTIONS, SECURITY_OPTIONS
from elastic.rendezvous.protocol.messages import Size
from elastic.snapshot.config import OPTIONS as RECOVERY_OPTIONS

DEFAULT_MASTER_PORT = 29500
DEFAULT_SHUTDOWN_TIMEOUT = 30.0
# After a crash or a loss there is no step to finish, and a worker may be stuck in a collective.
DEFAULT_ABORT_TIMEOUT = 5.0
DEFAULT_ELASTIC_RESTARTS = 3
_MOST_LOCAL_NODES = 1024


def _row(group: str, *arguments: Any, **settings: Any) -> Any:
    """Makes a field of `Flags`, from the arguments that `Option` takes after the flag."""
    return dataclasses.field(metadata={"group": group, "arguments": arguments, "more": settings})


_size = partial(_row, "size")
_rendezvous = partial(_row, "rendezvous")
_restarts = partial(_row, "restarts")
_program = partial(_row, "what to run")
_logs = partial(_row, "logs")


@dataclass(frozen=True)
class Flags:
    """The parsed value of each flag.

    A row is a placeholder (empty for a switch), the help, a parser, and any keywords of `Option`.
    """

    # fmt: off
    nnodes: Size | None = _size(
        "MIN:MAX", "how many nodes the job runs on: a number, a range, or a list such as 2,4,8",
        parsers.job_size, default_help="1")
    nproc_per_node: str | None = _size(
        "N", "workers on this node: a number, auto, cpu, gpu, xpu or custom", default_help="1")
    mesh: MeshSpec = _size(
        "SPEC", "sizes of dp, pp, sharding, sp, tp and ep", parsers.mesh, default="dp=auto")
    uneven_nodes: bool = _size(
        "", "do not assume that other nodes have as many workers as this one")
    local_nodes: int | None = _size(
        "N", "start N nodes on this machine",
        partial(whole_number, least=1, most=_MOST_LOCAL_NODES))
    grow_interval: float = _size(
        "SECONDS", "least time before a restart to grow, or never",
        parsers.duration_or_never, default="0", may_be_empty=True)

    rdzv_endpoint: str | None = _rendezvous(
        "HOST:PORT,...", "where nodes meet", default_help="on this machine only")
    rdzv_id: str | None = _rendezvous(
        "NAME", "the job's name",
        parsers.job_name, default_help="made from the script and its arguments")
    rdzv_backend: str = _rendezvous(
        "NAME", "etcd, daemon, or static or c10d for the embedded coordinator", default="static")
    rdzv_conf: RendezvousConf = _rendezvous(
        "KEY=VALUE,...", "join_timeout, last_call_timeout, heartbeat_timeout and other keys",
        parse_rdzv_conf, default="")
    standalone: bool = _rendezvous(
        "", "a private job that no other launcher can join")
    local_addr: str | None = _rendezvous(
        "ADDRESS", "the address at which other nodes reach this one",
        parsers.host, may_be_empty=True)
    node_rank: int | None = _rendezvous(
        "N", "this node's place in the order of ranks", partial(whole_number, most=MAX_NODES))
    machine: str | None = _rendezvous(
        "NAME", "the machine that this node runs on; its snapshots are copied to another",
        parsers.location, default_help="told by the kernel's boot id",
        variable="ELASTIC_MACHINE", may_be_empty=True)
    zone: str | None = _rendezvous(
        "NAME", "the rack or zone that this node runs in; its snapshots are copied to another",
        parsers.location, default_help="Slurm's leaf switch or block",
        variable="ELASTIC_ZONE", may_be_empty=True)
    master_addr: str | None = _rendezvous(
        "HOST", "the endpoint's host, for a static job")
    master_port: int | None = _rendezvous(
        "PORT", "the endpoint's port, for a static job",
        partial(whole_number, most=65535), default_help=str(DEFAULT_MASTER_PORT), may_be_empty=True)

    max_restarts: int | None = _restarts(
        "N", "failures of the script that the job rides out",
        parsers.restart_count, default_help=f"0, or {DEFAULT_ELASTIC_RESTARTS} with MIN:MAX")
    start_method: str = _restarts(
        "METHOD", "forkserver for warm starts, or spawn for a new interpreter for each worker",
        parsers.start_method, default="forkserver")
    signals_to_handle: tuple[signal.Signals, ...] = _restarts(
        "SIG,...", "signals to pass on to the workers",
        parsers.signals, default="SIGTERM,SIGINT,SIGHUP,SIGQUIT", may_be_empty=True)
    shutdown_timeout: float | None = _restarts(
        "SECONDS", "how long workers get for a planned stop, before SIGKILL",
        duration, variable="TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
        default_help=f"{DEFAULT_SHUTDOWN_TIMEOUT:g}")
    abort_timeout: float | None = _restarts(
        "SECONDS", "how long workers get after a failure, unless they are still saving",
        duration, default_help=f"{DEFAULT_ABORT_TIMEOUT:g}, or --shutdown-timeout if less")
    # None if it is to be learned, and infinite if it is off.
    hang_timeout: float | None = _restarts(
        "SECONDS", "the longest step of job.steps, auto to learn it, or off",
        parsers.hang_timeout, default="auto")
    health_command: tuple[str, ...] = _restarts(
        "COMMAND", "must exit 0 before a node that was set aside returns",
        parsers.command, default="")
    notice_file: str | None = _restarts(
        "FILE", "leave the job as on SIGTERM once this file exists",
        parsers.future_file, may_be_empty=True)
    notice_command: tuple[str, ...] = _restarts(
        "COMMAND", "is run every second; leave the job once it exits 0",
        parsers.command, default="")
    monitor_interval: float | None = _restarts(
        "SECONDS", "accepted and unused: exits are seen at once", duration)

    module: bool = _program(
        "", "SCRIPT is a module, as for python -m", short="-m")
    no_python: bool = _program(
        "", "SCRIPT is any program")
    run_path: bool = _program(
        "", "SCRIPT is a Python script, whatever the other flags say")
    role: str = _program(
        "NAME", "the workers' ROLE_NAME", default="default", may_be_empty=True)
    virtual_local_rank: bool = _program(
        "", "each worker sees only its own GPU, and LOCAL_RANK=0")
    check: bool = _program(
        "", "test the nodes, their network and --checkpoint-dir, and run no script")
    numa_binding: None = _program(
        "MODE", "refused: bind in the script, or in a numactl wrapper",
        parsers.unsupported("Bind in the script with os.sched_setaffinity, "
                            "or run a numactl wrapper with --no-python."), hidden=True)

    log_dir: str | None = _logs(
        "DIR", "also write each rank's output to files under DIR", may_be_empty=True)
    redirects: StreamMasks = _logs(
        "STREAMS", "to files only: 1 stdout, 2 stderr, 3 both, or by local rank as in 0:1,1:3",
        parsers.stream_masks, default="0", short="-r", may_be_empty=True)
    tee: StreamMasks = _logs(
        "STREAMS", "to files and the console, in the same form",
        parsers.stream_masks, default="0", short="-t", may_be_empty=True)
    local_ranks_filter: frozenset[int] = _logs(
        "N,...", "show only these local ranks on the console", parsers.ranks, default="")
    duplicate_stdout_filters: tuple[str, ...] = _logs(
        "TEXT,...", "copy matching lines to filtered_stdout.log", comma_list, default="")
    duplicate_stderr_filters: tuple[str, ...] = _logs(
        "TEXT,...", "copy matching lines to filtered_stderr.log", comma_list, default="")
    events: str | None = _logs(
        "FILE", "append joins, leaves, failures and generations as JSON Lines", may_be_empty=True)
    logs_specs: None = _logs(
        "NAME", "refused, unless it is default: use --log-dir, --redirects and --tee",
        parsers.unsupported("Use --log-dir, --redirects and --tee.", "default"), hidden=True)
    event_log_handler: None = _logs(
        "NAME", "refused, unless it is null: use --events",
        parsers.unsupported("Use --events FILE.", "null"), hidden=True)
    # fmt: on

    @property
    def is_static(self) -> bool:
        """Whether nodes have fixed ranks, as with torchrun's `static` back end."""
        return self.rdzv_backend == "static"


def _own_groups() -> dict[str, list[Option]]:
    groups: dict[str, list[Option]] = {}
    for field in dataclasses.fields(Flags):
        flag = "--" + field.name.replace("_", "-")
        option = Option(flag, *field.metadata["arguments"], **field.metadata["more"])
        groups.setdefault(field.metadata["group"], []).append(option)
    return groups


_OWN_GROUPS = _own_groups()
# Every flag, by its heading in the help. The rows that are not in `Flags` are beside the code that
# reads them, which also runs without a launcher or, for Paddle's, rewrites them as ours.
GROUPS: dict[str, list[Option]] = {
    **_OWN_GROUPS,
    "the state of job.steps": list(RECOVERY_OPTIONS),
    "security": list(SECURITY_OPTIONS),
    "etcd": list(ETCD_OPTIONS),
    "as for paddle.distributed.launch": list(paddle_flags.OPTIONS),
}


def read_flags(typed: Mapping[str, Any], environ: Mapping[str, str]) -> Flags:
    """Parses the text of each flag in `typed`, and fills in the defaults."""
    own = [option for group in _OWN_GROUPS.values() for option in group]
    return Flags(**read_options(own, typed, environ))
