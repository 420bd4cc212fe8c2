"""Between torch's step count and the powers of Adam's betas that Paddle keeps in its place.

After t steps Paddle holds beta^(t+1), rounded at every step. Its files have no betas, so we look
for round ones whose products give the saved bits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from elastic.dtypes import DType

_USUAL_BETAS = (0.999, 0.95, 0.99, 0.98, 0.9, 0.9999)
# The roundest first, since 0.81 after one step is also 0.9 after two.
_BETAS = (
    *_USUAL_BETAS,
    *(n / 100 for n in range(99, 0, -1)),
    *(n / 1000 for n in range(999, 800, -1)),
    *(n / 10000 for n in range(9999, 9900, -1)),
)
_AT_ONCE = 1 << 16
# Every beta up to 0.99999 has died away by then.
_MOST_FACTORS = 1 << 24


class Reading(NamedTuple):
    """None where the powers do not tell."""

    steps: int | None = None
    beta1: float | None = None
    beta2: float | None = None


@functools.lru_cache(maxsize=1024)
def power_after(steps: int, beta: float, dtype: DType) -> float:
    """To the bit, as Paddle's own multiplications leave it."""
    factor: Any = dtype.numpy.type(beta)
    power, left = factor, min(steps, _MOST_FACTORS)
    with np.errstate(all="ignore"):
        while left > 0 and power * factor != power:
            factors = np.full(min(left, _AT_ONCE) + 1, factor, dtype.numpy)
            factors[0] = power
            power, left = np.multiply.accumulate(factors)[-1], left - _AT_ONCE
    return float(power)


def steps_with(betas: Sequence[float], powers: Sequence[float], dtype: DType) -> int | None:
    """For when the betas are known. None if both powers have died away."""
    beta, power = max(zip(betas, powers, strict=True))
    if has_underflowed(power, dtype) or not 0 < beta < 1:
        return None
    return round(math.log(power) / math.log(float(dtype.numpy.type(beta)))) - 1


def has_underflowed(power: float, dtype: DType) -> bool:
    """Below the normal range a product soon stops changing, or is flushed to zero."""
    return 0 <= power < float(ml_dtypes.finfo(dtype.numpy).tiny)  # type: ignore[no-untyped-call]


@functools.lru_cache(maxsize=1024)
def read_powers(first: float, second: float, dtype: DType) -> Reading:
    # The larger has the beta nearer to one, and is the last to underflow.
    larger, smaller = max(first, second), min(first, second)
    if not (0 <= first < 1 and 0 <= second < 1) or has_underflowed(larger, dtype):
        return Reading()
    for beta in _BETAS:
        if (rounded := float(dtype.numpy.type(beta))) == 1:
            continue
        steps = round(math.log(larger) / math.log(rounded)) - 1
        if steps < 0 or power_after(steps, beta, dtype) != larger:
            continue
        other = None
        if not has_underflowed(smaller, dtype):
            other = round(smaller ** (1 / (steps + 1)), 4)
            if power_after(steps, other, dtype) != smaller:
                continue
        return Reading(steps, other, beta) if second >= first else Reading(steps, beta, other)
    return Reading()
