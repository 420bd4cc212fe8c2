"""Finding out by trial whether an optimizer's update of one parameter depends on the others.

Such an optimizer, like LAMB with a global norm or Prodigy, would see only one rank's parameters.
"""

import copy
import functools
import logging
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad.calls import number_in
from elastic.frameworks.torch.training import seeds
from elastic.runtime.optim.probe import (
    SCALES,
    ProbeOutcome,
    Table,
    UpdateDependence,
    numbers_in,
    step_early_and_late,
)

log = logging.getLogger(__name__)

# Each element's update depends on that element alone.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_PARAMETERS_PER_GROUP = 2
_LONGEST_SIDE = 256


def update_dependence(optimizer: optim.Optimizer) -> UpdateDependence:
    """Steps copies of the optimizer on stand-ins. The optimizer itself is left as it is.

    It gives `PARAMETER` for an element-wise one too, since a DTensor serves either.
    """
    if isinstance(optimizer, optim.LBFGS):
        return UpdateDependence.ALL_PARAMETERS
    chosen = [
        parameter for group in optimizer.param_groups for parameter in _smallest_of(group["params"])
    ]
    if type(optimizer).__module__.startswith("torch.optim.") or not chosen:
        return UpdateDependence.PARAMETER
    dependence = UpdateDependence.PARAMETER
    try:
        with seeds.seeded(0, chosen[0].device):
            for watched in range(len(chosen)):
                one, other = (_trial(optimizer, chosen, watched, scale) for scale in SCALES)
                if not one.has_same_values(other):
                    return UpdateDependence.ALL_PARAMETERS
                if not one.remembers_the_same(other):
                    dependence = UpdateDependence.UNKNOWN
    except Exception as error:
        # An optimizer that needs a closure, or more than its parameters, cannot be tried.
        log.debug("%s could not be tried on stand-ins: %r", type(optimizer).__name__, error)
        return UpdateDependence.UNKNOWN
    return dependence


def _smallest_of(parameters: list[Tensor]) -> list[Tensor]:
    """Of each number of dimensions, since optimizers treat matrices and vectors differently."""
    by_rank: dict[int, list[Tensor]] = defaultdict(list)
    for parameter in sorted(parameters, key=Tensor.numel):
        if parameter.requires_grad and parameter.numel():
            by_rank[parameter.ndim].append(parameter)
    return [parameter for alike in by_rank.values() for parameter in alike[:_PARAMETERS_PER_GROUP]]


def _trial(optimizer: Any, chosen: list[Tensor], watched: int, scale: float) -> ProbeOutcome:
    """Watches one stand-in through some steps, in which the others are scaled."""
    seeds.reseed(0, chosen[0].device)
    stand_ins = {parameter: _stand_in(parameter) for parameter in chosen}
    twin = _twin_of(optimizer, stand_ins)
    parameters = list(stand_ins.values())
    target = parameters[watched]
    if len(parameters) == 1:
        # Other ranks have more.
        parameters.append(_stand_in(chosen[0]))
        next(group for group in twin.param_groups if group["params"])["params"].append(
            parameters[1]
        )
    gradients = [torch.randn_like(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if parameter is not target:
            parameter.data.mul_(scale)
            gradient.mul_(scale)
    if hasattr(twin, "train"):
        # As a schedule-free optimizer demands.
        twin.train()

    def step() -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
            if parameter is not target and scale < 1:
                # For an optimizer that goes by signs, and so is blind to the scale.
                gradient.neg_()
        _compat.step_without_hooks(type(twin))(twin)

    def tables() -> list[Table]:
        return [*twin.param_groups, *_shared_tables(twin), *_states_of(twin, parameters)]

    step_early_and_late(step, tables, number_in)
    values = target.detach().flatten().cpu().numpy()
    remembered = numbers_in([*_shared_tables(twin), *_states_of(twin, [target])], number_in)
    return ProbeOutcome(
        np.append(values, numbers_in(twin.param_groups, number_in)), np.array(remembered)
    )


def _shared_tables(optimizer: Any) -> list[Table]:
    """Its attributes, and its state that is of no parameter."""
    named = [value for key, value in optimizer.state.items() if not isinstance(key, Tensor)]
    return [
        vars(optimizer),
        optimizer.state,
        *(value for value in named if isinstance(value, dict)),
    ]


def _states_of(optimizer: Any, parameters: list[nn.Parameter]) -> list[Table]:
    return [optimizer.state[parameter] for parameter in parameters if parameter in optimizer.state]


def _stand_in(parameter: Tensor) -> nn.Parameter:
    shape = [min(side, _LONGEST_SIDE) for side in parameter.shape]
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    made = nn.Parameter(torch.randn(shape, dtype=dtype, device=parameter.device))
    vars(made).update({key: mark for key, mark in vars(parameter).items() if key[0] != "_"})
    return made


def _twin_of(optimizer: Any, stand_ins: dict[Tensor, nn.Parameter]) -> Any:
    """A deep copy with only the stand-ins. `deepcopy` itself would drop its own attributes."""
    memo: dict[int, Any] = {}
    unused = functools.partial(nn.Parameter, requires_grad=False)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            made = stand_ins[parameter] if parameter in stand_ins else unused(torch.empty(0))
            memo[id(parameter)] = made
            # Some have state from the start.
            for value in optimizer.state.get(parameter, {}).values():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    memo[id(value)] = torch.zeros_like(made)
    twin = object.__new__(type(optimizer))
    memo[id(optimizer)] = twin
    attributes = {key: value for key, value in vars(optimizer).items() if key != "step"}
    vars(twin).update(copy.deepcopy(_compat.without_optimizer_hooks(attributes), memo))
    for group in twin.param_groups:
        group["params"][:] = [parameter for parameter in group["params"] if parameter.requires_grad]
        # A schedule may begin at zero.
        if isinstance(group.get("lr"), float | int) and not group["lr"]:
            group["lr"] = group.get("initial_lr") or 1e-3
    return twin
