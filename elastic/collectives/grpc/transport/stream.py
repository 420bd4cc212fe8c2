"""Channels between nodes: one gRPC stream each, of raw bytes that protobuf never sees."""

import contextlib
import ctypes
import json
import logging
import os
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

# With it, gRPC stops its threads around each fork, such as a data loader's, and may not recover.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
import numpy as np

from elastic.collectives.group import Check
from elastic.collectives.grpc.transport.base import (
    FRAME_BYTES,
    HEADER_BYTES,
    TICK,
    WINDOW,
    Acceptor,
    ClosedError,
    Hello,
    PeerAddress,
    PeerAuthenticator,
    RefusedError,
)
from elastic.concurrency.threads import in_thread, start_thread
from elastic.dtypes import Array
from elastic.net import channels
from elastic.net.address import host_and_port, is_loopback
from elastic.net.handshake import HandshakeError
from elastic.net.security import Security

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
# What a stream-stream call returns: a `grpc.Call`, a `grpc.Future` and an iterator of responses.
_Call = Any

_SERVICE = "elastic.v1.Transport"
_METHOD = "Open"
# So that the data behind a header is aligned for any dtype.
_PADDING = bytes(-HEADER_BYTES % 16)
_MAX_STREAMS = 16_384
_ITEM_OVERHEAD_BYTES = 100
_LARGE_BLOCK_BYTES = 30 << 20
_ACCEPTED = b""
_NO_HELLO = (HandshakeError, ValueError, TypeError, StopIteration, RecursionError, grpc.RpcError)
# In gRPC's words for a failed connection. Any others mean that the process has simply gone.
_UNREACHABLE = ("no route", "unreachable", "timed out", "resol")
_OPTIONS: list[tuple[str, object]] = [
    ("grpc.max_receive_message_length", 2 * FRAME_BYTES),
    # A fixed window is what bounds the memory behind a slow receiver.
    channels.NO_BANDWIDTH_PROBES,
    ("grpc.http2.lookahead_bytes", WINDOW * FRAME_BYTES),
    ("grpc.http2.max_frame_size", 2 * FRAME_BYTES),
    # By default a frame is read in a hundred small pieces, each of which Python then joins.
    ("grpc.experimental.tcp_read_chunk_size", FRAME_BYTES),
    ("grpc.experimental.tcp_min_read_chunk_size", FRAME_BYTES),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.so_reuseport", 0),
]

# Ours and our peers'. They tell gRPC's sockets from the process's others.
_ports: set[int] = set()
_libc = ctypes.CDLL(None)


def _close_in_child() -> None:
    """Closes gRPC's sockets in a forked child. A data loader's would hide its parent's death."""
    if not _ports:
        return
    null = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if _is_ours(fd):
                os.dup2(null, fd, inheritable=False)
    os.close(null)


def _is_ours(fd: int) -> bool:
    # Not through `socket.socket`, which could change its mode for the parent too.
    address = ctypes.create_string_buffer(128)
    for get_name in (_libc.getsockname, _libc.getpeername):
        if get_name(fd, address, ctypes.byref(ctypes.c_uint(len(address)))) == 0:
            (family,) = struct.unpack_from("H", address)
            (port,) = struct.unpack_from("!2xH", address)
            if family in (socket.AF_INET, socket.AF_INET6) and port in _ports:
                return True
    return False


os.register_at_fork(after_in_child=_close_in_child)


class _Queue:
    """A queue that holds about a window's bytes, and that either end may close."""

    def __init__(self) -> None:
        self._items: deque[bytes] = deque()
        self._room = WINDOW * FRAME_BYTES
        self._changed = threading.Condition(threading.Lock())
        self._closed = False

    def put(self, item: bytes, check: Check | None = None) -> None:
        while True:
            with self._changed:
                if self._room <= 0 and not self._closed:
                    self._changed.wait(TICK if check else None)
                if self._closed:
                    raise ClosedError
                if self._room > 0:
                    self._items.append(item)
                    self._room -= len(item) + _ITEM_OVERHEAD_BYTES
                    self._changed.notify_all()
                    return
            if check:
                check()

    def get(self, check: Check | None = None) -> bytes:
        while True:
            with self._changed:
                if not (self._items or self._closed):
                    self._changed.wait(TICK if check else None)
                if self._items:
                    self._changed.notify_all()
                    self._room += len(self._items[0]) + _ITEM_OVERHEAD_BYTES
                    return self._items.popleft()
                if self._closed:
                    raise ClosedError
            if check:
                check()

    def offer(self, item: bytes) -> None:
        """Puts an item if there is room, and else drops it."""
        if self._room > 0:
            with contextlib.suppress(ClosedError):
                self.put(item)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[bytes]:
        with contextlib.suppress(ClosedError):
            while True:
                yield self.get()


class _ThreadPerStream(ThreadPoolExecutor):
    """Serves each stream on a daemon thread.

    A stream lives as long as its group, but Python joins a pool's threads before `atexit`.
    """

    def submit(self, work: Callable[..., _T], /, *arguments: Any, **options: Any) -> Future[_T]:
        return in_thread(partial(work, *arguments, **options), name="elastic-stream")


