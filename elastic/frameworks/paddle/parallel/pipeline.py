"""The Paddle side of pipeline parallelism: stubs for other stages, and tensor operations."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.dtypes import DType
from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.arrays import TO_PADDLE
from elastic.frameworks.paddle.parallel.tensor import zeroed_where
from elastic.frameworks.paddle.training import nested, seeds
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.parallel.pipeline import Pipeline
from elastic.runtime.parallel.stages import (
    ONLY_A_STAGE,
    Forward,
    RemoteModuleStub,
    Stage,
    StageEnded,
)


class PaddleStage(Stage):
    """A stage of a Paddle model."""

    _is_in_backward = False

    @contextlib.contextmanager
    def in_backward(self, received: Tensor | None) -> Iterator[None]:
        """Wraps a backward pass, in which `recompute` may call the stubs again."""
        self._is_in_backward = True
        try:
            with self.running(received):
                yield
        finally:
            self._is_in_backward = False

    def _make_stub(
        self, name: str, absent: Any, forward: Forward, *, held: set[Tensor]
    ) -> nn.Layer:
        return _PaddleStub(name, absent, partial(PaddleStage._call, self, forward), held=held)

    def _call(self, forward: Forward, /, *arguments: Any, **keywords: Any) -> Tensor:
        """Runs a stub, in a way that is safe under `recompute`."""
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


class _PaddleStub(RemoteModuleStub, nn.Layer):
    """Takes the place of another stage's layer, with its settings and any tied weights."""

    def __init__(self, name: str, absent: Any, forward: Forward, *, held: set[Tensor]) -> None:
        super().__init__()
        # The model's forward pass may read its layers' settings.
        vars(self).update({key: value for key, value in vars(absent).items() if key[0] != "_"})
        vars(self)["forward"] = forward
        self._remote_name = name
        parameters = _compat.own_parameters(absent)
        for key, parameter in parameters.items():
            if parameter in held:
                self.add_parameter(key, parameter)
        self._remote_keys = {
            *_compat.own_sublayers(absent),
            *parameters,
            *_compat.own_buffers(absent),
        }

    def __getattr__(self, key: str) -> Any:
        self._check_is_local(key)
        return super().__getattr__(key)


def _skip_embedding(dtype: Any, width: int, x: Tensor) -> Tensor:
    return paddle.full([*x.shape, width], float("nan"), dtype)


class PaddlePipeline(Pipeline):
    """A pipeline of Paddle tensors."""

    tensor_type = Tensor

    def call(self, model: Callable[[], Any]) -> Any:
        """Evaluates the model one stage after another, and gives each the last one's output."""
        if paddle.is_grad_enabled():
            raise TrainingError(ONLY_A_STAGE.format("paddle"))
        # All stages draw once, so that they go on to sample the same tokens from the output.
        seed = int(paddle.randint(0, 2**31 - 1)[0])
        with seeds.seeded(derive_seed(seed, self._index), self._mesh.backend.device):
            return self._call_on_all_stages(model)

    def _empty(self, shape: list[int], dtype: DType) -> Tensor:
        return paddle.empty(shape, TO_PADDLE[dtype])

    def _detached(self, tensor: Tensor) -> Tensor:
        return tensor.detach().contiguous()

    def _tensors_in(self, output: Any) -> list[Tensor]:
        return nested.tensors_in(output)

    def _require_gradient(self, received: Tensor) -> None:
        received.stop_gradient = not received.is_floating_point()

    def _run_backward(self, outputs: list[Tensor], gradients: list[Tensor | None]) -> None:
        (output,) = outputs
        if not output.stop_gradient:
            output.backward(gradients[0])

    def _gradient_of(self, received: Tensor) -> Tensor:
        if received.grad is None:
            return paddle.zeros_like(received)
        return self._detached(received.grad)


@dataclass(eq=False)
class RootForward:
    """Replaces the model's `forward`, to end the pass early on a stage before the last."""

    # Under this name, `inspect.signature` finds it.
    __wrapped__: Callable[..., Any]
    pipeline: PaddlePipeline

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        pipeline = self.pipeline
        if not pipeline.stage.is_running:
            return pipeline.call(partial(self, *arguments, **keywords))
        try:
            return self.__wrapped__(*arguments, **keywords)
        except StageEnded:
            return [pipeline.stage.result()]
