"""Finds how a Paddle tensor, or a whole model, is spread over the ranks.

That may be the work of `parallelize`, of fleet's parallel layers and `PipelineLayer`, or of
Paddle's distributed tensors.
"""

import gc
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import paddle.distributed
from paddle import Tensor, nn

from elastic.checkpoint.state import fused, widths
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import UnsupportedError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.parallel import context
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.sharding.box import Shape
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split

# An attribute that we give a parallel layer's parameters: the ranks of its group.
_GROUP = "_elastic_group"
# One that we give a column's parameters: the ratio of its parts by a trial, or () if that failed.
_INFERRED_PARTS = "_elastic_inferred_parts"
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


def note_parallel_layers(layers: dict[str, nn.Layer]) -> None:
    """Notes on the parameters of fleet's layers what only the model knows of them.

    That is their group, which may not be the default one, and into which parts they are fused.
    """
    groups = {name: vars(layer).get("model_parallel_group") for name, layer in layers.items()}
    parallel = {name: layers[name] for name, group in groups.items() if group is not None}
    for layer in parallel.values():
        for parameter in layer.parameters(include_sublayers=False):
            setattr(parameter, _GROUP, tuple(layer.model_parallel_group.ranks))
    linear = {name: layer for name, layer in parallel.items() if hasattr(layer, "weight")}
    columns = [name for name, layer in linear.items() if not vars(layer).get("gather_output", True)]
    if not all(hasattr(layers[name].weight, _INFERRED_PARTS) for name in columns):
        rows = [name for name, layer in linear.items() if vars(layer).get("input_is_parallel")]
        for name, ratio in _find_parts(layers, columns, rows).items():
            _note_parts(layers[name], ratio)
    if len(_compat.model_parallel_ranks() or ()) > 1:
        _note_hand_made(layers)


def _note_hand_made(layers: dict[str, nn.Layer]) -> None:
    """Notes which parameters that the script has sharded itself may be fused.

    Their own layers multiply by them and communicate, so no trial can run, and only widths tell.
    """
    sharded = {
        f"{name}.{key}": (layer, parameter)
        for name, layer in layers.items()
        for key, parameter in _compat.own_parameters(layer).items()
        if getattr(parameter, "is_distributed", False) and hasattr(parameter, "split_axis")
    }
    # Those of fleet's layers have a group by now, and so have any that were noted earlier.
    hand_made = {name for name, (_, parameter) in sharded.items() if not hasattr(parameter, _GROUP)}
    if not hand_made:
        return
    matrices = []
    for name, (_, parameter) in sharded.items():
        if parameter.ndim > 1:
            from_end = parameter.ndim - parameter.split_axis % parameter.ndim
            inputs, outputs = parameter.shape[-2:]
            matrices.append(
                widths.Matrix(name, inputs, outputs, is_column=from_end == 1, is_row=from_end == 2)
            )
    for name in hand_made.intersection(widths.find_doubtful(matrices)):
        layer, weight = sharded[name]
        for other in hand_made:
            owner, parameter = sharded[other]
            is_bias = owner is layer and parameter.shape == weight.shape[-1:]
            if parameter is weight or is_bias:
                setattr(parameter, _INFERRED_PARTS, ())
    for name in hand_made:
        setattr(sharded[name][1], _GROUP, None)


def note_former_columns(model: nn.Layer, pairs: list[tuple[Any, object]]) -> None:
    """Notes which plain layers can take a fleet column that was saved without its parts.

    `pairs` has each value of the model's state dict, with the saved one. A layer that divides its
    output cannot, since the checkpoint does not say whether the column had gathered it first.
    """
    saved = {id(own): tensor for own, tensor in pairs if isinstance(tensor, LazyTensor)}
    splits = {key: fused.fleet_split_of(tensor) for key, tensor in saved.items()}
    if not any(split and split.dim == 1 and not split.parts for split in splits.values()):
        return
    layers = dict(model.named_sublayers(include_self=True))
    by_dim: dict[int, list[str]] = {0: [], 1: []}
    for name, layer in layers.items():
        if isinstance(layer, nn.Linear) and not layout_of(layer.weight):
            split = splits.get(id(layer.weight))
            if split and split.dim in by_dim:
                by_dim[split.dim].append(name)
    if not by_dim[1]:
        return
    for name, ratio in _find_parts(layers, by_dim[1], by_dim[0]).items():
        weight = layers[name].weight
        split = splits[id(weight)]
        if len(ratio) > 1 and split and not (split.parts or parts_of(weight)):
            raise fused.saved_without_parts((name,), saved[id(weight)], fused.AS_ARGUMENT)
        _note_parts(layers[name], ratio if len(ratio) == 1 else ())


