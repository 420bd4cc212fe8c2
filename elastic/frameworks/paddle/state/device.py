"""A Paddle accelerator as a snapshot sees it: the `Device` of `checkpoint.state.devices`."""

import functools
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.checkpoint.state.devices import CopyReport, Device, DeviceCopy, Transfer
from elastic.checkpoint.state.tensors import SAMPLES
from elastic.checkpoint.state.values import Key
from elastic.frameworks.paddle import _compat, arrays, devices, transfers

log = logging.getLogger(__name__)

# A tensor's bits are summed by rows and columns, as a table this wide.
_DIGEST_COLUMNS = 4096
# `cudaHostRegisterPortable`: it counts as pinned for every device of the process.
_PORTABLE = 1
_TESTABLE_DTYPES = (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64)


class _OrderedCopy:
    """A `DeviceCopy` on training's own stream, so that nothing can change a tensor under it."""

    def __init__(self, wanted: Mapping[Key, Transfer], device: str) -> None:
        self._wanted = wanted
        self._began = transfers.record_event(device)
        for transfer in wanted.values():
            source: Any = transfer.source
            transfers.begin_download(source.tensor, transfer.target)
        self._ended = transfers.record_event(device)
        # By the host's clock, since a plug-in's events have none.
        self._began_at = time.monotonic()
        self._has_begun = False

    def is_done(self) -> bool:
        if not self._has_begun:
            self._has_begun = self._began.query()
            self._began_at = time.monotonic()
        return self._has_begun and bool(self._ended.query())

    def finish(self) -> CopyReport:
        self._wanted = {}
        # The host looks for NaN, beside the training.
        return CopyReport(finite=set(), changed=set(), stall=time.monotonic() - self._began_at)


class PaddleDevice(Device):
    """The tensors that it is given are `PaddleAccess`es."""

    def __init__(self, device: str) -> None:
        self._device = device

    def pin(self, address: int, size: int) -> Callable[[], None]:
        # A plug-in and Kunlunxin have no call that pins memory which they have not allocated.
        if devices.parse(self._device)[0] != "gpu":
            return lambda: None
        try:
            runtime = paddle.cuda.cudart()  # type: ignore[no-untyped-call]
            paddle.cuda.check_error(int(runtime.cudaHostRegister(address, size, _PORTABLE)))
        except (AttributeError, RuntimeError) as error:
            log.warning("snapshots cannot pin their memory (%s), so training waits for each", error)
            return lambda: None
        return functools.partial(runtime.cudaHostUnregister, address)

    def begin_copy(self, transfers: Mapping[Key, Transfer]) -> DeviceCopy:
        return _OrderedCopy(transfers, self._device)

    def end_writes(self) -> None:
        transfers.release_staging()

    def _sample_of(self, access: Any) -> Tensor:
        return _some_elements(access.tensor)

    def _sums_of(self, access: Any) -> list[Tensor]:
        return _sums_of_bits(access.tensor)

    def _finite_flags_of(self, access: Any) -> list[Tensor]:
        return _finite_flags(access.tensor)

    def _fetch(self, groups: list[list[Tensor]]) -> list[bytes]:
        """Returns the bytes of each group of small tensors, with one wait."""
        began = time.monotonic()
        parts = iter(transfers.download(list(itertools.chain(*groups)), self._device))
        self.waited_seconds += time.monotonic() - began
        return [b"".join(next(parts).tobytes() for _ in group) for group in groups]


@functools.cache
def device_named(device: str) -> PaddleDevice:
    """Returns the process's one object for that accelerator."""
    return PaddleDevice(device)


def _packed(tensor: Tensor) -> Any:
    """Returns its elements in order, unseen by autograd."""
    return _compat.strided_alias(tensor).contiguous() if tensor.size else tensor


def _some_elements(tensor: Tensor) -> Tensor:
    if tensor.size <= SAMPLES:
        return tensor
    # Adjacent ones, since a device may have no kernel that picks others.
    return _compat.window(_packed(tensor), tensor.size // 2, [SAMPLES // 2])


def _sums_of_bits(tensor: Tensor) -> list[Tensor]:
    """Sums its bytes as a table of integers. Changes would have to cancel in rows and columns."""
    width = tensor.element_size()
    rows = tensor.size * width // (4 * _DIGEST_COLUMNS)
    if not rows:
        return [tensor]
    packed = _packed(tensor)
    if packed.data_ptr() % 4:
        # A tensor may begin anywhere in its buffer, and only an aligned one reads as integers.
        packed = _compat.copy_to(packed, packed.place)
    table = arrays.view_of(packed, [rows, _DIGEST_COLUMNS], dtypes.BY_NAME["int32"])
    sums = [table.sum(axis, dtype="int32") for axis in (0, 1)]
    summed = rows * 4 * _DIGEST_COLUMNS // width
    if summed < tensor.size:
        sums.append(_compat.window(packed, summed, [tensor.size - summed]))
    return sums


def _finite_flags(tensor: Tensor) -> list[Tensor]:
    """Returns flags that are all true if it is finite, or none where the device cannot tell."""
    if not tensor.size or tensor.dtype not in _TESTABLE_DTYPES:
        return []
    return [_packed(tensor).isfinite().all()]
