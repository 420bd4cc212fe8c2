"""The two kinds of stream that a script may give, behind one interface."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from elastic.errors import TrainingError
from elastic.formatting import count, listed

# MERGED
# What a `datasets.IterableDataset` can be made of that its `state_dict()` does not bring back.


def check(stream: Any, shards: int) -> None:
    if not hasattr(stream, "_ex_iterable"):
        return
    if is_split_by_node(stream):
        raise TrainingError(
            "split_dataset_by_node() ties a stream to one number of ranks. Give job.steps the "
            "whole stream: it deals out the data."
        )
    for stage in _stages(stream._ex_iterable):
        if shards > 1 and _adds_column(stage):
            raise TrainingError(
                "add_column() counts rows from 0 in each shard, so they would get the values of "
                "other rows. Put the column in the files, or work it out from the row in map()."
            )
        if fault := _fault_of(stage):
            raise TrainingError(f"this IterableDataset would not resume exactly: {fault}")
    if stream.num_shards < shards:
        raise TrainingError(
            f"this IterableDataset has {count(stream.num_shards, 'file')} or other sources, too "
            f"few for shards={shards}. Use fewer shards or more files; reshard() cuts Parquet "
            "files, and to_iterable_dataset() takes num_shards=."
        )


def is_split_by_node(stream: Any) -> bool:
    return bool(getattr(stream, "_distributed", None))


def check_counts_no_rows(stream: Any) -> None:
    """Refuses the stages that count rows, since each shard would count its own."""
    stages = _stages(stream._ex_iterable) if hasattr(stream, "_ex_iterable") else ()
    for stage in stages:
        if getattr(stage, "split_when_sharding", False):
            raise TrainingError(
                "skip(n) and take(n) divide n among the shards, so they would not mean the "
                "stream's first n samples, and held-out samples would be trained on. Leave out "
                "whole files, or use shards=1."
            )
        if getattr(stage, "with_indices", False):
            raise TrainingError(
                "with_indices=True counts rows from 0 in each shard, so they would get the "
                "numbers of other rows. Put the number in the files, or use shards=1."
            )


def _adds_column(stage: Any) -> bool:
    function = getattr(getattr(stage, "function", None), "func", None)
    return getattr(function, "__name__", None) == "add_column_fn"


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    inner = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    for each in inner or getattr(stage, "ex_iterables", []):
        yield from _stages(each)


def _fault_of(stage: Any) -> str | None:
    kind = type(stage).__name__
    if kind == "BufferShuffledExamplesIterable":
        return (
            "its state lacks the samples in the buffer of shuffle(). Leave that out, and give "
            f"job.steps shuffle={stage.buffer_size}."
        )
    if kind == "RandomlyCyclingMultiSourcesExamplesIterable" and not _is_seeded(stage.generator):
        return "interleave_datasets() draws another order in each process. Give it seed=."
    # A shard with only the Arrow parts is then read a table at a time, and its state runs ahead.
    if kind == "FormattedExamplesIterable" and any(map(_joins_rows_to_tables, _stages(stage))):
        return (
            "it loses samples after concatenate_datasets() of parts of which only some have been "
            "through map() or filter(). Call map() on the other parts too, before they are joined."
        )
    return None


def _is_seeded(generator: Any) -> bool:
    # Given no seed, NumPy takes 128 bits from the system.
    entropy = generator.bit_generator.seed_seq.entropy
    return not isinstance(entropy, int) or entropy < 2**64


def _joins_rows_to_tables(stage: Any) -> bool:
    is_joint = type(stage).__name__ == "VerticallyConcatenatedMultiSourcesExamplesIterable"
    return is_joint and len({bool(part.iter_arrow) for part in stage.ex_iterables}) > 1


_METHODS = ("__iter__", "shard", "state_dict", "load_state_dict")
_FUNCTION = (
    "a function (shard, shards, position) that yields (sample, position), and goes on after the "
    "position that it is given"
)

# Each sample, and how to ask for the position after it, which holds until the next is read.
Reading = Generator[tuple[Any, Callable[[], Any]], None, None]


class StreamSource(ABC):
    def __init__(self, stream: Any, shards: int) -> None:
        self._stream = stream
        self.shards = shards
        self.name = _name_of(stream)

    def check_start(self) -> None:
        """Refuses what a new job must not begin. One that has begun could not resume without it."""
        if self.shards > 1:
            check_counts_no_rows(self._stream)

    @abstractmethod
    def read(self, part: int, epoch: int, position: Any) -> Reading:
        """One of the `shards` parts of the data, after a position, or with None from its start."""


class _Function(StreamSource):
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


class _Stateful(StreamSource):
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


def source_of(stream: Any, shards: int) -> StreamSource:
    check_is_stream(stream)
    if has_state(stream):
        check(stream, shards)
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
