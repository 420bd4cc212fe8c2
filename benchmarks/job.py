"""A job of one-worker nodes on loopback, followed through the stamps that its workers print."""

import os
import selectors
import shutil
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import processes
import psutil
import services
import stamps
from launchers import Launcher

T = TypeVar("T")

SAVE_EVERY = 10
# Enough for a checkpoint to exist, so that every recovery has one to load.
STEADY_STEPS = SAVE_EVERY + 5


class Missed(Exception):
    """The job did not get there: its deadline passed, or a launcher exited."""


@dataclass
class Worker:
    pid: int
    world: int
    reached: dict[str, float] = field(default_factory=dict)  # when it first ended each phase
    steps: int = 0
    last_step: float = 0.0
    history: list[stamps.Stamp] = field(default_factory=list)


class Node:
    def __init__(self, name: str, command: list[str], env: dict[str, str], cwd: str) -> None:
        self.name = name
        self.workers: list[Worker] = []  # oldest first
        self.log: deque[str] = deque(maxlen=15)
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
        data = os.read(self.output, 1 << 16)
        if not data:
            raise Missed(f"{self.name} exited")
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in (line.decode(errors="replace") for line in lines):
            for stamp in (found := stamps.parse(line)):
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
    """Closing a job kills every process that the benchmark has started, in any job."""

    def __init__(
        self, launcher: Launcher, script: str | Sequence[str], nnodes: str, deadline: float
    ) -> None:
        """`script` is the text of one that is like the example, or a path and its arguments."""
        self.nodes: list[Node] = []  # the live ones, oldest first
        self._deadline = deadline
        self._started = 0
        self._selector = selectors.DefaultSelector()
        self._scratch = tempfile.TemporaryDirectory(prefix="recovery-")
        self._services = ExitStack()
        self._on_etcd = launcher.backend == "etcd"
        if self._on_etcd:
            etcd = services.etcd(Path(self._scratch.name), time.monotonic() + deadline)
            self._port = self._services.enter_context(etcd)
        else:
            (self._port,) = services.free_ports(1)
        if isinstance(script, str):
            Path(self._scratch.name, "train.py").write_text(script)
            shutil.copy(stamps.PADDLE_MODEL, self._scratch.name)
            script = ["train.py", "--steps=1000000000", f"--save-every={SAVE_EVERY}"]
        self._launcher = launcher
        self._arguments = [f"--nnodes={nnodes}", *launcher.flags, *script]
        self._env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("PET_")},
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            # All nodes share this machine, and NCCL refuses two ranks on one device.
            "CUDA_VISIBLE_DEVICES": "",
            # torchrun leaves its temporary folders behind.
            "TMPDIR": self._scratch.name,
            # So each job begins with an empty one.
            "TORCHINDUCTOR_CACHE_DIR": f"{self._scratch.name}/inductor",
            **launcher.env,
        }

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
        """Start a launcher, and return when that was."""
        return self._start(self._command, {})

    @property
    def _command(self) -> list[str]:
        """Of the next node."""
        meeting = self._launcher.meeting(self._port, f"node-{self._started + 1}")
        return [*self._launcher.words, *meeting, *self._arguments]

    def _start(self, command: list[str], env: dict[str, str]) -> float:
        self._started += 1
        at = time.monotonic()
        node = Node(f"node-{self._started}", command, self._env | env, self._scratch.name)
        self.nodes.append(node)
        self._selector.register(node.output, selectors.EVENT_READ, node)
        return at

    def kill_node(self, node: Node) -> float:
        """Kill a launcher and everything under it, and return when that was."""
        victims = processes.tree(node.launcher)
        at = time.monotonic()
        processes.kill(victims)
        self.nodes.remove(node)
        self._selector.unregister(node.output)
        os.close(node.output)
        return at

    def kill_worker(self, node: Node) -> float:
        victims = [p for p in processes.tree(node.launcher) if p.pid == node.workers[-1].pid]
        if not victims:
            raise Missed(f"{node.name}'s worker died by itself")
        at = time.monotonic()
        processes.kill(victims)
        return at

    def host(self) -> Node:
        """The node that holds the endpoint: the first to bind it, or whoever took it over."""
        if self._launcher.entry:
            return self.nodes[0]  # None does, and any may be spared.
        if self._on_etcd:
            pid = services.elected_pid(self._port, f"recovery-{self._port}")
            return next(node for node in self.nodes if node.launcher.pid == pid)
        for node in self.nodes:
            if any(processes.listens_on(p, self._port) for p in processes.tree(node.launcher)):
                return node
        raise Missed("no node holds the endpoint")

    def guest(self) -> Node:
        """The newest node that does not hold the endpoint."""
        host = self.host()
        return next(node for node in reversed(self.nodes) if node is not host)

    def wait_for(self, what: str, check: Callable[[], T | None]) -> T:
        end = time.monotonic() + self._deadline
        while not (result := check()):
            left = end - time.monotonic()
            if left <= 0:
                raise Missed(f"no {what} within {self._deadline:g} s")
            for key, _ in self._selector.select(left):
                key.data.read()
        return result

    def follow_until(self, end: float) -> None:
        while (left := end - time.monotonic()) > 0:
            for key, _ in self._selector.select(left):
                key.data.read()

    def wait_for_step(self, since: float, min_world: int = 1) -> list[Worker]:
        """The first whole group of workers, started after `since`, to finish a step."""

        def group() -> list[Worker] | None:
            newest = [node.workers[-1] for node in self.nodes if node.workers]
            new = [w for w in newest if w.steps and w.reached["entered"] > since]
            return new if all(w.world == len(new) >= min_world for w in new) else None

        return self.wait_for("finished step", group)

    def wait_until_steady(self) -> None:
        since = time.monotonic()

        def training(worker: Worker) -> bool:
            whole = worker.world == len(self.nodes)
            return whole and worker.steps >= STEADY_STEPS and worker.last_step > since

        self.wait_for(
            "steady training",
            lambda: all(node.workers and training(node.workers[-1]) for node in self.nodes),
        )

    def last_output(self) -> str:
        return "\n".join(f"    {node.name}| {line}" for node in self.nodes for line in node.log)
