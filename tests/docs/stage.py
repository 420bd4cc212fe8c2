"""A process that imports a framework once, and forks new ranks for each block or example."""

import ast
import atexit
import importlib
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import traceback

from elastic.runtime.job import Job
from tests.docs.pages import BLOCKS, ROOT
from tests.support.cluster import free_port


class Stage:
    """The test's end of it."""

    def __init__(self, cluster, framework):
        env = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        env |= {"HF_HOME": str(cluster.folder / "hf"), "HF_HUB_OFFLINE": "1"}
        program = (sys.executable, "-um", __name__)
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._node = cluster.launch(framework, program=program, env=env, **pipes)

    def run(self, folder, **request):
        """What the ranks have printed. They must all exit 0."""
        node = self._node
        start = len(self._node.stdout)
        request |= {"folder": str(folder), "port": free_port()}
        node.process.stdin.write(json.dumps(request).encode() + b"\n")
        node.process.stdin.flush()

        def ended():
            assert node.process.poll() is None, node.stdout
            return re.search(r"the ranks ended with (-?\d+)\n", node.stdout[start:])

        code = node.cluster.wait_until(ended, "the ranks", recheck=1)[1]
        assert code == "0", node.stdout[start:]
        return node.stdout[start:]


class StandIns:
    """The names that a page's blocks leave open, each made when a block first uses it."""

    # Of two ranks, or None for one process.
    mesh = "dp=2"
    # In place of the thousands that a block asks for.
    steps = 2
    runs = 1

    def before(self):
        pass

    def after(self, names):
        """Uses what the block has only defined."""


class _Names(dict):
    def __init__(self, stand_ins, module):
        self._places = stand_ins, module

    def __missing__(self, name):
        for place in self._places:
            if name in dir(place):
                return getattr(place, name)
        raise KeyError(name)


def _run_block(block, stand_ins, module):
    assert "://" not in block.text, "a URL has no stand-in"
    # A result that a comment gives must be the real one.
    text = re.sub(r"^(\w[^=\n]*\))  # ([({].*)", r"assert \1 == \2", block.text, flags=re.MULTILINE)
    tree = ast.increment_lineno(ast.parse(text), block.line)
    code = compile(tree, path := block.page, "exec")
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    lines = set()

    def trace(frame, *_):
        if frame.f_code.co_filename == path:
            lines.add(frame.f_lineno)
            return trace
        return None

    steps = Job.steps
    Job.steps = lambda job, total, *rest, **named: steps(
        job, min(total, stand_ins.steps) if isinstance(total, int) else total, *rest, **named
    )
    stand_ins.before()
    sys.settrace(trace)
    for _ in range(stand_ins.runs):
        exec(code, names := _Names(stand_ins, module))
    stand_ins.after(names)
    if os.environ.get("RANK", "0") == "0":
        missed = [statement.lineno for statement in statements if statement.lineno not in lines]
        print(f"statements that did not run: {missed}")


def _run_script(argv):
    sys.argv = argv
    sys.path.insert(0, os.path.dirname(argv[0]))
    runpy.run_path(argv[0], run_name="__main__")


def _fork_rank(rank, mesh, request, work):
    if pid := os.fork():
        return pid
    try:
        os.chdir(request["folder"])
        # So that a state which cannot be kept is an error, as under the launcher.
        os.environ["ELASTIC_CHECKPOINT_DIR"] = "kept"
        if mesh:
            own = ("RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID")
            sizes = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "PADDLE_TRAINERS_NUM")
            os.environ.update(dict.fromkeys(own, str(rank)) | dict.fromkeys(sizes, "2"))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(request["port"]))
            os.environ.update(ELASTIC_MESH=mesh, PADDLE_MASTER=f"127.0.0.1:{request['port']}")
        work()
        # Unloading the framework would take longer than the block.
        atexit._run_exitfuncs()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _serve(request, module):
    if "argv" in request:
        mesh = request["mesh"]
        module.prepare_example(request["folder"], request["argv"])

        def work():
            _run_script(request["argv"])
    else:
        (block,) = [candidate for candidate in BLOCKS if str(candidate) == request["block"]]
        stand_ins = module.stand_ins_for(block)
        mesh = stand_ins.mesh

        def work():
            _run_block(block, stand_ins, module)

    ranks = {_fork_rank(rank, mesh, request, work) for rank in range(2 if mesh else 1)}
    code = 0
    while ranks:
        pid, status = os.wait()
        ranks.discard(pid)
        if code := code or os.waitstatus_to_exitcode(status):
            for other in ranks:
                os.kill(other, signal.SIGKILL)
    print(f"the ranks ended with {code}")


if __name__ == "__main__":
    for line in sys.stdin:
        _serve(json.loads(line), importlib.import_module(f"tests.docs.on_{sys.argv[1]}"))
