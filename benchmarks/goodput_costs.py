"""What keeping the state costs: a snapshot's pause, a run with no faults, and many generations."""

import os
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from statistics import mean, median
from typing import NamedTuple

import overhead
import processes
import psutil
import report
import targets
from goodput_jobs import Bare, Ours, Setting, Training, steps_of
from job import Node
from stamps import Stamp

# As often as the worker makes its plain copy, and never after the same step.
_SNAPSHOT_EVERY = 4
# The first ones set their buffers up.
_UNTIMED_SNAPSHOTS = 3
# In the other generations it is a worker, since a spare takes seconds to get warm.
_NODE_KILL_EVERY = 20
# The first is followed by a snapshot, and a later one by its commit.
_STEPS_A_GENERATION = 3


def pauses(setting: Setting, snapshots: int) -> None:
    """Also with far larger tensors, since a part of the pause is for each of them."""
    _pauses(setting, snapshots)
    _pauses(replace(setting, width=4 * setting.width, length=8), snapshots)


def _pauses(setting: Setting, snapshots: int) -> None:
    setting = replace(setting, flags=(*setting.flags, f"--snapshot-every={_SNAPSHOT_EVERY}"))
    with Ours(setting, "--time-pauses") as job:
        job.warm_up = _UNTIMED_SNAPSHOTS * _SNAPSHOT_EVERY
        job.begin()
        start = time.monotonic()
        for number in range(1, snapshots + 1):
            job.wait_for_steps(start, number * _SNAPSHOT_EVERY)
        waits, copies = (
            [it for it in job.stamps(phase) if it.at > start] for phase in ("stepped", "copied")
        )
    cases = {
        "A memory copy": copies,
        "A snapshot": [it for it in waits if it.values["done"] % _SNAPSHOT_EVERY == 0],
        "No snapshot": [it for it in waits if it.values["done"] % _SNAPSHOT_EVERY],
    }
    rows = []
    for name, stamps in cases.items():
        cells = []
        for clock in ("wall", "cpu"):
            spent = _of_the_last_to_come(stamps, clock)
            cells += [
                f"{spent * 1e3:.1f} ms",
                f"{spent / _of_the_last_to_come(copies, clock):.2f}x",
            ]
        rows.append((name, *cells))
    size = mean(it.values["size"] for it in copies)
    title = f"Between two steps, with {size / 1e6:.0f} MB a rank (medians of {snapshots})"
    report.table(title, ("With", "Pause", "This / copy", "CPU time", "This / copy"), rows)
    pause, copy = (_of_the_last_to_come(it, "wall") for it in (cases["A snapshot"], copies))
    targets.within(f"A snapshot of {size / 1e6:.0f} MB", pause, "a memory copy", copy, 1.2)


def _of_the_last_to_come(stamps: list[Stamp], clock: str) -> float:
    """The other rank's time includes its wait for that one, as its next collective's would."""
    by_step = defaultdict(list)
    for stamp in stamps:
        by_step[stamp.values["done"]].append(stamp.values[clock])
    return median(min(times) for times in by_step.values())


class _StepCost(NamedTuple):
    wall: float
    # CPU time of both nodes: in the workers; the part of that between steps; in other processes.
    workers: float
    between: float
    others: float


def no_faults(setting: Setting, turns: int, seconds: float) -> None:
    runs: dict[str, list[_StepCost]] = {Bare.title: [], Ours.title: []}
    for turn in range(turns):
        # Each goes first as often as the other, so that a drift falls on both.
        for kind in (Bare, Ours) if turn % 2 else (Ours, Bare):
            with kind(setting) as job:
                runs[job.title].append(_step_cost(job, seconds))
            print(f"{job.title}: {runs[job.title][-1].wall:.4f} s a step", file=sys.stderr)
    means = {title: _StepCost(*map(mean, zip(*it, strict=True))) for title, it in runs.items()}
    report.table(
        f"A step with no faults ({turns} turns of {seconds:g} s each)",
        ("Under", "Wall time", "CPU time of workers", "Of it, between steps", "Of other processes"),
        [(title, *(f"{it * 1e3:.1f} ms" for it in cost)) for title, cost in means.items()],
    )
    slower = [ours.wall / bare.wall - 1 for bare, ours in zip(*runs.values(), strict=True)]
    bare, ours = means.values()
    added = (ours.between - bare.between + ours.others) / bare.workers
    print(
        f"\nUnder {Ours.title}, a step took {mean(slower):+.1%} in wall time; by turn, from "
        f"{min(slower):+.1%} to {max(slower):+.1%}. Work between steps and in other processes "
        f"added {added:.1%} to its CPU time."
    )
    targets.within("A step with no faults", ours.wall, Bare.title, bare.wall, 1.03)


def _step_cost(job: Training, seconds: float) -> _StepCost:
    job.begin()
    pids = {node.workers[-1].pid for node in job.nodes}
    everyone = [it for node in job.nodes for it in processes.tree(node.launcher)]
    groups = [[it for it in everyone if (it.pid in pids) == wanted] for wanted in (True, False)]
    start = time.monotonic()
    before = [processes.cpu_seconds(it) for it in groups]
    job.follow_until(start + seconds)
    ranks = [steps_of(worker, start) for worker in job.wait_for_steps(start, 2)]
    spent = time.monotonic() - start
    after = [processes.cpu_seconds(it) for it in groups]
    wall = (ranks[0][-1].at - ranks[0][0].at) / (len(ranks[0]) - 1)
    workers, others = ((b - a) / spent * wall for a, b in zip(before, after, strict=True))
    between = sum(mean(it.values["between"] for it in steps) for steps in ranks)
    return _StepCost(wall, workers, between, others)


def generations(setting: Setting, count: int) -> None:
    """Watches the node that lives through all of them. Its steps are short; its state is not."""
    shown = sorted({1, max(count // 10, 1), max(count // 2, 1), count})
    rows = []
    with Ours(replace(setting, length=8)) as job:
        job.begin()
        host = job.host()
        for generation in range(1, count + 1):
            if generation % _NODE_KILL_EVERY == 2:
                job.warm_spares(1)
                job.wait_for_steps(job.kill_node(job.victim()), _STEPS_A_GENERATION)
            elif generation > 1:
                job.wait_for_steps(job.kill_worker(job.victim()), _STEPS_A_GENERATION)
            if generation in shown:
                print(f"generation {generation}", file=sys.stderr)
                # Once it has settled, so that what a recovery holds for a moment is not counted.
                job.wait_for_steps(time.monotonic(), 20)
                rows += [(role, str(len(host.workers)), *held) for role, *held in _holdings(host)]
    header = ("Process", "Generation", "Own memory", "Snapshots", "Threads", "Descriptors")
    report.table(f"Over {count} generations", header, sorted(rows, key=lambda row: row[0]))


def _holdings(node: Node) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for role, process in overhead.roles(node.launcher):
        memory = process.memory_info()
        sizes = (
            f"{(memory.rss - memory.shared) / 1e6:.1f} MB",
            f"{_in_memfds(process) / 1e6:.0f} MB",
        )
        rows.append((role, *sizes, str(process.num_threads()), str(process.num_fds())))
    return rows


def _in_memfds(process: psutil.Process) -> int:
    sizes = {}
    for entry in os.scandir(f"/proc/{process.pid}/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(entry).startswith("/memfd:"):
                sizes[entry.stat().st_ino] = entry.stat().st_size
    return sum(sizes.values())
