"""A node's own part in the tests: its inventory, `--checkpoint-dir`, and an all-reduce."""

import contextlib
import csv
import hashlib
import json
import logging
import math
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from elastic import cgroups, installed
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.storage import directory
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.checkpoint.writer import write_checkpoint
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.concurrency.exits import OutputTail, ProcessExit, run_probe
from elastic.formatting import seconds
from elastic.launcher.errors import UsageError
from elastic.launcher.platform import devices
from elastic.launcher.platform.paddle_devices import PaddleDevices, installed_paddle
from elastic.launcher.preflight.config import CheckConfig
from elastic.net.address import AgentAddress, is_loopback
from elastic.net.machine import this_machine
from elastic.net.rpc import Message
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir

_log = logging.getLogger(__name__)

_IMPORTS_TORCH = re.compile(rb"^[ \t]*(from|import) +(\w+, *)*torch\b", re.MULTILINE)
_GPU_FIELDS = ("index", "uuid", "name", "memory.total", "memory.free", "driver_version")
# Of a GPU's memory. With less free, something else is running there.
_BUSY = 0.5
_TEST_FILE_BYTES = 1 << 20
_ALL_REDUCE_WORKER = str(Path(__file__).with_name("allreduce_worker.py"))


@dataclass
class NodeInventory:
    """What a node has found out about itself."""

    server: AgentAddress
    # Reserved for a framework's store.
    store_port: int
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
    fullest_gpu: str = ""
    free_share: float = 1.0
    uses_torch: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    # By their flags: what all nodes must agree on.
    settings: dict[str, str] = field(default_factory=dict)
    # Its name and digest.
    script: tuple[str, str] | None = None
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        # JSON makes it a list.
        self.server = AgentAddress(*self.server)

    @property
    def has_busy_gpu(self) -> bool:
        return self.free_share < _BUSY


def survey(config: CheckConfig, server: AgentAddress, store_port: int) -> NodeInventory:
    """Finds this node's memory, devices, versions, script and health."""
    spare = cgroups.spare_memory()
    spec = config.spec
    node = NodeInventory(
        server,
        store_port,
        machine=this_machine(),
        node_rank=config.node_rank,
        workers=config.workers,
        memory=spare if math.isfinite(spare) else None,
    )
    node.settings = {
        "--nnodes": str(spec.size),
        "--mesh": spec.mesh,
        "--max-restarts": str(spec.max_restarts),
        "--grow-interval": f"{spec.grow_interval:g}".replace("inf", "never"),
        **{
            f"--rdzv-conf {name}": f"{getattr(spec, name):g}"
            for name in ("last_call_timeout", "grace_period", "healthy_period", "set_aside_after")
        },
    }
    if config.problem:
        node.problems.append(config.problem.rstrip("."))
    else:
        _find_devices(config, node)
    _find_versions(config, node)
    _read_script(config, node)
    if config.health_command:
        _, failure = _run(config.health_command, config.health_timeout)
        if failure:
            node.problems.append(f"its --health-command {failure}")
    return node


def _run(command: Sequence[str], timeout: float) -> tuple[str, str]:
    """Returns a command's standard output, and how it failed if it did."""
    try:
        output, ending = run_probe(command, timeout)
    except OSError as error:
        return "", f"cannot be run ({error.strerror})"
    except subprocess.TimeoutExpired:
        return "", f"did not finish in {seconds(timeout)}"
    return output, ending.summary() if ending.code else ""


def _find_versions(config: CheckConfig, node: NodeInventory) -> None:
    node.versions |= installed.find_versions("elastic-run")
    # The workers' Python need not be ours.
    output, failure = _run([config.python, installed.__file__], config.task_timeout / 2)
    try:
        node.versions |= json.loads(output.strip().rpartition("\n")[2])
    except ValueError:
        node.problems.append(f"{config.python} {failure or 'did not list its packages'}")


def _read_script(config: CheckConfig, node: NodeInventory) -> None:
    imports_torch = False
    # Not a pipe, which could be read only once.
    if config.script and os.path.isfile(config.script):
        text = Path(config.script).read_bytes()
        node.script = os.path.basename(config.script), hashlib.sha256(text).hexdigest()[:8]
        imports_torch = bool(_IMPORTS_TORCH.search(text))
    wants_torch = not config.uses_paddle and (imports_torch or node.device_kind in ("cuda", "xpu"))
    node.uses_torch = wants_torch and "torch" in node.versions
    if wants_torch and imports_torch and not node.uses_torch:
        node.problems.append(f"the script imports torch, which {config.python} does not have")


