"""An optimizer's state, keyed by the names of its parameters."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from elastic.checkpoint import values
from elastic.checkpoint.background import log
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.lazy import LazyTensor
from elastic.checkpoint.live import Unfolded
from elastic.checkpoint.values import Key, Names
from elastic.frameworks.torch import arrays, modules, tensors

# States that always have their parameter's shape, and in torch its dtype.
_MOMENTS = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}
# Which of these a group has tells one kind of optimizer from another.
_TELLING = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "beta2_decay", "ns_steps"}
# How a step is computed, which suits the device and not the training.
_OF_THIS_PROCESS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# What an optimizer keeps in its `state` under keys that are not parameters.
_OTHER = "other_state"


class ParameterNames:
    """From the modules in a state, or their state dicts."""

    def __init__(self, state: object) -> None:
        self._found: dict[Hashable, list[tuple[Key, str]]] = {}
        for owner, name, tensor in _named_tensors((), state):
            self._found.setdefault(_identity(tensor), []).append((owner, name))

    def of(self, optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, list[str]]:
        """A tied parameter has several."""
        found: dict[torch.Tensor, list[tuple[Key, str]]] = {}
        for group in optimizer.param_groups:
            given = group.get("param_names") or [None] * len(group["params"])
            for parameter, name in zip(group["params"], given, strict=True):
                found[parameter] = self._found.get(_identity(parameter)) or [((), name)]
                if found[parameter][0][1] is None:
                    raise CheckpointError(
                        f"an optimizer's parameter of shape {list(parameter.shape)} has no name. "
                        "Put it or its module in the state beside the optimizer."
                    )
        firsts = [places[0][1] for places in found.values()]
        # Two modules may each have a `weight`.
        qualify = len(set(firsts)) < len(firsts)
        return {
            parameter: [f"{values.name_of(o)}/{name}" if qualify else name for o, name in places]
            for parameter, places in found.items()
        }


def is_ordinary(optimizer: torch.optim.Optimizer) -> bool:
    """One that saves or loads in a way of its own knows best what is in its state."""
    local = _local(optimizer)
    methods = ("state_dict", "load_state_dict")
    overrides = (getattr(type(local), m) is not getattr(torch.optim.Optimizer, m) for m in methods)
    hooks = (f"_optimizer_{m}_{when}_hooks" for m in methods for when in ("pre", "post"))
    return not (any(overrides) or any(getattr(local, name, None) for name in hooks))


def check_has_places(optimizer: torch.optim.Optimizer, saved: object) -> None:
    """For one that is not ordinary, which would be handed whole tensors for its shards."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    is_sharded = any(tensors.local_of(parameter) is not parameter for parameter in parameters)
    if is_sharded and not optimizer.state and isinstance(saved, dict) and saved.get("state"):
        raise CheckpointError(
            f"{type(optimizer).__name__} has its own state_dict, so its sharded state must exist "
            "before it is loaded. Take one step with zero gradients first."
        )


def unfold_to_save(optimizer: torch.optim.Optimizer, names: ParameterNames) -> Unfolded:
    named = names.of(optimizer)
    state = {
        named[p][0]: held for p, held in _local(optimizer).state.items() if held and p in named
    }
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": Names(named[parameter][0] for parameter in group["params"])}
        for group in optimizer.param_groups
    ]
    whole = {"state": state, "param_groups": groups}
    if other := {k: v for k, v in _local(optimizer).state.items() if not torch.is_tensor(k)}:
        whole[_OTHER] = other
    return Unfolded(whole, lambda _: None)


