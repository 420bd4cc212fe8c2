"""Loading micro-batches, and handing one to a model."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from elastic.dtypes import BY_NUMPY, Array
from elastic.frameworks.paddle import _compat, arrays, devices
from elastic.frameworks.paddle.training import nested, seeds
from elastic.runtime.backend import Collate, LoadedMicroBatch
from elastic.runtime.data.batches import host_seeded, samples_of
from elastic.runtime.data.sampler import MicroBatch, derive_seed
from elastic.runtime.recovery import sigterm

_STEPS_AHEAD = 2


class _Source(NamedTuple):
    dataset: Any
    collate: Collate
    # Gets the number of a loader's process, in that process.
    begin_worker: Callable[[int], None] | None

    def load(self, dealt: list[MicroBatch]) -> list[LoadedMicroBatch]:
        return [LoadedMicroBatch(self._load(micro_batch), micro_batch) for micro_batch in dealt]

    def _load(self, micro_batch: MicroBatch) -> Any:
        seed = derive_seed(micro_batch.seed, "data")
        # So that a random augmentation is the same whoever loads it, and however often.
        with host_seeded(seed), seeds.seeded(seed, "cpu"):
            return self.collate(samples_of(self.dataset, micro_batch))


class _Forks(ForkContext):
    """Loaders inherit the dataset, which need not pickle. A pool does not show its processes."""

    def __init__(self) -> None:
        self.processes: list[ForkProcess] = []

    def Process(self, **options: Any) -> ForkProcess:  # type: ignore[override]
        self.processes.append(process := ForkProcess(**options))
        return process


# In a loader's process.
_source: _Source


def load(
    dataset: Any,
    collate: Collate | None,
    steps: Iterable[list[MicroBatch]],
    loaders: int,
    *,
    steps_ahead: int = _STEPS_AHEAD,
    begin_worker: Callable[[int], None] | None = None,
) -> Generator[list[LoadedMicroBatch], None, None]:
    """Arrays become tensors, as in Paddle's `DataLoader`."""
    source = _Source(dataset, collate or _compat.collate, begin_worker)
    if loaders:
        loaded = _ahead(source, steps, loaders=loaders, steps_ahead=steps_ahead)
    else:
        loaded = (source.load(dealt) for dealt in steps)
    try:
        for step in loaded:
            yield [
                LoadedMicroBatch(nested.mapped(_as_tensor, batch, np.ndarray), of)
                for batch, of in step
            ]
    finally:
        loaded.close()


def prepare_loader() -> None:
    paddle.device.set_device("cpu")


def on_device(batch: Any, device: str) -> Any:
    if device == "cpu":
        return batch
    return nested.map_tensors(lambda it: _compat.copy_to(it, devices.place_of(device)), batch)


def _as_tensor(array: Array) -> Any:
    # A copy, since the dataset may have given its own memory.
    is_known = BY_NUMPY.get(array.dtype) in arrays.TO_PADDLE
    return arrays.from_numpy(array.copy()) if is_known else array


def _ahead(
    source: _Source, steps: Iterable[list[MicroBatch]], *, loaders: int, steps_ahead: int
) -> Generator[list[LoadedMicroBatch], None, None]:
    """Not Paddle's `DataLoader`, which wants one array for each field, and /dev/shm."""
    forks = _Forks()
    pool = ProcessPoolExecutor(loaders, forks, initializer=_begin, initargs=(source, forks))
    asked = (pool.submit(_load_in_loader, dealt) for dealt in steps)
    try:
        waiting = deque(itertools.islice(asked, steps_ahead * loaders))
        while waiting:
            step = waiting.popleft().result()
            waiting.extend(itertools.islice(asked, 1))
            yield step
    except BrokenProcessPool:
        raise RuntimeError(
            "a loader's process has died. If it ran out of memory, use fewer loaders."
        ) from None
    finally:
        # One that is stuck in the dataset would hold up the exit for good.
        for process in forks.processes:
            if process.pid is not None:
                process.kill()
        pool.shutdown(cancel_futures=True)


def _begin(source: _Source, forks: _Forks) -> None:
    global _source
    _source = source
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sigterm.ignore_unless_from_parent()
    prepare_loader()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if source.begin_worker:
        # This process was the newest when it was forked.
        source.begin_worker(len(forks.processes) - 1)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _load_in_loader(dealt: list[MicroBatch]) -> list[LoadedMicroBatch]:
    return [
        LoadedMicroBatch(nested.map_tensors(_as_array, batch), of)
        for batch, of in _source.load(dealt)
    ]


def _as_array(tensor: Tensor) -> Array:
    return arrays.to_numpy(tensor, arrays.FROM_PADDLE[tensor.dtype])
