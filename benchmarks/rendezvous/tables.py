"""Prints the rendezvous benchmark's results."""

import math
from statistics import median

from benchmarks.rendezvous.measure import Run
from benchmarks.support import markdown, targets

# By mode and size.
Results = dict[tuple[str, int], list[Run]]


def print_times(results: Results) -> None:
    """Prints how long each generation took to form."""
    rows = []
    for (mode, size), runs in results.items():
        first = [run.first.seconds for run in runs if run.first]
        after_loss = _seconds_after_loss(runs)
        peer = _seconds_after_loss(results.get(("c10d", size), []))
        ratio = f"{median(peer) / median(after_loss):.0f}x" if peer and after_loss else "-"
        finished = f"{len(after_loss)} of {len(runs)}"
        failures = dict.fromkeys(run.failure for run in runs if run.failure)
        if failures:
            finished += f" ({'; '.join(failures)})"
        rows.append((str(size), mode, _spread(first), _spread(after_loss), ratio, finished))
    header = ("Nodes", "Mode", "First generation", "After a loss", "c10d / this", "Runs finished")
    markdown.print_table("Time to form a generation: median (worst)", header, rows)


def print_costs(results: Results) -> None:
    """Prints what the coordinator used, in the runs that finished."""
    rows = []
    for (mode, size), runs in results.items():
        finished = [run for run in runs if run.after_loss]
        if not finished:
            continue
        costs = [run.after_loss for run in finished if run.after_loss]
        writes = [cost.etcd_writes for cost in costs if cost.etcd_writes is not None]
        idle_shares = [run.idle.cpu_seconds / run.idle.seconds for run in finished if run.idle]
        rows.append(
            (
                str(size),
                mode,
                f"{median(cost.cpu_seconds for cost in costs):.3f} s",
                f"{median(cost.bytes_sent for cost in costs) / size:,.0f}",
                str(max(writes)) if writes else "-",
                f"{median(run.rss_growth for run in finished) / size / 1e3:,.0f} kB",
                f"{median(idle_shares):.1%}" if mode != "c10d" else "-",
            )
        )
    header = ["Nodes", "Mode", "CPU", "Bytes sent per node", "etcd writes", "Memory per node"]
    header.append("Share of a core, idle")
    markdown.print_table("The coordinator's cost of one loss", header, rows)


def add_targets(results: Results) -> None:
    """Adds the times of our slowest mode to the targets."""
    medians = {
        key: median(_seconds_after_loss(runs) or [math.inf]) for key, runs in results.items()
    }
    slowest: dict[int, float] = {}
    for (mode, size), seconds in medians.items():
        if mode != "c10d":
            slowest[size] = max(seconds, slowest.get(size, 0))
    if 128 in slowest and ("c10d", 128) in medians:
        case = "128 nodes re-formed after a loss"
        targets.add_speedup(case, slowest[128], peer="c10d", theirs=medians["c10d", 128], target=10)
    if 1024 in slowest:
        targets.add_limit("1,024 nodes re-formed after a loss", slowest[1024], limit=2, unit="s")


def _seconds_after_loss(runs: list[Run]) -> list[float]:
    return [run.after_loss.seconds for run in runs if run.after_loss]


def _spread(seconds: list[float]) -> str:
    return f"{median(seconds):.3f} s ({max(seconds):.3f})" if seconds else "-"
