"""What a subclass of `Trainer` counts and logs for each micro-batch, brought together on all ranks.

TRL's trainers, like many scripts, keep their metrics in attributes: `self.tokens += count`, or
`self.metrics["accuracy"].append(value)`. A rank runs only some of the micro-batches. So we record
how each one changes the attributes, and every rank then makes all the changes, in the order of one
process.
"""

import contextlib
import functools
import itertools
import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from transformers import Trainer

from elastic.frameworks.hugging_face import tracing
from elastic.frameworks.hugging_face.patching import patched
from elastic.frameworks.hugging_face.tracing import Path, Start, Tape, Traced
from elastic.frameworks.hugging_face.validation import refuse
from elastic.runtime.errors import TrainingError

# What is deeper or larger is taken for data or a cache, which stays each rank's own.
_MAX_DEPTH = 4
_MAX_KEYS = 1024
# In a path, the last item of a list.
_LAST = ...
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


@dataclass(frozen=True)
class Change:
    # "set" is a value that replaces one which could not be traced, such as None, or is new.
    kind: Literal["add", "append", "assign", "set", "log"]
    path: Path
    # It may hold formulas.
    value: Any


@dataclass
class Changes:
    """What one micro-batch has done to the attributes. It can be pickled."""

    made: list[Change] = field(default_factory=list)
    # The values that the formulas began with on this rank.
    starts: dict[Path, Any] = field(default_factory=dict)
    # The attributes that it has used in a way that no formula holds.
    reads: set[Path] = field(default_factory=set)


@dataclass(frozen=True)
class _SentTensor:
    values: torch.Tensor
    is_on_device: bool


