"""Time from a fault to the next finished step, under elastic-run, torchrun and Paddle's launcher.

Each runs examples/ddp.py or paddle_ddp.py, with a timestamp added after each phase, on one-worker
nodes on loopback. Tables go to stdout, and progress to stderr.
"""

import argparse
import signal
import sys

import faults
import launchers as known
import overhead
import processes
import recovery_report as report
import services
import targets
from faults import FAULTS
from launchers import DEFAULT, ELASTIC, ELASTIC_ETCD, LAUNCHERS, TUNED, Launcher

CASES = [*FAULTS, "compiled", "start", "help", "idle"]
# How many times as fast as the peer. A newcomer's start is its imports, under any launcher.
AIMS = {("torch", "crash"): 10, ("torch", "kill"): 10, ("paddle", "crash"): 5}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    usual = [ELASTIC.name, ELASTIC_ETCD.name, TUNED.name, DEFAULT.name]
    usual += [known.ELASTIC_PADDLE.name, known.PADDLE.name, known.PADDLE_DEFAULT.name]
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


def compare_recovery(launchers: list[Launcher], args: argparse.Namespace) -> None:
    chosen = [name for name in FAULTS if name in args.cases]
    results: report.Results = {FAULTS[name].title: {} for name in chosen}
    for launcher in launchers:
        names = [name for name in chosen if name != "kill-host" or launcher.survives_host]
        repeats = args.default_repeats if launcher.name.endswith("-default") else args.repeats
        measured = faults.measure(launcher, names, repeats, args.deadline, args.more_nodes)
        for name, series in measured.items():
            results[FAULTS[name].title][launcher.name] = series
    framework = launchers[0].framework
    title = f"From the fault to the first finished step, with {framework}"
    report.times(title, results, known.PEERS[framework])
    report.breakdown(f"Where a recovery's time goes with {framework} (medians)", results)
    for name in chosen:
        case = FAULTS[name].title
        aim = AIMS.get((framework, name))
        report.against(known.PEERS[framework], f"{case}, {framework}", results[case], aim)


def compare_compiled(launchers: list[Launcher], args: argparse.Namespace) -> None:
    titles = "Start, with an empty cache", FAULTS["crash"].title
    results: report.Results = {title: {} for title in titles}
    # At its defaults torchrun does not get over a crash, compiled or not.
    for launcher in (it for it in launchers if it is not DEFAULT):
        measured = faults.measure_compiled(launcher, args.repeats, args.compile_deadline)
        for title, series in zip(titles, measured, strict=True):
            if series.runs:
                results[title][launcher.name] = series
    report.times("Until the first finished step, with torch.compile", results)
    report.breakdown("Where the time goes with torch.compile (medians)", results)
    report.against(TUNED, f"{titles[1]}, compiled", results[titles[1]], None)


def compare_starts(launchers: list[Launcher], args: argparse.Namespace) -> None:
    results = {
        title: {
            launcher.name: overhead.first_start(launcher, nodes, args.start_repeats, args.deadline)
            for launcher in launchers
        }
        for title, nodes in (("One node", 1), ("Two nodes", 2))
    }
    report.times("From launch to the first finished step", results)
    report.breakdown("Where a first start's time goes (medians)", results)
    report.against(TUNED, "First start, two nodes", results["Two nodes"], 1)


def compare_help(launchers: list[Launcher], repeats: int) -> None:
    programs = {launcher.program: launcher for launcher in launchers}
    report.help_times(
        {name: [overhead.help_time(it) for _ in range(repeats)] for name, it in programs.items()}
    )


def main() -> None:
    args = parse_args()
    launchers = [launcher for name, launcher in LAUNCHERS.items() if name in args.launchers]
    for launcher in launchers:
        if not launcher.path.exists():
            sys.exit(f"{launcher.path} is missing. Use the Python that has it installed.")
    if any(launcher.backend == "etcd" for launcher in launchers) and not services.ETCD:
        sys.exit(services.NO_ETCD)
    if any(launcher.entry for launcher in launchers) and not known.PADDLE_PACKAGES.exists():
        sys.exit(known.NO_PADDLE_PACKAGES)

    leave_no_process()
    report.setting(launchers)
    for framework in known.PEERS if FAULTS.keys() & args.cases else ():
        if alike := [launcher for launcher in launchers if launcher.framework == framework]:
            compare_recovery(alike, args)
    launchers = [it for it in launchers if it is not ELASTIC_ETCD and it.framework == "torch"]
    if "compiled" in args.cases:
        compare_compiled(launchers, args)
    if "start" in args.cases:
        compare_starts(launchers, args)
    if "help" in args.cases:
        compare_help(launchers, args.repeats)
    if "idle" in args.cases:
        report.idle(overhead.idle(launchers, args.idle_seconds, args.deadline), args.idle_seconds)
    targets.show()


def leave_no_process() -> None:
    processes.adopt_orphans()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, stop)


def stop(signum: int, _: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    signal.signal(signum, signal.SIG_IGN)
    # Here too, because the signal may have interrupted a job's own clean-up.
    processes.kill_descendants()
    sys.exit(128 + signum)


if __name__ == "__main__":
    main()
