"""Paddle's part in the passes of `step.forward_backward` and `job.evaluate`."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat, arrays, devices
from elastic.frameworks.paddle.distributed.device_ops import Streams
from elastic.frameworks.paddle.grad.data_parallel import check_is_layer, grad_sync_of
from elastic.frameworks.paddle.grad.sync import PaddleGradSync
from elastic.frameworks.paddle.optim.scaler import scale_of
from elastic.frameworks.paddle.parallel.framework import PaddleFramework
from elastic.frameworks.paddle.review import repeated_calls
from elastic.frameworks.paddle.review.live_objects import LEAVES
from elastic.frameworks.paddle.state import layers
from elastic.frameworks.paddle.training import batches, nested
from elastic.frameworks.paddle.training.loss import objective_of
from elastic.runtime.backend import LossFunction, WeightFunction
from elastic.runtime.data.sampler import LoadedMicroBatch
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.objective import Objective
from elastic.runtime.passes import EvaluationRunner, MicroBatchRunner, ModelRunner


def forward_backward(
    mesh: JobMesh,
    model: nn.Layer,
    loaded: list[LoadedMicroBatch],
    *,
    loss_fn: LossFunction | None,
    weight: WeightFunction | None,
    scaler: Any,
) -> Tensor:
    """Implements `Backend.forward_backward`."""
    grad_sync = grad_sync_of(model, mesh)
    if not paddle.is_grad_enabled():
        raise TrainingError("forward_backward needs gradients. Call it outside paddle.no_grad().")
    runner = PaddleMicroBatchRunner(
        model, grad_sync, loaded, loss_fn=loss_fn, weight=weight, scaler=scaler
    )
    with Streams.running_ahead():
        loss: Tensor = runner.run()
    return loss


class _PaddleRunner(ModelRunner):
    framework_type = PaddleFramework

    def _objective_of(self, parallel_context: Any, loss_fn: LossFunction | None) -> Objective:
        return objective_of(self._model, parallel_context, loss_fn)

    def _begin_pass(self, batch: Any) -> Any:
        return batches.on_device(batch, self._device)


class PaddleMicroBatchRunner(_PaddleRunner, MicroBatchRunner):
    """Runs one step's micro-batches."""

    def buffers_kept(self) -> AbstractContextManager[None]:
        return repeated_calls.model_kept(self._model, self._device, vars(self._objective))

    def _for_scaling(self, loss: Tensor) -> Tensor:
        return loss.astype("float64")

    def _hook_unless_finite(self, loss: Tensor) -> Callable[[Tensor], Tensor] | None:
        if loss.place.is_cpu_place():
            return super()._hook_unless_finite(loss)
        # The device chooses, so that the host need not wait for the loss.
        is_finite = loss.detach().isfinite().reshape([])

        def zero_unless_finite(gradient: Tensor) -> Tensor:
            if not gradient.is_dense():
                return gradient
            return paddle.where(is_finite, gradient, paddle.zeros_like(gradient))

        return zero_unless_finite

    def _scale_of(self, scaler: Any) -> float | Tensor:
        return scale_of(scaler, self._mesh)

    def _float64_zero(self) -> Tensor:
        return paddle.zeros([], "float64")

    def _as_float64(self, tensor: Tensor) -> Tensor:
        # `_for_scaling` has seen to it.
        return tensor

    def _zero_gradients_of(self, output: object) -> None:
        for result in nested.results_in(output):
            result.register_hook(paddle.zeros_like)

    def _leaves_of(self, loss: Tensor) -> set[Tensor]:
        # All that a loss could reach, since Paddle's graph does not name its leaves.
        if not LEAVES.has_searched:
            LEAVES.search()
        leaves = {*self._grad_sync.specs, *LEAVES.all().values()}
        return {leaf for leaf in leaves if not leaf.stop_gradient}

    @staticmethod
    def _zeroed(gradient: Tensor) -> Tensor:
        # A sparse one comes from inside the model, and so is zero already.
        return paddle.zeros_like(gradient) if gradient.is_dense() else gradient

    def _autocast_off(self) -> AbstractContextManager[object]:
        return paddle.amp.auto_cast(enable=False)

    def _buffers_restored(self) -> AbstractContextManager[object]:
        return repeated_calls.buffers_restored(self._model)


class PaddleEvaluator(_PaddleRunner, EvaluationRunner):
    """Runs forward passes, after which the model is as it was."""

    def __init__(self, mesh: JobMesh, model: nn.Layer, loss_fn: LossFunction | None) -> None:
        check_is_layer(model, mesh)
        super().__init__(mesh, model, PaddleGradSync.find(model), loss_fn)

    @contextlib.contextmanager
    def _eval_mode(self, seed: int) -> Iterator[None]:
        with (
            paddle.no_grad(),
            self._framework.seeded(seed),
            _layers_in_eval_mode(self._model),
            _first_ranks_buffers(self._model, self._mesh),
        ):
            yield


@contextlib.contextmanager
def _layers_in_eval_mode(model: nn.Layer) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
    with _compat.keeping_train_mode():
        model.eval()
        try:
            yield
        finally:
            # A layer's own `train` may do more than set the flag, such as unmerge an adapter.
            for layer, was_training in modes:
                if was_training and not layer.training:
                    layer.train()
                elif layer.training and not was_training:
                    layer.eval()


@contextlib.contextmanager
def _first_ranks_buffers(model: nn.Layer, mesh: JobMesh) -> Iterator[None]:
    """Gives every data rank the buffers that a checkpoint would hold, and then its own again."""
    # The others are caches, which the model may rebuild.
    persistent = [
        (owner, name, buffer, buffer.detach().clone())
        for owner, name, buffer in layers.buffers(model)
        if _compat.is_persistable(owner, name) and buffer.size and buffer.is_contiguous()
    ]
    try:
        if mesh.data_size > 1:
            for _, _, buffer, _ in persistent:
                if devices.device_of(buffer) == mesh.backend.device:
                    mesh.group("dp", "sharding").broadcast(_compat.alias(buffer), 0)
        yield
    finally:
        for owner, name, buffer, values in persistent:
            # Through a view, since a backward pass that is still to come may have saved it.
            arrays.assign(_compat.alias(buffer), values)
            layers.put_back(owner, name, buffer)
