"""Rewrites the flags and variables of `paddle.distributed.launch` as ours, while still text."""

import argparse
import shutil
import socket
from collections.abc import Mapping

from elastic import options
from elastic.launcher.errors import UsageError
from elastic.options import Option, attribute_name

DEVICE_FLAGS = ("--devices", "--gpus", "--xpus", "--npus")

_DEFAULT_START_PORT = "6070"
_LOG_LEVELS = ("CRITICAL", "FATAL", "ERROR", "WARNING", "WARN", "INFO", "DEBUG", "NOTSET")
_USE_PADDLES = "Use python -m paddle.distributed.launch for that."
_PARAMETER_SERVER_FLAGS = (
    *("--servers", "--server-num", "--trainers", "--trainer-num", "--workers", "--worker-num"),
    *("--heter-workers", "--heter-worker-num", "--heter-devices", "--gloo-port", "--with-gloo"),
)
_TUNER_FLAGS = ("--auto-parallel-config", "--auto-tuner-json")
# Each flag that is refused, with the reason.
_REFUSED = {
    **dict.fromkeys(
        _PARAMETER_SERVER_FLAGS, "is for parameter servers, which elastic-run does not start"
    ),
    **dict.fromkeys(_TUNER_FLAGS, "is for Paddle's tuners, which elastic-run does not run"),
}
# Each flag that is refused when it is true, with what to do instead.
_MUST_BE_OFF = {
    "--legacy": "Leave it out.",
    "--sort-ip": "Give each node a --rank.",
    "--auto-cluster-config": "Leave it out.",
}
# fmt: off
OPTIONS = (
    Option("--master", "HOST:PORT", "where nodes meet; with etcd:// in front, in etcd"),
    Option("--job-id", "NAME", "the job's name"),
    Option("--rank", "N", "this node's place in the order of ranks, or -1 for any"),
    Option("--host", "ADDRESS", "the address at which other nodes reach this one"),
    Option("--ips", "ADDRESS,...", "all the nodes, in order; they meet on the first"),
    Option("--start-port", "PORT", "the port on which they do so", default=_DEFAULT_START_PORT),
    Option("--devices", "N,...", "a worker for each of these; also --gpus, --xpus and --npus"),
    Option("--max-restart", "N", "the same as --max-restarts"),
    Option("--elastic-level", "LEVEL", "without that: -1 and 0 mean no restarts, 1 means three"),
    Option("--elastic-timeout", "SECONDS", "how long MIN nodes wait for more"),
    Option("--log-overwrite", "BOOL", "empty the workerlog files of --log-dir first"),
    Option("--log-level", "LEVEL", "accepted and unused: the log is quiet until something happens"),
    *(Option(flag, "N,...", "the same as --devices", hidden=True) for flag in DEVICE_FLAGS[1:]),
    Option("--run-mode", "VALUE", "refused, unless it is collective", hidden=True),
    Option("--enable-gpu-log", "VALUE", "accepted and unused", hidden=True),
    *(Option(flag, "VALUE", "refused, unless it is false", hidden=True) for flag in _MUST_BE_OFF),
    *(Option(flag, "VALUE", f"refused: it {why}", hidden=True) for flag, why in _REFUSED.items()),
)
# fmt: on
_ENDPOINT_FLAGS = ("--rdzv-endpoint", "--rdzv-backend", "--master-addr", "--standalone")
# Each flag that has a `PADDLE_` variable, with the other flags that outrank that variable.
_OUTRANKED_BY: dict[str, tuple[str, ...]] = {
    "--master": ("--ips", *_ENDPOINT_FLAGS),
    "--ips": ("--master", *_ENDPOINT_FLAGS),
    "--devices": DEVICE_FLAGS,
    "--job-id": ("--rdzv-id",),
    "--rank": ("--node-rank",),
    "--max-restart": ("--max-restarts",),
    **dict.fromkeys(("--nnodes", "--nproc-per-node", "--log-dir", "--log-overwrite"), ()),
    **dict.fromkeys(("--run-mode", "--elastic-level", "--elastic-timeout", "--start-port"), ()),
}
VARIABLES = {flag: f"PADDLE_{attribute_name(flag).upper()}" for flag in _OUTRANKED_BY}


def translate(typed: argparse.Namespace, environ: Mapping[str, str]) -> bool:
    """Sets the text of our own flags. Returns whether only Paddle's launcher takes this command."""
    _take_variables(typed, environ)
    # torchrun takes --max-restart too, as an abbreviation.
    _copy_flag(typed, "--max-restart", "--max-restarts")
    only_paddles = [option.flag for option in OPTIONS if option.flag != "--max-restart"]
    if all(text_of(typed, flag) is None for flag in only_paddles):
        return False

    _refuse_unsupported(typed)
    if typed.rank is not None:
        if typed.rank.strip() == "-1":
            typed.rank = None
        else:
            options.whole_number("--rank", typed.rank)
    if typed.master:
        _translate_master(typed)
    elif typed.ips:
        _translate_ips(typed)
    _copy_flag(typed, "--job-id", "--rdzv-id")
    _copy_flag(typed, "--rank", "--node-rank")
    _copy_flag(typed, "--host", "--local-addr")
    typed.local_addr = typed.local_addr or environ.get("POD_IP")
    _translate_elasticity(typed)
    # Paddle's launcher runs anything else as a program.
    target = typed.command[0]
    if not (typed.module or target.endswith(".py")):
        typed.no_python |= bool(shutil.which(target, path=environ.get("PATH")))
    return True


