"""A clock, a network that can be cut, and processes that can be frozen or killed."""

import functools
import heapq
import itertools
import math
import random
import types
from collections import Counter


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.serial = itertools.count()
        self.story = []
        # How often each rare thing happened, so that a test can tell that it still does.
        self.seen = Counter()
        self.calm_at = 0.0
        self._queue = []
        self._cuts = {}
        self._unplugged = set()

    def tell(self, text):
        self.story.append(f"{self.now:8.3f} {text}")

    def after(self, delay, action, *arguments):
        heapq.heappush(self._queue, (self.now + delay, next(self.serial), action, arguments))

    def run_until(self, end, done=lambda: False):
        while self._queue and self._queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
            if done():
                return
        self.now = end

    def some_time(self, *scales):
        return self.random.choice(scales) * self.random.random()

    def fault_until(self, duration):
        """Returns when it ends."""
        self.calm_at = max(self.calm_at, self.now + duration)
        return self.now + duration

    def cut(self, source, target, duration):
        if source != target:
            until = self.fault_until(duration)
            self._cuts[source, target] = max(self._cuts.get((source, target), 0), until)

    def unplug(self, machine):
        self._unplugged.add(machine)

    def opens_at(self, source, target):
        if source in self._unplugged or target in self._unplugged:
            return math.inf
        return self._cuts.get((source, target), 0)

    def carry(self, source, target, action, *arguments):
        """A cut holds a packet back until it heals, as TCP would."""
        delay = self.some_time(0.001, 0.001, 0.01, 0.15)
        self.after(delay, self._arrive, source, target, action, arguments)

    def _arrive(self, source, target, action, arguments):
        opens = self.opens_at(source, target)
        if opens <= self.now:
            action(*arguments)
        elif opens < math.inf:
            self.after(opens - self.now, self.carry, source, target, action, *arguments)


class Process:
    def __init__(self, world, name, machine):
        self.world = world
        self.name = name
        self.machine = machine
        self.alive = True
        self.frozen_until = 0.0
        self.time_frozen = 0.0
        # If its whole machine is suspended its clock stops too, and only the fence deposes it.
        self.suspends = False

    def freeze(self, duration):
        world = self.world
        if self.frozen_until <= world.now:
            world.tell(f"{self.name} is frozen for {duration:.1f} s")
            self.frozen_until = world.fault_until(duration)
            self.time_frozen += duration

    def awake_time(self):
        """As `PauseAwareClock`."""
        return max(self.world.now, self.frozen_until) - self.time_frozen

    def monotonic(self):
        return self.awake_time() if self.suspends else self.world.now

    def after(self, delay, action, *arguments):
        self.world.after(delay, self.run, action, *arguments)

    def run(self, action, *arguments):
        world = self.world
        if not self.alive:
            return
        if world.now < self.frozen_until:
            # On waking it finds its timers and its sockets ready, in any order.
            self.after(self.frozen_until - world.now + world.some_time(1e-3), action, *arguments)
        else:
            action(*arguments)

    async def sleep(self, duration):
        end = self.monotonic() + duration
        while (left := end - self.monotonic()) > 1e-9:
            await suspend(functools.partial(self.world.after, left))


@types.coroutine
def suspend(arrange):
    """Waits for the first call of the function given to `arrange`. An exception is raised here."""
    return (yield arrange)


class Task:
    """A coroutine of a process, stepped by hand."""

    def __init__(self, process, coroutine):
        self.done = False
        self._process = process
        self._coroutine = coroutine
        self._steps = 0
        self._step(0, None)

    def cancel(self):
        self.done = True

    def _step(self, step, value):
        if self.done or step != self._steps:
            return
        self._steps = step = step + 1
        coroutine = self._coroutine
        try:
            arrange = (coroutine.throw if isinstance(value, Exception) else coroutine.send)(value)
        except StopIteration:
            self.done = True
        else:
            arrange(lambda value=None: self._process.after(0, self._step, step, value))
