"""A clock, and processes that take turns on it.

A process is a generator. It yields seconds to sleep, or a `Signal` to wait for.
"""

import heapq
import itertools
import random
from collections import Counter


class Signal:
    """Fires once, with a value."""

    def __init__(self):
        self.has_fired = False
        self.value = None
        self.waiters = []


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.story = []
        # How often each kind of thing has happened, so that a test can see what seeds cover.
        self.seen = Counter()
        self._queue = []
        self._order = itertools.count()

    def tell(self, kind, details=""):
        self.seen[kind] += 1
        self.story.append(f"{self.now:9.3f}  {kind} {details}")

    def chance(self, probability):
        return self.random.random() < probability

    def spawn(self, process, owner):
        """Runs the process for as long as `owner.is_alive`."""
        self._resume_in(0, process, owner)

    def fire(self, signal, value=None):
        signal.has_fired = True
        signal.value = value
        for process, owner in signal.waiters:
            self._resume_in(0, process, owner)

    def run(self, *, until, limit):
        while not until():
            assert self._queue and self.now < limit, "the job hangs"
            self.now, _, process, owner = heapq.heappop(self._queue)
            awaited = next(process, None) if owner.is_alive else None
            if awaited is None:
                continue
            if not isinstance(awaited, Signal):
                self._resume_in(awaited, process, owner)
            elif awaited.has_fired:
                self._resume_in(0, process, owner)
            else:
                awaited.waiters.append((process, owner))

    def _resume_in(self, seconds, process, owner):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), process, owner))
