"""Parses the values that only the launcher's flags take. `elastic.options` has the common ones."""

import math
import os
import re
import shlex
import signal
import unicodedata
from dataclasses import dataclass, field

from elastic import options
from elastic.mesh import MeshError, MeshSpec
from elastic.net.address import split_host_and_port
from elastic.options import OptionError, Parser
from elastic.rendezvous.coordinator.membership import MAX_NAME_LENGTH, MAX_NODES
from elastic.rendezvous.protocol.messages import Size

_HANDLED_SIGNALS = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
_STREAM_MASKS = ("0", "1", "2", "3")
_HOME_PATH = re.compile(r"~[\w.-]*/")
_NO_PORT = -1
# The wire has 32 bits for it.
_MOST_RESTARTS = 2**32 - 1


@dataclass(frozen=True)
class StreamMasks:
    """A choice of output streams for each local rank: 1 is stdout, 2 is stderr and 3 is both."""

    default: int = 0
    by_rank: dict[int, int] = field(default_factory=dict)

    def of(self, local_rank: int) -> int:
        return self.by_rank.get(local_rank, self.default)


def job_size(name: str, text: str) -> Size:
    """Parses `N`, `MIN:MAX` or a list such as `2,4,8`."""
    is_list = "," in text
    parts = text.split(",") if is_list else text.split(":", maxsplit=1)
    if not all(part.strip().isdecimal() for part in parts):
        raise OptionError(
            f"{name} must be a number or MIN:MAX, as in 2:4, or a list of numbers, as in 2,4,8, "
            f"not {text!r}."
        )
    counts = [options.whole_number(name, part, least=1, most=MAX_NODES) for part in parts]
    if is_list:
        return Size.of(counts)
    least = counts[0]
    most = counts[-1]
    if least > most:
        raise OptionError(f"{name} {text} has MIN above MAX. Write it as {most}:{least}.")
    return Size(least, most)


def mesh(name: str, text: str) -> MeshSpec:
    """Parses a mesh such as `dp=auto,tp=2`."""
    try:
        return MeshSpec.parse(text)
    except MeshError as error:
        raise OptionError(str(error)) from None


def job_name(name: str, text: str) -> str | None:
    """Parses a job's name. torchrun's default, `none`, means that it has no name."""
    if len(text) > MAX_NAME_LENGTH:
        raise OptionError(f"{name} can have at most {MAX_NAME_LENGTH} characters. Shorten it.")
    return None if text in ("", "none") else text


def restart_count(name: str, text: str) -> int:
    """Parses a number of restarts. People write a huge one to mean no limit."""
    return min(options.whole_number(name, text, most=2**63), _MOST_RESTARTS)


def duration_or_never(name: str, text: str) -> float:
    """Parses a duration, or `never` as infinity."""
    return math.inf if text == "never" else options.duration(name, text)


def hang_timeout(name: str, text: str) -> float | None:
    """Parses a duration, `off` as infinity, or `auto` as None."""
    word = text.strip().lower()
    if word == "auto":
        return None
    if word == "off":
        return math.inf
    try:
        return options.duration(name, word, least=1)
    except OptionError:
        raise OptionError(
            f"{name} must be auto, off, or a number of seconds, 1 or more, not {text!r}."
        ) from None


def start_method(name: str, text: str) -> str:
    """Parses `forkserver` or `spawn`. torchrun's `fork` means the first."""
    if text not in ("forkserver", "fork", "spawn"):
        raise OptionError(f"{name} must be forkserver or spawn, not {text!r}.")
    return "forkserver" if text == "fork" else text


def signals(name: str, text: str) -> tuple[signal.Signals, ...]:
    """Parses a list of signals' names, with or without `SIG`."""
    words = [word.strip().upper().removeprefix("SIG") for word in text.split(",") if word.strip()]
    for word in words:
        if word not in _HANDLED_SIGNALS:
            choices = ", ".join(f"SIG{choice}" for choice in _HANDLED_SIGNALS)
            raise OptionError(f"{name} cannot handle SIG{word}. Choose from {choices}.")
    return tuple(signal.Signals[f"SIG{word}"] for word in words)


def stream_masks(name: str, text: str) -> StreamMasks:
    """Parses one mask for all local ranks, or a list such as `0:1,1:3`."""
    if text.strip() in _STREAM_MASKS:
        return StreamMasks(default=int(text))
    by_rank = {}
    for item in text.split(","):
        rank, _, mask = item.strip().partition(":")
        if mask not in _STREAM_MASKS or not rank.isdecimal():
            raise OptionError(
                f"{name} must be 0, 1 (stdout), 2 (stderr) or 3 (both), or one for each local "
                f"rank as in 0:1,1:3, not {text!r}."
            )
        by_rank[int(rank)] = int(mask)
    return StreamMasks(by_rank=by_rank)


def ranks(name: str, text: str) -> frozenset[int]:
    """Parses a list of ranks."""
    return frozenset(options.whole_number(name, item) for item in options.comma_list(name, text))


def location(name: str, text: str) -> str:
    """Parses a machine's or a zone's name, so that two ways of typing it do not make two."""
    return unicodedata.normalize("NFC", text).strip().lower()


def host(name: str, text: str) -> str:
    """Parses an address or a host name that has no port."""
    complaint = f"{name} must be an address or a name with no port, not {text!r}."
    try:
        address, port = split_host_and_port(text, _NO_PORT)
    except ValueError:
        raise OptionError(complaint) from None
    if port != _NO_PORT:
        raise OptionError(complaint)
    return address


def future_file(name: str, text: str) -> str:
    """Parses the path of a file that may appear later, and makes it absolute."""
    if os.path.isdir(text):
        raise OptionError(f"{name} {text!r} is a folder. Name a file that will appear.")
    return os.path.abspath(text)


def command(name: str, text: str) -> tuple[str, ...]:
    """Splits a command into words, as a shell would."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise OptionError(f"{name} cannot be read: {error}. Check its quotes.") from None
    # No shell runs it, and `test -e ~/notice` would otherwise never succeed.
    return tuple(options.path(name, word) if _HOME_PATH.match(word) else word for word in words)


def unsupported(advice: str, allowed: str = "") -> Parser:
    """Makes a parser that refuses any text but the `allowed` one, which changes nothing."""

    def refuse(name: str, text: str) -> None:
        if text not in ("", allowed):
            raise OptionError(f"{name} is not supported. {advice}")

    return refuse
