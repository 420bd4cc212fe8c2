"""The two kinds of stream that a script may give, behind one interface."""

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from typing import Any

from elastic.checkpoint.state import values
from elastic.errors import TrainingError
from elastic.formatting import listed
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.streams import hugging_face

_METHODS = ("__iter__", "shard", "state_dict", "load_state_dict")
_FUNCTION = (
    "a function (shard, shards, position) that yields (sample, position), and goes on after the "
    "position that it is given"
)

# Each sample, and how to ask for the position after it, which holds until the next is read.
SampleReader = Generator[tuple[Any, Callable[[], Any]], None, None]


class StreamSource(ABC):
    """A script's stream, which is read in `shards` parts."""

    def __init__(self, stream: Any, shards: int) -> None:
        self._stream = stream
        self.shards = shards
        self.name = _name_of(stream)

    def check_start(self) -> None:
        """Refuses what a new job must not begin. One that has begun could not resume without it."""
        if self.shards > 1:
            hugging_face.check_counts_no_rows(self._stream)

    @abstractmethod
    def open(self, part: int, epoch: int = 0, position: Any = None) -> SampleReader:
        """Opens one part of the data, after a position, or with None at its start."""

    def take(self, reader: SampleReader, count: int, *, seed: int) -> tuple[list[Any], Any]:
        """Returns the next samples, and the encoded position after them unless the part ended."""
        # So that a random augmentation is the same whoever reads it, and however often.
        with host_seeded(seed):
            pairs = list(itertools.islice(reader, count))
        samples = [sample for sample, _ in pairs]
        if len(samples) < count:
            return samples, None
        _, get_position = pairs[-1]
        try:
            return samples, values.encode(get_position())
        except values.UnsupportedError as error:
            raise TrainingError(
                f"a position of {self.name} holds a {error}, which cannot be kept. Use numbers, "
                "strings, bytes, and lists, tuples and dicts of them."
            ) from None


class _FunctionSource(StreamSource):
    """A generator function, which yields each sample with its position."""

    def open(self, part: int, epoch: int = 0, position: Any = None) -> SampleReader:
        pairs = self._stream(part, self.shards, position)
        if not isinstance(pairs, Iterable):
            raise TrainingError(f"{self.name} has returned {pairs!r:.60}. It must be {_FUNCTION}.")
        for pair in pairs:
            if not (isinstance(pair, tuple) and len(pair) == 2 and pair[1] is not None):
                raise TrainingError(
                    f"{self.name} has yielded {pair!r:.60}, with no position to resume from. It "
                    f"must be {_FUNCTION}."
                )
            yield pair[0], lambda: pair[1]  # noqa: B023


class _StatefulSource(StreamSource):
    """An iterable with `shard` and `state_dict`, such as a `datasets.IterableDataset`."""

    def open(self, part: int, epoch: int = 0, position: Any = None) -> SampleReader:
        own = self._stream.shard(self.shards, part)
        if own is self._stream or not is_stateful(own):
            raise TrainingError(
                f"shard(shards, shard) of {self.name} must return a new stream of its kind, "
                "since a rank reads several at once."
            )
        if hasattr(own, "set_epoch"):
            own.set_epoch(epoch)
        if position is not None:
            own.load_state_dict(position)
        for sample in own:
            yield sample, own.state_dict


def is_stateful(stream: object) -> bool:
    """Returns whether the stream is an iterable that can shard itself, and save its position."""
    return not _missing_methods(stream)


def source_of(stream: Any, shards: int) -> StreamSource:
    """Wraps a stream that has passed `check_is_stream`."""
    if is_stateful(stream):
        hugging_face.check_resumable(stream, shards)
        return _StatefulSource(stream, shards)
    return _FunctionSource(stream, shards)


def check_is_stream(stream: Any) -> None:
    """Refuses a dataset that is neither kind of stream."""
    if is_stateful(stream):
        return
    name = _name_of(stream)
    if inspect.isgenerator(stream):
        raise TrainingError(
            f"the generator {stream.__name__}(...) has been called already, so it can neither be "
            f"cut into shards nor resume. Give job.steps the function itself: {_FUNCTION}."
        )
    if isinstance(stream, type):
        raise TrainingError(f"the dataset is the class {stream.__name__}. Give an instance of it.")
    if not callable(stream):
        missing = listed([f"{method}()" for method in _missing_methods(stream)])
        raise TrainingError(
            f"a dataset must have a length and be indexed, or be a stream that can resume, and "
            f"{name} lacks {missing}. Add that, or give job.steps {_FUNCTION}."
        )
    try:
        inspect.signature(stream).bind(0, 1, None)
    except ValueError:
        pass  # It is compiled, and does not say.
    except TypeError:
        raise TrainingError(
            f"{name} takes {inspect.signature(stream)}, so it cannot be told where to resume. It "
            f"must be {_FUNCTION}."
        ) from None


def _missing_methods(stream: object) -> list[str]:
    # Of its type, so that a class which is given in place of an instance lacks them all.
    return [name for name in _METHODS if not callable(getattr(type(stream), name, None))]


def _name_of(stream: Any) -> str:
    stream = getattr(stream, "func", stream)
    if inspect.isroutine(stream):
        return f"the stream {stream.__name__}"
    return f"this {type(stream).__name__}"
