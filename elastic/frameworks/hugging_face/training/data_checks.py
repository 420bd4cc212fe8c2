"""Refuses datasets and collators whose changes would make the result differ from one process's."""

import functools
import itertools
import sys
from collections.abc import Generator, Iterable, Sized
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedTokenizerBase, Trainer

from elastic.frameworks.hugging_face.script_state.positions import movable_parts, position_of
from elastic.frameworks.hugging_face.script_state.variables import (
    ScriptVariables,
    is_followed,
)
from elastic.frameworks.hugging_face.validation import refuse
from elastic.frameworks.torch import transfers
from elastic.frameworks.torch.training import batches
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.recovery.context import can_keep_state

_MAX_DEPTH = 5
# A longer list or dict holds samples, and not settings or other datasets.
_MAX_CHILDREN = 16
# How many items of a list or an array stand for all of it.
_SAMPLED_ITEMS = 32
_NOT_DATA = (Trainer, PreTrainedTokenizerBase, torch.nn.Module, ModuleType, type)
_COUNTS = (int, float, np.number, itertools.count)
_SETTINGS = (*_COUNTS, str)


def load_checked(
    mesh: JobMesh, loader: DataLoader[Any], steps: Iterable[list[MicroBatch]]
) -> Generator[list[LoadedMicroBatch], None, None]:
    """Loads the steps' micro-batches. If several processes do, a count of calls is refused."""
    workers = loader.num_workers
    if mesh.data_size == 1 and not workers:
        return batches.load(loader.dataset, loader.collate_fn, steps, workers)
    # Each "sample" is its own index, and the collate function does all of the loading.
    return batches.load(
        range(sys.maxsize),
        _DataParts(loader).load_or_refuse,
        steps,
        workers,
        pin_memory=loader.pin_memory and transfers.is_asynchronous(mesh.backend.device),
        prefetch_factor=loader.prefetch_factor,
    )


class DataChangeCheck:
    """Refuses changes between two loads that a restart would lose or a plain Trainer not see."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._parts = _DataParts(loader)
        # What a plain Trainer's persistent workers would have, once they have started.
        self._forked: dict[str, Any] | None = None
        self.accept()

    def accept(self) -> None:
        """Takes the samples as they are now, such as after a load has filled a cache."""
        found = self._parts.values()
        lengths = {len(value) for value in found.values() if _is_dataset(value)}
        lengths.add(len(self._parts.dataset))
        self._columns = {
            name: (value, _some_items(value))
            for name, value in found.items()
            if _is_mutable_sequence(value) and len(value) in lengths
        }
        self._functions = _functions_among(found)

    def accept_functions(self) -> bool:
        """Takes the transforms as they are now, and returns whether any has been replaced."""
        is_replaced = bool(self._replaced_functions())
        self._functions = _functions_among(self._parts.values())
        return is_replaced

    def check_functions(self) -> None:
        """Raises if a transform has been replaced since it was accepted."""
        for name in self._replaced_functions():
            if can_keep_state():
                raise refuse(
                    f"replacing {name} during the training, since a restart could not bring that "
                    "back",
                    "Set a number or a string that it reads, or replace it in on_epoch_begin",
                )

    def _replaced_functions(self) -> list[str]:
        found = self._parts.values()
        return [
            name
            for name, before in self._functions.items()
            if found.get(name, before) is not before and (callable(found[name]) or callable(before))
        ]

    @property
    def is_frozen(self) -> bool:
        return self._forked is not None

    def freeze(self) -> None:
        """Refuses any change from now on, since persistent workers would keep what there is."""
        self._forked = {name: _comparable(value) for name, value in self._parts.values().items()}

    def check(self) -> None:
        """Raises if something has changed that may not."""
        for name, (column, items) in self._columns.items():
            if _some_items(column) != items:
                raise refuse(
                    f"shuffling or changing {name} in place during the training, since a restart "
                    "could not bring that back",
                    "Do it before train(): Trainer shuffles each epoch itself. For an order of "
                    "your own, have the dataset's set_epoch make a new list from the epoch",
                )
        if self._forked is None:
            return
        for name, value in self._parts.values().items():
            # Another object that is new is taken for a cache.
            is_compared = name in self._forked or isinstance(value, _SETTINGS)
            if is_compared and _comparable(value) != self._forked.get(name):
                raise refuse(
                    f"dataloader_persistent_workers with a change to {name}, which a plain "
                    "Trainer's workers would never see",
                    "Leave dataloader_persistent_workers out, and each epoch has the change",
                )


class _DataParts:
    """A dataset and a collator, with the values that they hold and the variables that they name."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn

    def values(self) -> dict[str, Any]:
        """Returns them all, by names for a message."""
        return _walk({"dataset": self.dataset, "collator": self._collate, **self._variables})

    def load_or_refuse(self, indices: list[int]) -> Any:
        """Returns a micro-batch. It runs in a loader's worker, if there is one."""
        before = self._counts()
        batch = self._load(indices)
        after = self._counts()
        if after == before:
            return batch
        # A cache stays as it is when the same samples are loaded again, and a count goes on.
        self._load(indices)
        for name, count in self._counts().items():
            if before.get(name) != after.get(name, count) != count:
                raise refuse(
                    f"a count that loading a batch changes, {name}, since each worker would have "
                    "its own",
                    "For a schedule, set it from state.global_step in a callback, or in the "
                    "dataset's set_epoch. Keep a count for the logs in an attribute of the trainer",
                )
        return batch

    def _load(self, indices: list[int]) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            return self._collate(self.dataset.__getitems__(indices))
        return self._collate([self.dataset[index] for index in indices])

    def _counts(self) -> dict[str, str]:
        found = self.values().items()
        counts = {name: repr(value) for name, value in found if isinstance(value, _COUNTS)}
        for name, value in found:
            if parts := movable_parts(value):
                counts[name] = repr([position_of(part) for part in parts])
        return counts

    @functools.cached_property
    def _variables(self) -> ScriptVariables:
        """Finds them on first use, since they could not be pickled for a loader's worker."""
        parts = _walk({"dataset": self.dataset, "collator": self._collate})
        code = {
            name: part if isinstance(part, FunctionType | MethodType) else type(part)
            for name, part in parts.items()
        }
        return ScriptVariables(SimpleNamespace(**code), with_constants=True)


