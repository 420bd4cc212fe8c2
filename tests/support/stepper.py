"""A worker with a watched loop and our collectives, but no framework, and so quick to start.

Each argument is `WHEN=CODE`, which runs at that point. The loop ends after `total` steps, or once
the file `finish` exists.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from elastic.collectives.grpc.group import GrpcGroup
from elastic.runtime.monitor.heartbeat import progress_reporter

rank = int(os.environ["RANK"])
generation = int(os.environ["ELASTIC_GENERATION"])
hooks = dict(argument.split("=", 1) for argument in sys.argv[1:])
first = 0
total = 8
index = None


class Store:
    def set(self, key, value):
        Path(f"draft-{rank}").write_text(value)
        os.rename(f"draft-{rank}", self._path(key))

    def check(self, keys):
        return self._path(keys[0]).exists()

    def get(self, key):
        return self._path(key).read_bytes()

    def _path(self, key):
        return Path(f"store-{generation}-{key.replace('/', '-')}")


def at(which_rank, which_step=None):
    return (generation, rank) == (1, which_rank) and which_step in (None, index)


def sleep_for_ever():
    time.sleep(3600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(3600)


def stop_itself():
    os.kill(os.getpid(), signal.SIGSTOP)


def hook(when):
    exec(hooks.get(when, ""), globals())


def load():
    for number in range(first, total):
        hook("loading")
        yield SimpleNamespace(index=number, global_index=number)


def keep(steps):
    for step in steps:
        yield step
        hook("between")


reporter = progress_reporter()
phase = reporter.phase
group = GrpcGroup("world", range(int(os.environ["WORLD_SIZE"])), rank, Store())
group.barrier()
hook("before")
for step in reporter.loop(keep(reporter.loading(load()))):
    index = step.index
    hook("early")
    finish = np.array([os.path.exists("finish")], np.int32)
    group.all_reduce(finish)
    hook("late")
    if finish[0]:
        break
hook("after")
group.barrier()
print(f"generation {generation} has finished")
