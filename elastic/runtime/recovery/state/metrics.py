"""Keeps each rank's metrics of torchmetrics, which leave their sums out of a state dict.

It finds them in the state and in the script's variables, so the script need not list them.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, cast

from elastic.framework import plugin_of
from elastic.runtime.recovery.state.settings import Origin
from elastic.runtime.script_code import is_run_by_integration, script_frames


class Metrics(Protocol):
    """Finds, saves and restores metrics. What is saved of them can go in a checkpoint."""

    def find(self, state: object, variables: Iterator[tuple[str, object]]) -> dict[str, Any]:
        """Returns those that the state and the variables lead to, by name, parents first."""

    def end_step(self, metrics: Mapping[str, Any]) -> None:
        """Notes how often the step has updated each."""

    def dump(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what this rank saves."""

    def grow(self, metrics: Mapping[str, Any], saved: dict[str, Any]) -> None:
        """Adds the metrics that one of them had made in the loop."""

    def load(
        self, metrics: Mapping[str, Any], saved: list[dict[str, Any]], rank: int, size: int
    ) -> None:
        """Gives them this rank's share of what those ranks saved."""


class _MetricsPlugin(Protocol):
    def metrics(self) -> Metrics: ...


def find_metrics(state: object) -> dict[str, Any]:
    """Returns the metrics that a restart restores, by names that are the same in every process."""
    # An attached Trainer has every micro-batch in each rank's metrics, and saves them itself.
    if "torchmetrics" not in sys.modules or is_run_by_integration():
        return {}
    return _metrics().find(state, _script_variables())


class MetricState:
    """Saves and restores the metrics of a script's loops."""

    def __init__(self) -> None:
        self._found: dict[str, Any] = {}

    def begin_steps(self, state: object) -> None:
        self._found = find_metrics(state)

    def end_step(self) -> None:
        if self._found:
            _metrics().end_step(self._found)

    def end_loop(self) -> None:
        self._found = {}

    def dump(self, state: object) -> dict[str, Any] | None:
        """Returns what this rank saves, or None if it has no metrics."""
        if not self._found:
            return None
        # The loop may have replaced one.
        self._found = find_metrics(state) or self._found
        return _metrics().dump(self._found)

    def load(
        self, state: object, saved: dict[int, dict[str, Any]], origin: Origin, rank: int
    ) -> None:
        """Restores them from what each rank has saved."""
        found = find_metrics(state)
        size = origin.size_now
        if origin.size == size:
            saved = {0: saved[rank]} if rank in saved else {}
            rank = 0
            size = 1
        if found and saved:
            _metrics().grow(found, saved[min(saved)])
            self._found = find_metrics(state)
            _metrics().load(self._found, [saved[old] for old in sorted(saved)], rank, size)


def _metrics() -> Metrics:
    return cast(_MetricsPlugin, plugin_of("torch")).metrics()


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
            if sys.version_info < (3, 13):
                # The frame would keep that copy, and with it the last step's tensors.
                frame.f_locals.clear()
            yield from ((f"{frame.f_code.co_name}.{name}", v) for name, v in variables.items())
