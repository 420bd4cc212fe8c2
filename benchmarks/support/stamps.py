"""Timestamps that a worker prints at the end of each phase, and their parser.

Workers import this before their libraries. It must do nothing that the launcher cannot tell is
harmless, or the imports after it would not be preloaded.
"""

import os
import re
import time
from dataclasses import dataclass

# What has just ended when a worker prints each stamp, in order.
PHASES = {
    "entered": "Until the script starts",
    "imported": "Imports",
    "connected": "Process group",
    "loaded": "Model and checkpoint",
    "stepped": "First step",
}

_STAMP = re.compile(r"@stamp (\w+) pid=(\d+) world=(\d+) at=([\d.]+)((?: \w+=[-+.\w]+)*);")


@dataclass(frozen=True)
class Stamp:
    """One timestamp of one worker."""

    phase: str
    pid: int
    world: int
    at: float  # time.monotonic(), which all processes of a Linux machine share
    values: dict[str, float]


def stamp(phase: str, **values: float) -> None:
    """Prints a stamp, with any figures that go with it."""
    fields = f"pid={os.getpid()} world={os.environ['WORLD_SIZE']} at={time.monotonic():.6f}"
    # Not `values.items()`: the launcher cannot tell that the call is harmless.
    for name in values:
        fields += f" {name}={values[name]}"
    print(f"@stamp {phase} {fields};", flush=True)


def parse(line: str) -> list[Stamp]:
    """Finds the stamps of a line. There are two if a worker was killed before it ended its line."""
    stamps = []
    for phase, pid, world, at, rest in _STAMP.findall(line):
        values = {name: float(value) for name, value in re.findall(r"(\w+)=(\S+)", rest)}
        stamps.append(Stamp(phase, pid=int(pid), world=int(world), at=float(at), values=values))
    return stamps
