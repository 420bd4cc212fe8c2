"""Which nodes make up the next generation, and in which order."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from elastic.mesh import Mesh, MeshSpec, fit, tp_order
from elastic.rendezvous.endpoint import is_loopback
from elastic.rendezvous.messages import JobSpec, NodeInfo, Seat


@dataclass(frozen=True)
class Seating:
    mesh: Mesh
    # In rank order.
    nodes: tuple[NodeInfo, ...]

    def seats(self) -> dict[str, Seat]:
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
            seats[node.id] = Seat(
                group_rank, first_rank, role_ranks[node.role], role_sizes[node.role], address
            )
            first_rank += node.workers
            role_ranks[node.role] += node.workers
        return seats


def seat_nodes(
    spec: JobSpec, arrivals: Sequence[NodeInfo], last_seats: Mapping[str, Seat]
) -> Seating | None:
    """The largest mesh that these nodes can form, with survivors where they were if possible."""
    survivors = sorted(
        (node for node in arrivals if node.id in last_seats),
        key=lambda node: last_seats[node.id].group_rank,
    )
    preferred = survivors + [node for node in arrivals if node.id not in last_seats]
    workers = [node.workers for node in preferred]
    best = fit(MeshSpec.parse(spec.mesh), workers, spec.min_nodes, spec.max_nodes)
    if best is None:
        return None

    chosen = [preferred[index] for index in best.nodes]
    order = _fill_holes(chosen, {node: seat.group_rank for node, seat in last_seats.items()})
    order = [order[index] for index in tp_order(best.mesh, [node.workers for node in order])]
    order = _fill_holes(order, {n.id: n.node_rank for n in order if n.node_rank is not None})
    return Seating(best.mesh, tuple(order))


def _fill_holes(nodes: Sequence[NodeInfo], places: Mapping[str, int]) -> list[NodeInfo]:
    """Nodes with a place stand in that order, and the others fill the gaps between them."""
    placed = deque(sorted((n for n in nodes if n.id in places), key=lambda n: places[n.id]))
    others = deque(node for node in nodes if node.id not in places)
    order: list[NodeInfo] = []
    while placed:
        gap = places[placed[0].id] > len(order)
        order.append(others.popleft() if gap and others else placed.popleft())
    return order + list(others)
