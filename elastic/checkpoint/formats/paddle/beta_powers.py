"""Converts between torch's step count and the powers of Adam's betas that Paddle keeps instead.

After t steps Paddle holds beta^(t+1), rounded at every step. Its files have no betas, so we look
for round ones whose products give the saved bits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.dtypes import BY_NAME, DType

# Their keys in a parameter's optimizer state.
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
# Where no file tells the count. It has the same effect as the true one: no bias correction.
MANY_STEPS = 1_000_000

_DEFAULT_BETAS = (0.9, 0.999)
_USUAL_BETAS = (0.999, 0.95, 0.99, 0.98, 0.9, 0.9999)
# The roundest first, since 0.81 after one step is also 0.9 after two.
_CANDIDATE_BETAS = (
    *_USUAL_BETAS,
    *(n / 100 for n in range(99, 0, -1)),
    *(n / 1000 for n in range(999, 800, -1)),
    *(n / 10000 for n in range(9999, 9900, -1)),
)
_FACTORS_AT_ONCE = 1 << 16
# Every beta up to 0.99999 has underflowed by then.
_MAX_FACTORS = 1 << 24


class Powers(NamedTuple):
    """The powers of the two betas, and the dtype that they were rounded to."""

    first: float
    second: float
    dtype: DType

    @property
    def have_underflowed(self) -> bool:
        return _has_underflowed(max(self.first, self.second), self.dtype)


class InferredSteps(NamedTuple):
    """What two powers tell. A field is None where they do not."""

    steps: int | None = None
    beta1: float | None = None
    beta2: float | None = None


@functools.lru_cache(maxsize=1024)
def power_after(steps: int, beta: float, dtype: DType) -> float:
    """Returns a beta's power to the bit, as Paddle's own multiplications leave it."""
    factor: Any = dtype.numpy.type(beta)
    power = factor
    steps_left = min(steps, _MAX_FACTORS)
    with np.errstate(all="ignore"):
        while steps_left > 0 and power * factor != power:
            factors = np.full(min(steps_left, _FACTORS_AT_ONCE) + 1, factor, dtype.numpy)
            factors[0] = power
            power = np.multiply.accumulate(factors)[-1]
            steps_left -= _FACTORS_AT_ONCE
    return float(power)


def steps_with(betas: Sequence[float], powers: Sequence[float], dtype: DType) -> int | None:
    """Returns the step count, given the betas. None if both powers have underflowed."""
    beta, power = max(zip(betas, powers, strict=True))
    if _has_underflowed(power, dtype) or not 0 < beta < 1:
        return None
    return round(math.log(power) / math.log(float(dtype.numpy.type(beta)))) - 1


@functools.lru_cache(maxsize=1024)
def read_powers(first: float, second: float, dtype: DType) -> InferredSteps:
    """Finds a step count and round betas that give exactly these powers."""
    # The larger has the beta nearer to one, and is the last to underflow.
    larger = max(first, second)
    smaller = min(first, second)
    if not (0 <= first < 1 and 0 <= second < 1) or _has_underflowed(larger, dtype):
        return InferredSteps()
    for beta in _CANDIDATE_BETAS:
        rounded = float(dtype.numpy.type(beta))
        if rounded == 1:
            continue
        steps = round(math.log(larger) / math.log(rounded)) - 1
        if steps < 0 or power_after(steps, beta, dtype) != larger:
            continue
        other_beta = None
        if not _has_underflowed(smaller, dtype):
            other_beta = round(smaller ** (1 / (steps + 1)), 4)
            if power_after(steps, other_beta, dtype) != smaller:
                continue
        if second >= first:
            return InferredSteps(steps, beta1=other_beta, beta2=beta)
        return InferredSteps(steps, beta1=beta, beta2=other_beta)
    return InferredSteps()


def _has_underflowed(power: float, dtype: DType) -> bool:
    # Below the normal range a product soon stops changing, or is flushed to zero.
    return 0 <= power < float(ml_dtypes.finfo(dtype.numpy).tiny)  # type: ignore[no-untyped-call]


def powers_in(state: dict[str, Any]) -> Powers | None:
    """Returns the powers in a parameter's saved state, be they numbers or tensors."""
    first, second = (as_number(state.get(key)) for key in POWERS)
    if first is None or second is None:
        return None
    saved = state[POWERS[0]]
    dtype = saved.dtype if isinstance(saved, LazyTensor) else precision_of(state)
    return Powers(first, second, dtype) if dtype.is_floating else None


def precision_of(state: dict[str, Any]) -> DType:
    """Returns the dtype in which Paddle would keep the powers beside these moments."""
    moment = state.get("exp_avg")
    is_double = isinstance(moment, LazyTensor) and moment.dtype.name == "float64"
    return BY_NAME["float64" if is_double else "float32"]


def as_number(value: Any) -> float | None:
    """Returns a number, or a tensor of one element, as a float."""
    if isinstance(value, LazyTensor) and value.nbytes == value.dtype.size:
        value = value.array().item()
    return float(value) if isinstance(value, int | float | np.integer | np.floating) else None


def new_powers(state: dict[str, Any], betas: object) -> tuple[dict[str, LazyTensor], bool] | None:
    """Makes the powers that Paddle needs for a parameter's saved state, if that is Adam's.

    Returns them, or none if the saved tensors will do, and whether the betas had to be assumed.
    """
    steps = as_number(state.get("step"))
    if steps is not None and not 0 <= steps < 2**63:
        raise CheckpointError(f"the optimizer has taken {steps} steps, which cannot be. Fix it.")
    stated_betas: list[float | None] = [None, None]
    if isinstance(betas, list | tuple) and len(betas) == 2:
        stated_betas = [as_number(beta) for beta in betas]
    saved = powers_in(state)
    dtype = precision_of(state)

    is_assumed = False
    if saved is None:
        if steps is None or "exp_avg_sq" not in state:
            return None
        known_betas = [beta for beta in stated_betas if beta is not None]
        is_assumed = len(known_betas) < 2
        chosen_betas = _DEFAULT_BETAS if is_assumed else known_betas
        numbers = [power_after(int(steps), beta, dtype) for beta in chosen_betas]
    elif steps is not None and _are_stale(saved, steps, stated_betas):
        _, *inferred_betas = read_powers(*saved)
        numbers = []
        for old, stated, inferred in zip(saved[:2], stated_betas, inferred_betas, strict=True):
            beta = inferred if stated is None else stated
            numbers.append(old if beta is None else power_after(int(steps), beta, dtype))
    elif isinstance(state[POWERS[0]], LazyTensor):
        return {}, False
    else:
        numbers = [saved.first, saved.second]
    tensors = [LazyTensor.of_array(np.array([number], dtype.numpy)) for number in numbers]
    return dict(zip(POWERS, tensors, strict=True)), is_assumed


def _are_stale(saved: Powers, steps: float, stated_betas: list[float | None]) -> bool:
    """Another framework may have trained on, and carried the powers along unchanged."""
    their_steps = read_powers(*saved).steps
    if their_steps is not None:
        return their_steps != steps
    return None not in stated_betas and not saved.have_underflowed
