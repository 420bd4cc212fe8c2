"""Runs a block of a fleet model on made-up outputs of its columns, to see what its rows get.

Fleet's layers are replaced with stubs meanwhile, so a trial takes little time and no other rank.
"""

import contextlib
import inspect
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any, Literal, NoReturn, cast
from unittest import mock

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.communication.group import Group
from paddle.jit.dy2static.program_translator import ProgramTranslator

from elastic.dtypes import Array
from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.parallel.framework import PaddleFramework
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.recovery.state.rng import global_generators

log = logging.getLogger(__name__)

# By a column's name: for each feature of its output, which of a fixed series of random ones it is.
Features = Mapping[str, Array]
_Call = tuple[tuple[Any, ...], dict[str, Any]]

_BATCH = 2
_TOKENS = 4
_COUNTS_HEADS = re.compile(r"heads|n_?head$|n_kv_head$|num_head$|head_num|head_count")


class _Stop(BaseException):
    """Ends a forward pass that has shown enough. The script's `except Exception` lets it by."""


@dataclass(eq=False)
class _ShapeOnly:
    """Stands in for a stub's parameter, so that no block can change that, and none is copied."""

    shape: list[int]
    dtype: object
    fused_parts: Sequence[int]


class BlockTrial:
    """Runs the blocks of one model. `columns` give sharded outputs, and `rows` take such inputs."""

    def __init__(
        self, layers: dict[str, nn.Layer], columns: Collection[str], rows: Collection[str]
    ) -> None:
        self._layers = layers
        self._seeds = {name: seed for seed, name in enumerate(sorted(columns), start=1)}
        self._rows = rows
        self._weight = layers[min(columns)].weight
        # Any other `forward` may be compiled, or belong to `parallelize`.
        self._patched = [
            name
            for name, layer in layers.items()
            if "forward" in vars(layer)
            or not inspect.isfunction(inspect.getattr_static(layer, "forward"))
        ]
        self._block = ""
        self._call: _Call = ((), {})
        self._features: Features = {}
        self._scale = 1
        self._awaited: set[str] = set()
        self._inputs: dict[str, Array] = {}

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Puts the stubs in place, and afterwards undoes whatever the runs have changed."""
        device = devices.device_of(self._weight)
        with contextlib.ExitStack() as undo:
            undo.callback(ObjectState(PaddleFramework(device), self._layers).restore)
            for generator in global_generators(device).values():
                undo.callback(generator.set, generator.get())
            # Other ranks may not be in a trial, and would never answer.
            undo.enter_context(mock.patch.object(Group, "process_group", property(_communicate)))
            # A compiled function would keep the stubs.
            undo.enter_context(mock.patch.object(ProgramTranslator(), "enable_to_static", False))
            undo.enter_context(paddle.no_grad())
            # A GPU's attention kernels take only 16 bits.
            is_bfloat16 = self._weight.dtype == paddle.bfloat16
            dtype: Literal["bfloat16", "float16"] = "bfloat16" if is_bfloat16 else "float16"
            undo.enter_context(paddle.amp.auto_cast(device.startswith("gpu"), dtype=dtype))
            # Paddle's annotation leaves out that a hook may return None.
            keep = cast(Callable[[nn.Layer, Tensor], Tensor], partial(_keep_values, undo, set()))
            for name, layer in self._layers.items():
                layer.training = False
                for hooks in _compat.hook_tables(layer):
                    hooks.clear()
                if name in self._seeds or name in self._rows or _is_fleets(layer):
                    vars(layer)["forward"] = partial(self._stub, name)
                    _hide_parameters(layer)
                layer.register_forward_pre_hook(keep)
            yield

    def choose(self, block: str) -> dict[str, Array] | None:
        """Makes it the block to run. Returns what `run` does, or None if no arguments fit it."""
        self._block = block
        for call in self._calls_of(block):
            self._call = call
            inputs = self.run({})
            if inputs:
                return inputs
        return None

    def run(self, features: Features, scale: int = 1) -> dict[str, Array] | None:
        """Returns each row's input as `[tokens, features]`, or None if the block fails.

        With a `scale`, the block has that many times its features and heads, as on a lower degree.
        """
        self._features = features
        self._scale = scale
        self._awaited = {row for row in self._rows if is_inside(row, self._block)}
        self._inputs = {}
        with contextlib.ExitStack() as undo:
            for name, layer in self._layers.items() if scale > 1 else ():
                if is_inside(name, self._block):
                    undo.enter_context(mock.patch.dict(vars(layer), _more_heads(layer, scale)))
            has_run = self._try(self._block, self._call)
        return self._inputs if has_run else None

    def _try(self, name: str, call: _Call) -> bool:
        try:
            self._layers[name](*call[0], **call[1])
        except _Stop:
            pass
        except Exception as error:
            log.debug("a trial of %s has failed: %r", name or "the model", error)
            return False
        return True

    def _calls_of(self, block: str) -> Iterator[_Call]:
        """Yields made-up arguments, and then those that the layers around it make of theirs."""
        yield from self._made_up_calls(block)
        for outer in enclosing(block):
            for call in self._made_up_calls(outer):
                yield from self._passed_on(outer, call, block)

    def _passed_on(self, outer: str, call: _Call, block: str) -> list[_Call]:
        passed: list[_Call] = []

        def record(*arguments: Any, **keywords: Any) -> NoReturn:
            passed.append((arguments, keywords))
            raise _Stop

        self._features = {}
        self._scale = 1
        self._awaited = set()
        with mock.patch.dict(vars(self._layers[block]), forward=record):
            self._try(outer, call)
        return passed

    def _made_up_calls(self, name: str) -> Iterator[_Call]:
        layer = self._layers[name]
        if _compat.wrapped_attribute(layer) or any(is_inside(own, name) for own in self._patched):
            return
        first = next(own for own in self._layers if own in self._seeds and is_inside(own, name))
        width = self._layers[first].weight.shape[0]
        states = self._random([_BATCH, _TOKENS], np.arange(width), seed=0)
        tokens = paddle.to_tensor(np.zeros((_BATCH, _TOKENS), np.int64), place=states.place)
        required = [
            parameter
            for parameter in inspect.signature(layer.forward).parameters.values()
            if parameter.default is parameter.empty
            and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        for given in (states, states[0], tokens):
            # As for a mask, and then as for a query, a key and a value.
            yield (given, *[None] * (len(required) - 1)), {}
            if len(required) > 1:
                yield (given,) * len(required), {}

    def _stub(self, name: str, given: Tensor, *_: object, **__: object) -> Tensor:
        """Stands in for a parallel layer. Its output does not depend on its input's values."""
        layer = self._layers[name]
        if not hasattr(layer, "weight"):
            _communicate(layer)
        width = layer.weight.shape[1]
        if name in self._seeds:
            features = self._features.get(name, np.arange(width * self._scale))
            return self._random(given.shape[:-1], features, seed=self._seeds[name])
        if name in self._awaited:
            self._record(name, given)
        if vars(layer).get("gather_output"):
            width *= layer.world_size
        leading = given.shape if "num_embeddings" in vars(layer) else given.shape[:-1]
        return self._random(leading, np.arange(width), seed=0)

    def _record(self, row: str, given: Tensor) -> None:
        width = self._layers[row].weight.shape[0] * self._scale
        if given.shape[-1] != width:
            raise ValueError(f"{row} takes {width} features, and has got {given.shape[-1]}")
        is_narrow = given.dtype in (paddle.float16, paddle.bfloat16)
        # In float16, so that the comparison can tell how precise they are.
        values = given.astype("float32").numpy().astype(np.float16 if is_narrow else np.float32)
        self._inputs[row] = values.reshape(-1, width)
        self._awaited.remove(row)
        if not self._awaited:
            raise _Stop

    def _random(self, leading: list[int], features: Array, *, seed: int) -> Tensor:
        series = _series(seed, count=int(features.max()) + 1, tokens=prod(leading))
        values = np.ascontiguousarray(series[features].T).reshape(*leading, -1)
        return paddle.to_tensor(values, place=self._weight.place).astype(self._weight.dtype)


