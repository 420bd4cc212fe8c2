"""What a node can find out by itself: its versions, devices, memory and health."""

import contextlib
import csv
import hashlib
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from elastic import cgroups, installed
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.concurrency.exits import OutputTail, ProcessExit, run_probe
from elastic.formatting import seconds
from elastic.launcher.errors import UsageError
from elastic.launcher.platform import devices
from elastic.launcher.platform.paddle_devices import PaddleDevices, installed_paddle
from elastic.launcher.preflight.config import CheckConfig
from elastic.net.address import is_loopback
from elastic.net.machine import this_machine
from elastic.net.rpc import AgentAddress, Message
from elastic.snapshot.checkpoint_id import CheckpointId

# MERGED
# A node's test of `--checkpoint-dir`. Its files are hidden, and no job takes them for its own.


_SIZE = 1 << 20


class FolderTest:
    """Methods raise `OSError`."""

    def __init__(self, directory: str, job: str, rank: int) -> None:
        self._directory = directory
        self._rank = rank
        self._mark = 0
        self._prefix = f".elastic-check-{hashlib.sha256(os.fsencode(job)).hexdigest()[:8]}-"
        self._place: StoragePath | None = None

    def write(self, mark: int, leads: bool) -> Message:
        """`mark` is new for each check, so that a file left by an earlier one proves nothing."""
        if not self._directory:
            return {"has_none": True}
        try:
            folder = storage_path(self._directory)
        except CheckpointError as error:
            return {"trouble": str(error).rstrip(".")}
        self._place = folder
        self._mark = int(mark)
        folder.make_folder()
        # As a checkpoint is written: synced, and then renamed.
        self._file_of(self._rank).replace_with(self._content_of(self._rank).ljust(_SIZE))
        return {
            "free": shutil.disk_usage(folder.path).free if folder.is_local else None,
            "newest": self._newest_size(folder) if leads else 0,
        }

    def read(self, ranks: list[int], patience: float) -> list[int]:
        """Those whose files are here. A network filesystem may take a moment to show them."""
        deadline = time.monotonic() + patience
        unseen = set(ranks)
        while True:
            for rank in sorted(unseen):
                expected = self._content_of(rank)
                with contextlib.suppress(OSError):
                    if self._file_of(rank).read(len(expected)) == expected:
                        unseen.remove(rank)
            if not unseen or time.monotonic() > deadline:
                return [rank for rank in ranks if rank not in unseen]
            time.sleep(0.25)

    def sweep(self) -> None:
        """Also what a node that was killed has left."""
        for name in self._place.names() if self._place else ():
            if self._place and name.removeprefix(".").startswith((self._prefix, self._prefix[1:])):
                (self._place / name).remove()

    def remove_own(self) -> None:
        if self._place:
            self._file_of(self._rank).remove()

    def _file_of(self, rank: int) -> StoragePath:
        assert self._place is not None
        return self._place / f"{self._prefix}{self._mark:x}-{rank:d}"

    def _content_of(self, rank: int) -> bytes:
        return f"A test by elastic-run --check: {self._mark:x}-{rank:d}. Delete it.\n".encode()

    @staticmethod
    def _newest_size(folder: StoragePath) -> int:
        # A running job may prune it meanwhile.
        with contextlib.suppress(OSError):
            if folder.is_local and (
                stamps := list(filter(None, map(CheckpointId.parse, folder.names())))
            ):
                newest = folder / max(stamps).name
                return sum((newest / name).size() for name in newest.names())
        return 0


# MERGED
# A node's part in one all-reduce: new processes each time, so that a hung one can be killed.


_RANK = str(Path(__file__).with_name("allreduce_worker.py"))


