"""The `grpc` back end's group, and the state that all of a process's groups share."""

import atexit
import os
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial

import numpy as np

from elastic import membership
from elastic.collectives.errors import CollectiveError
from elastic.collectives.group import Call, Group, Message, Tensor, Work
from elastic.collectives.grpc import algorithms
from elastic.collectives.grpc.communicator import AddressStore, Communicator
from elastic.collectives.grpc.diagnosis import FaultDiagnosis
from elastic.collectives.grpc.host import HostStager, NumPyStager, Staged
from elastic.collectives.grpc.p2p import HostP2POp, PointToPoint
from elastic.collectives.grpc.peers import EXIT_TIMEOUT, PeerManager
from elastic.collectives.grpc.ring_links import RingLinks
from elastic.collectives.grpc.settings import Settings, read_settings
from elastic.concurrency.threads import SerialExecutor
from elastic.dtypes import DType

DEFAULT_TIMEOUT = 600.0

_NUMPY_STAGER = NumPyStager()
_DONE: Future[None] = Future()
_DONE.set_result(None)


class Process:
    """A process's connections, and the groups that use them. Tests make several in one."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.peers = PeerManager(settings)
        self.pid = os.getpid()
        self.groups: set[GrpcGroup] = set()
        self.groups_made: Counter[str] = Counter()

    def close(self) -> None:
        """Leaves every group, and tells the peers. In a forked child it does nothing."""
        if os.getpid() != self.pid:
            return
        for group in list(self.groups):
            group.leave()
        self.peers.close()


class GrpcGroup(Group):
    """A group whose data travels through host memory. Its collectives run one at a time.

    It carries NumPy arrays, and the tensors of its stager's framework.
    """

    def __init__(
        self,
        name: str,
        ranks: Sequence[int],
        rank: int,
        store: AddressStore,
        timeout: float = DEFAULT_TIMEOUT,
        stager: HostStager | None = None,
        process: Process | None = None,
    ) -> None:
        """Publishes this rank's address. It connects to nobody until it is used."""
        super().__init__(name, ranks, rank)
        self.timeout = timeout
        self._stager = stager or _NUMPY_STAGER
        process = process or this_process()
        self._process = process
        key = self._unique_key(process.groups_made, name)
        self._communicator = Communicator(self, key=key, peers=process.peers, store=store)
        self.faults = self._communicator
        diagnosis = FaultDiagnosis(self._communicator)
        self._links = RingLinks(self._communicator, diagnosis)
        self._p2p = PointToPoint(self._communicator, diagnosis)
        self._executor = SerialExecutor("elastic-collective")
        self._running = threading.Lock()
        self._is_closed = False
        process.groups.add(self)

    def dtype_of(self, tensor: Tensor) -> DType:
        return self._stager_of(tensor).dtype_of(tensor)

    def abort(self, reason: str = "") -> None:
        self._communicator.abort(reason)

    def close(self) -> None:
        if os.getpid() != self._process.pid:
            return
        under_way = [self._executor.last, *self._p2p.last_sends()]
        wait([future for future in under_way if future], self.timeout)
        self.leave()

    def leave(self) -> None:
        """Closes the group without waiting for calls under way, which then fail."""
        if self._is_closed:
            return
        self._is_closed = True
        self._process.groups.discard(self)
        # What it has sent must reach a slow peer, unless this program has crashed.
        has_crashed = hasattr(sys, "last_value")
        self._communicator.close(EXIT_TIMEOUT if has_crashed else self.timeout)

    def _start(self, call: Call, blocking: bool) -> Work:
        self._check_open()
        staged = self._stage(call)
        if blocking and self._executor.idle:
            # On the caller's thread, which saves two thread switches.
            self._run(call, staged)
            return _DONE
        future = self._executor.submit(partial(self._run, call, staged))
        if blocking:
            future.result()
        return future

    def _stager_of(self, tensor: Tensor) -> HostStager:
        return _NUMPY_STAGER if isinstance(tensor, np.ndarray) else self._stager

    def _stage(self, call: Call) -> dict[int, Staged]:
        """Stages a call's tensors, by `id`, so that one which is read and written is one array."""
        read = {id(tensor) for tensor in call.inputs}
        staged = {}
        for tensor in call.outputs:
            stage = self._stager_of(tensor).stage
            staged[id(tensor)] = stage(tensor, is_read=id(tensor) in read, is_written=True)
        for tensor in call.inputs:
            if id(tensor) not in staged:
                stage = self._stager_of(tensor).stage
                staged[id(tensor)] = stage(tensor, is_read=True, is_written=False)
        return staged

    def _run(self, call: Call, staged: dict[int, Staged]) -> None:
        inputs = [staged[id(tensor)][0] for tensor in call.inputs]
        outputs = [staged[id(tensor)][0] for tensor in call.outputs]
        try:
            # Only now, since the call before may have written to the same tensor.
            for _, fetch, _ in staged.values():
                if fetch:
                    fetch()
            with self._running, np.errstate(all="ignore"):
                self._links.begin_call(call, self.timeout)
                algorithms.run(self._links, call.signature, inputs=inputs, outputs=outputs)
                self._links.end_call()
        except CollectiveError:
            raise
        except BaseException as error:
            # Half a call has put the channels out of step, and the others would wait for the rest.
            self.abort(f"{type(error).__name__} in {call.signature} {error}".strip())
            raise
        for _, _, write_back in staged.values():
            if write_back:
                write_back()

    def _exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        self._check_open()
        self._communicator.check()
        outgoing = [self._stage_message(message, is_send=True) for message in sends]
        incoming = [self._stage_message(message, is_send=False) for message in receives]
        return [*map(self._p2p.send, outgoing), *map(self._p2p.receive, incoming)]

    def _stage_message(self, message: Message, *, is_send: bool) -> HostP2POp:
        tensor, peer, tag = message
        data, fetch, write_back = self._stager_of(tensor).stage(
            tensor, is_read=is_send, is_written=not is_send
        )
        if fetch:
            fetch()
        dtype = self.dtype_of(tensor)
        return HostP2POp(peer, tag, dtype, data, timeout=self.timeout, write_back=write_back)

    def _check_open(self) -> None:
        if self._is_closed:
            raise CollectiveError(f"group {self.name} has been closed.")
        if os.getpid() != self._process.pid:
            raise CollectiveError(f"group {self.name} belongs to the process that forked this one.")


_process: Process | None = None
_process_lock = threading.Lock()


def this_process() -> Process:
    """Returns this process's shared state, which it makes on the first call after a fork."""
    global _process
    with _process_lock:
        if _process is None or _process.pid != os.getpid():
            _process = Process(read_settings(os.environ.copy(), membership.current()))
            atexit.register(_process.close)
        return _process
