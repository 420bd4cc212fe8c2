"""A node's stream to its coordinator, kept open through every failure of either."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable

import grpc

from elastic.phrases import seconds
from elastic.rendezvous import wire
from elastic.rendezvous.embedded import (
    EmbeddedRendezvous,
    EndpointTakenError,
    Route,
    UnreachableError,
)
from elastic.rendezvous.messages import (
    Directive,
    Dismissal,
    FromNode,
    Heartbeat,
    Hello,
    Notice,
    Refusal,
    Status,
    ToNode,
)

FAREWELL_TIMEOUT = 2.0
_LONGEST_FIRST_ANSWER = 30.0
# A host that has just died can hold its port for a moment longer than its lock.
_STRANGER_PATIENCE = 1.0
_CHANNEL_OPTIONS = [
    # gRPC would send even loopback traffic to http_proxy.
    ("grpc.enable_http_proxy", 0),
    # A shared subchannel would bring its reconnect back-off along.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 64 << 20),
]


class RefusedError(Exception):
    """Waiting will not help. The message says what will."""


class _Session:
    """One stream. Its reads are never cancelled, because that would close it."""

    def __init__(self, target: str, hello: Hello) -> None:
        self._channel = grpc.aio.insecure_channel(target, options=_CHANNEL_OPTIONS)
        self._call: grpc.aio.StreamStreamCall[bytes, bytes] = self._channel.stream_stream(
            f"/{wire.SERVICE}/{wire.METHOD}"
        )()
        self.incoming: asyncio.Queue[ToNode | Exception] = asyncio.Queue()
        # None says goodbye.
        self.outgoing: asyncio.Queue[FromNode | None] = asyncio.Queue()
        self.outgoing.put_nowait(hello)
        self.reading = asyncio.create_task(self._read())
        self._writing = asyncio.create_task(self._write())

    @property
    def connected(self) -> bool:
        return self._channel.get_state() == grpc.ChannelConnectivity.READY

    async def close(self) -> None:
        self.reading.cancel()
        self._writing.cancel()
        await self._channel.close(None)

    async def _read(self) -> None:
        error: Exception = UnreachableError("connection closed")
        try:
            while isinstance(data := await self._call.read(), bytes):
                self.incoming.put_nowait(wire.decode_to_node(data))
        except grpc.aio.AioRpcError as failure:
            if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
                error = wire.WireError("it is some other gRPC service")
        except wire.WireError as failure:
            error = failure
        self.incoming.put_nowait(error)

    async def _write(self) -> None:
        # The reader sees the same failure, and reports it.
        with contextlib.suppress(grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError):
            while (message := await self.outgoing.get()) is not None:
                await self._call.write(wire.encode_from_node(message))
            await self._call.done_writing()


class RendezvousClient:
    # The trouble until the first attempt has ended.
    CONNECTING = "connecting"

    def __init__(
        self,
        rendezvous: EmbeddedRendezvous,
        make_hello: Callable[[Route, int], Hello],
        on_message: Callable[[Directive | Notice], None],
        on_trouble: Callable[[], None],
    ) -> None:
        # Why there is no coordinator, or None while there is one.
        self.trouble: str | None = self.CONNECTING
        self.trouble_since = self.last_heard = time.monotonic()
        self.ever_connected = False
        self._rendezvous = rendezvous
        self._make_hello = make_hello
        self._on_message = on_message
        self._on_trouble = on_trouble
        self._session: _Session | None = None
        self._sessions = 0
        self._sent: Status | None = None
        # Streams that went quiet stay open until a new one works. A coordinator that was merely
        # paused would take their closing for this node's death.
        self._quiet: deque[_Session] = deque()
        self._stranger_since: float | None = None

    def publish(self, status: Status) -> None:
        if self._session is not None and status != self._sent:
            self._sent = status
            self._session.outgoing.put_nowait(status)

    async def run(self) -> None:
        """Returns when the job has ended. Raises `RefusedError`."""
        while True:
            try:
                await self._attend(await self._rendezvous.find())
                return
            except UnreachableError as error:
                self._note(error)
            # Quick at first, while a new host comes up.
            away = time.monotonic() - self.trouble_since
            await asyncio.sleep(min(max(away / 20, 0.01), 0.25))

    async def close(self) -> None:
        """Call after `run` is cancelled. The last status reaches the coordinator if it can."""
        if self._session is not None:
            self._session.outgoing.put_nowait(None)
            await asyncio.wait([self._session.reading], timeout=FAREWELL_TIMEOUT)
            self._quiet.append(self._session)
        await self._close_quiet()
        await self._rendezvous.close()

    def _note(self, error: UnreachableError) -> None:
        now = time.monotonic()
        if self.trouble is None:
            self.trouble_since = now
        self.trouble = str(error)
        if self.ever_connected or not isinstance(error, EndpointTakenError):
            self._stranger_since = None
        elif self._stranger_since is None:
            self._stranger_since = now
        elif now - self._stranger_since > _STRANGER_PATIENCE:
            raise self._not_ours(str(error))
        self._on_trouble()

    def _not_ours(self, why: str) -> RefusedError:
        return RefusedError(
            f"cannot use {self._rendezvous.endpoint} as the rendezvous endpoint: {why}. "
            "Stop that program, or give every node another port."
        )

    async def _attend(self, route: Route) -> None:
        self._sessions += 1
        hello = self._make_hello(route, self._sessions)
        session = self._session = _Session(route.target, hello)
        self._sent = hello.status
        try:
            await self._converse(session, hello)
        except UnreachableError:
            self._session = None
            if session.connected and not session.reading.done() and len(self._quiet) < 8:
                self._quiet.append(session)
            else:
                await session.close()
            if self.trouble is None:
                raise
            if self._rendezvous.held_by_stranger():
                raise EndpointTakenError("another program holds its port") from None
            raise UnreachableError("it accepts connections, but no coordinator answers") from None

    async def _converse(self, session: _Session, hello: Hello) -> None:
        spec = hello.spec
        timeout = min(spec.heartbeat_timeout, _LONGEST_FIRST_ANSWER)
        heard = beat = time.monotonic()
        while True:
            message: ToNode | Exception | None = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(beat + spec.heartbeat_interval - time.monotonic()):
                    message = await session.incoming.get()
            now = time.monotonic()
            if isinstance(message, Refusal):
                raise RefusedError(message.reason)
            # Even with a message in hand: if this process was frozen, its orders are stale.
            if now - heard > timeout and not _is_final(message):
                raise UnreachableError(f"no heartbeat for {seconds(timeout)}")
            if now >= beat + spec.heartbeat_interval:
                beat = now
                session.outgoing.put_nowait(Heartbeat())
            if message is None:
                continue
            if isinstance(message, wire.WireError):
                raise self._not_ours(str(message))
            if isinstance(message, Dismissal):
                raise UnreachableError("it took this node for lost")
            if isinstance(message, Exception):
                raise message

            self.last_heard = heard = now
            timeout = spec.heartbeat_timeout
            if isinstance(message, Directive):
                self.trouble, self.ever_connected = None, True
            if not isinstance(message, Heartbeat):
                self._on_message(message)
            if _is_final(message):
                return
            await self._close_quiet()

    async def _close_quiet(self) -> None:
        while self._quiet:
            await self._quiet.pop().close()


def _is_final(message: object) -> bool:
    return isinstance(message, Directive) and message.record.outcome is not None
