"""Replays on every rank what each micro-batch has counted and logged in the trainer.

TRL's trainers, like many scripts, keep their metrics in attributes: `self.tokens += count`, or
`self.metrics["accuracy"].append(value)`. A rank runs only some of the micro-batches. So we record
how each one changes the attributes, and every rank then makes all the changes, in the order of one
process. The same goes for the script's variables, such as a global list.
"""

import contextlib
import functools
import itertools
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from transformers import Trainer

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.hugging_face.patching import patched
from elastic.frameworks.hugging_face.script_state import meters, tracing
from elastic.frameworks.hugging_face.script_state.positions import Positions, generator_states
from elastic.frameworks.hugging_face.script_state.tracing import (
    VARIABLES,
    Path,
    Start,
    Tape,
    Traced,
)
from elastic.frameworks.hugging_face.script_state.variables import (
    ScriptVariables,
    entries_of,
    is_data,
    is_followed,
)
from elastic.frameworks.hugging_face.validation import refuse
from elastic.runtime.loop.analysis.variable_flow import is_random_generator

# From this depth on only a value that is not data is followed. A larger dict is data at any depth,
# and stays each rank's own.
_DATA_DEPTH = 4
_MAX_KEYS = 1024
# In a path, the last item of a list.
_LAST = ...

# A value's path, and the dict that holds it under the last key.
_Leaf = tuple[Path, MutableMapping[Any, Any]]


@dataclass(frozen=True)
class Change:
    """One thing that a micro-batch has done to the value at `path`, or one call of `log`."""

    # "set" is a value that replaces one which could not be traced, such as None, or is new.
    # "fill" gives other items to the same list.
    kind: Literal["add", "append", "assign", "fill", "set", "log"]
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
    """A tensor's values on the CPU, on their way to the other ranks."""

    values: torch.Tensor
    is_on_device: bool


