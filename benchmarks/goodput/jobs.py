"""The jobs that the goodput benchmark compares. Each has two nodes that train, and spares."""

import signal
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.support import processes, services
from benchmarks.support.errors import RunFailedError
from benchmarks.support.job import Job, Node, Worker
from benchmarks.support.launchers import ELASTIC, TORCHRUN_TUNED, Launcher
from benchmarks.support.stamps import Stamp

_NODES = 2
_MESH = "sharding=auto"
# Each time is far shorter than its default, which suits steps of seconds on a real network.
_LIGHTHOUSE_FLAGS = (
    f"--min_replicas={_NODES}",
    "--quorum_tick_ms=10",
    "--join_timeout_ms=10",
    "--heartbeat_timeout_ms=1000",
)
_TORCHRUN_SPARE = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
from torch.distributed.run import main
signal.sigwait([signal.SIGUSR1])
main()
"""
_NO_LAUNCHER = Launcher("python", "python")
# A spare is warm once it uses less of a core than this.
_IDLE_SHARE = 0.05


@dataclass(frozen=True)
class JobConfig:
    """What all the jobs of a comparison share."""

    layers: int
    width: int
    length: int  # tokens in a sample
    kill_every: float  # seconds
    timeout: float  # seconds for a start or a recovery
    elastic_flags: tuple[str, ...] = ()

    def script(self, name: str, *arguments: str) -> list[str]:
        """Returns the path of a worker's script, and its arguments."""
        path = Path(__file__).resolve().with_name(name)
        sizes = [f"--layers={self.layers}", f"--width={self.width}", f"--length={self.length}"]
        return [str(path), *sizes, *arguments]


class TrainingJob(Job):
    """A job that remembers the stamps of its killed nodes too."""

    title: str

    def __init__(self, launcher: Launcher, script: list[str], config: JobConfig) -> None:
        super().__init__(launcher, script, nnodes=str(_NODES), timeout=config.timeout)
        self._script = script
        self._killed: list[Node] = []

    def __exit__(self, *raised: object) -> None:
        if raised[0] is RunFailedError:
            print(self.last_output(), file=sys.stderr)
        super().__exit__()

    def start(self, warm_up_steps: int = 10) -> None:
        """Starts training, and waits for the untimed steps in which torchrun picks its interval."""
        self._add_first_nodes()
        self.wait_for_steps(since=0, count=warm_up_steps)

    def _add_first_nodes(self) -> None:
        for _ in range(_NODES):
            self.add_node()

    def add_warm_spares(self, count: int) -> None:
        """Starts spares, and waits until they have imported their libraries."""
        deadline = time.monotonic() + self._timeout * count
        for _ in range(count):
            self.add_node()
        spares = self.nodes[-count:]

        def cpu_seconds() -> list[float]:
            return [processes.cpu_seconds(processes.tree(node.launcher)) for node in spares]

        while True:
            before = cpu_seconds()
            self.follow_until(time.monotonic() + 1)
            after = cpu_seconds()
            if all(abs(b - a) < _IDLE_SHARE for a, b in zip(before, after, strict=True)):
                return
            if time.monotonic() > deadline:
                raise RunFailedError("the spares did not get warm")

    def victim(self) -> Node:
        """Picks a node that trains. Not the endpoint's host, whose loss torchrun cannot survive."""
        host = self.host()
        return next(node for node in reversed(self._training_nodes()) if node is not host)

    def kill_node(self, node: Node) -> float:
        self._killed.append(node)
        return super().kill_node(node)

    def _training_nodes(self) -> list[Node]:
        """Lists the nodes that have most recently finished a step, oldest first."""
        started = [node for node in self.nodes if node.workers]
        latest = sorted(started, key=lambda node: node.workers[-1].last_step)[-_NODES:]
        return [node for node in started if node in latest]

    def wait_for_steps(self, since: float, count: int = 1) -> list[Worker]:
        """Waits until each worker of a whole group has finished that many steps after `since`."""

        def whole_group() -> list[Worker] | None:
            workers = [node.workers[-1] for node in self._training_nodes()]
            ready = [worker for worker in workers if len(worker.steps_since(since)) >= count]
            return ready if len(ready) == _NODES else None

        return self.wait_for("finished step", whole_group)

    def stamps(self, phase: str) -> list[Stamp]:
        """Lists one phase's stamps from every worker that there has been, in order of time."""
        workers = [worker for node in self.nodes + self._killed for worker in node.workers]
        found = [stamp for worker in workers for stamp in worker.history if stamp.phase == phase]
        return sorted(found, key=lambda stamp: stamp.at)


class ElasticJob(TrainingJob):
    """Our worker under elastic-run."""

    title = ELASTIC.name

    def __init__(self, config: JobConfig, *arguments: str) -> None:
        launcher = replace(ELASTIC, flags=(f"--mesh={_MESH}", *config.elastic_flags))
        super().__init__(launcher, config.script("elastic_worker.py", *arguments), config)


class NoLauncherJob(TrainingJob):
    """Our worker with no launcher, and so with no snapshots."""

    title = "no launcher"

    def __init__(self, config: JobConfig) -> None:
        super().__init__(_NO_LAUNCHER, config.script("elastic_worker.py"), config)

    def add_node(self) -> float:
        rank = str(len(self.nodes))
        return self._start(
            [sys.executable, *self._script],
            RANK=rank,
            # Or the two would be one node, and share memory where ours use gRPC.
            GROUP_RANK=rank,
            WORLD_SIZE=str(_NODES),
            ELASTIC_MESH=_MESH,
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(self._port),
        )


class PeerJob(TrainingJob):
    """A job whose spares wait outside it. SIGUSR1 calls one in at the moment of a kill."""

    def kill_node(self, node: Node) -> float:
        killed_at = super().kill_node(node)
        self.nodes[_NODES - 1].launcher.send_signal(signal.SIGUSR1)
        return killed_at


class TorchrunJob(PeerJob):
    """FSDP2 under tuned torchrun.

    With spares in its rendezvous, torchrun may swap them for members and restart without end.
    """

    title = TORCHRUN_TUNED.name

    def __init__(self, config: JobConfig) -> None:
        script = config.script("torchrun_worker.py", f"--kill-every={config.kill_every}")
        super().__init__(TORCHRUN_TUNED, script, config)

    def add_node(self) -> float:
        if len(self.nodes) < _NODES:
            return super().add_node()
        return self._start([sys.executable, "-c", _TORCHRUN_SPARE, *self._next_node_arguments()])


class TorchftJob(PeerJob):
    """Two replica groups of torchft, with their lighthouse."""

    title = "torchft"

    def __init__(self, config: JobConfig) -> None:
        super().__init__(_NO_LAUNCHER, config.script("torchft_worker.py"), config)

    def _add_first_nodes(self) -> None:
        deadline = time.monotonic() + self._timeout
        lighthouse = services.lighthouse(self.folder, _LIGHTHOUSE_FLAGS, deadline)
        port = self._services.enter_context(lighthouse)
        self._env["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{port}"
        super()._add_first_nodes()
        self.wait_for("built model", lambda: len(self.stamps("loaded")) == _NODES)
        for node in self.nodes:
            node.launcher.send_signal(signal.SIGUSR1)

    def add_node(self) -> float:
        return self._start([sys.executable, *self._script], WORLD_SIZE=str(_NODES))

    def victim(self) -> Node:
        return self.nodes[_NODES - 1]
