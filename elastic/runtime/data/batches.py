"""Loads a micro-batch, and reads its forms, in the same way for every framework."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from elastic.errors import TrainingError
from elastic.runtime.backend import Collate
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch, derive_seed


@dataclass(frozen=True)
class StepDataset:
    """Loads a step's micro-batches when it is indexed with them, as a `DataLoader` does."""

    dataset: Any
    collate: Collate
    # Seeds the framework's generator on the host.
    seeded: Callable[[int], AbstractContextManager[None]]

    def __getitem__(self, specs: list[MicroBatch]) -> list[LoadedMicroBatch]:
        return [LoadedMicroBatch(self._load(spec), spec) for spec in specs]

    def _load(self, spec: MicroBatch) -> Any:
        seed = derive_seed(spec.seed, "data")
        # So that a random augmentation is the same whoever loads it, and however often.
        with host_seeded(seed), self.seeded(seed):
            if get_all := getattr(self.dataset, "__getitems__", None):
                return self.collate(get_all(spec.samples))
            return self.collate([self.dataset[index] for index in spec.samples])


@contextlib.contextmanager
def host_seeded(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's generators, which datasets use, and restores them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def model_arguments(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and the keyword arguments of the model: the batch, less its labels."""
    if isinstance(batch, Mapping):
        return (), {key: value for key, value in batch.items() if key != "labels"}
    if isinstance(batch, tuple | list):
        return (batch[0],), {}
    return (batch,), {}


def token_batch(batch: Any) -> dict[str, Any]:
    """Returns a language model's batch as a new dict, which has `labels` or `input_ids`."""
    if not isinstance(batch, Mapping):
        parts = batch if isinstance(batch, tuple | list) else [batch]
        batch = dict(zip(("input_ids", "labels"), parts, strict=False))
    if "labels" not in batch and "input_ids" not in batch:
        raise TrainingError(f"a batch needs input_ids, and this one has {', '.join(batch)}.")
    return dict(batch)
