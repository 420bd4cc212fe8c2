"""Reads the settings of Paddle's optimizers and schedulers, and applies edits to them on resume.

Paddle saves only the rate and a scheduler's position. The settings are put back from the record,
or a restart would undo what the loop has set, and a resize change what goes by the job's size.
"""

import copy
import weakref
from collections.abc import Container, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from paddle import nn, regularizer
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau

from elastic.checkpoint.state import values
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.optim import accumulators
from elastic.runtime.optim.sharded import ShardedOptimizerBase
from elastic.runtime.recovery.state.settings import (
    Edit,
    Option,
    Settings,
    Tunable,
    sample_functions,
)

# Beside what its `state_dict` has, the attributes of a scheduler that are no settings.
_NOT_SETTINGS = ("keys", "verbose", "T_cur", "T_i")
_RATE = "learning_rate"
_NUMBERS = (int, float, np.number)
_RULES = (
    *(nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue),
    *(regularizer.L1Decay, regularizer.L2Decay),
)


def tunables_in(objects: dict[str, object]) -> Iterator[tuple[str, Tunable]]:
    """Yields the optimizers by name, and then each scheduler once."""
    schedulers: dict[int, tuple[str, LRScheduler]] = {}
    for name, value in objects.items():
        if isinstance(value, LRScheduler):
            schedulers.setdefault(id(value), (name, value))
        for number, optimizer in enumerate(_optimizers_in(value)):
            if optimizer is None:
                continue
            own_name = f"{name}/{number}" if number else name
            rate = _compat.learning_rate(optimizer)
            if isinstance(rate, LRScheduler):
                schedulers.setdefault(id(rate), (f"{own_name}/learning_rate", rate))
            yield own_name, _OptimizerSettings(optimizer)
    for name, scheduler in schedulers.values():
        yield name, _SchedulerSettings(scheduler)


def attachments_of(value: object) -> list[object]:
    """Returns each optimizer's scheduler, and the classes of its clip and its regularizer."""
    found: list[object] = []
    for optimizer in filter(None, _optimizers_in(value)):
        rate = _compat.learning_rate(optimizer)
        found.append(rate if isinstance(rate, LRScheduler) else None)
        found += type(_compat.default_clip(optimizer)), type(vars(optimizer).get("regularization"))
    return found


def _optimizers_in(value: object) -> list[Any]:
    given = vars(value)["optimizers"] if isinstance(value, ShardedOptimizerBase) else [value]
    return list(map(accumulators.innermost, given))


class _OptimizerSettings:
    """Implements `Tunable` for an optimizer's options, and for its rate if that is a number."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    @property
    def target(self) -> Any:
        return self._optimizer()

    def read(self) -> Settings:
        rate = _compat.learning_rate(self.target) if self.target is not None else None
        return self.unsaved() | ({_RATE: rate} if isinstance(rate, float) else {})

    def unsaved(self) -> Settings:
        return {name: table[key] for name, table, key in self._options()}

    def resume(self, in_force: Settings, edits: Mapping[str, Edit]) -> Settings:
        for name, table, key in self._options():
            # A group that has no value of its own goes on following the default.
            if name in in_force and table[key] != in_force[name]:
                table[key] = in_force[name]
        rate = self.read().get(_RATE)
        if rate is not None and _RATE in edits:
            self.target.set_lr(edits[_RATE].scaled(rate))
        return in_force

    def _options(self) -> list[Option]:
        if self.target is None:
            return []
        options: list[Option] = []
        for number, (table, keys) in enumerate(_compat.option_tables(self.target)):
            options += _options_in(table, f"{number - 1}/" if number else "", keys=keys)
        return options


def options_of(value: Any) -> Iterator[Option]:
    """Yields a parameter's rate factor and decay, or the clips of a `ShardedOptimizer`."""
    if isinstance(value, ShardedOptimizerBase):
        clips = enumerate(vars(value).get("_group_clips", ()))
        yield from _options_in({f"grad_clip {number}": clip for number, clip in clips}, "")
        return
    yield from _options_in(getattr(value, "optimize_attr", None) or {}, "")
    if isinstance(decay := getattr(value, "regularizer", None), _RULES):
        yield from _options_in(vars(decay), "regularizer/")


def _options_in(
    table: MutableMapping[str, Any], prefix: str, *, keys: Container[str] | None = None
) -> Iterator[Option]:
    """Yields its numbers, and those of a clip or a regularizer in it."""
    for key, value in table.items():
        name = prefix + key.lstrip("_")
        if keys is not None and key not in keys:
            continue
        if isinstance(value, _NUMBERS) and not isinstance(value, bool):
            yield name, table, key
        elif isinstance(value, _RULES):
            yield from _options_in(vars(value), f"{name}/")


class _SchedulerSettings:
    """Implements `Tunable` for a scheduler and those nested in it."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = weakref.ref(scheduler)
        self._factors = sample_functions(
            vars(part).get("lr_lambda") for _, part in _nested(scheduler)
        )

    @property
    def target(self) -> Any:
        return self._scheduler()

    def read(self) -> Settings:
        return self._factors | self.unsaved()

    def unsaved(self) -> Settings:
        settings = {}
        for prefix, scheduler in _nested(self.target):
            position = scheduler.state_dict()
            for key, value in vars(scheduler).items():
                if key not in position and key not in _NOT_SETTINGS and values.is_plain(value):
                    settings[prefix + key] = copy.deepcopy(value)
        return settings

    def resume(self, in_force: Settings, edits: Mapping[str, Edit]) -> Settings:
        for prefix, scheduler in _nested(self.target):
            own = vars(scheduler)
            own.update({key: in_force[prefix + key] for key in own if prefix + key in in_force})
        scheduler = self.target
        if isinstance(scheduler, ReduceOnPlateau):
            if "base_lr" in edits:
                scheduler.last_lr = edits["base_lr"].scaled(scheduler.last_lr)
        elif edits and scheduler is not None:
            _replay(scheduler)
        return in_force


def _nested(scheduler: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the scheduler, and any that follows its warm-up, each with its prefix."""
    if scheduler is not None:
        yield prefix, scheduler
        for key, value in vars(scheduler).items():
            if isinstance(value, LRScheduler):
                yield from _nested(value, f"{prefix}{key}/")


def _replay(scheduler: Any) -> None:
    """Steps from the start to the position, since some compute each rate from the one before."""
    position = scheduler.last_epoch
    for _, part in _nested(scheduler):
        part.last_epoch = -1
        part.last_lr = part.base_lr
        if hasattr(part, "T_0"):
            part.T_cur = -1
            part.T_i = part.T_0
        part.step()
    for _ in range(position):
        scheduler.step()
