"""Refuses a dataset that differs between ranks, as `data[rank::size]` does.

`job.steps` deals out indices, so each rank would train on only a part of its own share. Ranks
compare a few samples, field by field. A field that varies from one read to the next has no say,
and nor has one that only tells where a sample was read. They then compare as much of the rest as
half a second allows, drawn from all over the dataset: in blocks if it is in memory, or else singly.
"""

import contextlib
import itertools
import json
import logging
import math
import os
import random
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.framework import FRAMEWORKS
from elastic.runtime.barrier import broadcast_text
from elastic.runtime.data.fingerprint import fingerprint
from elastic.runtime.data.prefetch import try_in_child
from elastic.runtime.data.sampler import MicroBatch, derive_seed
from elastic.runtime.job_mesh import JobMesh

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_SAMPLES = 5
_SECONDS = 60
# Before a field counts as fixed. A dataset may augment only some reads, by a generator of its own.
_READS = 32
# The same, where one sample decides: rank 0 may have had a rare augmentation.
_READS_OF_ONE = 1000
_SECONDS_FOR_ONE = 20
_FURTHER_SAMPLES = 256
# Relative. Machines may round or decode differently.
_TOLERANCE = 1e-3
_MAX_FIELDS = 64
# For the rest of the data.
_FURTHER_SECONDS = 0.5
# In a larger block one sample would pass for rounding.
_BLOCK_NUMBERS = 4096
_SEED = derive_seed(0, "comparison")
FIX = (
    "Give every rank the whole dataset in one order, since the job deals it out. If it is "
    "generated, shuffled or split at random, first set one seed on all ranks: "
    "torch.manual_seed(0), paddle.seed(0), np.random.seed(0) or random.seed(0)."
)

# Of a text, its hash. Of numbers, their count, their norm and a random projection.
Field = str | list[float]
Sample = list[Field]

# By id, the datasets that have been compared, so that a loop for each epoch reads them only once.
_compared: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
# The id and length of each list that has been compared in blocks, which is too slow to repeat.
_compared_in_blocks: set[tuple[int, int]] = set()


class _Outline(NamedTuple):
    """What rank 0 tells the others of its dataset."""

    length: int | None
    subset: str | None
    # None if they have been compared before, or cannot be read outside a loader's worker.
    samples: list[Sample] | None
    # Of data that is in memory, as `_blocks` yields them, until the time was up.
    blocks: list[Sample] | None
    # Of other data, the samples after the first few, until the time was up.
    further: list[Sample] | None


