"""Counts the devices that workers will see, by each vendor's rules and with no framework.

NVIDIA's are listed by `nvidia-smi` and not through NVML: a broken driver hangs or crashes the
process that calls it, and that must not be the agent. `root` stands in for `/` in tests.
"""

import logging
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from elastic import cgroups
from elastic.concurrency.exits import ProcessExit, run_probe
from elastic.launcher.errors import UsageError

_log = logging.getLogger(__name__)

# Without persistence mode, the driver takes seconds to wake each GPU.
NVIDIA_SMI_SECONDS = 30.0

_CUDA = "CUDA_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
_ROCR = "ROCR_VISIBLE_DEVICES"
_LEVEL_ZERO = "ZE_AFFINITY_MASK"
_INTEL_INTEGRATED_SLOT = "0000:00:02.0"
_INTEL_VENDOR_ID = "0x8086"
# For an error: what each kind of device is called, and the variables that may hide it.
_KINDS = {
    "gpu": ("NVIDIA or AMD GPU", (_CUDA, _HIP, _ROCR)),
    "xpu": ("Intel GPU or Kunlunxin XPU", (_LEVEL_ZERO, "XPU_VISIBLE_DEVICES")),
    "custom": ("device of a Paddle plug-in", ("CUSTOM_DEVICE_ROOT",)),
}


def count_workers(
    value: str,
    environ: Mapping[str, str],
    *,
    root: Path = Path("/"),
    of_paddle: Callable[[str], int] = lambda _: 0,
) -> int:
    """Returns the number of workers that `--nproc-per-node VALUE` asks for on this machine.

    `of_paddle` counts the kinds that only Paddle has: its `xpu`, and `custom`.
    """
    kind = value.strip().lower()
    if re.fullmatch(r"[0-9]{1,9}", kind) and int(kind) > 0:
        return int(kind)
    if kind == "cpu":
        return _cpus(root)
    if kind == "auto":
        count = of_paddle("custom") or count_gpus(environ, root) or of_paddle("xpu")
        # Most Intel desktops have integrated graphics, and few of their owners train on it.
        return count or _xpus(environ, root, integrated=False) or _cpus(root)
    if kind == "gpu":
        count = count_gpus(environ, root, required=True)
    elif kind == "xpu":
        count = of_paddle("xpu") or _xpus(environ, root, integrated=True)
    elif kind == "custom":
        count = of_paddle("custom")
    else:
        raise UsageError(
            f"--nproc-per-node {value!r} is not a number of workers. "
            "Use a whole number from 1 up, or auto, cpu, gpu, xpu or custom."
        )
    if not count:
        raise _no_device(kind, environ)
    return count


