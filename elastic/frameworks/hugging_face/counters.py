"""What a subclass of `Trainer` counts and logs for each micro-batch, brought together on all ranks.

TRL's trainers, like many scripts, keep their metrics in attributes: `self.tokens += count`, or
`self.metrics["accuracy"].append(value)`. A rank runs only some of the micro-batches. So we record
how each one changes the attributes, and every rank then makes all the changes, in the order of one
process.
"""

import contextlib
import functools
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from transformers import Trainer

from elastic.frameworks.hugging_face.patching import patched

# An attribute's name, and the keys that lead from it to a value.
Path = tuple[Hashable, ...]

# What is deeper or larger is taken for data or a cache, which stays each rank's own.
_MAX_DEPTH = 4
_MAX_KEYS = 1024
_MAX_ELEMENTS = 1 << 16
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_NUMBER_TYPES = (int, float, np.int64, np.float32, np.float64)


@dataclass(frozen=True)
class Change:
    # "create" is a number under a new key, which may turn out to be the first term of a sum.
    kind: Literal["add", "append", "assign", "create", "log"]
    path: Path
    value: Any


@dataclass(frozen=True)
class _CurrentSum:
    """Stands for a counter's value, which is known only once the counter has been merged."""

    path: Path


@dataclass(frozen=True)
class _SentTensor:
    values: torch.Tensor
    is_on_device: bool


class _TracedNumber:
    """A number that remembers the sums made from it, which tells `x += y` from `x = y`."""

    plain: Any
    sums: list[object]

    def __add__(self, other: Any) -> Any:
        return self._remember(_untraced(self) + _untraced(other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self._remember(_untraced(self) - _untraced(other))

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object]]:
        return type(self.plain), (self.plain,)

    def __copy__(self) -> Any:
        return self.plain

    def __deepcopy__(self, memo: object) -> Any:
        return self.plain

    def _remember(self, result: object) -> object:
        result = _traced(result, self.sums)
        self.sums.append(result)
        return result


@functools.cache
def _traced_type(kind: type) -> type:
    # NumPy crashes unless its type is the first base, so our methods are put in the class itself.
    names = ("__add__", "__radd__", "__sub__", "__reduce_ex__", "__copy__", "__deepcopy__")
    methods = {name: getattr(_TracedNumber, name) for name in names}
    return type(f"Traced{kind.__name__}", (kind, _TracedNumber), methods)


def _traced(value: Any, sums: list[object]) -> Any:
    kind: type = type(value)
    if kind not in _NUMBER_TYPES:
        return value
    number = _traced_type(kind)(value)
    number.plain = value
    number.sums = sums
    return number


def _untraced(value: Any) -> Any:
    return value.plain if isinstance(value, _TracedNumber) else value


