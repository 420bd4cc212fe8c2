"""etcd in memory, and a client with the calls of the real one."""

import math
from collections import defaultdict

from elastic.rendezvous.etcd.client import Entry, EtcdUnavailableError
from elastic.rendezvous.etcd.connection import DEADLINE
from tests.unit.rendezvous.simulation.world import suspend

MACHINE = "etcd"


class Store:
    def __init__(self, world, on_put, on_expiry):
        self.world = world
        self.entries = {}
        self.revision = 1
        self.down_until = 0.0
        self.flaky_until = 0.0
        self._on_put = on_put
        self._on_expiry = on_expiry
        self._ttls = {}
        self._deadlines = {}
        self._changed_at = defaultdict(int)
        self._watchers = defaultdict(list)

    def go_down(self, duration):
        self.down_until = max(self.down_until, self.world.fault_until(duration))
        # A new leader gives every lease its full time again.
        for lease, ttl in self._ttls.items():
            self._deadlines[lease] = self.down_until + ttl

    def get(self, key):
        return self.entries.get(key), self.revision

    def get_prefix(self, prefix):
        return [self.entries[key] for key in sorted(self.entries) if key.startswith(prefix)]

    def commit(self, guards, puts, deletes, writer):
        for key, revision in guards.items():
            if (self.entries[key].revision if key in self.entries else 0) != revision:
                self.world.seen[f"refused by the guard on {key.rpartition('/')[2]}"] += 1
                return None
        if any(put.lease and put.lease not in self._ttls for put in puts):
            return None
        self.revision += 1
        for put in puts:
            self._change(put.key, Entry(put.key, put.value, self.revision, put.lease))
            self._on_put(put, writer)
        for key in deletes:
            self._change(key, None)
        return self.revision

    def grant(self, ttl):
        lease = 1 + next(self.world.serial)
        self._ttls[lease] = math.ceil(ttl)
        self.renew(lease)
        self._expire(lease)
        return lease

    def renew(self, lease):
        if lease not in self._ttls:
            return 0.0
        self._deadlines[lease] = self.world.now + self._ttls[lease]
        return self._ttls[lease]

    def revoke(self, lease):
        self._ttls.pop(lease, None)
        keys = [key for key, entry in self.entries.items() if entry.lease == lease]
        self.revision += bool(keys)
        for key in keys:
            self._change(key, None)
        return keys

    def watch(self, key, after_revision, notify):
        if self._changed_at[key] > after_revision:
            notify()
        else:
            self._watchers[key].append(notify)

    def _change(self, key, entry):
        self.entries.pop(key, None)
        if entry:
            self.entries[key] = entry
        self._changed_at[key] = self.revision
        for notify in self._watchers.pop(key, ()):
            notify()

    def _expire(self, lease):
        if lease not in self._ttls:
            return
        if (left := self._deadlines[lease] - self.world.now) > 0:
            # etcd looks twice a second.
            self.world.after(left + self.world.some_time(0.5), self._expire, lease)
        else:
            for key in self.revoke(lease):
                self._on_expiry(key)


class Client:
    def __init__(self, store, process):
        self._store = store
        self._process = process
        self._world = store.world
        # Set to freeze the process after it has decided on its next write, and before that leaves.
        self.freeze_at_write = 0.0

    async def get(self, key):
        return await self._call(self._store.get, key)

    async def get_prefix(self, prefix):
        return await self._call(self._store.get_prefix, prefix)

    async def commit(self, guards, puts=(), deletes=()):
        if self.freeze_at_write:
            self._process.freeze(self.freeze_at_write)
            self._world.seen["frozen with a write in hand"] += 1
            self.freeze_at_write = 0.0
        return await self._call(self._store.commit, guards, puts, deletes, self)

    async def grant(self, ttl):
        return await self._call(self._store.grant, ttl)

    async def renew(self, lease):
        return await self._call(self._store.renew, lease)

    async def revoke(self, lease):
        await self._call(self._store.revoke, lease)

    def watch(self, key, after_revision, action):
        """As `wait_for_change`, which waits out any outage."""
        process = self._process
        world = self._world

        def notify():
            # A watch that has broken takes a while to resume.
            broken_until = max(process.frozen_until, min(self._store.flaky_until, world.now + 1))
            delay = broken_until - world.now + world.some_time(3) if broken_until > world.now else 0
            world.after(delay, world.carry, MACHINE, process.machine, process.run, action)

        self._store.watch(key, after_revision, notify)

    async def _call(self, *request):
        def arrange(resume):
            self._process.after(0, self._send, request, resume)

        try:
            return await suspend(arrange)
        except EtcdUnavailableError:
            # The next endpoint gets the same request, which the first may yet apply.
            return await suspend(arrange)

    def _send(self, request, resume):
        world = self._world
        rng = self._world.random
        world.after(DEADLINE, resume, EtcdUnavailableError("timed out"))
        fate = "prompt"
        if world.now < self._store.flaky_until:
            fate = rng.choice(["prompt", "prompt", "prompt", "lost", "late", "unanswered"])
            world.seen[f"{fate} request"] += 1
        route = (self._process.machine, MACHINE, self._apply, request, resume, fate)
        if fate == "late":
            world.after(world.some_time(3, 12), world.carry, *route)
        elif fate != "lost":
            world.carry(*route)

    def _apply(self, request, resume, fate):
        operation, *arguments = request
        if self._world.now < self._store.down_until:
            reply = EtcdUnavailableError("connection refused")
        else:
            reply = operation(*arguments)
        if fate != "unanswered":
            self._world.carry(MACHINE, self._process.machine, resume, reply)
        elif operation == self._store.commit and isinstance(reply, int):
            key = arguments[1][0].key
            self._world.tell(f"{self._process.name} writes {key}, and the reply is lost")
            self._world.seen["reply to a write lost"] += 1
