"""The contestants of `goodput.py`, each as a job of two nodes that train, and of spares."""

import signal
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import processes
import services
from job import Job, Missed, Node, Worker
from launchers import ELASTIC, TUNED, Launcher
from stamps import Stamp

HERE = Path(__file__).resolve().parent
NODES = 2
MESH = "sharding=auto"
# Each is far shorter than its default, which suits steps of seconds on a real network.
LIGHTHOUSE_FLAGS = (
    f"--min_replicas={NODES}",
    "--quorum_tick_ms=10",
    "--join_timeout_ms=10",
    "--heartbeat_timeout_ms=1000",
)
_WAITING_TORCHRUN = """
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
class Setting:
    layers: int
    width: int
    length: int
    kill_every: float
    deadline: float
    # For elastic-run.
    flags: tuple[str, ...] = ()

    def script(self, name: str, *arguments: str) -> list[str]:
        sizes = f"--layers={self.layers}", f"--width={self.width}", f"--length={self.length}"
        return [str(HERE / f"goodput_{name}.py"), *sizes, *arguments]


class Training(Job):
    title: str
    # Steps that are not timed. torchrun's worker chooses its interval in them.
    warm_up = 10

    def __init__(self, launcher: Launcher, script: list[str], setting: Setting) -> None:
        super().__init__(launcher, script, str(NODES), setting.deadline)
        self._killed: list[Node] = []

    def __exit__(self, *raised: object) -> None:
        if raised[0] is Missed:
            print(self.last_output(), file=sys.stderr)
        super().__exit__()

    def begin(self) -> None:
        self.add_first_nodes()
        self.wait_for_steps(0, self.warm_up)

    def add_first_nodes(self) -> None:
        for _ in range(NODES):
            self.add_node()

    def warm_spares(self, count: int) -> None:
        end = time.monotonic() + self._deadline * count
        for _ in range(count):
            self.add_node()

        def used() -> list[float]:
            spares = self.nodes[len(self.nodes) - count :]
            return [processes.cpu_seconds(processes.tree(node.launcher)) for node in spares]

        while True:
            before = used()
            self.follow_until(time.monotonic() + 1)
            if all(abs(b - a) < _IDLE_SHARE for a, b in zip(before, used(), strict=True)):
                return
            if time.monotonic() > end:
                raise Missed("the spares did not get warm")

    def victim(self) -> Node:
        """One that trains. Not the endpoint's host, whose loss torchrun cannot survive."""
        host = self.host()
        return next(node for node in reversed(self.trainers()) if node is not host)

    def kill_node(self, node: Node) -> float:
        self._killed.append(node)
        return super().kill_node(node)

    def trainers(self) -> list[Node]:
        """Those that have last finished a step, oldest first."""
        started = [node for node in self.nodes if node.workers]
        latest = sorted(started, key=lambda node: node.workers[-1].last_step)[-NODES:]
        return [node for node in started if node in latest]

    def wait_for_steps(self, since: float, count: int = 1) -> list[Worker]:
        """Until each worker of a whole group has finished that many after `since`."""

        def group() -> list[Worker] | None:
            workers = [node.workers[-1] for node in self.trainers()]
            ready = [worker for worker in workers if len(steps_of(worker, since)) >= count]
            return ready if len(ready) == NODES else None

        return self.wait_for("finished step", group)

    def stamps(self, phase: str) -> list[Stamp]:
        """Of every worker that there has been, in order."""
        workers = [worker for node in self.nodes + self._killed for worker in node.workers]
        found = [stamp for worker in workers for stamp in worker.history if stamp.phase == phase]
        return sorted(found, key=lambda stamp: stamp.at)


class Ours(Training):
    title = ELASTIC.name

    def __init__(self, setting: Setting, *arguments: str) -> None:
        launcher = replace(ELASTIC, flags=(f"--mesh={MESH}", *setting.flags))
        super().__init__(launcher, setting.script("elastic", *arguments), setting)


class Bare(Training):
    """Our worker with no launcher, and so with no snapshots."""

    title = "no launcher"

    def __init__(self, setting: Setting) -> None:
        self._script = setting.script("elastic")
        super().__init__(_NO_LAUNCHER, self._script, setting)

    def add_node(self) -> float:
        env = {"RANK": str(len(self.nodes)), "WORLD_SIZE": str(NODES), "ELASTIC_MESH": MESH}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._port)}
        # Or the two would be one node, and share memory where ours use gRPC.
        env["GROUP_RANK"] = env["RANK"]
        return self._start([sys.executable, *self._script], env)


class Peer(Training):
    """Its spares wait outside the job, and SIGUSR1 calls one in at the moment of a kill."""

    def kill_node(self, node: Node) -> float:
        at = super().kill_node(node)
        self.nodes[NODES - 1].launcher.send_signal(signal.SIGUSR1)
        return at


class Torchrun(Peer):
    """With spares in its rendezvous, it may swap them for members and restart without end."""

    title = TUNED.name

    def __init__(self, setting: Setting) -> None:
        script = setting.script("torchrun", f"--kill-every={setting.kill_every}")
        super().__init__(TUNED, script, setting)
        # --run-path leaves the script's folder out.
        self._env["PYTHONPATH"] = ":".join(filter(None, (str(HERE), self._env.get("PYTHONPATH"))))

    def add_node(self) -> float:
        if len(self.nodes) < NODES:
            return super().add_node()
        return self._start([sys.executable, "-c", _WAITING_TORCHRUN, *self._command[1:]], {})


class Torchft(Peer):
    title = "torchft"

    def __init__(self, setting: Setting) -> None:
        self._script = setting.script("torchft")
        super().__init__(_NO_LAUNCHER, self._script, setting)

    def add_first_nodes(self) -> None:
        end = time.monotonic() + self._deadline
        lighthouse = services.lighthouse(Path(self._scratch.name), LIGHTHOUSE_FLAGS, end)
        port = self._services.enter_context(lighthouse)
        self._env |= {"TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{port}", "WORLD_SIZE": str(NODES)}
        super().add_first_nodes()
        self.wait_for("built model", lambda: len(self.stamps("loaded")) == NODES)
        for node in self.nodes:
            node.launcher.send_signal(signal.SIGUSR1)

    def add_node(self) -> float:
        return self._start([sys.executable, *self._script], {})

    def victim(self) -> Node:
        return self.nodes[NODES - 1]


def steps_of(worker: Worker, since: float) -> list[Stamp]:
    return [stamp for stamp in worker.history if stamp.phase == "stepped" and stamp.at > since]