def _walk(roots: dict[str, Any]) -> dict[str, Any]:
    """Returns the roots and what they hold, through wrappers such as `Subset` and `partial`."""
    found = dict(roots)
    level = roots
    seen = set()
    for _ in range(_MAX_DEPTH):
        children = {}
        for name, value in level.items():
            if not isinstance(value, _SETTINGS) and id(value) not in seen:
                seen.add(id(value))
                children.update({name + step: child for step, child in _children(value).items()})
        found.update(children)
        level = children
    return found


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, _NOT_DATA):
        return {}
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {f"[{key!r}]": item for key, item in items} if len(value) <= _MAX_CHILDREN else {}
    if isinstance(value, MethodType):
        return {".__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
    if callable(value) or hasattr(type(value), "__getitem__") or is_followed(value):
        return {f".{name}": child for name, child in getattr(value, "__dict__", {}).items()}
    return {}


def _functions_among(found: dict[str, Any]) -> dict[str, Any]:
    """Includes each None, which a transform may replace."""
    return {name: value for name, value in found.items() if value is None or callable(value)}


def _is_dataset(value: object) -> bool:
    return isinstance(value, Dataset) and isinstance(value, Sized)


def _is_mutable_sequence(value: Any) -> bool:
    """Leaves out shared memory and mapped files, which loaders' workers may fill at any time."""
    if type(value) is torch.Tensor:
        is_shared = value.is_shared()  # type: ignore[no-untyped-call]
        return value.ndim > 0 and value.layout == torch.strided and not is_shared
    if type(value) is np.ndarray:
        return value.ndim > 0 and value.flags.owndata
    return isinstance(value, list)


def _some_items(sequence: Any) -> object:
    """Returns what changes if the sequence is shuffled, at a cost that does not grow with it."""
    items = sequence[:: max(len(sequence) // _SAMPLED_ITEMS, 1)]
    if isinstance(items, list):
        return [id(item) for item in items]
    if isinstance(items, torch.Tensor):
        items = items.detach().double().numpy()
    return items.tobytes()


def _comparable(value: object) -> object:
    return repr(value) if isinstance(value, _SETTINGS) else id(value)
