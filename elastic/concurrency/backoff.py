"""Asking the job's one store, which any number of ranks may be doing at the same time."""

import math
import time
from collections.abc import Callable

# By all who wait for one thing, so that the store has time for the ranks that they wait for.
_POLLS_A_SECOND = 20_000


def pause(seconds: float, pollers: int) -> None:
    """For longer, if that many would otherwise flood the store."""
    time.sleep(max(seconds, pollers / _POLLS_A_SECOND))


def missing(has_all: Callable[[list[str]], bool], keys: list[str]) -> list[int]:
    """Their indices. It asks in runs, since every rank that has come asks, and most have."""
    run = max(math.isqrt(len(keys)), 1)
    return [
        index
        for first in range(0, len(keys), run)
        if not has_all(keys[first : first + run])
        for index in range(first, min(first + run, len(keys)))
        if not has_all([keys[index]])
    ]
