"""The flags and variables of `paddle.distributed.launch`, and which of ours each stands for."""

import argparse
import shutil
import socket
from collections.abc import Mapping

from elastic.launcher.config import values
from elastic.launcher.errors import UsageError

_REFUSED = {
    "is for parameter servers, which elastic-run does not start": (
        *("--servers", "--server-num", "--trainers", "--trainer-num", "--workers", "--worker-num"),
        *("--heter-workers", "--heter-worker-num", "--heter-devices", "--gloo-port", "--with-gloo"),
    ),
    "is for Paddle's tuners, which elastic-run does not run": (
        "--auto-parallel-config",
        "--auto-tuner-json",
    ),
}
_MUST_BE_OFF = {
    "--legacy": "Leave it out.",
    "--sort-ip": "Give each node a --rank.",
    "--auto-cluster-config": "Leave it out.",
}
FLAGS = [
    ("--master", "HOST:PORT", "where nodes meet; with etcd:// in front, in etcd"),
    ("--job-id", "NAME", "the job's name"),
    ("--rank", "N", "this node's place in the order of ranks, or -1 for any"),
    ("--host", "ADDRESS", "the address at which other nodes reach this one"),
    ("--ips", "ADDRESS,...", "all the nodes, in order; they meet on the first"),
    ("--start-port", "PORT", "where they do so (default 6070)"),
    ("--devices", "N,...", "a worker for each of these; also --gpus, --xpus and --npus"),
    ("--max-restart", "N", "the same as --max-restarts"),
    ("--elastic-level", "LEVEL", "without that: -1 and 0 mean no restarts, and 1 means three"),
    ("--elastic-timeout", "SECONDS", "how long MIN nodes wait for more"),
    ("--log-overwrite", "BOOL", "empty the workerlog files of --log-dir first"),
    ("--log-level", "LEVEL", "accepted and unused: the log is quiet until something happens"),
    *((flag, "N,...", "") for flag in ("--gpus", "--xpus", "--npus")),
    *((flag, "VALUE", "") for flag in ("--run-mode", "--enable-gpu-log", *_MUST_BE_OFF)),
    *((flag, "VALUE", "") for flags in _REFUSED.values() for flag in flags),
]
DEVICE_FLAGS = ("--devices", "--gpus", "--xpus", "--npus")

_START_PORT = 6070
_INSTEAD = "Use python -m paddle.distributed.launch for that."
_LEVELS = ("CRITICAL", "FATAL", "ERROR", "WARNING", "WARN", "INFO", "DEBUG", "NOTSET")
# Each is given by PADDLE_ and its name, unless the command has it or one of the others.
_FROM_VARIABLES = {
    "--master": ("--ips", "--rdzv-endpoint", "--rdzv-backend", "--master-addr", "--standalone"),
    "--ips": ("--master", "--rdzv-endpoint", "--rdzv-backend", "--master-addr", "--standalone"),
    "--devices": DEVICE_FLAGS,
    "--job-id": ("--rdzv-id",),
    "--rank": ("--node-rank",),
    "--max-restart": ("--max-restarts",),
    **dict.fromkeys(("--nnodes", "--nproc-per-node", "--log-dir", "--log-overwrite"), ()),
    **dict.fromkeys(("--run-mode", "--elastic-level", "--elastic-timeout", "--start-port"), ()),
}


def translate(flags: argparse.Namespace, environ: Mapping[str, str]) -> bool:
    """Sets our own flags. Returns whether the command is one that only Paddle's launcher takes."""
    _take_variables(flags, environ)
    # torchrun takes --max-restart too, as an abbreviation.
    _same(flags, "--max-restart", "--max-restarts")
    if all(given(flags, flag) is None for flag, _, _ in FLAGS if flag != "--max-restart"):
        return False

    _refuse(flags)
    if (flags.rank or "").strip() == "-1":
        flags.rank = None
    elif flags.rank is not None:
        values.whole_number("--rank", flags.rank)
    if flags.master:
        _read_master(flags)
    elif flags.ips:
        _read_ips(flags)
    _same(flags, "--job-id", "--rdzv-id")
    _same(flags, "--rank", "--node-rank")
    _same(flags, "--host", "--local-addr")
    flags.local_addr = flags.local_addr or environ.get("POD_IP")
    _read_elasticity(flags)
    # Paddle's launcher runs anything else as a program.
    target = flags.command[0]
    if not (flags.module or target.endswith(".py")):
        flags.no_python |= bool(shutil.which(target, path=environ.get("PATH")))
    return True


