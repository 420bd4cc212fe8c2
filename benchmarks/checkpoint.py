"""Save, load and reshard, beside torch.distributed.checkpoint (DCP), a plain write and `cp -r`.

Every write ends with an fsync, and every read finds its files in the page cache. The contenders
take turns. Tables go to stdout.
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

import report
import targets
from recovery import positive

from elastic.sharding.box import Box
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout, Split
from elastic.sharding.planner import plan

PROGRAMS = Path(sys.executable).parent
CASES = ("large", "small", "reshard", "plan")

# By case, then contender.
Times = dict[str, dict[str, list[float]]]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=CASES, help="what to measure")
    add("--repeats", type=positive, default=3, help="of each")
    add("--no-dcp", action="store_true", help="it takes hours on 200,000 tensors")
    add("--megabytes", type=positive, default=2000, help="of the large state")
    add("--tensors", type=positive, default=20_000, help="in the small state")
    add("--folder", help="on the disk to measure; by default the temporary folder")
    return parser.parse_args()


def on_ranks(size: int, folder: Path, *arguments: object) -> Times:
    script = Path(__file__).with_name("checkpoint_ranks.py")
    command = [PROGRAMS / "elastic-run", f"--nproc-per-node={size}", script, *arguments]
    subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=sys.stderr)
    times: Times = json.loads((folder / "times.json").read_text())
    return times


def measure_reshard(folder: Path, repeats: int) -> None:
    def reshard(source: str, mesh: str) -> list[object]:
        return [PROGRAMS / "elastic-ckpt", "reshard", source, "out", "--mesh", mesh]

    commands: dict[str, list[object]] = {
        "`cp -r` and `sync`": ["sh", "-c", "cp -r elastic out && sync out/* out"],
        "`cp -r` alone": ["cp", "-r", "elastic", "out"],
        "`sharding=2` to `sharding=5`": reshard("elastic", "sharding=5"),
        "`sharding=2` to `tp=2,sharding=2`": reshard("elastic", "tp=2,sharding=2"),
        "`sharding=2` to `tp=8`": reshard("elastic", "tp=8"),
        "The same bytes as one tensor, to `sharding=5`": reshard("giant", "sharding=5"),
    }
    times = defaultdict(list)
    peaks = defaultdict(list)
    for _ in range(repeats):
        for name, command in commands.items():
            os.sync()
            began = time.perf_counter()
            with subprocess.Popen(list(map(str, command)), cwd=folder) as process:
                _, status, usage = os.wait4(process.pid, 0)
            times[name].append(time.perf_counter() - began)
            peaks[name].append(usage.ru_maxrss * 1024)
            if status:
                sys.exit(f"{name} failed")
            shutil.rmtree(folder / "out")
    copy = median(next(iter(times.values())))
    rows = [
        (name, _spread(runs), f"{median(runs) / copy:.2f}x", f"{max(peaks[name]) / 1e6:.0f} MB")
        for name, runs in times.items()
    ]
    report.table("Reshard: median (range)", ("Case", "Time", "Over the first", "Peak RSS"), rows)
    ours = list(commands)[2:]
    slowest = max(median(times[name]) for name in ours)
    targets.within("The slowest reshard", slowest, "`cp -r` and `sync`", copy, 1.5)
    targets.under("A reshard's memory", max(max(peaks[name]) for name in ours) / 1e6, 512, "MB")


def measure_planner() -> None:
    """No two tensors have one shape, so no cache can help."""
    shapes = [(8192 + number, 4096) for number in range(1000)]
    rows = []
    for ranks in (64, 256, 1024):
        line = Grid.of_ranks(range(ranks))
        square = Grid(("a", "b"), (ranks // 8, 8), tuple(range(ranks)))
        target = Layout(Grid.of_ranks(range(ranks * 3 // 4)), (Split(0, 0),))
        times = []
        for source in (
            Layout(line, (Split(0, 0),)),
            Layout(square, (Split(1, 1), Split(0, 0))),
            Layout(line, flat=Flat(0, 0, Box.whole(shapes[-1]).size // ranks + 1)),
        ):
            began = time.perf_counter()
            for shape in shapes:
                shard = target.shard(shape, ranks // 2)
                plan("", shape, source, [piece.box for piece in shard.pieces] if shard else [])
            times.append(f"{time.perf_counter() - began:.3f} s")
        rows.append((f"{ranks} to {ranks * 3 // 4}", *times))
    header = ("Ranks", "From rows", "From `tp=8` and rows", "From flat ranges")
    report.table("Planning 1,000 tensors for one rank", header, rows)


def note_targets(times: Times) -> None:
    for case, by in times.items():
        ours = median(by["elastic"])
        is_small = "small" in case
        if "plain" in by and not is_small:
            targets.within(case, ours, "a plain write", median(by["plain"]), 1.15)
        elif "DCP" in by:
            targets.faster(case, ours, "DCP", median(by["DCP"]), 10 if is_small else 2)


def _spread(runs: list[float]) -> str:
    return f"{median(runs):.2f} s ({min(runs):.2f} to {max(runs):.2f})"


def main() -> None:
    args = parse_args()
    report.machine("torch")
    times: Times = {}
    with tempfile.TemporaryDirectory(prefix="elastic-benchmark-", dir=args.folder) as scratch:
        common = args.repeats, *["--no-dcp"] * args.no_dcp
        large = ("large", args.megabytes, *common)
        if "small" in args.cases:
            times |= on_ranks(2, Path(scratch), "save", "small", args.tensors, *common)
        if "large" in args.cases:
            times |= on_ranks(2, Path(scratch), "save", *large)
            times |= on_ranks(3, Path(scratch), "load", *large)
        rows = [
            (case, name, _spread(runs), f"{median(runs) / median(by['elastic']):.2f}x")
            for case, by in times.items()
            for name, runs in by.items()
        ]
        report.table("Median (range)", ("Case", "With", "Time", "This / elastic"), rows)
        note_targets(times)
        if "reshard" in args.cases:
            on_ranks(2, Path(scratch), "prepare", *large)
            measure_reshard(Path(scratch), args.repeats)
    if "plan" in args.cases:
        measure_planner()
    targets.show()


if __name__ == "__main__":
    main()
