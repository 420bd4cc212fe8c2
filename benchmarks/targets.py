"""The figures that have a target, gathered for a benchmark's last table."""

import math

import report

TITLE = "Targets"
HEADER = ("Case", "Elastic", "Beside", "Ratio", "Target", "Met")

_rows: list[tuple[str, ...]] = []


def faster(case: str, ours: float, peer: str, theirs: float, aim: float | None) -> None:
    """Times are in seconds, and `aim` is the least ratio of theirs to ours."""
    ratio = theirs / ours
    shown = f"{_short(ratio)}x the speed" if math.isfinite(ratio) else "-"
    target = (f"{aim:g}x", ratio >= aim) if aim else ("-", None)
    note(case, _seconds(ours), f"{peer}: {_seconds(theirs)}", shown, *target)


def within(case: str, ours: float, peer: str, theirs: float, aim: float) -> None:
    """`aim` is the greatest ratio of our time to theirs."""
    beside = f"{peer}: {_seconds(theirs)}"
    ratio = ours / theirs
    note(case, _seconds(ours), beside, f"{_short(ratio)}x the time", f"{aim:g}x", ratio <= aim)


def under(case: str, ours: float, limit: float, unit: str) -> None:
    note(case, f"{_short(ours)} {unit}", "-", "-", f"{limit:g} {unit}", ours < limit)


def note(case: str, ours: str, beside: str, ratio: str, target: str, is_met: bool | None) -> None:
    verdict = {True: "Yes", False: "**No**", None: "-"}[is_met]
    _rows.append((case, ours, beside, ratio, target, verdict))


def show() -> None:
    report.table(TITLE, HEADER, _rows)


def _seconds(value: float) -> str:
    if not math.isfinite(value):
        return "never"
    return f"{_short(value)} s" if value >= 0.1 else f"{_short(value * 1e3)} ms"


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