class GrpcTransport:
    """Runs this process's gRPC server, and connects to those of other processes."""

    def __init__(
        self,
        address: str,
        security: Security,
        authenticator: PeerAuthenticator,
        *,
        acceptor: Acceptor,
    ) -> None:
        self._authenticator = authenticator
        self._acceptor = acceptor
        self._security = security
        # Having freed one large block, glibc keeps frames' memory, and spares their page faults.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)
        self._channels: dict[str, grpc.Channel] = {}
        self._server = grpc.server(
            _ThreadPerStream(), options=_OPTIONS, maximum_concurrent_rpcs=_MAX_STREAMS
        )
        # Not a generated stub, since protobuf would copy each frame twice more.
        method: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(
            self._serve
        )
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: method})]
        )
        interface = address if is_loopback(address) else "::"
        self.port = channels.listen(self._server, host_and_port(interface, 0), security)
        _ports.add(self.port)
        self._server.start()

    def open_control_channel(
        self, peer: PeerAddress, hello: Hello, check: Check
    ) -> "_ControlChannel":
        outgoing = _Queue()
        call = self._open_stream(peer, hello, outgoing=outgoing, check=check)
        return _ControlChannel(outgoing, call)

    def open_send_channel(self, peer: PeerAddress, hello: Hello, check: Check) -> "_SendChannel":
        outgoing = _Queue()
        call = self._open_stream(peer, hello, outgoing=outgoing, check=check)
        return _SendChannel(outgoing, call)

    def close(self) -> None:
        self._server.stop(None).wait(1)
        for channel in self._channels.values():
            channel.close()

    def _open_stream(
        self, peer: PeerAddress, hello: Hello, *, outgoing: _Queue, check: Check
    ) -> _Call:
        """Opens a stream that sends what is put in `outgoing`, and waits for the peer's answer."""
        _ports.add(peer.port)
        channel = self._channels.get(peer.id)
        if channel is None:
            channel = self._channels.setdefault(peer.id, self._make_channel(peer))
        open_stream: Callable[..., _Call] = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
        call = open_stream(iter(outgoing))
        call.add_done_callback(lambda _: outgoing.close())
        answers = _Queue()

        # On a thread, since `next` has no timeout with which to keep calling `check`.
        def read_answers() -> None:
            with contextlib.suppress(grpc.RpcError, StopIteration):
                answers.put(next(call))  # To the greeting.
                answers.put(next(call))  # To the hello.
            answers.close()

        def ask(message: bytes) -> bytes:
            outgoing.put(message)
            return answers.get(check)

        start_thread(read_answers)
        try:
            answer = ask(self._authenticator.sign_hello(peer, hello, ask))
            if answer != _ACCEPTED:
                raise RefusedError(answer.decode(errors="replace"))
        except ClosedError:
            call.cancel()
            reason = self._why_unreachable(peer, call)
            if reason:
                raise RefusedError(reason) from None
            raise
        except BaseException:
            call.cancel()
            raise
        return call

    def _why_unreachable(self, peer: PeerAddress, call: _Call) -> str | None:
        """Says why a stream did not open, or returns None if the peer has simply gone."""
        rejection = channels.explain_rejection(call, self._security)
        if rejection:
            return rejection
        details = (call.details() or "").lower()
        if any(words in details for words in _UNREACHABLE):
            return f"{host_and_port(peer.host, peer.port)} cannot be reached ({details})"
        return None

    def _make_channel(self, peer: PeerAddress) -> grpc.Channel:
        target = host_and_port(peer.host, peer.port)
        tls = self._security.tls
        if tls is None:
            return grpc.insecure_channel(target, _OPTIONS)
        options = list(_OPTIONS)
        if tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(*tls.read()), options)

    def _serve(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Serves a peer's stream for as long as it lives. It opens with a handshake and a hello."""
        try:
            answer, signer = self._authenticator.answer(next(incoming))
            yield answer
            hello = dict(json.loads(signer.verify(next(incoming))))
        except _NO_HELLO as error:
            logger.debug("dropping a stream with no valid hello: %r", error)
            return
        refusal = self._acceptor.reason_to_refuse(hello)
        if refusal:
            yield refusal.encode()
        elif hello.get("lane") is None:
            outgoing = _Queue()
            outgoing.put(_ACCEPTED)
            context.add_callback(outgoing.close)
            self._acceptor.add_control_channel(hello, _ControlChannel(outgoing, incoming))
            yield from outgoing
        else:
            frames = _Queue()
            self._acceptor.add_recv_channel(hello, _RecvChannel(frames, context))
            try:
                yield _ACCEPTED
                with contextlib.suppress(ClosedError, grpc.RpcError):
                    for frame in incoming:
                        frames.put(frame)
            finally:
                frames.close()


class _SendChannel:
    def __init__(self, outgoing: _Queue, call: _Call) -> None:
        self._outgoing = outgoing
        self._call = call
        self._scratch = np.empty(FRAME_BYTES, np.uint8)

    def send(self, header: bytes, data: Array, check: Check) -> None:
        self._outgoing.put(b"".join((header, _PADDING, data.data)), check)

    commit = send

    def reserve(self, size: int, check: Check) -> Array:
        return self._scratch[:size]

    def close(self, timeout: float = 0) -> None:
        self._outgoing.close()
        with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
            self._call.exception(timeout)
        self._call.cancel()


class _RecvChannel:
    def __init__(self, frames: _Queue, context: grpc.ServicerContext) -> None:
        self._frames = frames
        self._context = context

    def receive(self, check: Check) -> tuple[bytes, Array]:
        frame = self._frames.get(check)
        return frame[:HEADER_BYTES], np.frombuffer(frame, np.uint8)[HEADER_BYTES + len(_PADDING) :]

    def close(self) -> None:
        self._frames.close()
        self._context.cancel()


class _ControlChannel:
    def __init__(self, outgoing: _Queue, incoming: Iterator[bytes]) -> None:
        self._outgoing = outgoing
        self._incoming = incoming

    def send(self, message: bytes) -> None:
        self._outgoing.offer(message)

    def receive(self) -> bytes:
        try:
            return next(self._incoming)
        except (StopIteration, grpc.RpcError):
            raise ClosedError from None

    def close(self) -> None:
        self._outgoing.close()
