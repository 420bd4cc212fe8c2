"""Runs the trials of `elastic.runtime.optim.probe` on a torch optimizer."""

import copy
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad.calls import as_number
from elastic.frameworks.torch.training import seeds
from elastic.runtime.optim.probe import (
    FALLBACK_RATE,
    MAX_SIDE,
    SCALES,
    Table,
    TrialOutcome,
    UpdateDependence,
    compare_trials,
    numbers_in,
    public_attributes,
    sample_parameters,
    step_early_and_late,
)

log = logging.getLogger(__name__)

# Each element's update depends on that element alone.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


def update_dependence(optimizer: optim.Optimizer) -> UpdateDependence:
    """Steps copies of the optimizer on stand-ins. The optimizer itself is left as it is.

    It returns `PARAMETER` for an element-wise one too, since a DTensor serves either.
    """
    if isinstance(optimizer, optim.LBFGS):
        return UpdateDependence.ALL_PARAMETERS
    samples = sample_parameters(optimizer.param_groups, _can_step)
    if type(optimizer).__module__.startswith("torch.optim.") or not samples:
        return UpdateDependence.PARAMETER
    try:
        with seeds.seeded(0, samples[0].device):
            return compare_trials(
                [_trial(optimizer, samples, watched=watched, scale=scale) for scale in SCALES]
                for watched in range(len(samples))
            )
    except Exception:
        # This is the script's code, which may need a closure, or more than its parameters.
        log.debug("%s could not be tried on stand-ins", type(optimizer).__name__, exc_info=True)
        return UpdateDependence.UNKNOWN


def _can_step(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.numel() > 0


def _trial(
    optimizer: optim.Optimizer, samples: list[Tensor], *, watched: int, scale: float
) -> TrialOutcome:
    """Watches the stand-in for one sample through some steps, in which the others are scaled."""
    seeds.reseed(0, samples[0].device)
    stand_ins = {parameter: _stand_in(parameter) for parameter in samples}
    twin = _copy_with_stand_ins(optimizer, stand_ins)
    parameters = list(stand_ins.values())
    target = parameters[watched]
    if len(parameters) == 1:
        # Other ranks have more.
        extra = _stand_in(samples[0])
        parameters.append(extra)
        group = next(group for group in twin.param_groups if group["params"])
        group["params"].append(extra)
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

    step_early_and_late(step, tables, as_number)
    elements = target.detach().flatten().cpu().numpy()
    remembered = numbers_in([*_shared_tables(twin), *_states_of(twin, [target])], as_number)
    return TrialOutcome(
        values=np.append(elements, numbers_in(twin.param_groups, as_number)),
        remembered=np.array(remembered),
    )


def _shared_tables(optimizer: optim.Optimizer) -> list[Table]:
    """Returns the optimizer's attributes, and its state that is of no parameter."""
    named_state = [
        value
        for key, value in optimizer.state.items()
        if not isinstance(key, Tensor) and isinstance(value, dict)
    ]
    return [vars(optimizer), optimizer.state, *named_state]


def _states_of(optimizer: optim.Optimizer, parameters: list[nn.Parameter]) -> list[Table]:
    return [optimizer.state[parameter] for parameter in parameters if parameter in optimizer.state]


def _stand_in(parameter: Tensor) -> nn.Parameter:
    shape = [min(side, MAX_SIDE) for side in parameter.shape]
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    stand_in = nn.Parameter(torch.randn(shape, dtype=dtype, device=parameter.device))
    vars(stand_in).update(public_attributes(parameter))
    return stand_in


def _copy_with_stand_ins(
    optimizer: optim.Optimizer, stand_ins: dict[Tensor, nn.Parameter]
) -> optim.Optimizer:
    """Returns a deep copy of the optimizer that has only the stand-ins, and none of its hooks."""
    # By id, what `deepcopy` puts in an object's place.
    memo: dict[int, Any] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            replacement = stand_ins.get(parameter)
            if replacement is None:
                replacement = nn.Parameter(torch.empty(0), requires_grad=False)
            memo[id(parameter)] = replacement
            # Some have state from the start.
            for value in optimizer.state.get(parameter, {}).values():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    memo[id(value)] = torch.zeros_like(replacement)

    # `deepcopy` of the optimizer itself would drop a subclass's own attributes.
    twin = object.__new__(type(optimizer))
    memo[id(optimizer)] = twin
    attributes = {key: value for key, value in vars(optimizer).items() if key != "step"}
    vars(twin).update(copy.deepcopy(_compat.without_optimizer_hooks(attributes), memo))
    for group in twin.param_groups:
        group["params"][:] = [parameter for parameter in group["params"] if parameter.requires_grad]
        if isinstance(group.get("lr"), float | int) and not group["lr"]:
            group["lr"] = group.get("initial_lr") or FALLBACK_RATE
    return twin
