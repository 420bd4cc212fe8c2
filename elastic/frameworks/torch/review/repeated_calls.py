"""Runs a torch model again, and leaves no trace of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.parallel.framework import TorchFramework
from elastic.frameworks.torch.training import nested, seeds
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.review.repeats import unreduced


class ModelCall:
    """Implements `Repeatable` for a call of the model that the script has made itself."""

    def __init__(
        self, model: nn.Module, grad_sync: GradSync, call: tuple[Any, dict[str, Any]]
    ) -> None:
        self._model = model
        self._grad_sync = grad_sync
        self._device: torch.device = grad_sync.mesh.backend.device
        self._call = nested.map_tensors(_without_history, call)
        kind = self._device.type
        self._autocast_dtype = torch.get_autocast_dtype(kind)
        self._autocasts = torch.is_autocast_enabled(kind)

    def repeat_forward(self) -> list[Tensor]:
        with (
            torch.enable_grad(),
            torch.autocast(self._device.type, self._autocast_dtype, enabled=self._autocasts),
            seeds.seeded(0, self._device),
            host_seeded(0),
            unreduced(self._grad_sync),
        ):
            torch.clear_autocast_cache()
            arguments, keywords = nested.map_tensors(Tensor.clone, self._call)
            output = self._model(*arguments, **keywords)
        for unit in filter(_compat.is_fully_sharded, self._model.modules()):
            type(unit).reshard(unit)  # type: ignore[attr-defined]
        return [tensor.detach() for tensor in nested.tensors_in(output)]

    def buffers_kept(self) -> contextlib.AbstractContextManager[None]:
        return model_kept(self._model, self._device, self._call)


def _without_history(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def model_kept(model: nn.Module, device: torch.device, beside: object) -> Iterator[None]:
    """Undoes changes to its buffers, and to the script's objects that it or `beside` can reach."""
    # Such as a list of features, which a hook fills and the loss function empties.
    objects = ObjectState(TorchFramework(device), {"model": model, "beside": beside})
    with buffers_restored(model):
        yield
    objects.restore()


@contextlib.contextmanager
def buffers_restored(model: nn.Module) -> Iterator[None]:
    """Gives the model its present buffers again afterwards, also where one was replaced."""
    kept = [
        (owner, name, buffer, buffer.clone(), dict(vars(owner)))
        for owner in model.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    yield
    for owner, name, buffer, values, attributes in kept:
        # Through `data`, since backward would refuse a buffer that it saw change.
        buffer.data.copy_(values)
        buffers = _compat.own_buffers(owner)
        if buffers.get(name) is not buffer:
            buffers[name] = buffer
            # A module that rebuilds a cache notes in an attribute what length it is for.
            vars(owner).update(attributes)