class _Before:
    """A value as it was before a micro-batch, without the cost of copying a list."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.sums: list[object] = []
        self.length = len(value) if isinstance(value, list) else 0
        self.last_item = value[-1] if self.length else None
        self.copy = _copy_of(value)

    def is_start_of(self, items: list[Any]) -> bool:
        if not self.length:
            return items is self.value
        return len(items) >= self.length and items[self.length - 1] is self.last_item


class Counters:
    """Records the changes of this rank's micro-batches, and merges them with the other ranks'."""

    def __init__(self, trainer: Trainer, world_size: int) -> None:
        self._trainer = trainer
        self._world_size = world_size
        # Whether any attribute holds what all ranks have counted.
        self.has_merged = False
        self._known_sums: set[Path] = set()
        # What has changed since the last merge, as it was then. None if it did not exist.
        self._originals: dict[Path, _Before | None] = {}
        if world_size > 1:
            _adopt_class_defaults(trainer)

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Change]]:
        """Yields a list, which has the block's changes once it ends. They can be pickled."""
        changes: list[Change] = []
        if self._world_size == 1:
            yield changes
            return
        logged: list[Change] = []
        log = self._trainer.log

        def log_later(*args: Any, **kwargs: Any) -> None:
            if _is_plain((args, kwargs)):
                logged.append(Change("log", (), _packed((args, kwargs), {})))
            else:
                log(*args, **kwargs)

        before = {}
        for path, holder in self._walk():
            before[path] = earlier = _Before(holder[path[-1]])
            holder[path[-1]] = _traced(earlier.value, earlier.sums)
        try:
            with patched(self._trainer, log=log_later):
                yield changes
            changes += self._changes_since(before)
            changes += logged
        finally:
            for path, holder in self._walk():
                holder[path[-1]] = _untraced(holder[path[-1]])

    def merge(self, changes: list[Change]) -> None:
        """Takes back this rank's own changes, and makes those of all ranks, in the given order."""
        for path, original in self._originals.items():
            self._restore(path, original)
        self._originals = {}
        self._known_sums.update(change.path for change in changes if change.kind == "add")
        for change in changes:
            self._apply(change)

    # Recording

    def _walk(self) -> list[tuple[Path, dict[Any, Any]]]:
        """Lists the numbers, small arrays and lists, each with the dict that holds it."""
        return list(_leaves_in(vars(self._trainer), (), seen=set()))

    def _changes_since(self, before: dict[Path, _Before]) -> list[Change]:
        changes = []
        # By identity, the counters' values. Another attribute may have been given one of them.
        counters = {}
        for path, holder in self._walk():
            change = _change_of(path, holder, before.get(path))
            if change is None or change.kind == "add":
                counters[id(holder[path[-1]])] = path
            if change and _is_plain(change.value):
                changes.append(change)
                self._originals.setdefault(path, before.get(path))
        changes.sort(key=lambda change: change.kind != "add")
        return [
            replace(change, value=_packed(change.value, {} if change.kind == "add" else counters))
            for change in changes
        ]

    # Merging

    def _restore(self, path: Path, original: _Before | None) -> None:
        holder = self._holder_of(path)
        key = path[-1]
        if original is None:
            holder.pop(key, None)
            return
        holder[key] = original.value
        if isinstance(original.value, list):
            del original.value[original.length :]
        elif original.copy is not None:
            original.value[...] = original.copy

    def _apply(self, change: Change) -> None:
        value = _mapped(change.value, self._unpacked)
        if change.kind == "log":
            args, kwargs = value
            self._trainer.log(*args, **kwargs)
            return
        self.has_merged = True
        holder = self._holder_of(change.path)
        key = change.path[-1]
        is_sum = change.kind == "add" or (
            change.kind == "create" and change.path in self._known_sums
        )
        if change.kind == "append":
            holder.setdefault(key, []).extend(value)
        elif is_sum:
            holder[key] = holder.get(key, 0) + value
        else:
            holder[key] = value

    def _unpacked(self, value: Any) -> Any:
        if isinstance(value, _CurrentSum):
            current = self._holder_of(value.path)[value.path[-1]]
            return _copy_of(current) if _is_array(current) else current
        if isinstance(value, _SentTensor):
            device = self._trainer.args.device if value.is_on_device else "cpu"
            return value.values.to(device)
        return value

    def _holder_of(self, path: Path) -> dict[Any, Any]:
        """Makes the dicts on the way, which a rank that has run no micro-batch may lack."""
        holder = vars(self._trainer)
        for key in path[:-1]:
            try:
                inner = holder[key]  # type: ignore[index]
            except KeyError:
                inner = holder[key] = {}  # type: ignore[index]
            holder = inner if isinstance(inner, dict) else vars(inner)
        return holder


