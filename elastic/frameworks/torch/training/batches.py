"""Loads micro-batches, and moves one to the device."""

from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from elastic.frameworks.torch.training import nested, seeds
from elastic.runtime.backend import Collate
from elastic.runtime.data.batches import StepDataset
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch
from elastic.runtime.recovery import sigterm


class _UnwatchedLoader(DataLoader[list[LoadedMicroBatch]]):
    """Its iterators are ours, and so need no position of their own in a snapshot."""

    def __iter__(self) -> Any:
        return super().__iter__()


def load(
    dataset: Any,
    collate: Collate | None,
    steps: Iterable[list[MicroBatch]],
    loaders: int,
    **options: Any,
) -> Generator[list[LoadedMicroBatch], None, None]:
    """Implements `Backend.load`. `options` are those of a `DataLoader`."""
    seeded = partial(seeds.seeded, device=torch.device("cpu"))
    source: Any = StepDataset(dataset, collate or default_collate, seeded)
    if not (loaders or options.get("pin_memory")):
        yield from (source[specs] for specs in steps)
        return
    options.setdefault("worker_init_fn", sigterm.ignore_unless_from_parent)
    # Not `runtime.data.prefetch`, which always forks, and copies each batch through a pipe. A
    # script's loader would lose shared-memory batches, pinning beside the training,
    # `get_worker_info`, `timeout` and the `spawn` that a dataset on a GPU needs.
    yield from _UnwatchedLoader(
        source,
        batch_size=None,
        sampler=steps,
        num_workers=loaders,
        collate_fn=list,
        # Or it would draw from the script's.
        generator=torch.Generator(),
        **options,
    )


def prepare_loader() -> None:
    """Implements `Backend.prepare_loader`."""
    # OpenMP's threads have not survived the fork, and would be waited for.
    torch.set_num_threads(1)


def on_device(batch: Any, device: torch.device) -> Any:
    """Returns the batch with everything that has a `to` method moved to the device."""
    if device.type == "cpu":
        return batch
    return nested.map_leaves(lambda leaf: leaf.to(device), batch, _is_movable)


def _is_movable(value: object) -> bool:
    return callable(getattr(value, "to", None))
