"""Which nodes make up the next generation, and in which order."""

import math
from collections import Counter, deque
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from elastic.formatting import count, seconds
from elastic.mesh import Fit, Mesh, MeshSpec, fit, tp_order
from elastic.net.address import is_loopback
from elastic.rendezvous.protocol.messages import (
    FailedSize,
    JobSpec,
    NodeAssignment,
    NodeInfo,
    SizeHistory,
    Wait,
)

NO_HISTORY = SizeHistory()


@dataclass(frozen=True)
class RankAssignment:
    mesh: Mesh
    # In rank order.
    nodes: tuple[NodeInfo, ...]
    # The ids of the nodes that are no newcomers.
    veterans: Container[str]

    def seats(self) -> dict[str, NodeAssignment]:
        role_sizes: Counter[str] = Counter()
        for node in self.nodes:
            role_sizes[node.role] += node.workers
        # A node that found the endpoint on loopback is on the endpoint's machine, and the others
        # know an address for that machine that works.
        routes = (node.endpoint_address for node in self.nodes)
        outside = next((route for route in routes if not is_loopback(route)), "")
        seats = {}
        first_rank = 0
        role_ranks: Counter[str] = Counter()
        for group_rank, node in enumerate(self.nodes):
            hidden = is_loopback(node.address) and is_loopback(node.endpoint_address)
            address = outside if outside and hidden else node.address
            seats[node.id] = NodeAssignment(
                group_rank=group_rank,
                first_rank=first_rank,
                role_first_rank=role_ranks[node.role],
                role_world_size=role_sizes[node.role],
                address=address,
                newcomer=node.id not in self.veterans,
            )
            first_rank += node.workers
            role_ranks[node.role] += node.workers
        return seats


def seat_nodes(
    spec: JobSpec,
    arrivals: Sequence[NodeInfo],
    last_seats: Mapping[str, NodeAssignment],
    sizes: SizeHistory = NO_HISTORY,
) -> RankAssignment | None:
    """The largest mesh that these nodes can form, and that the job has not given up.

    Survivors stay where they were if possible.
    """
    survivors = sorted(
        (node for node in arrivals if node.id in last_seats),
        key=lambda node: last_seats[node.id].group_rank,
    )
    preferred = survivors + [node for node in arrivals if node.id not in last_seats]
    veterans = {node_id for node_id, seat in last_seats.items() if not seat.newcomer}
    suspects = {node_id for failed in sizes.given_up for node_id in failed.suspects}
    pools = [preferred]
    if sizes.given_up:
        preferred.sort(key=lambda node: (node.id not in veterans, node.id in suspects))
        # Where nodes differ in their workers, a large one is chosen whatever its place in the list.
        pools.append([node for node in preferred if node.id in veterans or node.id not in suspects])
        pools.append([node for node in preferred if node.id in veterans])
    fits = [(best, pool) for pool in pools if (best := _largest_fit(spec, pool, sizes.given_up))]
    if not fits and suspects:
        # Only now does a veteran lose its seat on suspicion.
        pool = [node for node in preferred if node.id not in suspects]
        best = _largest_fit(spec, pool, sizes.given_up)
        fits = [(best, pool)] if best else []
    if not fits:
        return None

    best, pool = max(fits, key=lambda pair: pair[0].mesh.world_size)
    chosen = [pool[index] for index in best.nodes]
    order = _fill_holes(chosen, {node: seat.group_rank for node, seat in last_seats.items()})
    order = [order[index] for index in tp_order(best.mesh, [node.workers for node in order])]
    order = _fill_holes(order, {n.id: n.node_rank for n in order if n.node_rank is not None})
    return RankAssignment(best.mesh, tuple(order), veterans)


def failure_of(
    world_size: int, nodes: Sequence[NodeInfo], given_up: Sequence[FailedSize]
) -> FailedSize | None:
    """Why these nodes may not form a mesh of that size, if they may not."""
    for failed in reversed(given_up):
        applies = not failed.suspects or any(node.id in failed.suspects for node in nodes)
        if applies and failed.min_workers <= world_size <= failed.max_workers:
            return failed
    return None


