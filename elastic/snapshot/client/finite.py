"""Finds weights and moments that have gone to NaN or infinity, before they are kept."""

import contextlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from xxhash import xxh32_intdigest

from elastic.checkpoint.state import values
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import RankSync
from elastic.dtypes import INFINITY, Array

# Stays in the cache for the second pass.
_CHUNK_BYTES = 1 << 20
_WORTH_A_THREAD = 4 << 20


class TensorSpan(NamedTuple):
    """Tensors of one dtype that lie side by side, so that one look serves for all."""

    whole: Array
    tensors: list[tuple[Key, Array]]


class FiniteResult(NamedTuple):
    not_finite: list[Key]
    # Seconds of a core, beside the training.
    work: float = 0.0
    # The frozen weights are no longer those that the snapshot refers to.
    is_stale: bool = False


class FiniteChecker:
    """One for the process. A tensor that is not finite to begin with, as a mask, is exempt."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        # Digests of names, since every part of a snapshot carries them.
        self.exempt: list[int] = []
        self._watched: set[Key] = set()
        self._thread = ThreadPoolExecutor(1, "finite")

    def begin(self, state: object, agreement: RankSync) -> None:
        """On a state that no checkpoint has told about. Every rank calls it."""
        found = []
        # What cannot be looked at before the first step, such as a lazy module, has no values.
        with contextlib.suppress(Exception):
            self.exempt, earlier = [], set(self._watched)
            glance = FlatState(state, agreement.rank, agreement.size)
            found = [key for key in self.not_finite(glance) if key not in earlier]
            self._watched.difference_update(found)
        each = agreement.gather(lambda: list(map(_digest, found)))
        self.exempt = sorted({digest for some in each for digest in some})

    def watched(self, glance: FlatState) -> set[Key]:
        exempt = set(self.exempt)
        keys = {key for key in glance.trained if not (exempt and _digest(key) in exempt)}
        self._watched |= keys
        return keys if self._is_on else set()

    def not_finite(self, glance: FlatState) -> list[Key]:
        watched = self.watched(glance)
        tensors = glance.tensors.items()
        return [key for key, memory in tensors if key in watched and not is_finite(memory.read())]

    def check(
        self,
        runs: list[TensorSpan],
        if_good: Callable[[], None],
        is_current: Callable[[], bool] | None,
    ) -> Future[FiniteResult]:
        """Of a copy, so training need not wait for a large one, nor for a slow `is_current`."""

        def look() -> FiniteResult:
            began = time.thread_time()
            found = _not_finite(runs)
            is_stale = is_current is not None and not is_current()
            if not (found or is_stale):
                if_good()
            return FiniteResult(found, time.thread_time() - began, is_stale)

        if is_current or sum(run.whole.nbytes for run in runs) >= _WORTH_A_THREAD:
            return self._thread.submit(look)
        done = Future[FiniteResult]()
        done.set_result(look()._replace(work=0.0))
        return done


def is_finite(array: Array) -> bool:
    infinity = INFINITY.get(array.dtype.name)
    width = array.itemsize
    if infinity is None:
        return array.dtype.kind in "biu" or bool(np.isfinite(array).all())
    # A NaN's bits are greater than infinity's, and so are the negative ones' without a sign.
    # Maxima of integers are several times quicker than `isfinite`, and need no memory.
    flat = array.ravel("K")
    sign = 1 << 8 * width - 1
    step = _CHUNK_BYTES // width
    signed = flat.view(f"i{width}")
    unsigned = flat.view(f"u{width}")
    return all(
        int(signed[at : at + step].max()) < infinity
        and int(unsigned[at : at + step].max()) < sign | infinity
        for at in range(0, flat.size, step)
    )


def _not_finite(runs: Iterable[TensorSpan]) -> list[Key]:
    suspects = (tensor for run in runs if not is_finite(run.whole) for tensor in run.tensors)
    return [key for key, array in suspects if not is_finite(array)]


def _digest(key: Key) -> int:
    return xxh32_intdigest(values.name_of(key).encode())
