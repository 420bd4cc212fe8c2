"""Reads one shard without end: shuffled a window at a time, and packed if the script asks.

A position is the start of a window and a count, so it is small whatever the window holds, and
resuming reads one window again. Checkpoints hold it, so neither it nor the order may ever change.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from elastic.checkpoint.state import values
from elastic.errors import TrainingError
from elastic.runtime.data.fingerprint import fingerprint
from elastic.runtime.data.sampler import derive_seed, seed_in_epoch
from elastic.runtime.data.streams.sources import SampleReader, StreamSource

_PACKED_KEYS = ("input_ids", "labels")


class StreamConfig(NamedTuple):
    """How samples are made of a source."""

    source: StreamSource
    # How many samples are shuffled together.
    window: int
    seed: int
    # The length of the sequences into which the samples' tokens are packed.
    pack: int | None
    # Of `job.epochs`, in each of which the stream starts again.
    epoch: int | None = None


class Window(NamedTuple):
    """A run of samples that are shuffled together. The names of its fields are stored."""

    epoch: int
    # How many samples of this epoch lie before it.
    start: int
    # The source's own position there, as `values.encode` makes it.
    after: Any
    # Kept, so that a window ends as it began if the job resumes with other settings.
    size: int
    seed: int
    # The fingerprint of the first sample read.
    first: str = ""


class ShuffleBuffer:
    """Holds one window of a shard, in its shuffled order, and reads the next when that is used."""

    def __init__(
        self, config: StreamConfig, shard: int, *, resumed: Window | None, taken: int
    ) -> None:
        self._source = config.source
        self._shard = shard
        self._size = config.window
        self._seed = seed_in_epoch(config.seed, config.epoch)
        self._samples: list[Any] = []
        self._reader: SampleReader | None = None
        # The source's position after this window.
        self._end: Any = None
        self.window = resumed or self._new_window(epoch=config.epoch or 0)
        # How many of the window's samples have been used.
        self.taken = taken
        self._read_window()
        if resumed and resumed.first != self.window.first:
            self.close()
            raise TrainingError(
                f"shard {shard} of {self._source.name} does not give what it gave before, so some "
                "samples would be repeated, and others skipped. Give it the same files, in the "
                "same order and prepared alike. To go on with other data, make this loop's total "
                "the steps that are done, and give the new stream to a second job.steps."
            )

    def peek(self) -> Any:
        """Returns the next sample, which stays the next until `taken` is raised."""
        while self.taken >= len(self._samples):
            used = self.window
            if len(self._samples) < used.size:
                self.close()
                self.window = self._new_window(epoch=used.epoch + 1)
            else:
                start = used.start + used.size
                self.window = self._new_window(epoch=used.epoch, start=start, after=self._end)
            self.taken = 0
            self._read_window()
        return self._samples[self.taken]

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def _new_window(self, *, epoch: int, start: int = 0, after: Any = None) -> Window:
        seed = derive_seed(self._seed, "window", self._shard, epoch, start)
        return Window(epoch=epoch, start=start, after=after, size=self._size, seed=seed)

    def _read_window(self) -> None:
        source = self._source
        window = self.window
        # Each epoch moves on to the next part, so that a short one is not used more than the rest.
        part = (self._shard + window.epoch) % source.shards
        if self._reader is None:
            self._reader = source.open(part, window.epoch, values.decode(window.after))
        samples, self._end = source.take(self._reader, window.size, seed=window.seed)
        if not samples and not window.start:
            raise TrainingError(
                f"shard {part} of {source.name} is empty. Give each of the {source.shards} "
                "shards some data, or use fewer."
            )
        self.window = window._replace(first=fingerprint(samples[:1]))
        order = sorted(range(len(samples)), key=lambda index: derive_seed(window.seed, index))
        self._samples = [samples[index] for index in order]


class Cursor:
    """Takes samples from one shard, beginning at a saved position."""

    def __init__(self, config: StreamConfig, shard: int, position: str | None) -> None:
        self._source = config.source
        self._pack = config.pack
        fields = json.loads(position) if position else {}
        # How many tokens of the next document are in earlier samples.
        self._packed: int = fields.pop("packed", 0)
        taken = fields.pop("taken", 0)
        resumed = Window(**fields) if fields else None
        self._buffer = ShuffleBuffer(config, shard, resumed=resumed, taken=taken)
        # That document's tokens, so that a long one is converted once.
        self._tokens: NDArray[np.int64] | None = None

    @property
    def position(self) -> str:
        """One string, so that the state's structure stays the same whatever is in it."""
        buffer = self._buffer
        fields = buffer.window._asdict() | {"taken": buffer.taken, "packed": self._packed}
        return json.dumps(fields, separators=(",", ":"))

    def take(self, count: int) -> list[Any]:
        """Returns the next samples."""
        if self._pack:
            return [self._next_packed(self._pack) for _ in range(count)]
        return [self._next() for _ in range(count)]

    def close(self) -> None:
        self._buffer.close()

    def _next(self) -> Any:
        sample = self._buffer.peek()
        self._buffer.taken += 1
        self._packed = 0
        self._tokens = None
        return sample

    def _next_packed(self, length: int) -> Any:
        pieces: list[NDArray[np.int64]] = []
        lacking = length
        last_epoch_with_tokens = self._buffer.window.epoch
        while lacking:
            document = self._buffer.peek()
            if self._tokens is None:
                self._tokens = self._tokens_of(document)
            piece = self._tokens[:, self._packed : self._packed + lacking]
            if piece.size:
                pieces.append(piece)
                lacking -= piece.shape[1]
                last_epoch_with_tokens = self._buffer.window.epoch
            elif self._buffer.window.epoch > last_epoch_with_tokens + self._source.shards:
                raise TrainingError(f"{self._source.name} has no tokens to pack in any sample.")
            self._packed += piece.shape[1]
            if self._packed >= self._tokens.shape[1]:
                self._next()
        if len({len(piece) for piece in pieces}) > 1:
            raise TrainingError(
                f"only some samples of {self._source.name} have labels. Give all or none of them."
            )
        rows = np.concatenate(pieces, axis=1)
        if isinstance(document, Mapping):
            return dict(zip(_PACKED_KEYS, rows, strict=False))
        return rows[0]

    def _tokens_of(self, document: Any) -> NDArray[np.int64]:
        """Returns a row of the document's ids, and a second of its labels if it has any."""
        with contextlib.suppress(KeyError, TypeError, ValueError):
            tokens = np.stack([_as_array(row) for row in _rows_of(document)])
            if tokens.ndim == 2 and (tokens.dtype.kind in "iu" or not tokens.size):
                return tokens.astype(np.int64, copy=False)
        raise TrainingError(
            f"pack= needs token ids, and {self._source.name} has given {document!r:.80}. Tokenize "
            "it first: give a list or an array of whole numbers, or a dict with such input_ids, "
            "and as many labels if it has any."
        )


def _rows_of(document: Any) -> list[Any]:
    if not isinstance(document, Mapping):
        return [document]
    if "labels" in document:
        return [document["input_ids"], document["labels"]]
    return [document["input_ids"]]


def _as_array(row: Any) -> NDArray[Any]:
    return np.frombuffer(row, np.uint8) if isinstance(row, bytes) else np.asarray(row)
