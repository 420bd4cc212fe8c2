"""Tensors that leave a layer beside its result, such as a router's loss in an attribute.

On a cut model such a tensor may be only this rank's part. That is harmless in a log, so it is
refused only when a gradient reaches it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from elastic.collectives.group import Tensor
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.parallel.framework import Framework
from elastic.runtime.parallel.plan import Module

# Gets where a tensor is and the tensor, and returns what is to be there.
Visitor = Callable[[str, Tensor], Tensor]


def state_before_call(
    framework: Framework, name: str, module: Module, call: tuple[Any, dict[str, Any]]
) -> ObjectState:
    name = name or "model"
    arguments, keywords = call
    roots = {name: module}
    roots |= {f"argument {key} of {name}": given for key, given in enumerate(arguments)}
    roots |= {f"argument {key} of {name}": given for key, given in keywords.items()}
    return ObjectState(framework, roots)


def result_path(name: str, index: int) -> str:
    return f"result {index} of {name or 'the model'}"


def visit_result(framework: Framework, name: str, result: Any, visit: Visitor) -> Any:
    """Returns the same object if no tensor is replaced."""
    indices = itertools.count()
    replaced = []

    def change(tensor: Tensor) -> Tensor:
        changed = visit(result_path(name, next(indices)), tensor)
        replaced.append(changed is not tensor)
        return changed

    mapped = framework.map_tensors(change, result)
    return mapped if any(replaced) else result


@contextlib.contextmanager
def watching(
    framework: Framework,
    layers: Mapping[str, Module],
    visit: Visitor,
    visit_results: Visitor | None = None,
) -> Iterator[None]:
    """After each call of a layer, visits the tensors that it or its hooks have stored."""
    states: dict[str, ObjectState] = {}

    def before(name: str, layer: Module, arguments: Any, keywords: dict[str, Any]) -> None:
        states[name] = state_before_call(framework, name, layer, (arguments, keywords))

    def after(name: str, layer: Module, arguments: Any, result: Any) -> Any:
        states.pop(name).replace_new_tensors(visit)
        return visit_result(framework, name, result, visit_results) if visit_results else None

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hook = partial(framework.never_compiled(before), name)
            hooks.callback(
                layer.register_forward_pre_hook(hook, prepend=True, with_kwargs=True).remove
            )
            hook = partial(framework.never_compiled(after), name)
            hooks.callback(layer.register_forward_hook(hook).remove)
        yield


class Guard:
    """Calls `refuse` if the gradient of a real pass reaches a tensor that is only a part."""

    def __init__(self, framework: Framework, refuse: Callable[[str], None]) -> None:
        self._framework = framework
        self._refuse = refuse
        # Where the cut model has left other values than the uncut one.
        self.cut_paths: set[str] = set()
        # On the last stage, if the layers of an earlier one have stored tensors too.
        self.misses_stages = False

    @property
    def is_needed(self) -> bool:
        return bool(self.cut_paths or self.misses_stages)

    def call(
        self,
        forward: Callable[..., Any],
        scopes: Mapping[str, Module],
        call: tuple[Any, dict[str, Any]],
    ) -> Any:
        """`scopes` are the layers by name, and the model under the empty one."""
        framework = self._framework
        layers = {name: layer for name, layer in scopes.items() if name}
        state = state_before_call(framework, "", scopes[""], call)
        with watching(framework, layers, self._guard_in_layer, self._guard):
            result = forward(*call[0], **call[1])
        state.replace_new_tensors(self._guard)
        return visit_result(framework, "", result, self._guard)

    def _guard_in_layer(self, path: str, tensor: Tensor) -> Tensor:
        if not (self.misses_stages and self._framework.requires_grad(tensor)):
            return self._guard(path, tensor)
        message = (
            f"the loss uses a tensor that a layer has left in {path}, and with pp it gets those "
            "of the last stage's layers only. Between stages only a layer's result passes. Leave "
            "that term out of the loss, or pp out of the mesh."
        )
        return self._framework.watched(tensor, partial(self._refuse, message))

    def _guard(self, path: str, tensor: Tensor) -> Tensor:
        if not (path in self.cut_paths and self._framework.requires_grad(tensor)):
            return tensor
        message = (
            f"the loss uses the tensor in {path}, which this rank computes from only its own "
            "tokens (sp) or features (tp). Compute that term from the model's whole output, or "
            "leave that axis out of the mesh."
        )
        return self._framework.watched(tensor, partial(self._refuse, message))
