"""What must hold under every schedule. It watches from outside, and trusts no rank's view."""

from collections import defaultdict

from elastic.snapshot.metadata import NO_SNAPSHOT, SaveRequest

NOT_WHOLE = "a committed snapshot is not whole"
FREED_EARLY = "a snapshot was freed before a newer one committed"
NOT_WRITTEN = "a checkpoint that fell due was neither written nor reported"


class Promises:
    def __init__(self, job):
        self._job = job
        # The agents that have ever stored each part, by snapshot and rank.
        self._stored = defaultdict(set)
        # The newest committed snapshot, and the parts of it that each agent must keep.
        self._committed = None
        self._must_keep = {}
        self._newest_reported = 0

    def on_stored(self, agent, part):
        self._stored[part.snapshot, part.rank].add(agent)

    def on_reported(self, step):
        self._newest_reported = max(self._newest_reported, step)

    # A committed snapshot is always whole

    def on_commit(self, snapshot_id):
        newest = self._committed.id if self._committed else NO_SNAPSHOT
        if snapshot_id <= newest:
            return
        snapshots = self._job.snapshots
        snapshot = snapshots[snapshot_id]
        script = self._job.script
        assert script.is_finite(snapshot.step), f"{NOT_WHOLE}: {snapshot_id} has NaN"
        needed = [snapshot, *(snapshots[boundary] for boundary in snapshot.boundaries)]
        if script.has_frozen:
            base = snapshots[snapshot.base]
            is_current = script.frozen_version(base.step) == script.frozen_version(snapshot.step)
            assert is_current, f"{NOT_WHOLE}: {snapshot_id} has old frozen weights"
            needed += [snapshots[each.base] for each in needed]

        self._committed = snapshot
        self._must_keep = defaultdict(set)
        for each in needed:
            for rank in range(len(each.plan.nodes)):
                for agent in each.holders_of(rank):
                    is_stored = agent in self._stored[each.id, rank]
                    assert is_stored, f"{NOT_WHOLE}: {agent} lacks rank {rank} of {each.id}"
                    self._must_keep[agent].add((each.id, rank))
        for agent in self._must_keep:
            self.on_pool_changed(agent)

    def on_restore(self, step):
        """Checks that no step is lost while the replicas were enough."""
        snapshot = self._committed
        if snapshot is None or step >= snapshot.step:
            return
        plan = snapshot.plan
        staying = [agent for node, agent in enumerate(snapshot.agents) if node not in plan.leaving]
        lost = sum(not agent.is_alive for agent in staying)
        tolerated = min(self._job.script.replicas, len(staying) - 1)
        assert lost > tolerated, f"{NOT_WHOLE}: {snapshot.id} was lost with {lost} nodes"
        self._forget_committed()

    # None is freed before a newer one commits

    def on_pool_changed(self, agent):
        if agent.is_alive and agent in self._must_keep:
            freed = self._must_keep[agent] - {(part.snapshot, part.rank) for part in agent.parts()}
            assert not freed, f"{FREED_EARLY}: {agent} has dropped {sorted(freed)}"

    def on_checkpoint_supersedes(self):
        """Lets the agents free the committed snapshot, if storage has that step or a later one."""
        if self._committed and self._job.storage.has(self._committed.step):
            self._forget_committed()

    def _forget_committed(self):
        self._committed = None
        self._must_keep = {}

    # Every checkpoint that fell due is written or reported

    def on_stop(self, step):
        """Checks that a planned change, or the end of an epoch, has kept its step."""
        is_in_memory = self._committed is not None and self._committed.step == step
        is_kept = is_in_memory or self._job.storage.has(step) or self._newest_reported >= step
        assert is_kept, f"{NOT_WRITTEN}: the workers went on without keeping step {step}"

    def after_calm(self):
        """Checks that a job which has had the time has made up for every failed checkpoint."""
        for step, request in self._job.script.due_checkpoints().items():
            if step <= self._job.script.stormy_steps:
                is_written = self._job.storage.has(step, keep=request is SaveRequest.KEEP)
                assert is_written, f"{NOT_WRITTEN}: {request.name} of step {step} was not retried"

    def after_job(self):
        storage = self._job.storage
        for step, request in self._job.script.due_checkpoints().items():
            is_written = storage.has(step, keep=request is SaveRequest.KEEP)
            is_reported = self._newest_reported >= step
            assert is_written or is_reported, f"{NOT_WRITTEN}: {request.name} of step {step}"

    def after_undisturbed_job(self):
        """Checks that `step.save()` on all ranks, and a milestone, have saved that very step."""
        script = self._job.script
        steps = {checkpoint.id.step for checkpoint in self._job.storage.checkpoints}
        missing = set() if script.lone_requests else script.requested_checkpoints().keys() - steps
        assert not missing, f"{NOT_WRITTEN}: steps {sorted(missing)}, with no fault"