def _find_devices(config: CheckConfig, node: NodeInventory) -> None:
    try:
        gpus = devices.count_gpus(os.environ, Path("/"))
        if gpus:
            node.device_kind = "cuda"
            node.device_count = gpus
            _ask_nvidia_smi(config, node)
        elif config.uses_paddle:
            node.device_count = PaddleDevices(installed_paddle(), config.python, os.environ).count()
            node.device_kind = "device" if node.device_count else ""
        else:
            # Integrated graphics, which `auto` passes over, are not what a job trains on.
            count = devices.count_workers("auto", os.environ)
            with contextlib.suppress(UsageError):
                if count == devices.count_workers("xpu", os.environ):
                    node.device_kind = "xpu"
                    node.device_count = count
    except UsageError as error:
        node.problems.append(str(error).rstrip("."))


def _ask_nvidia_smi(config: CheckConfig, node: NodeInventory) -> None:
    query = ["nvidia-smi", f"--query-gpu={','.join(_GPU_FIELDS)}", "--format=csv,noheader,nounits"]
    output, failure = _run(query, min(devices.NVIDIA_SMI_SECONDS, config.task_timeout / 4))
    if failure and not failure.startswith("cannot be run"):
        node.problems.append(f"nvidia-smi {failure}")
    mask = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "GPU-").split(",")]
    uuids = tuple(entry for entry in mask if entry.startswith("GPU-"))
    names = set()
    shares = []
    for gpu in csv.DictReader(output.splitlines(), _GPU_FIELDS, skipinitialspace=True):
        if gpu["driver_version"] and (gpu["index"] in mask or gpu["uuid"].startswith(uuids)):
            names.add(gpu["name"])
            node.versions["the NVIDIA driver"] = gpu["driver_version"]
            # Some have "[N/A]".
            with contextlib.suppress(ValueError, ZeroDivisionError):
                shares.append(
                    (float(gpu["memory.free"]) / float(gpu["memory.total"]), gpu["index"])
                )
    node.device_names = " and ".join(sorted(names))
    node.free_share, node.fullest_gpu = min(shares, default=(1.0, ""))


class FolderTest:
    """Tests `--checkpoint-dir` with hidden files, which no job takes for its own."""

    def __init__(self, config: CheckConfig, job: str, rank: int) -> None:
        self._config = config
        self._rank = rank
        self._prefix = f".elastic-check-{hashlib.sha256(os.fsencode(job)).hexdigest()[:8]}-"
        self._nonce = 0
        self._folder: StoragePath | None = None

    def write(self, nonce: int, is_first: bool) -> Message:
        """Writes this node's file. The nonce keeps an earlier check's from proving anything."""
        if not self._config.directory:
            return {"has_none": True}
        try:
            folder = storage_path(self._config.directory)
        except CheckpointError as error:
            return {"failure": str(error).rstrip(".")}
        self._folder = folder
        self._nonce = int(nonce)
        folder.make_folder()
        self._file_of(self._rank).replace_with(self._text_of(self._rank).ljust(_TEST_FILE_BYTES))
        try:
            self._save_and_prune(CheckpointDir(self._config.directory))
        except CheckpointError as error:
            return {"failure": str(error).rstrip(".")}
        # A mounted bucket may report no size at all.
        usage = shutil.disk_usage(folder.path) if folder.is_local else None
        return {
            "free": usage.free if usage and usage.total else None,
            "newest": _newest_checkpoint_size(folder) if is_first and folder.is_local else 0,
        }

    def read(self, ranks: list[int]) -> Message:
        """Looks for those ranks' files, which a network filesystem may take a moment to show."""
        seen: set[int] = set()

        def has_seen_all() -> bool:
            for rank in set(ranks) - seen:
                expected = self._text_of(rank)
                with contextlib.suppress(OSError):
                    if self._file_of(rank).read(len(expected)) == expected:
                        seen.add(rank)
            return len(seen) == len(ranks)

        wait_until(has_seen_all, self._config.connect_timeout, Backoff(first=0.25, longest=0.25))
        return {"seen": sorted(seen)}

    def sweep(self) -> Message:
        """Removes every node's file, and what a node that was killed has left."""
        assert self._folder is not None
        for name in self._folder.names():
            if name.removeprefix(".").startswith((self._prefix, self._prefix[1:])):
                (self._folder / name).remove()
        return {}

    def remove_own(self) -> None:
        try:
            if self._folder:
                self._file_of(self._rank).remove()
        except OSError as error:
            _log.debug("cannot remove the test's file: %s", error)

    def _save_and_prune(self, folder: CheckpointDir) -> None:
        """Does what the job will do there, with the job's own code."""
        folder.check_writable()
        checkpoint = folder.root / f"{self._file_of(self._rank).name}-checkpoint"
        write_checkpoint({"test": np.zeros(1)}, checkpoint)
        is_whole = directory.looks_whole(checkpoint)
        directory.remove(checkpoint)
        if not is_whole:
            raise CheckpointError(f"a checkpoint in {folder.root} cannot be read back")

    def _file_of(self, rank: int) -> StoragePath:
        assert self._folder is not None
        return self._folder / f"{self._prefix}{self._nonce:x}-{rank:d}"

    def _text_of(self, rank: int) -> bytes:
        return f"A test by elastic-run --check: {self._nonce:x}-{rank:d}. Delete it.\n".encode()


