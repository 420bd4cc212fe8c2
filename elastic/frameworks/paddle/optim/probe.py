"""Runs the trials of `elastic.runtime.optim.probe` on a Paddle optimizer.

Paddle has no DTensor to serve an optimizer that takes a norm of a whole parameter, as LARS does.
So a second set of trials, which watches only one element, tells those from the element-wise ones.
"""

import copy
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle import optimizer as optim

from elastic.dtypes import Array
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.grad.calls import as_number
from elastic.frameworks.paddle.training import seeds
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

# By name, since this module must import on a Paddle that is too old to have them all.
_ELEMENTWISE = (
    *("SGD", "Momentum", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    *("Adagrad", "Adadelta", "RMSProp", "Rprop"),
)
# These step alike whether a gradient is sparse or dense.
_INDIFFERENT_TO_SPARSE = ("SGD", "Momentum", "Adagrad", "Lamb")
# Which elements of the watched stand-in a trial watches.
_ALL_ELEMENTS = slice(None)
_FIRST_ELEMENT = slice(1)


def can_take_slices(optimizer: optim.Optimizer) -> bool:
    """Returns whether it can step flat slices. A subclass may go by a parameter's shape."""
    return _is_exactly(optimizer, _ELEMENTWISE)


def is_indifferent_to_sparse(optimizer: optim.Optimizer) -> bool:
    """Returns whether it steps alike on a sparse gradient and on its dense form."""
    return _is_exactly(optimizer, _INDIFFERENT_TO_SPARSE)


def update_dependence(optimizer: optim.Optimizer, device: str) -> UpdateDependence:
    """Steps copies of the optimizer on stand-ins. The optimizer itself is left as it is."""
    if _is_exactly(optimizer, (*_ELEMENTWISE, "ASGD")):
        return UpdateDependence.ELEMENT
    if _is_exactly(optimizer, ("Lamb",)):
        return UpdateDependence.PARAMETER
    if isinstance(optimizer, optim.LBFGS):
        return UpdateDependence.ALL_PARAMETERS
    samples = _samples_of(optimizer)

    def judge(elements: slice) -> UpdateDependence:
        def trial(watched: int, scale: float) -> TrialOutcome:
            seeds.reseed(0, device)
            return _trial(optimizer, samples, watched=watched, elements=elements, scale=scale)

        pairs = [[trial(watched, scale) for scale in SCALES] for watched in range(len(samples))]
        return compare_trials(pairs)

    try:
        with paddle.utils.unique_name.guard(), seeds.seeded(0, device):
            dependence = judge(_ALL_ELEMENTS)
            if dependence is not UpdateDependence.PARAMETER:
                return dependence
            # Now the rest of its own parameter is among "all others" too.
            depends_on_rest = judge(_FIRST_ELEMENT) is UpdateDependence.ALL_PARAMETERS
    except Exception:
        # This is the script's code, which may need a closure, or more than its parameters.
        log.debug("%s could not be tried on stand-ins", type(optimizer).__name__, exc_info=True)
        return UpdateDependence.UNKNOWN
    return UpdateDependence.PARAMETER if depends_on_rest else UpdateDependence.ELEMENT


def applies_grad_clip(optimizer: optim.Optimizer, device: str) -> bool:
    """Returns whether its step calls its `grad_clip`. A subclass's own step may leave that out."""
    if type(optimizer).step.__module__.startswith("paddle."):
        return True
    calls = []

    def clip(pairs: object) -> object:
        calls.append(pairs)
        return pairs

    samples = _samples_of(optimizer)
    try:
        with paddle.utils.unique_name.guard(), seeds.seeded(0, device):
            _trial(optimizer, samples, watched=0, elements=_ALL_ELEMENTS, scale=1.0, clip=clip)
    except Exception:
        log.debug("%s could not be tried on stand-ins", type(optimizer).__name__, exc_info=True)
        return True
    return bool(calls)


def _is_exactly(optimizer: optim.Optimizer, class_names: tuple[str, ...]) -> bool:
    return any(type(optimizer) is getattr(optim, name, None) for name in class_names)


def _samples_of(optimizer: optim.Optimizer) -> list[Tensor]:
    groups = _compat.groups_of(optimizer)
    return sample_parameters(groups, can_step=lambda parameter: not parameter.stop_gradient)


def _trial(
    optimizer: optim.Optimizer,
    samples: list[Tensor],
    *,
    watched: int,
    elements: slice,
    scale: float,
    clip: Callable[[object], object] | None = None,
) -> TrialOutcome:
    """Watches those elements of one sample's stand-in through some steps. All others are scaled."""
    generator = np.random.default_rng(0)
    stand_ins = []
    gradients = []
    # With one more, since this rank may have only one.
    for index, parameter in enumerate([*samples, samples[watched]]):
        shape = [min(max(side, 2), MAX_SIDE) for side in parameter.shape]
        factors = np.full(shape, scale)
        if index == watched:
            factors.reshape(-1)[elements] = 1.0
        stand_ins.append(_stand_in(parameter, generator.normal(size=shape) * factors, index))
        gradients.append(generator.normal(size=shape) * factors)
    twin = _copy_with_stand_ins(optimizer, dict(zip(samples, stand_ins, strict=False)), clip)
    for group in _compat.groups_of(twin):
        if any(parameter is stand_ins[watched] for parameter in group["params"]):
            group["params"].append(stand_ins[-1])
    # For an optimizer that goes by signs, and so is blind to the scale.
    signs = [np.full(gradient.shape, -1.0 if scale < 1 else 1.0) for gradient in gradients]
    signs[watched].reshape(-1)[elements] = 1.0

    def step() -> None:
        for stand_in, gradient, sign in zip(stand_ins, gradients, signs, strict=True):
            _compat.set_gradient(stand_in, paddle.to_tensor(gradient, stand_in.dtype))
            gradient *= sign
        twin.step()

    def tables() -> list[Table]:
        return [vars(twin), *_compat.groups_of(twin)]

    step_early_and_late(step, tables, as_number)
    return TrialOutcome(
        values=stand_ins[watched].numpy().ravel()[elements],
        remembered=np.array(numbers_in(tables(), as_number)),
    )


def _stand_in(parameter: Tensor, values: Array, index: int) -> Tensor:
    dtype = paddle.float64 if parameter.dtype == paddle.float64 else paddle.float32
    name = f"{parameter.name}.{index}"
    stand_in: Tensor = _compat.new_parameter(list(values.shape), dtype, name=name)
    _compat.use_memory(stand_in, of=paddle.to_tensor(values, dtype))
    vars(stand_in).update(public_attributes(parameter))
    return stand_in


def _copy_with_stand_ins(
    optimizer: optim.Optimizer, stand_ins: dict[Tensor, Tensor], clip: object
) -> optim.Optimizer:
    """Returns a deep copy with only the stand-ins, no state, and `clip` as its `grad_clip`."""
    twin = object.__new__(type(optimizer))
    # By id, what `deepcopy` puts in an object's place.
    memo: dict[int, Any] = {id(optimizer): twin}
    for parameter in _compat.parameters_of(optimizer):
        memo[id(parameter)] = stand_ins.get(parameter)
    vars(twin).update(copy.deepcopy(_compat.settings_without_state(optimizer), memo))
    groups = _compat.groups_of(twin)
    for group in groups:
        group["params"] = [parameter for parameter in group["params"] if parameter is not None]
        if "grad_clip" in group:
            group["grad_clip"] = clip
    _compat.set_groups(twin, groups)
    _compat.set_default_clip(twin, clip)
    if not twin.get_lr():
        twin.set_lr_scheduler(optim.lr.ExponentialDecay(FALLBACK_RATE, gamma=0.5))
    return twin
