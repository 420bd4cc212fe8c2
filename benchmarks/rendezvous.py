"""Time to form a generation, and the next after one loss, beside torch's c10d rendezvous.

The nodes are real clients on loopback, each with its own connection, and they run no workers.
Tables go to stdout, and progress to stderr.
"""

import argparse
import math
import os
import resource
import shutil
import signal
import sys
import time
from contextlib import ExitStack

import forming
import forming_report
import meetings
import report
import services
import targets
from crowds import MissError
from forming import Run
from forming_report import Results
from meetings import MODES
from recovery import positive, stop

from elastic.rendezvous.coordinator.membership import MAX_NODES
from elastic.rendezvous.protocol.messages import JobSpec

# All the nodes share this machine's cores with their coordinator.
MOST_HEARTBEATS_PER_SECOND = 1024
START_UP_DEADLINE = 120


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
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
        f"that means over {MOST_HEARTBEATS_PER_SECOND} heartbeats a second",
    )
    args = parser.parse_args()
    args.sizes = sorted(set(args.sizes))
    if args.sizes[0] < 3 or args.sizes[-1] > MAX_NODES:
        parser.error(f"--sizes must be from 3 to {MAX_NODES}")
    if not 0 <= args.hold < math.inf:
        parser.error("--hold must be 0 or more")
    return args


def prepare(args: argparse.Namespace) -> None:
    if not services.DAEMON.exists():
        sys.exit(f"{services.DAEMON} is missing. Use the Python that has it installed.")
    if not services.ETCD and {"etcd", "elected"} & {*args.modes}:
        sys.exit(services.NO_ETCD)
    if not shutil.which("ss"):
        sys.exit("ss, which counts the bytes sent, is missing. Install iproute2.")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < (needed := 3 * args.sizes[-1] + 100):
        sys.exit(f"this needs {needed} open files, and `ulimit -Hn` is {most}. Lower --sizes.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, stop)


def heartbeat_timeout(mode: str, size: int, args: argparse.Namespace) -> float:
    if mode == "c10d":
        return 0.0
    stretch = math.ceil(size / MOST_HEARTBEATS_PER_SECOND)
    return float(args.heartbeat_timeout or JobSpec.heartbeat_timeout * stretch)


def run_once(mode: str, size: int, args: argparse.Namespace) -> Run:
    run = Run()
    timeout = heartbeat_timeout(mode, size, args)
    deadline = time.monotonic() + START_UP_DEADLINE
    try:
        with ExitStack() as stack:
            if mode == "c10d":
                meeting = meetings.of_c10d(stack, size, deadline)
            else:
                # The last call ends when the last node is there, and a loss has none.
                spec = JobSpec(
                    size - 1, size, last_call_timeout=args.deadline, heartbeat_timeout=timeout
                )
                meeting = meetings.of_elastic(stack, mode, spec, deadline)
            forming.measure(run, meeting, size, args.hold * timeout, args.deadline)
    except MissError as miss:
        run.miss = str(miss)
    times = ", ".join(f"{cost.seconds:.3f} s" for cost in (run.first, run.second) if cost)
    print(f"{mode}, {size} nodes: {times} {run.miss}", file=sys.stderr)
    return run


def compare(args: argparse.Namespace) -> Results:
    """A mode that has never finished at one size is not repeated, nor tried at a larger one."""
    results: Results = {}
    modes = list(dict.fromkeys(args.modes))
    for size in args.sizes:
        for mode in list(modes):
            runs = results[mode, size] = [run_once(mode, size, args)]
            if runs[0].miss:
                modes.remove(mode)
            else:
                runs += [run_once(mode, size, args) for _ in range(args.repeats - 1)]
    return results


def main() -> None:
    args = parse_args()
    prepare(args)
    report.machine("grpcio", "torch")
    if services.ETCD:
        print(f"- etcd {services.etcd_version()}")
    for mode in args.modes:
        print(f"- {mode}: {MODES[mode]}", flush=True)
    results = compare(args)
    forming_report.times(results)
    forming_report.costs(results)
    forming_report.note_targets(results)
    targets.show()


if __name__ == "__main__":
    main()
