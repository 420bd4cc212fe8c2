"""Measures what snapshots cost: one pause, a run with no faults, and many generations."""

import sys
import time
from collections import defaultdict
from dataclasses import replace
from statistics import mean, median
from typing import NamedTuple

from benchmarks.goodput.jobs import ElasticJob, JobConfig, NoLauncherJob, TrainingJob
from benchmarks.support import markdown, processes, targets
from benchmarks.support.job import Node
from benchmarks.support.stamps import Stamp

# As often as the worker makes its plain copy, and never after the same step.
_SNAPSHOT_EVERY = 4
# The first ones set their buffers up.
_UNTIMED_SNAPSHOTS = 3
# In the other generations a worker is killed, since a spare takes seconds to get warm.
_NODE_KILL_EVERY = 20
# The first is followed by a snapshot, and a later one by its commit.
_STEPS_A_GENERATION = 3
# Until a node has let go of what a recovery holds for a moment.
_SETTLING_STEPS = 20
# Tokens in a sample, where only the size of the state matters.
_SHORT_LENGTH = 8


def measure_pauses(config: JobConfig, snapshots: int) -> None:
    """Compares a snapshot's pause with a memory copy."""
    _measure_pause(config, snapshots)
    # Also with far larger tensors, since a part of the pause is for each of them.
    _measure_pause(replace(config, width=4 * config.width, length=_SHORT_LENGTH), snapshots)


def _measure_pause(config: JobConfig, snapshots: int) -> None:
    flags = (*config.elastic_flags, f"--snapshot-every={_SNAPSHOT_EVERY}")
    with ElasticJob(replace(config, elastic_flags=flags), "--time-pauses") as job:
        job.start(warm_up_steps=_UNTIMED_SNAPSHOTS * _SNAPSHOT_EVERY)
        start = time.monotonic()
        for number in range(1, snapshots + 1):
            job.wait_for_steps(start, number * _SNAPSHOT_EVERY)
        pauses = [stamp for stamp in job.stamps("stepped") if stamp.at > start]
        copies = [stamp for stamp in job.stamps("copied") if stamp.at > start]

    with_snapshot = [stamp for stamp in pauses if stamp.values["done"] % _SNAPSHOT_EVERY == 0]
    without = [stamp for stamp in pauses if stamp.values["done"] % _SNAPSHOT_EVERY != 0]
    cases = {"A memory copy": copies, "A snapshot": with_snapshot, "No snapshot": without}
    rows = []
    for name, stamps in cases.items():
        row = [name]
        for clock in ("wall", "cpu"):
            seconds = _last_ranks_median(stamps, clock)
            ratio = seconds / _last_ranks_median(copies, clock)
            row += [f"{seconds * 1e3:.1f} ms", f"{ratio:.2f}x"]
        rows.append(row)

    megabytes = mean(stamp.values["size"] for stamp in copies) / 1e6
    title = f"Between two steps, with {megabytes:.0f} MB a rank (medians of {snapshots})"
    markdown.print_table(title, ("With", "Pause", "This / copy", "CPU time", "This / copy"), rows)
    targets.add_slowdown(
        f"A snapshot of {megabytes:.0f} MB",
        _last_ranks_median(with_snapshot, "wall"),
        peer="a memory copy",
        theirs=_last_ranks_median(copies, "wall"),
        target=1.2,
    )


def _last_ranks_median(stamps: list[Stamp], clock: str) -> float:
    """Returns the median time of the rank that arrives last at each step.

    The other rank's time includes its wait for that one, as its next collective's would.
    """
    by_step = defaultdict(list)
    for stamp in stamps:
        by_step[stamp.values["done"]].append(stamp.values[clock])
    return median(min(times) for times in by_step.values())


class _StepCost(NamedTuple):
    """The seconds of one step. CPU times are those of both nodes together."""

    wall: float
    workers_cpu: float
    between_steps_cpu: float  # a part of workers_cpu
    others_cpu: float