def given(flags: argparse.Namespace, flag: str) -> str | None:
    value: str | None = getattr(flags, _attribute(flag))
    return value


def _attribute(flag: str) -> str:
    return flag[2:].replace("-", "_")


def _paddles(flag: str) -> str:
    """As its users spell it."""
    return f"--{_attribute(flag)}"


def _take_variables(flags: argparse.Namespace, environ: Mapping[str, str]) -> None:
    # In a worker, they describe the job that it belongs to.
    if "PADDLE_GLOBAL_RANK" in environ:
        return
    typed = argparse.Namespace(**vars(flags))
    for flag, others in _FROM_VARIABLES.items():
        variable = f"PADDLE_{_attribute(flag).upper()}"
        value = environ.get(variable)
        if value and not any(given(typed, name) for name in (flag, *others)):
            if flag == "--log-dir":
                value = values.path(variable, value)
            setattr(flags, _attribute(flag), value)


def _same(flags: argparse.Namespace, flag: str, ours: str, value: str | None = None) -> None:
    if value := value or given(flags, flag):
        if given(flags, ours) not in (None, value):
            raise UsageError(f"{_paddles(flag)} and {ours} disagree. Give only one.")
        setattr(flags, _attribute(ours), value)


def _refuse(flags: argparse.Namespace) -> None:
    for why, names in _REFUSED.items():
        for flag in names:
            if given(flags, flag) is not None:
                raise UsageError(f"{_paddles(flag)} {why}. {_INSTEAD}")
    if flags.run_mode not in (None, "collective"):
        raise UsageError(
            f"--run_mode {flags.run_mode} is not supported: elastic-run starts collective jobs, "
            f"and no parameter servers. {_INSTEAD}"
        )
    for flag, instead in _MUST_BE_OFF.items():
        if values.truth(_paddles(flag), given(flags, flag) or "0"):
            raise UsageError(f"{_paddles(flag)} is not supported. {instead}")
    if flags.log_level is not None and flags.log_level.upper() not in _LEVELS:
        raise UsageError(f"--log_level must be a level such as INFO, not {flags.log_level!r}.")


def _read_master(flags: argparse.Namespace) -> None:
    address = flags.master.removeprefix("etcd://").removeprefix("http://")
    if flags.master.startswith("etcd://"):
        _same(flags, "--master", "--rdzv-backend", "etcd")
    elif "://" in address:
        raise UsageError(f"--master must be HOST:PORT or etcd://HOST:PORT, not {flags.master!r}.")
    if not address:
        raise UsageError(f"--master {flags.master} has no address. Add HOST:PORT.")
    _same(flags, "--master", "--rdzv-endpoint", address)


def _read_ips(flags: argparse.Namespace) -> None:
    hosts = [host.strip() for host in flags.ips.split(",")]
    if not all(hosts) or len(set(hosts)) < len(hosts):
        raise UsageError(f"--ips must name each node once, between commas, not {flags.ips!r}.")
    port = values.whole_number("--start_port", flags.start_port or str(_START_PORT), 1, 65535)
    _same(flags, "--ips", "--nnodes", str(len(hosts)))
    _same(flags, "--ips", "--rdzv-endpoint", f"{hosts[0]}:{port}")
    if flags.rank is not None:
        return
    own = [flags.host] if flags.host else list(filter(_is_here, hosts))
    if len(own) != 1 or own[0] not in hosts:
        raise UsageError(
            f"cannot tell which of --ips {flags.ips} this node is. Give it as --host, "
            "or its place in the list as --rank."
        )
    flags.host = own[0]
    flags.rank = str(hosts.index(own[0]))


def _is_here(host: str) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((host, 0))
        except (OSError, TypeError):
            return False
    return True


def _read_elasticity(flags: argparse.Namespace) -> None:
    if flags.elastic_level is not None:
        if (level := flags.elastic_level.strip()) not in ("-1", "0", "1", "2"):
            raise UsageError(f"--elastic_level must be -1, 0 or 1, not {flags.elastic_level!r}.")
        flags.max_restarts = flags.max_restarts or ("3" if int(level) > 0 else "0")
    if flags.elastic_timeout is not None:
        wait = values.duration("--elastic_timeout", flags.elastic_timeout)
        flags.rdzv_conf = f"last_call_timeout={wait},{flags.rdzv_conf or ''}"
