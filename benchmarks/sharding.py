"""Step time and memory of the sharded optimizer, beside DDP, ZeroRedundancyOptimizer and FSDP2."""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import report
import targets
from recovery import positive

PEERS = ("DDP", "ZeroRedundancyOptimizer", "FSDP2")
OURS = ("stage 1, grpc", "stage 2, grpc", "stage 2, gloo", "stage 3, grpc")
AIMS = {"ZeroRedundancyOptimizer": 1.3, "FSDP2": 1}
RANKS_SCRIPT = Path(__file__).with_name("sharding_ranks.py")


def run(args: argparse.Namespace, ranks: int) -> list[dict[str, Any]]:
    """By turns, so that a slow minute of the machine falls on all."""
    turns = [(name, n) for _ in range(args.repeats) for n in args.tokens for name in args.only]
    with contextlib.ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in turns]
        runs = [(*turn, it.getsockname()[1]) for turn, it in zip(turns, listeners, strict=True)]
    command = [sys.executable, "-u", str(RANKS_SCRIPT), json.dumps([args.steps, args.layers, runs])]
    variables = os.environ | {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
    variables |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    workers = [
        subprocess.Popen(command, env=variables | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(ranks)
    ]
    try:
        outputs = [worker.communicate(timeout=3600)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    if any(worker.wait() for worker in workers):
        sys.exit("a rank has failed")
    return [json.loads(line) for output in outputs for line in output.splitlines()]


def show(results: list[dict[str, Any]], ranks: int) -> None:
    by_case = defaultdict(list)
    for result in results:
        by_case[result["tokens"], result["name"]].append(result)
    times = {case: median(t for it in runs for t in it["times"]) for case, runs in by_case.items()}
    rows = []
    for (tokens, name), runs in by_case.items():
        time = times[tokens, name]
        peers = (times.get((tokens, peer)) for peer in PEERS[1:])
        ratios = [f"{theirs / time:.2f}x" if theirs else "-" for theirs in peers]
        peak, state = (max(it[key] for it in runs) for key in ("peak", "state"))
        memory = f"{peak / 1e6:.0f} MB", f"{state * ranks:.3f}"
        rows.append(
            (str(tokens), name, f"{time:.3f} s", *ratios, *memory, f"{runs[0]['loss']:.4f}")
        )
    header = ("Tokens a rank", "Kind", "Step", "ZeRO / this", "FSDP2 / this", "Peak", "State x N")
    title = f"{results[0]['size'] / 4e6:.0f}M parameters on {ranks} ranks"
    report.table(title, (*header, "Last loss"), rows)
    for (tokens, name), time in times.items():
        if name in AIMS and (ours := times.get((tokens, "stage 2, grpc"))):
            targets.faster(f"A step at stage 2, {tokens} tokens", ours, name, time, AIMS[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", nargs="+", type=positive, default=[2], help="all on this machine")
    add(
        "--tokens",
        nargs="+",
        type=int,
        default=[128, 512],
        choices=range(128, 4097, 128),
        metavar="N",
    )
    add("--only", nargs="+", default=PEERS + OURS, choices=PEERS + OURS)
    add("--layers", type=positive, default=12, help="each has 4.2M parameters")
    add("--steps", type=positive, default=4)
    add("--repeats", type=positive, default=2)
    args = parser.parse_args()
    report.machine("torch", "transformers")
    for ranks in args.ranks:
        show(run(args, ranks), ranks)
    targets.show()


if __name__ == "__main__":
    main()
