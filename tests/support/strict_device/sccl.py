"""`sccl`, the strict device's library of collectives: NCCL, with its rules read strictly.

It is torch's default back end for the device, so `backend="auto"` finds it as it finds a plug-in's.

- A group makes its communicator in its first call, and carries only tensors on the device.
- A rank runs its launches one after another across all communicators, and each waits for all
  members. So an order that could deadlock on GPUs does so here, until the group's timeout.
- A call runs on its communicator's stream. `wait()` makes only the current stream wait.
- An abort does not return until all of the process's communicators are being aborted.
- It has no sends and receives, whose order nothing here could check.

`events` records all that. The bytes travel over our `grpc` back end.
"""

import itertools
import threading
from collections import defaultdict
from concurrent.futures import Future
from typing import NamedTuple

import torch

from elastic.collectives.errors import CollectiveError
from elastic.collectives.grpc.group import GrpcGroup
from elastic.frameworks.torch.distributed.host import TorchStager
from elastic.frameworks.torch.distributed.process_group import GrpcProcessGroup
from tests.support.strict_device import host_alias, note_access

# After that, an abort that others have not joined gives up.
LONE_ABORT_SECONDS = 3


class Event(NamedTuple):
    # `connect`, `launch`, `abort`, or `lone abort` for one that would have hung.
    kind: str
    # The same on all members.
    communicator: str
    ranks: tuple
    call: str
    # Its name, or `autograd` for a thread of torch's own.
    thread: str


events = []
_connected = set()
_changed = threading.Condition()
_launching = threading.Lock()
_numbers = defaultdict(itertools.count)


class _Stager(TorchStager):
    def dtype_of(self, tensor):
        if tensor.device.type != "strict":
            raise RuntimeError(f"sccl cannot carry a tensor on {tensor.device}")
        return super().dtype_of(tensor)

    def stage(self, tensor, is_read, is_written):
        note_access(tensor, is_written, "a collective")
        tensor.record_stream(torch.accelerator.current_stream())
        return super().stage(host_alias(tensor), is_read, is_written)


class _Launched(Future):
    def __init__(self, event):
        super().__init__()
        self._event = event
        self.set_result(None)

    def result(self, timeout=None):
        torch.accelerator.current_stream().wait_event(self._event)


class _Communicator(GrpcGroup):
    observer = None

    def __init__(self, ranks, rank, store, timeout):
        name = f"sccl {ranks} {next(_numbers[ranks])}"
        super().__init__(name, ranks, rank, store, timeout, _Stager())
        self._label = name
        self._stream = None

    def _note(self, kind, call=""):
        thread = threading.current_thread().name
        thread = "autograd" if thread.startswith("Dummy-") else thread
        events.append(Event(kind, self._label, self.ranks, call, thread))

    def _start(self, call, blocking):
        try:
            return self._launch(call, blocking)
        except CollectiveError as error:
            # No library raises one of ours.
            raise torch.distributed.DistBackendError(str(error)) from None

    def _launch(self, call, blocking):
        with _launching:
            if self._stream is None:
                self._stream = torch.Stream()
                _connected.add(self)
                self._note("connect")
            self._note("launch", str(call.signature))
            self._stream.wait_stream(torch.accelerator.current_stream())
            with self._stream:
                super()._start(call, True)
            if call.signature.root is not None:
                # Over grpc, a root need not wait for the others.
                barrier = type(call.signature)("barrier")
                super()._start(type(call)(next(self._numbers), barrier, [], []), True)
            launched = _Launched(self._stream.record_event())
        if blocking:
            launched.result()
        return launched

    def _exchange(self, sends, receives):
        raise RuntimeError("sccl has no sends and receives")

    def abort(self, reason=""):
        with _changed:
            was_connected = self in _connected
            _connected.discard(self)
            _changed.notify_all()
            if was_connected:
                is_joined = _changed.wait_for(lambda: not _connected, LONE_ABORT_SECONDS)
                self._note("abort" if is_joined else "lone abort")
        super().abort(reason)

    def close(self):
        with _changed:
            _connected.discard(self)
            _changed.notify_all()
        super().close()


class ProcessGroupSCCL(GrpcProcessGroup):
    def __init__(self, options):
        torch.distributed.ProcessGroup.__init__(self, options.group_rank, options.group_size)
        ranks = tuple(options.global_ranks_in_group or range(options.group_size))
        timeout = options.timeout.total_seconds()
        self.group = _Communicator(ranks, options.group_rank, options.store, timeout)
        self._name = str(options.group_id)
        self._description = ""

    def getBackendName(self):
        return "sccl"

    @property
    def _device_types(self):
        """Where torch puts the objects that it gathers."""
        return [torch.device("strict")]
