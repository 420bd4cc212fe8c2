"""A learning rate's state, whether Paddle or torch has saved it."""

import warnings
from functools import partial
from typing import Any

from paddle.optimizer.lr import LRScheduler

from elastic.checkpoint.state.tensors import StateHandle
from elastic.frameworks.paddle import _compat

# Paddle's own state dict lacks these, so its warm restarts would begin again.
_LEFT_OUT = ("T_cur", "T_i")


def handle_of(scheduler: Any, saved: object) -> StateHandle:
    """Opens a scheduler for a save or a load. What torch's has saved loads too."""
    if not (isinstance(saved, dict) and "last_epoch" in saved and saved.get("_last_lr")):
        return StateHandle(_state_of(scheduler), partial(_set_state, scheduler))

    def restore(torch_state: dict[str, Any]) -> None:
        # Paddle's schedules go on from these, and the rest of torch's state is its settings.
        scheduler.last_epoch = torch_state["last_epoch"]
        scheduler.last_lr = float(torch_state["_last_lr"][0])
        _set_left_out(scheduler, torch_state)

    return StateHandle(dict.fromkeys(saved), restore)


def rate_of(optimizer: Any) -> Any:
    """Returns an optimizer's learning rate: a number, or its scheduler's state."""
    rate = _compat.learning_rate(optimizer)
    return _state_of(rate) if isinstance(rate, LRScheduler) else rate


def set_rate(optimizer: Any, saved: object) -> None:
    """Undoes `rate_of`. A script that has changed to another kind of rate keeps what it has."""
    rate = _compat.learning_rate(optimizer)
    if isinstance(rate, LRScheduler) and isinstance(saved, dict):
        if saved.keys() >= rate.state_dict().keys():
            _set_state(rate, saved)
    elif isinstance(rate, float) and isinstance(saved, float):
        optimizer.set_lr(saved)


def _state_of(scheduler: Any) -> dict[str, Any]:
    attributes = vars(scheduler)
    return {
        **scheduler.state_dict(),
        **{key: attributes[key] for key in _LEFT_OUT if key in attributes},
    }


def _set_state(scheduler: Any, state: dict[str, Any]) -> None:
    with warnings.catch_warnings():
        # `LinearWarmup` says so even of its own state.
        warnings.filterwarnings("ignore", "There are some unused values")
        scheduler.set_state_dict(state)
    _set_left_out(scheduler, state)


def _set_left_out(scheduler: Any, state: dict[str, Any]) -> None:
    attributes = vars(scheduler)
    attributes.update({key: state[key] for key in _LEFT_OUT if key in attributes and key in state})
