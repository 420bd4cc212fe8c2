"""One of the agent's buffers as a worker has it mapped, and the copy of a state into it."""

import itertools
import mmap
import os
import weakref
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.devices import Device, DeviceCopy, Transfer
from elastic.checkpoint.state.tensors import TensorAccess
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import DEFAULT_TIMEOUT
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.dtypes import Array
from elastic.snapshot.client.placement import PlacementPlan

# A snapshot after every step waits for the one before it, so a late poll would stall training.
_LONGEST_POLL_SECONDS = 0.002


class _Slot(NamedTuple):
    """One tensor's room in a buffer."""

    key: Key
    array: Array
    # Kept, since asking the array for it is slow.
    address: int


class TensorSpan(NamedTuple):
    """Tensors of one dtype that lie side by side, so that one pass serves for all."""

    whole: Array
    tensors: list[tuple[Key, Array]]


class CopyResult(NamedTuple):
    """How the copy of a state has ended."""

    # The spans that must be finite, and were not seen to be on the way.
    unchecked: list[TensorSpan]
    # The tensors that changed while a device read them. With any, the copy is of no use.
    changed: set[Key]
    # The seconds for which training's work has waited on a device.
    stall: float


class MappedBuffer:
    """It is mapped and pinned once, and laid out once for each plan."""

    def __init__(self, fd: int) -> None:
        try:
            self.memory = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        finally:
            os.close(fd)
        # Or every data loader would start by copying its page tables.
        self.memory.madvise(mmap.MADV_DONTFORK)
        self.plan: PlacementPlan | None = None
        self.slots: list[_Slot] = []
        # Of the slots that must be finite.
        self.spans: list[TensorSpan] = []
        self._is_pinned = False

    def lay_out(
        self,
        plan: PlacementPlan,
        *,
        rank: int,
        tensors: Mapping[Key, TensorAccess],
        watched: Container[Key],
    ) -> None:
        """Makes room for that rank's tensors. Those in `watched` must be finite."""
        plan_size = len(plan.text)
        offsets = {key: plan_size + at for key, at in plan.slots(rank).offsets.items()}
        self.plan = plan
        self.slots = []
        for key, offset in offsets.items():
            tensor = tensors[key]
            dtype = plan.tensors[key].dtype.numpy
            array: Array = np.ndarray(tensor.shape, dtype, self.memory, offset)
            self.slots.append(_Slot(key, array, array.ctypes.data))
            if tensor.device and not self._is_pinned:
                self._pin(tensor.device)

        def kind_of(slot: _Slot) -> tuple[bool, object, object]:
            # By device too, or a step count on the host would have the host scan the moments.
            return slot.key in watched, slot.array.dtype, tensors[slot.key].device

        self.spans = [
            self._span_of(list(slots), offsets)
            for (is_watched, *_), slots in itertools.groupby(self.slots, kind_of)
            if is_watched
        ]

    def _pin(self, device: Device) -> None:
        self._is_pinned = True
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        # It runs before the mapping goes. At exit the driver may have gone already.
        unpin = weakref.finalize(self, device.pin(address, len(self.memory)))
        unpin.atexit = False

    def _span_of(self, slots: list[_Slot], offsets: dict[Key, int]) -> TensorSpan:
        """Joins neighbouring slots of one dtype, and clears the padding between them."""
        start = offsets[slots[0].key]
        end = start
        for slot in slots:
            # What an earlier part has left there could pass for a NaN.
            offset = offsets[slot.key]
            self.memory[end:offset] = bytes(offset - end)
            end = offset + slot.array.nbytes
        dtype = slots[0].array.dtype
        whole: Array = np.ndarray((end - start) // dtype.itemsize, dtype, self.memory, start)
        return TensorSpan(whole, [(slot.key, slot.array) for slot in slots])


class StateCopy:
    """Copies a state's tensors into their slots: the host's at once, and a device's behind it.

    Those in `overlapping` may be read while training goes on, as `Transfer.may_overlap` says.
    """

    def __init__(
        self, tensors: Mapping[Key, TensorAccess], buffer: MappedBuffer, overlapping: Container[Key]
    ) -> None:
        # It must stay mapped for as long as a device writes to it.
        self._buffer = buffer
        self._finite: set[Key] = set()
        self._result: CopyResult | None = None
        transfers: dict[Device, dict[Key, Transfer]] = {}
        for key, array, address in buffer.slots:
            tensor = tensors[key]
            if tensor.device:
                transfer = Transfer(tensor, array, may_overlap=key in overlapping)
                transfers.setdefault(tensor.device, {})[key] = transfer
            elif tensor.copy_to(array, address):
                self._finite.add(key)
        self._device_copies: list[DeviceCopy] = [
            device.begin_copy(own) for device, own in transfers.items()
        ]

    @property
    def is_from_device(self) -> bool:
        """If not, it has ended already."""
        return bool(self._device_copies)

    def result(self) -> CopyResult:
        """Waits for the end. One thread may call it at a time."""
        if self._result is None:
            self._result = self._wait()
        return self._result

    def _wait(self) -> CopyResult:
        changed: set[Key] = set()
        stall = 0.0
        for copy in self._device_copies:
            backoff = Backoff(longest=_LONGEST_POLL_SECONDS)
            if not wait_until(copy.is_done, DEFAULT_TIMEOUT, backoff):
                raise CheckpointError(
                    f"the device has not copied a snapshot in {DEFAULT_TIMEOUT:.0f} s. It is "
                    "stuck, or waits in a collective for a rank that is."
                )
            report = copy.finish()
            self._finite |= report.finite
            changed |= report.changed
            stall += report.stall
        unchecked = [
            span
            for span in self._buffer.spans
            if any(key not in self._finite for key, _ in span.tensors)
        ]
        return CopyResult(unchecked, changed, stall)
