"""Prints results as Markdown."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import psutil


def print_machine(*packages: str) -> None:
    """Prints the hardware, and the versions of Python, Elastic and these packages."""
    print(*machine(*packages), sep="\n")


def machine(*packages: str) -> list[str]:
    """Returns the lines of `print_machine`."""
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in ("elastic-run", *packages))
    return [
        f"- {model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}",
        f"- Python {platform.python_version()}, {versions}",
    ]


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a table under a heading, unless it has no rows."""
    if not rows:
        return
    print(f"\n### {title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print(row(cells), flush=True)


def row(cells: Sequence[str]) -> str:
    """Formats one line of a table."""
    return f"| {' | '.join(cells)} |"
