"""Finds weights and moments that have gone to NaN or infinity, before they are kept."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from xxhash import xxh32_intdigest

from elastic.checkpoint.state import devices, values
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import RankSync
from elastic.concurrency.threads import SerialExecutor
from elastic.dtypes import INFINITY, Array
from elastic.snapshot.client.buffer import StateCopy, TensorSpan

log = logging.getLogger(__name__)

# Stays in the cache for the second pass.
_CHUNK_BYTES = 1 << 20
# Fewer bytes than this are checked while training waits.
_WORTH_A_THREAD = 4 << 20


class FiniteResult(NamedTuple):
    """What the check of a part has found."""

    not_finite: list[Key]
    # Seconds of a core, beside the training.
    work: float = 0.0
    # Whether the part must be taken again: the frozen weights are no longer those that it refers
    # to, or some of its tensors have `changed` while a device was reading them.
    is_stale: bool = False
    changed: frozenset[Key] = frozenset()
    # Seconds for which training's work has waited on a device.
    stall: float = 0.0


class FiniteChecker:
    """One for the process. A tensor that is not finite to begin with, as a mask, is exempt."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        # Digests of names, since every part of a snapshot carries them.
        self.exempt: list[int] = []
        # These have been finite in an earlier loop, so they never become exempt.
        self._ever_watched: set[Key] = set()
        self._executor = SerialExecutor("finite check")

    def begin(self, state: object, sync: RankSync) -> None:
        """Finds the exempt tensors, where no saved state lists them. Every rank calls it."""
        self.exempt = []
        earlier = set(self._ever_watched)
        try:
            not_finite = self.not_finite(FlatState(state, sync.rank, sync.size))
        except Exception as error:
            # As with a lazy module, which has no values yet. The script's objects raise anything.
            log.debug("the state cannot be read before the first step: %r", error)
            not_finite = []
        exempt = [key for key in not_finite if key not in earlier]
        self._ever_watched.difference_update(exempt)
        by_rank = sync.gather(lambda: [_digest(key) for key in exempt])
        self.exempt = sorted({digest for digests in by_rank for digest in digests})

    def watched(self, state: FlatState) -> set[Key]:
        """Returns the tensors that must be finite."""
        keys = set(state.trained)
        exempt = set(self.exempt)
        if exempt:
            keys = {key for key in keys if _digest(key) not in exempt}
        self._ever_watched |= keys
        return keys if self._is_on else set()

    def not_finite(self, state: FlatState) -> list[Key]:
        """Checks the live tensors at once, and returns those that have NaN or infinity."""
        watched = self.watched(state)
        tensors = {key: tensor for key, tensor in state.tensors.items() if key in watched}
        finite = devices.seen_finite(tensors)
        return [key for key in tensors if key not in finite and not is_finite(tensors[key].read())]

    def check(
        self,
        copy: StateCopy,
        if_good: Callable[[], None],
        is_base_current: Callable[[], bool] | None,
    ) -> Future[FiniteResult]:
        """Checks a copy once it has ended, and calls `if_good` if it is finite and not stale.

        Training waits only for a small one from the host that has no frozen weights to hash.
        """

        def run_check() -> FiniteResult:
            spans, changed, stall = copy.result()
            began = time.thread_time()
            not_finite = [] if changed else _not_finite(spans)
            is_stale = bool(changed) or (is_base_current is not None and not is_base_current())
            if not_finite or is_stale:
                log.debug("a part is not kept: not finite: %s, stale: %s", not_finite, is_stale)
            else:
                if_good()
            return FiniteResult(
                not_finite,
                work=time.thread_time() - began,
                is_stale=is_stale,
                changed=frozenset(changed),
                stall=stall,
            )

        is_slow = is_base_current is not None or copy.is_from_device
        if is_slow or _nbytes(copy.result().unchecked) >= _WORTH_A_THREAD:
            return self._executor.submit(run_check)
        done = Future[FiniteResult]()
        done.set_result(run_check()._replace(work=0.0))
        return done


def is_finite(array: Array) -> bool:
    """Whether the array has neither NaN nor infinity."""
    infinity = INFINITY.get(array.dtype.name)
    if infinity is None:
        return array.dtype.kind in "biu" or bool(np.isfinite(array).all())
    # A NaN's bits are greater than infinity's, and so are the negative ones' without a sign.
    # Maxima of integers are several times quicker than `isfinite`, and need no memory.
    width = array.itemsize
    sign_bit = 1 << (8 * width - 1)
    flat = array.ravel("K")
    signed = flat.view(f"i{width}")
    unsigned = flat.view(f"u{width}")
    step = _CHUNK_BYTES // width
    return all(
        int(signed[start : start + step].max()) < infinity
        and int(unsigned[start : start + step].max()) < (sign_bit | infinity)
        for start in range(0, flat.size, step)
    )


def _not_finite(spans: Iterable[TensorSpan]) -> list[Key]:
    suspects = (span for span in spans if not is_finite(span.whole))
    return [key for span in suspects for key, array in span.tensors if not is_finite(array)]


def _nbytes(spans: Iterable[TensorSpan]) -> int:
    return sum(span.whole.nbytes for span in spans)


def _digest(key: Key) -> int:
    return xxh32_intdigest(values.name_of(key).encode())
