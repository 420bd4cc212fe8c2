"""Loads micro-batches, pins them, and moves one to the device."""

import inspect
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, default_collate

from elastic.frameworks.torch import transfers
from elastic.frameworks.torch.training import nested, seeds
from elastic.runtime.backend import Collate
from elastic.runtime.data.batches import StepDataset
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch
from elastic.runtime.recovery import sigterm


@dataclass
class _LoadedStep:
    """A step's micro-batches, as a `DataLoader` carries them."""

    micro_batches: list[LoadedMicroBatch]

    def pin_memory(self) -> Self:
        """The loader calls it, on a thread of its own if it has workers."""
        return type(self)(
            [
                LoadedMicroBatch(nested.map_leaves(_pinned, batch, _is_movable), spec)
                for batch, spec in self.micro_batches
            ]
        )


class _UnwatchedLoader(DataLoader[_LoadedStep]):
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
    loader = _UnwatchedLoader(
        source,
        batch_size=None,
        sampler=steps,
        num_workers=loaders,
        collate_fn=_LoadedStep,
        # Or it would draw from the script's.
        generator=torch.Generator(),
        **options,
    )
    yield from (step.micro_batches for step in loader)


def prepare_loader() -> None:
    """Implements `Backend.prepare_loader`."""
    # OpenMP's threads have not survived the fork, and would be waited for.
    torch.set_num_threads(1)


def on_device(batch: Any, device: torch.device) -> Any:
    """Returns the batch with everything that has a `to` method moved to the device.

    The host does not wait for the copies. What the loader has not pinned is pinned here.
    """
    if device.type == "cpu":
        return batch
    return nested.map_leaves(partial(_moved, device=device), batch, _is_movable)


def _is_movable(value: object) -> bool:
    # The `to` of transformers' mappings only moves each of their tensors.
    if isinstance(value, Mapping) and type(value).__module__.startswith("transformers."):
        return False
    return callable(getattr(value, "to", None))


def _pinned(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return transfers.pinned_copy(leaf) if transfers.can_pin(leaf) else leaf
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf


def _moved(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, torch.Tensor):
        return transfers.prefetch(leaf, device)
    if inspect.ismethod(leaf.to) and "non_blocking" in inspect.signature(leaf.to).parameters:
        return leaf.to(device, non_blocking=True)
    return leaf.to(device)
