"""Keeps each rank's metrics of torchmetrics and `paddle.metric`, which no state dict has.

It finds them in the state and in the script's variables, so the script need not list them.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from elastic.collectives.group import Group
from elastic.framework import plugin_of
from elastic.runtime.recovery.state.settings import Origin
from elastic.runtime.script_code import is_run_by_integration, script_frames

# By framework, the module that has its metrics.
_LIBRARIES = {"torch": "torchmetrics", "paddle": "paddle.metric"}
# Begins the name of a metric in the state. No variable is called that.
IN_STATE = "<state>"


class Metrics(Protocol):
    """Finds, saves and restores metrics. What is saved of them can go in a checkpoint."""

    def find(self, variables: Iterator[tuple[str, object]]) -> dict[str, Any]:
        """Returns those that the variables lead to, by name, parents first."""

    def end_step(self, metrics: Mapping[str, Any], ranks: Group) -> None:
        """Notes what the step has done to each. All ranks call it."""

    def updates_dropped(self, metric: Any) -> AbstractContextManager[None]:
        """Lets it be updated, and afterwards gives it its present sums again."""

    def dump(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what this rank saves."""

    def grow(self, metrics: Mapping[str, Any], saved: dict[str, Any]) -> None:
        """Adds the metrics that one of them had made in the loop."""

    def load(
        self, metrics: Mapping[str, Any], saved: list[dict[str, Any]], rank: int, size: int
    ) -> None:
        """Gives them this rank's share of what those ranks saved. All ranks call it."""


class _MetricsPlugin(Protocol):
    def metrics(self) -> Metrics: ...


def find_metrics(state: object) -> list[object]:
    """Returns the metrics that a restart restores."""
    return [metric for name in _frameworks() for metric in _find(name, state).values()]


@contextlib.contextmanager
def uncounted_by_metrics(applies: bool = True) -> Iterator[None]:
    """Wraps a pass that one process would not run, such as padding, which no metric may count."""
    with contextlib.ExitStack() as stack:
        for framework in _frameworks() if applies else ():
            for metric in _find(framework, None).values():
                stack.enter_context(_metrics(framework).updates_dropped(metric))
        yield


class MetricState:
    """Saves and restores the metrics of a script's loops."""

    def __init__(self) -> None:
        # By framework, and then by names that are the same in every process.
        self._found: dict[str, dict[str, Any]] = {}

    def begin_steps(self, state: object) -> None:
        self._found = {framework: _find(framework, state) for framework in _frameworks()}

    def end_step(self, ranks: Group) -> None:
        for framework, found in self._found.items():
            _metrics(framework).end_step(found, ranks)

    def end_loop(self) -> None:
        self._found = {}

    def dump(self, state: object) -> dict[str, Any]:
        """Returns what this rank saves, by framework."""
        saved = {}
        for framework, found in self._found.items():
            if found:
                # The loop may have replaced one.
                self._found[framework] = _find(framework, state) or found
                saved[framework] = _metrics(framework).dump(self._found[framework])
        return saved

    def load(
        self, state: object, saved: dict[int, dict[str, Any]], origin: Origin, rank: int
    ) -> None:
        """Restores them from what each rank has saved."""
        size = origin.size_now
        by_rank = [saved.get(old, {}) for old in range(origin.size)]
        if origin.size == size:
            by_rank = [by_rank[rank]]
            rank = 0
            size = 1
        for framework in _frameworks():
            parts = [own.get(framework, {}) for own in by_rank]
            if any(parts):
                _metrics(framework).grow(_find(framework, state), next(filter(None, parts)))
                self._found[framework] = _find(framework, state)
                _metrics(framework).load(self._found[framework], parts, rank, size)


def _frameworks() -> list[str]:
    imported = [framework for framework, module in _LIBRARIES.items() if module in sys.modules]
    # An attached Trainer has every micro-batch in each rank's metrics, and saves them itself.
    return [] if imported and is_run_by_integration() else imported


def _metrics(framework: str) -> Metrics:
    return cast(_MetricsPlugin, plugin_of(framework)).metrics()


def _find(framework: str, state: object) -> dict[str, Any]:
    return _metrics(framework).find(iter([(IN_STATE, state), *_script_variables()]))


def _script_variables() -> Iterator[tuple[str, object]]:
    """Yields them in the order in which the script defines them, so an alias comes later."""
    frames = script_frames()
    for variables in {id(frame.f_globals): frame.f_globals for frame in frames}.values():
        module = variables.get("__name__")
        for name, value in list(variables.items()):
            if not name.startswith("__"):
                yield (name if module == "__main__" else f"{module}.{name}"), value
    for frame in frames:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables = dict(frame.f_locals)
            # The frame would keep that copy, and with it the last step's tensors. Any reference
            # but the frame's and this call's is the script's, as after `config = locals()`.
            if sys.version_info < (3, 13) and sys.getrefcount(frame.f_locals) == 2:
                frame.f_locals.clear()
            yield from ((f"{frame.f_code.co_name}.{name}", v) for name, v in variables.items())
