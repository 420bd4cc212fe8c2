"""Latency and bus bandwidth of collectives, as nccl-tests prints them, beside gloo and MPICH.

Ours and gloo are called through torch.distributed, and MPICH through mpi4py, on float32. A size is
that of the whole buffer. Tables go to stdout, and progress to stderr.
"""

import argparse
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import report
import services
import targets
from recovery import positive

from elastic.formatting import size as show_size

PROGRAMS = Path(sys.executable).parent
RANKS = Path(__file__).with_name("collectives_ranks.py")
CONTENDERS = ("elastic", "grpc-only", "gloo", "MPICH")
# Of the buffer, for each rank but one: what crosses a link.
BUS_FACTORS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}
SIZES = [4, 1 << 10, 1 << 16, 1 << 20, 1 << 22, 1 << 25, 1 << 28]
_UNTIL_IT_FAILS = """
import datetime, sys, time, torch, torch.distributed as dist, elastic.frameworks.torch
dist.init_process_group(sys.argv[1], timeout=datetime.timedelta(seconds=30))
dist.all_reduce(data := torch.zeros(1 << 20))
print(flush=True)
try:
    while True:
        dist.all_reduce(data)
except RuntimeError:
    print(time.monotonic(), flush=True)
time.sleep(60)
"""


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", nargs="+", type=positive, default=[2, 4], help="all on this machine")
    add("--sizes", nargs="+", type=positive, default=SIZES, help="in bytes")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="what to compare")
    cases = [*BUS_FACTORS, "ddp", "death"]
    add("--cases", nargs="+", choices=cases, default=cases, help="what to measure")
    return parser.parse_args()


