"""Measures the snapshots of a LoRA fine-tune, beside those of the same model's full fine-tune."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.support import cli, markdown, processes, targets
from benchmarks.support.paths import PROGRAMS

FULL = "Full fine-tune"
# The layers that each case trains.
CASES = {
    FULL: "full",
    "LoRA on q and v": "q_proj,v_proj",
    "LoRA on all linear layers": "all-linear",
}
WORKER = Path(__file__).resolve().with_name("fine_tuning_worker.py")
# The first ones agree on a plan, and set their buffers up.
_UNTIMED_SNAPSHOTS = 3


class Cost(NamedTuple):
    """What one case's snapshots cost. Times are medians, in seconds."""

    pause: float
    cpu: float
    snapshot_bytes: int
    checkpoint_bytes: int
    frozen_bytes: int


def measure(model: str, layers: str, snapshots: int) -> Cost:
    """Runs one fine-tune with a snapshot after every step."""
    steps = _UNTIMED_SNAPSHOTS + snapshots + 1
    command = [str(PROGRAMS / "elastic-run"), "--snapshot-every=1"]
    command += ["--checkpoint-dir=saved", "--checkpoint-every=1000h"]
    command += [str(WORKER), model, str(steps), layers]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    pauses = []
    buffer_sizes = []
    with tempfile.TemporaryDirectory(prefix="elastic-benchmark-") as folder:
        with subprocess.Popen(
            command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True
        ) as launcher:
            for line in launcher.stdout or ():
                if "paused {" in line:
                    pauses.append(json.loads(line[line.index("{") :]))
                    buffer_sizes += processes.memfd_sizes(launcher.pid, "elastic-snapshot")
        if launcher.returncode:
            sys.exit(f"The job with {layers} exited with code {launcher.returncode}")
        timed = [pause for pause in pauses if pause["done"] > _UNTIMED_SNAPSHOTS]
        saved = Path(folder, "saved")
        return Cost(
            pause=median(pause["wall"] for pause in timed),
            cpu=median(pause["cpu"] for pause in timed),
            # The larger buffer has the frozen weights.
            snapshot_bytes=min(size for size in buffer_sizes if size),
            checkpoint_bytes=sum(file.stat().st_size for file in saved.glob("step-*/*")),
            frozen_bytes=sum(file.stat().st_size for file in saved.glob("frozen/*/*")),
        )


def print_costs(costs: dict[str, Cost], snapshots: int) -> None:
    """Prints each case beside the full fine-tune, and adds the targets."""
    full = costs[FULL]
    rows = []
    for title, cost in costs.items():
        sizes = (cost.snapshot_bytes, cost.checkpoint_bytes, cost.frozen_bytes)
        row = [title, f"{cost.pause * 1e3:.1f} ms", f"{cost.pause / full.pause:.3f}"]
        row += [f"{cost.cpu * 1e3:.1f} ms", f"{cost.cpu / full.cpu:.3f}"]
        row += [f"{size / 1e6:,.1f} MB" for size in sizes]
        rows.append(row)
        if title != FULL:
            case = f"A snapshot, {title}"
            peer = "the full one's"
            targets.add_slowdown(case, cost.pause, peer=peer, theirs=full.pause, target=0.1)
    header = ["Job", "Pause", "This / full", "CPU time", "This / full"]
    header += ["A snapshot", "A checkpoint", "Stored once"]
    title = f"Between two steps, with a snapshot (medians of {snapshots})"
    markdown.print_table(title, header, rows)


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a folder")
    add("--snapshots", type=cli.positive, default=15, help="how many pauses to time")
    args = parser.parse_args()
    model = os.path.abspath(args.model) if os.path.isdir(args.model) else args.model

    markdown.print_machine("torch", "transformers", "peft")
    costs = {title: measure(model, layers, args.snapshots) for title, layers in CASES.items()}
    print_costs(costs, args.snapshots)
    targets.print_table()


if __name__ == "__main__":
    main()