def _largest_fit(
    spec: JobSpec, nodes: Sequence[NodeInfo], given_up: Sequence[FailedSize]
) -> Fit | None:
    mesh = MeshSpec.parse(spec.mesh)
    workers = [node.workers for node in nodes]
    fits = []
    for least, most in spec.size.ranges:
        max_workers = None
        while found := fit(mesh, workers, least, most, max_workers=max_workers):
            chosen = [nodes[index] for index in found.nodes]
            failed = failure_of(found.mesh.world_size, chosen, given_up)
            if failed is None:
                fits.append(found)
                break
            max_workers = failed.min_workers - 1
    return max(fits, key=lambda found: found.mesh.world_size, default=None)


def _fill_holes(nodes: Sequence[NodeInfo], places: Mapping[str, int]) -> list[NodeInfo]:
    """Nodes with a place stand in that order, and the others fill the gaps between them."""
    placed = deque(sorted((n for n in nodes if n.id in places), key=lambda n: places[n.id]))
    others = deque(node for node in nodes if node.id not in places)
    order: list[NodeInfo] = []
    while placed:
        gap = places[placed[0].id] > len(order)
        order.append(others.popleft() if gap and others else placed.popleft())
    return order + list(others)


# MERGED
# When to start a generation, and when to stop one so that the job can grow.


# A node that never warms up, or a steady trickle of arrivals, delays the others only this long.
LAST_CALL_EXTENSION = 60.0


@dataclass(frozen=True)
class Candidate:
    node: NodeInfo
    arrived: float
    # When it was first able to start workers; None if it is not.
    ready_since: float | None


@dataclass(frozen=True)
class Deferral:
    """Not yet. `wait` is what to tell the nodes, if it is worth a line."""

    wait: Wait | None = None
    until: float = math.inf


def next_generation(
    spec: JobSpec,
    candidates: Sequence[Candidate],
    last_seats: Mapping[str, NodeAssignment],
    *,
    sizes: SizeHistory,
    last_call: bool,
    now: float,
) -> RankAssignment | Deferral:
    seating = seat_nodes(spec, _ready(candidates), last_seats, sizes)
    if seating is None:
        present = [candidate.node for candidate in candidates]
        if seat_nodes(spec, present, last_seats, sizes):
            return Deferral()
        why = _why_given_up(seat_nodes(spec, present, last_seats), sizes)
        why = why or _shortfall(spec, present)
        return Deferral(Wait(f"waiting for nodes: {why}", short_of_nodes=True))
    closes = _last_call_closes(spec, seating, candidates, last_seats)
    return Deferral(until=closes) if last_call and now < closes else seating


def growth(
    spec: JobSpec,
    candidates: Sequence[Candidate],
    seats: Mapping[str, NodeAssignment],
    *,
    sizes: SizeHistory,
    running_since: float,
    now: float,
) -> RankAssignment | Deferral:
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
            return Deferral()
        why = _why_given_up(seat_nodes(spec, ready, seats), sizes)
        return spare(why or _why_no_larger(spec, len(seats), len(ready)))
    allowed = running_since + spec.grow_interval
    if now < allowed:
        return spare(f"the job grows at most every {seconds(spec.grow_interval)}", allowed)
    closes = _last_call_closes(spec, seating, candidates, seats)
    return Deferral(until=closes) if now < closes else seating


def spare(why: str, until: float = math.inf) -> Deferral:
    return Deferral(Wait(f"waiting as a spare: {why}"), until)


def _ready(candidates: Sequence[Candidate]) -> list[NodeInfo]:
    return [candidate.node for candidate in candidates if candidate.ready_since is not None]


def _why_given_up(seating: RankAssignment | None, sizes: SizeHistory) -> str:
    failed = seating and failure_of(seating.mesh.world_size, seating.nodes, sizes.given_up)
    return failed.reason if failed else ""


def _why_no_larger(spec: JobSpec, members: int, ready: int) -> str:
    next_count = next(nodes for nodes in spec.size.counts if nodes > members)
    if spec.node_counts and ready < next_count:
        return f"the next size in --nnodes {spec.size} is {next_count}"
    return f"--mesh {spec.mesh} needs {MeshSpec.parse(spec.mesh).requirement()}"


def _last_call_closes(
    spec: JobSpec,
    seating: RankAssignment,
    candidates: Sequence[Candidate],
    seats: Mapping[str, NodeAssignment],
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
