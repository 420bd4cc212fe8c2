"""Finds how a Paddle tensor, or a whole model, is spread over the ranks.

That may be the work of `parallelize`, of fleet's parallel layers and `PipelineLayer`, or of
Paddle's distributed tensors.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import paddle.distributed
from paddle import Tensor, nn

from elastic.checkpoint.state.values import UnsupportedError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.parallel import context
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.sharding.box import Shape
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split

# An attribute that we give a parallel layer's parameters: the ranks of its group.
_GROUP = "_elastic_group"
_grid_of = lru_cache(maxsize=64)(Grid)


class FleetSharding(NamedTuple):
    """How fleet has spread a model over the ranks."""

    specs: dict[Tensor, ParamSpec]
    # The ranks that have one copy of the model between them.
    holders: list[int]
    has_stages: bool


def layout_of(tensor: Tensor) -> tuple[Shape, Layout] | None:
    """Returns its whole shape and its layout, or None for a plain tensor."""
    found = context.layout_of(tensor)
    if found:
        return found
    if tensor.is_dist():
        return _of_distributed(tensor)
    if getattr(tensor, "is_distributed", False):
        return _of_fleet(tensor)
    return None


def note_group(layer: nn.Layer) -> None:
    """Notes a parallel layer's group on its parameters, since it may not be the default one."""
    group = getattr(layer, "model_parallel_group", None)
    if group is not None:
        for parameter in layer.parameters(include_sublayers=False):
            setattr(parameter, _GROUP, tuple(group.ranks))


def is_in_mesh(tensor: Any) -> bool:
    """Returns whether this rank is in the mesh of a distributed tensor."""
    return paddle.distributed.get_rank() in tensor.process_mesh.process_ids


def _of_fleet(parameter: Any) -> tuple[Shape, Layout] | None:
    """Lays it out over its own group. A checkpoint finds out that other groups hold the same."""
    ranks = getattr(parameter, _GROUP, None) or _compat.model_parallel_ranks()
    if ranks is None or len(ranks) == 1:
        return None
    dim = getattr(parameter, "split_axis", None)
    if dim is None:
        raise UnsupportedError("parameter with is_distributed and no split_axis (set that too)")
    return _split_evenly(ranks, tuple(parameter.shape), dim)


@lru_cache(maxsize=4096)
def _split_evenly(ranks: tuple[int, ...], local: Shape, dim: int) -> tuple[Shape, Layout]:
    dim %= len(local)
    shape = (*local[:dim], local[dim] * len(ranks), *local[dim + 1 :])
    return shape, Layout(Grid(("tp",), (len(ranks),), ranks), (Split(0, dim),))


def _of_distributed(tensor: Any) -> tuple[Shape, Layout]:
    mesh = tensor.process_mesh
    shape = tuple(tensor.shape)
    placements = tensor.placements
    partial = tuple(axis for axis, placement in enumerate(placements) if placement.is_partial())
    for axis in partial:
        if placements[axis].reduce_type() != paddle.distributed.ReduceType.kRedSum:
            raise UnsupportedError(
                f"distributed tensor that is {placements[axis]} (reshard it first)"
            )
    in_order = sorted(
        _split_of(axis, placement, shape)
        for axis, placement in enumerate(placements)
        if placement.is_shard()
    )
    splits = [Split(axis, dim, parts) for _, axis, dim, parts in in_order]
    grid = _grid_of(tuple(mesh.dim_names), tuple(mesh.shape), tuple(mesh.process_ids))
    layout = Layout(grid, tuple(splits), partial=partial)
    layout.check(shape)
    return shape, layout


def _split_of(axis: int, placement: Any, shape: Shape) -> tuple[int, int, int, Shape]:
    """Returns its order among those that shard one dimension, then its axis, dim and parts."""
    if isinstance(placement, paddle.distributed.Shard):
        dim = placement.get_dim() % len(shape)
        factor = placement.get_split_factor()
        parts = (shape[dim] // factor,) * factor if factor > 1 else ()
        return 0, axis, dim, parts
    # One with a `shard_order` comes back from a tensor with no methods of its own.
    found = re.fullmatch(r"Shard\(dim=(\d+), shard_order=(\d+)\)", str(placement))
    if not found:
        raise UnsupportedError(f"distributed tensor that is {placement} (reshard it first)")
    return int(found[2]), axis, int(found[1]), ()


def is_one_stage(layer: Any) -> bool:
    """Returns whether it is a `PipelineLayer`, of which other ranks have other sublayers."""
    is_pipeline = any(kind.__name__ == "PipelineLayer" for kind in type(layer).__mro__)
    return is_pipeline and len(_stage_ranks()) > 1


def fleet_sharding_of(model: nn.Layer, rank: int) -> FleetSharding | None:
    """Returns None if fleet has left this rank the whole model."""
    sublayers = model.sublayers(include_self=True)
    for layer in sublayers:
        note_group(layer)
    has_stages = any(map(is_one_stage, sublayers))
    holders = set(_stage_ranks()) if has_stages else {rank}
    whole = Layout(Grid(("tp",), (1,), (rank,)), ())
    specs = {}
    for position, parameter in enumerate(model.parameters()):
        is_fleets = getattr(parameter, "is_distributed", False) and hasattr(parameter, "split_axis")
        found = layout_of(parameter) if is_fleets else None
        shape, layout = found or (tuple(parameter.shape), whole)
        holders.update(layout.grid.ranks)
        # Equal numbers would say that parameters of different stages are tied.
        number = position * paddle.distributed.get_world_size() + rank if has_stages else position
        specs[parameter] = ParamSpec(number, shape, layout, scale=None)
    return FleetSharding(specs, sorted(holders), has_stages) if len(holders) > 1 else None


def _stage_ranks() -> list[int]:
    """Returns the ranks of all stages of this rank's pipeline, with their model-parallel groups."""
    fleet: Any = paddle.distributed.fleet
    groups = fleet.get_hybrid_communicate_group()
    topology = groups.topology()
    if topology.get_dim("pipe") == 1:
        return [groups.get_global_rank()]
    return [
        topology.get_rank_from_stage(groups.get_global_rank(), pipe=stage, model=part)
        for stage in range(topology.get_dim("pipe"))
        for part in range(topology.get_dim("model"))
    ]
