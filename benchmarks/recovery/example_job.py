"""Jobs that run examples/ddp.py or paddle_ddp.py, with a stamp added after each phase."""

import shutil
import time

from benchmarks.support.job import Job, Worker
from benchmarks.support.launchers import Launcher
from benchmarks.support.paths import EXAMPLES

_SAVE_EVERY = 10
# Enough for a checkpoint to exist, so that every recovery has one to load.
_STEADY_STEPS = _SAVE_EVERY + 5

_SCRIPTS = {"torch": EXAMPLES / "ddp.py", "paddle": EXAMPLES / "paddle_ddp.py"}
_WORLD_SIZE_VARIABLES = {"torch": "WORLD_SIZE", "paddle": "PADDLE_TRAINERS_NUM"}
# Each stamp goes in front of the line of the example that starts like this.
_ANCHORS = {
    "entered": "import argparse",
    "imported": "GLOBAL_BATCH =",
    "connected": "train(args",
    "loaded": "for step in range(",
    "stepped": "if step % args.log_every",
}
_DDP_MODEL = "DistributedDataParallel(model.to(device))"
_IMPORTS = "import os, time\n"


class ExampleJob(Job):
    """A job whose script is given as text, and takes the examples' flags."""

    def __init__(self, launcher: Launcher, source: str, *, nnodes: str, timeout: float) -> None:
        script = ["train.py", "--steps=1000000000", f"--save-every={_SAVE_EVERY}"]
        super().__init__(launcher, script, nnodes=nnodes, timeout=timeout)
        (self.folder / "train.py").write_text(source)
        shutil.copy(EXAMPLES / "paddle_llama_model.py", self.folder)

    def add_nodes(self, count: int) -> float:
        """Starts that many launchers, and returns when it started the first."""
        started_at = time.monotonic()
        for _ in range(count):
            self.add_node()
        return started_at

    def wait_for_step(self, since: float, min_world: int) -> list[Worker]:
        """Waits for the first whole group of workers, started after `since`, to finish a step."""

        def whole_group() -> list[Worker] | None:
            newest = [node.workers[-1] for node in self.nodes if node.workers]
            group = [w for w in newest if w.steps and w.reached["entered"] > since]
            is_whole = len(group) >= min_world and all(w.world == len(group) for w in group)
            return group if is_whole else None

        return self.wait_for("finished step", whole_group)

    def wait_until_steady(self) -> None:
        """Waits until all nodes train together, and have saved a checkpoint."""
        since = time.monotonic()

        def is_steady(worker: Worker) -> bool:
            has_all_nodes = worker.world == len(self.nodes)
            return has_all_nodes and worker.steps >= _STEADY_STEPS and worker.last_step > since

        self.wait_for(
            "steady training",
            lambda: all(node.workers and is_steady(node.workers[-1]) for node in self.nodes),
        )


def training_script(framework: str = "torch") -> str:
    """Returns the example with its stamps. It is derived so that the two cannot drift apart."""
    example = _SCRIPTS[framework]
    lines = example.read_text().splitlines(keepends=True)
    for phase, anchor in _ANCHORS.items():
        found = [i for i, line in enumerate(lines) if line.lstrip().startswith(anchor)]
        if len(found) != 1:
            raise SystemExit(f"{example} needs one line that starts with {anchor!r}, for {phase!r}")
        indent = lines[found[0]].partition(anchor)[0]
        lines.insert(found[0], indent + _stamp_statement(phase, framework))
    return _IMPORTS + "".join(lines)


def compiled_script() -> str:
    """Returns torch's training script with its model under `torch.compile`."""
    script = training_script()
    if script.count(_DDP_MODEL) != 1:
        raise SystemExit(f"{_SCRIPTS['torch']} needs one {_DDP_MODEL}, for torch.compile to wrap")
    return script.replace(_DDP_MODEL, f"torch.compile({_DDP_MODEL})")


def idle_script() -> str:
    """Returns a script that imports torch and then sleeps."""
    stamp = _stamp_statement("imported", "torch")
    return f"{_IMPORTS}import signal\nimport torch\n{stamp}signal.pause()\n"


def _stamp_statement(phase: str, framework: str) -> str:
    world = f"os.environ[{_WORLD_SIZE_VARIABLES[framework]!r}]"
    fields = "pid={os.getpid()} world={" + world + "} at={time.monotonic():.6f};"
    return f'print(f"@stamp {phase} {fields}", flush=True)\n'
