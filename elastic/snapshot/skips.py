"""Ranges of global batches that a loop leaves out. Its steps count on without a gap. Pure."""

import re
from collections.abc import Iterable, Sequence

# Each from its first batch up to the one after its last, in order, and apart.
Skips = tuple[tuple[int, int], ...]


def parse(text: str) -> Skips:
    """Raises `ValueError`."""
    found = [re.fullmatch(r"\s*([0-9]{1,15}):([0-9]{1,15})\s*", it) for it in text.split(",")]
    ranges = [(int(match[1]), int(match[2])) for match in found if match]
    if len(ranges) < len(found) or any(start >= stop for start, stop in ranges):
        raise ValueError(text)
    return merge(ranges)


def to_text(skips: Skips) -> str:
    return ",".join(f"{start}:{stop}" for start, stop in skips)


def merge(ranges: Iterable[Sequence[int]]) -> Skips:
    found: list[tuple[int, int]] = []
    for start, stop in sorted(map(tuple, ranges)):
        if found and start <= found[-1][1]:
            start = found[-1][0]
            stop = max(found.pop()[1], stop)
        found.append((start, stop))
    return tuple(found)


def batch_of(index: int, skips: Skips) -> int:
    for start, stop in skips:
        index += (stop - start) * (index >= start)
    return index


def passed(skips: Skips, steps_done: int) -> Skips:
    """Those that have had an effect, and so belong to the state."""
    last = batch_of(steps_done - 1, skips)
    return tuple(it for it in skips if it[0] < last)


def resume(before: Skips, steps_done: int, given: Skips) -> tuple[Skips, Skips]:
    """The skips of a loop that has passed those `before`, and what of `given` comes too late."""
    ahead = batch_of(steps_done - 1, before) + 1
    coming = [(max(start, ahead), stop) for start, stop in given if stop > ahead]
    late = [
        (start, min(stop, ahead))
        for start, stop in given
        if start < ahead and not any(a <= start and min(stop, ahead) <= b for a, b in before)
    ]
    return merge([*before, *coming]), tuple(late)
