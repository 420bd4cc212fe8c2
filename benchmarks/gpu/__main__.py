"""Times a step with and without snapshots, the plain torch loop, and a worker's crash, on one GPU.

Three jobs run in turn, each within a share of --seconds. One that fails leaves the others' figures.
"""

import math
import os
import sys
import time
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from benchmarks.support import cli, markdown, processes, stamps, targets
from benchmarks.support.errors import RunFailedError
from benchmarks.support.job import Job, Worker, phase_seconds
from benchmarks.support.launchers import ELASTIC, TORCHRUN_TUNED, Launcher

HERE = Path(__file__).parent
# The first snapshots allocate and pin their buffers.
WARM_UP_STEPS = 6
TIMED_STEPS = 20
LAST_TIMED_STEP = WARM_UP_STEPS + TIMED_STEPS
STEPS_BEFORE_A_CRASH = 3


@dataclass
class Case:
    """One job, and what has been measured of it."""

    name: str
    launcher: Launcher
    script: list[str]
    most_crashes: int
    # Its share of the time is this over the sum for itself and the cases after it.
    weight: int
    step_seconds: list[float] = field(default_factory=list)
    last_timed_loss: float = math.nan
    # For each crash, the seconds of each of `stamps.PHASES`.
    recoveries: list[tuple[float, ...]] = field(default_factory=list)
    has_failed: bool = False

    @property
    def step(self) -> float:
        """The mean, so that a stall in a few steps counts."""
        return fmean(self.step_seconds)

    @property
    def recovery(self) -> float:
        return median(sum(phases) for phases in self.recoveries)


def make_cases(workload: list[str], crashes: int) -> tuple[Case, Case, Case]:
    """Returns our job with no snapshots, the plain loop under torchrun, and ours with them."""
    # `Job` hides the GPUs, for nodes that share this machine.
    visible = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}

    def ours(snapshot_every: int) -> Launcher:
        flags = (f"--snapshot-every={snapshot_every}", "--rdzv-conf=set_aside_after=0")
        return replace(ELASTIC, flags=(*flags, "--rescue-dir=off"), env=visible)

    theirs = replace(TORCHRUN_TUNED, env=TORCHRUN_TUNED.env | visible)
    our_script = [str(HERE / "elastic_worker.py"), *workload]
    their_script = [str(HERE / "torchrun_worker.py"), *workload, f"--save-at={LAST_TIMED_STEP}"]
    return (
        Case("Our loop, no snapshots", ours(10**9), our_script, most_crashes=0, weight=3),
        Case("The plain loop under torchrun", theirs, their_script, most_crashes=crashes, weight=4),
        Case("Our loop, a snapshot each step", ours(1), our_script, most_crashes=crashes, weight=4),
    )


def measure(case: Case, seconds: float) -> None:
    """Fills in the case, as far as it gets in that time."""
    deadline = time.monotonic() + seconds
    with Job(case.launcher, case.script, nnodes="1", timeout=seconds, deadline=deadline) as job:
        try:
            job.add_node()
            time_steps(job, case)
            time_crashes(job, case, deadline)
        except RunFailedError as error:
            case.has_failed = True
            print(f"\n{case.name} failed: {error}\n\n{job.last_output()}", flush=True)


def time_steps(job: Job, case: Case) -> None:
    worker = wait_for_steps(job, LAST_TIMED_STEP, generation=1)
    timed = worker.steps_since(0)[WARM_UP_STEPS - 1 : LAST_TIMED_STEP]
    case.step_seconds = [after.at - before.at for before, after in pairwise(timed)]
    case.last_timed_loss = timed[-1].values["loss"]
    # These would explain a slow step or a slow restart.
    for line in job.nodes[0].log:
        if "slows restarts" in line or "cannot pin" in line:
            print(f"- {case.name}: {line}")