def virtual_rank_environment(local_rank: int, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that show a worker only its own GPU, as device 0."""
    own = {}
    for name in (_CUDA, _HIP, _ROCR):
        if name not in environ:
            continue
        entries = _cuda_entries(environ[name]) if name == _CUDA else _rocm_entries(environ[name])
        if local_rank >= len(entries):
            raise UsageError(
                f"--virtual-local-rank gives each worker a GPU of its own, but "
                f"{name}={environ[name]!r} leaves none for local rank {local_rank}. "
                "Make more GPUs visible, or lower --nproc-per-node."
            )
        own[name] = entries[local_rank]

    # ROCR's list stays whole, because the other two index into it. HIP's is narrowed, because on
    # AMD it overrides CUDA's and would put every worker on its first GPU.
    own.pop(_ROCR, None)
    return {"LOCAL_RANK": "0", _CUDA: own.get(_HIP, str(local_rank)), **own}


def _no_device(kind: str, environ: Mapping[str, str]) -> UsageError:
    what, variables = _KINDS[kind]
    masks = " and ".join(f"{name}={environ[name]!r}" for name in variables if name in environ)
    return UsageError(
        f"--nproc-per-node {kind} found no {what} that this process may use. "
        f"Check {masks or 'the driver and its device files'}, or give a number of workers."
    )


def _cpus(root: Path) -> int:
    allowed = len(os.sched_getaffinity(0))
    # Rounded down: workers that outrun the quota are all throttled together.
    return max(1, int(min(allowed, cgroups.cpu_quota(root=root) or allowed)))


def count_gpus(environ: Mapping[str, str], root: Path, *, required: bool = False) -> int:
    """Counts the visible NVIDIA GPUs, or else AMD's.

    With none, a failure of nvidia-smi is an error if they are `required`, or if it crashed.
    """
    entries = _cuda_entries(environ[_CUDA]) if _CUDA in environ else None
    if entries == []:
        return _amd_gpus(environ, root)
    gpus, ending = _ask_nvidia_smi(environ)
    gpus = gpus or {uuid: [] for uuid in _nvidia_device_files(root)}
    count = _nvidia_gpus(gpus, entries) or _amd_gpus(environ, root)
    crashed = ending.code < 0
    # It also exits with an error on a machine that was never meant to have a GPU.
    failed = crashed or (required and ending.code > 0)
    if failed and not (count or gpus):
        raise UsageError(
            f"found no GPU, and nvidia-smi {ending.summary()}. "
            "Check the driver, or give --nproc-per-node a number."
        )
    return count


# NVIDIA


def _nvidia_gpus(gpus: dict[str, list[str]], entries: list[str] | None) -> int:
    """Counts those that `entries` select. `gpus` has the MIG instances of each, by UUID."""
    uuids = list(gpus)
    if entries and entries[0].startswith("MIG-"):
        uuids = [instance for instances in gpus.values() for instance in instances]
    chosen = [uuids[index] for index in _select(entries, uuids)] if entries else uuids
    if len(set(chosen)) < len(chosen):
        return 0
    # Older drivers show a process only the first MIG instance, and then no whole GPU. So instances
    # count one by one only when the user names them.
    return 1 if any(gpus.get(uuid) for uuid in chosen) else len(chosen)


def _cuda_entries(mask: str) -> list[str]:
    """Returns the entries that CUDA reads: those before a bad one, or none if one repeats."""
    # The first entry sets the kind. What follows an index is ignored, so "1gpu2" is device 1.
    pattern = f"({mask[:4]}.*)" if mask.startswith(("GPU-", "MIG-")) else r"\s*\+?0*([0-9]{1,9})"
    entries = []
    for entry in mask.split(","):
        match = re.match(pattern, entry)
        if not match:
            break
        entries.append(match[1])
    return entries if len(set(entries)) == len(entries) else []


def _ask_nvidia_smi(environ: Mapping[str, str]) -> tuple[dict[str, list[str]], ProcessExit]:
    """Lists the UUID of each GPU that we may open, with those of its MIG instances."""
    try:
        listing, ending = run_probe(["nvidia-smi", "-L"], NVIDIA_SMI_SECONDS, environ)
    except OSError as error:
        _log.debug("cannot run nvidia-smi: %s", error)
        return {}, ProcessExit(0, "")
    except subprocess.TimeoutExpired:
        # Falling back to CPUs would hide a broken machine.
        raise UsageError(
            f"nvidia-smi did not list the GPUs within {NVIDIA_SMI_SECONDS:g} s, so the driver may "
            "be stuck. Check the machine, or give --nproc-per-node a number."
        ) from None

    # The exit code is ignored: one failed GPU sets it, while the rest are still listed.
    gpus: dict[str, list[str]] = {}
    instances: list[str] = []
    for uuid in re.findall(r"\(UUID: ([^)]+)\)", listing):
        if uuid.startswith("MIG-"):
            instances.append(uuid)
        else:
            instances = []
            gpus[uuid] = instances
    return gpus, ending


def _nvidia_device_files(root: Path) -> Iterator[str]:
    """Yields the UUIDs of usable GPUs, for containers that have the driver but not nvidia-smi."""
    for gpu in sorted(root.glob("proc/driver/nvidia/gpus/*")):
        facts = dict(re.findall(r"^(.+?):[ \t]*(\S+)", read(gpu / "information"), re.MULTILINE))
        if may_open(root / f"dev/nvidia{facts.get('Device Minor')}"):
            uuid = facts.get("GPU UUID", "?")
            # The driver shows question marks for a GPU that it has not woken yet.
            yield gpu.name if "?" in uuid else uuid


# AMD


def _amd_gpus(environ: Mapping[str, str], root: Path) -> int:
    if not may_open(root / "dev/kfd"):
        return 0
    gpus = []
    nodes = root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    for node in sorted(nodes, key=lambda node: int(node.name)):
        facts = dict(re.findall(r"^(\w+) ([0-9]+)$", read(node / "properties"), re.MULTILINE))
        # CPUs are nodes too, and a container sees the nodes of GPUs that it was not given.
        render_node = root / f"dev/dri/renderD{facts.get('drm_render_minor')}"
        if int(facts.get("simd_count", 0)) and may_open(render_node):
            unique_id = int(facts.get("unique_id", 0))
            gpus.append(f"GPU-{unique_id:016X}" if unique_id else f"node {node.name}")

    # ROCr filters first and stops at a repeat. HIP then picks from what is left, and skips one.
    if _ROCR in environ:
        chosen: list[int] = []
        for index in _select(_rocm_entries(environ[_ROCR].upper()), gpus):
            if index in chosen:
                break
            chosen.append(index)
        gpus = [gpus[index] for index in chosen]
    mask = environ.get(_HIP, environ.get(_CUDA))
    if mask is None:
        return len(gpus)
    return len(set(_select(_rocm_entries(mask.upper()), gpus)))


def _rocm_entries(mask: str) -> list[str]:
    entries = (entry.strip() for entry in mask.split(","))
    return list(takewhile(re.compile(r"[0-9]{1,9}|GPU-.+").fullmatch, entries))


def _select(entries: Sequence[str], uuids: Sequence[str]) -> Iterator[int]:
    """Yields the device that each index or UUID prefix names, until one names none or several."""
    for entry in entries:
        if entry.isdigit():
            named = [int(entry)] if int(entry) < len(uuids) else []
        else:
            named = [index for index, uuid in enumerate(uuids) if uuid.startswith(entry)]
        if len(named) != 1:
            return
        yield named[0]


# Intel


def _xpus(environ: Mapping[str, str], root: Path, *, integrated: bool) -> int:
    """Counts Level Zero's devices, with or without integrated graphics."""
    cards = {
        (node / "device").resolve()
        for node in root.glob("sys/class/drm/renderD*")
        if read(node / "device/vendor").strip() == _INTEL_VENDOR_ID
        and may_open(root / "dev/dri" / node.name)
    }
    discrete = sorted(card for card in cards if card.name != _INTEL_INTEGRATED_SLOT)
    # For each of Level Zero's devices, its tiles. By default each tile is a device of its own.
    tiles = [_intel_tiles(card) for card in discrete]
    if environ.get("ZE_FLAT_DEVICE_HIERARCHY") != "COMPOSITE":
        tiles = [1] * sum(tiles)
    first_integrated = len(tiles)
    tiles += [1] * (len(cards) - len(discrete))

    # Level Zero skips an entry that names nothing, and reads an empty mask as no mask.
    visible = set(range(len(tiles)))
    mask = environ.get(_LEVEL_ZERO, "")
    if mask not in ("", "default"):
        entries = {entry.strip() for entry in mask.split(",")}
        for device, count in enumerate(tiles):
            names = {str(device), *(f"{device}.{tile}" for tile in range(count))}
            if not names & entries:
                visible.remove(device)
    # As in torch, integrated graphics count only when no discrete card is visible.
    on_cards = sum(device < first_integrated for device in visible)
    if on_cards or not integrated:
        return on_cards
    return len(visible)


def _intel_tiles(card: Path) -> int:
    xe = card.glob("tile[0-9]*")
    i915 = card.glob("drm/card*/gt/gt[0-9]*")
    return len(list(xe)) or len(list(i915)) or 1


def may_open(device: Path) -> bool:
    """Whether this process may use the device file."""
    # A device cgroup forbids a file without changing its mode, so try it for real.
    try:
        os.close(os.open(device, os.O_RDWR | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def read(path: Path) -> str:
    """Returns a file's text, or nothing if the machine lacks it."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
