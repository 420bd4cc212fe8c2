"""How a tensor is cut: by `parallelize`, by fleet's parallel layers, or as a distributed tensor."""

from functools import lru_cache
from typing import Any

import paddle.distributed
from paddle import Tensor, nn
from paddle.distributed.fleet.base import topology

from elastic.checkpoint.values import UnsupportedError
from elastic.frameworks.paddle.parallel import cuts
from elastic.sharding.box import Shape
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split

_GROUP = "_elastic_group"


def layout_of(tensor: Tensor) -> tuple[Shape, Layout] | None:
    """Its whole shape and its layout. None for a plain tensor."""
    if found := cuts.layout_of(tensor):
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


def is_in_mesh(tensor: Tensor) -> bool:
    return paddle.distributed.get_rank() in tensor.process_mesh.process_ids


def _of_fleet(parameter: Any) -> tuple[Shape, Layout] | None:
    """Over its group alone. A checkpoint finds out for itself that other groups hold the same."""
    ranks = getattr(parameter, _GROUP, None)
    if ranks is None and (groups := topology._HYBRID_PARALLEL_GROUP) is not None:
        ranks = tuple(groups.get_model_parallel_group().ranks)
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
    mesh, shape = tensor.process_mesh, tuple(tensor.shape)
    cut_by: list[tuple[int, Split]] = []
    partial: list[int] = []
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            if placement.reduce_type() != paddle.distributed.ReduceType.kRedSum:
                raise UnsupportedError(f"distributed tensor that is {placement} (reshard it first)")
            partial.append(axis)
        elif placement.is_shard():
            dim, factor = placement.get_dim() % len(shape), placement.get_split_factor()
            parts = (shape[dim] // factor,) * factor if factor > 1 else ()
            cut_by.append((placement.get_co_shard_order(), Split(axis, dim, parts)))
    grid = _grid_of(tuple(mesh.dim_names), tuple(mesh.shape), tuple(mesh.process_ids))
    splits = tuple(split for _, split in sorted(cut_by, key=lambda cut: cut[0]))
    layout = Layout(grid, splits, partial=tuple(partial))
    layout.check(shape)
    return shape, layout


_grid_of = lru_cache(maxsize=64)(Grid)
