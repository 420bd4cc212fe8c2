"""Copies between the host and a device, without making the host wait for the device.

A plain `tensor.to(device)` or `tensor.item()` waits for all the work that has been queued, after
which the device idles until the host has queued more.
"""

import functools
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

# These have no pinned memory.
_SYNCHRONOUS = ("cpu", "meta", "mps")
_IS_OUR_COPY = "_elastic_pinned"
_to_list = methodcaller("tolist")


def is_asynchronous(device: torch.device) -> bool:
    """Returns whether the device works through a queue, beside which copies can run."""
    return device.type not in _SYNCHRONOUS


def can_pin(tensor: Tensor) -> bool:
    """Returns whether it is plain data on the host, of which `pinned_copy` loses nothing."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) is Tensor and is_dense and tensor.is_cpu and not tensor.requires_grad


def pinned_copy(tensor: Tensor) -> Tensor:
    """Returns a copy in pinned memory, also of an expanded tensor, unlike `pin_memory`."""
    copy = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    vars(copy)[_IS_OUR_COPY] = True
    return copy


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queues a copy on the current stream."""
    if not (is_asynchronous(device) and can_pin(tensor)):
        return tensor.to(device)
    # The script may fill its own pinned memory again before the copy has run.
    pinned = tensor if _IS_OUR_COPY in vars(tensor) else pinned_copy(tensor)
    return pinned.to(device, non_blocking=True)


def prefetch(tensor: Tensor, device: torch.device) -> Tensor:
    """Does as `to_device`, but the copy runs beside the work that is already queued."""
    if not (is_asynchronous(device) and can_pin(tensor)):
        return tensor.to(device)
    current = torch.accelerator.current_stream(device)
    copying = _copy_stream(current.device)
    with copying:
        moved = to_device(tensor, device)
    current.wait_stream(copying)
    # Or its memory could go to the next copy while the current stream still reads it.
    moved.record_stream(current)
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def from_numbers(values: Any, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """Returns a number, a list or an array as a tensor on the device, rounded from float64."""
    return to_device(torch.tensor(values, dtype=torch.float64, device="cpu").to(dtype), device)


def start_reading(tensor: Tensor, convert: Callable[[Tensor], Any] = _to_list) -> Callable[[], Any]:
    """Queues a copy to the host. Returns a function that gives what `convert` would have now.

    That function waits for the whole stream, so all the reads begun before it share one wait.
    """
    if not is_asynchronous(tensor.device):
        values = convert(tensor)
        return lambda: values
    on_host = tensor.detach().to("cpu", non_blocking=True)
    stream = torch.accelerator.current_stream(tensor.device)
    arrived = stream.record_event()

    @functools.cache
    def finish() -> Any:
        if not arrived.query():
            stream.synchronize()
        return convert(on_host)

    return finish
