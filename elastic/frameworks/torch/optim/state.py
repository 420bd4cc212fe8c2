"""Saves and loads a torch optimizer's state, keyed by the names of its parameters.

torch keys it by position, which means nothing on another mesh or with other groups.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from elastic import dtypes
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle.beta_powers import MANY_STEPS, POWERS, steps_with
from elastic.checkpoint.formats.paddle.state import RATE
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.optimizer import Group, ParameterNames, SavedOptimizer, mismatched
from elastic.checkpoint.state.tensors import Share, StateHandle
from elastic.checkpoint.state.values import Names
from elastic.frameworks.torch import _compat, arrays
from elastic.frameworks.torch.state import modules, tensors

log = logging.getLogger(__name__)

# States that always have their parameter's shape, and in torch its dtype.
MOMENTS = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}
# Which of these a group has tells one kind of optimizer from another.
_IDENTIFYING_OPTIONS = {
    "betas",
    "momentum",
    "alpha",
    "rho",
    "lr_decay",
    "etas",
    "beta2_decay",
    "ns_steps",
}
# How a step is computed, which suits the device and not the training. A load leaves these alone.
LOCAL_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# What an optimizer keeps in its `state` under keys that are not parameters.
_OTHER = "other_state"


def names_in(state: object, lister: modules.Lister = modules.ModuleListing) -> ParameterNames:
    """Indexes the parameters of the modules and state dicts in a state."""
    return ParameterNames(state, partial(_tensors_in, lister), _identity, tensors.address_of)


def is_ordinary(optimizer: torch.optim.Optimizer) -> bool:
    """Returns False if it saves or loads in a way of its own, and so knows its state best."""
    local = _local(optimizer)
    methods = ("state_dict", "load_state_dict")
    overrides = (getattr(type(local), m) is not getattr(torch.optim.Optimizer, m) for m in methods)
    return not (any(overrides) or _compat.has_optimizer_state_hooks(local))


def check_state_exists(optimizer: torch.optim.Optimizer, saved: object) -> None:
    """Refuses a fresh optimizer that is not ordinary, which would get whole tensors for shards."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    is_sharded = any(tensors.local_of(parameter) is not parameter for parameter in parameters)
    if is_sharded and not optimizer.state and isinstance(saved, dict) and saved.get("state"):
        raise CheckpointError(
            f"{type(optimizer).__name__} has its own state_dict, so its sharded state must exist "
            "before it is loaded. Take one step with zero gradients first."
        )


def share_of(value: object) -> Share | None:
    """Returns the ranks among which a `ZeroRedundancyOptimizer` has divided its state."""
    if not isinstance(value, torch.optim.Optimizer) or _local(value) is value:
        return None
    zero: Any = value
    ranks = torch.distributed.get_process_group_ranks(zero.process_group)
    return Share(ranks) if len(ranks) > 1 else None


def handle_by_own_methods(optimizer: torch.optim.Optimizer) -> StateHandle:
    """Opens an optimizer that is not ordinary."""

    def restore(state: dict[str, Any]) -> None:
        optimizer.load_state_dict(state)
        match_strides(optimizer)

    return StateHandle(optimizer.state_dict(), restore, open_ended=True)