def _newest_checkpoint_size(folder: StoragePath) -> int:
    # A running job may prune it meanwhile.
    with contextlib.suppress(OSError):
        checkpoints = list(filter(None, map(CheckpointId.parse, folder.names())))
        if checkpoints:
            newest = folder / max(checkpoints).name
            return sum((newest / name).size() for name in newest.names())
    return 0


class AllReduceTest:
    """Runs this node's ranks of an all-reduce, in new processes so that they can be killed."""

    def __init__(self, config: CheckConfig, address: str) -> None:
        self._config = config
        self._processes: list[subprocess.Popen[bytes]] = []
        # Bound but not listening, which keeps the port from everyone but torch's store.
        is_ipv6 = ":" in address if is_loopback(address) else socket.has_dualstack_ipv6()
        self._reservation = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((address if is_loopback(address) else "", 0))
        self.store_port: int = self._reservation.getsockname()[1]

    def run(
        self,
        *,
        backend: str,
        name: str,
        store: AgentAddress,
        port: int,
        ranks: list[int],
        size: int,
    ) -> Message:
        """Runs `ranks` of the `size`. The group's first node has `store`, and `port` for torch."""
        python = sys.executable if backend == "grpc" else self._config.python
        arguments = json.dumps([backend, name, store, self._config.task_timeout / 2])
        command = [python, _ALL_REDUCE_WORKER, arguments]
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": store[1], "MASTER_PORT": port}
        shared |= {"LOCAL_WORLD_SIZE": len(ranks), "PYTHONSAFEPATH": 1, "OMP_NUM_THREADS": 1}
        outputs = []
        # Before the task's own limit, so that the next finds these gone.
        timeout = 0.9 * self._config.task_timeout
        with contextlib.closing(self):
            for local_rank, rank in enumerate(ranks):
                own = shared | {"RANK": rank, "LOCAL_RANK": local_rank}
                env = os.environ | {key: str(value) for key, value in own.items()}
                with OutputTail() as tail:
                    process = subprocess.Popen(command, env=env, stdout=tail.sink, stderr=tail.sink)
                self._processes.append(process)
                outputs.append(tail)
            has_ended = wait_until(self._has_ended, timeout)
            codes = [process.returncode or 0 for process in self._processes]
        if not has_ended:
            return {"failure": f"it did not finish in {seconds(timeout)}"}
        culprit = next((index for index, code in enumerate(codes) if code), 0)
        return _parse_answer(ProcessExit(codes[culprit], outputs[culprit].text()))

    def close(self) -> None:
        """Kills the processes."""
        while self._processes:
            process = self._processes.pop()
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)

    def _has_ended(self) -> bool:
        codes = [process.poll() for process in self._processes]
        return any(codes) or None not in codes


def _parse_answer(ending: ProcessExit) -> Message:
    for line in reversed(ending.output.splitlines()):
        # A library may have printed into the middle of it.
        with contextlib.suppress(ValueError):
            if line.startswith(('{"speed"', '{"failure"')):
                return dict(json.loads(line))
    return {"failure": f"a worker {ending.summary()}"}
