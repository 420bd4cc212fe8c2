"""Measures goodput under node kills: ours, tuned torchrun's with checkpoints, and torchft's.

Each trains the same LLaMA on the same batches, on two one-worker nodes on loopback.
"""

import argparse
import shlex
import sys

from benchmarks.goodput import kills, overhead, tables
from benchmarks.goodput.jobs import ElasticJob, JobConfig, TorchftJob, TorchrunJob
from benchmarks.support import cli, markdown, processes, services, targets
from benchmarks.support.cli import positive
from benchmarks.support.errors import RunFailedError

CASES = ["kills", "pause", "no-faults", "generations"]
JOBS: dict[str, type[ElasticJob | TorchrunJob | TorchftJob]] = {
    job_class.title: job_class for job_class in (ElasticJob, TorchrunJob, TorchftJob)
}


def parse_args() -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=CASES, help="what to measure")
    add("--under", nargs="+", choices=JOBS, default=list(JOBS), help="for the kills")
    add("--kills", type=positive, default=4, help="each uses up a spare")
    add("--kill-every", type=positive, default=20, help="seconds")
    add("--undisturbed", type=positive, default=20, help="seconds, half on each side of the kills")
    add("--snapshots", type=positive, default=20, help="how many pauses to time")
    add("--turns", type=positive, default=4, help="of each run with no faults")
    add("--turn-seconds", type=positive, default=10, help="how long each is timed")
    add("--generations", type=positive, default=100, help="how many to watch the agent for")
    add("--layers", type=positive, default=4, help="each has 0.8M parameters at a width of 256")
    add("--width", type=int, choices=[256, 512, 1024, 2048], default=256, help="of the model")
    add("--length", type=positive, default=128, help="tokens in each of a step's four samples")
    add("--flags", type=shlex.split, default="", help="more of them for elastic-run")
    add("--deadline", type=positive, default=90, help="seconds for a start or a recovery")
    return parser.parse_args()


def compare_kills(config: JobConfig, args: argparse.Namespace) -> None:
    """Puts each chosen job through the same schedule of kills."""
    outcomes = []
    for title in args.under:
        try:
            with JOBS[title](config) as job:
                outcome = kills.measure(
                    job, kills=args.kills, interval=args.kill_every, undisturbed=args.undisturbed
                )
            outcomes.append(outcome)
        except RunFailedError as error:
            print(f"\n{title} did not get through the kills: {error}")
    if outcomes:
        tables.print_goodput(outcomes, args.kill_every)
        tables.print_recoveries(outcomes)
        tables.add_targets(outcomes, args.kill_every)
    if len(outcomes) < len(args.under):
        raise RunFailedError("a job is missing from the tables")


def main() -> None:
    args = parse_args()
    packages = ["torch", "transformers"]
    if "kills" in args.cases and TorchftJob.title in args.under:
        if not services.LIGHTHOUSE:
            sys.exit(
                "torchft is missing. Run `pip install '.[bench]'`, or leave it out of --under."
            )
        packages.append("torchft")
    processes.adopt_orphans()
    processes.clean_up_on_signals()

    markdown.print_machine(*packages)
    config = JobConfig(
        layers=args.layers,
        width=args.width,
        length=args.length,
        kill_every=args.kill_every,
        timeout=args.deadline,
        elastic_flags=tuple(args.flags),
    )
    cases = {
        "kills": lambda: compare_kills(config, args),
        "pause": lambda: overhead.measure_pauses(config, args.snapshots),
        "no-faults": lambda: overhead.measure_steps(config, args.turns, args.turn_seconds),
        "generations": lambda: overhead.measure_generations(config, args.generations),
    }
    failures = []
    for name in args.cases:
        try:
            cases[name]()
        except RunFailedError as error:
            failures.append(f"{name}: {error}")
    targets.print_table()
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
