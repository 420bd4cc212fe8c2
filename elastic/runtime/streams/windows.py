"""One shard's samples without end, read and shuffled a window at a time.

A position is the start of a window and a count, so it is small whatever the window holds, and
resuming reads one window again. Checkpoints hold it, so neither it nor the order may ever change.
"""

import contextlib
import itertools
from typing import Any, NamedTuple

from elastic.checkpoint import values
from elastic.runtime.batches import host_seeded
from elastic.runtime.errors import TrainingError
from elastic.runtime.order import derived
from elastic.runtime.streams.fingerprint import fingerprint
from elastic.runtime.streams.sources import Reading, Source

_SAMPLES_TRIED = 4
# More than the lines of a licence, with which many files begin.
_SAMPLES_COMPARED = 256


class Window(NamedTuple):
    epoch: int
    # How many samples of this epoch lie before it.
    start: int
    # The source's own position there, as `values.encode` makes it.
    after: Any
    # Kept, so that a window ends as it began if the job resumes with others.
    size: int
    seed: int
    # The fingerprint of the first sample read.
    first: str = ""


class Windows:
    def __init__(
        self,
        source: Source,
        shard: int,
        *,
        size: int,
        seed: int,
        first_epoch: int,
        at: Window | None,
        taken: int,
    ) -> None:
        self._source, self._shard, self._size, self._seed = source, shard, size, seed
        self._samples: list[Any] = []
        self._reading: Reading | None = None
        self._end: Any = None
        self.window, self.taken = at or self._window_at(first_epoch, 0, None), taken
        self._read()
        if at and at.first != self.window.first:
            self.close()
            raise TrainingError(
                f"shard {shard} of {source.name} does not give what it gave before, so some "
                "samples would be repeated, and others skipped. Give it the same files, in the "
                "same order and prepared alike. To go on with other data, make this loop's total "
                "the steps that are done, and give the new stream to a second job.steps."
            )

    def peek(self) -> Any:
        """The next sample, which stays the next until `taken` is raised."""
        while self.taken >= len(self._samples):
            epoch, start, _, size, *_ = self.window
            if len(self._samples) < size:
                self.close()
                self.window = self._window_at(epoch + 1, 0, None)
            else:
                self.window = self._window_at(epoch, start + size, self._end)
            self.taken = 0
            self._read()
        return self._samples[self.taken]

    def close(self) -> None:
        if self._reading:
            self._reading.close()
        self._reading = None

    def _window_at(self, epoch: int, start: int, after: Any) -> Window:
        seed = derived(self._seed, "window", self._shard, epoch, start)
        return Window(epoch, start, after, self._size, seed)

    def _read(self) -> None:
        source, window = self._source, self.window
        # Each epoch moves on to the next part, so that a short one is not used more than the rest.
        part = (self._shard + window.epoch) % source.shards
        if self._reading is None:
            self._reading = source.read(part, window.epoch, values.decode(window.after))
        samples, self._end = _read_from(source, self._reading, window.size, window.seed)
        if not samples and not window.start:
            raise TrainingError(
                f"shard {part} of {source.name} is empty. Give each of the {source.shards} "
                "shards some data, or use fewer."
            )
        self.window = window._replace(first=fingerprint(samples[:1]))
        order = sorted(range(len(samples)), key=lambda at: derived(window.seed, at))
        self._samples = [samples[at] for at in order]


def check_resumes(source: Source, part: int) -> None:
    """Tries it at once, since a fault would otherwise show only in a model that is worse."""
    straight = source.read(part, 0, None)
    first, after = _read_from(source, straight, 1, seed=0)
    expected, _ = _read_from(source, straight, _SAMPLES_TRIED, seed=1)
    straight.close()
    if not first:
        return
    resumed = source.read(part, 0, values.decode(after))
    found, _ = _read_from(source, resumed, _SAMPLES_TRIED, seed=1)
    resumed.close()
    if fingerprint(found) != fingerprint(expected):
        raise TrainingError(
            f"{source.name} cannot resume: given the position that it had after its first sample, "
            f"{values.decode(after)!r:.100}, it does not go on with the same samples. A position "
            "must say where the next sample is, and hold all that decides it. Draw other random "
            "numbers than Python's and NumPy's for a single sample in collate=."
        )


def check_shards_differ(source: Source) -> None:
    """Refuses samples that would be trained on once in each shard, which no loss would show."""
    if source.shards > 1 and _begin_alike(source.read(0, 0, None), source.read(1, 0, None)):
        raise TrainingError(
            f"shards 0 and 1 of {source.name} begin with the same samples, so it seems to ignore "
            f"its shard, and each would be trained on {source.shards} times. Read only a part in "
            "each, such as files[shard::shards]. List a file that is to count twice only after "
            "others."
        )


def opening_of(source: Source) -> str:
    """Returns the fingerprint of the stream's first sample."""
    with contextlib.closing(source.read(0, 0, None)) as reading:
        samples, _ = _read_from(source, reading, 1, seed=0)
    return fingerprint(samples)


def _begin_alike(one: Reading, other: Reading) -> bool:
    with contextlib.closing(one), contextlib.closing(other), host_seeded(0):
        pairs = itertools.islice(zip(one, other, strict=False), _SAMPLES_COMPARED)
        # Objects that cannot be looked into all have that of nothing.
        alike = (fingerprint(a) == fingerprint(b) != fingerprint(()) for (a, _), (b, _) in pairs)
        return next(alike, False) and all(alike)


def _read_from(source: Source, reading: Reading, size: int, seed: int) -> tuple[list[Any], Any]:
    """Also the position after them, unless the source has ended."""
    # So that a random augmentation is the same whoever reads it, and however often.
    with host_seeded(seed):
        pairs = list(itertools.islice(reading, size))
    try:
        position = values.encode(pairs[-1][1]()) if len(pairs) == size else None
    except values.UnsupportedError as error:
        raise TrainingError(
            f"a position of {source.name} holds a {error}, which cannot be kept. Use numbers, "
            "strings, bytes, and lists, tuples and dicts of them."
        ) from None
    return [sample for sample, _ in pairs], position
