"""A host, as in `server/service.py` and `server/job_registry.py`."""

import math
from collections import deque
from dataclasses import replace

from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol.messages import Directive, Heartbeat, Hello
from elastic.rendezvous.protocol.stored import StoredJob
from elastic.rendezvous.server import admin
from elastic.rendezvous.server.session import JobSession
from elastic.rendezvous.server.storage import LeadershipLostError, StorageError
from tests.unit.rendezvous.simulation.world import Task

JOB = "job"


class Stream:
    """Ordered and reliable, like TCP. None closes it."""

    def __init__(self, node, server, session):
        self.node = node
        self.server = server
        self.session = session
        self.registry = None
        self.job = None
        self.ended = False
        self._world = node.world
        self._up = deque()
        self._down = deque()
        server.streams.append(self)

    def send_up(self, message):
        self._up.append(message)
        process = self.server.process
        self._world.carry(self.node.machine, process.machine, process.run, self._reach_server)

    def send(self, message):
        if not self.ended:
            self.ended = message is None
            self._down.append(message)
            node = self.node
            self._world.carry(self.server.process.machine, node.machine, node.run, self._reach_node)

    def end(self):
        self.send(None)

    def _reach_server(self):
        self.server.receive(self, self._up.popleft())

    def _reach_node(self):
        self.node.receive(self, self._down.popleft())


class Server:
    """A port. It refuses once its process is dead."""

    def __init__(self, process):
        self.process = process
        self.registry = None
        self.streams = []

    def receive(self, stream, message):
        if not isinstance(message, Hello):
            if stream.job:
                stream.registry.receive(stream, message)
        elif self.registry and self.registry.is_leader:
            self.registry.admit(message, stream)
        else:
            stream.send(None)

    def kill(self, silently=False):
        self.process.alive = False
        for stream in () if silently else self.streams:
            stream.send(None)


class Registry:
    def __init__(self, invariants, process, host_id, storage=None, address=None):
        self.process = process
        self.world = process.world
        self.job = None
        self.heard_from = set()
        self._invariants = invariants
        self._host_id = host_id
        self._storage = storage
        self._address = address
        self._past = None
        self._ended = {}
        self._deposed = False
        self._wake_at = math.inf
        # Orders whose operator waits for an answer, by the version that must be published first.
        self._unanswered = []

    @property
    def is_leader(self):
        return not self._deposed and (self._storage is None or self._storage.is_leader())

    def restore(self, jobs, last_host_is_dead=False):
        for stored in jobs:
            if stored.record.outcome is None:
                self._start_session(stored.spec, stored, last_host_is_dead)
            else:
                self._remember(stored)

    def close(self):
        self._deposed = True
        if self.job:
            self._drop(self.job)

    def admit(self, hello, stream):
        if hello.record and (ended := self._ended.get(hello.record.run)):
            stream.send(Directive(ended))
            return stream.send(None)
        if self.job is None:
            past = self._past
            self._past = None
            resumable = past and self._storage and past.record.outcome is None
            self._start_session(hello.spec, past if resumable else None)
        job = self.job
        if job.coordinator.is_other_run(hello.record):
            return stream.send(None)
        earlier = job.streams.get(hello.node.id)
        if earlier and earlier.session > hello.session:
            return stream.send(None)
        assert job.coordinator.hello(hello, self.process.awake_time()) is None
        if earlier:
            earlier.send(None)
        job.streams[hello.node.id] = stream
        stream.registry = self
        stream.job = job
        self.heard_from.add(stream.node)
        return self._wake()

    def receive(self, stream, message):
        job = stream.job
        node_id = stream.node.name
        now = self.process.awake_time()
        if job.streams.get(node_id) is not stream:
            return
        if message is None:
            del job.streams[node_id]
            job.coordinator.disconnect(node_id, now)
            self._wake()
        elif self.is_leader and isinstance(message, Heartbeat):
            job.coordinator.heartbeat(node_id, now)
            if message.progress and job.coordinator.observe(node_id, message.progress, now):
                self._wake()
            stream.send(Heartbeat())
        elif self.is_leader:
            job.coordinator.update(node_id, message, now)
            self._wake()

    def operate(self, order):
        if not (self.is_leader and self.job):
            return
        coordinator = self.job.coordinator
        try:
            admin.apply_request(order, coordinator)
        except admin.AdminRequestError as error:
            self.world.tell(f"the order is refused: {error}")
            return
        self._invariants.order_given(order)
        self._unanswered.append((coordinator.record.version, order))
        self._answer(self.job)
        self._wake()

    def _start_session(self, spec, earlier, last_host_is_dead=False):
        identity = f"{self.process.name}#{next(self.world.serial)}"
        coordinator = Coordinator(spec, identity, self._host_id, self._storage is not None)
        stored = earlier or StoredJob(JOB, spec, coordinator.record, 0.0)
        if earlier:
            coordinator.members = earlier.members
            coordinator.restore(earlier.record, last_host_is_dead, self.process.awake_time())
        self.job = JobSession(coordinator, replace(stored, host=self._address))
        self._wake()

    def _wake(self):
        if self.job:
            self.job.due = -math.inf
        # Events that come close together share a turn.
        self._advance_at(self.process.awake_time() + self.world.some_time(0, 0, 0.01))

    def _advance_at(self, wake_at):
        if wake_at < self._wake_at:
            self._wake_at = wake_at
            self.process.after(wake_at - self.process.awake_time() + 1e-9, self._advance, wake_at)

    def _advance(self, wake_at):
        if wake_at != self._wake_at:
            return
        self._wake_at = math.inf
        job = self.job
        now = self.process.awake_time()
        if job is None or job.saving or not self.is_leader:
            return
        batch, changed = job.advance(now)
        assert job.due >= now, "the coordinator asks to be woken in the past"
        self._advance_at(job.due)
        if changed and self._storage:
            job.saving = Task(self.process, self.save_and_publish(job, batch))
        else:
            self.publish(job, batch)

    async def save_and_publish(self, job, batch):
        await self.save(job)
        if self.is_leader:
            self.publish(job, batch)

    async def save(self, job):
        generation = job.stored.record.generation
        ticket = generation.ticket if generation else ""
        while self.is_leader:
            try:
                await self._storage.save(job.stored, with_members=ticket != job.saved_ticket)
                break
            except LeadershipLostError:
                self._deposed = True
            except StorageError:
                await self.process.sleep(0.2)
        job.saving = None
        job.saved_ticket = ticket
        self._advance_at(max(job.due, self.process.awake_time()))

    def publish(self, job, batch):
        record = job.stored.record
        if record.version != job.published_version:
            self._invariants.published(record, self)
        for stream, message in batch:
            stream.send(message)
        job.published_version = record.version
        self._answer(job)
        if record.outcome is not None or job.coordinator.abandoned:
            self._drop(job)
            self._remember(job.stored)

    def _answer(self, job):
        while self._unanswered and self._unanswered[0][0] <= job.published_version:
            self._invariants.order_acknowledged(self._unanswered.pop(0)[1])

    def _drop(self, job):
        job.end_streams()
        if job.saving:
            job.saving.cancel()
        self.job = None
        self._unanswered = []

    def _remember(self, stored):
        self._past = stored
        if stored.record.outcome is not None:
            self._ended[stored.record.run] = stored.record
