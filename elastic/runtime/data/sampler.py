"""Decides which samples a step trains on, from the seed and the step alone, and who runs them.

A job resumes under a later release too, so no value that is computed here may ever change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

_FEISTEL_ROUNDS = 8
# The multipliers of SplitMix64.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_MIXER = np.uint64(0xBF58476D1CE4E5B9)


class MicroBatch(NamedTuple):
    """Which samples a micro-batch has, and the seed of its passes."""

    samples: list[int]
    seed: int
    # A rank that is short repeats a micro-batch, which then counts for nothing.
    is_padding: bool = False


class LoadedMicroBatch(NamedTuple):
    """A micro-batch's collated samples, and which they are."""

    batch: Any
    spec: MicroBatch


@dataclass(frozen=True)
class GlobalBatchSampler:
    """Lays the epochs end to end, each shuffled afresh. A batch may hold the ends of two."""

    length: int
    global_batch: int
    micro_batch: int
    seed: int = 0
    shuffle: bool = True

    @property
    def steps_in_epoch(self) -> int:
        return ceil_div(self.length, self.global_batch)

    def samples(self, step: int) -> list[int]:
        """Returns a step's global batch, as indices into the dataset."""
        return self._samples_at(step, np.arange(self.global_batch))

    def count_micro_batches(self, step: int) -> int:
        """Returns how many micro-batches all ranks have together, less the padding."""
        return ceil_div(self.global_batch, self.micro_batch)

    def micro_batches(self, step: int, rank: int, ranks: int) -> list[MicroBatch]:
        """Returns what one data rank runs in a step. All of them run equally many."""
        size = self.micro_batch
        total = self.count_micro_batches(step)
        numbers = range(rank, total, ranks) or [rank % total]
        # Only this rank's samples are worked out, since the global batch may be huge.
        starts = np.array(numbers)[:, None] * size
        offsets = (starts + np.arange(min(size, self.global_batch))).ravel()
        samples = self._samples_at(step, offsets[offsets < self.global_batch])
        own = [
            MicroBatch(
                samples[turn * size : (turn + 1) * size],
                derive_seed(self.seed, "micro-batch", step, number),
                is_padding=rank >= total,
            )
            for turn, number in enumerate(numbers)
        ]
        lacking = ceil_div(total, ranks) - len(own)
        return own + [own[-1]._replace(is_padding=True)] * lacking

    def _samples_at(self, step: int, offsets: NDArray[np.int64]) -> list[int]:
        first_epoch, start = divmod(step * self.global_batch, self.length)
        epochs, places = np.divmod(offsets + start, self.length)
        if self.shuffle:
            for epoch in set(epochs.tolist()):
                seed = derive_seed(self.seed, "epoch", first_epoch + epoch)
                within = epochs == epoch
                places[within] = _permute(places[within].astype(np.uint64), self.length, seed)
        samples: list[int] = places.tolist()
        return samples


@dataclass(frozen=True)
class WholeEpochs(GlobalBatchSampler):
    """Begins each epoch with a new step, so an epoch may end with a short one."""

    first_epoch: int = 0

    def samples(self, step: int) -> list[int]:
        epoch = self.first_epoch + step // self.steps_in_epoch
        span = self._span(step)
        places = np.arange(span.start, span.stop, dtype=np.uint64)
        if self.shuffle:
            places = _permute(places, self.length, derive_seed(self.seed, "epoch", epoch))
        samples: list[int] = places.tolist()
        return samples

    def count_micro_batches(self, step: int) -> int:
        return ceil_div(len(self._span(step)), self.micro_batch)

    def micro_batches(self, step: int, rank: int, ranks: int) -> list[MicroBatch]:
        samples = self.samples(step)
        size = self.micro_batch
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        seed = derive_seed(self.seed, "pass", self.first_epoch, step)
        return round_robin(batches, seed, rank=rank, ranks=ranks)

    def _span(self, step: int) -> range:
        start = step % self.steps_in_epoch * self.global_batch
        return range(start, min(start + self.global_batch, self.length))


def round_robin(
    batches: Sequence[list[int]], seed: int, *, rank: int, ranks: int
) -> list[MicroBatch]:
    """Returns one data rank's part of a step's micro-batches. All ranks get equally many."""
    total = len(batches)
    rounds = ceil_div(total, ranks)
    return [
        MicroBatch(batches[turn % total], derive_seed(seed, turn % total), is_padding=turn >= total)
        for turn in range(rank, rounds * ranks, ranks)
    ]


def seed_in_epoch(seed: int, epoch: int | None) -> int:
    """Returns the seed of a loop that starts again in each epoch of `job.epochs`."""
    return seed if epoch is None else derive_seed(seed, "job epoch", epoch)


def derive_seed(seed: int, *labels: int | str) -> int:
    """Returns another seed, of 63 bits, for what the labels name."""
    return xxh3_64_intdigest("/".join(map(str, (seed, *labels))).encode()) >> 1


def ceil_div(dividend: int, divisor: int) -> int:
    """Divides, and rounds up."""
    return -(-dividend // divisor)


def _permute(places: NDArray[np.uint64], length: int, seed: int) -> NDArray[np.uint64]:
    """Maps places through a random permutation of `range(length)`, in place.

    It is a Feistel network, which needs no table. What lands past the end goes through it again.
    """
    half_bits = np.uint64(max(((length - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, number)) for number in range(_FEISTEL_ROUNDS)]
    outside = np.ones(len(places), bool)
    while outside.any():
        left = places[outside] >> half_bits
        right = places[outside] & mask
        for key in keys:
            mixed = (right ^ key) * _GOLDEN_RATIO
            mixed = (mixed ^ (mixed >> np.uint64(29))) * _MIXER
            left, right = right, (left + (mixed >> np.uint64(32))) & mask
        places[outside] = left << half_bits | right
        outside = places >= length
    return places
