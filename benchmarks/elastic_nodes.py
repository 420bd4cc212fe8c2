"""Nodes with the launcher's own client, locator and participant, whose workers take no time."""

import asyncio
import gc
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection

from crowds import READY, MissError, Seated

from elastic.net.address import DaemonEndpoint
from elastic.net.probe import Route
from elastic.net.security import Security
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
WELCOMED = "welcomed"

Endpoint = DaemonEndpoint | EtcdSettings


class Node:
    def __init__(
        self,
        endpoint: Endpoint,
        spec: JobSpec,
        number: int,
        on_launch: Callable[[Launch], None],
        tell: Callable[[object], None],
    ) -> None:
        self._id = secrets.token_hex(8)
        self._name = f"node-{number:05}"
        self._spec = spec
        self._on_launch = on_launch
        self._tell = tell
        self._announces_welcome = number == 0
        self._participant = participant = Participant()
        participant.mark_warm()
        locator: Resolver
        if isinstance(endpoint, DaemonEndpoint):
            locator = DaemonResolver(endpoint)
        else:
            locator = EtcdResolver(
                endpoint,
                job=JOB,
                spec=spec,
                node_id=self._id,
                node_name=self._name,
                local_addr=None,
                participant=participant,
                security=Security(),
                warn=print,
            )
        self.client = RendezvousClient(
            locator,
            Security(),
            make_hello=self._hello,
            on_message=self._hear,
            on_change=self._trouble,
        )

    def _hello(self, route: Route, session: int) -> Hello:
        node = NodeInfo(self._id, self._name, WORKERS, route.own_address, route.endpoint_address)
        status = self._participant.status
        record = self._participant.record
        return Hello(PROTOCOL_VERSION, JOB, self._spec, node, session, status, record)

    def _hear(self, message: Directive | JobEvent) -> None:
        if isinstance(message, JobEvent):
            return
        participant = self._participant
        if self._announces_welcome and participant.directive is None:
            self._tell(WELCOMED)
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

    def _trouble(self) -> None:
        if self.client.ever_connected:
            self._tell(MissError(f"a node lost its coordinator: {self.client.last_error}"))


def live(endpoint: Endpoint, spec: JobSpec, pipe: Connection, numbers: range) -> None:
    if len(numbers) > 1:
        # A launcher has one node's objects to collect, and here each pass would visit thousands'.
        gc.disable()
    asyncio.run(_live(endpoint, spec, pipe, numbers))


async def _live(endpoint: Endpoint, spec: JobSpec, pipe: Connection, numbers: range) -> None:
    ranks: defaultdict[int, list[int]] = defaultdict(list)

    def on_launch(launch: Launch) -> None:
        generation = launch.generation
        given = ranks[generation.number]
        given.append(launch.assignment.group_rank)
        if len(given) == len(numbers):
            pipe.send(Seated(generation.number, generation.nodes, tuple(given), time.monotonic()))

    nodes = [Node(endpoint, spec, number, on_launch, pipe.send) for number in numbers]
    pipe.send(READY)
    pipe.recv()
    await asyncio.gather(*(node.client.run() for node in nodes))
