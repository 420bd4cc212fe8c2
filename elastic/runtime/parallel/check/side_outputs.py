"""Watches the tensors that leave a layer beside its result, such as a loss in an attribute.

On a sharded model such a tensor may be only this rank's part. That is harmless in a log, so it is
refused only when a gradient reaches it.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

from elastic.collectives.group import Tensor
from elastic.runtime.parallel.check.object_state import Location, ObjectState
from elastic.runtime.parallel.framework import Call, Framework
from elastic.runtime.parallel.plan import Module

# Gets where a tensor is and the tensor, and returns what is to be there.
Visitor = Callable[[Location, Tensor], Tensor]

_IS_SHARDED = (
    "the loss uses the tensor in {}, which this rank computes from only its own tokens (sp) or "
    "features (tp). Compute that term from the model's whole output, or leave that axis out of "
    "the mesh."
)
_MISSES_STAGES = (
    "the loss uses a tensor that a layer has left in {}, and with pp it gets those of the last "
    "stage's layers only. Between stages only a layer's result passes. Leave that term out of the "
    "loss, or pp out of the mesh."
)
_IS_UNCHECKED = (
    "the loss uses a tensor that a layer has left in {}. It left none there when the plan was "
    "checked, so that may be only this rank's part. Have the layer leave it from the first pass "
    "on, even while the loss does not use it."
)


def state_before_call(
    framework: Framework, module: Module, call: Call, *, name: str
) -> ObjectState:
    """Records what a module and its arguments hold, to find what the call stores in them."""
    name = name or "model"
    arguments, keywords = call
    roots = {name: module}
    roots |= {f"argument {key} of {name}": given for key, given in enumerate(arguments)}
    roots |= {f"argument {key} of {name}": given for key, given in keywords.items()}
    return ObjectState(framework, roots, keeps_values=False)


class ArgumentEntry(NamedTuple):
    """A tensor that a layer has left in a dict or a list which it was called with."""

    # Its position or its keyword.
    argument: str
    # Its key in a dict, or its index in a list.
    key: str | int
    shape: list[int]


def in_argument(location: Location, layers: Iterable[str], tensor: Tensor) -> ArgumentEntry | None:
    """Returns the entry at that location, if it is in an argument of one of the layers."""
    names = "|".join(map(re.escape, layers))
    found = re.fullmatch(rf"argument (\w+) of (?:{names})(?:\.(.+))?", location.path)
    if found is None:
        return None
    key = found[2] or location.number
    return None if key is None else ArgumentEntry(found[1], key, list(tensor.shape))


def fill_with_nan(framework: Framework, call: Call, left: Iterable[ArgumentEntry]) -> bool:
    """Puts NaN at those entries. Returns whether the call has any of their dicts and lists."""
    given = {str(position): argument for position, argument in enumerate(call[0])} | call[1]
    has_any = False
    for argument, key, shape in left:
        container = given.get(argument)
        is_list = isinstance(container, list) and isinstance(key, int)
        if not (is_list or isinstance(container, dict)):
            continue
        has_any = True
        nan = framework.doubles([math.nan]).tile([math.prod(shape)]).reshape(shape)
        if isinstance(container, list):
            container.append(nan)
        elif isinstance(container, dict):
            container[key] = nan
    return has_any


def result_path(name: str, index: int) -> str:
    """Returns how messages name one of a unit's results."""
    return f"result {index} of {name or 'the model'}"


def visit_result(framework: Framework, name: str, result: Any, visit: Visitor) -> Any:
    """Visits each tensor of a result. Returns the same object if none is replaced."""
    indices = itertools.count()
    replaced = []

    def change(tensor: Tensor) -> Tensor:
        changed = visit(Location(result_path(name, next(indices))), tensor)
        replaced.append(changed is not tensor)
        return changed

    mapped = framework.map_tensors(change, result)
    return mapped if any(replaced) else result