def match_strides(optimizer: torch.optim.Optimizer) -> None:
    """Lays each loaded state out as its parameter is, since fused kernels pair them by address."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        if not (isinstance(parameter, torch.Tensor) and isinstance(state, dict)):
            continue
        for key, value in state.items():
            # A tensor subclass, such as a quantised moment, sees to its own layout.
            is_plain = type(value) is torch.Tensor and value.layout is parameter.layout
            if is_plain and value.shape == parameter.shape:
                state[key] = laid_out_like(tensors.local_of(parameter), value)


def laid_out_like(weights: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    """Returns `state`, or a copy with the strides that an optimizer would have given it."""
    if state.shape != weights.shape or state.layout is not torch.strided:
        return state
    strides = torch.empty_like(weights, device="meta").stride()
    if state.stride() == strides:
        return state
    return state.new_empty_strided(state.shape, strides).copy_(state)


def handle_to_save(optimizer: torch.optim.Optimizer, names: ParameterNames) -> StateHandle:
    """Opens an ordinary optimizer for a save."""
    named = names.of(parameters_of(optimizer))
    state = {}
    other: dict[object, object] = {}
    for key, value in _local(optimizer).state.items():
        if not isinstance(key, torch.Tensor):
            other[key] = value
            continue
        its_names = named.get(key)
        if value and its_names:
            state[its_names[0]] = value
    groups = optimizer.param_groups
    members = [[named[parameter][0] for parameter in group["params"]] for group in groups]
    whole: dict[str, object] = {"state": state, "param_groups": named_groups(groups, members)}
    if other:
        whole[_OTHER] = other
    return StateHandle(whole, lambda _: None)


def named_groups(groups: list[Group], members: list[list[str]]) -> list[Group]:
    """Returns the groups as they are saved, with names in place of their parameters."""
    return [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": Names(names)}
        for group, names in zip(groups, members, strict=True)
    ]


def handle_to_load(
    optimizer: torch.optim.Optimizer, names: ParameterNames, saved: Any, *, cast: bool
) -> StateHandle:
    """Opens an ordinary optimizer for a load.

    A fresh one has no moments to load into, so they are allocated after the saved ones.
    """
    named = names.of(parameters_of(optimizer))
    local = _local(optimizer)
    groups = optimizer.param_groups
    source = SavedTorchOptimizer.read(saved)
    if source is None:
        return mismatched()
    name_of = {parameter: source.name_among(names) for parameter, names in named.items()}
    members = [[name_of[parameter] for parameter in group["params"]] for group in groups]
    restore_groups = source.match_groups(groups, [type(optimizer).__name__] * len(groups), members)

    targets: dict[str, Any] = {}
    # The parameters whose saved state fits. Without `strict`, the others keep what they have.
    loadable = []
    for group in local.param_groups:
        for parameter in group["params"]:
            name = name_of[parameter]
            if not source.has(name):
                # So that the load reports it as missing.
                targets[name] = {}
                continue
            saved_state = source.state.get(name)
            if saved_state is None:
                loadable.append(parameter)
                continue
            live_state = local.state.get(parameter, {})
            targets[name] = {
                key: _target(
                    parameter, group, key, saved=value, live=live_state.get(key), cast=cast
                )
                for key, value in saved_state.items()
            }
            if all(fits(targets[name][key], value) for key, value in saved_state.items()):
                loadable.append(parameter)

    def restore(loaded: dict[str, Any]) -> None:
        # Not `load_state_dict`, which would cast fp32 state to the dtype of a bf16 parameter.
        for parameter in loadable:
            state = loaded["state"].get(name_of[parameter])
            if state is None:
                local.state.pop(parameter, None)
            else:
                local.state[parameter] = state
        restore_groups(loaded["param_groups"])
        local.state.update(loaded.get(_OTHER, {}))
        fill_in_defaults(local)
        match_strides(local)

    # None takes whatever was saved.
    to_fill = {"state": targets, "param_groups": None}
    if _OTHER in saved:
        to_fill[_OTHER] = None
    return StateHandle(to_fill, restore)


class SavedTorchOptimizer(SavedOptimizer):
    """A saved optimizer that is being loaded into torch's."""

    def match_groups(
        self, groups: list[Group], kinds: list[str], members: list[list[str]]
    ) -> Callable[[list[Group]], None]:
        """Pairs each live group with a saved one, by the names of its `members`.

        `kinds` names each group's optimizer, for messages. Returns a function that gives the live
        groups the settings of the loaded ones.
        """
        sources = [
            self._saved_group(number, group, kind=kinds[number], names=members[number])
            for number, group in enumerate(groups)
        ]
        order = [source for source in sources if source is not None]
        if order != sorted(order):
            log.warning(
                "the optimizer's groups were saved in another order, which a scheduler keeps"
            )

        def restore(loaded: list[Group]) -> None:
            for group, source in zip(groups, sources, strict=True):
                if source is None:
                    continue
                for key, value in loaded[source].items():
                    live = group.get(key)
                    if isinstance(live, torch.Tensor):
                        # In place, since a compiled step holds it, unless other groups do too.
                        is_shared = sum(other.get(key) is live for other in groups) > 1
                        group[key] = live.clone() if is_shared else live
                        group[key].fill_(float(value))
                    elif key not in (*LOCAL_OPTIONS, RATE):
                        group[key] = value

        return restore

    def _saved_group(self, number: int, group: Group, kind: str, names: list[str]) -> int | None:
        """Returns the number of the saved group that had this one's parameters."""
        saved = self.groups
        # For each saved group that had some of them, one of those.
        examples = {self.group_of[name]: name for name in names if name in self.group_of}
        if not examples:
            return number if number < len(saved) and not names else None
        first, *others = examples
        saved_options = _IDENTIFYING_OPTIONS & saved[first].keys()
        if saved_options and saved_options != _IDENTIFYING_OPTIONS & group.keys():
            raise CheckpointError(
                f"the saved optimizer has {' and '.join(sorted(saved_options))}, so it was no "
                f"{kind}. Use the same kind, or leave the optimizer out and pass strict=False."
            )
        settings = {key: value for key, value in saved[first].items() if key != "params"}
        for other in others:
            if any(value != saved[other].get(key) for key, value in settings.items()):
                raise CheckpointError(
                    f"{examples[first]} and {examples[other]} share a group of {kind}, but were "
                    "saved in groups with different settings. Group the parameters as they were."
                )
        return first


