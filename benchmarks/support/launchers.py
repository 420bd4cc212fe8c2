"""The launchers under comparison, and how each is tuned."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.support.paths import PROGRAMS


@dataclass(frozen=True)
class Launcher:
    """A launcher with its settings."""

    name: str
    program: str
    flags: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    # Whether the job goes on after the loss of the node that hosts its rendezvous.
    survives_host: bool = False
    backend: str = "c10d"
    framework: str = "torch"
    # For Paddle's launcher only: the module that `program` runs.
    paddle_module: str | None = None

    @property
    def path(self) -> Path:
        return PROGRAMS / self.program

    @property
    def module_flags(self) -> list[str]:
        return ["-m", self.paddle_module] if self.paddle_module else []

    def rendezvous_flags(self, *, port: int, job_id: str, node: str) -> list[str]:
        """Returns the flags that bring a node to the job whose endpoint has this port."""
        if self.paddle_module:
            return [
                "--nproc_per_node=1",
                "--max_restart=1000",
                f"--master=etcd://127.0.0.1:{port}",
                f"--job_id={job_id}",
                "--host=127.0.0.1",
                # It shows a worker's output by reading its file, so nodes cannot share a folder.
                f"--log_dir={node}",
            ]
        return [
            "--nproc-per-node=1",
            "--max-restarts=1000",
            f"--rdzv-backend={self.backend}",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            f"--rdzv-id={job_id}",
            "--local-addr=127.0.0.1",
        ]


ELASTIC = Launcher("elastic-run", "elastic-run", survives_host=True)
ELASTIC_ETCD = replace(ELASTIC, name="elastic-run-etcd", backend="etcd")
ELASTIC_PADDLE = replace(
    ELASTIC,
    name="elastic-run-paddle",
    # One node's worker may be killed time after time.
    flags=("--rdzv-conf=set_aside_after=0",),
    framework="paddle",
)

TORCHRUN_DEFAULT = Launcher("torchrun-default", "torchrun")
TORCHRUN_NO_FORK = Launcher(
    "torchrun-no-fork",
    "torchrun",
    # One second is the least that torchrun accepts for either time. With two attempts it sees a
    # dead node sooner, but then fails to take in new ones.
    flags=("--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3",),
    # Without this, restarted workers can read the previous round's addresses from the store.
    env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
)
TORCHRUN_TUNED = replace(
    TORCHRUN_NO_FORK,
    name="torchrun-tuned",
    # Workers forked from the agent find torch already imported.
    flags=(*TORCHRUN_NO_FORK.flags, "--run-path", "--start-method=fork"),
)

# Paddle restarts workers only with etcd. Its client needs a protobuf that nothing else here takes.
PADDLE_PACKAGES = Path(sys.prefix) / "paddle-launch"
NO_PADDLE_PACKAGES = "Paddle's launcher needs the packages that `make paddle-launch` installs."
PADDLE_DEFAULT = Launcher(
    "paddle-launch-default",
    "python",
    # A failure wipes the list of nodes, and each comes back within 5 s. With less, the job ends.
    flags=("--elastic_level=1", "--elastic_timeout=6"),
    # It takes an empty CUDA_VISIBLE_DEVICES for one GPU, and would not choose gloo.
    env={"PYTHONPATH": str(PADDLE_PACKAGES), "PADDLE_DISTRI_BACKEND": "gloo"},
    backend="etcd",
    framework="paddle",
    paddle_module="paddle.distributed.launch",
)
PADDLE_TUNED = replace(
    PADDLE_DEFAULT, name="paddle-launch-tuned", paddle_module="benchmarks.support.paddle_launch"
)

LAUNCHERS = {
    launcher.name: launcher
    for launcher in (
        ELASTIC,
        ELASTIC_ETCD,
        TORCHRUN_TUNED,
        TORCHRUN_NO_FORK,
        TORCHRUN_DEFAULT,
        ELASTIC_PADDLE,
        PADDLE_TUNED,
        PADDLE_DEFAULT,
    )
}
# For each framework, the two launchers whose times a target compares.
OURS = {"torch": ELASTIC, "paddle": ELASTIC_PADDLE}
PEERS = {"torch": TORCHRUN_TUNED, "paddle": PADDLE_TUNED}