def _change_of(path: Path, holder: dict[Any, Any], before: _Before | None) -> Change | None:
    value = holder[path[-1]]
    if isinstance(value, list):
        return _change_of_list(path, value, before)
    if before is None:
        starts_at_zero = isinstance(holder, defaultdict | Counter)
        return Change("add" if starts_at_zero else "create", path, value)
    if any(value is total for total in before.sums):
        return Change("add", path, _untraced(value) - before.value)
    if value is before.value and before.copy is not None:
        is_same = ((value == before.copy) | (value != value)).all()
        if is_same:
            return None
        can_subtract = value.dtype not in (torch.bool, np.bool_)
        if can_subtract:
            return Change("add", path, value - before.copy)
        return Change("assign", path, value)
    is_same = value is before.value or getattr(value, "sums", None) is before.sums
    return None if is_same else Change("assign", path, value)


def _change_of_list(path: Path, items: list[Any], before: _Before | None) -> Change | None:
    if before is None:
        # As in `metrics["tokens"] = [self.tokens]`.
        is_latest_sum = len(items) == 1 and isinstance(items[0], _TracedNumber)
        return Change("assign" if is_latest_sum else "append", path, list(items))
    if not before.is_start_of(items):
        return Change("assign", path, list(items))
    appended = items[before.length :]
    return Change("append", path, appended) if appended else None


def _leaves_in(
    holder: dict[Any, Any], path: Path, seen: set[int]
) -> Iterator[tuple[Path, dict[Any, Any]]]:
    seen.add(id(holder))
    for key, value in holder.items():
        if not isinstance(key, str | int | tuple) or str(key).startswith("_elastic"):
            continue
        inner = vars(value) if _is_scripts_object(value) else value
        if id(inner) in seen:
            continue
        if isinstance(value, list):
            seen.add(id(value))
            yield (*path, key), holder
        elif _is_number(value) or _is_array(value):
            yield (*path, key), holder
        elif isinstance(inner, dict) and len(inner) <= _MAX_KEYS and len(path) + 1 < _MAX_DEPTH:
            yield from _leaves_in(inner, (*path, key), seen)


def _adopt_class_defaults(trainer: Trainer) -> None:
    """Gives the instance the counters that start as class attributes, such as `tokens = 0`."""
    for kind in type(trainer).__mro__:
        for name, value in vars(kind).items():
            is_counter = _is_number(value) or isinstance(value, list | dict)
            if is_counter and not name.startswith("__") and getattr(trainer, name) is value:
                vars(trainer).setdefault(name, value)


def _is_scripts_object(value: object) -> bool:
    """Whether it is of a class of the script's own, such as a meter, and not of a library's."""
    if callable(value) or hasattr(type(value), "__getitem__") or not hasattr(value, "__dict__"):
        return False
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return file is not None and "-packages/" not in file and not file.startswith(_STANDARD_LIBRARY)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _is_array(value: object) -> bool:
    if type(value) is torch.Tensor:
        is_dense = value.layout == torch.strided and not value.is_meta
        return is_dense and not value.requires_grad and value.numel() <= _MAX_ELEMENTS
    return isinstance(value, np.ndarray) and value.dtype != object and value.size <= _MAX_ELEMENTS


def _copy_of(value: Any) -> Any:
    """Of a tensor or an array, which may be changed in place. Of anything else it is None."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else None


def _is_plain(value: object) -> bool:
    """Whether it holds only numbers, text and small arrays."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return isinstance(value, int | float | str | np.generic | None) or _is_array(value)


def _packed(value: Any, counters: dict[int, Path]) -> Any:
    """Returns the value as it is sent to other ranks."""

    def pack(leaf: Any) -> Any:
        if id(leaf) in counters and isinstance(leaf, _TracedNumber | torch.Tensor):
            return _CurrentSum(counters[id(leaf)])
        if isinstance(leaf, torch.Tensor):
            return _SentTensor(leaf.to("cpu", copy=True), leaf.device.type != "cpu")
        return leaf.copy() if isinstance(leaf, np.ndarray) else _untraced(leaf)

    return _mapped(value, pack)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    if isinstance(value, dict):
        return {key: _mapped(item, function) for key, item in value.items()}
    return function(value)
