"""Tries a stream before the first step, since its faults would show only in a worse model."""

import contextlib
import itertools

from elastic.checkpoint.state import values
from elastic.errors import TrainingError
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.fingerprint import fingerprint
from elastic.runtime.data.streams.sources import SampleReader, StreamSource

_SAMPLES_TRIED = 4
# More than the lines of a licence, with which many files begin.
_SAMPLES_COMPARED = 256


def check_resumes(source: StreamSource, part: int) -> None:
    """Refuses a stream that does not go on from the position that it gives."""
    with contextlib.closing(source.open(part)) as straight:
        first, position = source.take(straight, 1, seed=0)
        expected, _ = source.take(straight, _SAMPLES_TRIED, seed=1)
    if not first:
        return
    with contextlib.closing(source.open(part, position=values.decode(position))) as resumed:
        found, _ = source.take(resumed, _SAMPLES_TRIED, seed=1)
    if fingerprint(found) != fingerprint(expected):
        raise TrainingError(
            f"{source.name} cannot resume: given the position that it had after its first sample, "
            f"{values.decode(position)!r:.100}, it does not go on with the same samples. A "
            "position must say where the next sample is, and hold all that decides it. Draw other "
            "random numbers than Python's and NumPy's for a single sample in collate=."
        )


def check_shards_differ(source: StreamSource) -> None:
    """Refuses samples that would be trained on once in each shard, which no loss would show."""
    if source.shards > 1 and _begin_alike(source.open(0), source.open(1)):
        raise TrainingError(
            f"shards 0 and 1 of {source.name} begin with the same samples, so it seems to ignore "
            f"its shard, and each would be trained on {source.shards} times. Read only a part in "
            "each, such as files[shard::shards]. List a file that is to count twice only after "
            "others."
        )


def fingerprint_first_sample(source: StreamSource) -> str:
    """Returns the fingerprint of the stream's first sample, for the ranks to compare."""
    with contextlib.closing(source.open(0)) as reader:
        samples, _ = source.take(reader, 1, seed=0)
    return fingerprint(samples)


def _begin_alike(one: SampleReader, other: SampleReader) -> bool:
    # Objects that cannot be looked into all have this one.
    opaque = fingerprint(())
    has_samples = False
    with contextlib.closing(one), contextlib.closing(other), host_seeded(0):
        pairs = itertools.islice(zip(one, other, strict=False), _SAMPLES_COMPARED)
        for (sample, _), (other_sample, _) in pairs:
            found = fingerprint(sample)
            if found == opaque or found != fingerprint(other_sample):
                return False
            has_samples = True
    return has_samples