def _find_parts(
    layers: dict[str, nn.Layer], columns: list[str], rows: list[str]
) -> dict[str, Shape]:
    # It brings the whole runtime along, which a checkpoint of other models does without.
    from elastic.frameworks.paddle.state.fused_columns import find_parts

    return find_parts(layers, columns, rows)


def _note_parts(layer: nn.Layer, ratio: Shape) -> None:
    for parameter in layer.parameters(include_sublayers=False):
        # The first verdict stays, so that a layout never changes between two snapshots.
        setattr(parameter, _INFERRED_PARTS, getattr(parameter, _INFERRED_PARTS, ratio))


def parts_of(parameter: Tensor) -> Shape:
    """Returns the ratio of its parts, as the script has declared it or a trial has found it."""
    return tuple(getattr(parameter, "fused_parts", ())) or getattr(parameter, _INFERRED_PARTS, ())


def are_parts_inferred(parameter: Tensor) -> bool:
    """Returns whether a trial has had to find them."""
    return hasattr(parameter, _INFERRED_PARTS) and not getattr(parameter, "fused_parts", ())


def give_same_parts(state: Tensor, parameter: Tensor) -> None:
    """Gives an optimizer's state the parts of its unsharded parameter, which has no layout."""
    if ratio := parts_of(parameter):
        setattr(state, _INFERRED_PARTS, ratio)


def is_in_mesh(tensor: Any) -> bool:
    """Returns whether this rank is in the mesh of a distributed tensor."""
    return paddle.distributed.get_rank() in tensor.process_mesh.process_ids


def _of_fleet(parameter: Any) -> tuple[Shape, Layout] | None:
    """Lays it out over its own group. A checkpoint finds out that other groups hold the same."""
    if not hasattr(parameter, _GROUP):
        _note_model_of(parameter)
    ranks = getattr(parameter, _GROUP) or _compat.model_parallel_ranks()
    if ranks is None or len(ranks) == 1:
        return None
    dim = getattr(parameter, "split_axis", None)
    if dim is None:
        raise UnsupportedError("parameter with is_distributed and no split_axis (set that too)")
    local = tuple(parameter.shape)
    dim %= len(local)
    ratio = parts_of(parameter)
    was_tried = hasattr(parameter, _INFERRED_PARTS)
    if not (ratio or was_tried) and dim == len(local) - 1:
        # Such as a column that gathers its output. With no parts it would be judged by its width.
        ratio = (1,)
    return _split_evenly(ranks, local, dim, ratio=ratio, may_be_fused=was_tried or bool(ratio))


def _note_model_of(parameter: Tensor) -> None:
    """Searches the process for the model of a parameter that came alone, as in a state dict."""
    for model in _outermost_layers():
        parameters = model.parameters()
        if not any(own is parameter for own in parameters):
            continue
        note_parallel_layers(dict(model.named_sublayers(include_self=True)))
        # So that one search serves the whole model.
        for own in parameters:
            setattr(own, _GROUP, getattr(own, _GROUP, None))
    setattr(parameter, _GROUP, getattr(parameter, _GROUP, None))


def _outermost_layers() -> list[nn.Layer]:
    found = [value for value in gc.get_objects() if issubclass(type(value), nn.Layer)]
    # One whose constructor has failed may have no tables.
    layers = [layer for layer in found if "training" in vars(layer)]
    inner = {id(child) for layer in layers for child in layer.children()}
    return [layer for layer in layers if id(layer) not in inner]


@lru_cache(maxsize=4096)
def _split_evenly(
    ranks: tuple[int, ...], local: Shape, dim: int, *, ratio: Shape, may_be_fused: bool
) -> tuple[Shape, Layout]:
    if any(share < 1 or local[dim] * share % sum(ratio) for share in ratio):
        raise UnsupportedError(
            f"shard of length {local[dim]} with fused_parts {ratio} (they must divide it)"
        )
    shape = (*local[:dim], local[dim] * len(ranks), *local[dim + 1 :])
    parts = tuple(shape[dim] * share // sum(ratio) for share in ratio)
    split = Split(0, dim, parts, is_fused=may_be_fused)
    return shape, Layout(Grid(("tp",), (len(ranks),), ranks), (split,))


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
    if tuple(mesh.dim_names) in fused.FLEET_AXES and len(splits) == 1 and not splits[0].parts:
        # With no parts, a checkpoint would take it for a column of fleet's.
        splits = [replace(splits[0], parts=(shape[splits[0].dim],))]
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
    sublayers = dict(model.named_sublayers(include_self=True))
    note_parallel_layers(sublayers)
    has_stages = any(map(is_one_stage, sublayers.values()))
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
