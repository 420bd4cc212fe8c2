"""Reading one flag's text as a value, or saying what it should have been."""

import math
import signal

from elastic.launcher.errors import UsageError
from elastic.paths import PathError, expand_home
from elastic.rendezvous.coordinator.membership import MAX_NODES
from elastic.rendezvous.protocol.messages import Size


def whole_number(flag: str, text: str, least: int = 0, most: int = 2**31 - 1) -> int:
    digits = text.strip()
    if not (digits.isascii() and digits.isdecimal() and len(digits) < 20 and least <= int(digits)):
        raise UsageError(f"{flag} must be a whole number, {least} or more, not {text!r}.")
    if int(digits) > most:
        raise UsageError(f"{flag} can be at most {most}, not {digits}.")
    return int(digits)


def duration(flag: str, text: str, least: float = 0.0) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value < math.inf:
        raise UsageError(f"{flag} must be a number of seconds, {least:g} or more, not {text!r}.")
    return value


def truth(flag: str, text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise UsageError(f"{flag} must be true or false, not {text!r}.")
    return word[0] in "1ty"


def path(flag: str, text: str) -> str:
    """For a path that the parser has not seen, such as the script's or one in a variable."""
    try:
        return expand_home(text)
    except PathError as error:
        raise UsageError(f"{flag} {error}") from None


def signals(flag: str, text: str) -> tuple[signal.Signals, ...]:
    allowed = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
    names = [name.strip().upper().removeprefix("SIG") for name in text.split(",") if name.strip()]
    for name in names:
        if name not in allowed:
            choices = ", ".join(f"SIG{choice}" for choice in allowed)
            raise UsageError(f"{flag} cannot handle SIG{name}. Choose from {choices}.")
    return tuple(signal.Signals[f"SIG{name}"] for name in names)


def streams_by_rank(flag: str, text: str, workers: int) -> tuple[int, ...]:
    """For each local rank a mask: 1 is stdout and 2 is stderr."""
    masks = ("0", "1", "2", "3")
    if text.strip() in masks:
        return (int(text),) * workers
    chosen = {}
    for item in text.split(","):
        rank, _, mask = item.strip().partition(":")
        if mask not in masks or not rank.isdecimal():
            raise UsageError(
                f"{flag} must be 0, 1 (stdout), 2 (stderr) or 3 (both), or one for each local "
                f"rank as in 0:1,1:3, not {text!r}."
            )
        chosen[int(rank)] = int(mask)
    return tuple(chosen.get(rank, 0) for rank in range(workers))


def comma_list(text: str) -> tuple[str, ...]:
    """Two commas stand for one that is part of an item."""
    items = text.replace(",,", "\0").split(",")
    return tuple(item.replace("\0", ",") for item in items if item)


def job_size(text: str) -> Size:
    is_list = "," in text
    parts = text.split("," if is_list else ":", maxsplit=-1 if is_list else 1)
    if not all(part.strip().isdecimal() for part in parts):
        raise UsageError(
            "--nnodes must be a number or MIN:MAX, as in 2:4, or a list of numbers, as in 2,4,8, "
            f"not {text!r}."
        )
    counts = [whole_number("--nnodes", part, 1, MAX_NODES) for part in parts]
    if is_list:
        return Size.of(counts)
    least = counts[0]
    most = counts[-1]
    if least > most:
        raise UsageError(f"--nnodes {text} has MIN above MAX. Write it as {most}:{least}.")
    return Size(least, most)
