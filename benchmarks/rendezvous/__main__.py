"""Times the forming of a generation, and of the next after one loss, beside torch's c10d.

The nodes are real clients on loopback, each with its own connection, and they run no workers.
"""

import argparse
import math
import os
import resource
import shutil
import sys
import time
from contextlib import ExitStack

from benchmarks.rendezvous import modes, tables
from benchmarks.rendezvous.measure import Run, measure
from benchmarks.rendezvous.modes import MODES
from benchmarks.support import cli, markdown, processes, services, targets
from benchmarks.support.cli import positive
from benchmarks.support.errors import RunFailedError
from elastic.rendezvous.coordinator.membership import MAX_NODES
from elastic.rendezvous.protocol.messages import JobSpec

# All the nodes share this machine's cores with their coordinator.
MAX_HEARTBEATS_PER_SECOND = 1024
START_UP_TIMEOUT = 120


def parse_args() -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--sizes", nargs="+", type=positive, default=[16, 128, 1024], help="in nodes")
    add("--modes", nargs="+", choices=MODES, default=list(MODES), help="what to compare")
    add("--repeats", type=positive, default=3, help="of each mode and size")
    add("--deadline", type=positive, default=60, help="seconds for a generation to form")
    add(
        "--hold",
        type=float,
        default=1.5,
        help="how long the first generation must stand, in heartbeat timeouts",
    )
    add(
        "--heartbeat-timeout",
        type=positive,
        help=f"seconds; if None, the product's {JobSpec.heartbeat_timeout:g}, or longer where "
        f"that means over {MAX_HEARTBEATS_PER_SECOND} heartbeats a second",
    )
    args = parser.parse_args()
    args.sizes = sorted(set(args.sizes))
    if args.sizes[0] < 3 or args.sizes[-1] > MAX_NODES:
        parser.error(f"--sizes must be from 3 to {MAX_NODES}")
    if not 0 <= args.hold < math.inf:
        parser.error("--hold must be 0 or more")
    return args


def prepare(args: argparse.Namespace) -> None:
    """Exits if something is missing, and sets this process up for thousands of connections."""
    if not services.DAEMON.exists():
        sys.exit(f"{services.DAEMON} is missing. Use the Python that has it installed.")
    if not services.ETCD and {"etcd", "elected"} & {*args.modes}:
        sys.exit(services.NO_ETCD)
    if not shutil.which("ss"):
        sys.exit("ss, which counts the bytes sent, is missing. Install iproute2.")
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 3 * args.sizes[-1] + 100
    if limit < needed:
        sys.exit(f"this needs {needed} open files, and `ulimit -Hn` is {limit}. Lower --sizes.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    processes.clean_up_on_signals()


def heartbeat_timeout(mode: str, size: int, args: argparse.Namespace) -> float:
    """Chooses a timeout at which the nodes' own heartbeats do not fill the machine."""
    if mode == "c10d":
        return 0.0
    stretch = math.ceil(size / MAX_HEARTBEATS_PER_SECOND)
    return float(args.heartbeat_timeout or JobSpec.heartbeat_timeout * stretch)


def run_once(mode: str, size: int, args: argparse.Namespace) -> Run:
    """Starts a cluster, measures it and stops it."""
    run = Run()
    heartbeat = heartbeat_timeout(mode, size, args)
    deadline = time.monotonic() + START_UP_TIMEOUT
    try:
        with ExitStack() as stack:
            if mode == "c10d":
                cluster = modes.start_c10d(stack, size, deadline)
            else:
                # The last call ends when the last node is there, and a loss has none.
                spec = JobSpec(
                    size - 1, size, last_call_timeout=args.deadline, heartbeat_timeout=heartbeat
                )
                cluster = modes.start_elastic(stack, mode, spec=spec, deadline=deadline)
            measure(run, cluster, size=size, hold=args.hold * heartbeat, timeout=args.deadline)
    except RunFailedError as error:
        run.failure = str(error)
    times = ", ".join(f"{cost.seconds:.3f} s" for cost in (run.first, run.after_loss) if cost)
    print(f"{mode}, {size} nodes: {times} {run.failure}", file=sys.stderr)
    return run


def compare(args: argparse.Namespace) -> tables.Results:
    """Runs each mode at each size. One whose first run fails is not tried again, at any size."""
    results: tables.Results = {}
    remaining = list(dict.fromkeys(args.modes))
    for size in args.sizes:
        for mode in list(remaining):
            runs = [run_once(mode, size, args)]
            if runs[0].failure:
                remaining.remove(mode)
            else:
                runs += [run_once(mode, size, args) for _ in range(args.repeats - 1)]
            results[mode, size] = runs
    return results


def main() -> None:
    args = parse_args()
    prepare(args)
    markdown.print_machine("grpcio", "torch")
    if services.ETCD:
        print(f"- etcd {services.etcd_version()}")
    for mode in args.modes:
        print(f"- {mode}: {MODES[mode]}", flush=True)
    results = compare(args)
    tables.print_times(results)
    tables.print_costs(results)
    tables.add_targets(results)
    targets.print_table()


if __name__ == "__main__":
    main()