class LayerWatcher:
    """After each call of a layer, visits the tensors that it or its hooks have stored."""

    def __init__(
        self, framework: Framework, visit: Visitor, visit_results: Visitor | None = None
    ) -> None:
        self.is_on = True
        self._framework = framework
        self._visit = visit
        self._visit_results = visit_results
        self._states: dict[str, ObjectState] = {}

    def add_hooks(self, name: str, layer: Module) -> list[Any]:
        """Hooks a layer, and returns the handles."""
        never_compiled = self._framework.never_compiled
        before = _Hook(self, never_compiled(partial(self._before, name)))
        after = _Hook(self, never_compiled(partial(self._after, name)))
        return [
            layer.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
            layer.register_forward_hook(after),
        ]

    def is_watching(self, layer: Module) -> bool:
        """Whether the layer has this watcher's hooks."""
        hooks = (hook for table in self._framework.hook_tables(layer) for hook in table.values())
        return any(isinstance(hook, _Hook) and hook.watcher is self for hook in hooks)

    def _before(self, name: str, layer: Module, arguments: Any, keywords: dict[str, Any]) -> None:
        self._states[name] = state_before_call(
            self._framework, layer, (arguments, keywords), name=name
        )

    def _after(self, name: str, layer: Module, arguments: Any, result: Any) -> Any:
        self._states.pop(name).replace_new_tensors(self._visit)
        if self._visit_results is None:
            return None
        return visit_result(self._framework, name, result, self._visit_results)


class _Hook:
    """Calls a function while its watcher is on. In a copy of the model it does nothing."""

    def __init__(
        self, watcher: LayerWatcher | None = None, call: Callable[..., Any] | None = None
    ) -> None:
        self.watcher = watcher
        self._call = call

    def __call__(self, *arguments: Any) -> Any:
        if self.watcher is not None and self._call is not None and self.watcher.is_on:
            return self._call(*arguments)
        return None

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()


@contextlib.contextmanager
def watching(framework: Framework, layers: Mapping[str, Module], visit: Visitor) -> Iterator[None]:
    """Visits what each layer stores, while the block runs."""
    watcher = LayerWatcher(framework, visit)
    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            for handle in watcher.add_hooks(name, layer):
                hooks.callback(handle.remove)
        yield


class SideOutputGuard:
    """Calls `refuse` if a real pass's gradient reaches a side output that is only a shard."""

    def __init__(
        self,
        framework: Framework,
        model: Module,
        *,
        layers: Mapping[str, Module],
        refuse: Callable[[str], None],
    ) -> None:
        self._framework = framework
        self._model = model
        self._layers = layers
        self._refuse = refuse
        self._refusals: dict[str, Callable[[], None]] = {}
        # Its hooks stay between calls, since new ones would have a compiler start again.
        self._watcher = LayerWatcher(framework, self._guard_in_layer, self._guard)
        self._watcher.is_on = False
        self._state: ObjectState | None = None
        # Where the sharded model has left other values than the unsharded one.
        self.sharded_paths: set[str] = set()
        # On the last stage, if the layers of an earlier one have stored tensors too.
        self.misses_stages = False
        # Where the check has seen layers leave tensors. None unless they may leave others later.
        self.checked_paths: set[str] | None = None

    @property
    def is_needed(self) -> bool:
        return bool(self.sharded_paths or self.misses_stages) or self.checked_paths is not None

    def begin_call(self, call: Call) -> None:
        """Starts watching one call of the model."""
        for name, layer in self._layers.items():
            if not self._watcher.is_watching(layer):
                self._watcher.add_hooks(name, layer)
        self._state = state_before_call(self._framework, self._model, call, name="")
        self._watcher.is_on = True

    def end_call(self, result: Any) -> Any:
        """Stops watching, and returns the model's result with its sharded tensors guarded."""
        state = self._state
        self.stop()
        if state is None:
            return result
        state.replace_new_tensors(self._guard)
        return visit_result(self._framework, "", result, self._guard)

    def stop(self) -> None:
        self._watcher.is_on = False
        self._state = None

    def _guard_in_layer(self, location: Location, tensor: Tensor) -> Tensor:
        path = location.path
        if self.misses_stages:
            return self._watched(tensor, _MISSES_STAGES.format(path))
        if self.checked_paths is not None and path not in self.checked_paths:
            return self._watched(tensor, _IS_UNCHECKED.format(path))
        return self._guard(location, tensor)

    def _guard(self, location: Location, tensor: Tensor) -> Tensor:
        if location.path in self.sharded_paths:
            return self._watched(tensor, _IS_SHARDED.format(location.path))
        return tensor

    def _watched(self, tensor: Tensor, message: str) -> Tensor:
        if not self._framework.requires_grad(tensor):
            return tensor
        refuse = self._refusals.setdefault(message, partial(self._refuse, message))
        return self._framework.watched(tensor, refuse)
