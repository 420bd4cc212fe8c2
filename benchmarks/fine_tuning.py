"""What keeping a LoRA fine-tune costs, beside the full fine-tune of the same model."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import report
import targets

CASES = {
    "Full fine-tune": "full",
    "LoRA on q and v": "q_proj,v_proj",
    "LoRA on all linear layers": "all-linear",
}
# The first ones agree on a plan, and set their buffers up.
_UNTIMED = 3


class Cost(NamedTuple):
    # Medians, in seconds.
    pause: float
    cpu: float
    # In bytes.
    snapshot: int
    checkpoint: int
    frozen: int


def measure(model: str, layers: str, snapshots: int) -> Cost:
    steps = _UNTIMED + snapshots + 1
    command = [str(Path(sys.executable).with_name("elastic-run")), "--snapshot-every=1"]
    command += ["--checkpoint-dir=saved", "--checkpoint-every=1000h"]
    command += [str(Path(__file__).with_name("fine_tuning_worker.py")), model, str(steps), layers]
    pauses = []
    buffers = []
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
        ) as launcher:
            for line in launcher.stdout or ():
                if "paused {" in line:
                    pauses.append(json.loads(line[line.index("{") :]))
                    buffers += _snapshot_buffers(launcher.pid)
        if launcher.returncode:
            sys.exit(f"The job with {layers} exited with code {launcher.returncode}")
        timed = [it for it in pauses if it["done"] > _UNTIMED]
        saved = Path(folder, "saved")
        return Cost(
            median(it["wall"] for it in timed),
            median(it["cpu"] for it in timed),
            # The larger one has the frozen weights.
            min(buffers),
            sum(it.stat().st_size for it in saved.glob("step-*/*")),
            sum(it.stat().st_size for it in saved.glob("frozen/*/*")),
        )


def _snapshot_buffers(pid: int) -> list[int]:
    sizes = []
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if "elastic-snapshot" in os.readlink(entry):
                sizes.append(entry.stat().st_size)
    return [*filter(None, sizes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--snapshots", type=int, default=15)
    args = parser.parse_args()
    model = os.path.abspath(args.model) if os.path.isdir(args.model) else args.model

    report.machine("torch", "transformers", "peft")
    costs = {title: measure(model, layers, args.snapshots) for title, layers in CASES.items()}
    full = costs["Full fine-tune"]
    rows = [
        (
            title,
            *(f"{it.pause * 1e3:.1f} ms", f"{it.pause / full.pause:.3f}"),
            *(f"{it.cpu * 1e3:.1f} ms", f"{it.cpu / full.cpu:.3f}"),
            *(f"{size / 1e6:,.1f} MB" for size in (it.snapshot, it.checkpoint, it.frozen)),
        )
        for title, it in costs.items()
    ]
    header = ["Job", "Pause", "This / full", "CPU time", "This / full"]
    header += ["A snapshot", "A checkpoint", "Stored once"]
    report.table(f"Between two steps, with a snapshot (medians of {args.snapshots})", header, rows)
    for title, cost in costs.items():
        if cost is not full:
            targets.within(f"A snapshot, {title}", cost.pause, "the full one's", full.pause, 0.1)
    targets.show()


if __name__ == "__main__":
    main()
