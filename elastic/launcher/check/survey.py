"""What a node can find out by itself: its versions, devices, memory and health."""

import contextlib
import csv
import hashlib
import json
import math
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from elastic import installed
from elastic.launcher import cgroups, devices
from elastic.launcher.check.brief import Brief
from elastic.launcher.child_output import run_probe
from elastic.launcher.errors import UsageError
from elastic.launcher.paddle_devices import PaddleDevices, installed_paddle
from elastic.phrases import seconds
from elastic.rendezvous.machine import this_machine
from elastic.runtime.recovery.parts import Contact

_IMPORTS_TORCH = re.compile(rb"^[ \t]*(from|import) +(\w+, *)*torch\b", re.MULTILINE)
_GPU_FIELDS = "index,uuid,name,memory.total,memory.free,driver_version"


@dataclass
class Facts:
    contact: Any
    # Reserved for a framework's store.
    port: int
    machine: str
    node_rank: int | None
    workers: int
    # Bytes that can be taken, if that is known.
    memory: float | None
    # As torch names it, or "device" for one that only Paddle has. Empty with none.
    device_kind: str = ""
    device_count: int = 0
    # Of NVIDIA's GPUs: the models, and the index and free share of the fullest.
    device_names: str = ""
    fullest_device: Any = None
    uses_torch: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    # By their flags: what all nodes must agree on.
    settings: dict[str, str] = field(default_factory=dict)
    script: Any = None
    problems: list[str] = field(default_factory=list)


def survey(brief: Brief, contact: Contact, port: int) -> Facts:
    spare, spec = cgroups.spare_memory(), brief.spec
    memory = spare if math.isfinite(spare) else None
    facts = Facts(contact, port, this_machine(), brief.node_rank, brief.workers, memory)
    facts.settings = {
        "--nnodes": str(spec.size),
        "--mesh": spec.mesh,
        "--max-restarts": str(spec.max_restarts),
        "--grow-interval": f"{spec.grow_interval:g}".replace("inf", "never"),
        **{
            f"--rdzv-conf {name}": f"{getattr(spec, name):g}"
            for name in ("last_call_timeout", "grace_period", "healthy_period", "set_aside_after")
        },
    }
    if brief.problem:
        facts.problems.append(brief.problem.rstrip("."))
    else:
        _find_devices(brief, facts)
    _find_versions(brief, facts)
    _read_script(brief, facts)
    if brief.health_command:
        _, trouble = run(brief.health_command, brief.health_timeout)
        facts.problems += [f"its --health-command {trouble}"] * bool(trouble)
    return facts


def run(command: Sequence[str], timeout: float) -> tuple[str, str]:
    """Its standard output, and how it failed if it did."""
    try:
        output, ending = run_probe(command, timeout)
    except OSError as error:
        return "", f"cannot be run ({error.strerror})"
    except subprocess.TimeoutExpired:
        return "", f"did not finish in {seconds(timeout)}"
    return output, ending.summary() if ending.code else ""


def _find_versions(brief: Brief, facts: Facts) -> None:
    facts.versions |= installed.find_versions("elastic-run")
    # The workers' Python need not be ours.
    output, trouble = run([brief.python, installed.__file__], brief.patience / 2)
    try:
        facts.versions |= json.loads(output.strip().rpartition("\n")[2])
    except ValueError:
        facts.problems.append(f"{brief.python} {trouble or 'did not list its packages'}")


def _read_script(brief: Brief, facts: Facts) -> None:
    imports_torch = False
    # Not a pipe, which could be read only once.
    if brief.script and os.path.isfile(brief.script):
        text = Path(brief.script).read_bytes()
        facts.script = os.path.basename(brief.script), hashlib.sha256(text).hexdigest()[:8]
        imports_torch = bool(_IMPORTS_TORCH.search(text))
    wants_torch = not brief.is_paddles and (imports_torch or facts.device_kind in ("cuda", "xpu"))
    facts.uses_torch = wants_torch and "torch" in facts.versions
    if wants_torch and imports_torch and not facts.uses_torch:
        facts.problems.append(f"the script imports torch, which {brief.python} does not have")


def _find_devices(brief: Brief, facts: Facts) -> None:
    try:
        if gpus := devices.count_gpus(os.environ, Path("/")):
            facts.device_kind, facts.device_count = "cuda", gpus
            _ask_nvidia_smi(brief, facts)
        elif brief.is_paddles:
            facts.device_count = PaddleDevices(installed_paddle(), brief.python, os.environ).count()
            facts.device_kind = "device" * bool(facts.device_count)
        else:
            # Integrated graphics, which `auto` passes over, are not what a job trains on.
            count = devices.count_workers("auto", os.environ)
            with contextlib.suppress(UsageError):
                if count == devices.count_workers("xpu", os.environ):
                    facts.device_kind, facts.device_count = "xpu", count
    except UsageError as error:
        facts.problems.append(str(error).rstrip("."))


def _ask_nvidia_smi(brief: Brief, facts: Facts) -> None:
    query = ["nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits"]
    output, trouble = run(query, min(devices.NVIDIA_SMI_SECONDS, brief.patience / 4))
    if trouble and not trouble.startswith("cannot be run"):
        facts.problems.append(f"nvidia-smi {trouble}")
    mask = [it.strip() for it in os.environ.get("CUDA_VISIBLE_DEVICES", "GPU-").split(",")]
    uuids = tuple(entry for entry in mask if entry.startswith("GPU-"))
    names, shares = set(), []
    for row in csv.reader(output.splitlines(), skipinitialspace=True):
        if len(row) == 6 and (row[0] in mask or row[1].startswith(uuids)):
            names.add(row[2])
            facts.versions["the NVIDIA driver"] = row[5]
            # Some have "[N/A]".
            with contextlib.suppress(ValueError, ZeroDivisionError):
                shares.append((float(row[4]) / float(row[3]), row[0]))
    facts.device_names = " and ".join(sorted(names))
    facts.fullest_device = min(shares)[::-1] if shares else None
