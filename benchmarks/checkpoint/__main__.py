"""Times saves, loads and reshards, beside torch.distributed.checkpoint (DCP) and plain copies.

Every write ends with an fsync, and every read finds its files in the page cache. The contenders
take turns.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.support import cli, markdown, targets
from benchmarks.support.cli import positive
from benchmarks.support.paths import PROGRAMS
from elastic.sharding.box import Box
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout, Split
from elastic.sharding.planner import plan

CASES = ("large", "small", "reshard", "plan")
WORKER = Path(__file__).resolve().with_name("worker.py")

# The seconds of each repeat, by case and then contender.
Times = dict[str, dict[str, list[float]]]


def parse_args() -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=CASES, help="what to measure")
    add("--repeats", type=positive, default=3, help="of each")
    add("--no-dcp", action="store_true", help="it takes hours on 200,000 tensors")
    add("--megabytes", type=positive, default=2000, help="of the large state")
    add("--tensors", type=positive, default=20_000, help="in the small state")
    add("--folder", help="on the disk to measure; by default the temporary folder")
    return parser.parse_args()


def run_workers(
    folder: Path, args: argparse.Namespace, *, action: str, kind: str, ranks: int
) -> Times:
    """Runs one of worker.py's actions in `folder`, and returns what it timed."""
    size = args.megabytes if kind == "large" else args.tensors
    command = [str(PROGRAMS / "elastic-run"), f"--nproc-per-node={ranks}", str(WORKER)]
    command += [action, kind, f"--size={size}", f"--repeats={args.repeats}"]
    if args.no_dcp:
        command.append("--no-dcp")
    subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
    times: Times = json.loads((folder / "times.json").read_text())
    return times


def measure_save_and_load(folder: Path, args: argparse.Namespace) -> None:
    """Saves each chosen state on two ranks and loads it there, and the large one on three too."""
    times: Times = {}
    if "small" in args.cases:
        times |= run_workers(folder, args, action="save", kind="small", ranks=2)
    if "large" in args.cases:
        times |= run_workers(folder, args, action="save", kind="large", ranks=2)
        times |= run_workers(folder, args, action="load", kind="large", ranks=3)

    rows = []
    for case, by_contender in times.items():
        medians = {name: median(runs) for name, runs in by_contender.items()}
        for name, runs in by_contender.items():
            rows.append((case, name, _spread(runs), f"{medians[name] / medians['elastic']:.2f}x"))
        _add_target(case, medians)
    markdown.print_table("Median (range)", ("Case", "With", "Time", "This / elastic"), rows)


def _add_target(case: str, medians: dict[str, float]) -> None:
    ours = medians["elastic"]
    is_small = "small" in case
    if "plain" in medians and not is_small:
        targets.add_slowdown(case, ours, peer="a plain write", theirs=medians["plain"], target=1.15)
    elif "DCP" in medians:
        target = 10 if is_small else 2
        targets.add_speedup(case, ours, peer="DCP", theirs=medians["DCP"], target=target)


def measure_reshard(folder: Path, args: argparse.Namespace) -> None:
    """Times `elastic-ckpt reshard` to several meshes, beside a copy of the same files."""

    def reshard(source: str, mesh: str) -> list[str]:
        return [str(PROGRAMS / "elastic-ckpt"), "reshard", source, "out", "--mesh", mesh]

    baseline = "`cp -r` and `sync`"
    copies = {
        baseline: ["sh", "-c", "cp -r elastic out && sync out/* out"],
        "`cp -r` alone": ["cp", "-r", "elastic", "out"],
    }
    reshards = {
        "`sharding=2` to `sharding=5`": reshard("elastic", "sharding=5"),
        "`sharding=2` to `tp=2,sharding=2`": reshard("elastic", "tp=2,sharding=2"),
        "`sharding=2` to `tp=8`": reshard("elastic", "tp=8"),
        "The same bytes as one tensor, to `sharding=5`": reshard("giant", "sharding=5"),
    }
    run_workers(folder, args, action="prepare", kind="large", ranks=2)
    times = defaultdict(list)
    peak_megabytes: dict[str, float] = defaultdict(float)
    for _ in range(args.repeats):
        for name, command in (copies | reshards).items():
            os.sync()
            start = time.perf_counter()
            with subprocess.Popen(command, cwd=folder) as process:
                _, status, usage = os.wait4(process.pid, 0)
            times[name].append(time.perf_counter() - start)
            if status:
                sys.exit(f"{name} failed")
            peak_megabytes[name] = max(peak_megabytes[name], usage.ru_maxrss * 1024 / 1e6)
            shutil.rmtree(folder / "out")

    copy = median(times[baseline])
    rows = [
        (name, _spread(runs), f"{median(runs) / copy:.2f}x", f"{peak_megabytes[name]:.0f} MB")
        for name, runs in times.items()
    ]
    header = ("Case", "Time", "Over the first", "Peak RSS")
    markdown.print_table("Reshard: median (range)", header, rows)
    slowest = max(median(times[name]) for name in reshards)
    targets.add_slowdown("The slowest reshard", slowest, peer=baseline, theirs=copy, target=1.5)
    largest = max(peak_megabytes[name] for name in reshards)
    targets.add_limit("A reshard's memory", largest, limit=512, unit="MB")


def measure_planner() -> None:
    """Times one rank's plan of its reads, when a job loses a quarter of its ranks."""
    # No two tensors have one shape, so no cache can help.
    shapes = [(8192 + number, 4096) for number in range(1000)]
    rows = []
    for ranks in (64, 256, 1024):
        line = Grid.of_ranks(range(ranks))
        square = Grid(("a", "b"), (ranks // 8, 8), tuple(range(ranks)))
        sources = (
            Layout(line, (Split(0, 0),)),
            Layout(square, (Split(1, 1), Split(0, 0))),
            Layout(line, flat=Flat(0, 0, Box.whole(shapes[-1]).size // ranks + 1)),
        )
        target = Layout(Grid.of_ranks(range(ranks * 3 // 4)), (Split(0, 0),))
        row = [f"{ranks} to {ranks * 3 // 4}"]
        for source in sources:
            start = time.perf_counter()
            for shape in shapes:
                shard = target.shard(shape, ranks // 2)
                for piece in shard.pieces if shard else ():
                    plan("", shape, source, piece.box)
            row.append(f"{time.perf_counter() - start:.3f} s")
        rows.append(row)
    header = ("Ranks", "From rows", "From `tp=8` and rows", "From flat ranges")
    markdown.print_table("Planning 1,000 tensors for one rank", header, rows)


def _spread(runs: list[float]) -> str:
    return f"{median(runs):.2f} s ({min(runs):.2f} to {max(runs):.2f})"


def main() -> None:
    args = parse_args()
    markdown.print_machine("torch")
    with tempfile.TemporaryDirectory(prefix="elastic-benchmark-", dir=args.folder) as scratch:
        measure_save_and_load(Path(scratch), args)
        if "reshard" in args.cases:
            measure_reshard(Path(scratch), args)
    if "plan" in args.cases:
        measure_planner()
    targets.print_table()


if __name__ == "__main__":
    main()
