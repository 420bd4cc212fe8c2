"""An operator's orders to a job: checked, and then given to its coordinator."""

import difflib
from dataclasses import replace

from elastic.mesh import MeshError, MeshSpec
from elastic.phrases import listed
from elastic.rendezvous.admission import MAX_NODES, is_valid_size
from elastic.rendezvous.coordinator import Coordinator
from elastic.rendezvous.messages import Size
from elastic.rendezvous.seating import seat_nodes
from elastic.rendezvous.views import Drain, Resize, Stop

Order = Drain | Resize | Stop


class OrderError(Exception):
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
    nodes = coordinator.roster.nodes.values()
    named = [node.info for node in nodes if order.node in (node.info.name, node.info.address)]
    if not named:
        names = difflib.get_close_matches(order.node, [n.info.name for n in nodes], 8, cutoff=0)
        raise OrderError(
            f"job {order.job} has no node {order.node}. It has {listed(names) or 'none'}."
        )
    for info in named:
        coordinator.drain(info.id)
    staying = [node.info for node in nodes if not (node.drain or node.status.leaving)]
    short = seat_nodes(coordinator.spec, staying, {}, coordinator.sizes) is None
    then = "; the job will wait for more nodes" if short else ""
    return f"draining {listed([info.name for info in named])}{then}"


def _resize(order: Resize, coordinator: Coordinator) -> str:
    size = Size(order.min_nodes, order.max_nodes, order.node_counts)
    if not is_valid_size(size):
        raise OrderError(f"a size is MIN:MAX or a list, with 1 <= MIN <= MAX <= {MAX_NODES}.")
    spec = replace(coordinator.spec, **vars(size))
    present = [node.info for node in coordinator.roster.nodes.values()]
    fits_now = seat_nodes(spec, present, {}) is not None
    try:
        if present and not fits_now:
            MeshSpec.parse(spec.mesh).check_fits(
                size.min_nodes, size.max_nodes, present[0].workers, only=size.node_counts
            )
    except MeshError as error:
        raise OrderError(str(error)) from None
    coordinator.resize(size)
    then = "" if fits_now else ", and will wait for more nodes"
    return f"job {order.job} is resized to {size}{then}"
