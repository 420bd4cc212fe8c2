"""A new host tells the last one where it is.

The last one may have lost only etcd. Its workers are healthy, and nothing else could tell it.
"""

import asyncio
import contextlib
from typing import Any

import grpc

from elastic.rendezvous import channels, probe, wire
from elastic.rendezvous.security import Security
from elastic.rendezvous.stored import Contact
from elastic.rendezvous.views import Done

_SERVICE, _METHOD = "elastic.v1.Handover", "AnnounceHost"


class Handover:
    def __init__(self, security: Security) -> None:
        self._security = security
        self._known: Contact | None = None
        self._successor: Contact | None = None
        self._announced = asyncio.Event()

    def serve_on(self, server: grpc.aio.Server) -> None:
        method: grpc.RpcMethodHandler[Any, Any] = grpc.unary_unary_rpc_method_handler(self._hear)
        handler = grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: method})
        server.add_generic_rpc_handlers([handler])

    async def announce(self, us: Contact, last: Contact) -> None:
        """One try. Usually the last host is gone."""
        with contextlib.suppress(probe.UnreachableError, grpc.aio.AioRpcError):
            route = await probe.reach(last.address, last.port)
            async with channels.connect(route, self._security) as channel:
                call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
                call = channel.unary_unary(f"/{_SERVICE}/{_METHOD}")
                await call(
                    wire.encode(us),
                    timeout=probe.CONNECT_TIMEOUT,
                    metadata=channels.credentials(self._security),
                )

    def read_in_etcd(self, host: Contact | None) -> None:
        self._known, self._successor = host, None

    async def successor(self) -> Contact:
        """Waits for one that etcd has not told us of."""
        while (successor := self._successor) is None:
            self._announced.clear()
            await self._announced.wait()
        self._successor = None
        return successor

    async def _hear(self, data: bytes, context: grpc.aio.ServicerContext[Any, Any]) -> bytes:
        if not self._security.accepts(channels.offered_token(context)):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
        try:
            contact = wire.decode(Contact, data)
        except wire.WireError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if contact != self._known and contact.address and 0 < contact.port < 1 << 16:
            self._successor = contact
            self._announced.set()
        return wire.encode(Done(""))
