"""Launches of a script, as ranks that are forked from one import of the framework.

They write a checkpoint after every step, and a launch ends when rank 0 kills itself.
"""

import ctypes
import io
import itertools
import json
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import elastic
from tests.support.cluster import free_port

PR_SET_PDEATHSIG = 1
SECONDS = 100


class Refused(Exception):
    pass


class Script:
    """What a script uses to report."""

    def __init__(self, folder, rank, steps):
        self.rank = rank
        self._log = folder / f"log-{rank}"
        self._steps = steps
        self._counter = itertools.count()

    def note(self, kind, value):
        # Not by `open`, through which a restart drops the lines that it repeats.
        with io.TextIOWrapper(io.FileIO(self._log, "a")) as log:
            print(json.dumps([kind, value]), file=log)

    def may_die(self):
        """Is called once in each step."""
        if next(self._counter) == self._steps and self.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)


def launch(function, *plan, env=None):
    """Returns what was noted, by kind. Each of the plan is a size, and after how many steps to die.

    A kind is rank 0's, and as `(kind, rank)` any rank's.
    """
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).absolute()
        for size, steps in plan or [(1, None)]:
            variables = _variables(folder, size) | (env or {})
            ranks = [_fork(function, Script(folder, r, steps), variables) for r in range(size)]
            codes = _wait_for(ranks)
            notes = _read(folder)
            refusals = [notes[key] for key in notes if key[0] == "refused"]
            if refusals:
                raise Refused(refusals[0][0], notes)
            assert not any(codes) if steps is None else codes[0] == -signal.SIGKILL, codes
        return notes


def _variables(folder, size):
    port = str(free_port())
    return {
        "ELASTIC_CHECKPOINT_DIR": str(folder / "saved"),
        "ELASTIC_CHECKPOINT_EVERY": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "PADDLE_MASTER": f"127.0.0.1:{port}",
        "PADDLE_TRAINERS_NUM": str(size),
        "WORLD_SIZE": str(size),
    }


def _fork(function, script, variables):
    if pid := os.fork():
        return pid
    code = 1
    try:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.alarm(SECONDS)
        own = dict.fromkeys(["RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID"], str(script.rank))
        os.environ.update(variables | own)
        function(script)
        code = 0
    except elastic.TrainingError as error:
        script.note("refused", str(error))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(code)


def _wait_for(ranks):
    """Returns the exit codes, the first to end first. After a failure it ends the other ranks."""
    codes = {}
    while len(codes) < len(ranks):
        pid, status = os.wait()
        codes[pid] = os.waitstatus_to_exitcode(status)
        if codes[pid]:
            for other in set(ranks) - codes.keys():
                os.kill(other, signal.SIGKILL)
    return list(codes.values())


def _read(folder):
    notes = {}
    for path in folder.glob("log-*"):
        rank = int(path.name.removeprefix("log-"))
        for kind, value in map(json.loads, path.read_text().splitlines()):
            notes.setdefault((kind, rank), []).append(value)
    return notes | {kind: values for (kind, rank), values in notes.items() if rank == 0}
