"""Takes one rank's part of a snapshot, with a placement plan and frozen weights to go with it."""

import logging
import time
from functools import partial

from elastic.checkpoint.state.flatten import FlatState
from elastic.runtime.recovery import step_sync
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.decisions.actions import SnapshotTaken, StepSyncFlags, TakeSnapshot
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.runtime.recovery.state.rng import RngState
from elastic.snapshot.client import frozen
from elastic.snapshot.client.agent import AgentClient
from elastic.snapshot.client.frozen import FrozenWeights
from elastic.snapshot.client.writer import SnapshotWriter
from elastic.snapshot.metadata import SnapshotId, TrainingProgress

log = logging.getLogger(__name__)

# Planning and copying the frozen weights are normally one-offs. So the first few times are left
# out of the cost that sets the interval between snapshots.
_UNTIMED_SETUPS = 2


class Snapshotter:
    """Writes the state, and its frozen weights as a base snapshot, into the agent's buffers."""

    def __init__(
        self, context: RecoveryContext, agent: AgentClient, frozen_weights: FrozenWeights
    ) -> None:
        self._context = context
        self._agent = agent
        self._frozen = frozen_weights
        self._rng = RngState(context.device)
        make_writer = partial(
            SnapshotWriter,
            agent,
            rank=context.rank,
            nodes=context.node_of_rank,
            peers=context.peers,
            locations=context.locations,
        )
        self.writer = make_writer(guard=context.finite_checker)
        self._base_writer = make_writer(guard=None)
        self._planned_bytes: dict[SnapshotWriter, int] = {}
        self._plans_made = 0
        self._bases_taken = 0
        # Whether this rank's node is to leave the job, as of the last sync.
        self.is_leaving = False
        # The seconds for which the last snapshot has stalled the training.
        self.pause = 0.0

    @property
    def state_bytes(self) -> int:
        return sum(self._planned_bytes.values())

    def take(self, action: TakeSnapshot, flat: FlatState) -> SnapshotTaken:
        """Takes a snapshot. If memory is short, the agent says so at the next sync."""
        context = self._context
        flags = action.flags
        began = time.monotonic()

        needs_plan = self._add_gradients(flat) if flags.has_gradients else flags.structure_changed
        if needs_plan or flags.leaving:
            self._make_plan(self.writer, flat)
            self._plans_made += 1
            if self._plans_made <= _UNTIMED_SETUPS:
                began = time.monotonic()
        # Comparing waits for the step's own work on a device, which is no cost of a snapshot.
        waited = _seconds_waited(flat)
        self.writer.compare_replicas(flat, context.replica_check, hash_all=action.is_hashed)
        began += _seconds_waited(flat) - waited

        if flags.frozen_changed:
            self._frozen.rename(flat, bool(flags.has_frozen), action.progress)
        progress = action.progress._replace(frozen=self._frozen.name)
        base = action.base
        has_memory = True
        if progress.frozen and self._needs_base(base):
            base = context.next_snapshot_id()
            has_memory = self._take_base(base, flat, progress)
            self._bases_taken += 1
            if self._bases_taken <= _UNTIMED_SETUPS:
                began = time.monotonic()

        snapshot = context.next_snapshot_id()
        self.writer.forget_last_part()
        setup_seconds = None
        if has_memory:
            # Renaming the frozen weights has hashed them too.
            is_hashed = action.is_hashed or flags.frozen_changed
            setup_seconds = self.writer.take(
                flat,
                generators=self._rng.dump(),
                snapshot=snapshot,
                progress=progress,
                to_save=action.to_save,
                base=base,
                may_be_retaken=not action.is_hashed,
                is_base_current=None if is_hashed else self._frozen.background_check(flat),
            )
        self.pause = flat.seconds + time.monotonic() - began - (setup_seconds or 0.0)
        return SnapshotTaken(snapshot, base)

    def hand_over(self, snapshots: list[SnapshotId]) -> None:
        """Moves earlier snapshots off the nodes that leave, if they may take every copy along."""
        context = self._context
        leaving = self.writer.plan.leaving
        staying = [peer for node, peer in enumerate(context.peers) if node not in leaving]
        if not staying or len(leaving) <= context.config.replicas:
            return
        node = context.node_of_rank[context.rank]

        def send() -> None:
            if node in leaving:
                self._agent.hand_over(context.rank, snapshots, staying[node % len(staying)])

        log.debug("nodes %s hand over %s", leaving, snapshots)
        context.rank_sync("hand over the state").gather(send)

    def _add_gradients(self, flat: FlatState) -> bool:
        """Adds the pending gradients. Returns whether any rank then needs a new plan."""
        context = self._context
        this_extra_state().add_pending_gradients(flat, context.rank_sync("take a snapshot"))
        own = StepSyncFlags(structure_changed=not self.writer.has_plan_for(flat))
        return bool(step_sync.all_reduce(own, context.group).structure_changed)

    def _make_plan(self, writer: SnapshotWriter, flat: FlatState) -> None:
        context = self._context
        ranks = context.rank_sync("take a snapshot")
        writer.make_plan(flat, ranks, self.is_leaving, context.config.replicas)
        zone = writer.plan.domains.oversized_zone
        if zone is not None and context.config.replicas and not writer.plan.leaving:
            which = f"in zone {zone}" if zone else "with no --zone"
            context.say_once(
                f"the nodes {which} are too many for the others to hold their snapshots, so those "
                "go to other machines only. Losing all of them at once needs a checkpoint, unless "
                "a quarter of the nodes run elsewhere"
            )
        if writer.plan.nbytes > self._planned_bytes.get(writer, 0):
            self._planned_bytes[writer] = writer.plan.nbytes
            if context.rank == 0:
                self._agent.report_state_size(self.state_bytes, len(context.peers))

    def _needs_base(self, base: SnapshotId | None) -> bool:
        if base is None:
            return True
        leaving = self.writer.plan.leaving
        return bool(leaving) and self._base_writer.plan.is_under_replicated_without(leaving)

    def _take_base(self, base: SnapshotId, flat: FlatState, progress: TrainingProgress) -> bool:
        """Takes a snapshot of the frozen weights. Returns whether there was memory for it."""
        log.debug("taking the frozen weights as %s", base)
        weights = FlatState(frozen.state_of(flat), self._context.rank, self._context.size)
        self._make_plan(self._base_writer, weights)
        setup_seconds = self._base_writer.take(
            weights, generators=b"", snapshot=base, progress=progress, to_save=False, base=base
        )
        return setup_seconds is not None


def _seconds_waited(flat: FlatState) -> float:
    devices = {tensor.device for tensor in flat.tensors.values()}
    return sum(device.waited_seconds for device in devices if device)
