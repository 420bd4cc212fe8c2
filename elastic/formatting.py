"""Names, counts, lists, durations and sizes as they read in a sentence."""

import signal
from collections.abc import Sequence

_LISTED_IN_FULL = 8
_LARGEST_DIVISOR = 4096
_ELLIPSIS = b" [...] "
# Any less would show as 0 ms.
SHORTEST_DURATION = 0.0005


def count(number: int, noun: str) -> str:
    """Formats `1 node`, or `2 nodes`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listed(items: Sequence[object]) -> str:
    """Formats `a, b and c`, cut short so that a line about a thousand nodes stays a line."""
    words = [str(item) for item in items[:_LISTED_IN_FULL]]
    if len(items) > _LISTED_IN_FULL:
        words.append(f"{len(items) - _LISTED_IN_FULL} more")
    return _join(words, "and")


def divisors(number: int) -> str:
    """Formats a number's divisors, as in `1, 2 or 4`."""
    candidates = range(1, min(number, _LARGEST_DIVISOR) + 1)
    return _join([str(divisor) for divisor in candidates if number % divisor == 0], "or")


def name_ranks(ranks: Sequence[int]) -> str:
    """Formats `rank 3`, or `ranks 3 and 5`."""
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {listed(ranks)}"


def describe_exit_code(code: int) -> str:
    """Formats `exited with code 1`, or for a negative code `was killed by SIGKILL`."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def printable(text: str) -> str:
    """Escapes control characters, so that a name from elsewhere cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """Does as `printable`, but keeps the lines apart."""
    return "\n".join(printable(line.expandtabs()) for line in text.rstrip().split("\n"))


def shorten(text: str, most_bytes: int) -> str:
    """Leaves out the middle of a text that is longer than this in UTF-8."""
    data = text.encode(errors="backslashreplace")
    if len(data) <= most_bytes:
        return text
    room = most_bytes - len(_ELLIPSIS)
    end = room // 3
    return (data[: room - end] + _ELLIPSIS + data[-end:]).decode(errors="ignore")


def seconds(duration: float) -> str:
    """Formats a duration to a tenth of a second."""
    return f"{round(duration, 1):g} s"


def brief_seconds(duration: float) -> str:
    """Formats a duration to three figures, for what may take well under a second."""
    if duration < 0.9995:
        return f"{duration * 1000:.3g} ms"
    # In two steps, or 1,234 would come out as 1.23e+03.
    rounded = float(f"{duration:.3g}")
    return f"{rounded:g} s"


def any_duration(duration: float) -> str:
    """Formats what may take milliseconds or days, in at most two units."""
    if duration < SHORTEST_DURATION:
        return "0 ms"
    if round(duration, 1) < 60:
        return brief_seconds(round(duration, 3))
    minutes, rest = divmod(round(duration), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s"


def size(nbytes: float) -> str:
    """Formats a number of bytes in decimal units, as in `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def _join(words: list[str], conjunction: str) -> str:
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"
