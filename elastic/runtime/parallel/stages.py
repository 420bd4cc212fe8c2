"""One pipeline stage of an unchanged model: its own forward pass, with stubs for the rest.

A stub gives NaN, so that a model which uses more than the previous layer's result shows it.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import partial
from math import prod
from typing import Any

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.parallel.framework import Hook, package_of
from elastic.runtime.parallel.plan import Module, Roles
from elastic.sharding import partition

# MERGED
# What passes from one layer to the next: its first argument, and its result.


def checked(value: Any, name: str) -> Tensor:
    if not hasattr(value, "backward"):
        raise TrainingError(
            f"sp and pp need a layer to take one tensor as its first argument and to return one, "
            f"but {name} has a {type(value).__name__} there."
        )
    return value


def input_of(arguments: tuple[Any, ...], keywords: dict[str, Any], name: str) -> Tensor:
    return checked(next(iter((*arguments, *keywords.values())), None), name)


def with_input(
    new: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if arguments:
        return (new, *arguments[1:]), keywords
    return (), keywords | {next(iter(keywords)): new}


Forward = Callable[..., Tensor]

ONLY_A_STAGE = (
    "this rank has only one pipeline stage of the model. Use step.forward_backward to train it, "
    "and call it under {}.no_grad() to evaluate it."
)
# Whose hooks on the model every stage needs. torch's are those of FSDP2.
_OUR_PACKAGES = ("elastic", "torch")
_ONLY_WHOLE = "with pp, only the whole model can be called, and no part of it."


def stages_of_modules(roles: Roles, pp: int) -> dict[str, int]:
    """By name. What is in none of these is on every stage."""
    costs = [_size(role.module) for role in roles["layer"]]
    # An embedding is only looked up, but a head is multiplied.
    costs[-1] += sum(_size(role.module) for role in roles["head"])
    stages = dict(
        zip((it.name for it in roles["layer"]), partition.into_stages(costs, pp), strict=True)
    )
    outside = {role.name: 0 for role in roles["embedding"]}
    outside |= {role.name: pp - 1 for role in (*roles["last"], *roles["head"])}
    return stages | {name: at for name, at in outside.items() if stage_of(name, stages) is None}


def stage_of(name: str, stages: dict[str, int]) -> int | None:
    while name and name not in stages:
        name = name.rpartition(".")[0]
    return stages.get(name)


class StageEnded(Exception):
    """The model has come to a layer of a later stage. `Root` catches it, if that is running."""

    def __str__(self) -> str:
        return _ONLY_WHOLE


class Stage(ABC):
    def __init__(
        self, model: Module, roles: Roles, stages: dict[str, int], own: int, held: set[Tensor]
    ) -> None:
        """`held` are this stage's parameters. A tied one keeps all its names."""
        self.received: Tensor | None = None
        self.is_running = self._is_checked = False
        self._untaken: Tensor | None = None
        self._result: Any = None
        is_last = own == max(stages.values())
        self._hooks_on_output = {} if is_last else self._forward_hooks_of(model)
        earlier = [it.name for it in roles["layer"] if stages[it.name] < own]
        self._last = [it for it in roles["layer"] if stages[it.name] == own][-1]
        modules = dict(model.named_modules(remove_duplicate=False))
        for name, stage in stages.items():
            if stage == own:
                continue
            forward: Forward = _end_stage
            if earlier[-1:] == [name]:
                forward = partial(Stage._take_received, self)
            elif name in earlier:
                forward = partial(Stage._skip_layer, self, name)
            elif stage < own:
                forward = self._skipped_embedding(modules[name])
            parent, _, key = name.rpartition(".")
            setattr(modules[parent], key, self._make_stub(name, modules[name], forward, held))

    def __deepcopy__(self, _: object) -> "Stage":
        return self

    def watch_last_layer(self) -> None:
        """After FSDP2, whose own hook prepares the result for backward."""
        self._last.module.register_forward_hook(partial(Stage._keep_result, self))

    @contextlib.contextmanager
    def running(self, received: Tensor | None) -> Iterator[None]:
        self.received = received
        self.is_running = True
        # A copy, since the next layer may work in place.
        self._untaken = None if received is None else received.clone()
        try:
            with _without_user_hooks(self._hooks_on_output):
                yield
        finally:
            self.received = self._untaken = self._result = None
            self.is_running = False

    def in_backward(self, received: Tensor | None) -> contextlib.AbstractContextManager[None]:
        """Activation checkpointing may call the stubs again."""
        return self.running(received)

    def result(self) -> Tensor:
        """Once it has ended."""
        if self._result is None:
            raise TrainingError(
                f"the model reached a later stage before {self._last.name}. For pp, "
                "layers must run in the order of their definition, and before the last modules."
            ) from None
        return checked(self._result, self._last.name)

    def check_needs_no_more(self, result: Tensor) -> None:
        """The first time, while it is running."""
        if self.received is None or self._is_checked:
            return
        self._is_checked = True
        if result.isnan().any() and self.received.isfinite().all():
            raise TrainingError(
                "this pipeline stage gives NaN from a finite input. Either its weights hold NaN, "
                "or it uses something from an earlier stage besides the last layer's result. Move "
                "what is computed between layers into them, and give no role to an embedding "
                "that later layers need."
            )

    def check_first_needs_no_more(self, results: list[Tensor]) -> None:
        if first := [it for it in results if it.is_floating_point()][:1]:
            self.check_needs_no_more(*first)

    @abstractmethod
    def _make_stub(
        self, name: str, absent: Module, forward: Forward, held: set[Tensor]
    ) -> Module: ...

    @abstractmethod
    def _forward_hooks_of(self, model: Module) -> dict[int, Hook]: ...

    @abstractmethod
    def _nan_like(self, given: Tensor) -> Tensor: ...

    @abstractmethod
    def _skipped_embedding(self, embedding: Module) -> Forward: ...

    def _skip_layer(self, name: str, /, *arguments: Any, **keywords: Any) -> Tensor:
        given = input_of(arguments, keywords, name)
        return self._nan_like(given) if given.is_floating_point() else given

    def _keep_result(self, _: Module, arguments: Any, output: Any) -> None:
        if self.is_running:
            self._result = output

    def _take_received(self, *arguments: Any, **keywords: Any) -> Tensor:
        if self.received is None:
            raise TrainingError(_ONLY_WHOLE)
        if self._untaken is None:
            raise TrainingError(
                "the model runs its layers twice, and pp hands on only one result. Put both "
                "inputs in one batch."
            )
        taken = self._untaken
        self._untaken = None
        return taken


def check_is_local(stub: Module, key: str) -> None:
    """For a stub's `__getattr__`."""
    elsewhere: Collection[str] = vars(stub).get("_remote_keys", ())
    if key in elsewhere and key not in dict(stub.named_parameters()):
        raise AttributeError(
            f"{stub._remote_name}.{key} is on another pipeline stage. Use it before "
            "elastic.parallelize, or go through model.named_parameters()."
        )


@contextlib.contextmanager
def _without_user_hooks(hooks: dict[int, Hook]) -> Iterator[None]:
    """They are written for the model's output, which only the last stage has."""
    muted = {key: hook for key, hook in hooks.items() if package_of(hook) not in _OUR_PACKAGES}
    hooks.update(dict.fromkeys(muted, _do_nothing))
    try:
        yield
    finally:
        hooks.update({key: hook for key, hook in muted.items() if key in hooks})


def _do_nothing(*_: object) -> None:
    pass


def _end_stage(*arguments: Any, **keywords: Any) -> Tensor:
    raise StageEnded


def _size(module: Module) -> int:
    return sum(prod(parameter.shape) for parameter in module.parameters())
