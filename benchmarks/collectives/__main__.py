"""Measures the latency and bus bandwidth of collectives, as nccl-tests does, beside gloo and MPICH.

Ours and gloo are called through torch.distributed, and MPICH through mpi4py, on float32. A size is
that of the whole buffer.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from benchmarks.collectives import limits
from benchmarks.support import cli, markdown, services, targets
from benchmarks.support.cli import positive
from benchmarks.support.paths import PROGRAMS
from elastic import formatting

WORKER = Path(__file__).resolve().with_name("worker.py")
# The backend that each contender's workers use.
CONTENDERS = {"elastic": "grpc", "grpc-only": "grpc", "gloo": "gloo", "MPICH": "MPICH"}
# How many times the buffer crosses a link, for each rank but one.
BUS_FACTORS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}
CASES = [*BUS_FACTORS, "ddp", "death"]
KIB = 1 << 10
MIB = 1 << 20
SIZES = [4, KIB, 64 * KIB, MIB, 4 * MIB, 32 * MIB, 256 * MIB]
_SMALLEST_WITH_BANDWIDTH = 10_000  # bytes
_ALL_REDUCE_UNTIL_ERROR = """
import datetime, sys, time, torch, torch.distributed as dist, elastic.frameworks.torch
dist.init_process_group(sys.argv[1], timeout=datetime.timedelta(seconds=30))
data = torch.zeros(1 << 20)
dist.all_reduce(data)
print(flush=True)
try:
    while True:
        dist.all_reduce(data)
except RuntimeError:
    print(time.monotonic(), flush=True)
time.sleep(60)
"""

# Seconds, by contender and then by case. A collective's key has its size, as in "all_reduce 4".
Times = dict[str, dict[str, float]]


def parse_args() -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--ranks", nargs="+", type=positive, default=[2, 4], help="all on this machine")
    add("--sizes", nargs="+", type=positive, default=SIZES, help="in bytes")
    add("--contenders", nargs="+", choices=CONTENDERS, default=[*CONTENDERS], help="to compare")
    add("--cases", nargs="+", choices=CASES, default=CASES, help="what to measure")
    return parser.parse_args()


def measure(contender: str, ranks: int, args: argparse.Namespace) -> dict[str, float]:
    """Runs all the chosen cases for one contender."""
    print(f"{contender}, {ranks} ranks", file=sys.stderr)
    backend = CONTENDERS[contender]
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "ELASTIC_TRANSPORT": "grpc" if contender == "grpc-only" else "auto",
    }
    if backend == "MPICH":
        command = [str(PROGRAMS / "mpiexec"), "-hosts", "127.0.0.1", "-n", str(ranks)]
        command.append(sys.executable)
    else:
        command = [str(PROGRAMS / "elastic-run"), f"--nproc-per-node={ranks}"]
    command += [str(WORKER), backend, "--cases", *args.cases, "--sizes", *map(str, args.sizes)]
    with tempfile.TemporaryDirectory(prefix="elastic-benchmark-") as folder:
        subprocess.run(command, cwd=folder, env=env, stdout=sys.stderr, check=True)
        times: dict[str, float] = json.loads(Path(folder, "times.json").read_text())
    if "death" in args.cases and backend != "MPICH":
        times["death"] = time_to_notice_a_death(backend, ranks, env)
    return times


def time_to_notice_a_death(backend: str, ranks: int, env: dict[str, str]) -> float:
    """Kills the last rank, and times the others' errors.

    There is no launcher, which would stop the survivors first.
    """
    (port,) = services.free_ports(1)
    env = env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    command = [sys.executable, "-c", _ALL_REDUCE_UNTIL_ERROR, backend]
    with ExitStack() as running:
        workers = []
        for rank in range(ranks):
            rank_env = env | {"RANK": str(rank)}
            worker = subprocess.Popen(command, env=rank_env, stdout=subprocess.PIPE, text=True)
            running.enter_context(worker)
            running.callback(worker.kill)
            workers.append(worker)
        outputs = [worker.stdout for worker in workers if worker.stdout]
        for output in outputs:
            output.readline()
        killed_at = time.monotonic()
        workers[-1].kill()
        return max(float(output.readline()) for output in outputs[:-1]) - killed_at


def print_collective(case: str, times: Times, *, ranks: int, sizes: list[int]) -> None:
    """Prints one collective's time at each size."""
    rows = []
    for size in sizes:
        seconds = {name: by_case[f"{case} {size}"] for name, by_case in times.items()}
        bus_bytes = size * BUS_FACTORS[case] * (ranks - 1) / ranks
        cells = [_cell(value, bus_bytes) for value in seconds.values()]
        has_both = "elastic" in seconds and "gloo" in seconds
        ratio = f"{seconds['gloo'] / seconds['elastic']:.1f}x" if has_both else "-"
        rows.append((formatting.size(size), *cells, ratio))
    title = f"{case}, {ranks} ranks: median time, and bus bandwidth"
    markdown.print_table(title, ("Size", *times, "gloo / elastic"), rows)


