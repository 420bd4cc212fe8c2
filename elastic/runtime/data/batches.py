"""What every framework does alike with a micro-batch."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from elastic.errors import TrainingError
from elastic.runtime.data.sampler import MicroBatch

# MERGED
# The forms in which a language model's batch may come.


def by_name(batch: Any) -> dict[str, Any]:
    """It has `labels`, or `input_ids` to make them from."""
    if not isinstance(batch, Mapping):
        parts = batch if isinstance(batch, tuple | list) else [batch]
        batch = dict(zip(("input_ids", "labels"), parts, strict=False))
    if "labels" not in batch and "input_ids" not in batch:
        raise TrainingError(f"a batch needs input_ids, and this one has {', '.join(batch)}.")
    return dict(batch)


def samples_of(dataset: Any, micro_batch: MicroBatch) -> list[Any]:
    at_once = getattr(dataset, "__getitems__", None)
    indices = micro_batch.samples
    samples: list[Any] = at_once(indices) if at_once else [dataset[i] for i in indices]
    return samples


@contextlib.contextmanager
def host_seeded(seed: int) -> Iterator[None]:
    """Python's and NumPy's generators, which datasets use."""
    python = random.getstate()
    numpy = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def arguments_of(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Mapping):
        return (), {key: value for key, value in batch.items() if key != "labels"}
    return (batch[0] if isinstance(batch, tuple | list) else batch,), {}
