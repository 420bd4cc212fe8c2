"""A worker: the real state machine, under a driver that only takes simulated time."""

import itertools

from elastic.runtime.recovery.decisions import actions
from elastic.runtime.recovery.decisions.actions import Outcome, StepSyncFlags
from elastic.runtime.recovery.decisions.state_machine import SnapshotStateMachine
from elastic.snapshot.checkpoint_id import CheckpointDirStatus
from elastic.snapshot.metadata import Boundary, PartMetadata, SaveRequest, SnapshotId
from tests.unit.runtime.recovery.simulation.world import Signal

_LISTING_INTERVAL = 0.25
_REQUEST_TIMEOUT = 2.0


class TrainingFailedError(Exception):
    """The job ends, and tells the user why."""


class Rank:
    def __init__(self, generation, rank, start):
        self._generation = generation
        self._job = generation.job
        self._world = self._job.world
        self._script = self._job.script
        self._rank = rank
        self._agent = generation.agent_of(rank)
        self._step = start.step
        self._numbers = itertools.count(1)
        self._machine = self._new_machine(start)
        # The frozen weights as they were last hashed, and whether the node was then to leave.
        self._frozen_version = None
        self._is_leaving = False
        # Fires with the flags that say how the last snapshot has ended.
        self._in_flight = Signal()
        self._world.fire(self._in_flight, StepSyncFlags())
        self._listing = CheckpointDirStatus()
        self._observed_at = self._world.now
        self._handlers = {
            actions.HandOver: lambda _: self._together("hand over", None),
            actions.Observe: self._observe,
            actions.AllReduce: self._all_reduce,
            actions.RequestSync: self._request_sync,
            actions.TakeSnapshot: self._take_snapshot,
            actions.Commit: self._commit,
            actions.Discard: self._discard,
            actions.SupersedeSnapshots: self._supersede,
            actions.WaitForSaves: self._wait_for_saves,
            actions.DisableSnapshots: self._disable_snapshots,
            actions.WriteCheckpoint: self._write_checkpoint,
            actions.RefuseNotFinite: self._refuse,
        }

    def _new_machine(self, start):
        return SnapshotStateMachine(
            start,
            self._script.intervals,
            has_agent=True,
            has_checkpoint_dir=True,
            now=self._world.now,
        )

    def run(self, boundary):
        """`boundary` is the snapshot with which the epoch began, if the nodes still have it."""
        try:
            if boundary:
                yield from self._copy_boundary(boundary)
            yield from self._train()
        except TrainingFailedError as error:
            self._job.fail(str(error))
        self._generation.on_exit()

    def _copy_boundary(self, boundary):
        machine = self._machine
        self._machine = self._new_machine(boundary.progress._replace(is_boundary_copy=True))
        self._step = boundary.step
        yield from self._drive(self._machine.copy_boundary())
        copy = self._machine.committed
        if self._rank == 0:
            self._world.tell("boundary copied", f"{boundary.id} as {copy}")

        self._machine = machine
        self._step = machine.progress.step
        self._frozen_version = None
        self._set_boundary(copy)

    def _set_boundary(self, snapshot):
        """Has later snapshots refer to that one, so that the agents keep it."""
        boundaries = [Boundary(0, "its checkpoint", snapshot, {})] if snapshot else []
        self._machine.progress = self._machine.progress._replace(boundaries=boundaries)

    def _train(self):
        script = self._script
        while self._step < script.total:
            self._step += 1
            step = self._step
            yield from self._together("train", None)
            yield script.step_time(step)
            self._job.on_step(step)
            is_last_rank = self._rank == self._generation.size - 1
            request = script.requests.get(step, SaveRequest.NONE)
            if is_last_rank:
                request = max(request, script.lone_requests.get(step, SaveRequest.NONE))
            if request:
                self._machine.request_save(keep=request is SaveRequest.KEEP)

            is_boundary = step in script.epoch_ends
            is_last = step == script.total
            if is_boundary:
                self._set_boundary(None)
            decisions = self._machine.end_step(step, is_boundary=is_boundary, is_last=is_last)
            outcome = yield from self._drive(decisions)
            if is_boundary:
                self._set_boundary(self._machine.committed)
            if outcome is Outcome.STOP or is_boundary:
                self._job.promises.on_stop(step)
            if outcome is Outcome.STOP:
                return

    def _drive(self, decisions):
        result = None
        while True:
            try:
                action = decisions.send(result)
            except StopIteration as end:
                return end.value
            if isinstance(action, actions.ReadClock):
                result = self._world.now
            elif isinstance(action, actions.Warn):
                result = None
            else:
                self._job.on_action(self._agent, action)
                yield self._world.random.uniform(0.0001, 0.001)
                result = yield from self._handlers[type(action)](action)

    def _together(self, what, value):
        return self._generation.all_gather((what, self._step), self._rank, value)

    # A sync

    def _observe(self, action):
        if action.wait:
            yield self._in_flight
        flags = self._in_flight.value or StepSyncFlags(in_flight=True)
        if not action.has_uncommitted:
            flags = flags._replace(not_finite=False, stale=False, snapshot_cost=0)
        if action.inspect_state and not flags.in_flight and self._script.has_frozen:
            version = self._script.frozen_version(self._step)
            sees_change = action.hash_all and version != self._frozen_version
            has_changed = self._frozen_version is None or sees_change
            flags = flags._replace(has_frozen=True, frozen_changed=has_changed)
        agent = self._agent
        self._is_leaving = agent.is_leaving and agent.stop_wanted
        flags = flags._replace(
            stop=agent.stop_wanted,
            leaving=self._is_leaving,
            saving=agent.is_saving,
            negated_sync_cost=-0.001,
        )
        return actions.Observation(flags, self._list_folder() if self._rank == 0 else None)

    def _list_folder(self):
        """Returns what the watcher's thread would have by now, which is never quite up to date."""
        now = self._world.now
        storage = self._job.storage
        began = now - self._world.random.uniform(0, _LISTING_INTERVAL)
        if began > self._observed_at or began > self._listing.began + _LISTING_INTERVAL:
            awaited = self._machine.awaited_checkpoints
            found = frozenset(due for due in awaited if storage.serves(due, at=began))
            if not storage.is_down:
                self._listing = CheckpointDirStatus(began, found, awaited - found)
        self._observed_at = now
        return self._listing

    def _all_reduce(self, action):
        each = yield from self._together("sync", action.flags)
        return StepSyncFlags(*map(max, zip(*each, strict=True)))

    def _request_sync(self, action):
        askers, verdict = self._generation.sync_requests[action.step]
        askers.add(self._rank)
        deadline = self._world.now + _REQUEST_TIMEOUT
        while not verdict:
            if len(askers) == self._generation.size:
                verdict.append(True)
            elif self._world.now > deadline:
                self._world.tell("lone request", f"at step {action.step}")
                verdict.append(False)
            else:
                yield 0.05
        return verdict[0]

    # Snapshots

    def _take_snapshot(self, action):
        each_leaves = yield from self._together("snapshot", self._is_leaving)
        plan = self._generation.plan_without(each_leaves)
        version = self._script.frozen_version(self._step)
        if action.flags.frozen_changed:
            self._frozen_version = version
        parts = []
        base = action.base
        needs_base = base is None or self._job.snapshots[base].plan.leaving != plan.leaving
        if self._script.has_frozen and needs_base:
            base = self._next_id()
            parts.append(self._part(base, action.progress, to_save=False, base=base))
        snapshot = self._next_id()
        parts.append(self._part(snapshot, action.progress, to_save=action.to_save, base=base))
        for part in parts:
            self._generation.register(part, plan)

        self._in_flight = Signal()
        is_stale = self._script.has_frozen and version != self._frozen_version
        self._world.spawn(self._seal(parts, is_stale=is_stale), self._generation)
        yield 0.001
        return actions.SnapshotTaken(snapshot, base)

    def _part(self, snapshot, progress, *, to_save, base):
        return PartMetadata(snapshot, self._rank, progress, 0, 0, 0, 0, 0, to_save, base=base)

    def _next_id(self):
        return SnapshotId(self._generation.number, next(self._numbers))

    def _seal(self, parts, *, is_stale):
        """Checks the copy beside the training, and only then gives it to the agent."""
        world = self._world
        yield world.random.uniform(0.001, 0.03)
        if not self._script.is_finite(parts[0].progress.step):
            world.fire(self._in_flight, StepSyncFlags(not_finite=True))
        elif is_stale:
            world.tell("stale base")
            world.fire(self._in_flight, StepSyncFlags(stale=True))
        elif not all(map(self._agent.store, parts)):
            world.fire(self._in_flight, StepSyncFlags(short_of_memory=True))
        else:
            # The agent goes on with it even if the worker dies.
            world.spawn(self._replicate(parts), self._agent)

    def _replicate(self, parts):
        world = self._world
        flags = StepSyncFlags(snapshot_cost=0.002)
        for part in parts:
            for receiver in self._job.snapshots[part.snapshot].holders_of(self._rank)[1:]:
                committed = self._agent.committed
                yield world.random.uniform(0.005, 0.2)
                is_reachable = receiver.is_alive and receiver.generation == part.snapshot.generation
                if not is_reachable or world.chance(self._job.copy_failure_rate):
                    world.tell("failed copy", f"of {part.snapshot} to {receiver}")
                    world.fire(self._in_flight, flags._replace(replication_failed=True))
                    return
                receiver.commit(*committed)
                if not receiver.store(part._replace(is_copy=True)):
                    world.fire(self._in_flight, flags._replace(short_of_memory=True))
                    return
        world.fire(self._in_flight, flags)

    def _commit(self, action):
        self._job.promises.on_commit(action.snapshot)
        self._agent.commit(action.snapshot, action.step)
        if self._rank == 0:
            self._world.tell("commit", f"{action}")
            if action.to_save:
                self._agent.begin_saving(action.snapshot)
        yield 0

    def _discard(self, _action):
        yield self._in_flight
        self._agent.abandon(self._generation.number, self._rank)

    def _refuse(self, _action):
        yield from self._together("refuse", None)
        assert self._script.is_finite(self._machine.last_good_step)
        raise TrainingFailedError("NaN")

    # Checkpoints

    def _wait_for_saves(self, action):
        yield action.timeout if self._agent.is_saving else 0

    def _disable_snapshots(self, action):
        yield from self._together("disable", None)
        if self._rank == 0:
            self._world.tell("no more snapshots", action.reason)
        return True

    def _write_checkpoint(self, action):
        yield from self._together("write", None)
        if not self._script.is_finite(self._step):
            raise TrainingFailedError("NaN")
        is_written = None
        if self._rank == 0:
            is_written = yield from self._job.storage.write(action.progress)
        is_written, *_ = yield from self._together("written", is_written)
        if is_written is False and action.must_succeed:
            raise TrainingFailedError("the last checkpoint could not be written")
        return bool(is_written)

    def _supersede(self, action):
        self._job.promises.on_checkpoint_supersedes()
        self._agent.commit(self._next_id(), action.step)
        yield 0
