"""The recovery benchmark's results, as Markdown."""

import math
from statistics import median

import targets
from faults import FAULTS, Series
from launchers import ELASTIC, ELASTIC_PADDLE, TUNED, Launcher
from overhead import Usage
from report import machine, table

# The title of each case, then the name of each launcher.
Results = dict[str, dict[str, Series]]

# One for each of stamps.PHASES.
PHASE_TITLES = (
    "Until the script starts",
    "Imports",
    "Process group",
    "Model and checkpoint",
    "First step",
)


def setting(launchers: list[Launcher]) -> None:
    packages = {"torch": ("torch", "transformers"), "paddle": ("paddlepaddle",)}
    machine(*dict.fromkeys(name for it in launchers for name in packages[it.framework]))
    for launcher in launchers:
        words = [*(f"{k}={v}" for k, v in launcher.env.items()), launcher.program]
        words += [*launcher.words[1:], *launcher.flags]
        print(f"- {launcher.name}: `{' '.join(words)}`", flush=True)


def times(title: str, results: Results, peer: Launcher = TUNED) -> None:
    rows = []
    for case, by_launcher in results.items():
        rows += _time_rows(case, by_launcher, "total", peer)
        if case == FAULTS["join"].title:
            rows += _time_rows("Join, pause in training", by_launcher, "pause", peer)
    table(title, ("Case", "Launcher", "Median", "Worst", f"{peer.name} / this", "Runs"), rows)


def against(peer: Launcher, case: str, by_launcher: dict[str, Series], aim: float | None) -> None:
    """Notes the medians among the targets, if both launchers have run."""
    ours = (ELASTIC if peer is TUNED else ELASTIC_PADDLE).name
    if {ours, peer.name} <= by_launcher.keys():
        own, theirs = (median(_spent(by_launcher[name], "total")) for name in (ours, peer.name))
        targets.faster(case, own, peer.name, theirs, aim)


def breakdown(title: str, results: Results) -> None:
    rows = [
        (case, name, *(_seconds(median(phase)) for phase in zip(*finished, strict=True)))
        for case, by_launcher in results.items()
        for name, series in by_launcher.items()
        if (finished := [run.phases for run in series.runs if run])
    ]
    table(title, ("Case", "Launcher", *PHASE_TITLES), rows)


def help_times(results: dict[str, list[float]]) -> None:
    rows = [(name, _seconds(median(runs)), _seconds(max(runs))) for name, runs in results.items()]
    table("`--help`", ("Program", "Median", "Worst"), rows)
    if runs := results.get(ELASTIC.program):
        targets.under("`elastic-run --help`", median(runs), 0.3, "s")


def idle(usages: list[Usage], seconds: float) -> None:
    rows = [(u.launcher, u.role, f"{u.rss / 1e6:.0f} MB", f"{u.cpu:.2%}") for u in usages]
    table(f"Idle for {seconds:g} s", ("Launcher", "Process", "RSS", "Share of a core"), rows)
    for usage in usages:
        if (usage.launcher, usage.role) == (ELASTIC.name, "agent"):
            targets.under("An idle agent's memory", usage.rss / 1e6, 80, "MB")
            targets.under("An idle agent's share of a core", usage.cpu * 100, 1, "%")


def _time_rows(
    case: str, by_launcher: dict[str, Series], measure: str, peer: Launcher
) -> list[tuple[str, ...]]:
    spent = {name: _spent(series, measure) for name, series in by_launcher.items()}
    peers = median(spent.get(peer.name, [math.inf]))
    rows: list[tuple[str, ...]] = []
    for name, runs in spent.items():
        middle = median(runs)
        ratio = f"{peers / middle:.2f}x" if math.isfinite(peers + middle) else "-"
        count = _count(by_launcher[name])
        rows.append((case, name, _seconds(middle), _seconds(max(runs)), ratio, count))
    return rows


def _spent(series: Series, measure: str) -> list[float]:
    """A miss counts as endless, so that it weighs on the median and is the worst."""
    return [getattr(run, measure) if run else math.inf for run in series.runs]


def _count(series: Series) -> str:
    text = str(len(series.runs))
    if misses := series.runs.count(None):
        text += f", of which {misses} did not recover"
    if skipped := series.planned - len(series.runs):
        text += f"; {skipped} skipped after two misses in a row"
    return text


def _seconds(value: float) -> str:
    return f"{value:.2f} s" if math.isfinite(value) else "did not recover"
