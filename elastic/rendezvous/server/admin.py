"""Answers an operator: describes a job, and checks and applies the requests that change one."""

import difflib
import math
import time

from elastic.formatting import listed
from elastic.mesh import MeshError, MeshSpec
from elastic.rendezvous.coordinator.assignment import assign_ranks
from elastic.rendezvous.coordinator.membership import MAX_NODES, Node, is_valid_size
from elastic.rendezvous.coordinator.scheduling import SPARE_PREFIX
from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol.admin import (
    AdminRequest,
    Drain,
    ForceQuorum,
    JobView,
    NodeView,
    Resize,
    Stop,
    TrainingView,
)
from elastic.rendezvous.protocol.messages import JobState, Outcome, Size
from elastic.rendezvous.protocol.stored import StoredJob
from elastic.rendezvous.server.history import is_attended, latest_totals

_MOST_NAMES_SUGGESTED = 8


class AdminRequestError(Exception):
    """A request is refused, and nothing has changed. The message says why."""


def describe_job(
    job: StoredJob, coordinator: Coordinator | None, absence: str = "all its nodes have gone"
) -> JobView:
    """Builds what `status` shows. With no coordinator the job is over, or `absence` says why."""
    record = coordinator.record if coordinator else job.record
    size = record.resized or job.spec.size
    cause, error = _last_interruption(job, coordinator)
    state, reason = _job_state(record, coordinator, cause=cause, absence=absence)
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
        nodes=_describe_nodes(coordinator) if coordinator else (),
        generations=job.generations,
        training=_describe_training(job, coordinator),
        error=error,
        departures=job.departures,
    )


def _job_state(
    record: JobState, coordinator: Coordinator | None, *, cause: str, absence: str
) -> tuple[str, str]:
    """Returns one of `JOB_STATES`, and the reason for it."""
    if record.outcome is Outcome.FAILED:
        return "failed", cause
    if record.outcome is not None:
        return record.outcome.name.lower(), ""
    if coordinator is None:
        return "abandoned", _joined(cause, absence)
    if coordinator.running and record.halt is None:
        return "running", ""
    if coordinator.wait:
        return "waiting", _joined(cause, coordinator.wait.reason)
    if cause:
        return "restarting", cause
    return "waiting", "its nodes are getting ready"


def _last_interruption(job: StoredJob, coordinator: Coordinator | None) -> tuple[str, str]:
    """Returns why the job runs no generation, and the worker's error if there is one."""
    record = coordinator.record if coordinator else job.record
    if record.halt is None or record.outcome in (Outcome.FINISHED, Outcome.STOPPED):
        return "", ""
    if coordinator and coordinator.table.nodes and not coordinator.established:
        # It is being launched anew.
        return "", ""
    if not job.generations:
        return record.halt.reason, ""
    latest = job.generations[-1]
    return latest.end_reason or record.halt.reason, latest.error


def _joined(*reasons: str) -> str:
    return "; ".join(filter(None, reasons))


def _describe_training(job: StoredJob, coordinator: Coordinator | None) -> TrainingView | None:
    totals = latest_totals(job, coordinator)
    if totals is None or not math.isfinite(totals.began + totals.kept + totals.step_time):
        return None
    # With no node left the figures stay as they were, and no snapshot is in memory.
    now = job.attended or job.updated
    snapshot = None
    if coordinator and is_attended(coordinator):
        now = time.time()
        snapshot = coordinator.current.training.snapshot if coordinator.current else None
    # The clocks are those of two machines, so the time kept may seem the longer.
    wall_time = max(now - totals.began, totals.kept)
    return TrainingView(
        step=totals.step,
        step_time=totals.step_time,
        goodput=totals.kept / wall_time if totals.kept > 0 else 0.0,
        snapshot_step=snapshot.step if snapshot else None,
        snapshot_age=max(now - snapshot.time, 0.0) if snapshot else None,
    )


def _describe_nodes(coordinator: Coordinator) -> tuple[NodeView, ...]:
    views = [_describe_node(node, coordinator) for node in coordinator.table.nodes.values()]
    unheard = coordinator.running.unheard if coordinator.running else set()
    views += [
        NodeView(
            name=member.name,
            address="",
            workers=member.workers,
            state="missing",
            first_rank=member.first_rank,
        )
        for group_rank, member in enumerate(coordinator.members)
        if group_rank in unheard
    ]
    views.sort(key=lambda view: math.inf if view.first_rank is None else view.first_rank)
    return tuple(views)


