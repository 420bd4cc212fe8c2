"""Reads the settings of torch's optimizers and schedulers, and applies edits to them on resume."""

import copy
import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn, optim
from torch.optim.lr_scheduler import LRScheduler

from elastic.checkpoint.state import values
from elastic.checkpoint.state.optimizer import Group
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.optim.state import LOCAL_OPTIONS
from elastic.runtime.recovery.state.settings import Edit, Settings, Tunable, sample_functions

# What a scheduler's state has besides its settings.
_POSITION = {
    *("last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"),
    *_compat.SCHEDULER_POSITION,
}
_RATES = ("lr", "initial_lr")


def tunables_in(objects: dict[str, object]) -> Iterator[tuple[str, Tunable]]:
    """Yields the optimizers among the objects by name, and then their schedulers."""
    schedulers: dict[str, Any] = {}
    for name, value in objects.items():
        if isinstance(value, optim.Optimizer):
            yield name, _OptimizerSettings(value)
        elif not isinstance(value, nn.Module | Tensor) and hasattr(value, "state_dict"):
            # Accelerate wraps it.
            scheduler = getattr(value, "scheduler", value)
            if isinstance(getattr(scheduler, "optimizer", None), optim.Optimizer):
                schedulers[name] = scheduler
    uses = Counter(id(scheduler.optimizer) for scheduler in schedulers.values())
    for name, scheduler in schedulers.items():
        if isinstance(scheduler, LRScheduler) or _is_named_scheduler(scheduler):
            yield name, _SchedulerSettings(scheduler, is_alone=uses[id(scheduler.optimizer)] == 1)


def functions_of(value: object) -> list[list[object]]:
    """Returns the `lr_lambdas` of a scheduler, and of those nested in it."""
    if not isinstance(value, LRScheduler):
        return []
    found = [vars(value)["lr_lambdas"]] if "lr_lambdas" in vars(value) else []
    for parts in vars(value).values():
        if isinstance(parts, list | tuple):
            found += [functions for part in parts for functions in functions_of(part)]
    return found


class _OptimizerSettings:
    """Implements `Tunable` for the options of an optimizer's parameter groups."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    @property
    def target(self) -> optim.Optimizer | None:
        return self._optimizer()

    def read(self) -> Settings:
        settings: Settings = {}
        for number, group in enumerate(self._groups):
            # A scheduler changes `lr` as it goes, and keeps what the script set in `initial_lr`.
            own = group | {"lr": group["initial_lr"]} if "initial_lr" in group else group
            for key, value in own.items():
                if key not in (*LOCAL_OPTIONS, "initial_lr"):
                    settings |= _flatten(f"{number}/{key}", value)
        return settings

    def unsaved(self) -> Settings:
        return {}

    def resume(self, in_force: Settings, edits: Mapping[str, Edit]) -> Settings:
        for number, group in enumerate(self._groups):
            for key in list(group):
                edit = edits.get(f"{number}/{key}")
                if not edit:
                    continue
                _assign(group, key, edit.scaled(float(group[key])) if key == "lr" else edit.new)
                if key == "lr" and "initial_lr" in group:
                    _assign(group, "initial_lr", edit.new)
        return in_force

    @property
    def _groups(self) -> list[Group]:
        return self.target.param_groups if self.target else []


class _SchedulerSettings:
    """Implements `Tunable`. An edit replays the schedule, if `step` needs no arguments."""

    def __init__(self, scheduler: Any, *, is_alone: bool) -> None:
        self._scheduler = weakref.ref(scheduler)
        self._factors = sample_functions(own for part in functions_of(scheduler) for own in part)
        self._initial = self.read()
        self._initial_state = None
        if is_alone and isinstance(scheduler, LRScheduler) and _steps_without_arguments(scheduler):
            self._initial_state = copy.deepcopy(scheduler.state_dict())
        self._initial_rates = [
            {key: float(group[key]) for key in _RATES if key in group}
            for group in scheduler.optimizer.param_groups
        ]

    @property
    def target(self) -> Any:
        return self._scheduler()

    def read(self) -> Settings:
        if self.target is None:
            return {}
        return _flatten("", self.target.state_dict()) | self._factors

    def unsaved(self) -> Settings:
        return {}

    def resume(self, in_force: Settings, edits: Mapping[str, Edit]) -> Settings:
        scheduler = self.target
        if scheduler is None or not edits:
            return in_force
        state = scheduler.state_dict()
        groups = scheduler.optimizer.param_groups
        steps = _position_of(state) - _position_of(self._initial_state)
        if self._initial_state is None or steps < 0 or len(groups) != len(self._initial_rates):
            # The optimizer's rates have been scaled already.
            scheduler.load_state_dict(_edited("", state, edits))
            return in_force
        scheduler.load_state_dict(_edited("", copy.deepcopy(self._initial_state), edits))
        for group, rates in zip(groups, self._initial_rates, strict=True):
            for key, rate in rates.items():
                _assign(group, key, rate)
        with warnings.catch_warnings():
            # That the optimizer has not stepped.
            warnings.simplefilter("ignore", UserWarning)
            for _ in range(steps):
                scheduler.step()
        return self._initial | {name: edit.new for name, edit in edits.items()}


def _is_named_scheduler(value: Any) -> bool:
    """Tells another library's scheduler, such as timm's, from an object that holds a model."""
    return "scheduler" in " ".join(kind.__name__ for kind in type(value).__mro__).lower()


def _steps_without_arguments(scheduler: Any) -> bool:
    parameters = inspect.signature(scheduler.step).parameters.values()
    return all(parameter.default is not parameter.empty for parameter in parameters)


def _position_of(state: object) -> int:
    """Returns the number of steps taken. A `ChainedScheduler` has only that of its parts."""
    if isinstance(state, dict) and "last_epoch" in state:
        return int(state["last_epoch"])
    return max((_position_of(child) for _, child in _children(state)), default=0)


def _children(value: object) -> list[tuple[Any, object]]:
    """Returns the nested items, or none for one setting, such as a list of rates or milestones."""
    if isinstance(value, dict) and not isinstance(value, Counter):
        return list(value.items())
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return list(enumerate(value))
    return []


def _flatten(path: str, value: object) -> Settings:
    """Returns the settings in a state by path, without the scheduler's position."""
    children = _children(value)
    if children:
        return {
            name: leaf
            for step, child in children
            if step not in _POSITION
            for name, leaf in _flatten(_child_path(path, step), child).items()
        }
    value = [*map(_number, value)] if isinstance(value, list) else _number(value)
    return {path: copy.deepcopy(value)} if values.is_plain(value) else {}


def _edited(path: str, value: Any, edits: Mapping[str, Edit]) -> Any:
    """Returns a copy of a state with the edits applied."""
    edit = edits.get(path)
    if edit:
        # A group that the loop has added keeps its own.
        is_longer = isinstance(value, list) and len(value) > len(edit.old) == len(edit.new)
        return edit.new + value[len(edit.new) :] if is_longer else copy.deepcopy(edit.new)
    children = _children(value)
    if children:
        value = copy.copy(value)
        for step, child in children:
            value[step] = _edited(_child_path(path, step), child, edits)
    return value


def _child_path(path: str, step: object) -> str:
    return f"{path}/{step}" if path else str(step)


def _number(value: object) -> object:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _assign(group: Group, key: str, value: Any) -> None:
    current = group.get(key)
    if isinstance(current, Tensor):
        # Several groups may share one.
        group[key] = current.clone().fill_(value)
    else:
        group[key] = value
