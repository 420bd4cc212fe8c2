"""Scripts of several loops or epochs over `learner.py`'s state, and what they have seen.

A script calls `see(place)` wherever its own code would read the state. A restart may pass a place
again, and must then see there what an undisturbed run sees.
"""

import ast
import random
import textwrap
from collections import defaultdict

import numpy as np

from tests.support.learning import learner

PRELUDE = """
import io

def update():
    noise = random.random()
    np.add(weights, noise * pattern, out=weights)
    np.add(moments, noise * pattern[own], out=moments)
    schedule.done += 1
    job.mesh.group().all_reduce(np.zeros(1))

def see(place):
    assert (moments == weights[own]).all()
    if rank == 0:
        # Not by `open`, through which a restart drops the lines that it repeats.
        with io.TextIOWrapper(io.FileIO("seen", "a")) as file:
            print((place, (float(weights.sum()), schedule.done)), file=file)

def once(name):
    if rank != size - 1 or os.path.exists(name):
        return False
    Path(name).touch()
    return True

def pause(name):
    # Trains on once the test has dealt its fault.
    if not os.path.exists(name + "-over") and rank == 0:
        Path(name).touch()
        hang()

random.seed(0)
"""


def staged(body, settings=""):
    before = PRELUDE + textwrap.dedent(body) + "\nsee('end')\nsys.exit()"
    return learner(settings=settings, before=before)


def take_seen(cluster):
    """Returns the distinct sights at each place, and starts a new record."""
    file = cluster.folder / "seen"
    seen = defaultdict(set)
    for line in file.read_text().splitlines():
        place, sight = ast.literal_eval(line)
        seen[place].add(sight)
    file.unlink()
    return dict(seen)


def undisturbed(body, settings=""):
    """Returns what the script sees as plain Python loops, with none of our code."""
    seen = {}
    generator = random.Random(0)
    pattern = np.arange(44.0).reshape(11, 4)
    weights = np.zeros_like(pattern)
    job = _PlainJob()
    done = 0

    def update():
        nonlocal done
        np.add(weights, generator.random() * pattern, out=weights)
        done += 1

    def see(place):
        seen[place] = {(float(weights.sum()), done)}

    names = {"job": job, "state": {}, "update": update, "see": see, "random": generator}
    names |= {"once": lambda name: False, "pause": lambda name: None}
    exec(settings, names)
    exec(textwrap.dedent(body) + "\nsee('end')", names)
    return seen


class _PlainJob:
    is_stopped = False

    def epochs(self, total, state):
        for epoch in range(total):
            yield epoch
            if self.is_stopped:
                return

    def steps(self, total, state=None):
        self.is_stopped = False
        for self.index in range(total):
            yield self
            if self.is_stopped:
                return

    def stop(self):
        self.is_stopped = True

    def save(self):
        pass
