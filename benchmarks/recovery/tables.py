"""Prints the recovery benchmark's results."""

import math
from collections.abc import Callable
from statistics import median

from benchmarks.recovery.faults import FAULTS, Series
from benchmarks.recovery.overhead import Usage
from benchmarks.support import markdown, stamps, targets
from benchmarks.support.launchers import ELASTIC, OURS, PEERS, Launcher
from benchmarks.support.paths import ROOT

# By the title of the case, then the name of the launcher.
Results = dict[str, dict[str, Series]]

_PACKAGES = {"torch": ("torch", "transformers"), "paddle": ("paddlepaddle",)}


def print_setup(launchers: list[Launcher]) -> None:
    """Prints the machine, and each launcher's command with paths from the repository's root."""
    packages = [name for launcher in launchers for name in _PACKAGES[launcher.framework]]
    markdown.print_machine(*dict.fromkeys(packages))
    for launcher in launchers:
        variables = [f"{name}={value}" for name, value in launcher.env.items()]
        words = [*variables, launcher.program, *launcher.module_flags, *launcher.flags]
        command = " ".join(words).replace(f"{ROOT}/", "")
        print(f"- {launcher.name}: `{command}`", flush=True)


def print_times(title: str, results: Results, framework: str = "torch") -> None:
    """Prints the median and the worst time of each case under each launcher."""
    peer = PEERS[framework].name

    def rows_of(
        case: str, by_launcher: dict[str, Series], seconds: Callable[[Series], list[float]]
    ) -> list[tuple[str, ...]]:
        peer_time = median(seconds(by_launcher[peer])) if peer in by_launcher else math.inf
        rows: list[tuple[str, ...]] = []
        for name, series in by_launcher.items():
            typical = median(seconds(series))
            worst = max(seconds(series))
            ratio = f"{peer_time / typical:.2f}x" if math.isfinite(peer_time + typical) else "-"
            rows.append((case, name, _seconds(typical), _seconds(worst), ratio, _count(series)))
        return rows

    rows = []
    for case, by_launcher in results.items():
        rows += rows_of(case, by_launcher, lambda series: series.totals)
        if case == FAULTS["join"].title:
            rows += rows_of("Join, pause in training", by_launcher, lambda series: series.pauses)
    header = ("Case", "Launcher", "Median", "Worst", f"{peer} / this", "Runs")
    markdown.print_table(title, header, rows)


def print_phases(title: str, results: Results) -> None:
    """Prints the median time of each phase."""
    rows = []
    for case, by_launcher in results.items():
        for name, series in by_launcher.items():
            finished = [run.phases for run in series.runs if run]
            medians = [_seconds(median(phase)) for phase in zip(*finished, strict=True)]
            if medians:
                rows.append((case, name, *medians))
    markdown.print_table(title, ("Case", "Launcher", *stamps.PHASES.values()), rows)


def add_target(
    case: str, by_launcher: dict[str, Series], *, framework: str = "torch", target: float | None
) -> None:
    """Adds our median and the peer's to the targets, if both launchers have run."""
    ours = OURS[framework].name
    peer = PEERS[framework].name
    if ours in by_launcher and peer in by_launcher:
        our_time = median(by_launcher[ours].totals)
        peer_time = median(by_launcher[peer].totals)
        targets.add_speedup(case, our_time, peer=peer, theirs=peer_time, target=target)


def print_help_times(results: dict[str, list[float]]) -> None:
    """Prints the times of `--help`, which are given by program."""
    rows = [(name, _seconds(median(runs)), _seconds(max(runs))) for name, runs in results.items()]
    markdown.print_table("`--help`", ("Program", "Median", "Worst"), rows)
    if ELASTIC.program in results:
        ours = median(results[ELASTIC.program])
        targets.add_limit("`elastic-run --help`", ours, limit=0.3, unit="s")


def print_idle(usages: list[Usage], seconds: float) -> None:
    """Prints what each process of an idle launcher uses."""
    rows = [(u.launcher, u.role, f"{u.rss / 1e6:.0f} MB", f"{u.cpu:.2%}") for u in usages]
    header = ("Launcher", "Process", "RSS", "Share of a core")
    markdown.print_table(f"Idle for {seconds:g} s", header, rows)
    for usage in usages:
        if usage.launcher == ELASTIC.name and usage.role == "agent":
            targets.add_limit("An idle agent's memory", usage.rss / 1e6, limit=80, unit="MB")
            targets.add_limit("An idle agent's share of a core", usage.cpu * 100, limit=1, unit="%")


def _count(series: Series) -> str:
    failures = series.runs.count(None)
    skipped = series.planned - len(series.runs)
    text = str(len(series.runs))
    if failures:
        text += f", of which {failures} did not recover"
    if skipped:
        text += f"; {skipped} skipped after two failures in a row"
    return text


def _seconds(value: float) -> str:
    return f"{value:.2f} s" if math.isfinite(value) else "did not recover"
