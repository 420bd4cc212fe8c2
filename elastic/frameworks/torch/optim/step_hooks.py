"""Runs hooks around the step of every torch optimizer in the process.

A hook gets the optimizer, and then the step's arguments. Registering one twice does nothing.
"""

import functools
from collections.abc import Callable

from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

StepHook = Callable[..., None]


@functools.cache
def before_step(hook: StepHook) -> None:
    """Calls the hook before each step from now on."""
    register_optimizer_step_pre_hook(hook)


@functools.cache
def after_step(hook: StepHook) -> None:
    """Calls the hook after each step that has not raised, from now on."""
    register_optimizer_step_post_hook(hook)