class _Before:
    """A value as it was before a micro-batch, without the cost of copying a long list."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.length = len(value) if isinstance(value, list | deque) else 0
        self.last_item = value[-1] if self.length else None
        is_copied = isinstance(value, deque) or 0 < self.length <= _MAX_KEYS
        self.copy = list(value) if is_copied else tracing.copy_of(value)

    def appended_to(self, items: list[Any] | deque[Any]) -> list[Any] | None:
        """Returns the new items, or None if anything else has been done."""
        if not self.length:
            return list(items) if items is self.value else None
        if isinstance(items, deque) and len(items) == items.maxlen:
            # It may have dropped its first items.
            new = itertools.takewhile(lambda item: item is not self.last_item, reversed(items))
            return list(new)[::-1]
        if self._has_last_item(items):
            return [items[index] for index in range(self.length, len(items))]
        return None

    def has_replaced_items(self, items: object) -> bool:
        """Returns whether an earlier item has been replaced, as by `counts[label] += 1`."""
        if not (isinstance(items, list) and items is self.value and self.length):
            return False
        if not self._has_last_item(items) or self.copy is items:
            return False
        return any(old is not new for old, new in zip(self.copy[:-1], items, strict=False))

    def _has_last_item(self, items: list[Any] | deque[Any]) -> bool:
        return len(items) >= self.length and items[self.length - 1] is self.last_item

    def trace_last_item(self, tape: Tape, path: Path) -> None:
        """Traces the last item, to see if the list is read, and where its new items begin."""
        self.last_item = tape.trace(self.last_item, Start((*path, _LAST)))
        self.value[-1] = self.last_item

    def untrace_last_item(self) -> None:
        """Puts the plain item back, wherever it is by now."""
        if not isinstance(self.last_item, Traced):
            return
        for index in reversed(range(len(self.value))):
            if self.value[index] is self.last_item:
                self.value[index] = self.last_item.plain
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
        self._set_by_several_ranks: set[Path] = set()
        self._recurrent: set[Path] = set()
        # Of the latter, those that are sums, as in `sums[key] = sums.get(key, 0) + value`.
        self._sums: set[Path] = set()
        # What has changed since the last merge, as it was then. None if it did not exist.
        self._originals: dict[Path, _Before | None] = {}
        if world_size > 1:
            _adopt_class_defaults(trainer)
        self.find_variables()

    def find_variables(self) -> None:
        """Looks for the script's variables. By the start of a training there may be more."""
        self._variables = ScriptVariables(self._trainer)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Changes]:
        """Records the block's changes in the object that it yields."""
        changes = Changes()
        self._variables.find_meters()
        traced = self._tracing(changes) if self._world_size > 1 else contextlib.nullcontext()
        # On one worker too, since the job may grow.
        with (
            meters.marking_updated(self._variables.meters, self._world_size),
            self._refusing_own_generators(),
            traced,
        ):
            yield changes

    @contextlib.contextmanager
    def _refusing_own_generators(self) -> Iterator[None]:
        found = _values_in(self._walk()[1])
        named = {
            _name_of(path): value for path, value in found.items() if is_random_generator(value)
        }
        before = generator_states(named)
        yield
        for name, state in generator_states(named).items():
            if state != before[name]:
                raise refuse(
                    f"a micro-batch that draws from the random generator {name}, since each "
                    "worker would repeat its numbers, and so would a restart",
                    "Use torch's global generator, or make one from state.global_step",
                )

    @contextlib.contextmanager
    def _tracing(self, changes: Changes) -> Iterator[None]:
        tape = Tape()
        logged: list[Change] = []
        log = self._trainer.log

        def log_later(*args: Any, **kwargs: Any) -> None:
            if tracing.is_plain((args, kwargs)):
                logged.append(Change("log", (), tape.use((args, kwargs))))
            else:
                log(*args, **kwargs)

        leaves, containers = self._walk()
        positions = Positions(_values_in(containers))
        before = _trace_leaves(leaves, containers, tape)
        try:
            with patched(self._trainer, log=log_later), _tracing_accesses(containers, tape):
                yield
            self._record(changes, before=before, logged=logged, tape=tape)
        finally:
            tape.close()
            for earlier in before.values():
                earlier.untrace_last_item()
            for path, entries in self._walk()[0]:
                value = entries[path[-1]]
                if isinstance(value, Traced):
                    entries[path[-1]] = value.plain
        for path, _ in positions.moved():
            raise _refuse_advance(path)

    def merge(self, micro_batches: list[Changes]) -> None:
        """Undoes this rank's own changes, and makes those of all micro-batches, in order."""
        # This rank may have had no batch.
        self._variables.find_meters()
        for path, original in self._originals.items():
            self._restore(path, original)
        self._originals = {}
        for changes in micro_batches:
            self._find_recurrences(changes)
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
        self._set_by_several_ranks.update(path for path, ranks in set_by.items() if len(ranks) > 1)
        lost = self._set_by_several_ranks & self._recurrent
        if lost:
            raise _refuse_untraced_start(min(lost, key=repr))

    def _find_recurrences(self, changes: Changes) -> None:
        """Notes the attributes that have been computed from their own earlier value."""
        for change in changes.made:
            if change.path in tracing.paths_in(change.value):
                self._recurrent.add(change.path)
                self._check_reads_are_seen(change.path)
                if tracing.is_sum(change.value, change.path):
                    self._sums.add(change.path)

    def _check_reads_are_seen(self, path: Path) -> None:
        """Refuses a count in a variable or its dict, where `0.01 * calls` cannot be seen."""
        if path[0] != VARIABLES or not _hides_reads(self._container_at(path)):
            return
        if not isinstance(self._entries_at(path).get(path[-1]), torch.Tensor | list | deque):
            raise refuse(
                f"{_name_of(path)}, which micro-batches count in outside the trainer's attributes, "
                "since they run on several workers at the same time",
                "For a schedule, read the trainer's state.global_step. Keep a count for the logs "
                "in an attribute of the trainer, which is added up over the workers",
            )

    # Recording

    def _walk(self) -> tuple[list[_Leaf], dict[Path, object]]:
        """Lists the numbers, small arrays and lists with their dicts, and what they are inside."""
        leaves = []
        containers: dict[Path, object] = {}
        seen = set()

        def visit(container: object, path: Path) -> None:
            entries = entries_of(container)
            if id(entries) in seen or (path and len(entries) > _MAX_KEYS):
                return
            seen.add(id(entries))
            containers[path] = container
            for key, value in entries.items():
                if not isinstance(key, str | int | tuple) or str(key).startswith("_elastic"):
                    continue
                # Only Trainer's loop changes it, and to compare it is to wait for the device.
                if _compat.is_running_loss(self._trainer, value):
                    continue
                if isinstance(value, list | deque):
                    if id(value) not in seen:
                        seen.add(id(value))
                        leaves.append(((*path, key), entries))
                elif tracing.is_number(value) or tracing.is_array(value):
                    leaves.append(((*path, key), entries))
                elif isinstance(value, dict) or is_followed(value):
                    if len(path) + 1 == _DATA_DEPTH and is_data(value, seen):
                        continue
                    visit(value, (*path, key))

        visit(self._trainer, ())
        visit(self._variables, (VARIABLES,))
        return leaves, containers

    def _record(
        self, changes: Changes, *, before: dict[Path, _Before], logged: list[Change], tape: Tape
    ) -> None:
        """Fills `changes` with the differences from `before`, and the calls of `log`."""
        made = []
        for path, entries in self._walk()[0]:
            earlier = before.get(path)
            if earlier and _is_metrics_list(earlier.value, self._container_at(path)):
                change = _change_of_metric(path, self._container_at(path), earlier, tape)
            else:
                change = _change_of(path, entries, before=earlier, tape=tape)
            if change:
                made.append(change)
                self._originals.setdefault(path, earlier)
        tape.close()
        for path in tape.reads & before.keys():
            value = None if path[-1] is _LAST else self._entries_at(path).get(path[-1])
            if isinstance(value, torch.Tensor) and tracing.untraced(value).requires_grad:
                raise refuse(
                    f"a micro-batch that adds a tensor with a gradient to {_name_of(path)}",
                    "Call detach() or item() on it first",
                )

        # Makes the formulas fit to be sent, and notes the values that they began with.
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
            args, kwargs = tracing.map_leaves((operation.args, operation.kwargs), pack)
            return tracing.Operation(operation.namespace, operation.name, args, kwargs)

        for change in (*made, *logged):
            changes.made.append(
                Change(change.kind, change.path, tracing.map_leaves(change.value, pack))
            )
        lists = {path[:-1] for path in (*tape.reads, *changes.starts) if path[-1:] == (_LAST,)}
        changes.reads = tape.reads | lists

    # Merging

    def _restore(self, path: Path, original: _Before | None) -> None:
        entries = self._entries_at(path)
        key = path[-1]
        if original is None:
            entries.pop(key, None)
            return
        entries[key] = original.value
        if isinstance(original.value, list):
            del original.value[original.length :]
            if original.copy is not original.value:
                original.value[:] = original.copy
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
                return self._entries_at(path)[path[-1]]
        return self._unpacked(own)

    def _only_moves(self, change: Change, value: Any) -> bool:
        """Returns whether it keeps the values, as `self.x = self.x.to(device)` does."""
        if change.kind != "assign" or not isinstance(value, torch.Tensor):
            return False
        current = self._entries_at(change.path).get(change.path[-1])
        return isinstance(current, torch.Tensor) and torch.equal(current.to(value), value)

    def _apply(self, change: Change, value: Any) -> None:
        if change.kind == "log":
            args, kwargs = value
            self._trainer.log(*args, **kwargs)
            return
        self.has_merged = True
        meters.mark_whole(self._container_at(change.path))
        entries = self._entries_at(change.path)
        key = change.path[-1]
        if change.kind == "append":
            entries.setdefault(key, []).extend(value)
        elif change.kind == "add" or (change.kind == "set" and change.path in self._sums):
            entries[key] = entries.get(key, 0) + value
        elif change.kind == "fill":
            entries[key].clear()
            entries[key].extend(value)
        elif isinstance(entries.get(key), deque):
            entries[key] = deque(value, entries[key].maxlen)
        else:
            entries[key] = value

    def _unpacked(self, value: Any) -> Any:
        if isinstance(value, _SentTensor):
            device = self._trainer.args.device if value.is_on_device else "cpu"
            return value.values.to(device)
        return value

    def _entries_at(self, path: Path) -> MutableMapping[Any, Any]:
        return entries_of(self._container_at(path))

    def _container_at(self, path: Path) -> object:
        """Returns what holds the value. It makes the dicts on the way, which a rank may lack."""
        is_variable = path[0] == VARIABLES
        container: object = self._variables if is_variable else self._trainer
        for key in path[1:-1] if is_variable else path[:-1]:
            entries = entries_of(container)
            try:
                container = entries[key]
            except KeyError:
                container = {}
                entries[key] = container
        return container