def print_other_cases(times: Times, ranks: int, cases: list[str]) -> None:
    """Prints the time of a DDP step, and the time to notice a death."""
    titles = {}
    if "ddp" in cases:
        titles["ddp"] = "A DDP step of the example"
        titles["ddp on gloo"] = "The same on gloo, by turns with it"
    if "death" in cases:
        titles["death"] = "From SIGKILL to the last error"
    rows = [
        (title, *(_cell(by_case.get(case)) for by_case in times.values()))
        for case, title in titles.items()
    ]
    markdown.print_table(f"{ranks} ranks", ("", *times), rows)


def print_limits(sizes: list[int]) -> None:
    """Measures and prints a memory copy and a TCP stream at each size."""
    rows = []
    for size in sizes:
        copy = _cell(limits.memory_copy(size), size)
        stream = _cell(limits.tcp_stream(size), size)
        rows.append((formatting.size(size), copy, stream))
    markdown.print_table("The limits", ("Size", "A memory copy", "A TCP stream"), rows)


def _cell(seconds: float | None, nbytes: float = 0) -> str:
    if seconds is None:
        return "-"
    text = f"{seconds * 1e6:,.0f} µs" if seconds < 0.01 else f"{seconds * 1e3:,.0f} ms"
    if nbytes > _SMALLEST_WITH_BANDWIDTH:
        text += f", {nbytes / seconds / 1e9:.2f} GB/s"
    return text


def add_targets(times: Times, ranks: int) -> None:
    """Adds the targets. Each covers several collectives and sizes, and shows the worst of them."""

    def add_worst(
        ours: str, peer: str, *, sizes: list[int], target: float, cases: Iterable[str] = BUS_FACTORS
    ) -> None:
        our_times = times.get(ours, {})
        peer_times = times.get(peer, {})
        wanted = [f"{case} {size}" for case in cases for size in sizes]
        measured = [key for key in wanted if key in our_times and key in peer_times]
        if not measured:
            return
        worst = min(measured, key=lambda key: peer_times[key] / our_times[key])
        case, size = worst.split()
        title = f"{case} of {formatting.size(int(size))}, {ranks} ranks"
        if ours == "grpc-only":
            title += ", gRPC only"
        theirs = peer_times[worst]
        targets.add_speedup(title, our_times[worst], peer=peer, theirs=theirs, target=target)

    large = [size for size in SIZES if size >= MIB]
    add_worst("elastic", "gloo", sizes=large, target=3)
    add_worst("elastic", "MPICH", sizes=large, target=1)
    add_worst("elastic", "gloo", sizes=[4, KIB], target=1, cases=["all_reduce"])
    add_worst("grpc-only", "gloo", sizes=[size for size in large if size >= 4 * MIB], target=0.5)
    ours = times.get("elastic", {})
    if "ddp" in ours:
        title = f"A DDP step, {ranks} ranks"
        targets.add_speedup(title, ours["ddp"], peer="gloo", theirs=ours["ddp on gloo"], target=1)


def main() -> None:
    args = parse_args()
    packages = ["torch", "grpcio"]
    if "MPICH" in args.contenders:
        if not importlib.util.find_spec("mpi4py"):
            sys.exit("MPICH is missing. Run `pip install mpich mpi4py`, or leave it out.")
        packages.append("mpich")
    markdown.print_machine(*packages)
    for ranks in args.ranks:
        times = {name: measure(name, ranks, args) for name in args.contenders}
        for case in args.cases:
            if case in BUS_FACTORS:
                print_collective(case, times, ranks=ranks, sizes=args.sizes)
        print_other_cases(times, ranks, args.cases)
        add_targets(times, ranks)
    print_limits(args.sizes)
    targets.print_table()


if __name__ == "__main__":
    main()
