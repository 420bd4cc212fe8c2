"""Notices whether the code between two loops uses the state."""

import contextlib
import functools
import gc
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from elastic.checkpoint.state.values import PerRank
from elastic.errors import TrainingError
from elastic.framework import FRAMEWORKS
from elastic.runtime.recovery.state.contents import is_model

# These run a model, or write its weights.
_EFFECTS = ("__call__", "save_pretrained")
_COPIES = ("state_dict", "__getstate__")
# These hand out its weights, also for harmless ends such as a new optimizer.
_ACCESSES = ("named_parameters", "__getattr__")


class StateWatch:
    """Wraps methods of the state's classes until the first use, so later calls cost nothing."""

    def __init__(
        self, state: object, *, refusal: str | None = None, allows_copies: bool = False
    ) -> None:
        """With `refusal`, a use raises that before it happens.

        With `allows_copies`, the state may be copied in memory, and then nothing may be saved.
        """
        self.was_used = False
        self._allows_copies = allows_copies
        self._refusal = refusal
        self._restore = contextlib.ExitStack()
        objects = list(objects_and_submodules(state))
        # What happens to a bare tensor cannot be seen.
        self.has_bare_tensors = any(hasattr(type(value), "shape") for value in objects)
        stateful = list(filter(_is_watchable, objects))
        # Weakly, since the script may free them, and a new object may then get the same id.
        self._watched = weakref.WeakValueDictionary({id(value): value for value in stateful})
        self._models = [weakref.ref(value) for value in stateful if is_model(value)]
        methods = _EFFECTS + _COPIES if refusal else _EFFECTS + _COPIES + _ACCESSES
        for cls in set(map(type, stateful)):
            for name in methods:
                self._wrap(cls, name)

    @property
    def has_models(self) -> bool:
        return bool(self._models)

    def stop(self) -> None:
        """Puts the original methods back."""
        self._restore.close()

    def models_outside(self, state: object) -> list[object]:
        """Returns those of its models that are still alive, and not in that state."""
        later = set(map(id, objects_and_submodules(state)))
        left = [reference for reference in self._models if id(reference()) not in later]
        if left:
            gc.collect()
        models = (reference() for reference in left)
        return [model for model in models if model is not None]

    def _wrap(self, cls: type, name: str) -> None:
        """Replaces a method of a class with one that notes a use of a watched instance."""
        if not any(name in vars(base) for base in cls.__mro__):
            return
        method: Callable[..., Any] = getattr(cls, name)

        @functools.wraps(method)
        def watched(instance: object, *arguments: Any, **keywords: Any) -> Any:
            if id(instance) not in self._watched or (name in _ACCESSES and _is_our_call()):
                return method(instance, *arguments, **keywords)
            if name in _COPIES and self._allows_copies:
                self._refuse_saving()
            elif name != "__getattr__":
                self._note_use()
            result = method(instance, *arguments, **keywords)
            if name == "__getattr__" and hasattr(type(result), "shape"):
                self._note_use()
            return result

        if name in vars(cls):
            self._restore.callback(setattr, cls, name, vars(cls)[name])
        else:
            self._restore.callback(delattr, cls, name)
        setattr(cls, name, watched)

    def _refuse_saving(self) -> None:
        """Makes each framework's `save` count as a use, now that a copy of the state exists."""
        for framework in filter(None, map(sys.modules.get, FRAMEWORKS)):
            self._restore.callback(setattr, framework, "save", framework.save)
            vars(framework)["save"] = self._note_use

    def _note_use(self, *arguments: object, **keywords: object) -> None:
        if self._refusal:
            raise TrainingError(self._refusal)
        self.was_used = True
        self.stop()


def _is_our_call() -> bool:
    """Returns whether the nearest caller outside the frameworks and this module is Elastic."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    packages = (module.partition(".")[0] for module in modules if module != __name__)
    return next((package for package in packages if package not in FRAMEWORKS), "") == "elastic"


def _is_watchable(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "__weakref__")


def objects_and_submodules(value: Any) -> Iterator[object]:
    """Yields the objects in a state, and the modules inside its models."""
    if isinstance(value, PerRank):
        value = value.value
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            yield from objects_and_submodules(item)
        return
    yield value
    if is_model(value):
        for child in value.children():
            yield from objects_and_submodules(child)
