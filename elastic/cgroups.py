"""What this process's control groups allow and have counted, on cgroup v1, v2 or a mix."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Of all memory, since a step's own need rises and falls.
_LEFT_FREE = 0.05


def cpu_quota(*, root: Path = Path("/")) -> float | None:
    """How many CPUs' worth of time the tightest enclosing cgroup allows; None if unlimited."""
    quotas = []
    for group in _groups("cpu", root):
        v2 = _read(group / "cpu.max")
        text = v2 or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        # No limit is "max" in v2 and -1 in v1.
        if match := re.fullmatch(r"([0-9]+)\s+([1-9][0-9]*)\s*", text):
            quotas.append(int(match[1]) / int(match[2]))
    return min(quotas, default=None)


def oom_kills(*, root: Path = Path("/")) -> int:
    """A counter that rises when the kernel kills a process of this cgroup for lack of memory.

    Where the cgroup keeps none, it is the nearest ancestor's or the whole machine's, so a rise
    is evidence only beside a SIGKILL. It is 0 if nothing is readable. Never raises.
    """
    names = ("memory.events", "memory.oom_control")
    counters = [group / name for group in _groups("memory", root) for name in names]
    for counter in [*counters, root / "proc/vmstat"]:
        if match := re.search(r"^oom_kill ([0-9]+)$", _read(counter), re.MULTILINE):
            return int(match[1])
    return 0


def spare_memory(*, root: Path = Path("/")) -> float:
    """The bytes that can be taken without waking the kernel's killer."""

    def field(path: Path, name: str) -> float | None:
        match = re.search(rf"^{name}:?\s*([0-9]+)", _read(path), re.MULTILINE)
        return int(match[1]) if match else None

    total, free = (field(root / "proc/meminfo", name) for name in ("MemTotal", "MemAvailable"))
    spares = [1024 * (free - _LEFT_FREE * total)] if total and free is not None else []
    for group in _groups("memory", root):
        for *names, cache in [
            ("memory.max", "memory.current", "(?:in)?active_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
        ]:
            limit, used = (field(group / name, "") for name in names)
            if limit is not None and used is not None:
                cached = re.findall(rf"^{cache} ([0-9]+)", _read(group / "memory.stat"), re.M)
                spares.append(limit * (1 - _LEFT_FREE) - used + sum(map(int, cached)))
    return max(min(spares, default=float("inf")), 0)


def _groups(controller: str, root: Path) -> list[Path]:
    """The directories of this process's cgroup and of its visible ancestors, nearest first."""
    paths = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        if match := re.fullmatch(r"[0-9]+:([^:]*):(/.*)", line):
            paths.update(dict.fromkeys(match[1].split(","), PurePosixPath(match[2])))

    # The v2 line names no controller, and holds every one that no v1 line claims.
    hierarchy = controller if controller in paths else ""
    if hierarchy not in paths:
        return []
    path = paths[hierarchy]
    mounts = list(_mounts(hierarchy, root))
    for top, mount_point in mounts:
        if path.is_relative_to(top) and ".." not in (below := path.relative_to(top)).parts:
            return [mount_point / group for group in (below, *below.parents)]
    # A container may be told one path and given another, its own, as the top of the mount.
    return [mount_point for _, mount_point in mounts[:1]]


def _mounts(hierarchy: str, root: Path) -> Iterator[tuple[str, Path]]:
    """For each mount of the hierarchy, the cgroup at its top and where it is mounted."""
    # Newest first, since a mount hides earlier ones at the same place.
    for line in reversed(_read(root / "proc/self/mountinfo").splitlines()):
        match = re.fullmatch(r"(?:\S+ ){3}(\S+) /(\S*) .* - (cgroup2?) \S* (\S+)", line)
        if not match:
            continue
        top, mount_point, kind, options = match.groups()
        if hierarchy in (options.split(",") if kind == "cgroup" else [""]):
            yield _unescape(top), root / _unescape(mount_point)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except (OSError, ValueError):
        return ""
