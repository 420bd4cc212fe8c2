"""Runs a Paddle model again, and leaves no trace of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.frameworks.paddle import _compat, arrays
from elastic.frameworks.paddle.parallel.framework import PaddleFramework
from elastic.frameworks.paddle.state import layers
from elastic.frameworks.paddle.training import nested, seeds
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.recovery.state.metrics import uncounted_by_metrics
from elastic.runtime.review.repeats import unreduced


class ModelCall:
    """Implements `Repeatable` for a call of the model that the script has made itself."""

    def __init__(
        self, model: nn.Layer, grad_sync: GradSync, call: tuple[Any, dict[str, Any]]
    ) -> None:
        self._model = model
        self._grad_sync = grad_sync
        self._device: str = grad_sync.mesh.backend.device
        self._call = nested.map_tensors(_without_history, call)
        self._autocast: dict[str, Any] = {"enable": paddle.amp.is_autocast_enabled()}
        if self._autocast["enable"]:
            self._autocast["dtype"] = paddle.amp.get_autocast_dtype()

    def repeat_forward(self) -> list[Tensor]:
        with (
            paddle.enable_grad(),
            paddle.amp.auto_cast(**self._autocast),
            seeds.seeded(0, self._device),
            host_seeded(0),
            unreduced(self._grad_sync),
        ):
            arguments, keywords = nested.map_tensors(paddle.clone, self._call)
            output = self._model(*arguments, **keywords)
        return [tensor.detach() for tensor in nested.tensors_in(output)]

    def buffers_kept(self) -> contextlib.AbstractContextManager[None]:
        return model_kept(self._model, self._device, self._call)


def _without_history(tensor: Tensor) -> Tensor:
    detached = tensor.detach()
    detached.stop_gradient = tensor.stop_gradient
    return detached


@contextlib.contextmanager
def model_kept(model: nn.Layer, device: str, beside: object) -> Iterator[None]:
    """Undoes changes to its buffers, and to the script's objects that it or `beside` can reach."""
    # Such as a list of features, which a hook fills and the loss function empties.
    objects = ObjectState(PaddleFramework(device), {"model": model, "beside": beside})
    with buffers_restored(model), uncounted_by_metrics():
        yield
    objects.restore()


@contextlib.contextmanager
def buffers_restored(model: nn.Layer) -> Iterator[None]:
    """Gives the model its present buffers again afterwards, also where one was replaced."""
    kept = [
        (owner, name, buffer, buffer.detach().clone())
        for owner, name, buffer in layers.buffers(model)
    ]
    yield
    for owner, name, buffer, values in kept:
        # Through a view, since backward would refuse a buffer that it saw change.
        if buffer.size and buffer.is_contiguous():
            arrays.assign(_compat.alias(buffer), values)
        layers.put_back(owner, name, buffer)
