"""Runs a job of one-worker nodes on loopback, and follows it through its workers' stamps.

Every moment is a time on the monotonic clock.
"""

import itertools
import math
import os
import selectors
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import psutil

from benchmarks.support import processes, services, stamps
from benchmarks.support.errors import RunFailedError
from benchmarks.support.launchers import Launcher
from benchmarks.support.paths import ROOT

T = TypeVar("T")

_LOG_LINES = 15
_READ_BYTES = 1 << 16


@dataclass
class Worker:
    """What one worker process has reported."""

    pid: int
    world: int
    reached: dict[str, float] = field(default_factory=dict)  # when it first ended each phase
    steps: int = 0
    last_step: float = 0.0
    history: list[stamps.Stamp] = field(default_factory=list)

    def steps_since(self, since: float) -> list[stamps.Stamp]:
        """Lists the stamps of the steps that it finished after that moment."""
        return [stamp for stamp in self.history if stamp.phase == "stepped" and stamp.at > since]


def phase_seconds(start: float, group: list[Worker]) -> tuple[float, ...]:
    """Returns how long a group spent in each of `stamps.PHASES`, counting from `start`."""
    # A phase ends when its slowest rank ends it, since the others wait for that one.
    ends = [max(worker.reached[phase] for worker in group) for phase in stamps.PHASES]
    return tuple(end - begin for begin, end in itertools.pairwise([start, *ends]))


class Node:
    """One launcher process, and the workers that it has started."""

    def __init__(self, name: str, command: list[str], *, env: dict[str, str], cwd: Path) -> None:
        self.name = name
        self.workers: list[Worker] = []  # oldest first
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self._partial_line = b""
        self.output, writer = os.pipe()
        # A session of its own, so that Ctrl-C reaches only the benchmark, which then cleans up.
        self.launcher = psutil.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
            start_new_session=True,
        )
        os.close(writer)

    def read(self) -> None:
        """Reads the output that is ready, and records its stamps."""
        data = os.read(self.output, _READ_BYTES)
        if not data:
            raise RunFailedError(f"{self.name} exited")
        *raw_lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for raw_line in raw_lines:
            line = raw_line.decode(errors="replace")
            found = stamps.parse(line)
            for stamp in found:
                self._record(stamp)
            if not found:
                self.log.append(line)

    def _record(self, stamp: stamps.Stamp) -> None:
        worker = next((w for w in reversed(self.workers) if w.pid == stamp.pid), None)
        if worker is None or stamp.phase == "entered":
            worker = Worker(stamp.pid, stamp.world)
            self.workers.append(worker)
        worker.history.append(stamp)
        worker.reached.setdefault(stamp.phase, stamp.at)
        if stamp.phase == "stepped":
            worker.steps += 1
            worker.last_step = stamp.at


class Job:
    """A job in a scratch folder. Closing it kills all that the benchmark has started, in any job.

    `script` is a path and its arguments, and `timeout` the seconds that any one wait may take.
    No wait goes past `deadline`.
    """

    def __init__(
        self,
        launcher: Launcher,
        script: Sequence[str],
        *,
        nnodes: str,
        timeout: float,
        deadline: float = math.inf,
    ) -> None:
        self.nodes: list[Node] = []  # the live ones, oldest first
        self._launcher = launcher
        self._arguments = [f"--nnodes={nnodes}", *launcher.flags, *script]
        self._timeout = timeout
        self._deadline = deadline
        self._nodes_started = 0
        self._selector = selectors.DefaultSelector()
        self._services = ExitStack()
        self._scratch = tempfile.TemporaryDirectory(prefix="elastic-benchmark-")
        self.folder = Path(self._scratch.name)
        if launcher.backend == "etcd":
            etcd = services.etcd(self.folder, time.monotonic() + timeout)
            self._port = self._services.enter_context(etcd)
        else:
            (self._port,) = services.free_ports(1)
        self._id = f"recovery-{self._port}"
        self._env = _environment(launcher, self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._services.close()
        processes.kill_descendants()
        for node in self.nodes:
            os.close(node.output)
        self._selector.close()
        self._scratch.cleanup()

    def add_node(self) -> float:
        """Starts a launcher, and returns when that was."""
        return self._start([str(self._launcher.path), *self._next_node_arguments()])

    def _next_node_arguments(self) -> list[str]:
        name = f"node-{self._nodes_started + 1}"
        rendezvous = self._launcher.rendezvous_flags(port=self._port, job_id=self._id, node=name)
        return [*self._launcher.module_flags, *rendezvous, *self._arguments]

    def _start(self, command: list[str], **variables: str) -> float:
        self._nodes_started += 1
        name = f"node-{self._nodes_started}"
        started_at = time.monotonic()
        node = Node(name, command, env=self._env | variables, cwd=self.folder)
        self.nodes.append(node)
        self._selector.register(node.output, selectors.EVENT_READ, node)
        return started_at

    def kill_node(self, node: Node) -> float:
        """Kills a launcher and everything under it, and returns when that was."""
        victims = processes.tree(node.launcher)
        killed_at = time.monotonic()
        processes.kill(victims)
        self.nodes.remove(node)
        self._selector.unregister(node.output)
        os.close(node.output)
        return killed_at

    def kill_worker(self, node: Node) -> float:
        """Kills a node's current worker, and returns when that was."""
        victims = [p for p in processes.tree(node.launcher) if p.pid == node.workers[-1].pid]
        if not victims:
            raise RunFailedError(f"{node.name}'s worker died by itself")
        killed_at = time.monotonic()
        processes.kill(victims)
        return killed_at

    def host(self) -> Node:
        """Finds the node that holds the endpoint: the first to bind it, or whoever took it over."""
        if self._launcher.paddle_module:
            return self.nodes[0]  # None does, and any may be spared.
        if self._launcher.backend == "etcd":
            pid = services.elected_pid(self._port, self._id)
            return next(node for node in self.nodes if node.launcher.pid == pid)
        for node in self.nodes:
            if any(processes.listens_on(p, self._port) for p in processes.tree(node.launcher)):
                return node
        raise RunFailedError("no node holds the endpoint")

    def newest_non_host(self) -> Node:
        """Finds the newest node that does not hold the endpoint."""
        host = self.host()
        return next(node for node in reversed(self.nodes) if node is not host)

    def wait_for(self, what: str, check: Callable[[], T | None]) -> T:
        """Reads the nodes' output until `check()` gives something true, and returns that."""
        began = time.monotonic()
        deadline = min(began + self._timeout, self._deadline)
        while not (result := check()):
            if time.monotonic() >= deadline:
                raise RunFailedError(f"no {what} within {deadline - began:.0f} s")
            self._read_output(deadline)
        return result

    def follow_until(self, end: float) -> None:
        """Reads the nodes' output until that moment."""
        while time.monotonic() < end:
            self._read_output(end)

    def _read_output(self, deadline: float) -> None:
        for key, _ in self._selector.select(deadline - time.monotonic()):
            key.data.read()

    def last_output(self) -> str:
        """Returns each live node's last lines, to explain a failure."""
        return "\n".join(f"    {node.name}| {line}" for node in self.nodes for line in node.log)


def _environment(launcher: Launcher, scratch: Path) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    env |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        # All nodes share this machine, and NCCL refuses two ranks on one device.
        "CUDA_VISIBLE_DEVICES": "",
        # torchrun leaves its temporary folders behind.
        "TMPDIR": str(scratch),
        # So each job begins with an empty one.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        **launcher.env,
    }
    # The workers import `benchmarks`, which no wheel installs.
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(ROOT))))
    return env
