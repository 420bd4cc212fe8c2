"""Where one shard has got to: its next samples, packed if need be, and its position as text."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from elastic.runtime.errors import TrainingError
from elastic.runtime.order import seed_in_epoch
from elastic.runtime.streams.sources import Source
from elastic.runtime.streams.windows import Window, Windows

_PACKED_KEYS = ("input_ids", "labels")


class Recipe(NamedTuple):
    """How samples are made of a source."""

    source: Source
    # How many samples are shuffled together.
    window: int
    seed: int
    pack: int | None
    # Of `job.epochs`, in each of which the stream starts again.
    epoch: int | None = None


class Cursor:
    def __init__(self, recipe: Recipe, shard: int, position: str | None) -> None:
        self._source, self._pack = recipe.source, recipe.pack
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
        self._packed, self._tokens = 0, None
        return sample

    def _next_packed(self, length: int) -> Any:
        pieces: list[NDArray[np.int64]] = []
        lacking, last_fruitful = length, self._windows.window.epoch
        while lacking:
            document = self._windows.peek()
            if self._tokens is None:
                self._tokens = self._tokens_of(document)
            piece = self._tokens[:, self._packed : self._packed + lacking]
            if piece.size:
                pieces.append(piece)
                lacking, last_fruitful = lacking - piece.shape[1], self._windows.window.epoch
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
