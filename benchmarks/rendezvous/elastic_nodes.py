"""Nodes with the launcher's own client, resolver and participant, whose workers take no time."""

import asyncio
import gc
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection

from benchmarks.rendezvous.node_process import READY, RankReport
from benchmarks.support.errors import RunFailedError
from elastic.net.address import DaemonEndpoint
from elastic.net.default_token import choose_security
from elastic.net.probe import Route
from elastic.rendezvous.client.participant import Launch, Participant
from elastic.rendezvous.client.resolver import DaemonResolver, Resolver
from elastic.rendezvous.client.stream import RendezvousClient
from elastic.rendezvous.etcd.resolver import EtcdResolver
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import (
    PROTOCOL_VERSION,
    Directive,
    ExitProgress,
    Halt,
    Hello,
    JobEvent,
    JobSpec,
    NodeInfo,
    Proposal,
    StoreAddress,
)

JOB = "benchmark"
WORKERS = 8
# Node 0 sends this once its coordinator answers, which tells that an elected host is up.
CONNECTED = "connected"

Endpoint = DaemonEndpoint | EtcdSettings


class Node:
    """One agent's side of the rendezvous."""

    def __init__(
        self,
        endpoint: Endpoint,
        spec: JobSpec,
        *,
        number: int,
        on_launch: Callable[[Launch], None],
        send: Callable[[object], None],
    ) -> None:
        self._id = secrets.token_hex(8)
        self._name = f"node-{number:05}"
        self._spec = spec
        self._on_launch = on_launch
        self._send = send
        self._reports_connection = number == 0
        self._participant = Participant()
        self._participant.mark_warm()
        security = choose_security(os.environ)
        resolver: Resolver
        if isinstance(endpoint, DaemonEndpoint):
            resolver = DaemonResolver(endpoint)
        else:
            resolver = EtcdResolver(
                endpoint,
                job=JOB,
                spec=spec,
                node_id=self._id,
                node_name=self._name,
                local_addr=None,
                participant=self._participant,
                security=security,
                warn=print,
            )
        self.client = RendezvousClient(
            resolver,
            security,
            make_hello=self._hello,
            on_message=self._on_message,
            on_change=self._on_change,
        )

    def _hello(self, route: Route, session: int) -> Hello:
        node = NodeInfo(
            id=self._id,
            name=self._name,
            workers=WORKERS,
            address=route.own_address,
            endpoint_address=route.endpoint_address,
        )
        return Hello(
            protocol_version=PROTOCOL_VERSION,
            job=JOB,
            spec=self._spec,
            node=node,
            session=session,
            status=self._participant.status,
            record=self._participant.record,
        )

    def _on_message(self, message: Directive | JobEvent) -> None:
        if isinstance(message, JobEvent):
            return
        participant = self._participant
        if self._reports_connection and participant.directive is None:
            self._send(CONNECTED)
        participant.receive(message)
        while action := participant.next_action():
            match action:
                case Proposal():
                    store = StoreAddress(action.assignment.address, 29500, served=True)
                    participant.acknowledge(action, store if action.opens_store else None)
                case Launch():
                    self._on_launch(action)
                case Halt():
                    participant.report(ExitProgress.RUNNING, (), stopped=True)
            self.client.publish(participant.status)
        self.client.publish(participant.status)

    def _on_change(self) -> None:
        if self.client.ever_connected:
            self._send(RunFailedError(f"a node lost its coordinator: {self.client.last_error}"))


def run(endpoint: Endpoint, spec: JobSpec, pipe: Connection, numbers: range) -> None:
    """Runs these nodes on one event loop. They join at the benchmark's command."""
    if len(numbers) > 1:
        # A launcher has one node's objects to collect, and here each pass would visit thousands'.
        gc.disable()
    asyncio.run(_run(endpoint, spec, pipe, numbers))


async def _run(endpoint: Endpoint, spec: JobSpec, pipe: Connection, numbers: range) -> None:
    ranks: defaultdict[int, list[int]] = defaultdict(list)

    def on_launch(launch: Launch) -> None:
        generation = launch.generation
        given = ranks[generation.number]
        given.append(launch.assignment.group_rank)
        if len(given) == len(numbers):
            report = RankReport(
                generation=generation.number,
                nodes=generation.nodes,
                ranks=tuple(given),
                at=time.monotonic(),
            )
            pipe.send(report)

    nodes = [
        Node(endpoint, spec, number=number, on_launch=on_launch, send=pipe.send)
        for number in numbers
    ]
    pipe.send(READY)
    pipe.recv()
    await asyncio.gather(*(node.client.run() for node in nodes))
