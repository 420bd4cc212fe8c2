"""The rendezvous benchmark's results, as Markdown."""

import math
from collections.abc import Callable
from statistics import median

import report
import targets
from forming import Cost, Run

# By mode and size.
Results = dict[tuple[str, int], list[Run]]


def times(results: Results) -> None:
    rows = []
    for (mode, size), runs in results.items():
        first = _seconds(runs, lambda r: r.first)
        second = _seconds(runs, lambda r: r.second)
        peer = _seconds(results.get(("c10d", size), []), lambda run: run.second)
        ratio = f"{median(peer) / median(second):.0f}x" if peer and second else "-"
        misses = "; ".join(dict.fromkeys(run.miss for run in runs if run.miss))
        done = f"{len(second)} of {len(runs)}" + f" ({misses})" * bool(misses)
        rows.append((str(size), mode, _spread(first), _spread(second), ratio, done))
    header = ("Nodes", "Mode", "First generation", "After a loss", "c10d / this", "Runs finished")
    report.table("Time to form a generation: median (worst)", header, rows)


def costs(results: Results) -> None:
    rows = []
    for (mode, size), runs in results.items():
        if not (whole := [(run, run.second) for run in runs if run.second]):
            continue
        writes = [cost.etcd_writes for _, cost in whole if cost.etcd_writes is not None]
        idle = [run.steady.cpu_seconds / run.steady.seconds for run, _ in whole if run.steady]
        rows.append(
            (
                str(size),
                mode,
                f"{median(cost.cpu_seconds for _, cost in whole):.3f} s",
                f"{median(cost.bytes_sent for _, cost in whole) / size:,.0f}",
                str(max(writes)) if writes else "-",
                f"{median(run.rss - run.rss_before for run, _ in whole) / size / 1e3:,.0f} kB",
                f"{median(idle):.1%}" if mode != "c10d" else "-",
            )
        )
    header = ("Nodes", "Mode", "CPU", "Bytes sent per node", "etcd writes", "Memory per node")
    report.table("The coordinator's cost of one loss", (*header, "Share of a core, idle"), rows)


def note_targets(results: Results) -> None:
    """For the slowest of our modes."""
    for size in (128, 1024):
        times = {
            mode: median(_seconds(runs, lambda run: run.second) or [math.inf])
            for (mode, nodes), runs in results.items()
            if nodes == size
        }
        theirs = times.pop("c10d", None)
        case = f"{size:,} nodes re-formed after a loss"
        if times and theirs and size == 128:
            targets.faster(case, max(times.values()), "c10d", theirs, 10)
        elif times and size == 1024:
            targets.under(case, max(times.values()), 2, "s")


def _seconds(runs: list[Run], phase: Callable[[Run], Cost | None]) -> list[float]:
    return [cost.seconds for cost in map(phase, runs) if cost]


def _spread(seconds: list[float]) -> str:
    return f"{median(seconds):.3f} s ({max(seconds):.3f})" if seconds else "-"
