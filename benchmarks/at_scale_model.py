"""LLaMA-70B with AdamW and a stream, as each rank of a mesh would hold it. No tensor has data."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
from at_scale_network import Store

from elastic.checkpoint.state.tensors import Sharded
from elastic.checkpoint.state.values import Names
from elastic.collectives.world import World
from elastic.dtypes import BY_NAME
from elastic.mesh import Mesh
from elastic.runtime.data.streams import positions
from elastic.runtime.grad.buckets import BucketEntry, Reducer
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.param_shards import ParamShard, replicated
from elastic.runtime.parallel.placement import ParamPlacement
from elastic.sharding.box import Shape
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout

WORKERS = 8
_LAYERS = 80
_WIDTH = 8192
_KEYS = 1024
_INNER = 28672
_VOCABULARY = 128256
# Each with the dimension that tp cuts.
_LAYER: dict[str, tuple[Shape, int | None]] = {
    "self_attn.q_proj": ((_WIDTH, _WIDTH), 0),
    "self_attn.k_proj": ((_KEYS, _WIDTH), 0),
    "self_attn.v_proj": ((_KEYS, _WIDTH), 0),
    "self_attn.o_proj": ((_WIDTH, _WIDTH), 1),
    "mlp.gate_proj": ((_INNER, _WIDTH), 0),
    "mlp.up_proj": ((_INNER, _WIDTH), 0),
    "mlp.down_proj": ((_WIDTH, _INNER), 1),
    "input_layernorm": ((_WIDTH,), None),
    "post_attention_layernorm": ((_WIDTH,), None),
}


class Setting(NamedTuple):
    mesh: Mesh
    stage: int

    @property
    def nodes(self) -> int:
        return self.mesh.world_size // WORKERS

    def stage_of(self, rank: int) -> int:
        return rank // (self.mesh.sharding * self.mesh.tp) % self.mesh.pp

    def data_rank(self, rank: int) -> int:
        dp, inner = divmod(rank // self.mesh.tp, self.mesh.pp * self.mesh.sharding)
        return dp * self.mesh.sharding + inner % self.mesh.sharding


class Trainee:
    """What `parallelize` and `ShardedOptimizer` work out for one rank."""

    def __init__(self, setting: Setting, rank: int) -> None:
        self.setting = setting
        self.rank = rank
        store = Store()
        trainer: Any = SimpleNamespace(device="cpu", store=store)
        self.mesh = mesh = JobMesh(World(store, rank, setting.mesh), trainer)
        mesh.group("dp", "sharding")
        self.spreads = dict(_spreads(setting, setting.stage_of(rank)))
        members = [
            BucketEntry(it, prod(_local_shape(it.layout, it.shape, rank)), "bfloat16", "float32")
            for it in self.spreads.values()
        ]
        self.reducer = Reducer(
            members, mesh=mesh, ops=cast(Any, None), purpose="gradients", stage=2
        )
        self._layouts = {
            name: ParamShard(spread, self.reducer.bucket_of[index], index, mesh).layout
            for index, (name, spread) in enumerate(self.spreads.items())
        }

    def state(self) -> dict[str, Any]:
        group = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "params": Names(self.spreads)}
        state = self.blank_state()
        state["optimizer"]["param_groups"] = [group]
        return state | {positions.KEY: stream_of(self.setting, self.rank)}

    def blank_state(self) -> dict[str, Any]:
        """As it is when it is loaded into."""
        model = {}
        moments = {}
        for name, spread in self.spreads.items():
            model[name] = self._hollow("bfloat16", spread.shape, as_dtensor(spread, self.rank))
            layout = self._layouts[name]
            moments[name] = {"step": self._hollow("float32", (), replicated(layout.grid))}
            for kind in ("exp_avg", "exp_avg_sq", "master_weight"):
                moments[name][kind] = self._hollow("float32", spread.shape, layout)
        optimizer = {"state": moments, "param_groups": None}
        return {"model": model, "optimizer": optimizer, positions.KEY: None}

    def _hollow(self, dtype: str, shape: Shape, layout: Layout | None) -> object:
        local = _local_shape(layout, shape, self.rank) if layout else shape
        array = np.broadcast_to(np.zeros((), BY_NAME[dtype].numpy), local)
        return Sharded(array, shape, layout) if layout else array


def as_dtensor(spread: ParamSpec, rank: int) -> Layout | None:
    """A weight's device mesh has only the axes that cut it. If none does, it is a plain tensor."""
    grid = spread.layout.grid
    axes = spread.sharded_axes
    if not axes:
        return None
    own = Grid(axes, tuple(map(grid.size_of, axes)), grid.through(rank, axes).ranks)
    splits = (replace(it, axis=axes.index(grid.names[it.axis])) for it in spread.layout.splits)
    return Layout(own, tuple(splits))


def stream_of(setting: Setting, rank: int) -> dict[str, Any]:
    """With a shard for each data rank."""
    shard = setting.data_rank(rank)
    shards = setting.mesh.dp * setting.mesh.sharding
    return {"batch": 1000, "given": [123_456] * shards, "positions": {shard: f"{shard:0200}"}}


def _local_shape(layout: Layout, shape: Shape, rank: int) -> Shape:
    shard = layout.shard(shape, rank)
    assert shard is not None
    return shard.shape


def _spreads(setting: Setting, stage: int) -> Iterator[tuple[str, ParamSpec]]:
    listed = [("model.embed_tokens", 0, (_VOCABULARY, _WIDTH), 0)] + [
        (f"model.layers.{layer}.{name}", layer, *how)
        for layer in range(_LAYERS)
        for name, how in _LAYER.items()
    ]
    listed += [("model.norm", _LAYERS - 1, (_WIDTH,), None)]
    listed += [("lm_head", _LAYERS - 1, (_VOCABULARY, _WIDTH), 0)]
    for number, (name, layer, shape, dim) in enumerate(listed):
        if layer * setting.mesh.pp // _LAYERS == stage:
            cut = None if dim is None else (dim, 1)
            placing = ParamPlacement(SimpleNamespace(shape=shape), number, [name], {stage}, cut)
            yield f"{name}.weight", placing.spread(setting.mesh, setting.stage == 3)
