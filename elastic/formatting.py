"""Names, counts, lists, durations and sizes as they read in a sentence."""

import signal
from collections.abc import Sequence

_LISTED_IN_FULL = 8


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listed(items: Sequence[object]) -> str:
    """`a, b and c`, cut short so that a line about a thousand nodes stays a line."""
    words = [str(item) for item in items[:_LISTED_IN_FULL]]
    if len(items) > _LISTED_IN_FULL:
        words.append(f"{len(items) - _LISTED_IN_FULL} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def divisors(number: int) -> str:
    """`1, 2 or 4`."""
    *others, last = (str(size) for size in range(1, min(number, 4096) + 1) if not number % size)
    return f"{', '.join(others)} or {last}" if others else last


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"


def describe_exit_code(code: int) -> str:
    """`exited with code 1`, or for a negative one `was killed by SIGKILL`."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def printable(text: str) -> str:
    """A name from elsewhere must not steer the terminal, or start a line of its own."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def seconds(duration: float) -> str:
    return f"{round(duration, 1):g} s"


def brief_seconds(duration: float) -> str:
    """To three figures, for what may take well under a second."""
    return f"{duration * 1000:.3g} ms" if duration < 0.9995 else f"{float(f'{duration:.3g}'):g} s"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"
