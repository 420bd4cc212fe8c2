"""The gRPC server in front of an office: nodes' streams, operators' orders, and health."""

import asyncio
import contextlib
import functools
import gc
import resource
import time
from dataclasses import replace
from typing import Any

import grpc

from elastic.formatting import listed
from elastic.net import channels
from elastic.net.security import Security
from elastic.rendezvous.coordinator import membership
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.admin import Describe, Done, Overview
from elastic.rendezvous.protocol.messages import Hello, JobEvent, Rejection
from elastic.rendezvous.server import admin
from elastic.rendezvous.server.job_registry import JobRegistry, JobSession, NodeStream

HELLO_TIMEOUT = 30.0
ORDER_TIMEOUT = 10.0
FAREWELL_TIMEOUT = 2.0
_OBJECTS_PER_COLLECTION = 50_000

_Context = grpc.aio.ServicerContext[Any, Any]


class PortTakenError(OSError):
    pass


class RendezvousServer:
    def __init__(self, security: Security) -> None:
        # What a caller is told while there is no office.
        self.standby = "it is starting"
        self._office: JobRegistry | None = None
        self._security = security
        self.grpc = grpc.aio.server(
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
            ]
        )
        for_nodes: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            codec.METHOD: grpc.stream_stream_rpc_method_handler(self._attend)
        }
        for_operators: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method: grpc.unary_unary_rpc_method_handler(functools.partial(self._operate, kind))
            for kind, method in codec.OPERATOR_METHODS.items()
        }
        self.grpc.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(codec.SERVICE, for_nodes),
                grpc.method_handlers_generic_handler(codec.OPERATOR_SERVICE, for_operators),
            ]
        )

    async def start(self, address: str) -> int:
        """Listen on a gRPC address. Returns the port."""
        # One descriptor for each node. The keeper has been started, so workers keep their limit.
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

    async def hold(self, office: JobRegistry) -> None:
        """Serve an office until it is deposed, or this is cancelled."""
        self._office = office
        try:
            await office.run()
        finally:
            self._office = None
            self.standby = "it has stepped down"
            await office.close(FAREWELL_TIMEOUT)

    async def stop(self) -> None:
        """Let what is already queued, such as a job's outcome, reach the nodes."""
        await self.grpc.stop(FAREWELL_TIMEOUT)

    def overview(self) -> Overview:
        office = self._office
        return office.overview() if office and office.open else Overview((), self.standby)

    async def _enter(self, context: _Context) -> JobRegistry:
        if not self._security.accepts(channels.offered_token(context)):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
        if self._office is None or not self._office.open:
            await context.abort(channels.STANDBY, self.standby)
        assert self._office is not None
        return self._office

    async def _operate(self, kind: Any, data: bytes, context: _Context) -> bytes:
        office = await self._enter(context)
        try:
            order = codec.decode(kind, data)
            if isinstance(order, Describe):
                return codec.encode(office.overview())
            if (job := office.jobs.get(order.job)) is None:
                known = listed(sorted(office.jobs)) or "none"
                why = f"no job {order.job} is running. Running jobs: {known}."
                await context.abort(grpc.StatusCode.NOT_FOUND, why)
            assert job is not None
            message = admin.carry_out(order, job.coordinator)
        except (codec.WireError, admin.AdminRequestError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        # An order that a restart could undo has not been given yet.
        if not await office.flush(job, ORDER_TIMEOUT):
            await context.abort(grpc.StatusCode.ABORTED, "the order could not be saved yet.")
        return codec.encode(Done(message))

    async def _attend(self, _: object, context: _Context) -> None:
        await self._enter(context)
        hello = await _read_hello(context)
        if isinstance(hello, Rejection):
            await context.write(codec.encode_to_node(hello))
            return

        office = await self._enter(context)
        stream = NodeStream(hello.session)
        job = office.admit(hello, stream)
        if not isinstance(job, JobSession):
            await context.write(codec.encode_to_node(job))
            return
        listening = asyncio.create_task(_listen(office, job, hello.node.id, stream, context))
        speaking = asyncio.create_task(_speak(stream, context))
        # A node that has stopped reading would keep the writer waiting for ever.
        stream.on_end = lambda: asyncio.get_running_loop().call_later(
            HELLO_TIMEOUT, speaking.cancel
        )
        try:
            await asyncio.wait([speaking])
        finally:
            listening.cancel()
            speaking.cancel()
            office.hang_up(job, hello.node.id, stream)


async def _read_hello(context: _Context) -> Hello | Rejection:
    with contextlib.suppress(TimeoutError, codec.WireError):
        async with asyncio.timeout(HELLO_TIMEOUT):
            data = await context.read()
        if isinstance(data, bytes) and (version := codec.protocol_version_in(data)) is not None:
            if why := membership.check_protocol_version(version):
                return Rejection(why)
            if isinstance(hello := codec.decode_from_node(data), Hello):
                return hello
    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a stream starts with a Hello")
    raise AssertionError("abort raises")


async def _speak(stream: NodeStream, context: _Context) -> None:
    try:
        while (message := await stream.outgoing.get()) is not None:
            if isinstance(message, JobEvent):
                message = replace(message, sent=time.time())
            await context.write(codec.encode_to_node(message))
    except grpc.aio.BaseError:
        pass  # The node went away in the middle of a write.


async def _listen(
    office: JobRegistry, job: JobSession, node_id: str, stream: NodeStream, context: _Context
) -> None:
    try:
        while isinstance(data := await context.read(), bytes):
            office.receive(job, node_id, stream, codec.decode_from_node(data))
    except (codec.WireError, grpc.aio.BaseError):
        pass  # Either way this stream is over.
    finally:
        office.hang_up(job, node_id, stream)
