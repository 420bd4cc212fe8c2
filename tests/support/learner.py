"""A `job.steps` loop over NumPy arrays, which with no framework is quick to start.

Its state after any step is known, and each rank checks that before every step. Each argument is
`WHEN=CODE`, which runs at that point. The loop ends after `total` steps, or once `finish` exists.
"""

import fcntl
import os
import random
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import elastic.runtime.preloaded  # noqa: F401
from elastic.checkpoint.state.tensors import Sharded
from elastic.collectives.world import World
from elastic.mesh import MeshSpec
from elastic.runtime.excepthook import show_without_traceback
from elastic.runtime.job import Job
from elastic.runtime.job_mesh import JobMesh
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split

rank = int(os.environ.get("RANK", 0))
size = int(os.environ.get("WORLD_SIZE", 1))
hooks = dict(argument.split("=", 1) for argument in sys.argv[1:])
total = 10**9
rows = 11
step_time = 0.01
is_sharded = True
index = None
data = {}


class Store:
    folder = Path(f"store-{os.environ.get('MASTER_PORT', os.getpid())}")

    def set(self, key, value):
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"draft-{rank}").write_text(value)
        os.rename(self.folder / f"draft-{rank}", self._path(key))

    def add(self, key, amount):
        self.folder.mkdir(exist_ok=True)
        with open(self._path(key), "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            print(amount, file=file)
            file.seek(0)
            return sum(map(int, file))

    def check(self, keys):
        return self._path(keys[0]).exists()

    def get(self, key):
        return self._path(key).read_bytes()

    def _path(self, key):
        return self.folder / key.replace("/", "-")


class Schedule:
    def __init__(self):
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def hook(when):
    exec(hooks.get(when, ""), globals())


def at(which_rank, which_step, generation=1):
    return (job.generation, index) == (generation, which_step) and which_rank in (None, rank)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    print("hanging")
    time.sleep(3600)


def draw():
    return [random.random(), np.random.random()]


show_without_traceback()
hook("settings")
backend = SimpleNamespace(device="cpu", library="grpc", store=Store(), timeout=600)
backend.state_dicts = SimpleNamespace(guard_if_sharded=lambda value, mesh: None)
backend.reduces_gradients = lambda value: False
backend.watch_optimizers = lambda: None
backend.loop_norms = lambda mesh, state: None
backend.bare_models = lambda mesh, state: SimpleNamespace(end_step=lambda: None)
backend.load = lambda dataset, collate, steps, loaders: ([] for _ in steps)
job = Job(JobMesh(World(backend.store, rank, MeshSpec.parse("dp=auto").resolve(size)), backend))

layout = Layout(Grid.of_ranks(range(size)), (Split(0, 0),) * is_sharded)
chunk = -(-rows // size)
own = slice(rank * chunk, (rank + 1) * chunk) if is_sharded else slice(None)
pattern = np.arange(rows * 4.0).reshape(rows, 4)
weights = np.zeros_like(pattern)
moments = np.zeros_like(pattern[own])
schedule = Schedule()
state = {"weights": weights, "moments": Sharded(moments, pattern.shape, layout), "lr": schedule}
hook("before")
for step in job.steps(total, state, **data):
    index = step.index
    assert schedule.done == index
    assert (weights == -index * pattern).all() and (moments == index * pattern[own]).all()
    hook("early")
    weights -= pattern
    time.sleep(step_time)
    finish = np.array([os.path.exists("finish")], np.int32)
    job.mesh.group().all_reduce(finish)
    moments += pattern[own]
    schedule.done += 1
    if rank == 0:
        print(f"generation {job.generation} did step {index}")
    hook("late")
    if finish[0]:
        break
hook("after")
print(f"generation {job.generation} has finished, with {schedule.done} steps")
