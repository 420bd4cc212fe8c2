"""Runs hooks around the step of every Paddle optimizer in the process.

Paddle has no such hooks, and a subclass's `step` need not call its base's, so `step` and `minimize`
are wrapped in each class. A hook gets the optimizer. Registering one again only wraps the classes
that have been defined since.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from paddle.optimizer import Optimizer

Hook = TypeVar("Hook")
StepHook = Callable[[Optimizer], None]
StepContext = Callable[[Optimizer], AbstractContextManager[None]]

_before: list[StepHook] = []
_around: list[StepContext] = []
_after: list[StepHook] = []
_wrapped_classes: weakref.WeakSet[type] = weakref.WeakSet()


def before_step(hook: StepHook) -> None:
    """Calls the hook before each step from now on."""
    _register(_before, hook)


def around_step(hook: StepContext) -> None:
    """Runs each step inside the hook's context from now on."""
    _register(_around, hook)


def after_step(hook: StepHook) -> None:
    """Calls the hook after each step that has not raised, from now on."""
    _register(_after, hook)


def _register(hooks: list[Hook], hook: Hook) -> None:
    if hook not in hooks:
        hooks.append(hook)
    _wrap_with_subclasses(Optimizer)


def _wrap_with_subclasses(optimizer_class: type[Optimizer]) -> None:
    if optimizer_class not in _wrapped_classes:
        _wrapped_classes.add(optimizer_class)
        for name in vars(optimizer_class).keys() & {"step", "minimize"}:
            setattr(optimizer_class, name, _with_hooks(getattr(optimizer_class, name)))
    for subclass in optimizer_class.__subclasses__():
        _wrap_with_subclasses(subclass)


def _with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def hooked_step(optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        for hook in _before:
            hook(optimizer)
        with contextlib.ExitStack() as stack:
            for context in _around:
                stack.enter_context(context(optimizer))
            result = step(optimizer, *arguments, **keywords)
        for hook in _after:
            hook(optimizer)
        return result

    return hooked_step
