"""Loads micro-batches, and moves one to the device."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic.dtypes import BY_NUMPY, Array
from elastic.frameworks.paddle import _compat, arrays, transfers
from elastic.frameworks.paddle.training import nested, seeds
from elastic.runtime.backend import Collate
from elastic.runtime.data.batches import StepDataset
from elastic.runtime.data.prefetch import prefetch
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch

_STEPS_AHEAD = 2


def load(
    dataset: Any,
    collate: Collate | None,
    steps: Iterable[list[MicroBatch]],
    loaders: int,
    *,
    steps_ahead: int = _STEPS_AHEAD,
    init_worker: Callable[[int], None] | None = None,
) -> Generator[list[LoadedMicroBatch], None, None]:
    """Implements `Backend.load`. Arrays become tensors, as in Paddle's `DataLoader`.

    That one is not used, since it wants one array for each field, and /dev/shm. `init_worker` is
    called in each loader's process, with its number.
    """
    source = StepDataset(dataset, collate or _compat.collate, partial(seeds.seeded, device="cpu"))

    def load_in_worker(worker: int) -> Iterator[list[LoadedMicroBatch]]:
        if init_worker:
            init_worker(worker)
        # Each process has its own copy of `steps`.
        for specs in itertools.islice(steps, worker, None, loaders):
            yield [
                LoadedMicroBatch(nested.map_tensors(_as_array, batch), spec)
                for batch, spec in source[specs]
            ]

    if loaders:
        workers = [load_in_worker(worker) for worker in range(loaders)]
        loaded = prefetch(workers, prepare_loader, depth=steps_ahead, keeps_error_type=True)
    else:
        loaded = (source[specs] for specs in steps)
    with contextlib.closing(loaded):
        for step in loaded:
            yield [LoadedMicroBatch(_with_tensors(batch), spec) for batch, spec in step]


def prepare_loader() -> None:
    """Implements `Backend.prepare_loader`."""
    paddle.device.set_device("cpu")


def on_device(batch: Any, device: str) -> Any:
    """Returns the batch with its tensors moved to the device. The host does not wait for that."""
    if device == "cpu":
        return batch
    return nested.map_tensors(partial(transfers.to_device, device=device), batch)


def _with_tensors(batch: Any) -> Any:
    return nested.map_leaves(_as_tensor, batch, lambda leaf: isinstance(leaf, np.ndarray))


def _as_tensor(array: Array) -> Tensor | Array:
    if BY_NUMPY.get(array.dtype) not in arrays.TO_PADDLE:
        return array
    # A copy, since the dataset may have given its own memory.
    return arrays.from_numpy(array.copy())


def _as_array(tensor: Tensor) -> Array:
    return arrays.to_numpy(tensor, arrays.FROM_PADDLE[tensor.dtype])
