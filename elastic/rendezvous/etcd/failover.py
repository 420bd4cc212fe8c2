"""A new host tells the last one where it is.

The last one may have lost only etcd. Its workers are healthy, and nothing else could tell it.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from elastic.net import channels, probe
from elastic.net.probe import Route
from elastic.net.security import Security
from elastic.rendezvous.client.resolver import RefusedError
from elastic.rendezvous.etcd.client import Etcd, Put
from elastic.rendezvous.etcd.election import Keys
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.admin import Done
from elastic.rendezvous.protocol.messages import JobSpec, JobState, WorkerGroupStatus
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.storage import LeaderAddress

# MERGED
# Nodes that reach etcd, and not a host that keeps renewing its lease.
#
# Either they are cut off or the host is. They take the job only if the host cannot form a
# generation and they are enough for one, so that no stray node can depose a host that works.


# In heartbeat timeouts. Longer than a new host needs to give up on nodes, and form a generation.
_PATIENCE = 2


def is_deserted(record: JobState) -> bool:
    """The host has lost every member, and must wait out the grace period unless one reports."""
    generation = None if record.settled or record.halt is None else record.generation
    return generation is not None and len(record.gone_seats) == generation.nodes


def would_do_better(record: JobState, work: WorkerGroupStatus | None) -> bool:
    """Whether a node with this work could end the wait of the host that wrote `record`."""
    if record.generation and is_deserted(record):
        # Only a member can say that it has stopped. A spare would begin the same wait anew.
        return work is not None and work.ticket == record.generation.ticket
    return record.short_of_nodes


class UnreachableLeaderMonitor:
    def __init__(self, etcd: Etcd, keys: Keys, job: str, spec: JobSpec, node_id: str) -> None:
        self._etcd = etcd
        self._keys = keys
        self._job = job
        self._spec = spec
        self._node_id = node_id
        self._term = 0
        self._due = math.inf

    def reached(self) -> None:
        self._term = 0

    async def may_take_over(self, term: int, work: WorkerGroupStatus | None) -> bool:
        """Call after each failure to reach the host whose election key has the revision `term`."""
        now = time.monotonic()
        timeout = self._spec.heartbeat_timeout
        if term != self._term:
            self._term = term
            self._due = now + _PATIENCE * timeout
        if now < self._due:
            return False
        self._due = now + timeout

        entry, _ = await self._etcd.get(self._keys.record(self._job))
        if entry is None:
            return False
        record = storage.load_job(f"etcd key {entry.key}", entry.value, None).record
        if not (record.short_of_nodes or is_deserted(record)):
            return False
        folder = f"{self._keys.stranded}{term}/"
        lease = await self._etcd.grant(_PATIENCE * timeout + 5)
        await self._etcd.commit({}, [Put(folder + self._node_id, storage.dump_mark(), lease)])
        needed = record.resized.min_nodes if record.resized else self._spec.min_nodes
        return would_do_better(record, work) and await self._etcd.count(folder) >= needed


_SERVICE = "elastic.v1.Handover"
_METHOD = "AnnounceHost"
_RETRY = 0.25


class LeaderAnnouncer:
    def __init__(
        self, security: Security, reach: Callable[[LeaderAddress], Awaitable[Route]]
    ) -> None:
        # Kept until etcd has given a newer answer, or it has failed us.
        self.successor: LeaderAddress | None = None
        self._security = security
        self._reach = reach
        self._known: LeaderAddress | None = None
        self._followed: LeaderAddress | None = None
        self._announced = asyncio.Event()

    def serve_on(self, server: grpc.aio.Server) -> None:
        method: grpc.RpcMethodHandler[Any, Any] = grpc.unary_unary_rpc_method_handler(self._hear)
        handler = grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: method})
        server.add_generic_rpc_handlers([handler])

    async def announce(self, us: LeaderAddress, last: LeaderAddress, patience: float) -> None:
        """Until the last host has heard, is known to be dead, or `patience` seconds are over."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            try:
                with contextlib.suppress(probe.PortClosedError):
                    await self._tell(us, last)
                return
            except (probe.UnreachableError, grpc.aio.AioRpcError):
                await asyncio.sleep(_RETRY)

    def read_in_etcd(self, host: LeaderAddress | None, outdated: LeaderAddress | None) -> None:
        """`outdated` is the successor from before the read. One announced since may be newer."""
        self._known = host
        self._forget(outdated)

    def on_failure(self) -> None:
        self._forget(self._followed)

    async def try_successor(self) -> Route | None:
        if (successor := self.successor) is None:
            return None
        try:
            route = await self._reach(successor)
        except (probe.UnreachableError, RefusedError):
            self._forget(successor)
            return None
        self._followed = successor
        return route

    async def wait_for_successor(self) -> Route:
        while (route := await self.try_successor()) is None:
            if self.successor is None:
                self._announced.clear()
                await self._announced.wait()
        return route

    def _forget(self, successor: LeaderAddress | None) -> None:
        if self.successor is successor:
            self.successor = None

    async def _tell(self, us: LeaderAddress, last: LeaderAddress) -> None:
        route = await probe.reach(last.address, last.port)
        async with channels.connect(route, self._security) as channel:
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
            call = channel.unary_unary(f"/{_SERVICE}/{_METHOD}")
            await call(
                codec.encode(us),
                timeout=probe.CONNECT_TIMEOUT,
                metadata=channels.token_metadata(self._security),
            )

    async def _hear(self, data: bytes, context: grpc.aio.ServicerContext[Any, Any]) -> bytes:
        if not self._security.accepts(channels.offered_token(context)):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
        try:
            contact = codec.decode(LeaderAddress, data)
        except codec.WireError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if contact != self._known and contact.address and 0 < contact.port < 1 << 16:
            self.successor = contact
            self._announced.set()
        return codec.encode(Done(""))
