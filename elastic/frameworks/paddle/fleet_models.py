"""How fleet's parallel layers and its `PipelineLayer` have spread a model over the ranks."""

from typing import Any, NamedTuple

import paddle.distributed
from paddle import Tensor, nn

from elastic.frameworks.paddle import layouts
from elastic.runtime.spread import Spread
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout


class FleetCut(NamedTuple):
    spreads: dict[Tensor, Spread]
    # The ranks that have one copy of the model between them.
    holders: list[int]
    has_stages: bool


def is_one_stage(layer: Any) -> bool:
    """Whether it is a `PipelineLayer`, of which other ranks have other sublayers."""
    is_pipeline = any(kind.__name__ == "PipelineLayer" for kind in type(layer).__mro__)
    return is_pipeline and len(_stage_ranks()) > 1


def cut_of(model: nn.Layer, rank: int) -> FleetCut | None:
    """Returns None if fleet has left this rank the whole model."""
    sublayers = model.sublayers(include_self=True)
    for layer in sublayers:
        layouts.note_group(layer)
    has_stages = any(map(is_one_stage, sublayers))
    holders = set(_stage_ranks()) if has_stages else {rank}
    whole = Layout(Grid(("tp",), (1,), (rank,)), ())
    spreads = {}
    for place, parameter in enumerate(model.parameters()):
        is_fleets = getattr(parameter, "is_distributed", False) and hasattr(parameter, "split_axis")
        found = layouts.layout_of(parameter) if is_fleets else None
        shape, layout = found or (tuple(parameter.shape), whole)
        holders.update(layout.grid.ranks)
        # Equal numbers would say that parameters of different stages are tied.
        number = place * paddle.distributed.get_world_size() + rank if has_stages else place
        spreads[parameter] = Spread(number, shape, layout, scale=None)
    return FleetCut(spreads, sorted(holders), has_stages) if len(holders) > 1 else None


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
