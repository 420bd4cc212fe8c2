"""Makes one pipeline stage of an unchanged model, by putting stubs in place of the other stages.

Every stage runs the model's own `forward`. The stub of the layer just before the stage returns
what the previous stage has sent, and the first stub after the stage raises `StageEnded`. Earlier
stubs return NaN, so that a model which uses more than the previous layer's result shows it.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import partial
from math import prod
from typing import Any

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.parallel.framework import Call, Hook, package_of
from elastic.runtime.parallel.plan import Module, Roles
from elastic.sharding import partition

Forward = Callable[..., Tensor]

ONLY_A_STAGE = (
    "this rank has only one pipeline stage of the model. Use step.forward_backward to train it, "
    "and call it under {}.no_grad() to evaluate it."
)
_ONLY_WHOLE = "with pp, only the whole model can be called, and no part of it."
# Packages whose hooks on the model every stage needs. torch's are those of FSDP2.
_OUR_PACKAGES = ("elastic", "torch")


def assign_stages(roles: Roles, pp: int) -> dict[str, int]:
    """Returns the stage of each module by name. A module in none of these is on every stage."""
    if pp == 1:
        return {}
    costs = [_size(layer.module) for layer in roles["layer"]]
    # An embedding is only looked up, but a head is multiplied.
    costs[-1] += sum(_size(head.module) for head in roles["head"])
    names = [layer.name for layer in roles["layer"]]
    stages = dict(zip(names, partition.into_stages(costs, pp), strict=True))
    outside = {role.name: 0 for role in roles["embedding"]}
    outside |= {role.name: pp - 1 for role in (*roles["last"], *roles["head"])}
    return stages | {name: at for name, at in outside.items() if stage_of(name, stages) is None}


def stage_of(name: str, stages: dict[str, int]) -> int | None:
    """Returns the stage of a module or a parameter, or None if it is on every stage."""
    while name and name not in stages:
        name = name.rpartition(".")[0]
    return stages.get(name)


def require_tensor(value: Any, layer_name: str) -> Tensor:
    """Returns a layer's first argument or its result, and refuses one that is no tensor."""
    if not hasattr(value, "backward"):
        raise TrainingError(
            f"sp and pp need a layer to take one tensor as its first argument and to return one, "
            f"but {layer_name} has a {type(value).__name__} there."
        )
    return value


def input_of(arguments: tuple[Any, ...], keywords: dict[str, Any], layer_name: str) -> Tensor:
    """Returns a layer's first argument, whether it is passed by position or by keyword."""
    given = [*arguments, *keywords.values()]
    return require_tensor(given[0] if given else None, layer_name)


