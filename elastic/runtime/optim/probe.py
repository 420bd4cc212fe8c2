"""Finds out what an optimizer's update of one element depends on, and so where it may step.

An optimizer such as Prodigy, or LAMB with a global norm, would see only one rank's parameters.
Each framework tells by trials: it steps copies of the optimizer on small stand-ins for the
parameters. One stand-in is watched, and all others get large values in one trial and small ones in
the next. If the watched one ends up different, its update depends on the others.
"""

import enum
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from elastic.collectives.group import Tensor
from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh

log = logging.getLogger(__name__)

# Of the stand-ins that are not watched: on both sides of any usual threshold for clipping.
SCALES = (1e3, 1e-3)
# The longest side of a stand-in.
MAX_SIDE = 256
# In place of a rate of zero, at which a schedule may begin.
FALLBACK_RATE = 1e-3
_SAMPLES_PER_NDIM = 2
_STEPS = 6
# Later than any warm-up, a multiple of most intervals, and exact in float32.
_LATE_STEP = 7_200_000

# A dict in which an optimizer may keep numbers: a group, a parameter's state or its attributes.
Table = MutableMapping[Any, Any]
# Gives the value of a Python number or of a tensor with one element, and None for anything else.
NumberReader = Callable[[object], float | None]


class UpdateDependence(enum.Enum):
    """What an optimizer's update of one element depends on."""

    ELEMENT = enum.auto()
    PARAMETER = enum.auto()
    ALL_PARAMETERS = enum.auto()
    # It cannot be tried, or it keeps a number from other parameters that no trial has seen it use.
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class TrialOutcome:
    """What one trial has left."""

    # The watched elements, and the numbers in the groups, such as an estimate of the rate.
    values: Array
    # The optimizer's other numbers, which may act only much later, or be only for a log.
    remembered: Array


def compare_trials(pairs: Iterable[Iterable[TrialOutcome]]) -> UpdateDependence:
    """Judges pairs of trials, one at each of `SCALES`. Returns `PARAMETER` if none differs."""
    dependence = UpdateDependence.PARAMETER
    for large, small in pairs:
        if not np.array_equal(large.values, small.values, equal_nan=True):
            return UpdateDependence.ALL_PARAMETERS
        if not np.array_equal(large.remembered, small.remembered, equal_nan=True):
            dependence = UpdateDependence.UNKNOWN
    return dependence


def sample_parameters(groups: Iterable[Table], can_step: Callable[[Tensor], bool]) -> list[Tensor]:
    """Picks the parameters that get stand-ins: the smallest few of each group.

    It picks some of each number of dimensions, since optimizers treat matrices and vectors
    differently.
    """
    samples = []
    for group in groups:
        by_ndim: dict[int, list[Tensor]] = defaultdict(list)
        for parameter in sorted(group["params"], key=lambda tensor: math.prod(tensor.shape)):
            if can_step(parameter):
                by_ndim[parameter.ndim].append(parameter)
        for alike in by_ndim.values():
            samples += alike[:_SAMPLES_PER_NDIM]
    return samples


def public_attributes(parameter: Tensor) -> dict[str, object]:
    """Returns what a script has set on a parameter, such as a mark for no weight decay."""
    return {name: value for name, value in vars(parameter).items() if not name.startswith("_")}


def step_early_and_late(
    step: Callable[[], None], tables: Callable[[], Iterable[Table]], as_number: NumberReader
) -> None:
    """Runs a few steps, and a few more after moving the step counters in `tables` far ahead."""
    # A counter is an entry that has kept up with every step, whether it starts from 0 or 1.
    counters: dict[tuple[int, object], Table] = {}
    for done in range(1, _STEPS + 1):
        step()
        counters = {
            (id(table), key): table
            for table in tables()
            for key, value in table.items()
            if as_number(value) in (done, done + 1) and (done == 1 or (id(table), key) in counters)
        }
    # The late step comes in the middle of the second run.
    jump = _LATE_STEP - _STEPS - _STEPS // 2
    for (_, key), table in counters.items():
        table[key] = table[key] + jump
    try:
        for _ in range(_STEPS):
            step()
    except LookupError as error:
        # It may have a table with an entry for each step.
        log.debug("an optimizer could not be tried at a late step: %r", error)


def numbers_in(tables: Iterable[Table], as_number: NumberReader) -> list[float]:
    """Returns all the numbers that the tables hold."""
    numbers = (as_number(value) for table in tables for value in table.values())
    return [number for number in numbers if number is not None]


def check_may_step_subset(
    optimizer: object,
    dependence: UpdateDependence,
    mesh: JobMesh,
    *,
    elementwise: bool | None = None,
) -> UpdateDependence:
    """Raises unless a rank may step only some of the parameters. Returns the dependence to go by.

    Where the trials could not tell, that is what the script has declared as `elementwise`.
    """
    name = type(optimizer).__name__
    log.debug("the update of %s depends on: %s", name, dependence.name)
    if dependence is UpdateDependence.ALL_PARAMETERS:
        raise TrainingError(
            f"{name}'s update of one parameter depends on the others, as through a norm over all "
            f"of them, and on {mesh} a rank steps only some. Turn that off in the optimizer and "
            "clip by max_grad_norm or clip_grad_norm_, or use a mesh with only dp."
        )
    if dependence is not UpdateDependence.UNKNOWN:
        return dependence
    declared = getattr(optimizer, "elementwise", None) if elementwise is None else elementwise
    if not isinstance(declared, bool):
        raise TrainingError(
            f"on {mesh} a rank steps only some parameters, and a trial on stand-ins could not show "
            f"that {name} updates each without the others. If it does, set its attribute "
            "elementwise, or give ShardedOptimizer elementwise=: True if it updates each element "
            "by itself, and False if it looks at a whole parameter. If it does not, use a mesh "
            "with only dp."
        )
    return UpdateDependence.ELEMENT if declared else UpdateDependence.PARAMETER