def measure_steps(config: JobConfig, turns: int, seconds: float) -> None:
    """Compares a step under elastic-run with one under no launcher."""
    runs: dict[str, list[_StepCost]] = {NoLauncherJob.title: [], ElasticJob.title: []}
    for turn in range(turns):
        # Each goes first as often as the other, so that a drift falls on both.
        order = (NoLauncherJob, ElasticJob) if turn % 2 else (ElasticJob, NoLauncherJob)
        for job_class in order:
            with job_class(config) as job:
                cost = _step_cost(job, seconds)
            runs[job.title].append(cost)
            print(f"{job.title}: {cost.wall:.4f} s a step", file=sys.stderr)

    means = {title: _mean_cost(costs) for title, costs in runs.items()}
    markdown.print_table(
        f"A step with no faults ({turns} turns of {seconds:g} s each)",
        ("Under", "Wall time", "CPU time of workers", "Of it, between steps", "Of other processes"),
        [(title, *(f"{part * 1e3:.1f} ms" for part in cost)) for title, cost in means.items()],
    )
    pairs = zip(runs[ElasticJob.title], runs[NoLauncherJob.title], strict=True)
    slowdowns = [ours.wall / bare.wall - 1 for ours, bare in pairs]
    ours = means[ElasticJob.title]
    bare = means[NoLauncherJob.title]
    added_cpu = ours.between_steps_cpu - bare.between_steps_cpu + ours.others_cpu
    print(
        f"\nUnder {ElasticJob.title}, a step took {mean(slowdowns):+.1%} in wall time; by turn, "
        f"from {min(slowdowns):+.1%} to {max(slowdowns):+.1%}. Work between steps and in other "
        f"processes added {added_cpu / bare.workers_cpu:.1%} to its CPU time."
    )
    targets.add_slowdown(
        "A step with no faults", ours.wall, peer=NoLauncherJob.title, theirs=bare.wall, target=1.03
    )


def _mean_cost(costs: list[_StepCost]) -> _StepCost:
    return _StepCost(*(mean(part) for part in zip(*costs, strict=True)))


def _step_cost(job: TrainingJob, seconds: float) -> _StepCost:
    job.start()
    worker_pids = {node.workers[-1].pid for node in job.nodes}
    everyone = [process for node in job.nodes for process in processes.tree(node.launcher)]
    workers = [process for process in everyone if process.pid in worker_pids]
    others = [process for process in everyone if process.pid not in worker_pids]

    start = time.monotonic()
    workers_before = processes.cpu_seconds(workers)
    others_before = processes.cpu_seconds(others)
    job.follow_until(start + seconds)
    ranks = [worker.steps_since(start) for worker in job.wait_for_steps(start, count=2)]
    elapsed = time.monotonic() - start
    workers_cores = (processes.cpu_seconds(workers) - workers_before) / elapsed
    others_cores = (processes.cpu_seconds(others) - others_before) / elapsed

    wall = (ranks[0][-1].at - ranks[0][0].at) / (len(ranks[0]) - 1)
    return _StepCost(
        wall=wall,
        workers_cpu=workers_cores * wall,
        between_steps_cpu=sum(mean(step.values["between"] for step in steps) for steps in ranks),
        others_cpu=others_cores * wall,
    )


def measure_generations(config: JobConfig, count: int) -> None:
    """Looks for leaks in the node that lives through many generations."""
    sampled = {1, max(count // 10, 1), max(count // 2, 1), count}
    rows = []
    with ElasticJob(replace(config, length=_SHORT_LENGTH)) as job:
        job.start()
        host = job.host()
        for generation in range(1, count + 1):
            if generation % _NODE_KILL_EVERY == 2:
                job.add_warm_spares(1)
                killed_at = job.kill_node(job.victim())
                job.wait_for_steps(killed_at, _STEPS_A_GENERATION)
            elif generation > 1:
                killed_at = job.kill_worker(job.victim())
                job.wait_for_steps(killed_at, _STEPS_A_GENERATION)
            if generation in sampled:
                print(f"generation {generation}", file=sys.stderr)
                job.wait_for_steps(time.monotonic(), _SETTLING_STEPS)
                rows += _resource_rows(host)
    header = ("Process", "Generation", "Own memory", "Snapshots", "Threads", "Descriptors")
    markdown.print_table(f"Over {count} generations", header, sorted(rows, key=lambda row: row[0]))


def _resource_rows(node: Node) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for role, process in processes.by_role(node.launcher):
        memory = process.memory_info()
        rows.append(
            (
                role,
                str(len(node.workers)),
                f"{(memory.rss - memory.shared) / 1e6:.1f} MB",
                f"{sum(processes.memfd_sizes(process.pid)) / 1e6:.0f} MB",
                str(process.num_threads()),
                str(process.num_fds()),
            )
        )
    return rows
