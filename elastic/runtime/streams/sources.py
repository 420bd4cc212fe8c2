"""The two kinds of stream that a script may give, behind one interface."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from typing import Any

from elastic.phrases import listed
from elastic.runtime.errors import TrainingError
from elastic.runtime.streams import hugging_face

_METHODS = ("__iter__", "shard", "state_dict", "load_state_dict")
_FUNCTION = (
    "a function (shard, shards, position) that yields (sample, position), and goes on after the "
    "position that it is given"
)

# Each sample, and how to ask for the position after it, which holds until the next is read.
Reading = Generator[tuple[Any, Callable[[], Any]], None, None]


class Source(ABC):
    def __init__(self, stream: Any, shards: int) -> None:
        self._stream, self.shards, self.name = stream, shards, _name_of(stream)

    def check_start(self) -> None:
        """Refuses what a new job must not begin. One that has begun could not resume without it."""
        if self.shards > 1:
            hugging_face.check_counts_no_rows(self._stream)

    @abstractmethod
    def read(self, part: int, epoch: int, position: Any) -> Reading:
        """One of the `shards` parts of the data, after a position, or with None from its start."""


class _Function(Source):
    def read(self, part: int, epoch: int, position: Any) -> Reading:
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


class _Stateful(Source):
    def read(self, part: int, epoch: int, position: Any) -> Reading:
        own = self._stream.shard(self.shards, part)
        if own is self._stream or not has_state(own):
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


def has_state(stream: object) -> bool:
    return not _lacking(stream)


def source_of(stream: Any, shards: int) -> Source:
    check_is_stream(stream)
    if has_state(stream):
        hugging_face.check(stream, shards)
        return _Stateful(stream, shards)
    return _Function(stream, shards)


def check_is_stream(stream: Any) -> None:
    if has_state(stream):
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
        raise TrainingError(
            f"a dataset must have a length and be indexed, or be a stream that can resume, and "
            f"{name} lacks {listed([f'{it}()' for it in _lacking(stream)])}. Add that, or "
            f"give job.steps {_FUNCTION}."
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


def _lacking(stream: object) -> list[str]:
    # Of its type, so that a class which is given in place of an instance lacks them all.
    return [name for name in _METHODS if not callable(getattr(type(stream), name, None))]


def _name_of(stream: Any) -> str:
    stream = getattr(stream, "func", stream)
    if inspect.isroutine(stream):
        return f"the stream {stream.__name__}"
    return f"this {type(stream).__name__}"
