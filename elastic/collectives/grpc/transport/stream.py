"""Links between nodes: one gRPC stream each, of raw bytes that protobuf never sees."""

import contextlib
import ctypes
import json
import os
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# With it, gRPC stops its threads around each fork, such as a data loader's, and may not recover.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
import numpy as np

from elastic.collectives.grpc.transport.base import (
    FRAME_BYTES,
    HEADER_BYTES,
    TICK,
    WINDOW,
    Acceptor,
    Check,
    ClosedError,
    Hello,
    PeerAddress,
    RefusedError,
)
from elastic.dtypes import Array
from elastic.net import channels
from elastic.net.address import host_and_port, is_loopback
from elastic.net.security import Security

_SERVICE = "elastic.v1.Transport"
_METHOD = "Open"
# So that the data behind a header is aligned for any dtype.
_PADDING = bytes(-HEADER_BYTES % 16)
_MOST_STREAMS = 16_384
_COST_OF_AN_ITEM = 100
_LARGE_BLOCK = 30 << 20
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

_ports: set[int] = set()
_libc = ctypes.CDLL(None)


def _close_in_child() -> None:
    """A data loader that held them open would hide its parent's death."""
    if not _ports:
        return
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if _is_ours(fd):
                os.dup2(nothing, fd, inheritable=False)
    os.close(nothing)


def _is_ours(fd: int) -> bool:
    # Not through `socket.socket`, which could change its mode for the parent too.
    address = ctypes.create_string_buffer(128)
    for ask in (_libc.getsockname, _libc.getpeername):
        if ask(fd, address, ctypes.byref(ctypes.c_uint(len(address)))) == 0:
            (family,) = struct.unpack_from("H", address)
            (port,) = struct.unpack_from("!2xH", address)
            if family in (socket.AF_INET, socket.AF_INET6) and port in _ports:
                return True
    return False


class _Queue:
    """Holds about a window's bytes, and either end may close it."""

    def __init__(self) -> None:
        self._items: deque[bytes] = deque()
        self._room = WINDOW * FRAME_BYTES
        self._changed = threading.Condition(threading.Lock())
        self._closed = False

    def put(self, item: bytes, check: Check | None = None) -> None:
        while True:
            with self._changed:
                if self._room <= 0 and not self._closed:
                    self._changed.wait(check and TICK)
                if self._closed:
                    raise ClosedError
                if self._room > 0:
                    self._items.append(item)
                    self._room -= len(item) + _COST_OF_AN_ITEM
                    self._changed.notify_all()
                    return
            if check:
                check()

    def get(self, check: Check | None = None) -> bytes:
        while True:
            with self._changed:
                if not (self._items or self._closed):
                    self._changed.wait(check and TICK)
                if self._items:
                    self._changed.notify_all()
                    self._room += len(self._items[0]) + _COST_OF_AN_ITEM
                    return self._items.popleft()
                if self._closed:
                    raise ClosedError
            if check:
                check()

    def offer(self, item: bytes) -> None:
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


class _Threads(ThreadPoolExecutor):
    """A stream lives as long as its group, and Python would join a pool's threads before atexit."""

    def submit(self, work: Any, /, *arguments: Any, **options: Any) -> Any:
        future: Any = Future()

        def run() -> None:
            try:
                future.set_result(work(*arguments, **options))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="elastic-stream", daemon=True).start()
        return future


