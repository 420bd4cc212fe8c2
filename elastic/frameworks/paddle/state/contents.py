"""Inspects Paddle's parameters, gradients and optimizers for `job.steps`.

The module implements `runtime.recovery.state.contents.Framework`, which documents each function.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle import optimizer as optim

from elastic.checkpoint.state import values
from elastic.frameworks.paddle import _compat, views
from elastic.frameworks.paddle.grad import autograd as gradients
from elastic.frameworks.paddle.optim import accumulators, step_hooks
from elastic.frameworks.paddle.optim.param_shards import is_proxy
from elastic.frameworks.paddle.state import layers, settings
from elastic.runtime.recovery.state.contents import GradientStatus, ParamGroup

autograd = gradients
tunables_in = settings.tunables_in
options_of = settings.options_of
attachments_of = settings.attachments_of
own_gradient = gradients.local_gradient
shaped = views.shaped


class _StepLog:
    """Tracks which gradients have been stepped with, since Paddle's have no version counter."""

    def __init__(self) -> None:
        # The ids of the parameters that backward has not reached since their last step.
        self._spent: set[int] = set()
        # By the same ids. A parameter holds its hook only weakly.
        self._hooks: dict[int, Callable[[], None]] = {}

    def forget(self) -> None:
        """Resets it for a new loop, whose parameters may have the ids of ones that are gone."""
        self._spent.clear()

    def is_spent(self, parameter: Tensor) -> bool:
        return id(parameter) in self._spent

    def note_step(self, optimizer: optim.Optimizer) -> None:
        for parameter in _compat.parameters_of(optimizer):
            if parameter.stop_gradient or parameter.is_dist() or is_proxy(parameter):
                continue
            key = id(parameter)
            hook = self._hooks.setdefault(key, functools.partial(self._spent.discard, key))
            gradients.after_accumulation(parameter, hook)
            self._spent.add(key)


_step_log = functools.cache(_StepLog)


def parameters_in(value: object) -> Iterator[tuple[str | None, Tensor]]:
    if isinstance(value, nn.Layer):
        yield from layers.named_parameters(value)
    elif isinstance(value, Tensor) and _compat.is_parameter(value):
        yield None, value


def groups_of(value: object) -> list[ParamGroup]:
    optimizer = accumulators.innermost(value)
    return _compat.groups_of(optimizer) if optimizer is not None else []


def group_settings(group: ParamGroup) -> dict[str, Any]:
    return {
        key: value for key, value in group.items() if key != "params" and values.is_plain(value)
    }


def add_group(optimizer: Any, parameters: list[Tensor], settings: ParamGroup) -> None:
    _compat.add_group(accumulators.innermost(optimizer), settings | {"params": parameters})


def functions_of(value: object) -> list[list[object]]:
    has_function = isinstance(value, optim.lr.LRScheduler) and "lr_lambda" in vars(value)
    return [[vars(value)["lr_lambda"]]] if has_function else []


def set_trains(parameter: Tensor, trains: bool) -> None:
    parameter.stop_gradient = not trains


def watch_steps() -> None:
    step_hooks.after_step(_step_log().note_step)
    _step_log().forget()


def gradient_status(parameter: Tensor) -> GradientStatus:
    gradient = _compat.gradient_of(parameter)
    if gradient is None or parameter.stop_gradient or parameter.is_dist():
        return GradientStatus.NONE
    is_spent = _step_log().is_spent(parameter)
    if gradient.is_selected_rows():
        return GradientStatus.NONE if is_spent else GradientStatus.PENDING
    return GradientStatus.SPENT if is_spent or not gradient.size else GradientStatus.PENDING


def have_zero_gradients(parameters: list[Tensor]) -> list[bool]:
    flags = {}
    for index, parameter in enumerate(parameters):
        gradient = _compat.gradient_of(parameter)
        assert gradient is not None
        if not gradient.is_selected_rows():
            flags[index] = gradient.astype("bool").any()
    values = paddle.stack(list(flags.values())).numpy().tolist() if flags else []
    is_used = dict(zip(flags, values, strict=True))
    return [not is_used.get(index, True) for index in range(len(parameters))]


def sparse_rows(parameter: Tensor) -> list[int] | None:
    gradient = _compat.gradient_of(parameter)
    assert gradient is not None
    if not gradient.is_selected_rows():
        return None
    rows, _ = _compat.rows_and_values(gradient)
    return sorted(set(rows))


def zeros(parameter: Tensor) -> Tensor:
    return paddle.zeros([parameter.size], parameter.dtype)