class AllReduce:
    def __init__(self, brief: CheckConfig, address: str) -> None:
        self._brief = brief
        self._processes: list[subprocess.Popen[bytes]] = []
        # Bound but not listening, which keeps the port from everyone but torch's store.
        six = ":" in address if is_loopback(address) else socket.has_dualstack_ipv6()
        self._reservation = socket.socket(socket.AF_INET6 if six else socket.AF_INET)
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((address if is_loopback(address) else "", 0))
        self.port: int = self._reservation.getsockname()[1]

    def run(
        self, backend: str, name: str, store: Any, port: int, first: int, ranks: int, size: int
    ) -> Message:
        """This node has `ranks` of the `size`, from `first` on. `store` is the first node's."""
        patience = self._brief.patience
        command = [sys.executable if backend == "grpc" else self._brief.python, _RANK]
        command.append(json.dumps([backend, name, store, patience / 2]))
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": store[1], "MASTER_PORT": port}
        shared |= {"LOCAL_WORLD_SIZE": ranks, "PYTHONSAFEPATH": 1, "OMP_NUM_THREADS": 1}
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            outputs: list[OutputTail] = []
            for local_rank in range(ranks):
                own = shared | {"RANK": first + local_rank, "LOCAL_RANK": local_rank}
                outputs.append(output := stack.enter_context(OutputTail()))
                environment = os.environ | {key: str(value) for key, value in own.items()}
                self._processes.append(
                    subprocess.Popen(
                        command, env=environment, stdout=output.sink, stderr=output.sink
                    )
                )
            # Before the task's own limit, so that the next finds these gone.
            deadline = time.monotonic() + 0.9 * patience
            while None in (codes := [it.poll() for it in self._processes]) and not any(codes):
                if time.monotonic() > deadline:
                    return {"trouble": f"it did not finish in {seconds(0.9 * patience)}"}
                time.sleep(0.02)
            telling = next((place for place, code in enumerate(codes) if code), 0)
            return _answer(ProcessExit(codes[telling] or 0, outputs[telling].text()))

    def close(self) -> None:
        while self._processes:
            (process := self._processes.pop()).kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)


def _answer(ending: ProcessExit) -> Message:
    for line in reversed(ending.output.splitlines()):
        with contextlib.suppress(ValueError):
            if line.startswith(('{"speed"', '{"trouble"')):
                return dict(json.loads(line))
    return {"trouble": f"a worker {ending.summary()}"}


_IMPORTS_TORCH = re.compile(rb"^[ \t]*(from|import) +(\w+, *)*torch\b", re.MULTILINE)
_GPU_FIELDS = "index,uuid,name,memory.total,memory.free,driver_version"


@dataclass
class NodeInventory:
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


def survey(brief: CheckConfig, contact: AgentAddress, port: int) -> NodeInventory:
    spare = cgroups.spare_memory()
    spec = brief.spec
    memory = spare if math.isfinite(spare) else None
    facts = NodeInventory(contact, port, this_machine(), brief.node_rank, brief.workers, memory)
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


def _find_versions(brief: CheckConfig, facts: NodeInventory) -> None:
    facts.versions |= installed.find_versions("elastic-run")
    # The workers' Python need not be ours.
    output, trouble = run([brief.python, installed.__file__], brief.patience / 2)
    try:
        facts.versions |= json.loads(output.strip().rpartition("\n")[2])
    except ValueError:
        facts.problems.append(f"{brief.python} {trouble or 'did not list its packages'}")


def _read_script(brief: CheckConfig, facts: NodeInventory) -> None:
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


def _find_devices(brief: CheckConfig, facts: NodeInventory) -> None:
    try:
        if gpus := devices.count_gpus(os.environ, Path("/")):
            facts.device_kind = "cuda"
            facts.device_count = gpus
            _ask_nvidia_smi(brief, facts)
        elif brief.is_paddles:
            facts.device_count = PaddleDevices(installed_paddle(), brief.python, os.environ).count()
            facts.device_kind = "device" * bool(facts.device_count)
        else:
            # Integrated graphics, which `auto` passes over, are not what a job trains on.
            count = devices.count_workers("auto", os.environ)
            with contextlib.suppress(UsageError):
                if count == devices.count_workers("xpu", os.environ):
                    facts.device_kind = "xpu"
                    facts.device_count = count
    except UsageError as error:
        facts.problems.append(str(error).rstrip("."))


def _ask_nvidia_smi(brief: CheckConfig, facts: NodeInventory) -> None:
    query = ["nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits"]
    output, trouble = run(query, min(devices.NVIDIA_SMI_SECONDS, brief.patience / 4))
    if trouble and not trouble.startswith("cannot be run"):
        facts.problems.append(f"nvidia-smi {trouble}")
    mask = [it.strip() for it in os.environ.get("CUDA_VISIBLE_DEVICES", "GPU-").split(",")]
    uuids = tuple(entry for entry in mask if entry.startswith("GPU-"))
    names = set()
    shares = []
    for row in csv.reader(output.splitlines(), skipinitialspace=True):
        if len(row) == 6 and (row[0] in mask or row[1].startswith(uuids)):
            names.add(row[2])
            facts.versions["the NVIDIA driver"] = row[5]
            # Some have "[N/A]".
            with contextlib.suppress(ValueError, ZeroDivisionError):
                shares.append((float(row[4]) / float(row[3]), row[0]))
    facts.device_names = " and ".join(sorted(names))
    facts.fullest_device = min(shares)[::-1] if shares else None