def measure(contender: str, ranks: int, args: argparse.Namespace) -> dict[str, float]:
    print(f"{contender}, {ranks} ranks", file=sys.stderr)
    launcher = [PROGRAMS / "elastic-run", f"--nproc-per-node={ranks}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["ELASTIC_TRANSPORT"] = "grpc" if contender == "grpc-only" else "auto"
    if contender == "MPICH":
        launcher = [PROGRAMS / "mpiexec", "-hosts", "127.0.0.1", "-n", str(ranks), sys.executable]
    backend = contender if contender in ("gloo", "MPICH") else "grpc"
    with tempfile.TemporaryDirectory(prefix="elastic-benchmark-") as folder:
        command = [*launcher, RANKS, backend, json.dumps([args.cases, args.sizes])]
        subprocess.run(
            list(map(str, command)), cwd=folder, env=environment, stdout=sys.stderr, check=True
        )
        found = Path(folder, "times.json")
        times = dict(json.loads(found.read_text()))
    if "death" in args.cases and contender != "MPICH":
        times["death"] = time_to_notice_a_death(backend, ranks, environment)
    return times


def time_to_notice_a_death(backend: str, ranks: int, environment: dict[str, str]) -> float:
    """With no launcher, which would stop the survivors first. The last rank is killed."""
    (port,) = services.free_ports(1)
    environment = environment | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with ExitStack() as running:
        workers = []
        for rank in range(ranks):
            variables = environment | {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
            command = [sys.executable, "-c", _UNTIL_IT_FAILS, backend]
            worker = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)
            running.enter_context(worker)
            running.callback(worker.kill)
            workers.append((worker, worker.stdout or sys.stdin))
        for _, lines in workers:
            lines.readline()
        killed_at = time.monotonic()
        workers.pop()[0].kill()
        return max(float(lines.readline()) for _, lines in workers) - killed_at


def memory_copy(size: int) -> float:
    source = np.ones(size, np.uint8)
    target = np.ones(size, np.uint8)
    times = []
    for _ in range(5 + (1 << 26) // max(size, 1 << 16)):
        began = time.perf_counter()
        np.copyto(target, source)
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def tcp_stream(size: int) -> float:
    """One way, with a byte in answer."""
    buffer = bytearray(size)
    times = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        if (child := os.fork()) == 0:
            with socket.create_connection(server.getsockname()) as sock, sock.makefile("rb") as got:
                while got.readinto(buffer):
                    sock.send(b"x")
            os._exit(0)
        with server.accept()[0] as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for _ in range(5 + (1 << 26) // max(size, 1 << 16)):
                began = time.perf_counter()
                sock.sendall(buffer)
                sock.recv(1)
                times.append(time.perf_counter() - began)
        os.waitpid(child, 0)
    return float(np.median(times))


def _cell(seconds: float | None, nbytes: float) -> str:
    if seconds is None:
        return "-"
    duration = f"{seconds * 1e6:,.0f} µs" if seconds < 0.01 else f"{seconds * 1e3:,.0f} ms"
    return duration + f", {nbytes / seconds / 1e9:.2f} GB/s" * (nbytes > 10_000)


def note_targets(times: dict[str, dict[str, float]], ranks: int) -> None:
    """Each target covers several collectives and sizes, and the worst of them stands for it."""

    def worst(ours: str, peer: str, sizes: range, aim: float, cases: Iterable[str]) -> None:
        own = times.get(ours, {})
        theirs = times.get(peer, {})
        keys = [f"{case} {size}" for case in cases for size in SIZES if size in sizes]
        if keys := [key for key in keys if key in own and key in theirs]:
            key = min(keys, key=lambda it: theirs[it] / own[it])
            case, size = key.split()
            title = f"{case} of {show_size(int(size))}, {ranks} ranks"
            targets.faster(
                title + ", gRPC only" * (ours != "elastic"), own[key], peer, theirs[key], aim
            )

    worst("elastic", "gloo", range(1 << 20, 1 << 40), 3, BUS_FACTORS)
    worst("elastic", "MPICH", range(1 << 20, 1 << 40), 1, BUS_FACTORS)
    worst("elastic", "gloo", range(1 << 11), 1, ["all_reduce"])
    worst("grpc-only", "gloo", range(1 << 22, 1 << 40), 0.5, BUS_FACTORS)
    if "ddp" in (own := times.get("elastic", {})):
        targets.faster(f"A DDP step, {ranks} ranks", own["ddp"], "gloo", own["ddp on gloo"], 1)


def main() -> None:
    args = parse_args()
    if "MPICH" in args.contenders and not importlib.util.find_spec("mpi4py"):
        sys.exit("MPICH is missing. Run `pip install mpich mpi4py`, or leave it out.")
    report.machine("torch", "grpcio", *["mpich"] * ("MPICH" in args.contenders))
    for ranks in args.ranks:
        times = {name: measure(name, ranks, args) for name in args.contenders}
        for case in filter(BUS_FACTORS.__contains__, args.cases):
            rows = []
            for size in args.sizes:
                found = {name: it.get(f"{case} {size}") for name, it in times.items()}
                ours = found.get("elastic")
                gloo = found.get("gloo")
                on_the_bus = size * BUS_FACTORS[case] * (ranks - 1) / ranks
                cells = [_cell(seconds, on_the_bus) for seconds in found.values()]
                rows.append(
                    (show_size(size), *cells, f"{gloo / ours:.1f}x" if ours and gloo else "-")
                )
            title = f"{case}, {ranks} ranks: median time, and bus bandwidth"
            report.table(title, ("Size", *times, "gloo / elastic"), rows)
        others = {
            "ddp": "A DDP step of the example",
            "ddp on gloo": "The same on gloo, by turns with it",
            "death": "From SIGKILL to the last error",
        }
        rows = [
            (title, *(_cell(it.get(case), 0) for it in times.values()))
            for case, title in others.items()
            if case.split()[0] in args.cases
        ]
        report.table(f"{ranks} ranks", ("", *times), rows)
        note_targets(times, ranks)
    rows = [(show_size(n), _cell(memory_copy(n), n), _cell(tcp_stream(n), n)) for n in args.sizes]
    report.table("The limits", ("Size", "A memory copy", "A TCP stream"), rows)
    targets.show()


if __name__ == "__main__":
    main()
