"""Refuses a `datasets.IterableDataset` that its `state_dict()` would not bring back exactly.

Such a dataset is a chain of stages, one for each call like `map` or `shuffle`. They are recognised
by their private names, since `datasets` need not be installed.
"""

from collections.abc import Iterator
from typing import Any

from elastic.errors import TrainingError
from elastic.formatting import count


def check_resumable(stream: Any, shards: int) -> None:
    """Refuses a dataset that cannot be read in that many shards, or cannot resume."""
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


def is_split_by_node(stream: object) -> bool:
    """Returns whether the dataset has been through `split_dataset_by_node`."""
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
    for child in inner or getattr(stage, "ex_iterables", []):
        yield from _stages(child)


def _fault_of(stage: Any) -> str | None:
    """Returns why a stage would not resume exactly, and what to do, or None."""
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
