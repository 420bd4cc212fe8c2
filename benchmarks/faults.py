"""The faults, and how long a job takes to train again after each."""

import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import stamps
from job import Job, Missed, Worker
from launchers import NNODES, Launcher

MISSES_IN_A_ROW = 2


@dataclass(frozen=True)
class Fault:
    title: str
    nodes: int  # before it
    inject: Callable[[Job], float]
    # Any group that trains again has recovered, even one that left a live node out for now.
    # A join is done only when the newcomer trains.
    min_world: int = 2


# In this order, each of the first three leaves the job at the size that the next one needs.
FAULTS = {
    "join": Fault("Join", 2, Job.add_node, min_world=3),
    "crash": Fault("Worker crash", 3, lambda job: job.kill_worker(job.guest())),
    "kill": Fault("Node kill", 3, lambda job: job.kill_node(job.guest())),
    "kill-host": Fault("Rendezvous host kill", 3, lambda job: job.kill_node(job.host())),
}


@dataclass(frozen=True)
class Run:
    phases: tuple[float, ...]  # the seconds spent in each of stamps.PHASES
    pause: float = 0.0  # from the old workers' last step to the new ones' first

    @property
    def total(self) -> float:
        return sum(self.phases)


@dataclass
class Series:
    """The repeats of one case under one launcher. None stands for a miss."""

    planned: int
    runs: list[Run | None] = field(default_factory=list)

    @property
    def given_up(self) -> bool:
        return self.runs[-MISSES_IN_A_ROW:] == [None] * MISSES_IN_A_ROW

    def add(self, label: str, run: Run) -> None:
        self.runs.append(run)
        print(f"{label}: {run.total:.2f} s", file=sys.stderr)

    def miss(self, label: str, why: Missed, job: Job) -> None:
        self.runs.append(None)
        print(f"{label}: {why}\n{job.last_output()}", file=sys.stderr)


def phases(start: float, group: list[Worker]) -> tuple[float, ...]:
    # A phase ends when its slowest rank ends it, since the others wait for that one.
    ends = [max(worker.reached[phase] for worker in group) for phase in stamps.PHASES]
    return tuple(b - a for a, b in itertools.pairwise([start, *ends]))


def measure(
    launcher: Launcher, names: list[str], repeats: int, deadline: float, bystanders: int
) -> dict[str, Series]:
    """Inject the faults in turn into one job, which is replaced only when it is stuck."""
    nnodes = ":".join(str(size + bystanders) for size in NNODES[launcher.framework])
    results = {name: Series(repeats) for name in names}
    job: Job | None = None
    with ExitStack() as running:
        for _, name in itertools.product(range(repeats), names):
            fault = FAULTS[name]
            series = results[name]
            label = f"{launcher.name} {name}"
            fault = replace(
                fault, nodes=fault.nodes + bystanders, min_world=fault.min_world + bystanders
            )
            if series.given_up:
                continue
            try:
                if job is None or not _reuse(job, fault.nodes):
                    running.close()
                    script = stamps.training_script(launcher.framework)
                    job = running.enter_context(Job(launcher, script, nnodes, deadline))
                    _grow(job, fault.nodes)
                series.add(label, _recover(job, fault))
            except Missed as why:
                assert job is not None
                series.miss(label, why, job)
                job = None
    return results


def measure_compiled(launcher: Launcher, repeats: int, deadline: float) -> tuple[Series, Series]:
    """One start of two nodes with an empty cache, and then crashes, which leave the shapes."""
    start = Series(1)
    crashes = Series(repeats)
    label = f"{launcher.name} compiled"
    with Job(launcher, stamps.compiled_script(), "2", deadline) as job:
        try:
            began = min(job.add_node() for _ in range(2))
            start.add(f"{label} start", Run(phases(began, job.wait_for_step(began, 2))))
            for _ in range(repeats):
                job.wait_until_steady()
                crashes.add(f"{label} crash", _recover(job, FAULTS["crash"]))
        except Missed as why:
            (crashes if start.runs else start).miss(label, why, job)
    return start, crashes


def _grow(job: Job, nodes: int) -> None:
    while len(job.nodes) < nodes:
        job.add_node()
    job.wait_until_steady()


def _reuse(job: Job, nodes: int) -> bool:
    if len(job.nodes) > nodes:
        return False
    try:
        job.wait_until_steady()
        _grow(job, nodes)
    except Missed as why:
        print(f"replacing the job between faults: {why}\n{job.last_output()}", file=sys.stderr)
        return False
    return True


def _recover(job: Job, fault: Fault) -> Run:
    old = [node.workers[-1] for node in job.nodes]
    start = fault.inject(job)
    spent = phases(start, job.wait_for_step(start, fault.min_world))
    return Run(spent, pause=start + sum(spent) - max(worker.last_step for worker in old))
