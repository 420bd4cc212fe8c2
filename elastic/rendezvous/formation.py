"""When to start a generation, and when to stop one so that the job can grow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from elastic.mesh import MeshSpec
from elastic.phrases import count, seconds
from elastic.rendezvous.messages import JobSpec, NodeInfo, Seat, SizeHistory, Wait
from elastic.rendezvous.seating import Seating, failure_of, seat_nodes

# A node that never warms up, or a steady trickle of arrivals, delays the others only this long.
LAST_CALL_EXTENSION = 60.0


@dataclass(frozen=True)
class Candidate:
    node: NodeInfo
    arrived: float
    # When it was first able to start workers; None if it is not.
    ready_since: float | None


@dataclass(frozen=True)
class Hold:
    """Not yet. `wait` is what to tell the nodes, if it is worth a line."""

    wait: Wait | None = None
    until: float = math.inf


def next_generation(
    spec: JobSpec,
    candidates: Sequence[Candidate],
    last_seats: Mapping[str, Seat],
    *,
    sizes: SizeHistory,
    last_call: bool,
    now: float,
) -> Seating | Hold:
    seating = seat_nodes(spec, _ready(candidates), last_seats, sizes)
    if seating is None:
        present = [candidate.node for candidate in candidates]
        if seat_nodes(spec, present, last_seats, sizes):
            return Hold()
        why = _why_given_up(seat_nodes(spec, present, last_seats), sizes)
        why = why or _shortfall(spec, present)
        return Hold(Wait(f"waiting for nodes: {why}", short_of_nodes=True))
    closes = _last_call_closes(spec, seating, candidates, last_seats)
    return Hold(until=closes) if last_call and now < closes else seating


def growth(
    spec: JobSpec,
    candidates: Sequence[Candidate],
    seats: Mapping[str, Seat],
    *,
    sizes: SizeHistory,
    running_since: float,
    now: float,
) -> Seating | Hold:
    """A larger generation than the one that holds `seats`, or why the spares stay spares."""
    if len(seats) >= spec.max_nodes:
        return spare(f"the job has its {count(spec.max_nodes, 'node')}")
    if math.isinf(spec.grow_interval):
        return spare("--grow-interval is never")
    world_size = sum(c.node.workers for c in candidates if c.node.id in seats)
    ready = _ready(candidates)
    seating = seat_nodes(spec, ready, seats, sizes)
    if seating is None or seating.mesh.world_size <= world_size:
        if any(candidate.ready_since is None for candidate in candidates):
            return Hold()
        why = _why_given_up(seat_nodes(spec, ready, seats), sizes)
        return spare(why or _why_no_larger(spec, len(seats), len(ready)))
    allowed = running_since + spec.grow_interval
    if now < allowed:
        return spare(f"the job grows at most every {seconds(spec.grow_interval)}", allowed)
    closes = _last_call_closes(spec, seating, candidates, seats)
    return Hold(until=closes) if now < closes else seating


def spare(why: str, until: float = math.inf) -> Hold:
    return Hold(Wait(f"waiting as a spare: {why}"), until)


def _ready(candidates: Sequence[Candidate]) -> list[NodeInfo]:
    return [candidate.node for candidate in candidates if candidate.ready_since is not None]


def _why_given_up(seating: Seating | None, sizes: SizeHistory) -> str:
    failed = seating and failure_of(seating.mesh.world_size, seating.nodes, sizes.given_up)
    return failed.reason if failed else ""


def _why_no_larger(spec: JobSpec, members: int, ready: int) -> str:
    next_count = next(nodes for nodes in spec.size.counts if nodes > members)
    if spec.node_counts and ready < next_count:
        return f"the next size in --nnodes {spec.size} is {next_count}"
    return f"--mesh {spec.mesh} needs {MeshSpec.parse(spec.mesh).requirement()}"


def _last_call_closes(
    spec: JobSpec, seating: Seating, candidates: Sequence[Candidate], seats: Mapping[str, Seat]
) -> float:
    """Nodes that arrive together cost one restart: wait until all are warm and no more come."""
    newcomers = [c for c in candidates if c.node.id not in seats]
    if not newcomers or len(seating.nodes) == spec.max_nodes:
        return -math.inf
    ready = [c.ready_since for c in newcomers if c.ready_since is not None]
    latest = min(ready, default=-math.inf) + spec.last_call_timeout + LAST_CALL_EXTENSION
    if len(ready) < len(newcomers):
        return latest
    if len(candidates) >= spec.max_nodes:
        return -math.inf
    return min(latest, max(c.arrived for c in newcomers) + spec.last_call_timeout)


def _shortfall(spec: JobSpec, present: Sequence[NodeInfo]) -> str:
    if len(present) < spec.min_nodes:
        return f"{len(present)} of the {spec.min_nodes} needed are here"
    workers = sum(node.workers for node in present)
    within = f" within --nnodes {spec.size}" if spec.node_counts else ""
    return (
        f"--mesh {spec.mesh} needs {MeshSpec.parse(spec.mesh).requirement()}, "
        f"and no choice among the {count(len(present), 'node')} here "
        f"({count(workers, 'worker')}) gives that{within}"
    )