def _values_in(containers: dict[Path, object]) -> dict[Path, Any]:
    """Returns what they hold, less the objects whose own attributes are traced."""
    return {
        (*path, key): value
        for path, container in containers.items()
        for key, value in entries_of(container).items()
        if not is_followed(value)
    }


def _trace_leaves(
    leaves: list[_Leaf], containers: dict[Path, object], tape: Tape
) -> dict[Path, _Before]:
    """Puts a traced stand-in in place of each leaf, and returns the leaves as they were."""
    before = {}
    for path, entries in leaves:
        earlier = _Before(entries[path[-1]])
        before[path] = earlier
        entries[path[-1]] = tape.trace(earlier.value, Start(path))
        # Nothing shows a use of an array in a dict.
        if isinstance(earlier.value, np.ndarray) and _hides_reads(containers[path[:-1]]):
            tape.reads.add(path)
        if _is_metrics_list(earlier.value, containers[path[:-1]]):
            entries[path[-1]] = list(earlier.value)
        elif earlier.length:
            before[*path, _LAST] = _Before(earlier.last_item)
            earlier.trace_last_item(tape, path)
    return before


def _hides_reads(container: object) -> bool:
    """Returns whether we cannot watch its reads, as we can an object of the script's class."""
    return isinstance(container, dict | ScriptVariables | SimpleNamespace)


