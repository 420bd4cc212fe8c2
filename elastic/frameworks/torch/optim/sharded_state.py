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
from elastic.runtime.grad.sharded_optimizer import replicated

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
    for optimizer, piece in _owned(sharded):
        held = dict(optimizer.state.get(piece.holder, {}))
        if piece.master is not None:
            held[MASTER_WEIGHT] = piece.master
        if held:
            name = names[piece.parameter][0]
            state[name] = {key: _placed(piece, key, value) for key, value in held.items()}
    members = [[names[parameter][0] for parameter in given] for given in sharded.given]
    groups = optimizers.named_groups(sharded.param_groups, members)
    return StateHandle({"state": state, "param_groups": groups}, lambda _: None)


def _unfold_to_load(sharded: ShardedOptimizer, saved: Any, names: Names) -> StateHandle:
    if (found := optimizers.Saved.read(saved)) is None:
        return mismatched()
    name_of = {it: found.name_among(names[it]) for given in sharded.given for it in given}
    kinds = [type(it).__name__ for it in sharded.optimizers for _ in it.param_groups]
    members = [[name_of[parameter] for parameter in given] for given in sharded.given]
    restore_groups = found.match_groups(sharded.param_groups, kinds, members)

    wanted: dict[str, Any] = {name: {} for name in name_of.values() if not found.has(name)}
    stepped = {*sharded.pieces, *sharded.outside}
    # What a parameter had before it was frozen is of no use now.
    for parameter, name in name_of.items():
        if parameter not in stepped and name in found.state:
            wanted.setdefault(name, None)
    groups = {
        parameter: group
        for group, given in zip(sharded.param_groups, sharded.given, strict=True)
        for parameter in given
    }
    fitting = []
    for optimizer, piece in _owned(sharded):
        if (name := name_of[piece.parameter]) in wanted:
            continue
        kept = found.state.get(name) or {}
        live = optimizer.state.get(piece.holder, {})
        blanks = {
            key: _blank(piece, groups[piece.parameter], key, value, live.get(key))
            for key, value in kept.items()
        }
        if name in found.state:
            wanted[name] = blanks
        if all(optimizers.fits(blanks[key], kept[key]) for key in kept):
            fitting.append((optimizer, piece))

    def restore(loaded: dict[str, Any]) -> None:
        for optimizer, piece in fitting:
            state = loaded["state"].get(name_of[piece.parameter], {})
            state = {k: v.local if isinstance(v, Sharded) else v for k, v in state.items()}
            piece.take_master(state.pop(MASTER_WEIGHT, None))
            optimizer.state[piece.holder] = {
                key: value.to(piece.holder.dtype) if key in optimizers.MOMENTS else value
                for key, value in state.items()
                if value is not None
            }
            if not optimizer.state[piece.holder]:
                del optimizer.state[piece.holder]
        restore_groups(loaded["param_groups"])
        with sharded.holding_shares():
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
    pieces: list[AnyPiece] = [*sharded.pieces.values(), *sharded.outside_pieces]
    return [(owners[piece.parameter], piece) for piece in pieces if piece.is_owned]


def _placed(piece: AnyPiece, key: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if key != "step" and value.shape == piece.holder.shape:
        return Sharded(value, piece.shape, piece.layout)
    return Sharded(value, tuple(value.shape), replicated(piece.layout.grid))


def _blank(piece: AnyPiece, group: dict[str, Any], key: str, saved: Any, live: Any) -> Any:
    """What to load one state into. None takes whatever was saved."""
    if not isinstance(saved, LazyTensor) or key in POWERS:
        return None
    follows = key in optimizers.MOMENTS or key == MASTER_WEIGHT
    follows = follows or (key != "step" and saved.shape == piece.shape != ())
    shape = piece.holder.shape if follows else saved.shape
    dtype = arrays.TO_TORCH[saved.dtype]
    if not (isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (shape, dtype)):
        device = optimizers.device_of(key, group, piece.holder)
        live = torch.empty(shape, dtype=dtype, device=device)
    return Sharded(live, piece.shape, piece.layout) if follows else live
