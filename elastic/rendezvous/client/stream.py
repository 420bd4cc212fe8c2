"""A node's stream to its coordinator, kept open through every failure of either."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable

import grpc

from elastic.formatting import seconds
from elastic.net import channels
from elastic.net.probe import Route, UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.client.resolver import EndpointTakenError, RefusedError, Resolver
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.messages import (
    Directive,
    FromNode,
    Heartbeat,
    Hello,
    JobEvent,
    ProgressReport,
    Reconnect,
    Rejection,
    Status,
    ToNode,
)

FAREWELL_TIMEOUT = 2.0
_LONGEST_FIRST_ANSWER = 30.0
# A whole job connects at once, and nodes that gave up and queued again would keep the queue full.
_QUEUE_TIME_PER_NODE = 0.02
# A host that has just died can hold its port for a moment longer than its lock.
_STRANGER_PATIENCE = 1.0


class _SilenceError(UnreachableError):
    pass


class _StandbyError(UnreachableError):
    """A server of ours that is not the coordinator now."""


class _RejectedError(UnreachableError):
    """Final for a newcomer. A running job waits instead, since the fault may be the server's."""


class _Session:
    """One stream. Its reads are never cancelled, because that would close it."""

    def __init__(self, route: Route, security: Security, hello: Hello) -> None:
        self._security = security
        self._channel = channels.connect(route, security)
        self._call: grpc.aio.StreamStreamCall[bytes, bytes] = self._channel.stream_stream(
            f"/{codec.SERVICE}/{codec.METHOD}"
        )(metadata=channels.token_metadata(security))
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
                self.incoming.put_nowait(codec.decode_to_node(data))
        except grpc.aio.AioRpcError as failure:
            if failure.code() == channels.STANDBY:
                error = _StandbyError(failure.details())
            elif why := channels.explain_rejection(failure, self._security):
                error = _RejectedError(why)
        except codec.WireError as failure:
            error = _RejectedError(f"{failure}. Install the same version everywhere")
        self.incoming.put_nowait(error)

    async def _write(self) -> None:
        # The reader sees the same failure, and reports it.
        with contextlib.suppress(grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError):
            while (message := await self.outgoing.get()) is not None:
                await self._call.write(codec.encode_from_node(message))
            await self._call.done_writing()


