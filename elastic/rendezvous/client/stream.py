"""Keeps a node's stream to its coordinator open, through every failure of either."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable

import grpc

from elastic.concurrency.backoff import Backoff
from elastic.formatting import seconds
from elastic.net import calls, channels
from elastic.net.handshake import HandshakeError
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
    JobSpec,
    ProgressReport,
    Reconnect,
    Rejection,
    Status,
    ToNode,
)

_log = logging.getLogger(__name__)

_CLOSE_TIMEOUT = 2.0
_LONGEST_FIRST_ANSWER = 30.0
# A whole job connects at once, and nodes that gave up and queued again would keep the queue full.
_QUEUE_TIME_PER_NODE = 0.02
# A host that has just died can hold its port for a moment longer than its lock.
_ENDPOINT_TAKEN_TIMEOUT = 1.0
_MOST_QUIET_STREAMS = 8


class _SilenceError(UnreachableError):
    """The stream is open, and nothing comes."""


class _StandbyError(UnreachableError):
    """A server of ours that is not the coordinator now."""


class _RejectedError(UnreachableError):
    """Final for a newcomer. A running job waits instead, since the fault may be the server's."""


class _Stream:
    """One stream. Its reads are never cancelled, because that would close it."""

    def __init__(self, route: Route, security: Security, hello: Hello) -> None:
        self._security = security
        self._channel = channels.connect(route, security)
        self._route = route
        handshake = calls.handshake_for(codec.METHOD_PATH, route, security)
        self._call = calls.Stream(self._channel, codec.METHOD_PATH, handshake)
        # An exception is the last item.
        self.incoming: asyncio.Queue[ToNode | Exception] = asyncio.Queue()
        # None ends the stream.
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
            else:
                _log.debug("the stream has failed: %s: %s", failure.code(), failure.details())
        except HandshakeError as failure:
            error = _RejectedError(channels.explain_handshake(failure, self._route, self._security))
        except codec.WireError as failure:
            error = _RejectedError(f"{failure}. Install the same version everywhere")
        self.incoming.put_nowait(error)

    async def _write(self) -> None:
        # The reader sees the same failure, and reports it.
        failures = (HandshakeError, grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError)
        with contextlib.suppress(*failures):
            while (message := await self.outgoing.get()) is not None:
                await self._call.write(codec.encode_from_node(message))
            await self._call.done_writing()