def text_of(typed: argparse.Namespace, flag: str) -> str | None:
    """Returns what was typed for the flag."""
    text: str | None = getattr(typed, attribute_name(flag))
    return text


def _paddle_spelling(flag: str) -> str:
    return f"--{attribute_name(flag)}"


def _take_variables(typed: argparse.Namespace, environ: Mapping[str, str]) -> None:
    # In a worker, they describe the job that it belongs to.
    if "PADDLE_GLOBAL_RANK" in environ:
        return
    original = argparse.Namespace(**vars(typed))
    for flag, variable in VARIABLES.items():
        text = environ.get(variable)
        is_outranked = any(text_of(original, other) for other in (flag, *_OUTRANKED_BY[flag]))
        if text and not is_outranked:
            if flag == "--log-dir":
                text = options.path(variable, text)
            setattr(typed, attribute_name(flag), text)


def _copy_flag(typed: argparse.Namespace, flag: str, ours: str) -> None:
    text = text_of(typed, flag)
    if text:
        _set_flag(typed, ours, text, because_of=flag)


def _set_flag(typed: argparse.Namespace, ours: str, text: str, *, because_of: str) -> None:
    if text_of(typed, ours) not in (None, text):
        raise UsageError(f"{_paddle_spelling(because_of)} and {ours} disagree. Give only one.")
    setattr(typed, attribute_name(ours), text)


def _refuse_unsupported(typed: argparse.Namespace) -> None:
    for flag, why in _REFUSED.items():
        if text_of(typed, flag) is not None:
            raise UsageError(f"{_paddle_spelling(flag)} {why}. {_USE_PADDLES}")
    if typed.run_mode not in (None, "collective"):
        raise UsageError(
            f"--run_mode {typed.run_mode} is not supported: elastic-run starts collective jobs, "
            f"and no parameter servers. {_USE_PADDLES}"
        )
    for flag, instead in _MUST_BE_OFF.items():
        if options.boolean(_paddle_spelling(flag), text_of(typed, flag) or "0"):
            raise UsageError(f"{_paddle_spelling(flag)} is not supported. {instead}")
    if typed.log_level is not None and typed.log_level.upper() not in _LOG_LEVELS:
        raise UsageError(f"--log_level must be a level such as INFO, not {typed.log_level!r}.")


def _translate_master(typed: argparse.Namespace) -> None:
    address = typed.master.removeprefix("etcd://").removeprefix("http://")
    if typed.master.startswith("etcd://"):
        _set_flag(typed, "--rdzv-backend", "etcd", because_of="--master")
    elif "://" in address:
        raise UsageError(f"--master must be HOST:PORT or etcd://HOST:PORT, not {typed.master!r}.")
    if not address:
        raise UsageError(f"--master {typed.master} has no address. Add HOST:PORT.")
    _set_flag(typed, "--rdzv-endpoint", address, because_of="--master")


def _translate_ips(typed: argparse.Namespace) -> None:
    hosts = [host.strip() for host in typed.ips.split(",")]
    if not all(hosts) or len(set(hosts)) < len(hosts):
        raise UsageError(f"--ips must name each node once, between commas, not {typed.ips!r}.")
    port_text = typed.start_port or _DEFAULT_START_PORT
    port = options.whole_number("--start_port", port_text, least=1, most=65535)
    _set_flag(typed, "--nnodes", str(len(hosts)), because_of="--ips")
    _set_flag(typed, "--rdzv-endpoint", f"{hosts[0]}:{port}", because_of="--ips")
    if typed.rank is not None:
        return
    own = [typed.host] if typed.host else [host for host in hosts if _is_own_address(host)]
    if len(own) != 1 or own[0] not in hosts:
        raise UsageError(
            f"cannot tell which of --ips {typed.ips} this node is. Give it as --host, "
            "or its place in the list as --rank."
        )
    typed.host = own[0]
    typed.rank = str(hosts.index(own[0]))


def _is_own_address(host: str) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((host, 0))
        # The second is for a name that cannot be encoded.
        except (OSError, TypeError):
            return False
    return True


def _translate_elasticity(typed: argparse.Namespace) -> None:
    if typed.elastic_level is not None:
        level = typed.elastic_level.strip()
        if level not in ("-1", "0", "1", "2"):
            raise UsageError(f"--elastic_level must be -1, 0 or 1, not {typed.elastic_level!r}.")
        if not typed.max_restarts:
            typed.max_restarts = "3" if int(level) > 0 else "0"
    if typed.elastic_timeout is not None:
        wait = options.duration("--elastic_timeout", typed.elastic_timeout)
        # In front, so that the user's own key outranks it.
        typed.rdzv_conf = f"last_call_timeout={wait},{typed.rdzv_conf or ''}"
