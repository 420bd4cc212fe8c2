"""What an optimizer's update of one element depends on, and where it may therefore step.

Each framework finds that out by stepping copies of the optimizer on stand-ins, twice, with other
values in all but one of them.
"""

import enum
import logging
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh

log = logging.getLogger(__name__)

# Of all else, on both sides of any usual threshold for clipping.
SCALES = (1e3, 1e-3)
_STEPS = 6
# Later than any warm-up, a multiple of most intervals, and exact in float32.
_LATE_STEP = 7_200_000

Table = MutableMapping[Any, Any]
# Gives the value of a Python number or of a tensor with one element, and None for anything else.
NumberIn = Callable[[object], float | None]


class UpdateDependence(enum.Enum):
    ELEMENT = enum.auto()
    PARAMETER = enum.auto()
    ALL_PARAMETERS = enum.auto()
    # It cannot be tried, or it keeps a number from other parameters that no trial has seen it use.
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class ProbeOutcome:
    """Of one trial."""

    # The watched elements, and the numbers in the groups, such as an estimate of the rate.
    values: Array
    # The optimizer's other numbers, which may act only much later, or be only for a log.
    remembered: Array

    def has_same_values(self, other: "ProbeOutcome") -> bool:
        return np.array_equal(self.values, other.values, equal_nan=True)

    def remembers_the_same(self, other: "ProbeOutcome") -> bool:
        return np.array_equal(self.remembered, other.remembered, equal_nan=True)


def step_early_and_late(
    step: Callable[[], None], tables: Callable[[], Iterable[Table]], number_in: NumberIn
) -> None:
    """Runs a few steps, and a few more after moving the counts of steps in `tables` far ahead."""
    counts = None
    for done in range(1, _STEPS + 1):
        step()
        found = {
            (id(table), key): table
            for table in tables()
            for key, value in table.items()
            if number_in(value) in (done, done + 1)
        }
        counts = found if counts is None else {key: counts[key] for key in counts if key in found}
    for (_, key), table in (counts or {}).items():
        table[key] = table[key] + (_LATE_STEP - _STEPS - _STEPS // 2)
    try:
        for _ in range(_STEPS):
            step()
    except LookupError as error:
        # It may have a table with an entry for each step.
        log.debug("an optimizer could not be tried at a late step: %r", error)


def numbers_in(tables: Iterable[Table], number_in: NumberIn) -> list[float]:
    numbers = (number_in(value) for table in tables for value in table.values())
    return [number for number in numbers if number is not None]


def check_may_step_some(
    optimizer: object,
    dependence: UpdateDependence,
    mesh: JobMesh,
    *,
    elementwise: bool | None = None,
) -> UpdateDependence:
    """For a rank that steps only some of the parameters. Returns the reach to go by."""
    kind = type(optimizer).__name__
    if dependence is UpdateDependence.ALL_PARAMETERS:
        raise TrainingError(
            f"{kind}'s update of one parameter depends on the others, as through a norm over all "
            f"of them, and on {mesh} a rank steps only some. Turn that off in the optimizer and "
            "clip by max_grad_norm or clip_grad_norm_, or use a mesh with only dp."
        )
    if dependence is not UpdateDependence.UNKNOWN:
        return dependence
    declared = getattr(optimizer, "elementwise", None) if elementwise is None else elementwise
    if not isinstance(declared, bool):
        raise TrainingError(
            f"on {mesh} a rank steps only some parameters, and a trial on stand-ins could not show "
            f"that {kind} updates each without the others. If it does, set its attribute "
            "elementwise, or give ShardedOptimizer elementwise=: True if it updates each element "
            "by itself, and False if it looks at a whole parameter. If it does not, use a mesh "
            "with only dp."
        )
    return UpdateDependence.ELEMENT if declared else UpdateDependence.PARAMETER
