"""`strict`, a torch accelerator that computes on the CPU and fails wherever CUDA could go wrong.

A process cannot get rid of an accelerator, so never install it in pytest's own. Give it to a
launcher and its workers, or to any other program, which gets it with `import torch`:

    cluster.start(..., env=strict_device.environment())

There `torch.accelerator`, `torch.Stream`, `torch.Event` and `torch.strict` work as for CUDA:

    with strict_device.recording() as record:
        train_one_step()
    assert len(record.waits_from("elastic")) <= 1, record
    assert record.bytes("to_device", "pageable") == 0

What fails:
- `.numpy()`, two devices in one op, and using it after a fork. Reading `data_ptr()` crashes.
- New memory, and the pinned target of a `non_blocking` copy until the host has waited, hold
  bytes of 0xFF: NaN, or -1. `query()` is true from the third call.
- Changing the pinned source of such a copy too early raises at the wait.
- Using memory on two streams with no wait between them raises, and so does allocating after a
  tensor that another stream still uses was freed without `record_stream`.

As on CUDA, a seed gives other numbers than on the CPU. There are no sparse tensors.
Its back end for collectives is `sccl`, which see.
"""

import contextlib
import os
import sys
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.strict_device.build import built_folder

ROOT = Path(__file__).parents[3]
_records = []


def environment(devices=8, fault=""):
    """Returns the variables that give a program the device. A process may change the last two.

    The fault is `missing` (there is no device), `allocation` (there is, but allocating raises),
    `registration` (`cudaHostRegister` fails), `slow` (`query()` takes 200 calls) or `races` (slow,
    and a race between streams spoils the copies to the host that it hits, in place of raising).
    """
    path = [str(built_folder()), str(ROOT), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "STRICT_DEVICE_COUNT": str(devices),
        "STRICT_DEVICE_FAULT": fault,
    }


def install():
    """Makes it this process's accelerator, for good. Call it before any backward pass."""
    from tests.support.strict_device import module  # noqa: F401


def host_alias(tensor):
    """Returns a CPU tensor on the same memory, unchecked. Only for a back end of the device."""
    import torch

    return torch.ops.strict.host_alias(tensor.detach())


def note_access(tensor, is_write, op):
    """Tells the device that a back end's `op` uses the tensor on the current stream."""
    import torch

    torch.ops.strict.note_access(tensor.detach(), is_write, op)


@dataclass
class Entry:
    """Something that the device was asked to do."""

    # `wait`, `poll` (a query that turned true), `to_host`, `to_device` or `pin`.
    kind: str
    # The op for a wait, `pinned` or `pageable` for a copy, `allocate` or `register` for a pin.
    what: str
    size: int
    # Its name, or `autograd` for a thread of torch's own.
    thread: str
    # Outermost first, without torch's frames.
    stack: list

    def is_from(self, folder):
        """Whether the innermost caller outside torch is in that folder of the repository."""
        return bool(self.stack) and Path(self.stack[-1].filename).is_relative_to(ROOT / folder)

    def __repr__(self):
        calls = [f"{frame.filename}:{frame.lineno}" for frame in self.stack[:-4:-1]]
        return f"{self.kind} ({self.what}) on {self.thread} at {' < '.join(calls)}"


@dataclass
class Record:
    """What all threads have asked of the device, in order."""

    thread: str
    entries: list = field(default_factory=list)

    @property
    def waits(self):
        """Each time that any thread has waited, or polled until the device was done."""
        return [entry for entry in self.entries if entry.kind in ("wait", "poll")]

    def waits_from(self, folder):
        """That folder's waits which held up the recording thread: its own, and autograd's."""
        threads = (self.thread, "autograd")
        return [wait for wait in self.waits if wait.thread in threads and wait.is_from(folder)]

    def bytes(self, kind, what=None):
        """The total size of such entries, as in `bytes("to_host", "pinned")`."""
        entries = [entry for entry in self.entries if entry.kind == kind]
        return sum(entry.size for entry in entries if what in (None, entry.what))

    def __repr__(self):
        return "\n".join(map(repr, self.waits)) or "no waits"


@contextlib.contextmanager
def recording():
    """Records the waits and the copies of all threads."""
    from tests.support.strict_device import module

    record = Record(threading.current_thread().name)
    _records.append(record)
    module.listen(_note)
    try:
        yield record
    finally:
        _records[:] = [other for other in _records if other is not record]
        if not _records:
            module.listen(None)


def _note(kind, what, size):
    from tests.support.strict_device import module

    calls = traceback.walk_stack(sys._getframe())
    frames = traceback.StackSummary.extract(calls, lookup_lines=False)
    stack = [frame for frame in reversed(frames) if not frame.filename.startswith(module.HIDDEN)]
    thread = threading.current_thread().name
    if thread.startswith("Dummy-"):
        thread = "autograd"
    for record in list(_records):
        record.entries.append(Entry(kind.decode(), what.decode(), size, thread, stack))
