"""From a coordinator's state to what an operator sees."""

import math
import time

from elastic.rendezvous.coordinator import Coordinator
from elastic.rendezvous.messages import Outcome
from elastic.rendezvous.roster import Node
from elastic.rendezvous.stored import StoredJob
from elastic.rendezvous.views import JobView, NodeView, TrainingView


def describe_job(job: StoredJob, coordinator: Coordinator | None) -> JobView:
    """With no coordinator, the job is over or all its nodes have gone."""
    record = coordinator.record if coordinator else job.record
    size = record.resized or job.spec
    state, reason = _state(job, coordinator)
    return JobView(
        name=job.name,
        run=record.run,
        state=state,
        reason=reason,
        min_nodes=size.min_nodes,
        max_nodes=size.max_nodes,
        node_counts=size.node_counts,
        mesh_spec=job.spec.mesh,
        restart_count=record.generation.restart_count if record.generation else 0,
        restarts_spent=record.restarts_spent,
        max_restarts=job.spec.max_restarts,
        nodes=_nodes(coordinator) if coordinator else (),
        generations=job.generations,
        training=_training(job, coordinator),
    )


def _training(job: StoredJob, coordinator: Coordinator | None) -> TrainingView | None:
    tally = coordinator.tally if coordinator else job.record.tally
    if tally is None or not math.isfinite(tally.began + tally.kept + tally.step_time):
        return None
    now = time.time() if coordinator else job.updated
    # The clocks are those of two machines.
    goodput = tally.kept / max(now - tally.began, tally.kept) if tally.kept > 0 else 0.0
    attendance = coordinator.attendance if coordinator else None
    if not (snapshot := attendance.training.snapshot if attendance else None):
        return TrainingView(tally.step, tally.step_time, goodput)
    age = max(now - snapshot.time, 0.0)
    return TrainingView(tally.step, tally.step_time, goodput, snapshot.step, age)


def _state(job: StoredJob, coordinator: Coordinator | None) -> tuple[str, str]:
    record = coordinator.record if coordinator else job.record
    cause = record.halt.reason if record.halt else ""
    if record.outcome is not None:
        return record.outcome.name.lower(), cause if record.outcome is Outcome.FAILED else ""
    if coordinator is None:
        return "abandoned", "all its nodes have gone"
    if coordinator.running and record.halt is None:
        return "running", ""
    if coordinator.wait:
        return "waiting", coordinator.wait.reason
    return ("restarting", cause) if cause else ("waiting", "its nodes are getting ready")


def _nodes(coordinator: Coordinator) -> tuple[NodeView, ...]:
    views = [_node(node, coordinator) for node in coordinator.roster.nodes.values()]
    unheard = coordinator.running.unheard if coordinator.running else set()
    views += [
        NodeView(member.name, "", member.workers, "missing", "", member.first_rank)
        for seat, member in enumerate(coordinator.members)
        if seat in unheard
    ]
    return tuple(sorted(views, key=lambda view: (view.first_rank is None, view.first_rank or 0)))


def _node(node: Node, coordinator: Coordinator) -> NodeView:
    info, status, running = node.info, node.status, coordinator.running
    seat = running.seats.get(info.id) if running else None
    if status.leaving or node.drain:
        state, reason = "leaving", status.leaving or "drained"
    elif running and seat:
        state, reason = "finished" if seat.group_rank in running.finished else "member", ""
    elif entry := coordinator.set_aside().get(info.id):
        state, reason = "set-aside", "; ".join(filter(None, [entry.reason, status.unhealthy]))
    elif not status.warm:
        state, reason = "warming", ""
    elif not running:
        state, reason = "waiting", ""
    else:
        wait = coordinator.wait
        state, reason = "spare", wait.reason.removeprefix("waiting as a spare: ") if wait else ""
    first_rank = seat.first_rank if seat else None
    slow = running.training.stragglers.slow.get(info.id) if running and state == "member" else None
    reason = f"slow: it {slow}" if slow else reason
    return NodeView(info.name, info.address, info.workers, state, reason, first_rank, bool(slow))
