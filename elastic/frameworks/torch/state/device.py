"""A torch accelerator as a snapshot sees it: the `Device` of `checkpoint.state.devices`."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from elastic.checkpoint.state.devices import Device, DeviceCopy, Transfer
from elastic.checkpoint.state.tensors import sampling_step
from elastic.checkpoint.state.values import Key
from elastic.frameworks.torch import _compat

log = logging.getLogger(__name__)

# A tensor's bits are summed by rows and columns, as a table at most this wide.
_DIGEST_COLUMNS = 4096
# Less is fetched as it is, which saves two kernels.
_MIN_SUMMED_BYTES = 4096
# `cudaHostRegisterPortable`: it counts as pinned for every device of the process.
_PORTABLE = 1


class TorchDevice(Device):
    """The tensors that it is given are `TorchAccess`es."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = torch.get_device_module(device)

    def pin(self, address: int, size: int) -> Callable[[], None]:
        # Drawing the first weights has left some too, and the device is done with that by now.
        _compat.free_cached_pinned_memory()
        # torch has no call of its own that pins memory which it has not allocated.
        if not hasattr(self._module, "cudart"):
            self._warn_of_pageable_memory(f"torch has no call for it on {self._device.type}")
            return lambda: None
        runtime = self._module.cudart()
        error = int(runtime.cudaHostRegister(address, size, _PORTABLE))
        if error:
            # CUDA would report it again at the script's next kernel.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)
            self._warn_of_pageable_memory(f"CUDA error {error}; see ulimit -l")
            return lambda: None
        return functools.partial(runtime.cudaHostUnregister, address)

    def begin_copy(self, transfers: Mapping[Key, Transfer]) -> DeviceCopy:
        # Late, since it imports the module that imports this one.
        from elastic.frameworks.torch.state.device_copy import TorchDeviceCopy

        return TorchDeviceCopy(transfers, self._side_stream)

    def end_writes(self) -> None:
        torch.accelerator.current_stream(self._device).synchronize()
        # Or each thread's largest tensors would stay pinned, rounded up to powers of two.
        _compat.free_cached_pinned_memory()

    def _sample_of(self, access: Any) -> Tensor:
        return _some_elements(access.tensor)

    def _sums_of(self, access: Any) -> list[Tensor]:
        return sums_of_bits(access.tensor)

    def _finite_flags_of(self, access: Any) -> list[Tensor]:
        return _finite_flags(access.tensor.detach())

    @functools.cached_property
    def _side_stream(self) -> torch.Stream:
        return torch.Stream(self._device)

    @functools.cache  # noqa: B019, since a device lasts as long as the process.
    def _warn_of_pageable_memory(self, reason: str) -> None:
        log.warning("snapshots cannot pin their memory (%s), so training waits for each", reason)

    def _fetch(self, groups: list[list[Tensor]]) -> list[bytes]:
        """Returns the bytes of each group of small tensors, in one transfer."""
        as_bytes = [[_bytes_of(tensor) for tensor in group] for group in groups]
        parts = list(itertools.chain(*as_bytes))
        if not parts:
            return [b"" for _ in groups]
        joined = torch.cat(parts)
        began = time.monotonic()
        data = joined.cpu().numpy().tobytes()
        self.waited_seconds += time.monotonic() - began
        sizes = (sum(map(len, group)) for group in as_bytes)
        bounds = itertools.accumulate(sizes, initial=0)
        return [data[start:stop] for start, stop in itertools.pairwise(bounds)]


@functools.cache
def device_at(device: torch.device) -> TorchDevice:
    """Returns the process's one object for that accelerator."""
    return TorchDevice(device)


def sums_of_bits(tensor: Tensor) -> list[Tensor]:
    """Sums its bytes as a table of integers. Changes would have to cancel in rows and columns."""
    flat = _bytes_of(tensor)
    # Near to a square, whose sums are the fewest.
    columns = min(1 << (len(flat) // 4).bit_length() // 2, _DIGEST_COLUMNS)
    end = len(flat) - len(flat) % (4 * columns)
    if end < _MIN_SUMMED_BYTES:
        return [flat]
    # A tensor may begin anywhere in its storage, and only an aligned one has a view as integers.
    aligned = flat[:end].clone() if flat.storage_offset() % 4 else flat[:end]
    table = aligned.view(torch.int32).view(-1, columns)
    return [table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32), flat[end:]]


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        # Not `contiguous`, which leaves the stride of a single element as it is.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def _some_elements(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: sampling_step(tensor.numel())]


def _finite_flags(tensor: Tensor) -> list[Tensor]:
    """Returns flags that are all true if it is finite, or none where the device cannot tell."""
    if not tensor.numel() or not tensor.is_floating_point() or tensor.element_size() == 1:
        return []
    # Not `isfinite` of the whole, which needs memory for a flag of each element.
    return [torch.stack(torch.aminmax(tensor)).isfinite()]