def fill_in_defaults(optimizer: torch.optim.Optimizer) -> None:
    """Lets an optimizer add what a loaded state lacks, as it does after torch's own load."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            _count_steps(optimizer.state.get(parameter, {}), group)
    optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})


def _count_steps(state: dict[str, Any], group: Group) -> None:
    """Turns the powers of the betas, which Paddle's Adam keeps, into torch's step count."""
    if "step" not in state and "betas" in group and all(key in state for key in POWERS):
        powers = [np.asarray(state.pop(key)) for key in POWERS]
        dtype = dtypes.BY_NUMPY[powers[0].dtype]
        betas = [float(beta) for beta in group["betas"]]
        steps = steps_with(betas, [power.item() for power in powers], dtype)
        state["step"] = MANY_STEPS if steps is None else steps


def device_of(key: str, group: Group, parameter: torch.Tensor) -> torch.device:
    """Returns the device on which torch keeps one of a parameter's states."""
    on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
    return torch.device("cpu") if on_host else parameter.device


def _target(
    parameter: torch.Tensor, group: Group, key: str, *, saved: object, live: object, cast: bool
) -> torch.Tensor | None:
    """Returns what to load one state of a parameter into. None takes whatever was saved."""
    if not isinstance(saved, LazyTensor) or key in POWERS:
        return None
    dtype = arrays.TO_TORCH[saved.dtype]
    if cast and key in MOMENTS:
        dtype = live.dtype if isinstance(live, torch.Tensor) else parameter.dtype
    like_parameter = key in MOMENTS or (key != "step" and saved.shape == parameter.shape)
    shape = parameter.shape if like_parameter else saved.shape
    if isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (shape, dtype):
        return live
    if like_parameter:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    return torch.empty(shape, dtype=dtype, device=device_of(key, group, parameter))


def fits(target: Any, saved: Any) -> bool:
    """Returns whether a saved state can be loaded into what has been allocated for it."""
    return target is None or tuple(target.shape) == saved.shape


def _local(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Returns the optimizer that holds this rank's state."""
    is_zero = type(optimizer).__name__ == "ZeroRedundancyOptimizer"
    return getattr(optimizer, "optim", optimizer) if is_zero else optimizer


def _identity(tensor: torch.Tensor) -> Hashable:
    return tensors.identity_of(tensors.local_of(tensor))


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[tuple[torch.Tensor, str | None]]:
    """Yields its parameters, each with the name that it was given, if any."""
    for group in optimizer.param_groups:
        given = group.get("param_names") or [None] * len(group["params"])
        yield from zip(group["params"], given, strict=True)


def _tensors_in(lister: modules.Lister, value: object) -> Iterator[tuple[str | None, torch.Tensor]]:
    if isinstance(value, torch.nn.Module):
        yield from modules.named_parameters(value, lister)
    elif isinstance(value, torch.Tensor):
        yield None, value
