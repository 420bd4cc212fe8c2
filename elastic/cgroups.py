"""Reads what this process's control groups allow and have counted, on cgroup v1, v2 or a mix.

`root` stands in for `/` in tests.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

# The share of all memory that is never taken, since a step's own need rises and falls.
_LEFT_FREE = 0.05
_KIB = 1024


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    # A pattern for the lines of `memory.stat` that count page cache, which the kernel can drop.
    cache: str


_V2_MEMORY = _MemoryFiles("memory.max", "memory.current", "(?:in)?active_file")
_V1_MEMORY = _MemoryFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"
)


def cpu_quota(*, root: Path = Path("/")) -> float | None:
    """Returns how many CPUs' worth of time the tightest cgroup allows, or None if unlimited."""
    quotas = []
    for group in _groups("cpu", root):
        text = _read(group / "cpu.max")
        if not text:
            text = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        # No limit is "max" in v2 and -1 in v1.
        match = re.fullmatch(r"([0-9]+)\s+([1-9][0-9]*)\s*", text)
        if match:
            quotas.append(int(match[1]) / int(match[2]))
    return min(quotas, default=None)


def oom_kills(*, root: Path = Path("/")) -> int:
    """Returns a count that rises when the kernel kills a process here for lack of memory.

    Where the cgroup keeps none, it is the nearest ancestor's or the whole machine's, so a rise
    is evidence only beside a SIGKILL. It is 0 if nothing is readable. Never raises.
    """
    names = ("memory.events", "memory.oom_control")
    counters = [group / name for group in _groups("memory", root) for name in names]
    for counter in [*counters, root / "proc/vmstat"]:
        match = re.search(r"^oom_kill ([0-9]+)$", _read(counter), re.MULTILINE)
        if match:
            return int(match[1])
    return 0


def spare_memory(*, root: Path = Path("/")) -> float:
    """Returns the bytes that can be taken without waking the kernel's OOM killer."""
    spare = math.inf
    total = _read_number(root / "proc/meminfo", "MemTotal")
    available = _read_number(root / "proc/meminfo", "MemAvailable")
    if total and available is not None:
        spare = _KIB * (available - _LEFT_FREE * total)
    for group in _groups("memory", root):
        for files in (_V2_MEMORY, _V1_MEMORY):
            limit = _read_number(group / files.limit)
            used = _read_number(group / files.usage)
            if limit is None or used is None:
                continue
            stat = _read(group / "memory.stat")
            cached = sum(map(int, re.findall(rf"^{files.cache} ([0-9]+)", stat, re.MULTILINE)))
            spare = min(spare, limit * (1 - _LEFT_FREE) - used + cached)
    return max(spare, 0)


def _groups(controller: str, root: Path) -> list[Path]:
    """Returns the folders of this process's cgroup and of its visible ancestors, nearest first."""
    paths = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        match = re.fullmatch(r"[0-9]+:([^:]*):(/.*)", line)
        if match:
            paths.update(dict.fromkeys(match[1].split(","), PurePosixPath(match[2])))

    # The v2 line names no controller, and holds every one that no v1 line claims.
    hierarchy = controller if controller in paths else ""
    if hierarchy not in paths:
        return []
    path = paths[hierarchy]
    mounts = list(_mounts(hierarchy, root))
    for top, mount_point in mounts:
        if not path.is_relative_to(top):
            continue
        below = path.relative_to(top)
        if ".." not in below.parts:
            return [mount_point / group for group in (below, *below.parents)]
    # A container may be told one path and given another, its own, as the top of the mount.
    return [mount_point for _, mount_point in mounts[:1]]


def _mounts(hierarchy: str, root: Path) -> Iterator[tuple[str, Path]]:
    """Yields, for each mount of the hierarchy, the cgroup at its top and where it is mounted."""
    # Newest first, since a mount hides earlier ones at the same place.
    for line in reversed(_read(root / "proc/self/mountinfo").splitlines()):
        match = re.fullmatch(r"(?:\S+ ){3}(\S+) /(\S*) .* - (cgroup2?) \S* (\S+)", line)
        if not match:
            continue
        top, mount_point, kind, options = match.groups()
        hierarchies = options.split(",") if kind == "cgroup" else [""]
        if hierarchy in hierarchies:
            yield _unescape(top), root / _unescape(mount_point)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _read_number(path: Path, label: str = "") -> int | None:
    match = re.search(rf"^{label}:?\s*([0-9]+)", _read(path), re.MULTILINE)
    return int(match[1]) if match else None


def _read(path: Path) -> str:
    """Returns nothing for a file that cannot be read: which exist depends on the kernel."""
    try:
        return os.fsdecode(path.read_bytes())
    except (OSError, ValueError):
        return ""