class RendezvousClient:
    """Connects to the coordinator again and again, until the job has ended.

    `make_hello` is given the route and the number of the connection. `on_change` is called after
    each failed attempt, and when `stall` changes. `progress` gives what a heartbeat carries.
    """

    # The value of `last_error` until the first attempt has ended.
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
        self.disconnected_since = time.monotonic()
        self.last_heard = self.disconnected_since
        # Why the coordinator, though it answers, decides nothing.
        self.stall = ""
        self.ever_connected = False
        self._resolver = resolver
        self._security = security
        self._make_hello = make_hello
        self._on_message = on_message
        self._on_change = on_change
        self._progress = progress
        self._stream: _Stream | None = None
        self._connections = 0
        self._sent_status: Status | None = None
        # Quick at first, while a new host comes up.
        self._backoff = Backoff(first=0.01, longest=0.25, growth=1.05)
        # Streams that went quiet stay open until a new one works. A coordinator that was merely
        # paused would take their closing for this node's death.
        self._quiet_streams: deque[_Stream] = deque()
        self._endpoint_taken_since: float | None = None

    def publish(self, status: Status) -> None:
        """Sends the node's status, if it has changed. With no stream, the next hello carries it."""
        if self._stream is not None and status != self._sent_status:
            self._sent_status = status
            self._stream.outgoing.put_nowait(status)

    def send_progress(self) -> None:
        """Sends the workers' progress now, ahead of the next heartbeat."""
        if self._stream is None:
            return
        if report := self._progress():
            self._stream.outgoing.put_nowait(Heartbeat(progress=report))

    async def run(self) -> None:
        """Returns when the job has ended. Raises `RefusedError` or `HostingError`."""
        while True:
            try:
                route = await self._resolver.find()
                await self._connect(route)
                return
            except UnreachableError as error:
                self._record_error(error)
            await asyncio.sleep(self._backoff.next_delay())

    async def close(self) -> None:
        """Lets the last status reach the coordinator if it can. Call it once `run` is cancelled."""
        if self._stream is not None:
            self._stream.outgoing.put_nowait(None)
            await asyncio.wait([self._stream.reading], timeout=_CLOSE_TIMEOUT)
            self._quiet_streams.append(self._stream)
        await self._close_quiet_streams()
        await self._resolver.close()

    def _record_error(self, error: UnreachableError) -> None:
        """Notes a failed attempt. Raises `RefusedError` if further ones would be in vain."""
        now = time.monotonic()
        if self.last_error is None:
            self.disconnected_since = now
            self._backoff.reset()
        if self.last_error != str(error):
            _log.debug("no coordinator at %s: %s", self._resolver.description, error)
        self.last_error = str(error)
        self.stall = ""
        if isinstance(error, _RejectedError) and not self.ever_connected:
            raise self._unusable(str(error))
        if self.ever_connected or not isinstance(error, EndpointTakenError):
            self._endpoint_taken_since = None
        elif self._endpoint_taken_since is None:
            self._endpoint_taken_since = now
        elif now - self._endpoint_taken_since > _ENDPOINT_TAKEN_TIMEOUT:
            raise self._unusable(f"{error}. Stop that program, or give every node another port")
        self._on_change()

    def _unusable(self, why: str) -> RefusedError:
        where = self._resolver.description
        return RefusedError(f"cannot use {where} as the rendezvous endpoint: {why}.")

    async def _connect(self, route: Route) -> None:
        """Opens one stream, and follows it until the job ends. Raises `UnreachableError`."""
        self._connections += 1
        hello = self._make_hello(route, self._connections)
        stream = _Stream(route, self._security, hello)
        self._stream = stream
        self._sent_status = hello.status
        self.send_progress()

        replaced = asyncio.create_task(self._resolver.wait_until_replaced())
        replaced_error = _StandbyError("another host has taken over")
        replaced.add_done_callback(lambda _: stream.incoming.put_nowait(replaced_error))
        try:
            await self._exchange(stream, hello.spec)
        except UnreachableError as error:
            await self._retire(stream)
            raise self._report_failure(error, route) from None
        finally:
            if replaced.done() and not replaced.cancelled():
                replaced.exception()  # Whatever it was, `find` meets it again.
            replaced.cancel()

    async def _retire(self, stream: _Stream) -> None:
        self._stream = None
        is_open = stream.connected and not stream.reading.done()
        if is_open and len(self._quiet_streams) < _MOST_QUIET_STREAMS:
            self._quiet_streams.append(stream)
        else:
            await stream.close()

    def _report_failure(self, error: UnreachableError, route: Route) -> UnreachableError:
        """Tells the resolver of a failed stream, and returns the error that explains it best."""
        fallback = UnreachableError(channels.explain_no_answer(route, self._security))
        try:
            self._resolver.on_failure(silent=isinstance(error, _SilenceError))
        except EndpointTakenError as taken:
            fallback = taken
        # The error speaks for itself if a coordinator has answered, or a server has said why not.
        if self.last_error is None or isinstance(error, _StandbyError | _RejectedError):
            return error
        return fallback

    async def _exchange(self, stream: _Stream, spec: JobSpec) -> None:
        """Sends heartbeats and passes on what comes, until the job has an outcome."""
        timeout = min(spec.heartbeat_timeout, _LONGEST_FIRST_ANSWER)
        timeout += _QUEUE_TIME_PER_NODE * spec.max_nodes
        heard_at = time.monotonic()
        next_heartbeat = heard_at + spec.heartbeat_interval
        while True:
            message: ToNode | Exception | None = None
            with contextlib.suppress(TimeoutError):
                wake_at = min(next_heartbeat, heard_at + timeout)
                async with asyncio.timeout(wake_at - time.monotonic()):
                    message = await stream.incoming.get()
            now = time.monotonic()
            if isinstance(message, Rejection):
                if self._resolver.outlives_rejection(message.reason):
                    raise _StandbyError(message.reason)
                raise RefusedError(message.reason)
            # Even with a message in hand: if this process was frozen, that message is stale.
            if now - heard_at >= timeout and not _is_final(message):
                raise _SilenceError(f"no heartbeat for {seconds(timeout)}")
            if now >= next_heartbeat:
                next_heartbeat = now + spec.heartbeat_interval
                stream.outgoing.put_nowait(Heartbeat(progress=self._progress()))
            if message is None:
                continue
            if isinstance(message, Reconnect):
                raise _StandbyError(message.reason)
            if isinstance(message, Exception):
                raise message

            # A late first answer may have been long on its way, and promises no more time for that.
            self.last_heard = min(now, heard_at + spec.heartbeat_timeout)
            heard_at = now
            timeout = spec.heartbeat_timeout
            self._deliver(message)
            if _is_final(message):
                return
            await self._close_quiet_streams()

    def _deliver(self, message: Directive | JobEvent | Heartbeat) -> None:
        if isinstance(message, Heartbeat):
            if message.stall != self.stall:
                self.stall = message.stall
                self._on_change()
            return
        if isinstance(message, Directive):
            if self.last_error is not None:
                _log.debug("connected to the coordinator at %s", self._resolver.description)
            self.last_error = None
            self.stall = ""
            self.ever_connected = True
        self._on_message(message)
        if isinstance(message, Directive):
            self._resolver.on_connected(by_daemon=not message.record.host_id)

    async def _close_quiet_streams(self) -> None:
        while self._quiet_streams:
            await self._quiet_streams.pop().close()


def _is_final(message: object) -> bool:
    return isinstance(message, Directive) and message.record.outcome is not None
