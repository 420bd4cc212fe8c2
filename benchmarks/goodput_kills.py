"""One schedule of node kills, and what each contestant keeps of its pace."""

import sys
import time
from bisect import bisect
from dataclasses import dataclass
from statistics import median

import faults
import report
import targets
from goodput_jobs import Ours, Torchft, Torchrun, Training, steps_of
from recovery_report import PHASE_TITLES
from stamps import Stamp

Stretch = tuple[float, float]
# After a recovery, while caches and buffers are still being filled.
_SETTLING_STEPS = 5


@dataclass(frozen=True)
class Recovery:
    killed: float
    # When all ranks had finished a step again.
    stepped: float
    phases: tuple[float, ...] | None


@dataclass(frozen=True)
class Outcome:
    title: str
    # Each time that rank 0 finished a step.
    steps: list[Stamp]
    calm: list[Stretch]
    recoveries: list[Recovery]
    end: float
    tuning: dict[str, float]

    def done_at(self, at: float) -> float:
        """Counts the part of a step that was under way, if it was then finished."""
        last, *later = self.steps[bisect(self.steps, at, key=lambda it: it.at) - 1 :]
        if not later or later[0].values["done"] != last.values["done"] + 1:
            return last.values["done"]
        return last.values["done"] + (at - last.at) / (later[0].at - last.at)

    def pace(self, stretches: list[Stretch]) -> float:
        """Steps that were kept, in a second."""
        kept = sum(self.done_at(end) - self.done_at(start) for start, end in stretches)
        return kept / sum(end - start for start, end in stretches)

    @property
    def kept_pace(self) -> float:
        return self.pace([(self.calm[0][1], self.end)])

    def between_kills(self) -> list[Stretch]:
        ends = [*(it.killed for it in self.recoveries[1:]), self.end]
        stretches = []
        for recovery, end in zip(self.recoveries, ends, strict=True):
            times = [it.at for it in self.steps if recovery.stepped < it.at < end]
            if len(times) > _SETTLING_STEPS + 1:
                stretches.append((times[_SETTLING_STEPS], times[-1]))
        return stretches

    def losses(self) -> dict[float, float]:
        return {it.values["done"]: it.values["loss"] for it in self.steps}


def measure(job: Training, kills: int, every: float, calm: float) -> Outcome:
    """Half of the undisturbed run comes before the kills and half after, to cancel a drift."""
    job.begin()
    job.warm_spares(kills)
    start = time.monotonic()
    job.follow_until(first := start + calm / 2)
    recoveries = []
    for number in range(1, kills + 1):
        recoveries.append(_kill(job))
        print(f"{job.title}: {_seconds(recoveries[-1]):.2f} s", file=sys.stderr)
        job.follow_until(first + number * every)
    # Later than the schedule has it, if recoveries take longer than it leaves them.
    end = time.monotonic()
    job.follow_until(end + calm / 2)
    job.wait_for_steps(end + calm / 2)

    steps = [it for it in job.stamps("stepped") if it.values["rank"] == 0]
    # The step that the first kill cuts short belongs to the kills.
    before = start, max(it.at for it in steps if it.at < first)
    tuning = next((it.values for it in job.stamps("tuned")), {})
    return Outcome(job.title, steps, [before, (end, end + calm / 2)], recoveries, end, tuning)


def _kill(job: Training) -> Recovery:
    killed = job.kill_node(job.victim())
    # A survivor may still finish the step that it was in, so it takes a second one to tell.
    group = job.wait_for_steps(killed, 2)
    stepped = max(steps_of(worker, killed)[0].at for worker in group)
    return Recovery(
        killed, stepped, None if isinstance(job, Torchft) else faults.phases(killed, group)
    )


def _seconds(recovery: Recovery) -> float:
    return recovery.stepped - recovery.killed


def show(outcomes: list[Outcome], every: float) -> None:
    header = ("Undisturbed", "With kills", "Goodput", "Against the pace between kills")
    report.table(
        f"Kept steps a second, with a node killed every {every:g} s",
        ("Under", *header, f"Largest gap to the loss under {outcomes[0].title}"),
        [_goodput_row(outcome, outcomes[0]) for outcome in outcomes],
    )
    times = {it.title: [_seconds(recovery) for recovery in it.recoveries] for it in outcomes}
    rows: list[tuple[str, ...]] = []
    for outcome in outcomes:
        spent = times[outcome.title]
        ratio = (
            f"{median(times[Torchrun.title]) / median(spent):.1f}x"
            if Torchrun.title in times
            else "-"
        )
        repeated = (len(outcome.steps) - len(outcome.losses())) / len(spent)
        figures = f"{median(spent):.2f} s", f"{max(spent):.2f} s", ratio, f"{repeated:.1f}"
        rows.append((outcome.title, *figures, str(len(spent))))
    header = ("Median", "Worst", "Tuned torchrun / this", "Steps repeated, on average")
    report.table("From a node's kill to the next finished step", ("Under", *header, "Kills"), rows)
    rows = [
        (outcome.title, *(f"{median(phase):.2f} s" for phase in zip(*runs, strict=True)))
        for outcome in outcomes
        if (runs := [it.phases for it in outcome.recoveries if it.phases])
    ]
    report.table("Where a recovery's time goes (medians)", ("Under", *PHASE_TITLES), rows)
    for tuning in filter(None, (outcome.tuning for outcome in outcomes)):
        print(
            f"\n{Torchrun.title} measured {tuning['step_time']:.3f} s for a step and "
            f"{tuning['save_time']:.3f} s for a save, so by Young's formula it saved every "
            f"{tuning['interval']:.0f} steps."
        )


def note_targets(outcomes: list[Outcome], every: float) -> None:
    shares = {it.title: it.kept_pace / it.pace(it.calm) for it in outcomes}
    if (ours := shares.pop(Ours.title, None)) is None:
        return
    beside = "; ".join(f"{title}: {share:.1%}" for title, share in shares.items()) or "-"
    case = f"With a node killed every {every:g} s"
    targets.note(case, f"{ours:.1%}", beside, "-", "95%", ours >= 0.95)
    times = {it.title: median(map(_seconds, it.recoveries)) for it in outcomes}
    if theirs := times.get(Torchrun.title):
        targets.faster("Node kill, sharded state", times[Ours.title], Torchrun.title, theirs, 10)


def _goodput_row(outcome: Outcome, first: Outcome) -> tuple[str, ...]:
    undisturbed = outcome.pace(outcome.calm)
    kept = outcome.kept_pace
    between = outcome.between_kills()
    own = f"{kept / outcome.pace(between):.1%}" if between else "-"
    losses = outcome.losses()
    theirs = first.losses()
    gap = max(abs(losses[done] - theirs[done]) for done in losses.keys() & theirs.keys())
    paces = f"{undisturbed:.2f}", f"{kept:.2f}", f"{kept / undisturbed:.1%}"
    return outcome.title, *paces, own, "-" if outcome is first else f"{gap:.1e}"
