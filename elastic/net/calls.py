"""gRPC calls on which both ends prove that they have the token, and sign each message.

A server with an `Authenticator` needs no more code: its handlers see only callers that have proved
themselves. Clients use `call` for a unary method, and `Stream` for a stream.

On the wire each call is a stream that opens with the handshake. It is per call, since a channel may
reconnect unseen, to whoever has the port by then.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc

from elastic.net import channels
from elastic.net.handshake import (
    ClientHandshake,
    HandshakeError,
    NoHandshakeError,
    Signer,
    answer_greeting,
)
from elastic.net.probe import Route
from elastic.net.security import Security

_log = logging.getLogger(__name__)

OLDER_CLIENT = (
    "the coordinator runs a newer release of Elastic, whose protocol differs. "
    "Install the same version on every node."
)
# Probes, such as Kubernetes', have no token.
_OPEN_SERVICE = "/grpc.health.v1.Health/"
# What a server with no handshake makes of a greeting.
_OLDER_SERVER_CODES = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.UNAUTHENTICATED,
    channels.STANDBY,
)

_Context = grpc.aio.ServicerContext[bytes, bytes]


class Stream:
    """A client's stream. It sends nothing until the server has proved itself.

    Its methods raise `HandshakeError`, and what gRPC's own do.
    """

    def __init__(
        self,
        channel: grpc.aio.Channel,
        method: str,
        handshake: ClientHandshake,
        timeout: float | None = None,
    ) -> None:
        open_call: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(method)
        self.call = open_call(timeout=timeout)
        self._signer = asyncio.create_task(self._shake_hands(handshake))

    async def read(self) -> bytes | None:
        """Returns the next message, or None once the server has ended the stream."""
        signer = await self._signer
        data = await self.call.read()
        return signer.verify(data) if isinstance(data, bytes) else None

    async def write(self, message: bytes) -> None:
        signer = await self._signer
        await self.call.write(signer.sign(message))

    async def done_writing(self) -> None:
        await self.call.done_writing()

    async def _shake_hands(self, handshake: ClientHandshake) -> Signer:
        # The read meets the same failure, with its reason.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self.call.write(handshake.greeting)
        try:
            answer = await self.call.read()
        except grpc.aio.AioRpcError as error:
            if error.code() in _OLDER_SERVER_CODES:
                raise NoHandshakeError from None
            raise
        return handshake.finish(answer if isinstance(answer, bytes) else b"")


def handshake_for(method: str, route: Route, security: Security) -> ClientHandshake:
    """Begins the handshake of one call to `method`, which is written `/service/name`."""
    has_tls = security.tls is not None and not route.target.startswith("unix")
    is_server_known = has_tls and security.is_default_token
    return ClientHandshake(security.token, method, is_server_known=is_server_known)


async def call(
    route: Route, security: Security, method: str, *, request: bytes, timeout: float
) -> bytes:
    """Calls a unary method. Raises `HandshakeError` or `grpc.aio.AioRpcError`."""
    async with channels.connect(route, security) as channel:
        stream = Stream(channel, method, handshake_for(method, route, security), timeout)
        # The read meets the same failure, with its reason.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await stream.write(request)
        reply = await stream.read()
    if reply is None:
        raise HandshakeError("it has ended the call with no answer")
    return reply


class Authenticator(grpc.aio.ServerInterceptor):
    """Puts the handshake in front of each method of a server, except its health check.

    A handler takes and gives bytes, and is unary or uses its context's `read` and `write`.
    `refusals` has, by method, a message that tells a client with no handshake to upgrade.
    """

    def __init__(self, security: Security, timeout: float, refusals: Mapping[str, bytes]) -> None:
        self._security = security
        self._timeout = timeout
        self._refusals = refusals

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        handler = await continuation(handler_call_details)
        if handler is None or method.startswith(_OPEN_SERVICE):
            return handler

        async def serve(_: object, context: _Context) -> None:
            signed = await self._authenticate(method, context)
            if signed is None:
                return
            if handler.unary_unary:
                reply = await handler.unary_unary(await signed.read(), context)
                await signed.write(reply)
            else:
                await handler.stream_stream(None, signed)

        return grpc.stream_stream_rpc_method_handler(serve)

    async def _authenticate(self, method: str, context: _Context) -> "_SignedContext | None":
        """Returns the context of a caller that has proved itself, and refuses any other."""
        is_local = context.peer().startswith("unix")
        token = self._security.token if is_local else self._security.token_to_demand
        try:
            async with asyncio.timeout(self._timeout):
                answer, signer = answer_greeting(token, method, await _read(context))
                await context.write(answer)
                first_message = signer.verify(await _read(context))
        except NoHandshakeError:
            if method not in self._refusals:
                # An older client shows the details of this status, and of few others.
                await context.abort(channels.STANDBY, OLDER_CLIENT)
            await context.write(self._refusals[method])
            return None
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the handshake took too long")
            return None
        except HandshakeError as error:
            _log.debug("refusing a call from %s: %s", context.peer(), error)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
            return None
        return _SignedContext(context, signer, first_message)


class _SignedContext:
    """Stands in for a call's context. A message with a wrong signature ends the stream."""

    def __init__(self, context: _Context, signer: Signer, first_message: bytes) -> None:
        self._context = context
        self._signer = signer
        self._unread = [first_message]

    async def read(self) -> bytes | None:
        if self._unread:
            return self._unread.pop()
        try:
            return self._signer.verify(await _read(self._context))
        except HandshakeError as error:
            _log.debug("a caller's stream has ended: %s", error)
            return None

    async def write(self, message: bytes) -> None:
        await self._context.write(self._signer.sign(message))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


async def _read(context: _Context) -> bytes:
    data = await context.read()
    if not isinstance(data, bytes):
        raise HandshakeError("it has hung up")
    return data
