"""Train llama.py on three nodes, kill one, add two, and compare with an undisturbed run."""

import argparse
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

STEPS = 500
KILL_AT = 80
ADD_AT = 120
ELASTIC_RUN = Path(sys.executable).with_name("elastic-run")
SCRIPT = [os.path.relpath(Path(__file__).with_name("llama.py")), f"--steps={STEPS}"]
FLAGS = ["--nnodes", "2:4", "--mesh", "sharding=auto"]
# One thread each, since these nodes share a machine.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
LOSS = re.compile(r"step (\d+) +loss (\S+)")
GENERATION = re.compile(r"generation (\d+): (\d+) nodes")


@dataclass
class Generation:
    number: int
    nodes: int
    # From the last step of the one before to its first.
    pause: float | None = None
    first: int = -1
    last: int = -1


def train_through_changes() -> tuple[dict[int, float], list[Generation]]:
    output, sink = os.pipe()

    def start_node() -> subprocess.Popen[bytes]:
        with open(f"/proc/self/fd/{output}", "w") as log:
            command = [str(ELASTIC_RUN), *FLAGS, *SCRIPT]
            return subprocess.Popen(command, stdout=log, stderr=log, env=ENVIRONMENT)

    print("== three nodes, each running: elastic-run", *FLAGS, *SCRIPT, flush=True)
    nodes = [start_node() for _ in range(3)]
    # Without our own copy, the pipe ends when the nodes do, however early.
    os.close(sink)
    losses: dict[int, float] = {}
    generations: list[Generation] = []
    stepped = 0.0
    said = set()
    try:
        with open(output, errors="replace") as lines:
            for line in lines:
                if not (match := LOSS.search(line)):
                    # Every node announces every change.
                    if line not in said and (match := GENERATION.search(line)):
                        generations.append(Generation(int(match[1]), int(match[2])))
                    print(line * (line not in said), end="", flush=True)
                    said.add(line)
                    continue
                step = int(match[1])
                now = generations[-1]
                if now.first < 0:
                    now.first = step
                    now.pause = time.monotonic() - stepped if stepped else None
                now.last = step
                losses[step] = float(match[2])
                stepped = time.monotonic()
                print(line * (step % 20 == 0), end="", flush=True)
                if step >= KILL_AT and nodes[0].poll() is None:
                    print(f"== kill -9 {nodes[0].pid}", flush=True)
                    nodes[0].kill()
                    nodes[0].wait()
                elif step >= ADD_AT and len(nodes) == 3:
                    print("== two new nodes start", flush=True)
                    nodes += [start_node(), start_node()]
        if any(node.wait() for node in nodes[1:]):
            sys.exit("a node has failed")
    finally:
        for node in nodes:
            node.kill()
            node.wait()
    return losses, [generation for generation in generations if generation.first >= 0]


def train_undisturbed() -> dict[int, float]:
    print("== the same script in one process: python", *SCRIPT, flush=True)
    output = subprocess.check_output([sys.executable, *SCRIPT], env=ENVIRONMENT, text=True)
    return {int(step): float(loss) for step, loss in LOSS.findall(output)}


def plot(
    losses: dict[int, float], expected: dict[int, float], generations: list[Generation], path: Path
) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss", xlim=(0, STEPS))
    axes.plot(*zip(*expected.items(), strict=True), "#f2b366", lw=4, label="one process")
    axes.plot(*zip(*sorted(losses.items()), strict=True), "#17406d", lw=1, label="elastic-run")
    for generation in generations:
        axes.axvline(generation.first, color="gray", lw=0.8, ls=":")
        axes.text(generation.first + 4, max(losses.values()), f"{generation.nodes} nodes", va="top")
    axes.legend(loc="center right", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="demo.png")
    args = parser.parse_args()
    losses, generations = train_through_changes()
    expected = train_undisturbed()

    print("\ngeneration  nodes      steps  repeated   pause")
    done = 0
    for generation in generations:
        steps = f"{generation.first}-{generation.last}"
        pause = f"{generation.pause:.2f} s" if generation.pause else ""
        repeated = max(done - generation.first, 0)
        print(f"{generation.number:10}  {generation.nodes:5}  {steps:>9}  {repeated:8}  {pause:>6}")
        done = generation.last + 1
    gap = max(abs(loss - expected[step]) for step, loss in losses.items())
    print(f"\nThe largest gap to the undisturbed run's loss: {gap:.1e}")
    plot(losses, expected, generations, args.plot)
    print(f"Both curves are in {args.plot}")


if __name__ == "__main__":
    main()
