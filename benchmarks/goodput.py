"""Goodput under node kills: ours, tuned torchrun's with checkpoints, and torchft's.

Each trains the same LLaMA on the same batches, on two one-worker nodes on loopback. Tables go to
stdout, and progress to stderr.
"""

import argparse
import shlex
import sys

import goodput_costs
import goodput_kills
import report
import services
import targets
from crowds import MissError
from goodput_jobs import Ours, Setting, Torchft, Torchrun
from job import Missed
from recovery import leave_no_process, positive

CASES = ["kills", "pause", "no-faults", "generations"]
CONTESTANTS: dict[str, type[Ours | Torchrun | Torchft]] = {
    kind.title: kind for kind in (Ours, Torchrun, Torchft)
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=CASES, help="what to measure")
    add("--under", nargs="+", choices=CONTESTANTS, default=[*CONTESTANTS], help="for the kills")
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


def compare_kills(setting: Setting, args: argparse.Namespace) -> None:
    outcomes = []
    for title in args.under:
        try:
            with CONTESTANTS[title](setting) as job:
                outcomes.append(
                    goodput_kills.measure(job, args.kills, args.kill_every, args.undisturbed)
                )
        except (Missed, MissError) as why:
            print(f"\n{title} did not get through the kills: {why}")
    if outcomes:
        goodput_kills.show(outcomes, args.kill_every)
        goodput_kills.note_targets(outcomes, args.kill_every)
    if len(outcomes) < len(args.under):
        raise Missed("a contestant is missing from the tables")


def main() -> None:
    args = parse_args()
    peers = [Torchft.title] if "kills" in args.cases and Torchft.title in args.under else []
    if peers and not services.LIGHTHOUSE:
        sys.exit("torchft is missing. Run `pip install '.[bench]'`, or leave it out of --under.")
    leave_no_process()
    report.machine("torch", "transformers", *peers)
    sizes = args.layers, args.width, args.length
    setting = Setting(*sizes, args.kill_every, args.deadline, tuple(args.flags))
    cases = {
        "kills": lambda: compare_kills(setting, args),
        "pause": lambda: goodput_costs.pauses(setting, args.snapshots),
        "no-faults": lambda: goodput_costs.no_faults(setting, args.turns, args.turn_seconds),
        "generations": lambda: goodput_costs.generations(setting, args.generations),
    }
    misses = []
    for name in args.cases:
        try:
            cases[name]()
        except Missed as why:
            misses.append(f"{name}: {why}")
    targets.show()
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
