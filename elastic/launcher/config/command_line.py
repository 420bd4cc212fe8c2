"""Splits the command line into the text of each flag and the workers' command, as torchrun does."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from elastic import options
from elastic.command_parser import CommandParser
from elastic.launcher.config.flags import GROUPS
from elastic.launcher.errors import UsageError
from elastic.options import Option, OptionError

_EPILOG = """\
Every flag also has an underscore spelling and a variable: --nproc-per-node is PET_NPROC_PER_NODE.
SECONDS may have a unit, as in 90s, 10m or 2h. ELASTIC_LOG=debug shows each decision.

exit codes:
  0 finished   1 the script failed   2 bad usage   3 gave up waiting for nodes
  4 this node broke   128+N told to stop by signal N (143 too for drain and stop)
"""
_NUMBERS = re.compile("[0-9,]+")
TORCHRUN_FLAGS = frozenset(
    """
    --help --nnodes --nproc-per-node --rdzv-backend --rdzv-endpoint --rdzv-id --rdzv-conf
    --standalone --max-restarts --monitor-interval --start-method --event-log-handler --role
    --module --no-python --run-path --log-dir --redirects --tee --local-ranks-filter
    --duplicate-stdout-filters --duplicate-stderr-filters --node-rank --master-addr --master-port
    --local-addr --logs-specs --numa-binding --signals-to-handle --shutdown-timeout
    --virtual-local-rank
    """.split()  # noqa: SIM905
)


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See elastic-run --help.")


def parse_flags(argv: Sequence[str], environ: Mapping[str, str]) -> argparse.Namespace:
    """Returns the text of each flag, from `argv` or its `PET_` variable, or None if it has neither.

    The result's `command` is the script and its arguments.
    """
    own_words, command = _split_at_script(argv)
    typed = build_parser(environ).parse_args(own_words)
    if command:
        # What follows the script is the script's to read.
        try:
            command[0] = options.path("the script", command[0])
        except OptionError as error:
            raise UsageError(str(error)) from None
    elif not typed.check:
        raise UsageError("no script was given. Usage: elastic-run [FLAGS] SCRIPT [ARGS...]")
    typed.command = command
    return typed


def build_parser(environ: Mapping[str, str]) -> argparse.ArgumentParser:
    """Makes an argparse parser from the table of flags."""
    parser = _Parser(
        prog="elastic-run",
        usage="elastic-run [FLAGS] SCRIPT [ARGS...]",
        description="Run a training script on nodes that come and go. "
        "Takes torchrun's flags, and Paddle's.",
        epilog=_EPILOG,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(
            prog, max_help_position=38, width=110
        ),
        allow_abbrev=False,
    )
    parser.add_version_flag()
    for title, rows in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in rows:
            option.add_to(group, preset=_read_pet_variable(option, environ))
    return parser


def _read_pet_variable(option: Option, environ: Mapping[str, str]) -> str | bool | None:
    variable = f"PET_{option.name.upper()}"
    text = environ.get(variable) or None
    if option.placeholder or text is None:
        return text
    word = text.strip().lower()
    if word in ("true", "false"):
        return word == "true"
    if not word.isdecimal():
        raise UsageError(f"{variable} must be 0 or 1, not {text!r}.")
    return int(word) != 0


def _split_at_script(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns our flags, spelled in full, and the rest, which argparse must never see."""
    takes_value = {"-h": False, "--help": False, "--version": False}
    for rows in GROUPS.values():
        for option in rows:
            takes_value |= dict.fromkeys(option.spellings, bool(option.placeholder))

    own_words: list[str] = []
    rest = list(argv)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        flag, value = _split_flag(word, list(takes_value))
        if value is None and not takes_value[flag]:
            own_words.append(flag)
            continue
        if value is None:
            if not rest or rest[0].startswith("--"):
                raise UsageError(f"{flag} needs a value. See elastic-run --help.")
            value = rest.pop(0)
        # The shell has split `--nnodes 2, 4, 8` into words.
        while flag == "--nnodes" and value.endswith(",") and rest and _NUMBERS.fullmatch(rest[0]):
            value += rest.pop(0)
        own_words.append(f"{flag}={value}")
    return own_words, rest


def _split_flag(word: str, known: list[str]) -> tuple[str, str | None]:
    """Returns the flag that the word names, and the value that is joined to it, if any."""
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        return _spell_out(name, known), value if equals else None
    flag = word[:2]
    if flag not in known:
        raise UsageError(f"unknown flag {word}. See elastic-run --help.")
    joined = word[2:]
    return flag, joined.removeprefix("=") if joined else None


def _spell_out(typed: str, known: list[str]) -> str:
    """Returns the flag in full. Like torchrun, takes underscores and any unique abbreviation."""
    name = typed.replace("_", "-")
    if name in known:
        return name
    matches = [flag for flag in known if flag.startswith(name)]
    # An abbreviation that works with torchrun must not trip on a flag that only we have.
    matches = [flag for flag in matches if flag in TORCHRUN_FLAGS] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError(f"{typed} could be {' or '.join(matches)}. Write it in full.")
    # Late, so that a correct command does not wait for it.
    import difflib

    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    hint = f"Did you mean {close[0]}?" if close else "A flag for the script goes after the script."
    raise UsageError(f"unknown flag {typed}. {hint}")
