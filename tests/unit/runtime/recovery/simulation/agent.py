"""Storage, and an agent around a real buffer pool. Both do what `elastic.snapshot.server` does."""

from types import SimpleNamespace
from typing import NamedTuple

from elastic.snapshot.checkpoint_id import CheckpointId, is_milestone
from elastic.snapshot.metadata import NO_SNAPSHOT, SaveRequest
from elastic.snapshot.server.buffer_pool import BufferPool


class Checkpoint(NamedTuple):
    id: CheckpointId
    keep: bool
    written_at: float


class Storage:
    """--checkpoint-dir."""

    def __init__(self, job):
        self._job = job
        self._world = job.world
        self.checkpoints = []
        self.is_down = False
        self.is_slow = False

    def has(self, step, *, keep=False):
        return any(own.id.step >= step and own.keep >= keep for own in self.checkpoints)

    def serves(self, due, *, at):
        """Returns whether a listing at that time would have found a due checkpoint."""
        keep = due.request == SaveRequest.KEEP
        written = (own for own in self.checkpoints if own.written_at <= at)
        return any(own.id >= due.id and own.keep >= keep for own in written)

    def lacks(self, progress):
        return all(own.id < CheckpointId.of(progress) for own in self.checkpoints)

    def write(self, progress):
        """Takes its time. Returns whether it has written, or None if that was not needed."""
        world = self._world
        if not self.lacks(progress):
            return None
        yield world.random.uniform(0.05, 0.5) * (20 if self.is_slow else 1)
        if self.is_down:
            self.report(progress.step)
            return False
        if not self.lacks(progress):
            return None
        keep = is_milestone(progress, lambda due: self.serves(due, at=world.now))
        self.checkpoints.append(Checkpoint(CheckpointId.of(progress), keep, world.now))
        world.tell("checkpoint", f"of step {progress.step}, keep={keep}")
        return True

    def report(self, step):
        self._world.tell("report", f"no checkpoint of step {step}")
        self._job.promises.on_reported(step)


class Agent:
    def __init__(self, job, name):
        self._job = job
        self._name = name
        self._pool = BufferPool()
        self.is_alive = True
        self.generation = 0
        self.stop_wanted = False
        self.is_leaving = False
        self.is_short_of_memory = False
        # The snapshot being saved and the next. A newer one replaces the next.
        self._save_queue = []

    def __repr__(self):
        return self._name

    # The pool

    @property
    def committed(self):
        return self._pool.committed

    def parts(self):
        return self._pool.parts()

    def store(self, part):
        """Returns whether there was memory for it."""
        self.abandon(part.snapshot.generation, part.rank, part.base)
        if self.is_short_of_memory:
            return False
        # No bytes are needed to follow what is kept.
        self._pool.put(part, SimpleNamespace(users=1))
        self._job.promises.on_stored(self, part)
        return True

    def abandon(self, generation, rank, base=None):
        self._pool.abandon(generation, rank, base)
        self._job.promises.on_pool_changed(self)

    def commit(self, snapshot, step):
        self._pool.commit(snapshot, step)
        self._job.promises.on_pool_changed(self)

    def on_restored(self, committed, restored):
        self.commit(*committed)
        self._pool.drop_unrestored(self.generation, restored)
        self._job.promises.on_pool_changed(self)

    def on_saved(self, snapshot):
        self._pool.mark_saved(snapshot)
        self._job.promises.on_pool_changed(self)

    # Checkpoints

    @property
    def is_saving(self):
        return bool(self._save_queue)

    def begin_saving(self, snapshot):
        was_idle = not self._save_queue
        self._save_queue[1:] = [snapshot]
        if was_idle:
            self._job.world.spawn(self._work_off_saves(), self)

    def exit(self):
        """Has its newest snapshot saved first. The first of that one's agents leads."""
        own = [part.snapshot for part in self.parts() if not (part.is_copy or part.is_base)]
        newest = max(own, default=NO_SNAPSHOT)
        if newest != NO_SNAPSHOT:
            yield from self._save_last(newest)
        while self.is_saving:
            yield 0.1
        self.is_alive = False

    def _save_last(self, snapshot):
        for leader in self._job.snapshots[snapshot].agents:
            while leader.is_alive and leader.is_saving:
                yield 0.1
            if leader.is_alive:
                break
        yield from self._save(snapshot)

    def _work_off_saves(self):
        while self._save_queue:
            yield from self._save(self._save_queue[0])
            del self._save_queue[0]

    def _save(self, wanted):
        job = self._job
        yield job.world.random.uniform(0.01, 0.2)
        snapshot = job.newest_whole(at_most=wanted)
        if snapshot:
            yield from job.storage.write(snapshot.progress)
        else:
            progress = job.snapshots[wanted].progress
            has_gone_on = self._pool.committed.snapshot > wanted and not progress.save_request
            if not has_gone_on and job.storage.lacks(progress):
                job.storage.report(progress.step)
        for agent in job.snapshots[wanted].agents:
            agent.on_saved(wanted)
