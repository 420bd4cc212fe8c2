"""Chooses the nodes of a generation, and gives each its ranks."""

from collections import Counter, deque
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from elastic.mesh import Mesh, MeshSpec, fit, tp_order
from elastic.net.address import is_loopback
from elastic.rendezvous.protocol.messages import (
    FailedSize,
    JobSpec,
    NodeAssignment,
    NodeInfo,
    SizeHistory,
)

_NO_HISTORY = SizeHistory()


@dataclass(frozen=True)
class RankAssignment:
    """The nodes of a generation, and the mesh that they form."""

    mesh: Mesh
    # In rank order.
    nodes: tuple[NodeInfo, ...]
    # The ids of the nodes that were members before the job took this size.
    incumbents: Container[str]

    def by_node(self) -> dict[str, NodeAssignment]:
        """Returns each node's ranks and address, by its id."""
        role_sizes: Counter[str] = Counter()
        for node in self.nodes:
            role_sizes[node.role] += node.workers
        addresses = public_addresses(self.nodes)

        assignments = {}
        first_rank = 0
        role_ranks: Counter[str] = Counter()
        for group_rank, node in enumerate(self.nodes):
            assignments[node.id] = NodeAssignment(
                group_rank=group_rank,
                first_rank=first_rank,
                role_first_rank=role_ranks[node.role],
                role_world_size=role_sizes[node.role],
                address=addresses[node.id],
                newcomer=node.id not in self.incumbents,
            )
            first_rank += node.workers
            role_ranks[node.role] += node.workers
        return assignments


def public_addresses(nodes: Sequence[NodeInfo]) -> dict[str, str]:
    """Returns the address at which the others reach each node, by its id."""
    # A node that found the endpoint on loopback is on the endpoint's machine, and the others
    # know an address for that machine that works.
    routes = (node.endpoint_address for node in nodes)
    public_endpoint = next((route for route in routes if not is_loopback(route)), "")
    addresses = {}
    for node in nodes:
        is_on_endpoint = is_loopback(node.address) and is_loopback(node.endpoint_address)
        addresses[node.id] = public_endpoint if public_endpoint and is_on_endpoint else node.address
    return addresses


def assign_ranks(
    spec: JobSpec,
    nodes: Sequence[NodeInfo],
    previous: Mapping[str, NodeAssignment],
    sizes: SizeHistory = _NO_HISTORY,
) -> RankAssignment | None:
    """Finds the largest mesh that these nodes can form, and that the job has not given up.

    `nodes` are in the order of their arrival. Survivors stay where they were if possible.
    """
    survivors = [node for node in nodes if node.id in previous]
    survivors.sort(key=lambda node: previous[node.id].group_rank)
    preferred = survivors + [node for node in nodes if node.id not in previous]
    incumbents = {node_id for node_id, ranks in previous.items() if not ranks.newcomer}
    suspects = {node_id for failed in sizes.given_up for node_id in failed.suspects}

    pools = [preferred]
    if sizes.given_up:
        preferred.sort(key=lambda node: (node.id not in incumbents, node.id in suspects))
        # Where nodes differ in their workers, a large one is chosen whatever its place in the list.
        trusted = [node for node in preferred if node.id in incumbents or node.id not in suspects]
        pools.append(trusted)
        pools.append([node for node in preferred if node.id in incumbents])
    best = _largest_mesh(spec, pools, sizes.given_up)
    if best is None and suspects:
        # Only now does an incumbent lose its place on suspicion.
        unsuspected = [node for node in preferred if node.id not in suspects]
        best = _largest_mesh(spec, [unsuspected], sizes.given_up)
    if best is None:
        return None

    mesh, chosen = best
    previous_ranks = {node_id: ranks.group_rank for node_id, ranks in previous.items()}
    order = _fill_holes(chosen, previous_ranks)
    order = [order[index] for index in tp_order(mesh, [node.workers for node in order])]
    node_ranks = {node.id: node.node_rank for node in order if node.node_rank is not None}
    order = _fill_holes(order, node_ranks)
    return RankAssignment(mesh, tuple(order), incumbents)


def find_failed_size(
    world_size: int, nodes: Sequence[NodeInfo], given_up: Sequence[FailedSize]
) -> FailedSize | None:
    """Returns the entry that forbids these nodes a mesh of that size, if one does."""
    for failed in reversed(given_up):
        applies = not failed.suspects or any(node.id in failed.suspects for node in nodes)
        if applies and failed.covers(world_size):
            return failed
    return None


def _largest_mesh(
    spec: JobSpec, pools: Sequence[Sequence[NodeInfo]], given_up: Sequence[FailedSize]
) -> tuple[Mesh, list[NodeInfo]] | None:
    """Returns the largest mesh that any pool allows, and its nodes. Ties go to the first pool."""
    mesh_spec = MeshSpec.parse(spec.mesh)
    options = []
    for pool in pools:
        workers = [node.workers for node in pool]
        for min_nodes, max_nodes in spec.size.ranges:
            found = fit(mesh_spec, workers, min_nodes, max_nodes)
            while found:
                chosen = [pool[index] for index in found.nodes]
                failed = find_failed_size(found.mesh.world_size, chosen, given_up)
                if failed is None:
                    options.append((found.mesh, chosen))
                    break
                below = failed.min_workers - 1
                found = fit(mesh_spec, workers, min_nodes, max_nodes, max_workers=below)
    return max(options, key=lambda option: option[0].world_size, default=None)


def _fill_holes(nodes: Sequence[NodeInfo], places: Mapping[str, int]) -> list[NodeInfo]:
    """Orders the nodes that have a place by it, and fills the gaps between them with the rest."""
    with_place = [node for node in nodes if node.id in places]
    placed = deque(sorted(with_place, key=lambda node: places[node.id]))
    others = deque(node for node in nodes if node.id not in places)
    order: list[NodeInfo] = []
    while placed:
        is_gap = places[placed[0].id] > len(order)
        if is_gap and others:
            order.append(others.popleft())
        else:
            order.append(placed.popleft())
    return order + list(others)
