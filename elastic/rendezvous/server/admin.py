"""An operator's orders to a job: checked, and then given to its coordinator."""

import difflib
import math
import time
from dataclasses import replace

from elastic.formatting import listed
from elastic.mesh import MeshError, MeshSpec
from elastic.rendezvous.coordinator.assignment import assign_ranks
from elastic.rendezvous.coordinator.membership import MAX_NODES, Node, is_valid_size
from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol.admin import Drain, JobView, NodeView, Resize, Stop, TrainingView
from elastic.rendezvous.protocol.messages import Outcome, Size
from elastic.rendezvous.server.storage import StoredJob

# MERGED
# From a coordinator's state to what an operator sees.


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
    tally = coordinator.totals if coordinator else job.record.tally
    if tally is None or not math.isfinite(tally.began + tally.kept + tally.step_time):
        return None
    now = time.time() if coordinator else job.updated
    # The clocks are those of two machines.
    goodput = tally.kept / max(now - tally.began, tally.kept) if tally.kept > 0 else 0.0
    attendance = coordinator.current if coordinator else None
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
    views = [_node(node, coordinator) for node in coordinator.table.nodes.values()]
    unheard = coordinator.running.unheard if coordinator.running else set()
    views += [
        NodeView(member.name, "", member.workers, "missing", "", member.first_rank)
        for seat, member in enumerate(coordinator.members)
        if seat in unheard
    ]
    return tuple(sorted(views, key=lambda view: (view.first_rank is None, view.first_rank or 0)))


def _node(node: Node, coordinator: Coordinator) -> NodeView:
    info = node.info
    status = node.status
    running = coordinator.running
    seat = running.assignments.get(info.id) if running else None
    if status.leaving or node.drain:
        state = "leaving"
        reason = status.leaving or "drained"
    elif running and seat:
        state = "finished" if seat.group_rank in running.finished else "member"
        reason = ""
    elif entry := coordinator.quarantined().get(info.id):
        state = "set-aside"
        reason = "; ".join(filter(None, [entry.reason, status.unhealthy]))
    elif not status.warm:
        state = "warming"
        reason = ""
    elif not running:
        state = "waiting"
        reason = ""
    else:
        wait = coordinator.wait
        state = "spare"
        reason = wait.reason.removeprefix("waiting as a spare: ") if wait else ""
    first_rank = seat.first_rank if seat else None
    slow = running.training.stragglers.slow.get(info.id) if running and state == "member" else None
    reason = f"slow: it {slow}" if slow else reason
    return NodeView(info.name, info.address, info.workers, state, reason, first_rank, bool(slow))


Order = Drain | Resize | Stop


class AdminRequestError(Exception):
    """The message says why not, and nothing has changed."""


def carry_out(order: Order, coordinator: Coordinator) -> str:
    match order:
        case Drain():
            return _drain(order, coordinator)
        case Resize():
            return _resize(order, coordinator)
        case Stop():
            coordinator.stop()
            return f"job {order.job} is stopping"


def _drain(order: Drain, coordinator: Coordinator) -> str:
    nodes = coordinator.table.nodes.values()
    named = [node.info for node in nodes if order.node in (node.info.name, node.info.address)]
    if not named:
        names = difflib.get_close_matches(order.node, [n.info.name for n in nodes], 8, cutoff=0)
        raise AdminRequestError(
            f"job {order.job} has no node {order.node}. It has {listed(names) or 'none'}."
        )
    for info in named:
        coordinator.drain(info.id)
    staying = [node.info for node in nodes if not (node.drain or node.status.leaving)]
    short = assign_ranks(coordinator.spec, staying, {}, coordinator.sizes) is None
    then = "; the job will wait for more nodes" if short else ""
    return f"draining {listed([info.name for info in named])}{then}"


def _resize(order: Resize, coordinator: Coordinator) -> str:
    size = Size(order.min_nodes, order.max_nodes, order.node_counts)
    if not is_valid_size(size):
        raise AdminRequestError(
            f"a size is MIN:MAX or a list, with 1 <= MIN <= MAX <= {MAX_NODES}."
        )
    spec = replace(coordinator.spec, **vars(size))
    present = [node.info for node in coordinator.table.nodes.values()]
    fits_now = assign_ranks(spec, present, {}) is not None
    try:
        if present and not fits_now:
            MeshSpec.parse(spec.mesh).check_fits(
                size.min_nodes, size.max_nodes, present[0].workers, only=size.node_counts
            )
    except MeshError as error:
        raise AdminRequestError(str(error)) from None
    coordinator.resize(size)
    then = "" if fits_now else ", and will wait for more nodes"
    return f"job {order.job} is resized to {size}{then}"