class _Before:
    """A value as it was before a micro-batch, without the cost of copying a list."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.length = len(value) if isinstance(value, list | deque) else 0
        self.last_item = value[-1] if self.length else None
        self.copy = list(value) if isinstance(value, deque) else tracing.copy_of(value)

    def appended_to(self, items: list[Any] | deque[Any]) -> list[Any] | None:
        """Returns the new items, or None if anything else has been done."""
        if not self.length:
            return list(items) if items is self.value else None
        if isinstance(items, deque) and len(items) == items.maxlen:
            # It may have dropped its first items.
            new = itertools.takewhile(lambda item: item is not self.last_item, reversed(items))
            return list(new)[::-1]
        if len(items) >= self.length and items[self.length - 1] is self.last_item:
            return [items[at] for at in range(self.length, len(items))]
        return None

    def trace_last_item(self, tape: Tape, path: Path) -> None:
        """Shows whether the list is read, as by `sum`, and where its new items begin."""
        self.last_item = self.value[-1] = tape.trace(self.last_item, Start((*path, _LAST)))

    def untrace_last_item(self) -> None:
        if not isinstance(self.last_item, Traced):
            return
        for at in reversed(range(len(self.value))):
            if self.value[at] is self.last_item:
                self.value[at] = self.last_item.plain
                return


class Counters:
    """Records the changes of this rank's micro-batches, and merges them with the other ranks'."""

    def __init__(self, trainer: Trainer, world_size: int) -> None:
        self._trainer = trainer
        self._world_size = world_size
        # Whether any attribute holds what all ranks have counted.
        self.has_merged = False
        # Attributes that several ranks have set with no value to begin from, and those that have
        # been worked out from their own earlier value. One that is both has lost a rank's part.
        self._set_apart: set[Path] = set()
        self._recurrent: set[Path] = set()
        # Of the latter, those that are sums, as in `sums[key] = sums.get(key, 0) + value`.
        self._sums: set[Path] = set()
        # What has changed since the last merge, as it was then. None if it did not exist.
        self._originals: dict[Path, _Before | None] = {}
        if world_size > 1:
            _adopt_class_defaults(trainer)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Changes]:
        """Yields what has the block's changes once it ends."""
        changes = Changes()
        if self._world_size == 1:
            yield changes
            return
        tape = Tape()
        logged: list[Change] = []
        log = self._trainer.log

        def log_later(*args: Any, **kwargs: Any) -> None:
            if tracing.is_plain((args, kwargs)):
                logged.append(Change("log", (), tape.use((args, kwargs))))
            else:
                log(*args, **kwargs)

        before = {}
        leaves, containers = self._walk()
        for path, holder in leaves:
            before[path] = earlier = _Before(holder[path[-1]])
            holder[path[-1]] = tape.trace(earlier.value, Start(path))
            if earlier.length:
                before[*path, _LAST] = _Before(earlier.last_item)
                earlier.trace_last_item(tape, path)
        try:
            with patched(self._trainer, log=log_later), _tracing_accesses(containers, tape):
                yield changes
            self._record(changes, before=before, logged=logged, tape=tape)
        finally:
            tape.close()
            for earlier in before.values():
                earlier.untrace_last_item()
            for path, holder in self._walk()[0]:
                if isinstance(value := holder[path[-1]], Traced):
                    holder[path[-1]] = value.plain

    def merge(self, micro_batches: list[Changes]) -> None:
        """Takes back this rank's own changes, and makes those of all, which were dealt in turn."""
        for path, original in self._originals.items():
            self._restore(path, original)
        self._originals = {}
        for change in itertools.chain.from_iterable(changes.made for changes in micro_batches):
            if change.path in tracing.paths_in(change.value):
                self._recurrent.add(change.path)
                if tracing.is_sum(change.value, change.path):
                    self._sums.add(change.path)
        changed_by = defaultdict[Path, set[int]](set)
        set_by = defaultdict[Path, set[int]](set)
        for number, changes in enumerate(micro_batches):
            rank = number % self._world_size
            for path in sorted(changes.reads & changed_by.keys(), key=repr):
                if changed_by[path] != {rank}:
                    raise _refuse_read(path)
            start_of = functools.partial(self._start_of, changes, changed_by)
            values = [change.value for change in changes.made]
            values = tracing.evaluate(values, start_of, self._unpacked)
            for change, value in zip(changes.made, values, strict=True):
                if not self._only_moves(change, value):
                    changed_by[change.path].add(rank)
                self._apply(change, value)
                if change.kind == "set" and change.path not in self._sums:
                    set_by[change.path].add(rank)
        self._set_apart.update(path for path, ranks in set_by.items() if len(ranks) > 1)
        if lost := self._set_apart & self._recurrent:
            raise _refuse_untraced_start(min(lost, key=repr))

    # Recording

    def _walk(self) -> tuple[list[tuple[Path, dict[Any, Any]]], dict[Path, object]]:
        """Lists the numbers, small arrays and lists with their dicts, and what they are inside."""
        leaves = []
        containers: dict[Path, object] = {}
        seen = set()

        def visit(container: object, path: Path) -> None:
            holder = container if isinstance(container, dict) else vars(container)
            if id(holder) in seen or (path and len(holder) > _MAX_KEYS):
                return
            seen.add(id(holder))
            containers[path] = container
            for key, value in holder.items():
                if not isinstance(key, str | int | tuple) or str(key).startswith("_elastic"):
                    continue
                if isinstance(value, list | deque):
                    if id(value) not in seen:
                        seen.add(id(value))
                        leaves.append(((*path, key), holder))
                elif tracing.is_number(value) or tracing.is_array(value):
                    leaves.append(((*path, key), holder))
                elif len(path) + 1 < _MAX_DEPTH and (
                    isinstance(value, dict) or is_scripts_object(value)
                ):
                    visit(value, (*path, key))

        visit(self._trainer, ())
        return leaves, containers

    def _record(
        self, changes: Changes, *, before: dict[Path, _Before], logged: list[Change], tape: Tape
    ) -> None:
        made = []
        for path, holder in self._walk()[0]:
            if change := _change_of(path, holder, before.get(path), tape):
                made.append(change)
                self._originals.setdefault(path, before.get(path))
        tape.close()

        def pack(leaf: Any) -> Any:
            if isinstance(leaf, tracing.Operation):
                return pack_operation(leaf)
            if isinstance(leaf, Start):
                # With no earlier value, it is the default of a defaultdict.
                earlier = before.get(leaf.path)
                changes.starts[leaf.path] = pack(earlier.copy) if earlier else None
            if isinstance(leaf, torch.Tensor):
                return _SentTensor(leaf.to("cpu", copy=True), leaf.device.type != "cpu")
            return leaf

        @functools.cache
        def pack_operation(operation: tracing.Operation) -> tracing.Operation:
            args, kwargs = tracing.mapped((operation.args, operation.kwargs), pack)
            return tracing.Operation(operation.namespace, operation.name, args, kwargs)

        for change in (*made, *logged):
            changes.made.append(
                Change(change.kind, change.path, tracing.mapped(change.value, pack))
            )
        lists = {path[:-1] for path in (*tape.reads, *changes.starts) if path[-1:] == (_LAST,)}
        changes.reads = tape.reads | lists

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
        elif isinstance(original.value, deque):
            original.value.clear()
            original.value.extend(original.copy)
        elif tracing.is_array(original.value):
            original.value[...] = original.copy

    def _start_of(self, changes: Changes, changed_by: dict[Path, set[int]], path: Path) -> Any:
        """Returns the value with which one process would have begun the micro-batch."""
        own = changes.starts[path]
        if path in changed_by or own is None:
            # A `log` in between may have removed the key.
            with contextlib.suppress(KeyError):
                return self._holder_of(path)[path[-1]]
        return self._unpacked(own)

    def _only_moves(self, change: Change, value: Any) -> bool:
        """Whether it is like `self.weights = self.weights.to(device)`, which keeps the values."""
        if change.kind != "assign" or not isinstance(value, torch.Tensor):
            return False
        current = self._holder_of(change.path).get(change.path[-1])
        return isinstance(current, torch.Tensor) and torch.equal(current.to(value), value)

    def _apply(self, change: Change, value: Any) -> None:
        if change.kind == "log":
            args, kwargs = value
            self._trainer.log(*args, **kwargs)
            return
        self.has_merged = True
        holder = self._holder_of(change.path)
        key = change.path[-1]
        if change.kind == "append":
            holder.setdefault(key, []).extend(value)
        elif change.kind == "add" or (change.kind == "set" and change.path in self._sums):
            holder[key] = holder.get(key, 0) + value
        elif isinstance(holder.get(key), deque):
            holder[key] = deque(value, holder[key].maxlen)
        else:
            holder[key] = value

    def _unpacked(self, value: Any) -> Any:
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


