"""One pipeline stage of an unchanged model: its own forward pass, with stand-ins for the rest.

A stand-in gives NaN, so that a model which uses more than the previous layer's result shows it.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from elastic.frameworks.torch.parallel import layers
from elastic.frameworks.torch.parallel.plan import Roles
from elastic.runtime.errors import TrainingError
from elastic.sharding import partition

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


class Stage:
    def __init__(
        self, model: nn.Module, roles: Roles, stages: dict[str, int], own: int, held: set[Tensor]
    ) -> None:
        """`held` are this stage's parameters. A tied one keeps all its names."""
        self.received: Tensor | None = None
        self.result: Any = None
        self.is_running = self._is_taken = False
        earlier = [it.name for it in roles["layer"] if stages[it.name] < own]
        self.last_layer, self._last = [it for it in roles["layer"] if stages[it.name] == own][-1][
            :2
        ]
        for name, stage in stages.items():
            if stage == own:
                continue
            module = model.get_submodule(name)
            forward: Callable[..., Tensor] = _end_stage
            if earlier[-1:] == [name]:
                forward = partial(Stage._take_received, self)
            elif name in earlier:
                forward = partial(_skip_layer, name)
            elif isinstance(module, nn.Embedding):
                forward = partial(_skip_embedding, module.weight.dtype, module.embedding_dim)
            model.set_submodule(name, _StandIn(name, module, forward, held))

    def __deepcopy__(self, _: object) -> "Stage":
        return self

    def watch_last_layer(self) -> None:
        """After FSDP2, whose own hook prepares the result for backward."""
        self._last.register_forward_hook(partial(Stage._keep_result, self))

    @contextlib.contextmanager
    def running(self, received: Tensor | None) -> Iterator[None]:
        self.received, self.is_running, self._is_taken = received, True, False
        try:
            yield
        finally:
            self.received, self.result, self.is_running = None, None, False

    def _keep_result(self, _: nn.Module, arguments: Any, output: Any) -> None:
        if self.is_running:
            self.result = output

    def _take_received(self, *arguments: Any, **keywords: Any) -> Tensor:
        if self.received is None:
            raise TrainingError(_ONLY_WHOLE)
        if self._is_taken:
            raise TrainingError(
                "the model runs its layers twice, and pp hands on only one result. Put both "
                "inputs in one batch."
            )
        self._is_taken = True
        # A copy, since the next layer may work in place.
        return self.received.clone()


class _StandIn(nn.Module):
    def __init__(
        self, name: str, absent: nn.Module, forward: Callable[..., Tensor], held: set[Tensor]
    ) -> None:
        super().__init__()
        # The model's forward pass may read its layers' settings.
        vars(self).update({k: v for k, v in vars(absent).items() if not k.startswith("_")})
        self.forward, self._stands_for = forward, name
        self._elsewhere = {*absent._modules, *absent._parameters, *absent._buffers}
        for key, parameter in absent.named_parameters(recurse=False):
            if parameter in held:
                self.register_parameter(key, parameter)

    def __getattr__(self, key: str) -> Any:
        if key in vars(self).get("_elsewhere", ()) and key not in self._parameters:
            raise AttributeError(
                f"{self._stands_for}.{key} is on another pipeline stage. Use it before "
                "elastic.parallelize, or go through model.named_parameters()."
            )
        return super().__getattr__(key)


def _end_stage(*arguments: Any, **keywords: Any) -> Tensor:
    raise StageEnded


def _skip_layer(name: str, *arguments: Any, **keywords: Any) -> Tensor:
    given = layers.input_of(arguments, keywords, name)
    return (
        given.new_full((), float("nan")).expand(given.shape) if given.is_floating_point() else given
    )


def _skip_embedding(dtype: Any, width: int, input: Tensor) -> Tensor:
    return input.new_full((), float("nan"), dtype=dtype).expand(*input.shape, width)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
