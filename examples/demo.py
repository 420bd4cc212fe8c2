"""Train ddp.py on three nodes, kill one, add one, and show that the loss keeps falling."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

STEPS, KILL_AT, ADD_AT = 800, 130, 250
ELASTIC_RUN = Path(sys.executable).with_name("elastic-run")
SCRIPT = Path(__file__).with_name("ddp.py")


def main(folder: str) -> int:
    command = [str(ELASTIC_RUN), "--nnodes", "2:4", str(SCRIPT), "--steps", str(STEPS)]
    command += ["--checkpoint", f"{folder}/ddp.pt"]
    # One thread each, since these nodes share a machine.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    print(f"== three nodes, each running: elastic-run --nnodes 2:4 {os.path.relpath(SCRIPT)}")
    output, sink = os.pipe()
    nodes = [subprocess.Popen(command, stdout=sink, stderr=sink, env=environment) for _ in range(3)]
    # Without our own copy, the pipe ends when the nodes do, however early.
    os.close(sink)
    losses: list[list[float]] = []
    worlds: list[int] = []
    killed_at, recovery, last_line = 0.0, 0.0, ""
    try:
        with open(output, errors="replace") as lines:
            for line in lines:
                if line != last_line:  # Every node announces every change.
                    print(last_line := line, end="", flush=True)
                if not (match := re.search(r"step (\d+) +loss (\S+) +world (\d+)", line)):
                    continue
                step, world = int(match[1]), int(match[3])
                if worlds[-1:] != [world]:
                    worlds.append(world)
                    losses.append([])
                    recovery = recovery or (killed_at and time.monotonic() - killed_at)
                losses[-1].append(float(match[2]))
                if step >= KILL_AT and not killed_at:
                    print(f"== kill -9 {nodes[0].pid}", flush=True)
                    nodes[0].kill()
                    killed_at = time.monotonic()
                elif step >= ADD_AT and len(nodes) == 3:
                    print("== a new node starts", flush=True)
                    with open(f"/proc/self/fd/{output}", "w") as log:
                        nodes.append(
                            subprocess.Popen(command, stdout=log, stderr=log, env=environment)
                        )
        codes = [node.wait() for node in nodes[1:]]
    finally:
        for node in nodes:
            node.kill()
            node.wait()

    print("\nnodes  mean loss")
    for world, values in zip(worlds, losses, strict=True):
        print(f"{world:5}  {mean(values):9.2f}")
    print(f"From the kill to the next line of loss: {recovery:.1f} s")
    return max(codes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(scratch))
