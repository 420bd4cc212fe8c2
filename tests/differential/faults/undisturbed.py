"""Runs drawn scripts in one plain process each, forked from one that has imported the framework."""

import importlib
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

from tests.differential.faults.draws import draw_from
from tests.differential.faults.script import Script
from tests.support.cluster import DEADLINE

ROOT = Path(__file__).parents[3]


class Undisturbed:
    def __init__(self, framework):
        command = [sys.executable, "-m", __name__, framework]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        self._server = subprocess.Popen(command, cwd=ROOT, env=environment, **pipes)

    def run(self, seed, folder):
        """Writes the script's results in that folder, and returns the points that it has passed."""
        (folder / "results").mkdir(parents=True)
        print(json.dumps([seed, str(folder)]), file=self._server.stdin, flush=True)
        assert self._server.stdout.readline() == "0\n"
        return json.loads((folder / "points.json").read_text())

    def close(self):
        self._server.communicate(timeout=DEADLINE)


def _train(draw, folder):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.chdir(folder)
    script = Script(draw)
    script.run()
    Path("points.json").write_text(json.dumps(script.points))


def _serve(framework):
    importlib.import_module(f"elastic.frameworks.{framework}.preloaded")
    context = multiprocessing.get_context("fork")
    for line in sys.stdin:
        seed, folder = json.loads(line)
        child = context.Process(target=_train, args=(draw_from(framework, seed), folder))
        child.start()
        child.join(DEADLINE)
        child.kill()
        print(child.exitcode, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
