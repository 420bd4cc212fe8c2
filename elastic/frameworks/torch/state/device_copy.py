"""Copies a state from an accelerator to pinned memory, while training goes on.

Weights and moments are read in place, on a side stream, during the next forward and backward pass.
The next step of an optimizer waits for that on the device. What a pass may change, such as running
statistics, is copied on training's own stream, which needs no memory for a clone.

A script may also change a weight before its optimizer's step. Through `.data` that waits for the
copy too. Otherwise the copy is reported as changed: torch's count of changes shows an ordinary
operation, and norms before and after show what torch cannot see, such as a CUDA graph's replay.
"""

import math
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from elastic.checkpoint.state.devices import CopyReport, Transfer
from elastic.checkpoint.state.values import Key
from elastic.frameworks.torch import _compat, data_attribute, devices
from elastic.frameworks.torch.arrays import from_numpy
from elastic.frameworks.torch.optim import step_hooks

# The dtypes that have a norm, and the dtype in which it is summed.
_NORM_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}

# Those whose side stream may still be reading.
_under_way: set["TorchDeviceCopy"] = set()


class _Norms:
    """The 1-norms of tensors, on their way to the host. One is finite only if its tensor is."""

    def __init__(self, tensors: Mapping[Key, Tensor]) -> None:
        by_dtype: dict[torch.dtype, dict[Key, Tensor]] = {}
        for key, tensor in tensors.items():
            if _has_norm(tensor):
                by_dtype.setdefault(tensor.dtype, {})[key] = tensor
        self._groups = []
        for dtype, group in by_dtype.items():
            norms = torch.stack(_compat.norms(list(group.values()), 1, _NORM_DTYPES[dtype]))
            on_host = torch.empty(len(norms), dtype=norms.dtype, device="cpu", pin_memory=True)
            on_host.copy_(norms, non_blocking=True)
            self._groups.append((list(group), on_host))

    def read(self) -> dict[Key, float]:
        """Returns them, once the device has got that far."""
        found: dict[Key, float] = {}
        for keys, on_host in self._groups:
            found.update(zip(keys, on_host.tolist(), strict=True))
        return found


class TorchDeviceCopy:
    """The `DeviceCopy` of torch. The sources that it is given are `TorchAccess`es."""

    def __init__(self, transfers: Mapping[Key, Transfer], side_stream: torch.Stream) -> None:
        self._device = side_stream.device
        self._training_stream = torch.accelerator.current_stream(self._device)
        self._transfers = transfers
        sources: dict[Key, Any] = {key: transfer.source for key, transfer in transfers.items()}
        in_order: dict[Key, Tensor] = {}
        overlapping: dict[Key, Tensor] = {}
        for key, source in sources.items():
            can_be_watched = _has_norm(source.tensor) and not source.tensor.is_inference()
            group = overlapping if transfers[key].may_overlap and can_be_watched else in_order
            group[key] = source.tensor.detach()

        self._watched = {key: sources[key] for key in overlapping}
        self._versions = self._read_versions()
        # Guards the two below, which are set on training's thread or by `finish`.
        self._lock = threading.Lock()
        self._changed: set[Key] | None = None
        # When training's stream has begun to wait for the copy.
        self._awaited: torch.Event | None = None

        self._began = _event_on(self._training_stream)
        self._in_order_norms = _Norms(in_order)
        self._norms_before = _Norms(overlapping)
        self._copy(in_order)
        self._released = _event_on(self._training_stream)
        side_stream.wait_event(self._released)
        with side_stream:
            for tensor in overlapping.values():
                # The script may free it, and its memory must not be reused before it is read.
                tensor.record_stream(side_stream)
            self._copy(overlapping)
            self._norms_after = _Norms(overlapping)
            self._ended = _event_on(side_stream)

        if overlapping:
            step_hooks.before_step(_hold_training)
            classes = {type(sources[key].whole) for key in overlapping}
            data_attribute.before_access(_hold_training, classes)
            _under_way.add(self)

    def is_done(self) -> bool:
        devices.use_on_this_thread(self._device)
        return self._ended.query()

    def finish(self) -> CopyReport:
        changed = self._stop_watching()
        _under_way.discard(self)
        before = self._norms_before.read()
        after = self._norms_after.read()
        # By their text, in which NaN equals itself.
        differing = {key for key in before if repr(before[key]) != repr(after[key])}
        if differing - changed:
            # What has changed one unseen may have changed others too slightly for a norm.
            changed = set(before)
        norms = self._in_order_norms.read() | before
        finite = {key for key, norm in norms.items() if math.isfinite(norm)}
        self._transfers = {}
        return CopyReport(finite, changed, self._stall())

    def hold_training(self) -> None:
        """Makes training's stream and the current one wait, so that they may change the tensors."""
        if self._awaited is None:
            self._awaited = _event_on(self._training_stream)
        # Both, since no change is looked for after this, and the caller may be on a side stream.
        for stream in {self._training_stream, torch.accelerator.current_stream(self._device)}:
            stream.wait_event(self._ended)
        self._stop_watching()

    def _copy(self, tensors: Mapping[Key, Tensor]) -> None:
        for key, tensor in tensors.items():
            from_numpy(self._transfers[key].target).copy_(tensor, non_blocking=True)

    def _read_versions(self) -> dict[Key, tuple[int, int]]:
        # A DTensor and its shard each count the changes that are made through them.
        return {
            key: (_compat.version_of(source.whole), _compat.version_of(source.tensor))
            for key, source in self._watched.items()
        }

    def _stop_watching(self) -> set[Key]:
        """Returns the tensors that torch has changed before it was safe to."""
        with self._lock:
            if self._changed is None:
                versions = self._read_versions()
                self._changed = {key for key in versions if versions[key] != self._versions[key]}
                self._watched = {}
            return self._changed

    def _stall(self) -> float:
        milliseconds = self._began.elapsed_time(self._released)
        awaited = self._awaited
        # If training's stream has yet to get there, it will find the copy done.
        if awaited is not None and awaited.query():
            milliseconds += max(awaited.elapsed_time(self._ended), 0.0)
        return milliseconds / 1000


def _event_on(stream: torch.Stream) -> torch.Event:
    event = torch.Event(stream.device, enable_timing=True)
    event.record(stream)
    return event


def _has_norm(tensor: Tensor) -> bool:
    return tensor.dtype in _NORM_DTYPES and tensor.numel() > 0


@_compat.never_compiled
def _hold_training(*_: object) -> None:
    for copy in list(_under_way):
        copy.hold_training()
