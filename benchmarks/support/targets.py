"""Collects the figures that have a target, for a benchmark's last table. Times are in seconds."""

import math

from benchmarks.support import markdown

TITLE = "Targets"
HEADER = ("Case", "Elastic", "Beside", "Ratio", "Target", "Met")

_VERDICTS = {True: "Yes", False: "**No**", None: "-"}
_rows: list[tuple[str, ...]] = []


def add_speedup(case: str, ours: float, *, peer: str, theirs: float, target: float | None) -> None:
    """Adds a case in which we should be at least `target` times as fast as the peer."""
    ratio = theirs / ours
    add(
        case,
        _seconds(ours),
        beside=f"{peer}: {_seconds(theirs)}",
        ratio=f"{_rounded(ratio)}x the speed" if math.isfinite(ratio) else "-",
        target=f"{target:g}x" if target else "-",
        is_met=ratio >= target if target else None,
    )


def add_slowdown(case: str, ours: float, *, peer: str, theirs: float, target: float) -> None:
    """Adds a case in which we should take at most `target` times the peer's time."""
    ratio = ours / theirs
    add(
        case,
        _seconds(ours),
        beside=f"{peer}: {_seconds(theirs)}",
        ratio=f"{_rounded(ratio)}x the time",
        target=f"{target:g}x",
        is_met=ratio <= target,
    )


def add_limit(case: str, ours: float, *, limit: float, unit: str) -> None:
    """Adds a case in which our figure should be under a fixed limit."""
    add(case, f"{_rounded(ours)} {unit}", target=f"{limit:g} {unit}", is_met=ours < limit)


def add(
    case: str, ours: str, *, beside: str = "-", ratio: str = "-", target: str, is_met: bool | None
) -> None:
    """Adds a row whose cells are already formatted."""
    _rows.append((case, ours, beside, ratio, target, _VERDICTS[is_met]))


def print_table() -> None:
    """Prints all that has been added."""
    markdown.print_table(TITLE, HEADER, _rows)


def _seconds(value: float) -> str:
    if not math.isfinite(value):
        return "never"
    return f"{_rounded(value)} s" if value >= 0.1 else f"{_rounded(value * 1e3)} ms"


def _rounded(value: float) -> str:
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"
