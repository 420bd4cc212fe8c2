"""Reads the learning rates of Paddle's optimizers, and applies edits to them on resume.

Paddle saves only a scheduler's position. Its settings are put back from the record, or a script
that scales its rate by the job's size would change it at a resize.
"""

import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau

from elastic.checkpoint.state import values
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.optim import accumulators
from elastic.runtime.optim.sharded import ShardedOptimizerBase
from elastic.runtime.recovery.state.settings import Edit, Settings, Tunable, sample_functions

# Beside what its `state_dict` has, the attributes of a scheduler that are no settings.
_NOT_SETTINGS = ("keys", "verbose", "T_cur", "T_i")


def tunables_in(objects: dict[str, object]) -> Iterator[tuple[str, Tunable]]:
    """Yields the optimizers with a fixed rate by name, and then each scheduler once."""
    schedulers: dict[int, tuple[str, LRScheduler]] = {}
    for name, value in objects.items():
        if isinstance(value, LRScheduler):
            schedulers.setdefault(id(value), (name, value))
        given = vars(value)["optimizers"] if isinstance(value, ShardedOptimizerBase) else [value]
        for number, optimizer in enumerate(map(accumulators.innermost, given)):
            if optimizer is None:
                continue
            own_name = f"{name}/{number}" if number else name
            rate = _compat.learning_rate(optimizer)
            if isinstance(rate, LRScheduler):
                schedulers.setdefault(id(rate), (f"{own_name}/learning_rate", rate))
            else:
                yield own_name, _FixedRate(optimizer)
    for name, scheduler in schedulers.values():
        yield name, _SchedulerSettings(scheduler)


class _FixedRate:
    """Implements `Tunable` for an optimizer with no scheduler."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    @property
    def target(self) -> Any:
        return self._optimizer()

    def read(self) -> Settings:
        rate = _compat.learning_rate(self.target) if self.target is not None else None
        return {"learning_rate": rate} if isinstance(rate, float) else {}

    def resume(self, in_force: Settings, edits: Mapping[str, Edit]) -> Settings:
        for name, rate in self.read().items():
            if name in edits:
                self.target.set_lr(edits[name].scaled(rate))
        return in_force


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
        settings = dict(self._factors)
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
