"""Timestamps from inside a worker: the script that prints them, and how to read them."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

_FOLDER = Path(__file__).resolve().parent.parent / "examples"
EXAMPLES = {"torch": _FOLDER / "ddp.py", "paddle": _FOLDER / "paddle_ddp.py"}
PADDLE_MODEL = _FOLDER / "paddle_llama_model.py"
_WORLD = {"torch": "WORLD_SIZE", "paddle": "PADDLE_TRAINERS_NUM"}

# Each stamp goes in front of the line of the example that starts like this.
ANCHORS = {
    "entered": "import argparse",
    "imported": "GLOBAL_BATCH =",
    "connected": "train(args",
    "loaded": "for step in range(",
    "stepped": "if step % args.log_every",
}
PHASES = tuple(ANCHORS)

_WRAPPED = "DistributedDataParallel(model.to(device))"
_IMPORTS = "import os, time\n"
_STAMP = re.compile(r"@stamp (\w+) pid=(\d+) world=(\d+) at=([\d.]+)((?: \w+=[-+.\w]+)*);")


@dataclass(frozen=True)
class Stamp:
    phase: str
    pid: int
    world: int
    at: float  # time.monotonic(), which all processes of a Linux machine share
    values: dict[str, float]


def stamp(phase: str, **values: float) -> None:
    """For a script that is written for a benchmark."""
    fields = f"pid={os.getpid()} world={os.environ['WORLD_SIZE']} at={time.monotonic():.6f}"
    # With a call that the launcher cannot tell is harmless, later imports would not be warm.
    for name in values:
        fields += f" {name}={values[name]}"
    print(f"@stamp {phase} {fields};", flush=True)


def parse(line: str) -> list[Stamp]:
    """There are two if a worker was killed before it could end its line."""
    return [
        Stamp(m[1], int(m[2]), int(m[3]), float(m[4]), _values(m[5])) for m in _STAMP.finditer(line)
    ]


def _values(text: str) -> dict[str, float]:
    return {name: float(value) for name, value in re.findall(r"(\w+)=(\S+)", text)}


def training_script(framework: str = "torch") -> str:
    """The example plus a print for each phase. It is derived so that the two cannot drift apart."""
    example = EXAMPLES[framework]
    lines = example.read_text().splitlines(keepends=True)
    for phase, anchor in ANCHORS.items():
        found = [i for i, line in enumerate(lines) if line.lstrip().startswith(anchor)]
        if len(found) != 1:
            raise SystemExit(f"{example} needs one line that starts with {anchor!r}, for {phase!r}")
        indent = lines[found[0]].partition(anchor)[0]
        lines.insert(found[0], indent + _print(phase, framework))
    return _IMPORTS + "".join(lines)


def compiled_script() -> str:
    if (script := training_script()).count(_WRAPPED) != 1:
        raise SystemExit(f"{EXAMPLES['torch']} needs one {_WRAPPED}, for torch.compile to wrap")
    return script.replace(_WRAPPED, f"torch.compile({_WRAPPED})")


def idle_script() -> str:
    return f"{_IMPORTS}import signal\nimport torch\n{_print('imported')}signal.pause()\n"


def _print(phase: str, framework: str = "torch") -> str:
    world = f"os.environ[{_WORLD[framework]!r}]"
    fields = "pid={os.getpid()} world={" + world + "} at={time.monotonic():.6f};"
    return f'print(f"@stamp {phase} {fields}", flush=True)\n'
