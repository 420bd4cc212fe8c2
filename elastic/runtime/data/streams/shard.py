"""Where one shard has got to: its next samples, packed if need be, and its position as text."""

import contextlib
import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from elastic.checkpoint.state import values
from elastic.errors import TrainingError
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.sampler import derive_seed, seed_in_epoch
from elastic.runtime.data.streams.fingerprint import fingerprint
from elastic.runtime.data.streams.sources import Reading, StreamSource

# MERGED
# One shard's samples without end, read and shuffled a window at a time.
#
# A position is the start of a window and a count, so it is small whatever the window holds, and
# resuming reads one window again. Checkpoints hold it, so neither it nor the order may ever change.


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
        source: StreamSource,
        shard: int,
        *,
        size: int,
        seed: int,
        first_epoch: int,
        at: Window | None,
        taken: int,
    ) -> None:
        self._source = source
        self._shard = shard
        self._size = size
        self._seed = seed
        self._samples: list[Any] = []
        self._reading: Reading | None = None
        self._end: Any = None
        self.window = at or self._window_at(first_epoch, 0, None)
        self.taken = taken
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
        seed = derive_seed(self._seed, "window", self._shard, epoch, start)
        return Window(epoch, start, after, self._size, seed)

    def _read(self) -> None:
        source = self._source
        window = self.window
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
        order = sorted(range(len(samples)), key=lambda at: derive_seed(window.seed, at))
        self._samples = [samples[at] for at in order]


def check_resumes(source: StreamSource, part: int) -> None:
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


def check_shards_differ(source: StreamSource) -> None:
    """Refuses samples that would be trained on once in each shard, which no loss would show."""
    if source.shards > 1 and _begin_alike(source.read(0, 0, None), source.read(1, 0, None)):
        raise TrainingError(
            f"shards 0 and 1 of {source.name} begin with the same samples, so it seems to ignore "
            f"its shard, and each would be trained on {source.shards} times. Read only a part in "
            "each, such as files[shard::shards]. List a file that is to count twice only after "
            "others."
        )


def opening_of(source: StreamSource) -> str:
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


def _read_from(
    source: StreamSource, reading: Reading, size: int, seed: int
) -> tuple[list[Any], Any]:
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


_PACKED_KEYS = ("input_ids", "labels")


class StreamConfig(NamedTuple):
    """How samples are made of a source."""

    source: StreamSource
    # How many samples are shuffled together.
    window: int
    seed: int
    pack: int | None
    # Of `job.epochs`, in each of which the stream starts again.
    epoch: int | None = None


class Cursor:
    def __init__(self, recipe: StreamConfig, shard: int, position: str | None) -> None:
        self._source = recipe.source
        self._pack = recipe.pack
        fields = json.loads(position) if position else {}
        # How many tokens of the next document are in earlier samples. The rest is the buffer.
        self._packed: int = fields.pop("packed", 0)
        taken = fields.pop("taken", 0)
        at = Window(**fields) if fields else None
        self._windows = Windows(
            recipe.source,
            shard,
            size=recipe.window,
            seed=seed_in_epoch(recipe.seed, recipe.epoch),
            first_epoch=recipe.epoch or 0,
            at=at,
            taken=taken,
        )
        # That document's, so that a long one is converted once.
        self._tokens: NDArray[np.int64] | None = None

    @property
    def position(self) -> str:
        """One string, so that the state's structure stays the same whatever is in it."""
        windows = self._windows
        fields = windows.window._asdict() | {"taken": windows.taken, "packed": self._packed}
        return json.dumps(fields, separators=(",", ":"))

    def take(self, count: int) -> list[Any]:
        return [self._next_packed(self._pack) if self._pack else self._next() for _ in range(count)]

    def close(self) -> None:
        self._windows.close()

    def _next(self) -> Any:
        sample = self._windows.peek()
        self._windows.taken += 1
        self._packed = 0
        self._tokens = None
        return sample

    def _next_packed(self, length: int) -> Any:
        pieces: list[NDArray[np.int64]] = []
        lacking = length
        last_fruitful = self._windows.window.epoch
        while lacking:
            document = self._windows.peek()
            if self._tokens is None:
                self._tokens = self._tokens_of(document)
            piece = self._tokens[:, self._packed : self._packed + lacking]
            if piece.size:
                pieces.append(piece)
                lacking = lacking - piece.shape[1]
                last_fruitful = self._windows.window.epoch
            elif self._windows.window.epoch > last_fruitful + self._source.shards:
                raise TrainingError(f"{self._source.name} has no tokens to pack in any sample.")
            self._packed += piece.shape[1]
            if self._packed >= self._tokens.shape[1]:
                self._next()
        if len({len(piece) for piece in pieces}) > 1:
            raise TrainingError(
                f"only some samples of {self._source.name} have labels. Give all or none of them."
            )
        rows = np.concatenate(pieces, axis=1)
        is_keyed = isinstance(document, Mapping)
        return dict(zip(_PACKED_KEYS, rows, strict=False)) if is_keyed else rows[0]

    def _tokens_of(self, document: Any) -> NDArray[np.int64]:
        """A row for each key."""
        try:
            rows = [document]
            if isinstance(document, Mapping):
                rows = [document[key] for key in _PACKED_KEYS[: 1 + ("labels" in document)]]
            tokens = np.stack([np.asarray(_as_numbers(row)) for row in rows])
            if tokens.ndim == 2 and (tokens.dtype.kind in "iu" or not tokens.size):
                return tokens.astype(np.int64, copy=False)
        except (KeyError, TypeError, ValueError):
            pass
        raise TrainingError(
            f"pack= needs token ids, and {self._source.name} has given {document!r:.80}. Tokenize "
            "it first: give a list or an array of whole numbers, or a dict with such input_ids, "
            "and as many labels if it has any."
        )


def _as_numbers(row: Any) -> Any:
    return np.frombuffer(row, np.uint8) if isinstance(row, bytes) else row
