"""Finding out by trial whether an optimizer's update of one parameter depends on the others.

Such an optimizer, like LAMB with a global norm or Prodigy, would see only one rank's parameters.
"""

import copy
import functools
import logging
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn, optim

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.training import seeds
from elastic.frameworks.torch.training.calls import number_in

log = logging.getLogger("elastic")

# Each element's update depends on that element alone.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_PARAMETERS_PER_GROUP = 2
_STEPS = 6
# Of the other parameters' gradients, on both sides of any usual threshold for clipping.
_SCALES = (1e3, 1e-3)
_LONGEST_SIDE = 256


def looks_across_parameters(optimizer: optim.Optimizer) -> bool:
    """Steps copies of the optimizer on stand-ins. The optimizer itself is left as it is."""
    if isinstance(optimizer, optim.LBFGS):
        return True
    if type(optimizer).__module__.startswith("torch.optim."):
        return False
    chosen = [
        parameter for group in optimizer.param_groups for parameter in _smallest_of(group["params"])
    ]
    if not chosen:
        return False
    try:
        with seeds.seeded(0, chosen[0].device):
            return any(
                not torch.equal(*(_trial(optimizer, chosen, watched, scale) for scale in _SCALES))
                for watched in range(len(chosen))
            )
    except Exception as error:
        # An optimizer that needs a closure, or more than its parameters, cannot be tried.
        log.debug("%s could not be tried on stand-ins: %r", type(optimizer).__name__, error)
        return False


def _smallest_of(parameters: list[Tensor]) -> list[Tensor]:
    """Of each number of dimensions, since optimizers treat matrices and vectors differently."""
    by_rank: dict[int, list[Tensor]] = defaultdict(list)
    for parameter in sorted(parameters, key=Tensor.numel):
        if parameter.requires_grad and parameter.numel():
            by_rank[parameter.ndim].append(parameter)
    return [parameter for alike in by_rank.values() for parameter in alike[:_PARAMETERS_PER_GROUP]]


def _trial(optimizer: Any, chosen: list[Tensor], watched: int, scale: float) -> Tensor:
    """Returns one stand-in's values after some steps, in which the others are scaled."""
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
    step = _compat.step_without_hooks(type(twin))
    for _ in range(_STEPS):
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
            if parameter is not target and scale < 1:
                # For an optimizer that goes by signs, and so is blind to the scale.
                gradient.neg_()
        step(twin)
    # What it gathers in its groups, such as an estimate of the rate, may act only much later.
    settings = [value for group in twin.param_groups for value in group.values()]
    numbers = [number for number in map(number_in, settings) if number is not None]
    values = target.detach().flatten()
    return torch.cat([values, values.new_tensor(numbers)]).nan_to_num()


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
