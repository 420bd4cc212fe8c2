"""A job: its generations, how each restores, and the faults that strike it."""

import functools
import itertools
from collections import defaultdict
from typing import NamedTuple

from elastic.checkpoint.state.entries import TensorEntry
from elastic.dtypes import BY_NAME
from elastic.net.address import AgentAddress
from elastic.runtime.recovery.decisions import actions
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.client.placement import PlacementPlan
from elastic.snapshot.metadata import Location, SnapshotId, TrainingProgress
from tests.unit.runtime.recovery.simulation.agent import Agent, Storage
from tests.unit.runtime.recovery.simulation.promises import Promises
from tests.unit.runtime.recovery.simulation.rank import Rank
from tests.unit.runtime.recovery.simulation.script import Script
from tests.unit.runtime.recovery.simulation.world import Signal, World

_TIME_LIMIT = 5000
_MAX_NODES = 5


class Snapshot(NamedTuple):
    """What is true of a snapshot, whoever still has a part of it."""

    id: SnapshotId
    progress: TrainingProgress
    base: SnapshotId | None
    plan: PlacementPlan
    agents: list[Agent]

    @property
    def step(self):
        return self.progress.step

    @property
    def boundaries(self):
        return [boundary.snapshot for boundary in self.progress.kept_boundaries]

    def holders_of(self, rank):
        """Returns the agent of that rank, and then those that get a copy of its part."""
        node = self.plan.nodes[rank]
        receivers = [int(address.id) for address in self.plan.receivers(node)]
        return [self.agents[index] for index in (node, *receivers)]


