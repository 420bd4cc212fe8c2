"""Handles the two failovers that a lease alone does not.

Nodes may reach etcd, and not a host that keeps renewing its lease: `UnreachableLeaderMonitor`.
A host may lose etcd, and so not learn who has replaced it: `LeaderAnnouncer`.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

import grpc

from elastic.concurrency.backoff import Backoff
from elastic.net import calls, probe
from elastic.net.handshake import HandshakeError
from elastic.net.probe import Route
from elastic.net.security import Security
from elastic.rendezvous.client.resolver import RefusedError
from elastic.rendezvous.etcd.client import Etcd, Put
from elastic.rendezvous.etcd.election import Keys
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.admin import Done
from elastic.rendezvous.protocol.messages import JobSpec, JobState, WorkerGroupStatus
from elastic.rendezvous.protocol.stored import LeaderAddress
from elastic.rendezvous.server import storage

_log = logging.getLogger(__name__)

# In heartbeat timeouts. Longer than a new host needs to give up on nodes, and form a generation.
_TIMEOUTS_BEFORE_TAKEOVER = 2
# The extra seconds for which a node's note that it is cut off stays in etcd.
_MARK_MARGIN = 5

_SERVICE = "elastic.v1.Handover"
_METHOD = "AnnounceHost"


def has_lost_all_members(record: JobState) -> bool:
    """Tells whether the host must wait out the grace period, unless a lost member reports."""
    if record.generation is None or record.halt is None or record.settled:
        return False
    return len(record.gone_seats) == record.generation.nodes


def could_end_wait(record: JobState, group: WorkerGroupStatus | None) -> bool:
    """Tells whether a node with these workers could end the wait that `record` shows."""
    if record.generation and has_lost_all_members(record):
        # Only a member can say that it has stopped. A spare would begin the same wait anew.
        return group is not None and group.ticket == record.generation.ticket
    return record.short_of_nodes


class UnreachableLeaderMonitor:
    """Decides when nodes that cannot reach a live host may replace it.

    Either they are cut off or the host is. They take the job only if the host cannot form a
    generation and they are enough for one, so that no stray node can depose a host that works.
    """

    def __init__(self, etcd: Etcd, keys: Keys, *, job: str, spec: JobSpec, node_id: str) -> None:
        self._etcd = etcd
        self._keys = keys
        self._job = job
        self._spec = spec
        self._node_id = node_id
        # The revision of the election key whose host does not answer.
        self._term = 0
        self._due = math.inf

    def reset(self) -> None:
        self._term = 0

    async def may_take_over(self, term: int, group: WorkerGroupStatus | None) -> bool:
        """Tells whether to campaign. Call it after each failure to reach the host of `term`."""
        now = time.monotonic()
        timeout = self._spec.heartbeat_timeout
        if term != self._term:
            self._term = term
            self._due = now + _TIMEOUTS_BEFORE_TAKEOVER * timeout
        if now < self._due:
            return False
        self._due = now + timeout

        entry, _ = await self._etcd.get(self._keys.record(self._job))
        if entry is None:
            return False
        record = storage.load_job(f"etcd key {entry.key}", entry.value, None).record
        if not (record.short_of_nodes or has_lost_all_members(record)):
            return False
        folder = f"{self._keys.stranded}{term}/"
        lease = await self._etcd.grant(_TIMEOUTS_BEFORE_TAKEOVER * timeout + _MARK_MARGIN)
        mark = Put(folder + self._node_id, storage.dump_mark(), lease)
        await self._etcd.commit({}, [mark])
        if not could_end_wait(record, group):
            return False
        needed = record.resized.min_nodes if record.resized else self._spec.min_nodes
        cut_off = await self._etcd.count(folder)
        _log.debug("%d nodes cannot reach the host, and %d may replace it", cut_off, needed)
        return cut_off >= needed


class LeaderAnnouncer:
    """Tells the last host where the new one is, and hears that from our own successor.

    The last host may have lost only etcd. Its workers are healthy, and nothing else could tell it.
    """

    def __init__(
        self, security: Security, reach: Callable[[LeaderAddress], Awaitable[Route]]
    ) -> None:
        # Kept until etcd has given a newer answer, or it has failed us.
        self.successor: LeaderAddress | None = None
        self._security = security
        self._reach = reach
        # As last read from etcd.
        self._elected: LeaderAddress | None = None
        self._followed: LeaderAddress | None = None
        self._announced = asyncio.Event()

    def serve_on(self, server: grpc.aio.Server) -> None:
        method: grpc.RpcMethodHandler[bytes, bytes]
        method = grpc.unary_unary_rpc_method_handler(self._on_announcement)
        handler = grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: method})
        server.add_generic_rpc_handlers([handler])

    async def announce(self, us: LeaderAddress, last: LeaderAddress, timeout: float) -> None:
        """Tries until the last host has heard, is known to be dead, or `timeout` is over."""
        deadline = time.monotonic() + timeout
        backoff = Backoff(first=0.05, longest=0.25, growth=2)
        while time.monotonic() < deadline:
            try:
                await self._send(us, last)
                return
            except probe.PortClosedError:
                return
            except (probe.UnreachableError, HandshakeError, grpc.aio.AioRpcError) as error:
                _log.debug("cannot tell %s that we have taken over: %s", last.name, error)
                await asyncio.sleep(backoff.next_delay())

    def on_etcd_read(self, host: LeaderAddress | None, outdated: LeaderAddress | None) -> None:
        """Forgets `outdated`, the successor from before the read. A later one may be newer."""
        self._elected = host
        self._forget(outdated)

    def on_failure(self) -> None:
        self._forget(self._followed)

    async def try_successor(self) -> Route | None:
        """Returns a route to the announced successor, if there is one and it can be reached."""
        successor = self.successor
        if successor is None:
            return None
        try:
            route = await self._reach(successor)
        except (probe.UnreachableError, RefusedError) as error:
            _log.debug("cannot follow the announced successor: %s", error)
            self._forget(successor)
            return None
        self._followed = successor
        return route

    async def wait_for_successor(self) -> Route:
        while True:
            route = await self.try_successor()
            if route is not None:
                return route
            if self.successor is None:
                self._announced.clear()
                await self._announced.wait()

    def _forget(self, successor: LeaderAddress | None) -> None:
        if self.successor is successor:
            self.successor = None

    async def _send(self, us: LeaderAddress, last: LeaderAddress) -> None:
        route = await probe.reach(last.address, last.port)
        await calls.call(
            route,
            self._security,
            f"/{_SERVICE}/{_METHOD}",
            request=codec.encode(us),
            timeout=probe.CONNECT_TIMEOUT,
        )

    async def _on_announcement(
        self, data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]
    ) -> bytes:
        try:
            leader = codec.decode(LeaderAddress, data)
        except codec.WireError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if leader != self._elected and leader.is_complete:
            self.successor = leader
            self._announced.set()
        return codec.encode(Done(""))
