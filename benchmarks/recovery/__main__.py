"""Times recovery from faults under elastic-run, torchrun and Paddle's launcher.

Each runs examples/ddp.py or paddle_ddp.py, with a timestamp added after each phase, on one-worker
nodes on loopback. A time is from the fault to the next finished step.
"""

import argparse
import sys

from benchmarks.recovery import faults, overhead, tables
from benchmarks.recovery.faults import FAULTS
from benchmarks.support import cli, processes, services, targets
from benchmarks.support.cli import positive
from benchmarks.support.launchers import (
    ELASTIC_ETCD,
    LAUNCHERS,
    NO_PADDLE_PACKAGES,
    PADDLE_PACKAGES,
    PEERS,
    TORCHRUN_DEFAULT,
    TORCHRUN_NO_FORK,
    Launcher,
)

CASES = [*FAULTS, "compiled", "start", "help", "idle"]
# How many times as fast as the peer. A join has none: it waits for imports under any launcher.
TARGETS = {("torch", "crash"): 10, ("torch", "kill"): 10, ("paddle", "crash"): 5}


def parse_args() -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    usual = [name for name in LAUNCHERS if name != TORCHRUN_NO_FORK.name]
    add("--launchers", nargs="+", choices=LAUNCHERS, default=usual, help="what to compare")
    add("--cases", nargs="+", choices=CASES, default=CASES, help="what to measure")
    add("--repeats", type=positive, default=10, help="of each fault, and of --help")
    add(
        "--default-repeats",
        type=positive,
        default=1,
        help="of each fault under a peer at its defaults, which takes a minute or more each",
    )
    add(
        "--more-nodes",
        type=int,
        choices=range(22),
        default=0,
        metavar="N",
        help="beside the three that the faults need; the example's batch has 24 samples",
    )
    add("--start-repeats", type=positive, default=3, help="of each first start")
    add("--deadline", type=positive, default=60, help="seconds for a start or a recovery")
    add("--compile-deadline", type=positive, default=600, help="the same, with torch.compile")
    add("--idle-seconds", type=positive, default=20, help="how long to watch idle launchers")
    return parser.parse_args()


def check_installed(launcher: Launcher) -> None:
    """Exits if something that the launcher needs is missing."""
    if not launcher.path.exists():
        sys.exit(f"{launcher.path} is missing. Use the Python that has it installed.")
    if launcher.backend == "etcd" and not services.ETCD:
        sys.exit(services.NO_ETCD)
    if launcher.paddle_module and not PADDLE_PACKAGES.exists():
        sys.exit(NO_PADDLE_PACKAGES)


def compare_faults(launchers: list[Launcher], framework: str, args: argparse.Namespace) -> None:
    """Compares one framework's launchers on the chosen faults."""
    chosen = [name for name in FAULTS if name in args.cases]
    results: tables.Results = {FAULTS[name].title: {} for name in chosen}
    for launcher in launchers:
        if launcher.framework != framework:
            continue
        measured = faults.measure(
            launcher,
            [name for name in chosen if name != "kill-host" or launcher.survives_host],
            repeats=args.default_repeats if launcher.name.endswith("-default") else args.repeats,
            timeout=args.deadline,
            more_nodes=args.more_nodes,
        )
        for name, series in measured.items():
            results[FAULTS[name].title][launcher.name] = series

    title = f"From the fault to the first finished step, with {framework}"
    tables.print_times(title, results, framework)
    tables.print_phases(f"Where a recovery's time goes with {framework} (medians)", results)
    for name in chosen:
        case = FAULTS[name].title
        target = TARGETS.get((framework, name))
        tables.add_target(f"{case}, {framework}", results[case], framework=framework, target=target)


def compare_compiled(launchers: list[Launcher], args: argparse.Namespace) -> None:
    """Compares a start and crashes of a model under `torch.compile`."""
    start_title = "Start, with an empty cache"
    crash_title = FAULTS["crash"].title
    results: tables.Results = {start_title: {}, crash_title: {}}
    for launcher in launchers:
        if launcher is TORCHRUN_DEFAULT:
            continue  # It does not recover from a crash, compiled or not.
        start, crashes = faults.measure_compiled(launcher, args.repeats, args.compile_deadline)
        results[start_title][launcher.name] = start
        if crashes.runs:
            results[crash_title][launcher.name] = crashes
    tables.print_times("Until the first finished step, with torch.compile", results)
    tables.print_phases("Where the time goes with torch.compile (medians)", results)
    tables.add_target(f"{crash_title}, compiled", results[crash_title], target=None)


def compare_starts(launchers: list[Launcher], args: argparse.Namespace) -> None:
    """Compares the first starts of one node and of two."""
    results: tables.Results = {}
    for title, nodes in (("One node", 1), ("Two nodes", 2)):
        results[title] = {
            launcher.name: overhead.first_start(
                launcher, nodes=nodes, repeats=args.start_repeats, timeout=args.deadline
            )
            for launcher in launchers
        }
    tables.print_times("From launch to the first finished step", results)
    tables.print_phases("Where a first start's time goes (medians)", results)
    tables.add_target("First start, two nodes", results["Two nodes"], target=1)


def compare_help(launchers: list[Launcher], repeats: int) -> None:
    """Compares the time of each program's `--help`."""
    results: dict[str, list[float]] = {}
    for launcher in launchers:
        if launcher.program not in results:
            results[launcher.program] = [overhead.help_time(launcher) for _ in range(repeats)]
    tables.print_help_times(results)


def main() -> None:
    args = parse_args()
    launchers = [launcher for name, launcher in LAUNCHERS.items() if name in args.launchers]
    for launcher in launchers:
        check_installed(launcher)
    processes.adopt_orphans()
    processes.clean_up_on_signals()

    tables.print_setup(launchers)
    for framework in PEERS:
        compare_faults(launchers, framework, args)
    torch_launchers = [
        launcher
        for launcher in launchers
        if launcher.framework == "torch" and launcher is not ELASTIC_ETCD
    ]
    if "compiled" in args.cases:
        compare_compiled(torch_launchers, args)
    if "start" in args.cases:
        compare_starts(torch_launchers, args)
    if "help" in args.cases:
        compare_help(torch_launchers, args.repeats)
    if "idle" in args.cases:
        usages = overhead.idle(torch_launchers, args.idle_seconds, args.deadline)
        tables.print_idle(usages, args.idle_seconds)
    targets.print_table()


if __name__ == "__main__":
    main()
