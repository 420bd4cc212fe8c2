"""Records what sharding sets on a model's modules, so that a trial can undo it for a while."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from elastic.runtime.parallel.framework import Framework
from elastic.runtime.parallel.plan import Module

_ABSENT = object()


@dataclass(frozen=True)
class _Attribute:
    key: str
    before: object
    after: object


class ModuleChanges:
    """The attributes and hooks that one step of sharding has given each module."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._attributes: dict[Module, list[_Attribute]] = {}
        self._hook_ids: dict[Module, set[int]] = {}

    @contextlib.contextmanager
    def recording(self, model: Module, *, attributes: bool = True) -> Iterator[None]:
        """Notes the hooks that are added, and the attributes that are set."""
        before = {module: dict(vars(module)) for _, module in model.named_modules()}
        earlier_hooks = {module: self._hook_ids_of(module) for module in before}
        yield
        for module, earlier in before.items():
            forward = vars(module).get("forward")
            if attributes and forward is not earlier.get("forward"):
                module.__dict__["forward"] = _redirectable(forward)
            self._hook_ids[module] = self._hook_ids_of(module) - earlier_hooks[module]
            self._attributes[module] = [
                _Attribute(key, earlier.get(key, _ABSENT), value)
                for key, value in vars(module).items()
                if attributes and value is not earlier.get(key, _ABSENT)
            ]

    def keep_only(self, modules: Collection[Module]) -> None:
        """Forgets the other modules, which stay sharded. That frees the weights of other stages."""
        for module in [module for module in self._attributes if module not in modules]:
            del self._attributes[module]
            del self._hook_ids[module]

    def undo(self, module: Module, afterwards: contextlib.ExitStack) -> None:
        """Undoes the changes to a module. An `ObjectState` and `afterwards` bring them back."""
        for attribute in self._attributes.get(module, ()):
            if attribute.key == "forward" and vars(module).get("forward") is not attribute.after:
                # The script has wrapped ours, and its wrapper must stay.
                plain = attribute.before
                if plain is _ABSENT:
                    plain = MethodType(type(module).forward, module)
                afterwards.enter_context(_redirected(attribute.after, plain))
            elif attribute.before is _ABSENT:
                module.__dict__.pop(attribute.key, None)
            else:
                module.__dict__[attribute.key] = attribute.before
        for table in self._framework.hook_tables(module):
            for hook_id in self._hook_ids.get(module, ()):
                table.pop(hook_id, None)

    def _hook_ids_of(self, module: Module) -> set[int]:
        return {hook_id for table in self._framework.hook_tables(module) for hook_id in table}


def _redirectable(forward: Any) -> partial[Any]:
    """Returns it as a `partial`, which `_redirected` can change in place."""
    return forward if isinstance(forward, partial) else partial(forward)


@contextlib.contextmanager
def _redirected(forward: Any, target: object) -> Iterator[None]:
    """Makes a `partial` call something else, for whoever holds it."""
    state = (forward.func, forward.args, forward.keywords, vars(forward))
    forward.__setstate__((target, (), {}, {}))
    try:
        yield
    finally:
        forward.__setstate__(state)