def _describe_node(node: Node, coordinator: Coordinator) -> NodeView:
    info = node.info
    running = coordinator.running
    assignment = running.assignments.get(info.id) if running else None
    state, reason = _node_state(node, coordinator)
    slowness = None
    if running and state == "member":
        slowness = running.training.stragglers.slow.get(info.id)
    return NodeView(
        name=info.name,
        address=info.address,
        workers=info.workers,
        state=state,
        reason=f"slow: it {slowness}" if slowness else reason,
        first_rank=assignment.first_rank if assignment else None,
        slow=bool(slowness),
    )


def _node_state(node: Node, coordinator: Coordinator) -> tuple[str, str]:
    """Returns one of `NODE_STATES`, and the reason for it."""
    status = node.status
    running = coordinator.running
    if status.leaving or node.drain:
        return "leaving", status.leaving or "drained"
    if running and node.info.id in running.assignments:
        has_finished = running.assignments[node.info.id].group_rank in running.finished
        return ("finished" if has_finished else "member"), ""
    if entry := coordinator.quarantined().get(node.info.id):
        return "set-aside", _joined(entry.reason, status.unhealthy)
    if not status.warm:
        return "warming", ""
    if not running:
        return "waiting", ""
    reason = coordinator.wait.reason if coordinator.wait else ""
    return "spare", reason.removeprefix(SPARE_PREFIX)


def apply_request(request: AdminRequest, coordinator: Coordinator) -> str:
    """Changes the job, and returns a line for the operator. Raises `AdminRequestError`."""
    match request:
        case Drain():
            return _drain(request, coordinator)
        case Resize():
            return _resize(request, coordinator)
        case Stop():
            coordinator.stop()
            return f"job {request.job} is stopping"
        case ForceQuorum():
            return _force_quorum(request, coordinator)


def _force_quorum(request: ForceQuorum, coordinator: Coordinator) -> str:
    if not (coordinator.wait and coordinator.wait.lacks_quorum):
        raise AdminRequestError(f"job {request.job} is not waiting for a quorum.")
    coordinator.force_quorum()
    return f"job {request.job} goes on with the nodes that are here"


def _drain(request: Drain, coordinator: Coordinator) -> str:
    nodes = coordinator.table.nodes.values()
    named = [node.info for node in nodes if request.node in (node.info.name, node.info.address)]
    if not named:
        names = [node.info.name for node in nodes]
        closest = difflib.get_close_matches(request.node, names, _MOST_NAMES_SUGGESTED, cutoff=0)
        raise AdminRequestError(
            f"job {request.job} has no node {request.node}. It has {listed(closest) or 'none'}."
        )
    for info in named:
        coordinator.drain(info.id)
    answer = f"draining {listed([info.name for info in named])}"
    staying = [node.info for node in nodes if not (node.drain or node.status.leaving)]
    if assign_ranks(coordinator.spec, staying, {}, coordinator.sizes) is None:
        answer += "; the job will wait for more nodes"
    return answer


def _resize(request: Resize, coordinator: Coordinator) -> str:
    size = Size(request.min_nodes, request.max_nodes, request.node_counts)
    if not is_valid_size(size):
        raise AdminRequestError(
            f"a size is MIN:MAX or a list, with 1 <= MIN <= MAX <= {MAX_NODES}."
        )
    spec = coordinator.spec.with_size(size)
    present = [node.info for node in coordinator.table.nodes.values()]
    fits_now = assign_ranks(spec, present, {}) is not None
    if present and not fits_now:
        # More nodes like the first must be able to form the mesh.
        try:
            MeshSpec.parse(spec.mesh).check_fits(
                size.min_nodes, size.max_nodes, present[0].workers, only=size.node_counts
            )
        except MeshError as error:
            raise AdminRequestError(str(error)) from None
    coordinator.resize(size)
    answer = f"job {request.job} is resized to {size}"
    return answer if fits_now else f"{answer}, and will wait for more nodes"
