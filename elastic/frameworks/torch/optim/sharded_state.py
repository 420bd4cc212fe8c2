"""A `ShardedOptimizer`'s state, in the form that a plain optimizer's has in a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from elastic.checkpoint.formats.paddle.state import POWERS
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.optimizer import mismatched
from elastic.checkpoint.state.tensors import Sharded, StateHandle
from elastic.frameworks.torch import arrays
from elastic.frameworks.torch.optim import state as optimizers
from elastic.frameworks.torch.optim.param_shards import OutsideParamShard, TorchParamShard
from elastic.frameworks.torch.optim.sharded import ShardedOptimizer
from elastic.runtime.optim.sharded import replicated

Names = Mapping[torch.Tensor, list[str]]
AnyPiece = TorchParamShard | OutsideParamShard


def unfold(optimizer: torch.optim.Optimizer, saved: object, names: Names) -> StateHandle | None:
    if not isinstance(optimizer, ShardedOptimizer):
        return None
    if saved is None:
        return _unfold_to_save(optimizer, names)
    return _unfold_to_load(optimizer, saved, names)


def _unfold_to_save(sharded: ShardedOptimizer, names: Names) -> StateHandle:
    state = {}
    for optimizer, shard in _owned(sharded):
        held = dict(optimizer.state.get(shard.proxy, {}))
        if shard.master is not None:
            held[MASTER_WEIGHT] = shard.master
        if held:
            name = names[shard.parameter][0]
            state[name] = {key: _placed(shard, key, value) for key, value in held.items()}
    entries = [[names[parameter][0] for parameter in given] for given in sharded.original_params]
    groups = optimizers.named_groups(sharded.param_groups, entries)
    return StateHandle({"state": state, "param_groups": groups}, lambda _: None)


def _unfold_to_load(sharded: ShardedOptimizer, saved: Any, names: Names) -> StateHandle:
    if (found := optimizers.SavedTorchOptimizer.read(saved)) is None:
        return mismatched()
    name_of = {it: found.name_among(names[it]) for given in sharded.original_params for it in given}
    kinds = [type(it).__name__ for it in sharded.optimizers for _ in it.param_groups]
    entries = [[name_of[parameter] for parameter in given] for given in sharded.original_params]
    restore_groups = found.match_groups(sharded.param_groups, kinds, entries)

    wanted: dict[str, Any] = {name: {} for name in name_of.values() if not found.has(name)}
    stepped = {*sharded.param_shards, *sharded.unsharded}
    # What a parameter had before it was frozen is of no use now.
    for parameter, name in name_of.items():
        if parameter not in stepped and name in found.state:
            wanted.setdefault(name, None)
    groups = {
        parameter: group
        for group, given in zip(sharded.param_groups, sharded.original_params, strict=True)
        for parameter in given
    }
    fitting = []
    for optimizer, shard in _owned(sharded):
        if (name := name_of[shard.parameter]) in wanted:
            continue
        kept = found.state.get(name) or {}
        live = optimizer.state.get(shard.proxy, {})
        blanks = {
            key: _blank(shard, groups[shard.parameter], key, value, live.get(key))
            for key, value in kept.items()
        }
        if name in found.state:
            wanted[name] = blanks
        if all(optimizers.fits(blanks[key], kept[key]) for key in kept):
            fitting.append((optimizer, shard))

    def restore(loaded: dict[str, Any]) -> None:
        for optimizer, shard in fitting:
            state = loaded["state"].get(name_of[shard.parameter], {})
            state = {k: v.local if isinstance(v, Sharded) else v for k, v in state.items()}
            shard.take_master(state.pop(MASTER_WEIGHT, None))
            optimizer.state[shard.proxy] = {
                key: value.to(shard.proxy.dtype) if key in optimizers.MOMENTS else value
                for key, value in state.items()
                if value is not None
            }
            if not optimizer.state[shard.proxy]:
                del optimizer.state[shard.proxy]
        restore_groups(loaded["param_groups"])
        with sharded.using_proxies():
            for optimizer in sharded.optimizers:
                optimizers.fill_in_defaults(optimizer)

    return StateHandle({"state": wanted, "param_groups": None}, restore)


def _owned(sharded: ShardedOptimizer) -> list[tuple[torch.optim.Optimizer, AnyPiece]]:
    owners = {
        parameter: optimizer
        for optimizer in sharded.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    param_shards: list[AnyPiece] = [*sharded.param_shards.values(), *sharded.unsharded_params]
    return [(owners[shard.parameter], shard) for shard in param_shards if shard.is_owned]


def _placed(shard: AnyPiece, key: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if key != "step" and value.shape == shard.proxy.shape:
        return Sharded(value, shard.shape, shard.layout)
    return Sharded(value, tuple(value.shape), replicated(shard.layout.grid))


def _blank(shard: AnyPiece, group: dict[str, Any], key: str, saved: Any, live: Any) -> Any:
    """What to load one state into. None takes whatever was saved."""
    if not isinstance(saved, LazyTensor) or key in POWERS:
        return None
    follows = key in optimizers.MOMENTS or key == MASTER_WEIGHT
    follows = follows or (key != "step" and saved.shape == shard.shape != ())
    shape = shard.proxy.shape if follows else saved.shape
    dtype = arrays.TO_TORCH[saved.dtype]
    if not (isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (shape, dtype)):
        device = optimizers.device_of(key, group, shard.proxy)
        live = torch.empty(shape, dtype=dtype, device=device)
    return Sharded(live, shard.shape, shard.layout) if follows else live
