"""A pipeline stage's tensors and backward passes, in Paddle."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from elastic.dtypes import Array, DType
from elastic.frameworks.paddle.arrays import TO_PADDLE
from elastic.frameworks.paddle.training import nested, seeds
from elastic.runtime.errors import TrainingError
from elastic.runtime.order import derived
from elastic.runtime.parallel.pipeline import Pipeline
from elastic.runtime.parallel.stages import ONLY_A_STAGE, StageEnded


class PaddlePipeline(Pipeline):
    tensor_type = Tensor

    def call(self, model: Callable[[], Any]) -> Any:
        """For evaluation: one stage after another, and each gets the last one's output."""
        if paddle.is_grad_enabled():
            raise TrainingError(ONLY_A_STAGE.format("paddle"))
        # All stages draw once, so that they go on to sample the same tokens from the output.
        seed = int(paddle.randint(0, 2**31 - 1)[0])
        with seeds.seeded(derived(seed, self._index), self._mesh.trainer.device):
            return self._call_on_all_stages(model)

    def _empty(self, shape: list[int], dtype: DType) -> Tensor:
        return paddle.empty(shape, TO_PADDLE[dtype])

    def _from_numpy(self, array: Array) -> Tensor:
        return paddle.to_tensor(array)

    def _to_numpy(self, tensor: Tensor) -> Array:
        return tensor.numpy()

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
class Root:
    """The model's own forward pass, which ends early on a stage before the last."""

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