class RendezvousClient:
    # The trouble until the first attempt has ended.
    CONNECTING = "connecting"

    def __init__(
        self,
        resolver: Resolver,
        security: Security,
        *,
        make_hello: Callable[[Route, int], Hello],
        on_message: Callable[[Directive | JobEvent], None],
        on_change: Callable[[], None],
        progress: Callable[[], ProgressReport | None] = lambda: None,
    ) -> None:
        # Why there is no coordinator, or None while there is one.
        self.last_error: str | None = self.CONNECTING
        self.disconnected_since = self.last_heard = time.monotonic()
        # Why the coordinator, though it answers, decides nothing.
        self.stall = ""
        self.ever_connected = False
        self._locator = resolver
        self._security = security
        self._make_hello = make_hello
        self._on_message = on_message
        self._on_trouble = on_change
        self._vitals = progress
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

    def send_progress(self) -> None:
        """Ahead of the next heartbeat, which would carry them."""
        if self._session is not None and (vitals := self._vitals()):
            self._session.outgoing.put_nowait(Heartbeat(progress=vitals))

    async def run(self) -> None:
        """Returns when the job has ended. Raises `RefusedError`."""
        while True:
            try:
                await self._attend(await self._locator.find())
                return
            except UnreachableError as error:
                self._note(error)
            # Quick at first, while a new host comes up.
            away = time.monotonic() - self.disconnected_since
            await asyncio.sleep(min(max(away / 20, 0.01), 0.25))

    async def close(self) -> None:
        """Call after `run` is cancelled. The last status reaches the coordinator if it can."""
        if self._session is not None:
            self._session.outgoing.put_nowait(None)
            await asyncio.wait([self._session.reading], timeout=FAREWELL_TIMEOUT)
            self._quiet.append(self._session)
        await self._close_quiet()
        await self._locator.close()

    def _note(self, error: UnreachableError) -> None:
        now = time.monotonic()
        if self.last_error is None:
            self.disconnected_since = now
        self.last_error = str(error)
        self.stall = ""
        if isinstance(error, _RejectedError) and not self.ever_connected:
            raise self._unusable(str(error))
        if self.ever_connected or not isinstance(error, EndpointTakenError):
            self._stranger_since = None
        elif self._stranger_since is None:
            self._stranger_since = now
        elif now - self._stranger_since > _STRANGER_PATIENCE:
            raise self._unusable(f"{error}. Stop that program, or give every node another port")
        self._on_trouble()

    def _unusable(self, why: str) -> RefusedError:
        where = self._locator.description
        return RefusedError(f"cannot use {where} as the rendezvous endpoint: {why}.")

    async def _attend(self, route: Route) -> None:
        self._sessions += 1
        hello = self._make_hello(route, self._sessions)
        session = self._session = _Session(route, self._security, hello)
        self._sent = hello.status
        self.send_progress()
        replaced = asyncio.create_task(self._locator.replaced())
        news = _StandbyError("another host has been elected")
        replaced.add_done_callback(lambda _: session.incoming.put_nowait(news))
        try:
            await self._converse(session, hello)
        except UnreachableError as error:
            self._session = None
            if session.connected and not session.reading.done() and len(self._quiet) < 8:
                self._quiet.append(session)
            else:
                await session.close()
            explained = self.last_error is None or isinstance(error, _StandbyError | _RejectedError)
            try:
                self._locator.on_failure(silent=isinstance(error, _SilenceError))
            except EndpointTakenError:
                if not explained:
                    raise
            unexplained = UnreachableError(channels.explain_no_answer(route, self._security))
            raise (error if explained else unexplained) from None
        finally:
            if replaced.done() and not replaced.cancelled():
                replaced.exception()  # Whatever it was, `find` meets it again.
            replaced.cancel()

    async def _converse(self, session: _Session, hello: Hello) -> None:
        spec = hello.spec
        timeout = min(spec.heartbeat_timeout, _LONGEST_FIRST_ANSWER)
        timeout += _QUEUE_TIME_PER_NODE * spec.max_nodes
        heard = beat = time.monotonic()
        while True:
            message: ToNode | Exception | None = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(beat + spec.heartbeat_interval - time.monotonic()):
                    message = await session.incoming.get()
            now = time.monotonic()
            if isinstance(message, Rejection):
                raise RefusedError(message.reason)
            # Even with a message in hand: if this process was frozen, its orders are stale.
            if now - heard > timeout and not _is_final(message):
                raise _SilenceError(f"no heartbeat for {seconds(timeout)}")
            if now >= beat + spec.heartbeat_interval:
                beat = now
                session.outgoing.put_nowait(Heartbeat(progress=self._vitals()))
            if message is None:
                continue
            if isinstance(message, Reconnect):
                raise _StandbyError(message.reason)
            if isinstance(message, Exception):
                raise message

            # A late first answer may have been long on its way, and promises no more time for that.
            self.last_heard = min(now, heard + spec.heartbeat_timeout)
            heard = now
            timeout = spec.heartbeat_timeout
            if isinstance(message, Directive):
                self.last_error = None
                self.stall = ""
                self.ever_connected = True
                self._locator.on_connected(by_daemon=not message.record.host_id)
            if not isinstance(message, Heartbeat):
                self._on_message(message)
            elif message.stall != self.stall:
                self.stall = message.stall
                self._on_trouble()
            if _is_final(message):
                return
            await self._close_quiet()

    async def _close_quiet(self) -> None:
        while self._quiet:
            await self._quiet.pop().close()


def _is_final(message: object) -> bool:
    return isinstance(message, Directive) and message.record.outcome is not None
