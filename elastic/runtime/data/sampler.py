"""Which samples a step trains on, and who runs them. It depends on the seed and the step alone.

A job resumes under a later release too, so no value that is computed here may ever change.
"""

from collections.abc import Sequence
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
    is_padding: bool = False


@dataclass(frozen=True)
class GlobalBatchSampler:
    """Epochs lie end to end, each shuffled afresh, and a batch may hold the ends of two."""

    length: int
    global_batch: int
    micro_batch: int
    seed: int = 0
    shuffle: bool = True

    def samples(self, step: int) -> list[int]:
        return self._at(step, np.arange(self.global_batch))

    def micro_batches_in(self, step: int) -> int:
        return -(-self.global_batch // self.micro_batch)

    def dealt(self, step: int, rank: int, ranks: int) -> list[MicroBatch]:
        """What one data rank runs. All of them run equally many."""
        size = self.micro_batch
        total = -(-self.global_batch // size)
        numbers = range(rank, total, ranks) or [rank % total]
        offsets = (
            np.array(numbers)[:, None] * size + np.arange(min(size, self.global_batch))
        ).ravel()
        samples = self._at(step, offsets[offsets < self.global_batch])
        own = [
            MicroBatch(
                samples[turn * size : (turn + 1) * size],
                derive_seed(self.seed, "micro-batch", step, number),
                is_padding=rank >= total,
            )
            for turn, number in enumerate(numbers)
        ]
        return own + [own[-1]._replace(is_padding=True)] * (-(-total // ranks) - len(own))

    def _at(self, step: int, offsets: NDArray[np.int64]) -> list[int]:
        first_epoch, start = divmod(step * self.global_batch, self.length)
        epochs, places = np.divmod(offsets + start, self.length)
        for epoch in set(epochs.tolist()) if self.shuffle else ():
            seed = derive_seed(self.seed, "epoch", first_epoch + epoch)
            within = epochs == epoch
            places[within] = _permuted(places[within].astype(np.uint64), self.length, seed)
        found: list[int] = places.tolist()
        return found


@dataclass(frozen=True)
class WholeEpochs(GlobalBatchSampler):
    """Each epoch begins with a new step, and may end with a short one."""

    first_epoch: int = 0

    @property
    def steps_in_epoch(self) -> int:
        return -(-self.length // self.global_batch)

    def samples(self, step: int) -> list[int]:
        epoch = self.first_epoch + step // self.steps_in_epoch
        span = self._span(step)
        places = np.arange(span.start, span.stop, dtype=np.uint64)
        if self.shuffle:
            places = _permuted(places, self.length, derive_seed(self.seed, "epoch", epoch))
        found: list[int] = places.tolist()
        return found

    def micro_batches_in(self, step: int) -> int:
        return -(-len(self._span(step)) // self.micro_batch)

    def dealt(self, step: int, rank: int, ranks: int) -> list[MicroBatch]:
        samples = self.samples(step)
        size = self.micro_batch
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        seed = derive_seed(self.seed, "pass", self.first_epoch, step)
        return deal(batches, seed, rank=rank, ranks=ranks)

    def _span(self, step: int) -> range:
        start = step % self.steps_in_epoch * self.global_batch
        return range(start, min(start + self.global_batch, self.length))


def deal(batches: Sequence[list[int]], seed: int, *, rank: int, ranks: int) -> list[MicroBatch]:
    """Returns one data rank's part of a step's micro-batches. All ranks get equally many."""
    total = len(batches)
    rounds = -(-total // ranks)
    return [
        MicroBatch(batches[turn % total], derive_seed(seed, turn % total), is_padding=turn >= total)
        for turn in range(rank, rounds * ranks, ranks)
    ]


def seed_in_epoch(seed: int, epoch: int | None) -> int:
    """For a loop that starts again in each epoch of `job.epochs`."""
    return seed if epoch is None else derive_seed(seed, "job epoch", epoch)


def derive_seed(seed: int, *labels: int | str) -> int:
    """Another seed, of 63 bits."""
    return xxh3_64_intdigest("/".join(map(str, (seed, *labels))).encode()) >> 1


def _permuted(places: NDArray[np.uint64], length: int, seed: int) -> NDArray[np.uint64]:
    """A Feistel network, which needs no table. What lands past the end goes through it again."""
    half = np.uint64(max(((length - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, number)) for number in range(_ROUNDS)]
    outside = np.ones(len(places), bool)
    while outside.any():
        left = places[outside] >> half
        right = places[outside] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, (left + (mixed >> np.uint64(32))) & mask
        places[outside] = left << half | right
        outside = places >= length
    return places