def _change_of(
    path: Path, entries: MutableMapping[Any, Any], *, before: _Before | None, tape: Tape
) -> Change | None:
    """Returns what the micro-batch has done to one leaf, or None."""
    value = entries[path[-1]]
    if isinstance(value, list | deque):
        return _change_of_items(path, value, before=before, tape=tape)
    formula = tape.use(value)
    is_untouched = isinstance(formula, Start) and formula.path == path and before is not None
    if isinstance(formula, tracing.Formula) and not is_untouched:
        return Change("assign", path, formula)
    value = tracing.untraced(value)
    if before is None:
        return Change("add" if isinstance(entries, Counter) else "set", path, formula)
    if value is not before.value:
        # Python's floats take an int as it is, so `0.9 * 0` leaves no trace.
        is_untraced = isinstance(before.value, int) and isinstance(value, float)
        return Change("set" if is_untraced else "assign", path, formula)
    if not tracing.is_array(value) or ((value == before.copy) | (value != value)).all():
        return None
    # It has been changed in place where tracing does not follow, as by NumPy.
    tape.reads.add(path)
    return Change("assign", path, tracing.copy_of(value))


def _is_metrics_list(value: object, container: object) -> bool:
    """Returns whether it is a list of torchmetrics', whose `forward` clears and rebuilds it."""
    return isinstance(value, list) and meters.is_torchmetric(container)


def _change_of_metric(path: Path, metric: Any, before: _Before, tape: Tape) -> Change | None:
    items = vars(metric)[path[-1]]
    was_reset = not isinstance(metric.update_count, Traced)
    if was_reset and path[-1] in metric.metric_state:
        return Change("assign", path, tape.use(items))
    if len(items) <= before.length:
        return None
    return Change("append", path, tape.use(items[before.length :]))


