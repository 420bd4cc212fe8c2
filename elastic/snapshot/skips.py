"""Ranges of global batches that a loop leaves out. Its steps count on without a gap. Pure."""

import re
from collections.abc import Iterable, Sequence

# Each from its first batch up to the one after its last, in order, and apart.
Skips = tuple[tuple[int, int], ...]

_RANGE = re.compile(r"\s*([0-9]{1,15}):([0-9]{1,15})\s*")


def parse(text: str) -> Skips:
    """Reads ranges such as `100:110,500:520`. Raises `ValueError`."""
    ranges = []
    for item in text.split(","):
        match = _RANGE.fullmatch(item)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError(text)
        ranges.append((int(match[1]), int(match[2])))
    return merge(ranges)


def to_text(skips: Skips) -> str:
    """Writes them as `parse` reads them."""
    return ",".join(f"{start}:{stop}" for start, stop in skips)


def merge(ranges: Iterable[Sequence[int]]) -> Skips:
    """Sorts ranges, and joins those that touch."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(map(tuple, ranges)):
        if merged and start <= merged[-1][1]:
            last_start, last_stop = merged[-1]
            merged[-1] = last_start, max(last_stop, stop)
        else:
            merged.append((start, stop))
    return tuple(merged)


def batch_of(index: int, skips: Skips) -> int:
    """Returns the global batch that the step with that index trains on."""
    batch = index
    for start, stop in skips:
        if batch >= start:
            batch += stop - start
    return batch


def passed(skips: Skips, steps_done: int) -> Skips:
    """Returns those that have had an effect, and so belong to the state."""
    last_batch = batch_of(steps_done - 1, skips)
    return tuple((start, stop) for start, stop in skips if start < last_batch)


def resume(before: Skips, steps_done: int, given: Skips) -> tuple[Skips, Skips]:
    """Returns the skips of a loop that has passed those `before`, and what of `given` is late."""
    next_batch = batch_of(steps_done - 1, before) + 1
    coming = []
    late = []
    for start, stop in given:
        if stop > next_batch:
            coming.append((max(start, next_batch), stop))
        past_stop = min(stop, next_batch)
        was_skipped = any(first <= start and past_stop <= end for first, end in before)
        if start < next_batch and not was_skipped:
            late.append((start, past_stop))
    return merge([*before, *coming]), tuple(late)
