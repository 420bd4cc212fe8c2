"""Decides when to start a generation, and when to stop one so that the job can grow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from elastic.formatting import count, seconds
from elastic.mesh import MeshSpec
from elastic.rendezvous.coordinator import assignment
from elastic.rendezvous.coordinator.assignment import RankAssignment, assign_ranks
from elastic.rendezvous.protocol.messages import (
    JobSpec,
    NodeAssignment,
    NodeInfo,
    SizeHistory,
    Wait,
)

# A node that never warms up, or a steady trickle of arrivals, delays the others only this long.
LAST_CALL_EXTENSION = 60.0
SPARE_PREFIX = "waiting as a spare: "


@dataclass(frozen=True)
class Candidate:
    """A node that could be a member of the next generation."""

    node: NodeInfo
    arrived: float
    # When it was first able to start workers; None if it is not.
    ready_since: float | None


@dataclass(frozen=True)
class Deferral:
    """The decision to do nothing for now."""

    # What to tell the nodes, if it is worth a line.
    wait: Wait | None = None
    # When to decide again, if no event comes first.
    until: float = math.inf


def plan_generation(
    spec: JobSpec,
    candidates: Sequence[Candidate],
    previous: Mapping[str, NodeAssignment],
    *,
    sizes: SizeHistory,
    last_call: bool,
    now: float,
) -> RankAssignment | Deferral:
    """Returns the generation to propose while none runs, or why there is none yet."""
    ranks = assign_ranks(spec, _ready(candidates), previous, sizes)
    if ranks is None:
        present = [candidate.node for candidate in candidates]
        if assign_ranks(spec, present, previous, sizes):
            # Enough nodes are here, and some are still warming up.
            return Deferral()
        why = _explain_given_up(assign_ranks(spec, present, previous), sizes)
        why = why or _explain_shortfall(spec, present)
        return Deferral(Wait(f"waiting for nodes: {why}", short_of_nodes=True))
    if last_call:
        closes_at = _last_call_closes_at(spec, ranks, candidates, previous)
        if now < closes_at:
            return Deferral(until=closes_at)
    return ranks


def plan_growth(
    spec: JobSpec,
    candidates: Sequence[Candidate],
    members: Mapping[str, NodeAssignment],
    *,
    sizes: SizeHistory,
    running_since: float,
    now: float,
) -> RankAssignment | Deferral:
    """Returns a larger generation than the running one, or why the spares stay spares."""
    if len(members) >= spec.max_nodes:
        return wait_as_spare(f"the job has its {count(spec.max_nodes, 'node')}")
    if math.isinf(spec.grow_interval):
        return wait_as_spare("--grow-interval is never")

    present = (candidate.node for candidate in candidates)
    world_size = sum(node.workers for node in present if node.id in members)
    ready = _ready(candidates)
    ranks = assign_ranks(spec, ready, members, sizes)
    if ranks is None or ranks.mesh.world_size <= world_size:
        if len(ready) < len(candidates):
            return Deferral()
        why = _explain_given_up(assign_ranks(spec, ready, members), sizes)
        return wait_as_spare(why or _explain_no_larger(spec, len(members), len(ready)))

    allowed_at = running_since + spec.grow_interval
    if now < allowed_at:
        why = f"the job grows at most every {seconds(spec.grow_interval)}"
        return wait_as_spare(why, until=allowed_at)
    closes_at = _last_call_closes_at(spec, ranks, candidates, members)
    if now < closes_at:
        return Deferral(until=closes_at)
    return ranks


def wait_as_spare(why: str, until: float = math.inf) -> Deferral:
    return Deferral(Wait(SPARE_PREFIX + why), until)


def _ready(candidates: Sequence[Candidate]) -> list[NodeInfo]:
    return [candidate.node for candidate in candidates if candidate.ready_since is not None]


def _last_call_closes_at(
    spec: JobSpec,
    ranks: RankAssignment,
    candidates: Sequence[Candidate],
    members: Mapping[str, NodeAssignment],
) -> float:
    """Returns until when to wait for more nodes, so that a group of them costs one restart.

    That is until all are warm and no more come.
    """
    newcomers = [candidate for candidate in candidates if candidate.node.id not in members]
    if not newcomers or len(ranks.nodes) == spec.max_nodes:
        return -math.inf
    ready_times = [new.ready_since for new in newcomers if new.ready_since is not None]
    latest = min(ready_times, default=-math.inf) + spec.last_call_timeout + LAST_CALL_EXTENSION
    if len(ready_times) < len(newcomers):
        return latest
    if len(candidates) >= spec.max_nodes:
        return -math.inf
    last_arrival = max(new.arrived for new in newcomers)
    return min(latest, last_arrival + spec.last_call_timeout)


def _explain_given_up(ranks: RankAssignment | None, sizes: SizeHistory) -> str:
    if ranks is None:
        return ""
    failed = assignment.find_failed_size(ranks.mesh.world_size, ranks.nodes, sizes.given_up)
    return failed.reason if failed else ""


def _explain_no_larger(spec: JobSpec, members: int, ready: int) -> str:
    next_count = next(nodes for nodes in spec.size.counts if nodes > members)
    if spec.node_counts and ready < next_count:
        return f"the next size in --nnodes {spec.size} is {next_count}"
    return f"--mesh {spec.mesh} needs {MeshSpec.parse(spec.mesh).requirement()}"


def _explain_shortfall(spec: JobSpec, present: Sequence[NodeInfo]) -> str:
    if len(present) < spec.min_nodes:
        return f"{len(present)} of the {spec.min_nodes} needed are here"
    workers = sum(node.workers for node in present)
    within = f" within --nnodes {spec.size}" if spec.node_counts else ""
    return (
        f"--mesh {spec.mesh} needs {MeshSpec.parse(spec.mesh).requirement()}, "
        f"and no choice among the {count(len(present), 'node')} here "
        f"({count(workers, 'worker')}) gives that{within}"
    )