def _change_of_items(
    path: Path, items: list[Any] | deque[Any], *, before: _Before | None, tape: Tape
) -> Change | None:
    kind: Literal["append", "assign", "fill"]
    new = None if before is None else before.appended_to(items)
    if before is None:
        # As in `metrics["tokens"] = [self.tokens]`.
        is_assigned = len(items) == 1 and _is_copy_of_attribute(items[0])
        kind = "assign" if is_assigned else "append"
    elif before.has_replaced_items(items):
        tape.reads.add(path)
        kind = "fill"
        new = None
    elif new is None:
        kind = "fill" if items is before.value else "assign"
    elif new:
        kind = "append"
    else:
        return None
    recorded = new or list(items)
    return Change(kind, path, tape.use(recorded)) if tracing.is_plain(recorded) else None


def _is_copy_of_attribute(value: object) -> bool:
    return isinstance(value, Traced) and tracing.is_fetch(value.formula)


@contextlib.contextmanager
def _tracing_accesses(containers: dict[Path, object], tape: Tape) -> Iterator[None]:
    """Has the tape see reads of attributes, new keys of defaultdicts, and `max` and `min`."""
    objects = {path: owner for path, owner in containers.items() if not _hides_reads(owner)}
    paths = {id(owner): path for path, owner in objects.items()}
    kinds: set[Any] = set(map(type, objects.values()))
    builtins = {name: tracing.traced_builtin(name) for name in ("max", "min")}

    def get_attribute(instance: object, name: str) -> Any:
        value = object.__getattribute__(instance, name)
        if isinstance(value, np.ndarray) and id(instance) in paths:
            tape.reads.add((*paths[id(instance)], name))
        return tape.fetch(value) if isinstance(value, Traced) and value.tape is tape else value

    with contextlib.ExitStack() as stack:
        for kind in kinds:
            if kind.__getattribute__ is object.__getattribute__:
                kind.__getattribute__ = get_attribute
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
def _tracing_defaults(entries: defaultdict[Any, Any], path: Path, tape: Tape) -> Iterator[None]:
    """Traces the values that a defaultdict makes for new keys."""
    factory: Any = entries.default_factory
    # A factory is not told its key, which is the next to be added.
    starts: dict[int, Start] = {}

    def traced_default() -> Any:
        start = Start(path)
        starts[len(entries)] = start
        return tape.trace(factory(), start)

    entries.default_factory = traced_default
    try:
        yield
    finally:
        entries.default_factory = factory
        for index, key in enumerate(entries):
            if index in starts:
                starts[index].path = (*path, key)


def _adopt_class_defaults(trainer: Trainer) -> None:
    """Gives the instance the counters that start as class attributes, such as `tokens = 0`."""
    for kind in type(trainer).__mro__:
        for name, value in vars(kind).items():
            is_counter = tracing.is_number(value) or isinstance(value, list | dict)
            if is_counter and not name.startswith("__") and getattr(trainer, name) is value:
                vars(trainer).setdefault(name, value)


def _name_of(path: Path) -> str:
    name, *keys = path[1:] if path[0] == VARIABLES else (f"self.{path[0]}", *path[1:])
    return str(name) + "".join(f"[{key!r}]" for key in keys)


def _refuse_read(path: Path) -> TrainingError:
    return refuse(
        f"a micro-batch that reads {_name_of(path)} after another worker's has changed it, since "
        "they run at the same time",
        "Only arithmetic, max() and min() whose result is kept in an attribute or logged can be "
        "worked out afterwards, on numbers and tensors, and not on NumPy arrays or a list's items. "
        "Have each micro-batch append its value to a list, and use the list in log() or in a "
        "callback's on_step_end. For a schedule, read self.state.global_step",
    )


def _refuse_advance(path: Path) -> TrainingError:
    return refuse(
        f"a micro-batch that advances {_name_of(path)}, since each worker would have its own",
        "Put extra data in the train_dataset's samples, or choose it by state.global_step. Keep a "
        "count as a number in an attribute of the trainer, and set a shared value in a callback",
    )


def _refuse_untraced_start(path: Path) -> TrainingError:
    return refuse(
        f"{_name_of(path)}, which each micro-batch works out from the one before, and which had "
        "no number to begin with",
        "Give it one in __init__, such as 0.0, or keep it in a defaultdict(float)",
    )
