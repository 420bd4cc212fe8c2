"""Injects faults, and times how long a job takes to train again after each."""

import itertools
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from benchmarks.recovery.example_job import ExampleJob, compiled_script, training_script
from benchmarks.support.errors import RunFailedError
from benchmarks.support.job import Job, phase_seconds
from benchmarks.support.launchers import Launcher

_MAX_FAILURES_IN_A_ROW = 2
# Paddle's launcher is spared its wait for more nodes only while the job has its most.
_NNODES = {"torch": (2, 4), "paddle": (2, 3)}


@dataclass(frozen=True)
class Fault:
    """A change to a running job. `inject` makes it, and returns when that was."""

    title: str
    nodes_before: int
    inject: Callable[[Job], float]
    # Any group that trains again has recovered, even one that left a live node out for now.
    # A join is done only when the new node trains.
    min_world: int = 2

    def with_more_nodes(self, count: int) -> "Fault":
        """Returns the same fault in a job that has this many more nodes."""
        nodes_before = self.nodes_before + count
        return replace(self, nodes_before=nodes_before, min_world=self.min_world + count)


# In this order, each of the first three leaves the job at the size that the next one needs.
FAULTS = {
    "join": Fault("Join", 2, Job.add_node, min_world=3),
    "crash": Fault("Worker crash", 3, lambda job: job.kill_worker(job.newest_non_host())),
    "kill": Fault("Node kill", 3, lambda job: job.kill_node(job.newest_non_host())),
    "kill-host": Fault("Rendezvous host kill", 3, lambda job: job.kill_node(job.host())),
}


@dataclass(frozen=True)
class Run:
    """One start or recovery, in seconds."""

    phases: tuple[float, ...]  # one for each of stamps.PHASES
    pause: float = 0.0  # from the old workers' last step to the new ones' first


@dataclass
class Series:
    """The repeats of one case under one launcher. None stands for a run that failed.

    Such a run counts as endless, so that it weighs on the median and is the worst.
    """

    label: str
    planned: int
    runs: list[Run | None] = field(default_factory=list)

    @property
    def is_given_up(self) -> bool:
        return self.runs[-_MAX_FAILURES_IN_A_ROW:] == [None] * _MAX_FAILURES_IN_A_ROW

    @property
    def totals(self) -> list[float]:
        return [sum(run.phases) if run else math.inf for run in self.runs]

    @property
    def pauses(self) -> list[float]:
        return [run.pause if run else math.inf for run in self.runs]

    def add(self, run: Run) -> None:
        self.runs.append(run)
        print(f"{self.label}: {sum(run.phases):.2f} s", file=sys.stderr)

    def add_failure(self, error: RunFailedError, job: Job) -> None:
        self.runs.append(None)
        print(f"{self.label}: {error}\n{job.last_output()}", file=sys.stderr)


def measure(
    launcher: Launcher, names: list[str], *, repeats: int, timeout: float, more_nodes: int
) -> dict[str, Series]:
    """Injects the named faults in turn into one job, which is replaced only when it is stuck."""
    nnodes = ":".join(str(size + more_nodes) for size in _NNODES[launcher.framework])
    script = training_script(launcher.framework)
    results = {name: Series(f"{launcher.name} {name}", repeats) for name in names}
    job: ExampleJob | None = None
    with ExitStack() as running:
        for _, name in itertools.product(range(repeats), names):
            fault = FAULTS[name].with_more_nodes(more_nodes)
            series = results[name]
            if series.is_given_up:
                continue
            if job is not None:
                job = _reuse(job, fault.nodes_before)
            if job is None:
                running.close()
                job = ExampleJob(launcher, script, nnodes=nnodes, timeout=timeout)
                running.enter_context(job)
            try:
                if not job.nodes:
                    _grow(job, fault.nodes_before)
                series.add(_recover(job, fault))
            except RunFailedError as error:
                series.add_failure(error, job)
                job = None
    return results


def measure_compiled(launcher: Launcher, repeats: int, timeout: float) -> tuple[Series, Series]:
    """Times one start of two nodes with an empty cache, and then crashes, which keep the shapes."""
    start = Series(f"{launcher.name} compiled start", planned=1)
    crashes = Series(f"{launcher.name} compiled crash", planned=repeats)
    with ExampleJob(launcher, compiled_script(), nnodes="2", timeout=timeout) as job:
        try:
            start.add(time_start(job, nodes=2))
            for _ in range(repeats):
                job.wait_until_steady()
                crashes.add(_recover(job, FAULTS["crash"]))
        except RunFailedError as error:
            failed = crashes if start.runs else start
            failed.add_failure(error, job)
    return start, crashes


def time_start(job: ExampleJob, nodes: int) -> Run:
    """Starts a job's first nodes, and times them until their first finished step."""
    started_at = job.add_nodes(nodes)
    group = job.wait_for_step(started_at, min_world=nodes)
    return Run(phase_seconds(started_at, group))


def _grow(job: ExampleJob, nodes: int) -> None:
    job.add_nodes(nodes - len(job.nodes))
    job.wait_until_steady()


def _reuse(job: ExampleJob, nodes: int) -> ExampleJob | None:
    """Brings the job to steady training at this size. Returns None if it cannot get there."""
    if len(job.nodes) > nodes:
        return None
    try:
        job.wait_until_steady()
        _grow(job, nodes)
    except RunFailedError as error:
        print(f"replacing the job between faults: {error}\n{job.last_output()}", file=sys.stderr)
        return None
    return job


def _recover(job: ExampleJob, fault: Fault) -> Run:
    old_workers = [node.workers[-1] for node in job.nodes]
    injected_at = fault.inject(job)
    group = job.wait_for_step(injected_at, fault.min_world)
    phases = phase_seconds(injected_at, group)
    last_old_step = max(worker.last_step for worker in old_workers)
    return Run(phases, pause=injected_at + sum(phases) - last_old_step)