def time_crashes(job: Job, case: Case, deadline: float) -> None:
    """Kills the worker at least once, if at all, and again for as long as there is time."""
    steps = LAST_TIMED_STEP
    for crash in range(1, case.most_crashes + 1):
        if case.recoveries and time.monotonic() + 3 * case.recovery > deadline:
            return
        wait_for_steps(job, steps + STEPS_BEFORE_A_CRASH, generation=crash)
        killed_at = job.kill_worker(job.nodes[0])
        successor = wait_for_steps(job, 1, generation=crash + 1)
        if successor.steps_since(0)[0].values["done"] <= LAST_TIMED_STEP:
            raise RunFailedError("the worker did not resume from its newest state")
        case.recoveries.append(phase_seconds(killed_at, [successor]))
        steps = 1


def wait_for_steps(job: Job, count: int, *, generation: int) -> Worker:
    """Waits until the worker of that generation has finished so many steps, and returns it."""
    workers = job.nodes[0].workers

    def find() -> Worker | None:
        # Or its launcher would restart a worker that cannot train until the deadline.
        if len(workers) > generation:
            raise RunFailedError("a worker died by itself")
        has_finished = len(workers) == generation and workers[-1].steps >= count
        return workers[-1] if has_finished else None

    return job.wait_for(f"step {count} of worker {generation}", find)


def print_tables(cases: tuple[Case, ...]) -> None:
    steps = []
    crashes = []
    for case in cases:
        if case.step_seconds:
            times = (case.step, min(case.step_seconds), max(case.step_seconds))
            cells = [f"{1e3 * seconds:.1f}" for seconds in times]
            steps.append([case.name, *cells, f"{case.last_timed_loss:.4f}"])
        for phases in case.recoveries:
            crashes.append([case.name, *(f"{seconds:.2f}" for seconds in (*phases, sum(phases)))])
    header = ["Job", "Mean", "Least", "Most", f"Loss at step {LAST_TIMED_STEP}"]
    markdown.print_table(f"Milliseconds for each of {TIMED_STEPS} steps", header, steps)
    header = ["Job", *stamps.PHASES.values(), "Total"]
    markdown.print_table("Seconds from a crash to the next finished step", header, crashes)


def add_targets(bare: Case, plain: Case, snapshots: Case) -> None:
    if snapshots.step_seconds and bare.step_seconds:
        case = "A step with a snapshot after each"
        targets.add_slowdown(case, snapshots.step, peer="none", theirs=bare.step, target=1.03)
    if bare.step_seconds and plain.step_seconds:
        case = "A step of our loop"
        targets.add_slowdown(case, bare.step, peer="plain torch", theirs=plain.step, target=1.01)
    if snapshots.recoveries and plain.recoveries:
        case = "A worker's crash to its next finished step"
        peer = "torchrun-tuned with DCP"
        targets.add_speedup(case, snapshots.recovery, peer=peer, theirs=plain.recovery, target=5)


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--device", default="cuda", help="torch's type of device")
    parser.add_argument("--tiny", action="store_true", help="only shows that the benchmark runs")
    parser.add_argument("--crashes", type=cli.positive, default=3, help="the most for each job")
    parser.add_argument("--seconds", type=float, default=600, help="for all jobs together")
    args = parser.parse_args()
    processes.adopt_orphans()
    processes.clean_up_on_signals()
    deadline = time.monotonic() + args.seconds

    markdown.print_machine("torch", "transformers")
    if args.tiny:
        print(f"- **A tiny model on {args.device}. None of these figures is a GPU's.**")
    else:
        print(f"- On {args.device}: 1.01 billion parameters, AdamW, bfloat16, 16,384 tokens a step")
    workload = [f"--device={args.device}", *["--tiny"] * args.tiny]
    cases = make_cases(workload, crashes=1 if args.tiny else args.crashes)
    for index, case in enumerate(cases):
        share = case.weight / sum(later.weight for later in cases[index:])
        measure(case, share * (deadline - time.monotonic()))
    print_tables(cases)
    add_targets(*cases)
    targets.print_table()
    sys.exit(any(case.has_failed for case in cases))


if __name__ == "__main__":
    main()
