"""Measures a sharded optimizer's step and memory beside DDP, ZeroRedundancyOptimizer and FSDP2."""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.support import cli, markdown, services, targets
from benchmarks.support.cli import positive

PEERS = ("DDP", "ZeroRedundancyOptimizer", "FSDP2")
OURS = ("stage 1, grpc", "stage 2, grpc", "stage 2, gloo", "stage 3, grpc")
# How many times as fast as each peer stage 2 should be.
TARGETS = {"ZeroRedundancyOptimizer": 1.3, "FSDP2": 1}
WORKER = Path(__file__).resolve().with_name("sharding_worker.py")
_TIMEOUT = 3600


@dataclass(frozen=True)
class Result:
    """What one rank reports of one turn."""

    name: str
    tokens: int
    times: list[float]  # the seconds of each step
    loss: float  # of the last step
    parameters: int
    peak: int  # bytes
    state_share: float  # of the whole optimizer state


def parse_args() -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--ranks", nargs="+", type=positive, default=[2], help="all on this machine")
    add(
        "--tokens",
        nargs="+",
        type=int,
        default=[128, 512],
        choices=range(128, 4097, 128),
        metavar="N",
        help="in one rank's batch: a multiple of 128",
    )
    add("--only", nargs="+", default=PEERS + OURS, choices=PEERS + OURS, help="what to compare")
    add("--layers", type=positive, default=12, help="each has 4.2M parameters")
    add("--steps", type=positive, default=4, help="to time in each turn")
    add("--repeats", type=positive, default=2, help="turns of each")
    return parser.parse_args()


def measure(args: argparse.Namespace, ranks: int) -> list[Result]:
    """Runs the contenders by turns, so that a slow minute of the machine falls on all."""
    cases = [(name, tokens) for tokens in args.tokens for name in args.only] * args.repeats
    ports = services.free_ports(len(cases))
    turns = [(name, tokens, port) for (name, tokens), port in zip(cases, ports, strict=True)]
    plan = {"steps": args.steps, "layers": args.layers, "turns": turns}
    command = [sys.executable, "-u", str(WORKER), json.dumps(plan)]
    env = os.environ | {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    workers = [
        subprocess.Popen(command, env=env | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(ranks)
    ]
    try:
        outputs = [worker.communicate(timeout=_TIMEOUT)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    if any(worker.returncode for worker in workers):
        sys.exit("a rank has failed")
    return [Result(**json.loads(line)) for output in outputs for line in output.splitlines()]


def print_results(results: list[Result], ranks: int) -> None:
    """Prints each contender's median step and peak memory, and adds the targets."""
    by_case = defaultdict(list)
    for result in results:
        by_case[result.tokens, result.name].append(result)
    step_times = {
        case: median(seconds for run in runs for seconds in run.times)
        for case, runs in by_case.items()
    }

    rows = []
    for (tokens, name), runs in by_case.items():
        step = step_times[tokens, name]
        row = [str(tokens), name, f"{step:.3f} s"]
        for peer in TARGETS:
            theirs = step_times.get((tokens, peer))
            row.append(f"{theirs / step:.2f}x" if theirs else "-")
        row.append(f"{max(run.peak for run in runs) / 1e6:.0f} MB")
        row.append(f"{max(run.state_share for run in runs) * ranks:.3f}")
        row.append(f"{runs[0].loss:.4f}")
        rows.append(row)
    header = ("Tokens a rank", "Kind", "Step", "ZeRO / this", "FSDP2 / this", "Peak", "State x N")
    title = f"{results[0].parameters / 1e6:.0f}M parameters on {ranks} ranks"
    markdown.print_table(title, (*header, "Last loss"), rows)

    for (tokens, name), theirs in step_times.items():
        ours = step_times.get((tokens, "stage 2, grpc"))
        if ours and name in TARGETS:
            case = f"A step at stage 2, {tokens} tokens"
            targets.add_speedup(case, ours, peer=name, theirs=theirs, target=TARGETS[name])


def main() -> None:
    args = parse_args()
    markdown.print_machine("torch", "transformers")
    for ranks in args.ranks:
        print_results(measure(args, ranks), ranks)
    targets.print_table()


if __name__ == "__main__":
    main()
