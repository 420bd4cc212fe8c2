"""Serves a `JobRegistry` over gRPC: a stream for each node, and operators' requests."""

import asyncio
import functools
import gc
import logging
import resource
import time
from collections.abc import Callable
from dataclasses import replace

import grpc

from elastic.formatting import listed
from elastic.net import calls, channels
from elastic.net.security import Security
from elastic.rendezvous.coordinator import membership
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.admin import AdminRequest, Describe, Done, Overview
from elastic.rendezvous.protocol.messages import FromNode, Hello, JobEvent, Rejection
from elastic.rendezvous.server import admin
from elastic.rendezvous.server.job_registry import JobRegistry
from elastic.rendezvous.server.session import JobSession, NodeStream

_log = logging.getLogger(__name__)

HELLO_TIMEOUT = 30.0
# For an operator's request to be saved.
REQUEST_TIMEOUT = 10.0
# For the last saves and messages, as the server stops.
SHUTDOWN_TIMEOUT = 2.0
_OBJECTS_PER_COLLECTION = 50_000

_Context = grpc.aio.ServicerContext[bytes, bytes]


class PortTakenError(OSError):
    """The server cannot listen on its address."""


class RendezvousServer:
    """A port that outlives registries. While it has none, it tells callers why."""

    def __init__(self, security: Security) -> None:
        # What a caller is told while there is no registry.
        self.standby = "it is starting"
        self._registry: JobRegistry | None = None
        self._security = security
        refusals = {codec.METHOD_PATH: codec.encode_to_node(Rejection(calls.OLDER_CLIENT))}
        self.grpc = grpc.aio.server(
            interceptors=[calls.Authenticator(security, HELLO_TIMEOUT, refusals)],
            options=[
                # gRPC shares ports by default, and owning this port is what makes us the host.
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", membership.MAX_MESSAGE_BYTES),
                # By default it sheds calls once a thousand wait, and a whole job comes at once.
                ("grpc.server.max_pending_requests", 4 * membership.MAX_NODES),
                ("grpc.server.max_pending_requests_hard_limit", 4 * membership.MAX_NODES),
                # A node always has a stream open. A connection with none only holds a descriptor.
                ("grpc.max_connection_idle_ms", int(HELLO_TIMEOUT * 1000)),
                channels.NO_BANDWIDTH_PROBES,
            ],
        )
        for_nodes: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            codec.METHOD: grpc.stream_stream_rpc_method_handler(self._handle_node)
        }
        for_operators: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method: grpc.unary_unary_rpc_method_handler(
                functools.partial(self._handle_operator, kind)
            )
            for kind, method in codec.OPERATOR_METHODS.items()
        }
        self.grpc.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(codec.SERVICE, for_nodes),
                grpc.method_handlers_generic_handler(codec.OPERATOR_SERVICE, for_operators),
            ]
        )

    async def start(self, address: str) -> int:
        """Listens on a gRPC address. Returns the port."""
        # One descriptor for each node. The reaper has been started, so workers keep their limit.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        # Each message to all nodes leaves objects in flight for each. At Python's usual pace they
        # would age at once, and set off one full collection after another.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        try:
            port = channels.listen(self.grpc, address, self._security)
        except RuntimeError:
            raise PortTakenError(address) from None
        await self.grpc.start()
        return port

    async def serve(self, registry: JobRegistry) -> None:
        """Serves a registry until it no longer leads, or this is cancelled."""
        self._registry = registry
        try:
            await registry.run()
        finally:
            self._registry = None
            self.standby = "it has stepped down"
            await registry.close(SHUTDOWN_TIMEOUT)

    async def stop(self) -> None:
        """Stops, and lets what is already queued, such as a job's outcome, reach the nodes."""
        await self.grpc.stop(SHUTDOWN_TIMEOUT)

    def overview(self) -> Overview:
        registry = self._registry
        if registry and registry.is_leader:
            return registry.overview()
        return Overview((), self.standby)

    async def _leading_registry(self, context: _Context) -> JobRegistry:
        """Returns the registry, or aborts a call that has come to a standby."""
        if self._registry is None or not self._registry.is_leader:
            await context.abort(channels.STANDBY, self.standby)
        assert self._registry is not None
        return self._registry

    async def _handle_operator(
        self, kind: type[Describe | AdminRequest], data: bytes, context: _Context
    ) -> bytes:
        registry = await self._leading_registry(context)
        try:
            request = codec.decode(kind, data)
            if isinstance(request, Describe):
                return codec.encode(registry.overview())
            job = registry.jobs.get(request.job)
            if job is None:
                known = listed(sorted(registry.jobs)) or "none"
                why = f"no job {request.job} is running. Running jobs: {known}."
                await context.abort(grpc.StatusCode.NOT_FOUND, why)
            assert job is not None
            message = admin.apply_request(request, job.coordinator)
        except (codec.WireError, admin.AdminRequestError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        # A request that a restart could undo has not been carried out yet.
        if not await registry.flush(job, REQUEST_TIMEOUT):
            await context.abort(grpc.StatusCode.ABORTED, "the order could not be saved yet.")
        return codec.encode(Done(message))

    async def _handle_node(self, _: object, context: _Context) -> None:
        hello = await _read_hello(context)
        if isinstance(hello, Rejection):
            await context.write(codec.encode_to_node(hello))
            return

        registry = await self._leading_registry(context)
        stream = NodeStream(hello.session)
        job = registry.admit(hello, stream)
        if not isinstance(job, JobSession):
            _log.debug("not admitting %r to job %r: %.200r", hello.node.name, hello.job, job)
            await context.write(codec.encode_to_node(job))
            return
        receive = functools.partial(registry.receive, job, hello.node.id, stream)
        disconnect = functools.partial(registry.disconnect, job, hello.node.id, stream)
        reading = asyncio.create_task(_read_messages(context, receive, disconnect))
        writing = asyncio.create_task(_write_messages(stream, context))
        # A node that has stopped reading would keep the writer waiting for ever.
        loop = asyncio.get_running_loop()
        stream.on_end = lambda: loop.call_later(HELLO_TIMEOUT, writing.cancel)
        try:
            await asyncio.wait([writing])
        finally:
            reading.cancel()
            writing.cancel()
            disconnect()


async def _read_hello(context: _Context) -> Hello | Rejection:
    """Reads a stream's first message, and aborts the call unless that is a hello."""
    try:
        # The handshake has waited for it.
        data = await context.read()
        version = codec.protocol_version_in(data) if isinstance(data, bytes) else None
        if version is not None:
            if why := membership.check_protocol_version(version):
                return Rejection(why)
            hello = codec.decode_from_node(data)
            assert isinstance(hello, Hello)
            return hello
    except codec.WireError as error:
        _log.debug("a stream has sent no hello: %r", error)
    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a stream starts with a Hello")
    raise AssertionError("abort raises")


async def _write_messages(stream: NodeStream, context: _Context) -> None:
    try:
        while (message := await stream.outgoing.get()) is not None:
            if isinstance(message, JobEvent):
                message = replace(message, sent=time.time())
            await context.write(codec.encode_to_node(message))
    except grpc.aio.BaseError:
        pass  # The node went away in the middle of a write.


async def _read_messages(
    context: _Context, receive: Callable[[FromNode], None], disconnect: Callable[[], None]
) -> None:
    try:
        while isinstance(data := await context.read(), bytes):
            receive(codec.decode_from_node(data))
    except (codec.WireError, grpc.aio.BaseError) as error:
        _log.debug("a node's stream has failed: %r", error)
    finally:
        disconnect()
