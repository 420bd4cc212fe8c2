"""Finding out by trial what an optimizer's update of one element depends on.

A subclass may take a norm of a whole parameter, as LARS does, or one over all its parameters.
"""

import copy
import logging
from collections import defaultdict
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle import optimizer as optim

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.grad.calls import number_in
from elastic.frameworks.paddle.training import seeds
from elastic.runtime.optim.probe import (
    SCALES,
    ProbeOutcome,
    Table,
    UpdateDependence,
    numbers_in,
    step_early_and_late,
)

log = logging.getLogger(__name__)

# By name, since this module must import on a Paddle that is too old to have them all.
_ELEMENTWISE = (
    *("SGD", "Momentum", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    *("Adagrad", "Adadelta", "RMSProp", "Rprop"),
)
# These step alike whether a gradient is sparse or dense.
_INDIFFERENT_TO_SPARSE = ("SGD", "Momentum", "Adagrad", "Lamb")
_PARAMETERS_PER_GROUP = 2
_LONGEST_SIDE = 256


def can_take_slices(optimizer: optim.Optimizer) -> bool:
    """Not a subclass, which may go by a parameter's shape."""
    return _is_one_of(optimizer, _ELEMENTWISE)


def is_indifferent_to_sparse(optimizer: optim.Optimizer) -> bool:
    return _is_one_of(optimizer, _INDIFFERENT_TO_SPARSE)


def update_dependence(optimizer: optim.Optimizer, device: str) -> UpdateDependence:
    """Steps copies of the optimizer on stand-ins. The optimizer itself is left as it is."""
    if _is_one_of(optimizer, (*_ELEMENTWISE, "ASGD")):
        return UpdateDependence.ELEMENT
    if _is_one_of(optimizer, ("Lamb",)):
        return UpdateDependence.PARAMETER
    if isinstance(optimizer, optim.LBFGS):
        return UpdateDependence.ALL_PARAMETERS
    chosen = _chosen_of(optimizer)
    try:
        with paddle.utils.unique_name.guard(), seeds.seeded(0, device):
            trials = _pairs_of_trials(optimizer, chosen, slice(None), device)
            if not all(one.has_same_values(other) for one, other in trials):
                return UpdateDependence.ALL_PARAMETERS
            if not all(one.remembers_the_same(other) for one, other in trials):
                return UpdateDependence.UNKNOWN
            trials = _pairs_of_trials(optimizer, chosen, slice(1), device)
    except Exception as error:
        # An optimizer that needs a closure, or more than its parameters, cannot be tried.
        log.debug("%s could not be tried on stand-ins: %r", type(optimizer).__name__, error)
        return UpdateDependence.UNKNOWN
    is_elementwise = all(one.has_same_values(other) for one, other in trials)
    return UpdateDependence.ELEMENT if is_elementwise else UpdateDependence.PARAMETER


def applies_grad_clip(optimizer: optim.Optimizer, device: str) -> bool:
    """A subclass with its own `step` may leave that out."""
    if type(optimizer).step.__module__.startswith("paddle."):
        return True
    calls = []

    def clip(pairs: Any) -> Any:
        calls.append(pairs)
        return pairs

    chosen = _chosen_of(optimizer)
    try:
        with paddle.utils.unique_name.guard(), seeds.seeded(0, device):
            _trial(optimizer, chosen, watched=0, kept=slice(None), scale=1.0, clip=clip)
    except Exception as error:
        log.debug("%s could not be tried on stand-ins: %r", type(optimizer).__name__, error)
        return True
    return bool(calls)


def _is_one_of(optimizer: optim.Optimizer, names: tuple[str, ...]) -> bool:
    return any(type(optimizer) is getattr(optim, name, None) for name in names)


def _chosen_of(optimizer: optim.Optimizer) -> list[Tensor]:
    groups = _compat.groups_of(optimizer)
    return [parameter for group in groups for parameter in _smallest_of(group["params"])]


def _smallest_of(parameters: list[Tensor]) -> list[Tensor]:
    """Of each number of dimensions, since optimizers treat matrices and vectors differently."""
    by_rank: dict[int, list[Tensor]] = defaultdict(list)
    for parameter in sorted(parameters, key=lambda parameter: parameter.size):
        if not parameter.stop_gradient:
            by_rank[parameter.ndim].append(parameter)
    return [parameter for alike in by_rank.values() for parameter in alike[:_PARAMETERS_PER_GROUP]]


def _pairs_of_trials(
    optimizer: Any, chosen: list[Tensor], kept: slice, device: str
) -> list[list[ProbeOutcome]]:
    """For each stand-in, what becomes of those elements of it at both scales of all else."""

    def trial(watched: int, scale: float) -> ProbeOutcome:
        seeds.reseed(0, device)
        return _trial(optimizer, chosen, watched=watched, kept=kept, scale=scale)

    return [[trial(watched, scale) for scale in SCALES] for watched in range(len(chosen))]


def _trial(
    optimizer: Any,
    chosen: list[Tensor],
    *,
    watched: int,
    kept: slice,
    scale: float,
    clip: Any = None,
) -> ProbeOutcome:
    """Watches those elements of one stand-in through some steps. All others are scaled."""
    generator = np.random.default_rng(0)
    stand_ins = []
    gradients = []
    # With one more, since this rank may have only one.
    for index, parameter in enumerate([*chosen, chosen[watched]]):
        shape = [min(max(side, 2), _LONGEST_SIDE) for side in parameter.shape]
        factors = np.full(shape, scale)
        if index == watched:
            factors.reshape(-1)[kept] = 1.0
        stand_ins.append(_stand_in(parameter, generator.normal(size=shape) * factors, index))
        gradients.append(generator.normal(size=shape) * factors)
    twin = _twin_of(optimizer, dict(zip(chosen, stand_ins, strict=False)), clip)
    for group in _compat.groups_of(twin):
        if any(entry is stand_ins[watched] for entry in group["params"]):
            group["params"].append(stand_ins[-1])
    # For an optimizer that goes by signs, and so is blind to the scale.
    signs = [np.full(gradient.shape, -1.0 if scale < 1 else 1.0) for gradient in gradients]
    signs[watched].reshape(-1)[kept] = 1.0

    def step() -> None:
        for stand_in, gradient, sign in zip(stand_ins, gradients, signs, strict=True):
            _compat.set_gradient(stand_in, paddle.to_tensor(gradient, stand_in.dtype))
            gradient *= sign
        twin.step()

    def tables() -> list[Table]:
        return [vars(twin), *_compat.groups_of(twin)]

    step_early_and_late(step, tables, number_in)
    values = stand_ins[watched].numpy().ravel()[kept]
    return ProbeOutcome(values, np.array(numbers_in(tables(), number_in)))


def _stand_in(parameter: Tensor, values: Any, index: int) -> Any:
    dtype = paddle.float64 if parameter.dtype == paddle.float64 else paddle.float32
    made = _compat.new_parameter(list(values.shape), dtype, name=f"{parameter.name}.{index}")
    _compat.use_memory(made, of=paddle.to_tensor(values, dtype))
    vars(made).update({key: mark for key, mark in vars(parameter).items() if key[0] != "_"})
    return made


def _twin_of(optimizer: Any, stand_ins: dict[Tensor, Tensor], clip: Any) -> Any:
    """A deep copy with only the stand-ins, no state, and `clip` as its `grad_clip`."""
    twin = object.__new__(type(optimizer))
    memo: dict[int, Any] = {id(optimizer): twin}
    for group in _compat.groups_of(optimizer):
        memo |= {id(parameter): stand_ins.get(parameter) for parameter in group["params"]}
    vars(twin).update(copy.deepcopy(_compat.settings_without_state(optimizer), memo))
    groups = _compat.groups_of(twin)
    for group in groups:
        group["params"] = [parameter for parameter in group["params"] if parameter is not None]
        if "grad_clip" in group:
            group["grad_clip"] = clip
    _compat.set_groups(twin, groups)
    _compat.set_default_clip(twin, clip)
    # A schedule may begin at zero.
    if not twin.get_lr():
        twin.set_lr_scheduler(optim.lr.ExponentialDecay(1e-3, gamma=0.5))
    return twin
