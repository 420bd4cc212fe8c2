"""A new host tells the last one where it is.

The last one may have lost only etcd. Its workers are healthy, and nothing else could tell it.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from elastic.rendezvous import channels, probe, wire
from elastic.rendezvous.locator import RefusedError
from elastic.rendezvous.probe import Route
from elastic.rendezvous.security import Security
from elastic.rendezvous.stored import Contact
from elastic.rendezvous.views import Done

_SERVICE, _METHOD = "elastic.v1.Handover", "AnnounceHost"
_RETRY = 0.25


class Handover:
    def __init__(self, security: Security, reach: Callable[[Contact], Awaitable[Route]]) -> None:
        # Kept until etcd has given a newer answer, or it has failed us.
        self.successor: Contact | None = None
        self._security, self._reach = security, reach
        self._known: Contact | None = None
        self._followed: Contact | None = None
        self._announced = asyncio.Event()

    def serve_on(self, server: grpc.aio.Server) -> None:
        method: grpc.RpcMethodHandler[Any, Any] = grpc.unary_unary_rpc_method_handler(self._hear)
        handler = grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: method})
        server.add_generic_rpc_handlers([handler])

    async def announce(self, us: Contact, last: Contact, patience: float) -> None:
        """Until the last host has heard, is known to be dead, or `patience` seconds are over."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            try:
                with contextlib.suppress(probe.PortClosedError):
                    await self._tell(us, last)
                return
            except (probe.UnreachableError, grpc.aio.AioRpcError):
                await asyncio.sleep(_RETRY)

    def read_in_etcd(self, host: Contact | None, outdated: Contact | None) -> None:
        """`outdated` is the successor from before the read. One announced since may be newer."""
        self._known = host
        self._forget(outdated)

    def disappointed(self) -> None:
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

    def _forget(self, successor: Contact | None) -> None:
        if self.successor is successor:
            self.successor = None

    async def _tell(self, us: Contact, last: Contact) -> None:
        route = await probe.reach(last.address, last.port)
        async with channels.connect(route, self._security) as channel:
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
            call = channel.unary_unary(f"/{_SERVICE}/{_METHOD}")
            await call(
                wire.encode(us),
                timeout=probe.CONNECT_TIMEOUT,
                metadata=channels.credentials(self._security),
            )

    async def _hear(self, data: bytes, context: grpc.aio.ServicerContext[Any, Any]) -> bytes:
        if not self._security.accepts(channels.offered_token(context)):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
        try:
            contact = wire.decode(Contact, data)
        except wire.WireError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if contact != self._known and contact.address and 0 < contact.port < 1 << 16:
            self.successor = contact
            self._announced.set()
        return wire.encode(Done(""))