def is_inside(name: str, outer: str) -> bool:
    """Returns whether the layer of that name is `outer` or a part of it."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def enclosing(name: str) -> Iterator[str]:
    """Yields the names of the layers around one, from its parent to the model."""
    while name:
        name = name.rpartition(".")[0]
        yield name


@lru_cache(maxsize=16)
def _series(seed: int, *, count: int, tokens: int) -> Array:
    """Returns random features, of which the first ones are the same for any `count`."""
    return np.random.default_rng(seed).standard_normal((count, tokens), np.float32)


def _hide_parameters(layer: nn.Layer) -> None:
    table: Any = _compat.own_parameters(layer)
    for key, own in table.items():
        if isinstance(own, Tensor):
            table[key] = _ShapeOnly(own.shape, own.dtype, getattr(own, "fused_parts", ()))


def _keep_values(undo: contextlib.ExitStack, kept: set[int], layer: nn.Layer, _: object) -> None:
    """Has the parameters and buffers of a layer and its children restored, before it runs."""
    for owner in (layer, *layer.children()):
        tensors = [*_compat.own_parameters(owner).values(), *_compat.own_buffers(owner).values()]
        for tensor in tensors:
            if isinstance(tensor, Tensor) and _compat.has_memory(tensor) and id(tensor) not in kept:
                kept.add(id(tensor))
                undo.callback(_restore_if_changed, tensor, tensor.numpy())


def _restore_if_changed(tensor: Tensor, values: Array) -> None:
    # A write would fail the backward pass of a graph that has saved the tensor.
    if tensor.numpy().tobytes() != values.tobytes():
        tensor.set_value(values)


def _is_fleets(layer: nn.Layer) -> bool:
    """Returns whether it is one of fleet's parallel layers, and not a block that has a group."""
    has_group = vars(layer).get("model_parallel_group") is not None
    return has_group and (hasattr(layer, "weight") or not layer.sublayers())


def _more_heads(layer: nn.Layer, scale: int) -> dict[str, int]:
    counts = {name: value for name, value in vars(layer).items() if type(value) is int}
    return {name: value * scale for name, value in counts.items() if _COUNTS_HEADS.search(name)}


def _communicate(_: object) -> NoReturn:
    raise RuntimeError("it communicates with other ranks")
