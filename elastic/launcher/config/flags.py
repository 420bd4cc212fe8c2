"""The command line as typed: torchrun's flags, Paddle's and ours, each with its `PET_` variable."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from elastic.command_parser import CommandParser
from elastic.launcher.config import paddle_flags, values
from elastic.launcher.errors import UsageError
from elastic.rendezvous.options import ETCD_FLAGS, SECURITY_FLAGS
from elastic.snapshot.config import OPTIONS

RECOVERY_FLAGS = [(row.flag, row.placeholder, row.help) for row in OPTIONS]

_EXIT_CODES = """\
Every flag also has an underscore spelling and a variable: --nproc-per-node is PET_NPROC_PER_NODE.

exit codes:
  0 finished   1 the script failed   2 bad usage   3 gave up waiting for nodes
  4 this node broke   128+N told to stop by signal N (143 too for drain and stop)
"""

_NUMBERS = re.compile("[0-9,]+")

# (flags, placeholder, help). No placeholder makes a switch, and no help hides the flag.
_Flag = tuple[str, str, str]
_GROUPS: dict[str, list[_Flag]] = {
    "size": [
        ("--nnodes", "MIN:MAX", "how many nodes the job runs on, or a list: 2,4,8 (default 1)"),
        ("--nproc-per-node", "N", "workers on this node: a number, auto, cpu, gpu, xpu or custom"),
        ("--mesh", "SPEC", "sizes of dp, pp, sharding, sp, tp and ep (default dp=auto)"),
        ("--uneven-nodes", "", "do not assume that other nodes have as many workers as this one"),
        ("--local-nodes", "N", "start N nodes on this machine"),
        ("--grow-interval", "SECONDS", "least time before a restart to grow, or never (default 0)"),
    ],
    "rendezvous": [
        ("--rdzv-endpoint", "HOST:PORT,...", "where nodes meet (default: on this machine only)"),
        ("--rdzv-id", "NAME", "the job's name (default: made from the script and its arguments)"),
        ("--rdzv-backend", "NAME", "etcd, daemon, or embedded: static (default) or c10d"),
        ("--rdzv-conf", "KEY=VALUE,...", "join_timeout, last_call_timeout, heartbeat_timeout, ..."),
        ("--standalone", "", "a private job that no other launcher can join"),
        ("--local-addr", "ADDRESS", "the address at which other nodes reach this one"),
        ("--node-rank", "N", "this node's place in the order of ranks"),
        ("--master-addr", "HOST", "the endpoint's host, for a static job"),
        ("--master-port", "PORT", "the endpoint's port, for a static job (default 29500)"),
    ],
    "restarts": [
        ("--max-restarts", "N", "script failures to ride out (default 0, or 3 with MIN:MAX)"),
        ("--start-method", "METHOD", "forkserver (default), or spawn for a new interpreter"),
        ("--signals-to-handle", "SIG,...", "signals to pass on (default TERM, INT, HUP and QUIT)"),
        ("--shutdown-timeout", "SECONDS", "how long workers get to stop (default 30)"),
        ("--hang-timeout", "SECONDS", "the longest step of job.steps: auto (default), or off"),
        ("--health-command", "COMMAND", "must exit 0 before a node that was set aside returns"),
        ("--notice-file", "FILE", "leave the job as on SIGTERM once this file exists"),
        ("--notice-command", "COMMAND", "is run every second; leave the job once it exits 0"),
        ("--monitor-interval", "SECONDS", "accepted and unused: exits are seen at once"),
    ],
    "the state of job.steps": RECOVERY_FLAGS,
    "what to run": [
        ("-m --module", "", "SCRIPT is a module, as for python -m"),
        ("--no-python", "", "SCRIPT is any program"),
        ("--run-path", "", "SCRIPT is a Python script, whatever the other flags say"),
        ("--role", "NAME", "the workers' ROLE_NAME"),
        ("--virtual-local-rank", "", "each worker sees only its own GPU, and LOCAL_RANK=0"),
        ("--check", "", "test the nodes, their network and --checkpoint-dir, and run no script"),
        ("--numa-binding", "MODE", ""),
    ],
    "logs": [
        ("--log-dir", "DIR", "also write each rank's output to files under DIR"),
        ("-r --redirects", "STREAMS", "to files only: 1 stdout, 2 stderr, 3 both, or 0:1,1:3"),
        ("-t --tee", "STREAMS", "to files and the console"),
        ("--local-ranks-filter", "N,...", "show only these local ranks on the console"),
        ("--duplicate-stdout-filters", "TEXT,...", "copy matching lines to filtered_stdout.log"),
        ("--duplicate-stderr-filters", "TEXT,...", "copy matching lines to filtered_stderr.log"),
        ("--events", "FILE", "append joins, leaves, failures and generations as JSON Lines"),
        ("--logs-specs", "NAME", ""),
        ("--event-log-handler", "NAME", ""),
    ],
    "security": SECURITY_FLAGS,
    "etcd": ETCD_FLAGS,
    "as for paddle.distributed.launch": paddle_flags.FLAGS,
}
_NOT_TORCHRUNS = (
    *("--notice-file", "--notice-command"),
    *("--mesh", "--uneven-nodes", "--local-nodes", "--grow-interval", "--events"),
    *("--hang-timeout", "--health-command"),
    *(flag for flag, _, _ in RECOVERY_FLAGS + SECURITY_FLAGS + ETCD_FLAGS + paddle_flags.FLAGS),
    *("--check", "--version"),
)


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See elastic-run --help.")


def parse_flags(argv: Sequence[str], environ: Mapping[str, str]) -> argparse.Namespace:
    """Values stay text, and are None when not given. `command` is the script and its arguments."""
    own, command = _split(argv)
    flags = _build_parser(environ).parse_args(own)
    if not (command or flags.check):
        raise UsageError("no script was given. Usage: elastic-run [FLAGS] SCRIPT [ARGS...]")
    # What follows the script is the script's to read.
    script = [values.path("the script", word) for word in command[:1]]
    flags.command = script + command[1:]
    return flags


def _build_parser(environ: Mapping[str, str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="elastic-run",
        usage="elastic-run [FLAGS] SCRIPT [ARGS...]",
        description="Run a training script on nodes that come and go. "
        "Takes torchrun's flags, and Paddle's.",
        epilog=_EXIT_CODES,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 38, 110),
        allow_abbrev=False,
    )
    parser.add_version_flag()
    for title, flags in _GROUPS.items():
        group = parser.add_argument_group(title)
        for names, placeholder, text in flags:
            variable = "PET_" + names.split()[-1][2:].replace("-", "_").upper()
            default = environ.get(variable) or None
            options: dict[str, Any] = (
                {"metavar": placeholder, "default": default}
                if placeholder
                else {"action": "store_true", "default": _switch(variable, default)}
            )
            group.add_argument(*names.split(), help=text or argparse.SUPPRESS, **options)
    return parser


def _switch(variable: str, value: str | None) -> bool:
    word = (value or "0").strip().lower()
    if word not in ("true", "false") and not word.isdecimal():
        raise UsageError(f"{variable} must be 0 or 1, not {value!r}.")
    return word == "true" or (word != "false" and int(word) != 0)


def _split(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Cut at the script, so that argparse never sees an argument that is the script's."""
    takes_value = {"-h": False, "--help": False, "--version": False}
    for flags in _GROUPS.values():
        for names, placeholder, _ in flags:
            takes_value |= dict.fromkeys(names.split(), bool(placeholder))

    own: list[str] = []
    rest = list(argv)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            name = _spell_out(name, list(takes_value))
        else:
            name = word[:2]
            equals = word[2:]
            value = word[2:].removeprefix("=")
            if name not in takes_value:
                raise UsageError(f"unknown flag {word}. See elastic-run --help.")
        if takes_value[name] and not equals:
            if not rest or rest[0].startswith("--"):
                raise UsageError(f"{name} needs a value. See elastic-run --help.")
            equals = "="
            value = rest.pop(0)
        # The shell has cut `--nnodes 2, 4, 8` into words.
        while name == "--nnodes" and value.endswith(",") and rest and _NUMBERS.fullmatch(rest[0]):
            value += rest.pop(0)
        own.append(f"{name}={value}" if equals else name)
    return own, rest


def _spell_out(typed: str, known: list[str]) -> str:
    """Like torchrun, take underscores and any abbreviation that fits one flag."""
    name = typed.replace("_", "-")
    if name in known:
        return name
    matches = [flag for flag in known if flag.startswith(name)]
    # An abbreviation that works with torchrun must not trip on a flag that only we have.
    matches = [flag for flag in matches if flag not in _NOT_TORCHRUNS] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError(f"{typed} could be {' or '.join(matches)}. Write it in full.")
    import difflib

    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    hint = f"Did you mean {close[0]}?" if close else "A flag for the script goes after the script."
    raise UsageError(f"unknown flag {typed}. {hint}")