def with_input(new: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    """Returns the call with another first argument."""
    if arguments:
        return (new, *arguments[1:]), keywords
    return (), keywords | {next(iter(keywords)): new}


class StageEnded(Exception):
    """The model has come to a later stage's layer. `RootForward` catches it, if that is running."""

    def __str__(self) -> str:
        return _ONLY_WHOLE


class Stage(ABC):
    """Replaces the other stages' modules with stubs, and holds this stage's input and result."""

    def __init__(
        self, model: Module, roles: Roles, stages: dict[str, int], *, index: int, held: set[Tensor]
    ) -> None:
        """`held` are this stage's parameters. A tied one keeps all its names."""
        self.received: Tensor | None = None
        self.is_running = False
        self._is_checked = False
        self._unused_input: Tensor | None = None
        self._result: object = None
        is_last = index == max(stages.values())
        self._hooks_on_output = {} if is_last else self._forward_hooks_of(model)
        earlier = [layer.name for layer in roles["layer"] if stages[layer.name] < index]
        self._last_layer = [layer for layer in roles["layer"] if stages[layer.name] == index][-1]
        modules = dict(model.named_modules(remove_duplicate=False))
        for name, stage in stages.items():
            if stage == index:
                continue
            forward: Forward = _end_stage
            if earlier and name == earlier[-1]:
                forward = partial(Stage._take_received, self)
            elif name in earlier:
                forward = partial(Stage._skip_layer, self, name)
            elif stage < index:
                forward = self._skipped_embedding(modules[name])
            parent, _, key = name.rpartition(".")
            setattr(modules[parent], key, self._make_stub(name, modules[name], forward, held=held))

    def __deepcopy__(self, _: object) -> "Stage":
        return self

    def watch_last_layer(self) -> None:
        """Hooks the last layer. Call it after FSDP2, whose hook prepares a result for backward."""
        self._last_layer.module.register_forward_hook(partial(Stage._keep_result, self))

    @contextlib.contextmanager
    def running(self, received: Tensor | None) -> Iterator[None]:
        """Wraps one pass of the model on what the previous stage has sent."""
        self.received = received
        self.is_running = True
        # A copy, since the next layer may work in place.
        self._unused_input = None if received is None else received.clone()
        try:
            with _without_user_hooks(self._hooks_on_output):
                yield
        finally:
            self.received = None
            self._unused_input = None
            self._result = None
            self.is_running = False

    def in_backward(self, received: Tensor | None) -> contextlib.AbstractContextManager[None]:
        """Wraps a backward pass, in which activation checkpointing may call the stubs again."""
        return self.running(received)

    def result(self) -> Tensor:
        """Returns the last layer's result, after `StageEnded`."""
        if self._result is None:
            raise TrainingError(
                f"the model reached a later stage before {self._last_layer.name}. For pp, "
                "layers must run in the order of their definition, and before the last modules."
            ) from None
        return require_tensor(self._result, self._last_layer.name)

    def check_for_nan(self, outputs: list[Tensor]) -> None:
        """Refuses a stage whose first pass has used a stub's NaN. Call it inside `running`."""
        if self.received is None or self._is_checked:
            return
        output = next((tensor for tensor in outputs if tensor.is_floating_point()), None)
        if output is None:
            return
        self._is_checked = True
        if output.isnan().any() and self.received.isfinite().all():
            raise TrainingError(
                "this pipeline stage gives NaN from a finite input. Either its weights hold NaN, "
                "or it uses something from an earlier stage besides the last layer's result. Move "
                "what is computed between layers into them, and give no role to an embedding "
                "that later layers need."
            )

    @abstractmethod
    def _make_stub(
        self, name: str, absent: Module, forward: Forward, *, held: set[Tensor]
    ) -> Module: ...

    @abstractmethod
    def _forward_hooks_of(self, model: Module) -> dict[int, Hook]: ...

    @abstractmethod
    def _nan_like(self, given: Tensor) -> Tensor: ...

    @abstractmethod
    def _skipped_embedding(self, embedding: Module) -> Forward:
        """Returns a `forward` that gives NaN in the embedding's shape and dtype."""

    def _skip_layer(self, name: str, /, *arguments: Any, **keywords: Any) -> Tensor:
        given = input_of(arguments, keywords, name)
        return self._nan_like(given) if given.is_floating_point() else given

    def _keep_result(self, _: Module, arguments: object, output: object) -> None:
        if self.is_running:
            self._result = output

    def _take_received(self, *arguments: object, **keywords: object) -> Tensor:
        if self.received is None:
            raise TrainingError(_ONLY_WHOLE)
        if self._unused_input is None:
            raise TrainingError(
                "the model runs its layers twice, and pp hands on only one result. Put both "
                "inputs in one batch."
            )
        taken = self._unused_input
        self._unused_input = None
        return taken


class RemoteModuleStub:
    """A base of each framework's module that takes the place of another stage's."""

    _remote_name = ""
    # Its children, parameters and buffers. Only tied parameters are here too.
    _remote_keys: Collection[str] = ()

    def _check_is_local(self: Module, key: str) -> None:
        """Raises, for `__getattr__`, if the attribute is on another stage."""
        if key in self._remote_keys and key not in dict(self.named_parameters()):
            raise AttributeError(
                f"{self._remote_name}.{key} is on another pipeline stage. Use it before "
                "elastic.parallelize, or go through model.named_parameters()."
            )


@contextlib.contextmanager
def _without_user_hooks(hooks: dict[int, Hook]) -> Iterator[None]:
    """Mutes the script's hooks on the model's output, which only the last stage has."""
    muted = {key: hook for key, hook in hooks.items() if package_of(hook) not in _OUR_PACKAGES}
    hooks.update(dict.fromkeys(muted, do_nothing))
    try:
        yield
    finally:
        hooks.update({key: hook for key, hook in muted.items() if key in hooks})


def do_nothing(*_: object) -> None:
    """Serves as a hook with no effect."""


def _end_stage(*arguments: object, **keywords: object) -> Tensor:
    raise StageEnded


def _size(module: Module) -> int:
    return sum(prod(parameter.shape) for parameter in module.parameters())
