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

    @property
    def path(self) -> Path:
        return Path(sys.executable).parent / self.program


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

LAUNCHERS = {
    launcher.name: launcher for launcher in (ELASTIC, ELASTIC_ETCD, TUNED, NO_FORK, DEFAULT)
}