@functools.cache
def _plan(*, nodes, workers, leaving, replicas, is_sharded):
    ranks = range(nodes * workers)
    grid = Grid.of_ranks(list(ranks))
    layout = Layout(grid, (Split(0, 0),)) if is_sharded else Layout(grid)
    table = {("weight",): TensorEntry(BY_NAME["int8"], (120,), layout, "numpy")}
    peers = [AgentAddress(str(node), "", 0) for node in range(nodes)]
    node_of_rank = [rank // workers for rank in ranks]
    return PlacementPlan(
        table,
        value_groups=[list(ranks)],
        nodes=node_of_rank,
        peers=peers,
        locations=[Location()] * nodes,
        leaving=list(leaving),
        replicas=replicas,
    )


class Generation:
    """One set of workers. They die together, as the launcher sees to."""

    def __init__(self, job, number, agents):
        self.job = job
        self.number = number
        self.agents = agents
        self.size = len(agents) * job.script.workers
        self.is_alive = True
        self.ended = Signal()
        # By step: the ranks that have asked for a sync, and the verdict once there is one.
        self.sync_requests = defaultdict(lambda: (set(), []))
        self._exits = 0
        self._collective = None

    def agent_of(self, rank):
        return self.agents[rank // self.job.script.workers]

    def plan_without(self, each_leaves):
        script = self.job.script
        leaving = {rank // script.workers for rank, leaves in enumerate(each_leaves) if leaves}
        return _plan(
            nodes=len(self.agents),
            workers=script.workers,
            leaving=tuple(sorted(leaving)),
            replicas=script.replicas,
            is_sharded=script.is_sharded,
        )

    def register(self, part, plan):
        snapshot = Snapshot(part.snapshot, part.progress, part.base, plan, self.agents)
        self.job.snapshots.setdefault(part.snapshot, snapshot)

    def all_gather(self, what, rank, value):
        if self._collective is None:
            self._collective = what, {}, Signal()
        expected, values, done = self._collective
        assert what == expected, f"the ranks are out of step: {what} meets {expected}"
        values[rank] = value
        if len(values) == self.size:
            self._collective = None
            self.job.world.fire(done)
        yield done
        return [values[each] for each in range(self.size)]

    def on_exit(self):
        self._exits += 1
        if self._exits == self.size:
            self.end(is_clean=True)

    def end(self, *, is_clean):
        if self.is_alive:
            self.is_alive = False
            self.job.world.fire(self.ended, is_clean)


class Job:
    is_alive = True

    def __init__(self, seed):
        self.world = World(seed)
        self.script = Script(self.world.random)
        self.promises = Promises(self)
        self.storage = Storage(self)
        self.snapshots = {}
        self.copy_failure_rate = 0.0
        self._names = itertools.count()
        self._agents = []
        self._generation = None
        self._step = 0
        self._has_failed = False
        self._has_ended = False
        self._is_calm = False
        self._faults = self.world.random.choice([0, 1, 2, 3, 5, 8])
        # The kind of action just before which the next kill strikes.
        self._kill_before = None

    def run(self):
        self.world.tell("script", str(self.script))
        for _ in range(self.script.nodes):
            self._add_node()
        self.world.spawn(self._run_generations(), self)
        self.world.spawn(self._strike(), self)
        self.world.run(until=lambda: self._has_ended, limit=_TIME_LIMIT)
        if self._has_failed:
            return
        self.promises.after_job()
        if not self._faults:
            self.promises.after_undisturbed_job()

    def fail(self, reason):
        self.world.tell("job fails", reason)
        self._has_failed = True

    def on_step(self, step):
        self._step = step
        if step > self.script.stormy_steps:
            self._is_calm = True
        if self._is_calm and step == self.script.total:
            self.promises.after_calm()

    def on_action(self, agent, action):
        if type(action) is self._kill_before and not self._is_calm and self.world.chance(0.3):
            self._kill_before = None
            self._kill(self.world.random.choice([agent, None]))

    # Generations

    def _run_generations(self):
        for number in itertools.count(1):
            yield self.world.random.uniform(0.01, 1)
            if not self._members():
                self._add_node()
            generation = Generation(self, number, self._members())
            self._generation = generation
            start, boundary = self._restore(generation)
            self._step = start.step
            for rank in range(generation.size):
                self.world.spawn(Rank(generation, rank, start).run(boundary), generation)
            yield generation.ended
            is_clean = generation.ended.value
            if self._has_failed or (is_clean and self._step == self.script.total):
                break
            for agent in generation.agents:
                if agent.is_leaving:
                    self.world.spawn(agent.exit(), agent)

        # A node that is lost after the workers have finished could report nothing.
        self._is_calm = True
        for agent in self._agents:
            self.world.spawn(agent.exit(), agent)
        while any(agent.is_alive for agent in self._agents):
            yield 0.5
        self._has_ended = True

    def _members(self):
        return [agent for agent in self._agents if agent.is_alive and not agent.is_leaving]

    def _add_node(self):
        self._agents.append(Agent(self, f"node{next(self._names)}"))

    def _restore(self, generation):
        """Chooses between memory and storage as `Restorer` does.

        Returns where to start, and the snapshot with which that epoch began, if it is whole.
        """
        number = generation.number
        start = TrainingProgress("run", number, number, 0, 0, None)
        committed = max(agent.committed for agent in self._agents if agent.is_alive)
        snapshot = self.newest_whole(at_most=SnapshotId(number, 0))
        stored = max((checkpoint.id for checkpoint in self.storage.checkpoints), default=None)
        if stored and (snapshot is None or stored > CheckpointId.of(snapshot.progress)):
            snapshot = None
            start = start._replace(step=stored.step)
            committed = SnapshotId(number, 0), stored.step
            self.world.tell("restore from storage", f"step {start.step} on {generation.agents}")
            self.promises.on_checkpoint_supersedes()
        elif snapshot:
            found = snapshot.progress
            start = start._replace(step=found.step, pending=found.pending, unsaved=found.unsaved)
            self.world.tell("restore from memory", f"{snapshot.id} on {generation.agents}")
        self.promises.on_restore(start.step)
        for agent in generation.agents:
            agent.generation = number
            agent.stop_wanted = False
            agent.on_restored(committed, snapshot and snapshot.id)
        if snapshot is None:
            return start, None
        self._save_owed(generation, snapshot.id)
        if snapshot.step in self.script.epoch_ends:
            return start, snapshot
        boundaries = (self.snapshots[each] for each in snapshot.boundaries)
        return start, next(filter(self._is_whole, boundaries), None)

    def _save_owed(self, generation, restored):
        owed = [
            (part.snapshot, -node)
            for node, agent in enumerate(generation.agents)
            for part in agent.parts()
            if part.to_save and part.progress.save_request and not part.is_copy
            if part.snapshot <= restored
        ]
        if owed:
            snapshot, negated_node = max(owed)
            generation.agents[-negated_node].begin_saving(snapshot)

    def newest_whole(self, *, at_most):
        ids = {part.snapshot for part in self._live_parts() if part.is_resumable}
        candidates = [self.snapshots[each] for each in sorted(ids, reverse=True) if each <= at_most]
        return next(filter(self._is_whole, candidates), None)

    def _is_whole(self, snapshot):
        parts = [part for part in self._live_parts() if part.snapshot == snapshot.id]
        whole = {part.rank for part in parts if not part.is_copy}
        some = {part.rank for part in parts}
        if not (whole and snapshot.plan.is_covered(whole, some)):
            return False
        return snapshot.base in (None, snapshot.id) or self._is_whole(self.snapshots[snapshot.base])

    def _live_parts(self):
        return [part for agent in self._agents if agent.is_alive for part in agent.parts()]

    # Faults

    def _strike(self):
        random = self.world.random
        script = self.script
        faults = [
            self._kill_worker,
            self._kill_node,
            self._kill_in_protocol,
            self._preempt_node,
            self._grow,
            self._fail_copies,
            self._slow_storage,
            self._break_storage,
            self._exhaust_memory,
        ]
        weights = [2, 3, 3, 2, 1, 3, 3, 2, 1]
        duration = 1 + script.stormy_steps * (script.step_time(1) + 0.05)
        for fault in random.choices(faults, weights, k=self._faults):
            yield random.uniform(0, 2 * duration / self._faults)
            if self._is_calm:
                return
            self.world.spawn(fault(), self)

    def _some_member(self):
        members = self._members()
        return self.world.random.choice(members) if members else None

    def _kill(self, agent):
        """Kills a node, or with None only a worker."""
        self.world.tell("node killed" if agent else "worker killed", str(agent or ""))
        if agent:
            agent.is_alive = False
            if self.world.chance(0.6):
                self._add_node()
        if self._generation:
            self._generation.end(is_clean=False)

    def _ask_to_stop(self):
        generation = self._generation
        for agent in generation.agents if generation else ():
            yield self.world.random.uniform(0, 0.02)
            if generation.is_alive:
                agent.stop_wanted = True

    def _kill_worker(self):
        self._kill(None)
        yield 0

    def _kill_node(self):
        self._kill(self._some_member())
        yield 0

    def _kill_in_protocol(self):
        moments = [actions.Commit, actions.TakeSnapshot, actions.WaitForSaves, actions.AllReduce]
        self._kill_before = self.world.random.choice(moments)
        yield 0

    def _preempt_node(self):
        agent = self._some_member()
        if agent and self._generation and agent in self._generation.agents:
            self.world.tell("node preempted", str(agent))
            agent.is_leaving = True
            agent.stop_wanted = True
            yield from self._ask_to_stop()

    def _grow(self):
        if len(self._members()) < _MAX_NODES:
            self.world.tell("node added")
            self._add_node()
            yield from self._ask_to_stop()

    def _fail_copies(self):
        self.copy_failure_rate = self.world.random.choice([0.2, 1.0])
        yield self.world.random.uniform(0.1, 2)
        self.copy_failure_rate = 0.0

    def _slow_storage(self):
        self.world.tell("slow storage")
        self.storage.is_slow = True
        yield self.world.random.uniform(1, 10)
        self.storage.is_slow = False

    def _break_storage(self):
        self.world.tell("storage down")
        self.storage.is_down = True
        yield self.world.random.uniform(0.5, 5)
        self.storage.is_down = False

    def _exhaust_memory(self):
        agent = self._some_member()
        if agent:
            agent.is_short_of_memory = True
            yield self.world.random.uniform(0.1, 2)
            agent.is_short_of_memory = False
