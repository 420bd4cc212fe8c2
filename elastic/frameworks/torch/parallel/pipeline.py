"""A pipeline stage's tensors and backward passes, in torch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from elastic.dtypes import Array, DType
from elastic.frameworks.torch.arrays import TO_TORCH
from elastic.frameworks.torch.training import nested, seeds
from elastic.runtime.errors import TrainingError
from elastic.runtime.order import derived
from elastic.runtime.parallel.pipeline import Pipeline
from elastic.runtime.parallel.stages import ONLY_A_STAGE


class TorchPipeline(Pipeline):
    tensor_type = Tensor
    # Of the earlier stages' routers, which follow the last layer's result. Set while it runs.
    router_sums: Tensor | None = None

    def call(self, model: Callable[[], Any]) -> Any:
        """For evaluation: one stage after another, and each gets the last one's output."""
        if torch.is_grad_enabled():
            raise TrainingError(ONLY_A_STAGE.format("torch"))
        # All stages draw once, so that they go on to sample the same tokens from the output.
        seed = int(torch.randint(2**62, (), device="cpu"))
        with seeds.seeded(derived(seed, self._index), self._mesh.trainer.device):
            return self._call_on_all_stages(model)

    @contextlib.contextmanager
    def running(self, inputs: list[Tensor]) -> Iterator[None]:
        self.router_sums = inputs[1] if len(inputs) > 1 else None
        try:
            with super().running(inputs):
                yield
        finally:
            self.router_sums = None

    def _empty(self, shape: list[int], dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=TO_TORCH[dtype], device=self._mesh.trainer.device)

    def _from_numpy(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._mesh.trainer.device)

    def _to_numpy(self, tensor: Tensor) -> Array:
        return tensor.cpu().numpy()

    def _detached(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._mesh.trainer.device).contiguous()

    def _tensors_in(self, output: Any) -> list[Tensor]:
        return nested.tensors_in(output)

    def _require_gradient(self, received: Tensor) -> None:
        received.requires_grad_(received.is_floating_point() or received.is_complex())

    def _run_backward(self, outputs: list[Tensor], gradients: list[Tensor | None]) -> None:
        trained = [index for index, output in enumerate(outputs) if output.requires_grad]
        if trained:
            torch.autograd.backward([outputs[i] for i in trained], [gradients[i] for i in trained])

    def _gradient_of(self, received: Tensor) -> Tensor:
        return torch.zeros_like(received) if received.grad is None else received.grad.contiguous()