def _change_of(
    path: Path, holder: dict[Any, Any], before: _Before | None, tape: Tape
) -> Change | None:
    value = holder[path[-1]]
    if isinstance(value, list | deque):
        return _change_of_items(path, value, before, tape)
    formula = tape.use(value)
    is_untouched = isinstance(formula, Start) and formula.path == path and before is not None
    if isinstance(formula, tracing.Formula) and not is_untouched:
        return Change("assign", path, formula)
    value = tracing.untraced(value)
    if before is None:
        return Change("add" if isinstance(holder, Counter) else "set", path, formula)
    if value is not before.value:
        if isinstance(value, np.ndarray) and path in tape.fetched:
            tape.reads.add(path)
        # Python's floats take an int as it is, so `0.9 * 0` leaves no trace.
        is_untraced = isinstance(before.value, int) and isinstance(value, float)
        return Change("set" if is_untraced else "assign", path, formula)
    if not tracing.is_array(value) or ((value == before.copy) | (value != value)).all():
        return None
    # It has been changed in place where tracing does not follow, as by NumPy.
    if value.dtype in (torch.bool, np.bool_):
        return Change("assign", path, tracing.copy_of(value))
    return Change("add", path, value - before.copy)


def _change_of_items(
    path: Path, items: list[Any] | deque[Any], before: _Before | None, tape: Tape
) -> Change | None:
    kind: Literal["append", "assign"] = "append"
    if before is None:
        new = list(items)
        # As in `metrics["tokens"] = [self.tokens]`.
        if len(new) == 1 and _is_copy_of_attribute(new[0]):
            kind = "assign"
    elif (appended := before.appended_to(items)) is None:
        kind = "assign"
        new = list(items)
    elif appended:
        new = appended
    else:
        return None
    return Change(kind, path, tape.use(new)) if tracing.is_plain(new) else None