def spread(items: Sequence[Any]) -> list[Any]:
    """Returns a few of the items, from the first to the last."""
    positions = {(len(items) - 1) * number // (_SAMPLES - 1) for number in range(_SAMPLES)}
    return [items[position] for position in sorted(positions)]


def to_compare(items: Sequence[Any]) -> list[Any]:
    """Returns those of `spread`, and then others at random."""
    positions = random.Random(_SEED).sample(range(len(items)), min(len(items), _FURTHER_SAMPLES))
    further = [items[position] for position in positions] if len(items) > _SAMPLES else []
    return spread(items) + further


def check_same_dataset(
    mesh: JobMesh, dataset: Any, *, source: Any, requests: list[list[Any]], has_workers: bool
) -> None:
    """Raises on the ranks whose dataset is not rank 0's."""
    problem = find_difference(
        mesh, dataset, source=source, requests=requests, has_workers=has_workers
    )
    if problem:
        raise TrainingError(f"{problem}. {FIX}")


def find_difference(
    mesh: JobMesh, dataset: Any, *, source: Any, requests: list[list[Any]], has_workers: bool
) -> str | None:
    """Compares with rank 0's. `source` loads the dataset, by each of those lists of indices."""
    if mesh.sizes.world_size == 1:
        return None
    read = partial(_read, mesh, source, requests[:_SAMPLES])
    further = [partial(_read, mesh, source, [request]) for request in requests[_SAMPLES:]]
    is_new = id(dataset) not in _compared
    with contextlib.suppress(TypeError):
        # A list takes no weak reference, and is compared each time.
        _compared[id(dataset)] = dataset
    attempt = partial(_attempt, mesh, has_workers=has_workers)
    has_blocks = is_new and _is_in_memory(dataset)
    has_further = is_new and not _is_in_memory(dataset)
    if has_blocks and id(dataset) not in _compared:
        has_blocks = (id(dataset), len(dataset)) not in _compared_in_blocks
        _compared_in_blocks.add((id(dataset), len(dataset)))
    own = _Outline(
        length=len(dataset) if hasattr(dataset, "__len__") else None,
        subset=_fingerprint_subset(dataset),
        samples=attempt(read) if is_new and mesh.rank == 0 else None,
        blocks=attempt(partial(_first_blocks, dataset)) if has_blocks and mesh.rank == 0 else None,
        further=attempt(partial(_first_reads, further)) if has_further and mesh.rank == 0 else None,
    )
    first = _Outline(*json.loads(broadcast_text(mesh, json.dumps(own), "come to its dataset")))
    if own.length != first.length:
        return (
            f"the dataset's length is {first.length} on rank 0 and {own.length} on rank {mesh.rank}"
        )
    if own.subset != first.subset:
        return f"the dataset is a Subset of other samples on rank {mesh.rank} than on rank 0"
    other_samples = f"the dataset has other samples on rank {mesh.rank} than on rank 0"
    if mesh.rank and first.samples and attempt(partial(_differs, read, first.samples)):
        return other_samples
    if mesh.rank and first.blocks and attempt(partial(_differs_in_blocks, dataset, first.blocks)):
        return other_samples
    if mesh.rank and first.further and attempt(partial(_any_differs, further, first.further)):
        return other_samples
    return None


def forget(dataset: Any) -> None:
    """Has a dataset that was refused compared again, should the script catch the error."""
    _compared.pop(id(dataset), None)
    _compared_in_blocks.discard((id(dataset), len(dataset)))


def _attempt(mesh: JobMesh, read: Callable[[], _Result], *, has_workers: bool) -> _Result | None:
    """Returns None if reading fails. The steps then raise that error, where it is a real one."""
    if has_workers:
        # The dataset may open a file at its first read, which the workers must not inherit.
        return try_in_child(read, mesh.backend.prepare_loader, timeout=_SECONDS)
    try:
        return read()
    except Exception:
        log.debug("the dataset's samples cannot be compared", exc_info=True)
        return None


def _differs(read: Callable[[], list[Sample]], expected: list[Sample]) -> bool:
    """Returns whether most samples have a field that is fixed, and is not rank 0's."""
    own = read()
    constant = _constant_scalars(own) & _constant_scalars(expected)
    suspects = [_unequal(*pair) for pair in zip(own, expected, strict=True)]
    # They may name the host or the process, unless a sample has nothing else.
    if len(constant) < len(own[0]):
        suspects = [fields - constant for fields in suspects]
    for _ in range(_READS):
        if 2 * sum(map(bool, suspects)) <= len(suspects):
            return False
        for fields, before, again in zip(suspects, own, read(), strict=True):
            # Any change counts, however small.
            fields -= {n for n in fields if len(again) != len(before) or again[n] != before[n]}
    return 2 * sum(map(bool, suspects)) > len(suspects)


def _first_reads(reads: Sequence[Callable[[], list[Sample]]]) -> list[Sample]:
    return _for_a_while(read()[0] for read in reads)


def _any_differs(reads: Sequence[Callable[[], list[Sample]]], expected: list[Sample]) -> bool:
    """Returns whether any one sample has a field that is fixed, and is not rank 0's."""
    own = [read()[0] for read in reads[: len(expected)]]
    if len(own) < _SAMPLES:
        # Too few to show which fields name the host.
        return False
    ignored = _constant_scalars(own) & _constant_scalars(expected)
    for read, before, other in zip(reads, own, expected, strict=False):
        suspects = _unequal(before, other) - ignored
        deadline = time.monotonic() + _SECONDS_FOR_ONE
        for number in range(_READS_OF_ONE):
            if not suspects or (number >= _READS and time.monotonic() > deadline):
                break
            (again,) = read()
            ignored |= {n for n in suspects if len(again) != len(before) or again[n] != before[n]}
            suspects -= ignored
        if suspects:
            return True
    return False


def _constant_scalars(samples: list[Sample]) -> set[int]:
    """Returns the positions of the texts and single numbers that are the same in all samples."""
    return {
        position
        for position, (field, *others) in enumerate(zip(*samples, strict=False))
        if not _is_array(field) and others and all(other == field for other in others)
    }


def _is_array(field: Field) -> bool:
    return isinstance(field, list) and field[0] > 1


def _unequal(own: Sample, expected: Sample) -> set[int]:
    """Returns the positions of the fields that differ."""
    # Beside numbers, a text may be the path of a machine's own copy.
    has_numbers = any(map(_is_array, own))
    return {
        position
        for position, (field, other) in enumerate(zip(own, expected, strict=False))
        if not (has_numbers and isinstance(field, str)) and not _is_close(field, other)
    }


def _is_close(field: Field, other: Field) -> bool:
    if isinstance(field, str) or isinstance(other, str):
        return field == other
    count, norm, projection = field
    other_count, _, other_projection = other
    return count == other_count and abs(projection - other_projection) <= _TOLERANCE * norm


def _read(mesh: JobMesh, source: Any, requests: list[list[Any]]) -> list[Sample]:
    """Loads with the same seed on every rank, so that augmentation draws the same numbers."""
    specs = [MicroBatch(indices, _SEED, False) for indices in requests]
    (loaded,) = mesh.backend.load(source, lambda samples: list(_fields(samples)), [specs], 0)
    return [each.batch[:_MAX_FIELDS] for each in loaded]


def _is_in_memory(dataset: Any) -> bool:
    """Returns whether its samples are only looked up. A subclass may compute them."""
    if _is_frameworks(dataset, "Subset"):
        return _is_in_memory(dataset.dataset)
    return type(dataset) in (list, tuple, np.ndarray) or _is_frameworks(dataset, "TensorDataset")


def _is_frameworks(dataset: Any, name: str) -> bool:
    kind = type(dataset)
    return kind.__name__ == name and kind.__module__.partition(".")[0] in FRAMEWORKS


def _first_blocks(dataset: Any) -> list[Sample]:
    return _for_a_while(_blocks(dataset))


def _for_a_while(samples: Iterator[Sample]) -> list[Sample]:
    deadline = time.monotonic() + _FURTHER_SECONDS
    return list(itertools.takewhile(lambda _: time.monotonic() < deadline, samples))


def _differs_in_blocks(dataset: Any, expected: list[Sample]) -> bool:
    if not _is_in_memory(dataset):
        return False
    unequal = [
        {
            position
            for position, pair in enumerate(zip(block, other, strict=False))
            if not _is_close(*pair)
        }
        for other, block in zip(expected, _blocks(dataset), strict=False)
    ]
    # `_differs` has judged a field that differs in every single sample, such as a host's name.
    judged = set.intersection(*unequal[: len(spread(range(len(dataset))))])
    if any(map(_is_array, expected[0])):
        # As in `_unequal`, a text beside numbers has no say.
        judged |= {position for position, field in enumerate(expected[0]) if isinstance(field, str)}
    return any(fields - judged for fields in unequal)


def _blocks(dataset: Any) -> Iterator[Sample]:
    """Yields the fields of a few single samples, and then of each run of samples, shuffled."""
    indices = range(len(dataset))
    singles = [_block(dataset, [index]) for index in spread(indices)]
    yield from singles
    widths = (field[0] for single in singles for field in single if isinstance(field, list))
    size = max(1, _BLOCK_NUMBERS // int(max([_MAX_FIELDS, *widths])))
    for start in np.random.default_rng(0).permutation(np.arange(0, len(indices), size)):
        yield _block(dataset, list(indices[start : start + size]))


def _block(dataset: Any, indices: list[int]) -> Sample:
    """Returns each field, over all of those samples."""
    if _is_frameworks(dataset, "Subset"):
        return _block(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if _is_frameworks(dataset, "TensorDataset"):
        return list(_fields(tuple(tensor[indices] for tensor in dataset.tensors)))
    samples = (itertools.islice(_leaves(dataset[index]), _MAX_FIELDS) for index in indices)
    fields: Sample = []
    for column in itertools.zip_longest(*samples, fillvalue=""):
        texts = [leaf for leaf in column if isinstance(leaf, str)]
        numbers = [leaf for leaf in column if not isinstance(leaf, str)]
        fields.append(_summary(np.concatenate(numbers)) if numbers else fingerprint(texts))
    return fields


def _fields(value: Any) -> Iterator[Field]:
    for leaf in _leaves(value):
        yield leaf if isinstance(leaf, str) else _summary(leaf)


def _summary(numbers: Array) -> list[float]:
    weights = np.random.default_rng(0).standard_normal(numbers.size)
    # Not `@`, whose threads have not survived the fork.
    return [numbers.size, math.sqrt((numbers**2).sum()), float((numbers * weights).sum())]


def _leaves(value: Any) -> Iterator[str | Array]:
    """Yields a sample's arrays of numbers, and a hash of each other part."""
    if isinstance(value, str) and os.path.isabs(value) and "\n" not in value:
        # Each machine may keep its copy of the files in another folder.
        yield fingerprint(os.path.basename(value))
    elif isinstance(value, str | bytes):
        yield fingerprint(value)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves(value[key])
    elif isinstance(value, tuple) or (isinstance(value, list) and not _are_numbers(value)):
        for item in value:
            yield from _leaves(item)
    elif (numbers := _as_numbers(value)) is not None:
        yield numbers
    else:
        yield fingerprint(value)


def _are_numbers(items: list[Any]) -> bool:
    return set(map(type, items)) <= {int, float}


def _as_numbers(value: Any) -> Array | None:
    if hasattr(value, "detach"):
        # NumPy has no bfloat16, and takes no tensor that needs a gradient.
        value = value.detach().cpu().float()
    try:
        numbers: Array = np.nan_to_num(np.asarray(value, np.float64), posinf=0, neginf=0)
    except (TypeError, ValueError, RuntimeError):
        return None
    return numbers.ravel()


def _fingerprint_subset(dataset: Any) -> str | None:
    """Hashes the indices of a `Subset`, as `random_split` makes, and of any that it is of."""
    indices = []
    while any(kind.__name__ == "Subset" for kind in type(dataset).__mro__):
        indices.append(getattr(dataset, "indices", None))
        dataset = getattr(dataset, "dataset", None)
    return fingerprint(indices) if indices else None
