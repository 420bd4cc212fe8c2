"""Paddle's parameters, gradients and optimizers, as `job.steps` keeps them beside a state."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle import optimizer as optim

from elastic.checkpoint import values
from elastic.frameworks.paddle import _compat, accumulators, layers, settings
from elastic.frameworks.paddle.training import gradients, views
from elastic.runtime.recovery.contents import GradientStatus, Group

autograd = gradients
tunables_in = settings.tunables_in
own_gradient = gradients.own_gradient
shaped = views.shaped


class _StepLog:
    """Paddle's gradients count no changes, so this counts the backward passes."""

    def __init__(self) -> None:
        self._passes = 0
        # By the parameter's id, how many there had been at its last step.
        self._stepped: dict[int, int] = {}
        self._watched: set[type] = set()
        _compat.around_backward(self._run_backward)

    def watch(self, kind: type[Any]) -> None:
        """A subclass's `step` need not call its base's."""
        if kind not in self._watched:
            self._watched.add(kind)
            for name in vars(kind).keys() & {"step", "minimize"}:
                setattr(kind, name, self._logged(getattr(kind, name)))
        for subclass in kind.__subclasses__():
            self.watch(subclass)

    def is_spent(self, parameter: Tensor) -> bool:
        return self._stepped.get(id(parameter)) == self._passes

    def _run_backward(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._passes += 1
        return original(*arguments, **keywords)

    def _logged(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def logged_step(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            result = step(optimizer, *arguments, **keywords)
            for group in _compat.groups_of(optimizer):
                self._stepped.update(dict.fromkeys(map(id, group["params"] or ()), self._passes))
            return result

        return logged_step


_step_log = functools.cache(_StepLog)


def parameters_in(value: object) -> Iterator[tuple[str | None, Tensor]]:
    if isinstance(value, nn.Layer):
        yield from layers.named_parameters(value)
    elif isinstance(value, Tensor) and _compat.is_parameter(value):
        yield None, value


def groups_of(value: object) -> list[Group]:
    optimizer = accumulators.innermost(value)
    return _compat.groups_of(optimizer) if optimizer is not None else []


def group_settings(group: Group) -> dict[str, Any]:
    return {
        key: value for key, value in group.items() if key != "params" and values.is_plain(value)
    }


def add_group(optimizer: Any, parameters: list[Tensor], settings: Group) -> None:
    _compat.add_group(accumulators.innermost(optimizer), settings | {"params": parameters})


def set_trains(parameter: Tensor, trains: bool) -> None:
    parameter.stop_gradient = not trains


def watch_steps() -> None:
    _step_log().watch(optim.Optimizer)


def gradient_status(parameter: Tensor) -> GradientStatus:
    gradient = _compat.gradient_of(parameter)
    if gradient is None or parameter.stop_gradient or parameter.is_dist():
        return GradientStatus.NONE
    is_spent = _step_log().is_spent(parameter)
    if gradient.is_selected_rows():
        return GradientStatus.NONE if is_spent else GradientStatus.PENDING
    if is_spent or not gradient.size or not gradient.astype("bool").any():
        return GradientStatus.SPENT
    return GradientStatus.PENDING


def sparse_rows(parameter: Tensor) -> list[int] | None:
    gradient = _compat.gradient_of(parameter)
    assert gradient is not None
    return (
        sorted(set(_compat.rows_and_values(gradient)[0])) if gradient.is_selected_rows() else None
    )


def zeros(parameter: Tensor) -> Tensor:
    return paddle.zeros([parameter.size], parameter.dtype)
