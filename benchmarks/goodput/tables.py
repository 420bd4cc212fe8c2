"""Prints the results of the schedule of kills."""

from statistics import median

from benchmarks.goodput.jobs import ElasticJob, TorchrunJob
from benchmarks.goodput.kills import Outcome
from benchmarks.support import markdown, stamps, targets

_GOODPUT_TARGET = 0.95


def print_goodput(outcomes: list[Outcome], interval: float) -> None:
    """Prints each job's pace, and how far its losses are from the first job's."""
    reference = outcomes[0]
    rows = []
    for outcome in outcomes:
        with_kills = outcome.pace([outcome.with_kills])
        settled = outcome.between_kills()
        rows.append(
            (
                outcome.title,
                f"{outcome.pace(outcome.undisturbed):.2f}",
                f"{with_kills:.2f}",
                f"{outcome.goodput:.1%}",
                f"{with_kills / outcome.pace(settled):.1%}" if settled else "-",
                "-" if outcome is reference else f"{_largest_loss_gap(outcome, reference):.1e}",
            )
        )
    header = ["Under", "Undisturbed", "With kills", "Goodput", "Against the pace between kills"]
    header.append(f"Largest gap to the loss under {reference.title}")
    title = f"Kept steps a second, with a node killed every {interval:g} s"
    markdown.print_table(title, header, rows)


def print_recoveries(outcomes: list[Outcome]) -> None:
    """Prints how long each job took to recover, and where the time went."""
    medians = _median_recoveries(outcomes)
    torchrun = medians.get(TorchrunJob.title)
    time_rows = []
    phase_rows = []
    for outcome in outcomes:
        kills = len(outcome.recoveries)
        repeated_steps = len(outcome.steps) - len(outcome.losses())
        time_rows.append(
            (
                outcome.title,
                f"{medians[outcome.title]:.2f} s",
                f"{max(recovery.seconds for recovery in outcome.recoveries):.2f} s",
                f"{torchrun / medians[outcome.title]:.1f}x" if torchrun else "-",
                f"{repeated_steps / kills:.1f}",
                str(kills),
            )
        )
        restarts = [recovery.phases for recovery in outcome.recoveries if recovery.phases]
        if restarts:
            cells = [f"{median(phase):.2f} s" for phase in zip(*restarts, strict=True)]
            phase_rows.append((outcome.title, *cells))

    header = ["Under", "Median", "Worst", "Tuned torchrun / this"]
    header += ["Steps repeated, on average", "Kills"]
    markdown.print_table("From a node's kill to the next finished step", header, time_rows)
    header = ["Under", *stamps.PHASES.values()]
    markdown.print_table("Where a recovery's time goes (medians)", header, phase_rows)
    for outcome in outcomes:
        if outcome.tuning:
            print(
                f"\n{outcome.title} measured {outcome.tuning['step_time']:.3f} s for a step and "
                f"{outcome.tuning['save_time']:.3f} s for a save, so by Young's formula it saved "
                f"every {outcome.tuning['interval']:.0f} steps."
            )


def add_targets(outcomes: list[Outcome], interval: float) -> None:
    """Adds our goodput and recovery time to the targets, if our job has run."""
    goodputs = {outcome.title: outcome.goodput for outcome in outcomes}
    ours = goodputs.pop(ElasticJob.title, None)
    if ours is None:
        return
    targets.add(
        f"With a node killed every {interval:g} s",
        f"{ours:.1%}",
        beside="; ".join(f"{title}: {share:.1%}" for title, share in goodputs.items()) or "-",
        target=f"{_GOODPUT_TARGET:.0%}",
        is_met=ours >= _GOODPUT_TARGET,
    )
    medians = _median_recoveries(outcomes)
    if TorchrunJob.title in medians:
        targets.add_speedup(
            "Node kill, sharded state",
            medians[ElasticJob.title],
            peer=TorchrunJob.title,
            theirs=medians[TorchrunJob.title],
            target=10,
        )


def _median_recoveries(outcomes: list[Outcome]) -> dict[str, float]:
    return {
        outcome.title: median(recovery.seconds for recovery in outcome.recoveries)
        for outcome in outcomes
    }


def _largest_loss_gap(outcome: Outcome, reference: Outcome) -> float:
    losses = outcome.losses()
    expected = reference.losses()
    return max(abs(losses[step] - expected[step]) for step in losses.keys() & expected.keys())
