"""The launchers under comparison, and their settings."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class Launcher:
    name: str
    program: str
    flags: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    survives_host: bool = False
    backend: str = "c10d"
    framework: str = "torch"
    # Of Paddle's launcher, for `program` to run.
    entry: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return Path(sys.executable).parent / self.program

    @property
    def words(self) -> list[str]:
        return [str(self.path), *self.entry]

    def meeting(self, port: int, node: str) -> list[str]:
        """The flags that bring a node to the job whose endpoint has this port."""
        if self.entry:
            where = [f"--master=etcd://127.0.0.1:{port}", f"--job_id=recovery-{port}"]
            # It shows a worker's output by reading its file, so nodes cannot share a folder.
            own = ["--host=127.0.0.1", f"--log_dir={node}"]
            return ["--nproc_per_node=1", "--max_restart=1000", *where, *own]
        return [
            "--nproc-per-node=1",
            "--max-restarts=1000",
            f"--rdzv-backend={self.backend}",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            f"--rdzv-id=recovery-{port}",
            "--local-addr=127.0.0.1",
        ]


ELASTIC = Launcher("elastic-run", "elastic-run", survives_host=True)
ELASTIC_ETCD = replace(ELASTIC, name="elastic-run-etcd", backend="etcd")
DEFAULT = Launcher("torchrun-default", "torchrun")
NO_FORK = Launcher(
    "torchrun-no-fork",
    "torchrun",
    # One second is the least that torchrun accepts for either time. With two attempts it sees a
    # dead node sooner, but then fails to take in new ones.
    flags=("--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3",),
    # Without this, restarted workers can read the previous round's addresses from the store.
    env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
)
# Workers forked from the agent find torch already imported.
TUNED = replace(
    NO_FORK, name="torchrun-tuned", flags=(*NO_FORK.flags, "--run-path", "--start-method=fork")
)

ELASTIC_PADDLE = replace(
    ELASTIC,
    name="elastic-run-paddle",
    # One node's worker may be killed time after time.
    flags=("--rdzv-conf=set_aside_after=0",),
    framework="paddle",
)
# Paddle restarts workers only with etcd. Its client needs a protobuf that nothing else here takes.
PADDLE_PACKAGES = Path(sys.prefix) / "paddle-launch"
PADDLE_DEFAULT = Launcher(
    "paddle-launch-default",
    "python",
    # A failure wipes the list of nodes, and each comes back within 5 s. With less, the job ends.
    flags=("--elastic_level=1", "--elastic_timeout=6"),
    # It takes an empty CUDA_VISIBLE_DEVICES for one GPU, and would not choose gloo.
    env={"PYTHONPATH": str(PADDLE_PACKAGES), "PADDLE_DISTRI_BACKEND": "gloo"},
    backend="etcd",
    framework="paddle",
    entry=("-m", "paddle.distributed.launch"),
)
PADDLE = replace(
    PADDLE_DEFAULT,
    name="paddle-launch-tuned",
    entry=(str(Path(__file__).resolve().with_name("paddle_launch.py")),),
)
NO_PADDLE_PACKAGES = "Paddle's launcher needs the packages that `make paddle-launch` installs."

LAUNCHERS = {
    launcher.name: launcher
    for launcher in (
        *(ELASTIC, ELASTIC_ETCD, TUNED, NO_FORK, DEFAULT),
        *(ELASTIC_PADDLE, PADDLE, PADDLE_DEFAULT),
    )
}
# What the others of each framework are measured against.
PEERS = {"torch": TUNED, "paddle": PADDLE}
# Paddle's launcher is spared its wait for more nodes only while the job has its most.
NNODES = {"torch": (2, 4), "paddle": (2, 3)}
