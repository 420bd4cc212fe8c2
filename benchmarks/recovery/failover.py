"""Times recovery from the loss of the embedded coordinator's machine, beside that of another.

Each node is a network namespace, so this needs root. A time is from the fault to the next finished
step of examples/ddp.py, less the heartbeat timeout if the machine falls silent.
"""

import contextlib
import os
import statistics
import sys
import time
from collections import defaultdict

from benchmarks.recovery.example_job import ExampleJob, training_script
from benchmarks.support import cli, markdown, processes, targets
from benchmarks.support.cli import positive
from benchmarks.support.job import phase_seconds
from benchmarks.support.launchers import ELASTIC
from benchmarks.support.network import Machine, Network
from elastic.rendezvous.protocol.messages import JobSpec

CASES = ("killed", "silent")
NODES = 4
TARGET = 1.0
_ANOTHER = "Another node"
_HOST = "The host"


class NetworkJob(ExampleJob):
    """A job with the README's command on each of these machines. The first is the endpoint."""

    def __init__(self, machines: list[Machine], timeout: float) -> None:
        super().__init__(ELASTIC, training_script(), nnodes=f"2:{NODES}", timeout=timeout)
        rendezvous = [f"--rdzv-endpoint={machines[0].address}", "--rdzv-id=failover"]
        command = [str(ELASTIC.path), *rendezvous, *self._arguments]
        for machine in machines:
            self._start(machine.command(*command), GLOO_SOCKET_IFNAME="eth0")


def measure(case: str, *, delay: float, timeout: float) -> dict[str, float]:
    """Loses the last node of a new job, and then its first. Returns the seconds of each."""
    times = {}
    with contextlib.closing(Network()) as network:
        machines = [network.machine() for _ in range(NODES)]
        with NetworkJob(machines, timeout) as job:
            for victim, index in [(_ANOTHER, -1), (_HOST, 0)]:
                job.wait_until_steady()
                job.follow_until(time.monotonic() + delay)
                if case == "silent":
                    machines[index].block()
                lost_at = time.monotonic()
                job.kill_node(job.nodes[index])
                group = job.wait_for_step(lost_at, min_world=len(job.nodes))
                allowance = JobSpec.heartbeat_timeout if case == "silent" else 0.0
                times[victim] = sum(phase_seconds(lost_at, group)) - allowance
    return times


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="kinds of loss")
    parser.add_argument("--repeats", type=positive, default=5, help="of each")
    parser.add_argument("--deadline", type=positive, default=120, help="seconds for any one wait")
    args = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("This benchmark makes network namespaces. Run it as root.")
    processes.adopt_orphans()
    processes.clean_up_on_signals()

    markdown.print_machine("torch")
    rows = []
    for case in args.cases:
        series = defaultdict(list)
        for repeat in range(args.repeats):
            # So that the faults fall on all parts of the second between two heartbeats.
            delay = repeat / args.repeats
            for victim, seconds in measure(case, delay=delay, timeout=args.deadline).items():
                series[victim].append(seconds)
        for victim, times in series.items():
            figures = (statistics.median(times), min(times), max(times))
            rows.append([f"{victim}, {case}", *(f"{figure:.2f} s" for figure in figures)])
        ours = statistics.median(series[_HOST])
        targets.add(
            f"The coordinator's machine, {case}",
            f"{ours:.2f} s",
            beside=f"another node: {statistics.median(series[_ANOTHER]):.2f} s",
            target=f"{TARGET:g} s",
            is_met=ours < TARGET,
        )
    header = ("Case", "Median", "Least", "Most")
    markdown.print_table("Until the first finished step, less any heartbeat timeout", header, rows)
    targets.print_table()


if __name__ == "__main__":
    main()
