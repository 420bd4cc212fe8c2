"""Loading micro-batches, and handing one to a model."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from elastic.frameworks.torch.training import nested, seeds
from elastic.runtime.order import MicroBatch, derived
from elastic.runtime.recovery import sigterm
from elastic.runtime.trainer import Collate, Loaded


class _Steps(Dataset[list[Loaded]]):
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, dealt: list[MicroBatch]) -> list[Loaded]:
        return [Loaded(self._load(micro_batch), micro_batch) for micro_batch in dealt]

    def _load(self, micro_batch: MicroBatch) -> Any:
        dataset, indices = self._dataset, micro_batch.samples
        # So that a random augmentation is the same whoever loads it, and however often.
        with seeds.all_seeded(derived(micro_batch.seed, "data")):
            at_once = getattr(dataset, "__getitems__", None)
            return self._collate(at_once(indices) if at_once else [dataset[i] for i in indices])


def load(
    dataset: Any, collate: Collate | None, steps: Iterable[list[MicroBatch]], loaders: int
) -> Generator[list[Loaded], None, None]:
    source = _Steps(dataset, collate or default_collate)
    if not loaders:
        yield from map(source.__getitem__, steps)
        return
    # With a generator of its own, since it would draw from the script's.
    yield from DataLoader(
        source,
        batch_size=None,
        sampler=steps,
        num_workers=loaders,
        collate_fn=list,
        generator=torch.Generator(),
        worker_init_fn=sigterm.leave_to_parent,
    )


def on_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return nested.mapped(lambda it: it.to(device), batch, lambda it: callable(getattr(it, "to", 0)))


def arguments_of(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Mapping):
        return (), {key: value for key, value in batch.items() if key != "labels"}
    return (batch[0] if isinstance(batch, tuple | list) else batch,), {}
