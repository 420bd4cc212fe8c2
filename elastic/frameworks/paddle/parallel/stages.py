"""Paddle's stand-ins for the layers of other pipeline stages."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.parallel.tensor import zeroed_where
from elastic.frameworks.paddle.training import nested
from elastic.runtime.parallel.stages import Forward, Stage, check_is_here


class PaddleStage(Stage):
    _is_in_backward = False

    @contextlib.contextmanager
    def in_backward(self, received: Tensor | None) -> Iterator[None]:
        """`recompute` may call the stand-ins again."""
        self._is_in_backward = True
        try:
            with self.running(received):
                yield
        finally:
            self._is_in_backward = False

    def _stand_in(self, name: str, absent: Any, forward: Forward, held: set[Tensor]) -> nn.Layer:
        return _StandIn(name, absent, partial(PaddleStage._call, self, forward), held)

    def _call(self, forward: Forward, /, *arguments: Any, **keywords: Any) -> Tensor:
        result: Tensor = forward(*arguments, **keywords)
        for given in nested.tensors_in((arguments, keywords)):
            if given.stop_gradient:
                continue
            if self._is_in_backward:
                # `recompute` crashes unless each of its inputs gets a gradient, so they get zeros.
                nothing = zeroed_where(paddle.ones([], "bool"), given).sum()
                result = result + nothing.astype(result.dtype)
            elif not paddle.is_grad_enabled() and given.isnan().any():
                # Inside `recompute`. Those zeros would turn to NaN in a norm after the embedding.
                given.stop_gradient = True
        return result

    def _forward_hooks_of(self, model: nn.Layer) -> dict[int, Callable[..., Any]]:
        return _compat.forward_hooks(model)

    def _nan_like(self, given: Tensor) -> Tensor:
        return paddle.full(given.shape, float("nan"), given.dtype)

    def _skipped_embedding(self, embedding: nn.Embedding) -> Forward:
        return partial(_skip_embedding, embedding.weight.dtype, embedding.weight.shape[1])


class _StandIn(nn.Layer):
    def __init__(self, name: str, absent: Any, forward: Forward, held: set[Tensor]) -> None:
        super().__init__()
        # The model's forward pass may read its layers' settings.
        vars(self).update({k: v for k, v in vars(absent).items() if not k.startswith("_")})
        vars(self)["forward"], self._stands_for = forward, name
        parameters = _compat.own_parameters(absent)
        for key, parameter in parameters.items():
            if parameter in held:
                self.add_parameter(key, parameter)
        self._elsewhere = {
            *_compat.own_sublayers(absent),
            *parameters,
            *_compat.own_buffers(absent),
        }

    def __getattr__(self, key: str) -> Any:
        check_is_here(self, key)
        return super().__getattr__(key)


def _skip_embedding(dtype: Any, width: int, x: Tensor) -> Tensor:
    return paddle.full([*x.shape, width], float("nan"), dtype)
