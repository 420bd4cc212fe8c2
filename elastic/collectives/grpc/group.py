"""The back end's group, and the station that all of a process's groups share."""

import atexit
import os
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial

import numpy as np
from xxhash import xxh3_64_hexdigest

from elastic import membership
from elastic.collectives.errors import AbortedError, CollectiveError
from elastic.collectives.group import Call, Group, Message, Tensor, Work
from elastic.collectives.grpc import algorithms
from elastic.collectives.grpc.communicator import Communicator, Store
from elastic.collectives.grpc.diagnosis import FaultDiagnosis
from elastic.collectives.grpc.host import HostStager, NumPyStager, Staged
from elastic.collectives.grpc.p2p import P2POp, PointToPoint
from elastic.collectives.grpc.peers import FAREWELL_TIMEOUT, PeerManager
from elastic.collectives.grpc.ring_links import RingLinks
from elastic.collectives.grpc.ring_order import form_ring
from elastic.collectives.grpc.settings import Settings, read_settings
from elastic.concurrency.threads import SerialExecutor
from elastic.dtypes import DType

DEFAULT_TIMEOUT = 600.0

DONE: Future[None] = Future()
DONE.set_result(None)


class Process:
    """A station, and the groups that use it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.station = PeerManager(settings)
        self.pid = os.getpid()
        self.groups: set[GrpcGroup] = set()
        # Members make their groups of one name and membership in the same order.
        self.made: Counter[str] = Counter()

    def close(self) -> None:
        if os.getpid() != self.pid:
            return
        for group in list(self.groups):
            group.leave()
        self.station.close()


class GrpcGroup(Group):
    def __init__(
        self,
        name: str,
        ranks: Sequence[int],
        rank: int,
        store: Store,
        timeout: float = DEFAULT_TIMEOUT,
        host: HostStager | None = None,
        process: Process | None = None,
    ) -> None:
        """It waits for nobody, and connects to nobody, until it is used."""
        super().__init__(name, ranks, rank)
        self.timeout = timeout
        self._host = host or NumPyStager()
        self._process = process = process or this_process()
        key = xxh3_64_hexdigest(repr((name, self.ranks)).encode())
        process.made[key] += 1
        self._circle = Communicator(self, f"{key}/{process.made[key]}", process.station, store)
        inquest = FaultDiagnosis(self._circle)
        self._lane, self._mail = (
            RingLinks(self._circle, inquest),
            PointToPoint(self._circle, inquest),
        )
        self._turns = SerialExecutor("elastic-collective")
        self._running = threading.Lock()
        self._closed = False
        process.groups.add(self)

    def dtype_of(self, tensor: Tensor) -> DType:
        return self._host.dtype_of(tensor)

    def abort(self, reason: str = "") -> None:
        text = (
            f"{self._circle.name(self.rank)} has aborted the group{f': {reason}' * bool(reason)}."
        )
        self._circle.declare(AbortedError, text, [self.rank])

    def close(self) -> None:
        if os.getpid() == self._process.pid:
            wait(filter(None, [self._turns.last, *self._mail.sends_under_way()]), self.timeout)
            self.leave()

    def leave(self) -> None:
        """Without waiting for calls under way, which then fail."""
        if not self._closed:
            self._closed = True
            self._process.groups.discard(self)
            # What it has sent must reach a slow peer, unless this program has crashed.
            self._circle.close(FAREWELL_TIMEOUT if hasattr(sys, "last_value") else self.timeout)
            self._lane.drop_links()
            self._mail.drop_links()

    def _start(self, call: Call, blocking: bool) -> Work:
        self._check_open()
        stage = self._host.stage
        read = {id(tensor) for tensor in call.inputs}
        staged = {id(t): stage(t, id(t) in read, True) for t in call.outputs}
        staged |= {id(t): stage(t, True, False) for t in call.inputs if id(t) not in staged}
        if blocking and self._turns.idle:
            self._carry_out(call, staged)
            return DONE
        future = self._turns.submit(partial(self._carry_out, call, staged))
        if blocking:
            future.result()
        return future

    def _carry_out(self, call: Call, staged: dict[int, Staged]) -> None:
        inputs = [staged[id(tensor)][0] for tensor in call.inputs]
        outputs = [staged[id(tensor)][0] for tensor in call.outputs]
        try:
            # Only now, since the call before may have written to the same tensor.
            for _, fetch, _ in staged.values():
                if fetch:
                    fetch()
            with self._running, np.errstate(all="ignore"):
                self._lane.begin(call, self.timeout)
                if not self._lane.ahead:
                    form_ring(self._lane, self.rank)
                algorithms.carry_out(self._lane, call.signature, inputs, outputs)
                self._lane.end()
        except CollectiveError:
            raise
        except BaseException as error:
            # Half a call has put the links out of step, and the others would wait for the rest.
            self.abort(f"{type(error).__name__} in {call.signature} {error}".strip())
            raise
        for _, _, put_back in staged.values():
            if put_back:
                put_back()

    def _exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        self._check_open()
        self._circle.check()

        def letter(message: Message, is_read: bool) -> P2POp:
            data, fetch, finish = self._host.stage(message.tensor, is_read, not is_read)
            if fetch:
                fetch()
            dtype = self.dtype_of(message.tensor)
            return P2POp(message.peer, message.tag, dtype, data, self.timeout, finish)

        outgoing = [letter(message, is_read=True) for message in sends]
        incoming = [letter(message, is_read=False) for message in receives]
        return [*map(self._mail.send, outgoing), *map(self._mail.receive, incoming)]

    def _check_open(self) -> None:
        if self._closed or os.getpid() != self._process.pid:
            why = (
                "has been closed" if self._closed else "belongs to the process that forked this one"
            )
            raise CollectiveError(f"group {self.name} {why}.")


_process: Process | None = None
_starting = threading.Lock()


def this_process() -> Process:
    global _process
    with _starting:
        if _process is None or _process.pid != os.getpid():
            _process = Process(read_settings(os.environ.copy(), membership.current()))
            atexit.register(_process.close)
        return _process
