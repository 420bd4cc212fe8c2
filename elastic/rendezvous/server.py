"""Serves coordinators over gRPC: one for each job id, and one stream for each node."""

import asyncio
import contextlib
import math
import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import grpc

from elastic.rendezvous import admission, wire
from elastic.rendezvous.coordinator import Coordinator
from elastic.rendezvous.messages import (
    Directive,
    Dismissal,
    Heartbeat,
    Hello,
    Record,
    Refusal,
    Status,
    ToNode,
)

HELLO_TIMEOUT = 30.0
REMEMBERED_RUNS = 1_000
_TICK = 0.2


class PortTakenError(OSError):
    pass


class AwakeClock:
    """Time that stands still while this process does, provided it is read every tick.

    A coordinator that was frozen or starved has heard no heartbeats, which says nothing about
    the nodes that sent them.
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._read_at = time.monotonic()

    def now(self) -> float:
        real = time.monotonic()
        self._now += min(real - self._read_at, 2 * _TICK)
        self._read_at = real
        return self._now


@dataclass
class _Stream:
    session: int
    # None ends the stream.
    outgoing: asyncio.Queue[ToNode | None] = field(default_factory=asyncio.Queue)


@dataclass
class _Job:
    coordinator: Coordinator
    streams: dict[str, _Stream] = field(default_factory=dict)
    due: float = -math.inf

    def end_streams(self, *last_words: ToNode) -> None:
        while self.streams:
            _, stream = self.streams.popitem()
            for message in (*last_words, None):
                stream.outgoing.put_nowait(message)


class RendezvousServer:
    def __init__(self, host_id: str) -> None:
        self._host_id = host_id
        self._jobs: dict[str, _Job] = {}
        # A node that missed the end of its run must not start the job over.
        self._ended: OrderedDict[str, Record] = OrderedDict()
        self._clock = AwakeClock()
        self._stirred = asyncio.Event()
        # gRPC shares ports by default, and owning this port is what makes us the host.
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            wire.METHOD: grpc.stream_stream_rpc_method_handler(self._attend)
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(wire.SERVICE, handlers)]
        )

    async def start(self, address: str) -> int:
        """Listen on a gRPC address. Returns the port."""
        try:
            port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise PortTakenError(address) from None
        await self._server.start()
        return port

    async def run(self) -> None:
        """Drive the coordinators until cancelled. Events that arrive together share a turn."""
        while True:
            self._stirred.clear()
            now = self._clock.now()
            for name, job in list(self._jobs.items()):
                if job.due <= now:
                    self._advance(name, job, now)
            due = min((job.due for job in self._jobs.values()), default=math.inf)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(due - now, _TICK)):
                    await self._stirred.wait()

    async def stop(self, grace: float) -> None:
        """Let what is already queued, such as a job's outcome, reach the nodes."""
        for job in self._jobs.values():
            job.end_streams()
        self._jobs.clear()
        await self._server.stop(grace)

    def _advance(self, name: str, job: _Job, now: float) -> None:
        coordinator = job.coordinator
        job.due = coordinator.advance(now)
        self._deliver(job)
        if coordinator.record.outcome is not None:
            self._ended[coordinator.record.run] = coordinator.record
            if len(self._ended) > REMEMBERED_RUNS:
                self._ended.popitem(last=False)
            job.end_streams()
            del self._jobs[name]
        elif coordinator.abandoned:
            del self._jobs[name]

    def _deliver(self, job: _Job) -> None:
        for node_id, message in job.coordinator.take_outbox():
            if stream := job.streams.get(node_id):
                stream.outgoing.put_nowait(message)
                if isinstance(message, Dismissal):
                    job.streams.pop(node_id).outgoing.put_nowait(None)

    def _stir(self, job: _Job) -> None:
        job.due = -math.inf
        self._stirred.set()

    def _admit(self, hello: Hello, stream: _Stream) -> _Job | ToNode:
        """The node's job, or the one message that it gets instead."""
        if refusal := admission.malformed(hello):
            return Refusal(refusal)
        if hello.record and (ended := self._ended.get(hello.record.run)):
            return Directive(ended)
        job = self._jobs.get(hello.job)
        if job and hello.record and hello.record.generation:
            job = self._yield_to_history(job, hello)
        if job is None:
            identity = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
            job = self._jobs[hello.job] = _Job(Coordinator(hello.spec, identity, self._host_id))
        earlier = job.streams.get(hello.node.id)
        if earlier and earlier.session > hello.session:
            return Dismissal()
        if refusal := job.coordinator.hello(hello, self._clock.now()):
            return Refusal(refusal)
        if earlier:
            earlier.outgoing.put_nowait(None)
        job.streams[hello.node.id] = stream
        self._stir(job)
        return job

    def _yield_to_history(self, job: _Job, hello: Hello) -> _Job | None:
        """A newcomer with a typo may reach a new host first. It must not lock the job out."""
        coordinator = job.coordinator
        if coordinator.spec == hello.spec or coordinator.record.generation is not None:
            return job
        refusal = Refusal(admission.disagreement(hello.job, coordinator.spec, hello.spec))
        job.end_streams(refusal)
        return None

    async def _attend(self, _: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        try:
            async with asyncio.timeout(HELLO_TIMEOUT):
                data = await context.read()
            hello = wire.decode_from_node(data) if isinstance(data, bytes) else None
        except (TimeoutError, wire.WireError):
            hello = None
        if not isinstance(hello, Hello):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a stream starts with a Hello")
        assert isinstance(hello, Hello)

        stream = _Stream(hello.session)
        job = self._admit(hello, stream)
        if not isinstance(job, _Job):
            await context.write(wire.encode_to_node(job))
            return
        node_id = hello.node.id
        listening = asyncio.create_task(self._listen(job, node_id, stream, context))
        try:
            while (message := await stream.outgoing.get()) is not None:
                await context.write(wire.encode_to_node(message))
        except grpc.aio.BaseError:
            pass  # The node went away in the middle of a write.
        finally:
            listening.cancel()
            self._hang_up(job, node_id, stream)

    async def _listen(
        self, job: _Job, node_id: str, stream: _Stream, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        try:
            while isinstance(data := await context.read(), bytes):
                message = wire.decode_from_node(data)
                if job.streams.get(node_id) is not stream:
                    return
                if isinstance(message, Status):
                    job.coordinator.update(node_id, message, self._clock.now())
                    self._stir(job)
                elif isinstance(message, Heartbeat):
                    job.coordinator.heartbeat(node_id, self._clock.now())
                    self._deliver(job)
        except (wire.WireError, grpc.aio.BaseError):
            pass  # Either way this stream is over.
        finally:
            self._hang_up(job, node_id, stream)

    def _hang_up(self, job: _Job, node_id: str, stream: _Stream) -> None:
        stream.outgoing.put_nowait(None)
        if job.streams.get(node_id) is stream:
            del job.streams[node_id]
            job.coordinator.disconnect(node_id, self._clock.now())
            self._stir(job)