def unfold_to_load(
    optimizer: torch.optim.Optimizer, names: ParameterNames, saved: Any, cast: bool
) -> Unfolded:
    """A fresh optimizer has no moments to load into, so they are made to the saved pattern."""
    named, local = names.of(optimizer), _local(optimizer)
    try:
        saved_state = dict(saved["state"])
        group_of = {n: i for i, group in enumerate(saved["param_groups"]) for n in group["params"]}
    except (TypeError, LookupError, ValueError):
        return Unfolded({"state": {}, "param_groups": None}, lambda _: None)
    name_of = {p: next((n for n in all_ if n in group_of), all_[0]) for p, all_ in named.items()}
    sources = [
        _saved_group(optimizer, number, saved["param_groups"], group_of, name_of)
        for number in range(len(optimizer.param_groups))
    ]

    wanted: dict[str, Any] = {}
    fitting = []
    for group in local.param_groups:
        for parameter in group["params"]:
            name = name_of[parameter]
            kept = saved_state.get(name)
            if name not in group_of or not isinstance(kept, dict | None):
                wanted[name] = {}  # To be reported.
                continue
            if kept is not None:
                live = local.state.get(parameter, {})
                wanted[name] = {
                    key: _blank(parameter, group, key, value, live.get(key), cast)
                    for key, value in kept.items()
                }
            if kept is None or all(_fits(wanted[name][key], kept[key]) for key in kept):
                fitting.append(parameter)

    def restore(loaded: dict[str, Any]) -> None:
        # Not `load_state_dict`, which would cast fp32 state to the dtype of a bf16 parameter.
        for parameter in fitting:
            if (state := loaded["state"].get(name_of[parameter])) is None:
                local.state.pop(parameter, None)
            else:
                local.state[parameter] = state
        for group, source in zip(optimizer.param_groups, sources, strict=True):
            for key, value in ({} if source is None else loaded["param_groups"][source]).items():
                if isinstance(held := group.get(key), torch.Tensor):
                    is_shared = sum(other.get(key) is held for other in optimizer.param_groups) > 1
                    group[key] = (held.clone() if is_shared else held).fill_(float(value))
                elif key not in _OF_THIS_PROCESS:
                    group[key] = value
        local.state.update(loaded.get(_OTHER, {}))
        # Where each kind fills in its defaults, as after torch's own load.
        local.__setstate__({"state": local.state, "param_groups": local.param_groups})

    if (order := [source for source in sources if source is not None]) != sorted(order):
        log.warning("the optimizer's groups were saved in another order, which a scheduler keeps")
    others = {_OTHER: None} if _OTHER in saved else {}
    return Unfolded({"state": wanted, "param_groups": None} | others, restore)


def _saved_group(
    optimizer: torch.optim.Optimizer,
    number: int,
    saved: list[dict[str, Any]],
    group_of: dict[str, int],
    name_of: dict[torch.Tensor, str],
) -> int | None:
    """The saved group that had this one's parameters."""
    group, kind = optimizer.param_groups[number], type(optimizer).__name__
    found = {group_of[name_of[p]]: name_of[p] for p in group["params"] if name_of[p] in group_of}
    if not found:
        return number if number < len(saved) and not group["params"] else None
    first, *others = found
    theirs, ours = _TELLING & saved[first].keys(), _TELLING & group.keys()
    if theirs and theirs != ours:
        raise CheckpointError(
            f"the saved optimizer has {' and '.join(sorted(theirs))}, so it was no {kind}. "
            "Use the same kind, or leave the optimizer out and pass strict=False."
        )
    for other in others:
        if any(v != saved[other].get(k) for k, v in saved[first].items() if k != "params"):
            raise CheckpointError(
                f"{found[first]} and {found[other]} share a group of {kind}, but were saved in "
                "groups with different settings. Group the parameters as they were."
            )
    return first


def _blank(
    parameter: torch.Tensor, group: dict[str, Any], key: str, saved: Any, live: Any, cast: bool
) -> Any:
    """What to load one state of a parameter into. None takes whatever was saved."""
    if not isinstance(saved, LazyTensor):
        return None
    dtype = arrays.TO_TORCH[saved.dtype]
    if cast and key in _MOMENTS:
        dtype = live.dtype if isinstance(live, torch.Tensor) else parameter.dtype
    like_parameter = key in _MOMENTS or (key != "step" and saved.shape == parameter.shape)
    shape = parameter.shape if like_parameter else saved.shape
    if isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (shape, dtype):
        return live
    if like_parameter:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
    return torch.empty(shape, dtype=dtype, device="cpu" if on_host else parameter.device)


def _fits(blank: Any, saved: Any) -> bool:
    return blank is None or tuple(blank.shape) == saved.shape


def _local(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """What holds this rank's state."""
    is_zero = type(optimizer).__name__ == "ZeroRedundancyOptimizer"
    return getattr(optimizer, "optim", optimizer) if is_zero else optimizer


def _identity(tensor: torch.Tensor) -> Hashable:
    return tensors.identity_of(tensors.local_of(tensor))


def _named_tensors(key: Key, value: object) -> Iterator[tuple[Key, str, torch.Tensor]]:
    if isinstance(value, torch.nn.Module):
        yield from ((key, name, tensor) for name, tensor in modules.named_parameters(value))
    elif isinstance(value, torch.Tensor) and key:
        yield key[:-1], str(key[-1]), value
    elif isinstance(value, dict | list | tuple) and len(key) < 100:
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_tensors((*key, step), child)
