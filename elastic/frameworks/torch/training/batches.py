"""Loading micro-batches, and handing one to a model."""

from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from elastic.frameworks.torch.training import nested, seeds
from elastic.runtime.backend import Collate, LoadedMicroBatch
from elastic.runtime.data.batches import host_seeded, samples_of
from elastic.runtime.data.sampler import MicroBatch, derive_seed
from elastic.runtime.recovery import sigterm


class _UnwatchedLoader(DataLoader[list[LoadedMicroBatch]]):
    """Its iterators are ours, and so need no position of their own in a snapshot."""

    def __iter__(self) -> Any:
        return super().__iter__()


class _Steps(Dataset[list[LoadedMicroBatch]]):
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset = dataset
        self._collate = collate

    def __getitem__(self, dealt: list[MicroBatch]) -> list[LoadedMicroBatch]:
        return [LoadedMicroBatch(self._load(micro_batch), micro_batch) for micro_batch in dealt]

    def _load(self, micro_batch: MicroBatch) -> Any:
        seed = derive_seed(micro_batch.seed, "data")
        # So that a random augmentation is the same whoever loads it, and however often.
        with host_seeded(seed), seeds.seeded(seed, torch.device("cpu")):
            return self._collate(samples_of(self._dataset, micro_batch))


def load(
    dataset: Any,
    collate: Collate | None,
    steps: Iterable[list[MicroBatch]],
    loaders: int,
    **options: Any,
) -> Generator[list[LoadedMicroBatch], None, None]:
    """`options` are those of a `DataLoader`."""
    source = _Steps(dataset, collate or default_collate)
    if not (loaders or options.get("pin_memory")):
        yield from map(source.__getitem__, steps)
        return
    options.setdefault("worker_init_fn", sigterm.ignore_unless_from_parent)
    # With a generator of its own, since it would draw from the script's.
    yield from _UnwatchedLoader(
        source,
        batch_size=None,
        sampler=steps,
        num_workers=loaders,
        collate_fn=list,
        generator=torch.Generator(),
        **options,
    )


def prepare_loader() -> None:
    # OpenMP's threads have not come along, and would be waited for.
    torch.set_num_threads(1)


def on_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return nested.mapped(lambda it: it.to(device), batch, lambda it: callable(getattr(it, "to", 0)))
