"""How a tensor is cut: by `parallelize`, by fleet's parallel layers, or as a distributed tensor."""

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

_GROUP = "_elastic_group"


def layout_of(tensor: Tensor) -> tuple[Shape, Layout] | None:
    """Its whole shape and its layout. None for a plain tensor."""
    if found := context.layout_of(tensor):
        return found
    if tensor.is_dist():
        return _of_distributed(tensor)
    if getattr(tensor, "is_distributed", False):
        return _of_fleet(tensor)
    return None


def note_group(layer: nn.Layer) -> None:
    """A parallel layer may have been given a group of its own, which its parameters do not say."""
    if (group := getattr(layer, "model_parallel_group", None)) is not None:
        for parameter in layer.parameters(include_sublayers=False):
            setattr(parameter, _GROUP, tuple(group.ranks))


def is_in_mesh(tensor: Any) -> bool:
    return paddle.distributed.get_rank() in tensor.process_mesh.process_ids


def _of_fleet(parameter: Any) -> tuple[Shape, Layout] | None:
    """Over its group alone. A checkpoint finds out for itself that other groups hold the same."""
    ranks = getattr(parameter, _GROUP, None) or _compat.model_parallel_ranks()
    if ranks is None or len(ranks) == 1:
        return None
    if (dim := getattr(parameter, "split_axis", None)) is None:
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
    cuts_in_order = sorted(
        _cut_of(axis, placement, shape)
        for axis, placement in enumerate(placements)
        if placement.is_shard()
    )
    splits = [Split(axis, dim, parts) for _, axis, dim, parts in cuts_in_order]
    grid = _grid_of(tuple(mesh.dim_names), tuple(mesh.shape), tuple(mesh.process_ids))
    layout = Layout(grid, tuple(splits), partial=partial)
    layout.check(shape)
    return shape, layout


def _cut_of(axis: int, placement: Any, shape: Shape) -> tuple[int, int, int, Shape]:
    """Its turn among those that cut one dimension, and its split's axis, dimension and parts."""
    if isinstance(placement, paddle.distributed.Shard):
        dim = placement.get_dim() % len(shape)
        factor = placement.get_split_factor()
        return 0, axis, dim, (shape[dim] // factor,) * factor if factor > 1 else ()
    # One with a `shard_order` comes back from a tensor with no methods of its own.
    if not (found := re.fullmatch(r"Shard\(dim=(\d+), shard_order=(\d+)\)", str(placement))):
        raise UnsupportedError(f"distributed tensor that is {placement} (reshard it first)")
    return int(found[2]), axis, int(found[1]), ()


_grid_of = lru_cache(maxsize=64)(Grid)


# MERGED
# How fleet's parallel layers and its `PipelineLayer` have spread a model over the ranks.


class FleetSharding(NamedTuple):
    spreads: dict[Tensor, ParamSpec]
    # The ranks that have one copy of the model between them.
    holders: list[int]
    has_stages: bool


def is_one_stage(layer: Any) -> bool:
    """Whether it is a `PipelineLayer`, of which other ranks have other sublayers."""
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
    spreads = {}
    for place, parameter in enumerate(model.parameters()):
        is_fleets = getattr(parameter, "is_distributed", False) and hasattr(parameter, "split_axis")
        found = layout_of(parameter) if is_fleets else None
        shape, layout = found or (tuple(parameter.shape), whole)
        holders.update(layout.grid.ranks)
        # Equal numbers would say that parameters of different stages are tied.
        number = place * paddle.distributed.get_world_size() + rank if has_stages else place
        spreads[parameter] = ParamSpec(number, shape, layout, scale=None)
    return FleetSharding(spreads, sorted(holders), has_stages) if len(holders) > 1 else None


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
