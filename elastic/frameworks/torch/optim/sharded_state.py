"""Saves and loads a `ShardedOptimizer`'s state in the form that a plain optimizer's has."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

from elastic.checkpoint.formats.paddle.beta_powers import POWERS
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.optimizer import mismatched
from elastic.checkpoint.state.tensors import Sharded, StateHandle
from elastic.frameworks.torch import arrays
from elastic.frameworks.torch.optim import state as optimizers
from elastic.frameworks.torch.optim.param_shards import TorchParamShard, UnshardedParam
from elastic.frameworks.torch.optim.sharded import ShardedOptimizer
from elastic.runtime.optim.param_shards import replicated

# Each parameter's names in the state that is being saved or loaded.
Names = Mapping[Tensor, list[str]]
Shard = TorchParamShard | UnshardedParam


def handle_of(optimizer: ShardedOptimizer, saved: object, names: Names) -> StateHandle:
    """Returns the state to save, or to load `saved` into."""
    if saved is None:
        return _handle_for_saving(optimizer, names)
    return _handle_for_loading(optimizer, saved, names)


def _handle_for_saving(sharded: ShardedOptimizer, names: Names) -> StateHandle:
    state = {}
    for optimizer, _, shard in _owned_shards(sharded):
        entries = dict(optimizer.state.get(shard.proxy, {}))
        if shard.master is not None:
            entries[MASTER_WEIGHT] = shard.master
        if entries:
            name = names[shard.parameter][0]
            state[name] = {key: _with_layout(shard, key, value) for key, value in entries.items()}
    members = [[names[parameter][0] for parameter in group] for group in sharded.original_params]
    groups = optimizers.named_groups(sharded.param_groups, members)
    return StateHandle({"state": state, "param_groups": groups}, lambda _: None)


def _handle_for_loading(sharded: ShardedOptimizer, saved: object, names: Names) -> StateHandle:
    found = optimizers.SavedTorchOptimizer.read(saved)
    if found is None:
        return mismatched()
    name_of = {
        parameter: found.name_among(names[parameter])
        for group in sharded.original_params
        for parameter in group
    }
    kinds = [type(inner).__name__ for inner in sharded.optimizers for _ in inner.param_groups]
    members = [[name_of[parameter] for parameter in group] for group in sharded.original_params]
    restore_groups = found.match_groups(sharded.param_groups, kinds, members)

    # By name, what to load into. Asking for one that was not saved has it reported as missing.
    targets: dict[str, Any] = {name: {} for name in name_of.values() if not found.has(name)}
    # What a parameter had before it was frozen is of no use now.
    stepped = {*sharded.param_shards, *sharded.unsharded}
    for parameter, name in name_of.items():
        if parameter not in stepped and name in found.state:
            targets.setdefault(name, None)

    fitting = []
    for optimizer, group, shard in _owned_shards(sharded):
        name = name_of[shard.parameter]
        if name in targets:
            continue
        saved_state = found.state.get(name) or {}
        live_state = optimizer.state.get(shard.proxy, {})
        shard_targets = {
            key: _load_target(shard, group=group, key=key, saved=value, live=live_state.get(key))
            for key, value in saved_state.items()
        }
        if name in found.state:
            targets[name] = shard_targets
        if all(optimizers.fits(shard_targets[key], saved_state[key]) for key in saved_state):
            fitting.append((optimizer, shard))

    def restore(loaded: dict[str, Any]) -> None:
        for optimizer, shard in fitting:
            _set_state(optimizer, shard, loaded["state"].get(name_of[shard.parameter], {}))
        restore_groups(loaded["param_groups"])
        with sharded.using_proxies():
            for optimizer in sharded.optimizers:
                optimizers.fill_in_defaults(optimizer)

    return StateHandle({"state": targets, "param_groups": None}, restore)


def _owned_shards(sharded: ShardedOptimizer) -> list[tuple[optim.Optimizer, dict[str, Any], Shard]]:
    """Returns each shard that this rank steps, after its optimizer and its group."""
    owners = {
        parameter: (optimizer, group)
        for optimizer in sharded.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    shards: list[Shard] = list(sharded.param_shards.values())
    shards += [UnshardedParam(parameter, sharded.grad_sync.mesh) for parameter in sharded.unsharded]
    return [(*owners[shard.parameter], shard) for shard in shards if shard.is_owned]


def _with_layout(shard: Shard, key: str, value: object) -> object:
    """Says of one entry of a shard's state which part of the whole it is."""
    if not isinstance(value, Tensor):
        return value
    if key != "step" and value.shape == shard.proxy.shape:
        return Sharded(value, shard.shape, shard.layout)
    return Sharded(value, tuple(value.shape), replicated(shard.layout.grid))


def _load_target(
    shard: Shard, *, group: dict[str, Any], key: str, saved: object, live: object
) -> Sharded | Tensor | None:
    """Returns what to load one entry of a shard's state into. None takes whatever was saved."""
    if not isinstance(saved, LazyTensor) or key in POWERS:
        return None
    has_parameters_shape = key != "step" and saved.shape == shard.shape and shard.shape != ()
    is_per_element = key in optimizers.MOMENTS or key == MASTER_WEIGHT or has_parameters_shape
    shape = shard.proxy.shape if is_per_element else saved.shape
    dtype = arrays.TO_TORCH[saved.dtype]
    if isinstance(live, Tensor) and live.shape == shape and live.dtype == dtype:
        target = live
    else:
        device = optimizers.device_of(key, group, shard.proxy)
        target = torch.empty(shape, dtype=dtype, device=device)
    return Sharded(target, shard.shape, shard.layout) if is_per_element else target


def _set_state(optimizer: optim.Optimizer, shard: Shard, loaded: dict[str, Any]) -> None:
    entries = {
        key: value.local if isinstance(value, Sharded) else value for key, value in loaded.items()
    }
    shard.set_master(entries.pop(MASTER_WEIGHT, None))
    state = {
        key: value.to(shard.proxy.dtype) if key in optimizers.MOMENTS else value
        for key, value in entries.items()
        if value is not None
    }
    if state:
        optimizer.state[shard.proxy] = state
    else:
        optimizer.state.pop(shard.proxy, None)
