"""Kills nodes on a schedule, and works out how much of its pace a job keeps."""

import sys
import time
from bisect import bisect
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.goodput.jobs import TorchftJob, TrainingJob
from benchmarks.support.job import phase_seconds
from benchmarks.support.stamps import Stamp

# After a recovery, while caches and buffers are still being filled.
_SETTLING_STEPS = 5


class Period(NamedTuple):
    """A span of the monotonic clock."""

    start: float
    end: float


@dataclass(frozen=True)
class Recovery:
    """One kill, and what followed it."""

    killed_at: float
    stepped_at: float  # when all ranks had finished a step again
    phases: tuple[float, ...] | None  # None if the survivor did not restart

    @property
    def seconds(self) -> float:
        return self.stepped_at - self.killed_at


@dataclass(frozen=True)
class Outcome:
    """One job's run through the schedule."""

    title: str
    steps: list[Stamp]  # each time that rank 0 finished a step
    undisturbed: list[Period]
    with_kills: Period
    recoveries: list[Recovery]
    tuning: dict[str, float]  # how torchrun's worker chose its interval between saves

    @property
    def goodput(self) -> float:
        return self.pace([self.with_kills]) / self.pace(self.undisturbed)

    def pace(self, periods: list[Period]) -> float:
        """Returns the steps a second that were kept, and not lost to a kill, in these periods."""
        kept = sum(self._steps_done(end) - self._steps_done(start) for start, end in periods)
        return kept / sum(end - start for start, end in periods)

    def _steps_done(self, at: float) -> float:
        """Also counts the part of a step that was under way, if it was then finished."""
        position = bisect(self.steps, at, key=lambda stamp: stamp.at)
        last, *later = self.steps[position - 1 :]
        done = last.values["done"]
        if not later or later[0].values["done"] != done + 1:
            return done
        return done + (at - last.at) / (later[0].at - last.at)

    def between_kills(self) -> list[Period]:
        """Lists the periods of settled training between one recovery and the next kill."""
        ends = [recovery.killed_at for recovery in self.recoveries[1:]] + [self.with_kills.end]
        periods = []
        for recovery, end in zip(self.recoveries, ends, strict=True):
            times = [stamp.at for stamp in self.steps if recovery.stepped_at < stamp.at < end]
            if len(times) > _SETTLING_STEPS + 1:
                periods.append(Period(times[_SETTLING_STEPS], times[-1]))
        return periods

    def losses(self) -> dict[float, float]:
        """Returns the loss of each step, by its number."""
        return {stamp.values["done"]: stamp.values["loss"] for stamp in self.steps}


def measure(job: TrainingJob, *, kills: int, interval: float, undisturbed: float) -> Outcome:
    """Runs the schedule. The undisturbed seconds are split around the kills, to cancel a drift."""
    job.start()
    job.add_warm_spares(kills)
    start = time.monotonic()
    first_kill = start + undisturbed / 2
    job.follow_until(first_kill)

    recoveries = []
    for number in range(1, kills + 1):
        recoveries.append(_kill_and_recover(job))
        print(f"{job.title}: {recoveries[-1].seconds:.2f} s", file=sys.stderr)
        job.follow_until(first_kill + number * interval)

    # Later than the schedule has it, if recoveries take longer than it leaves them.
    kills_end = time.monotonic()
    after = Period(kills_end, kills_end + undisturbed / 2)
    job.follow_until(after.end)
    job.wait_for_steps(after.end)

    steps = [stamp for stamp in job.stamps("stepped") if stamp.values["rank"] == 0]
    # The step that the first kill cuts short belongs to the kills.
    before = Period(start, max(stamp.at for stamp in steps if stamp.at < first_kill))
    return Outcome(
        title=job.title,
        steps=steps,
        undisturbed=[before, after],
        with_kills=Period(before.end, after.start),
        recoveries=recoveries,
        tuning=next((stamp.values for stamp in job.stamps("tuned")), {}),
    )


def _kill_and_recover(job: TrainingJob) -> Recovery:
    killed_at = job.kill_node(job.victim())
    # A survivor may still finish the step that it was in, so it takes a second one to tell.
    group = job.wait_for_steps(killed_at, count=2)
    stepped_at = max(worker.steps_since(killed_at)[0].at for worker in group)
    phases = None if isinstance(job, TorchftJob) else phase_seconds(killed_at, group)
    return Recovery(killed_at, stepped_at, phases)