def _is_copy_of_attribute(value: object) -> bool:
    return isinstance(value, Traced) and tracing.is_fetch(value.formula)


@contextlib.contextmanager
def _tracing_accesses(containers: dict[Path, object], tape: Tape) -> Iterator[None]:
    """Has the tape see reads of attributes, new keys of defaultdicts, and `max` and `min`."""
    objects = {id(it): path for path, it in containers.items() if not isinstance(it, dict)}
    kinds = {type(it) for it in containers.values() if not isinstance(it, dict)}
    builtins = {name: tracing.traced_builtin(name) for name in ("max", "min")}

    def get_attribute(instance: object, name: str) -> Any:
        value = object.__getattribute__(instance, name)
        if isinstance(value, np.ndarray) and id(instance) in objects:
            tape.fetched.add((*objects[id(instance)], name))
        return tape.fetch(value) if isinstance(value, Traced) and value.tape is tape else value

    with contextlib.ExitStack() as stack:
        for kind in kinds:
            if kind.__getattribute__ is object.__getattribute__:
                kind.__getattribute__ = get_attribute  # type: ignore[method-assign]
                stack.callback(delattr, kind, "__getattribute__")
        bases = itertools.chain.from_iterable(kind.__mro__ for kind in kinds)
        for module in {sys.modules.get(base.__module__) for base in bases}:
            is_ours = getattr(module, "__name__", "").startswith(("elastic.", "transformers."))
            if module and not is_ours and builtins.keys().isdisjoint(vars(module)):
                stack.enter_context(patched(module, **builtins))
        for path, container in containers.items():
            if isinstance(container, defaultdict) and container.default_factory in (int, float):
                stack.enter_context(_tracing_defaults(container, path, tape))
        yield


@contextlib.contextmanager
def _tracing_defaults(holder: defaultdict[Any, Any], path: Path, tape: Tape) -> Iterator[None]:
    factory: Any = holder.default_factory
    # A factory is not told its key, which is the next to be added.
    starts: dict[int, Start] = {}

    def traced_default() -> Any:
        start = starts[len(holder)] = Start(path)
        return tape.trace(factory(), start)

    holder.default_factory = traced_default
    try:
        yield
    finally:
        holder.default_factory = factory
        for place, key in enumerate(holder):
            if place in starts:
                starts[place].path = (*path, key)


def _adopt_class_defaults(trainer: Trainer) -> None:
    """Gives the instance the counters that start as class attributes, such as `tokens = 0`."""
    for kind in type(trainer).__mro__:
        for name, value in vars(kind).items():
            is_counter = tracing.is_number(value) or isinstance(value, list | dict)
            if is_counter and not name.startswith("__") and getattr(trainer, name) is value:
                vars(trainer).setdefault(name, value)


def is_scripts_object(value: object) -> bool:
    """Whether it is of a class of the script's own, such as a meter, and not of a library's."""
    if callable(value) or hasattr(type(value), "__getitem__") or not hasattr(value, "__dict__"):
        return False
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_library = file is None or "-packages/" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_library and not type(value).__module__.startswith("elastic.")


def _name_of(path: Path) -> str:
    return f"self.{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


def _refuse_read(path: Path) -> TrainingError:
    return refuse(
        f"a micro-batch that reads {_name_of(path)} after another worker's has changed it, since "
        "they run at the same time",
        "Only arithmetic, max() and min() whose result is kept in an attribute or logged can be "
        "worked out afterwards. Have each micro-batch append its value to a list, and use the "
        "list in log() or in a callback's on_step_end. For a schedule, read self.state.global_step",
    )


def _refuse_untraced_start(path: Path) -> TrainingError:
    return refuse(
        f"{_name_of(path)}, which each micro-batch works out from the one before, and which had "
        "no number to begin with",
        "Give it one in __init__, such as 0.0, or keep it in a defaultdict(float)",
    )
