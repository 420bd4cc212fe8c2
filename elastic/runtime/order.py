"""Which samples a step trains on, and who runs them. It depends on the seed and the step alone.

A job resumes under a later release too, so no value that is computed here may ever change.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

_ROUNDS = 8


class MicroBatch(NamedTuple):
    samples: list[int]
    seed: int
    # A rank that is short repeats a micro-batch, which then counts for nothing.
    is_filler: bool = False


@dataclass(frozen=True)
class Order:
    """Epochs lie end to end, each shuffled afresh, and a batch may hold the ends of two."""

    length: int
    global_batch: int
    micro_batch: int
    seed: int = 0
    shuffle: bool = True

    def samples(self, step: int, start: int = 0, stop: int | None = None) -> list[int]:
        """Of the step's global batch, or of a range of it."""
        first = step * self.global_batch
        at, end = first + start, first + (self.global_batch if stop is None else stop)
        found: list[int] = []
        while at < end:
            epoch, place = divmod(at, self.length)
            places = np.arange(place, min(place + end - at, self.length), dtype=np.uint64)
            if self.shuffle:
                places = _permuted(places, self.length, derived(self.seed, "epoch", epoch))
            found += places.tolist()
            at += len(places)
        return found

    def dealt(self, step: int, rank: int, ranks: int) -> list[MicroBatch]:
        """What one data rank runs. All of them run equally many."""
        total = -(-self.global_batch // self.micro_batch)
        own = [self._micro_batch(step, number) for number in range(rank, total, ranks)]
        if len(own) < -(-total // ranks):
            repeated = own[-1] if own else self._micro_batch(step, rank % total)
            own.append(repeated._replace(is_filler=True))
        return own

    def _micro_batch(self, step: int, number: int) -> MicroBatch:
        start = number * self.micro_batch
        samples = self.samples(step, start, min(start + self.micro_batch, self.global_batch))
        return MicroBatch(samples, derived(self.seed, "micro-batch", step, number))


def derived(seed: int, *labels: int | str) -> int:
    """Another seed, of 63 bits."""
    return xxh3_64_intdigest("/".join(map(str, (seed, *labels))).encode()) >> 1


def _permuted(places: NDArray[np.uint64], length: int, seed: int) -> NDArray[np.uint64]:
    """A Feistel network, which needs no table. What lands past the end goes through it again."""
    half = np.uint64(max(((length - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derived(seed, number)) for number in range(_ROUNDS)]
    outside = np.ones(len(places), bool)
    while outside.any():
        left, right = places[outside] >> half, places[outside] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, (left + (mixed >> np.uint64(32))) & mask
        places[outside] = left << half | right
        outside = places >= length
    return places