class Server:
    def __init__(self, address: str, security: Security, door: Acceptor) -> None:
        self._door = door
        self._security = security
        # Having freed one large block, glibc keeps frames' memory, and spares their page faults.
        np.empty(_LARGE_BLOCK, np.uint8)
        self._channels: dict[str, grpc.Channel] = {}
        self._server = grpc.server(
            _Threads(), options=_OPTIONS, maximum_concurrent_rpcs=_MOST_STREAMS
        )
        method: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(self._serve)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: method})]
        )
        everywhere = address if is_loopback(address) else "::"
        self.port = channels.listen(self._server, host_and_port(everywhere, 0), security)
        _ports.add(self.port)
        self._server.start()

    def dial_line(self, peer: PeerAddress, hello: Hello, check: Check) -> "_ControlChannel":
        outgoing = _Queue()
        return _ControlChannel(outgoing, self._dial(peer, hello, outgoing, check))

    def dial_outlet(self, peer: PeerAddress, hello: Hello, check: Check) -> "_SendChannel":
        outgoing = _Queue()
        return _SendChannel(outgoing, self._dial(peer, hello, outgoing, check))

    def close(self) -> None:
        self._server.stop(None).wait(1)
        for channel in self._channels.values():
            channel.close()

    def _dial(self, peer: PeerAddress, hello: Hello, outgoing: _Queue, check: Check) -> Any:
        _ports.add(peer.port)
        if (channel := self._channels.get(peer.id)) is None:
            channel = self._channels.setdefault(peer.id, self._connect(peer))
        outgoing.put(json.dumps(hello).encode())
        open_stream: Any = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
        call = open_stream(iter(outgoing))
        answered = _Queue()
        call.add_done_callback(lambda _: outgoing.close())

        def await_answer() -> None:
            with contextlib.suppress(grpc.RpcError, StopIteration):
                answered.put(next(call))
            answered.close()

        threading.Thread(target=await_answer, daemon=True).start()
        try:
            if answer := answered.get(check):
                raise RefusedError(answer.decode(errors="replace"))
        except BaseException as error:
            call.cancel()
            if isinstance(error, ClosedError) and (why := self._why_unreachable(peer, call)):
                raise RefusedError(why) from None
            raise
        return call

    def _why_unreachable(self, peer: PeerAddress, call: Any) -> str | None:
        """Unless it has simply gone."""
        if why := channels.explain_rejection(call, self._security):
            return why
        details = (call.details() or "").lower()
        cause = next(
            (w for w in ("no route", "unreachable", "timed out", "resol") if w in details), ""
        )
        return (
            f"{host_and_port(peer.address, peer.port)} cannot be reached ({details})"
            if cause
            else None
        )

    def _connect(self, peer: PeerAddress) -> grpc.Channel:
        target = host_and_port(peer.address, peer.port)
        tls = self._security.tls
        if tls is None:
            return grpc.insecure_channel(target, _OPTIONS)
        options = _OPTIONS + [("grpc.ssl_target_name_override", tls.server_name)] * bool(
            tls.server_name
        )
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(*tls.read()), options)

    def _serve(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            hello = dict(json.loads(next(incoming)))
        except (ValueError, TypeError, StopIteration, RecursionError, grpc.RpcError):
            return
        if refusal := self._door.refusal(hello):
            yield refusal.encode()
        elif hello.get("lane") is None:
            outgoing = _Queue()
            outgoing.put(b"")
            context.add_callback(outgoing.close)
            self._door.take_line(hello, _ControlChannel(outgoing, incoming))
            yield from outgoing
        else:
            frames = _Queue()
            self._door.take_inlet(hello, _RecvChannel(frames, context))
            try:
                yield b""
                with contextlib.suppress(ClosedError, grpc.RpcError):
                    for frame in incoming:
                        frames.put(frame)
            finally:
                frames.close()


class _SendChannel:
    def __init__(self, outgoing: _Queue, call: Any) -> None:
        self._outgoing = outgoing
        self._call = call
        self._scratch = np.empty(FRAME_BYTES, np.uint8)

    def send(self, header: bytes, data: Array, check: Check) -> None:
        self._outgoing.put(b"".join((header, _PADDING, data.data)), check)

    commit = send

    def reserve(self, size: int, check: Check) -> Array:
        return self._scratch[:size]

    def close(self, patience: float = 0) -> None:
        self._outgoing.close()
        with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
            self._call.exception(patience)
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


os.register_at_fork(after_in_child=_close_in_child)
