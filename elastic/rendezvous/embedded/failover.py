"""Moves the embedded coordinator to another node when its machine is lost, and back again.

The launchers that have lost it ask each other, and `succession.py` says which of them hosts the
next. That one hands the job back once the endpoint has a coordinator again, since that is where new
nodes look. `coordinator/quorum.py` decides whether any of them may go on.
"""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Awaitable, Callable

import grpc

from elastic.concurrency.tasks import first_of
from elastic.net import calls, probe
from elastic.net.address import NetworkEndpoint, host_and_port
from elastic.net.handshake import HandshakeError
from elastic.net.probe import Route, UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.client.resolver import Resolver
from elastic.rendezvous.embedded import succession
from elastic.rendezvous.embedded.discovery import PeerDiscovery
from elastic.rendezvous.embedded.peer_client import CONNECT_PATIENCE, PeerSurvey, PeerWatcher
from elastic.rendezvous.embedded.peer_server import PeerServer
from elastic.rendezvous.embedded.process import CoordinatorProcess
from elastic.rendezvous.embedded.resolver import EmbeddedResolver
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.admin import Describe, Overview
from elastic.rendezvous.protocol.messages import (
    CoordinatorInfo,
    Directive,
    JobSpec,
    JobState,
    Peer,
    PeerReport,
    wire_text,
)

_log = logging.getLogger(__name__)

# Between looks at the endpoint, and for a better coordinator. Well below the default last call, so
# that the job is back before a restarted head could begin another.
_LOOK_INTERVAL = 0.5
# The coordinator's own word of the job's end, which has more to say, is normally this close.
_OUTCOME_DELAY = 1.0
# After so many failed connections, a host gives up on the coordinator that it has.
_MOST_FAILURES = 3
# Each try at a coordinator that turns this node away interrupts the one that does not.
_STAY_AFTER_REJECTION = 30.0
_TAKING_OVER = "another node is taking it over"
_DESCRIBE = f"/{codec.OPERATOR_SERVICE}/{codec.OPERATOR_METHODS[Describe]}"


class FailoverResolver(Resolver):
    """Must be made on the event loop.

    `silence` gives the seconds since the coordinator last spoke, `read_folder` gives the peers that
    `--checkpoint-dir` names, and `on_change` is called when the participant has learnt something.
    """

    def __init__(
        self,
        endpoint: NetworkEndpoint,
        *,
        job: str,
        spec: JobSpec,
        node_id: str,
        security: Security,
        participant: Participant,
        silence: Callable[[], float],
        read_folder: Callable[[], Awaitable[list[Peer]]],
        on_change: Callable[[], None],
        on_ended: Callable[[Directive], None],
        say: Callable[[str], None],
    ) -> None:
        super().__init__(endpoint)
        self._endpoint = endpoint
        self._job = wire_text(job)
        self._node_id = node_id
        self._security = security
        self._participant = participant
        self._spec = spec
        self._silence = silence
        self._on_change = on_change
        self._on_ended = on_ended
        self._say = say

        self._at_endpoint = EmbeddedResolver(endpoint, node_id, security, say)
        # The coordinator that this node hosts in the endpoint's place.
        self._successor = CoordinatorProcess(node_id, security, say)
        self._successor_port = 0
        # Its address, until the user has been told.
        self._unannounced = ""
        # False once a coordinator of its own has never answered it, as for a wrong certificate.
        self._may_host = endpoint.is_host is not False
        self._has_untried_successor = False
        self._host_after = -math.inf
        self._peers = PeerDiscovery(
            node_id, participant=participant, survey=PeerSurvey(security), read_folder=read_folder
        )
        self._watcher = PeerWatcher(security, self._on_peer_exited)

        # The route that was last found, whether the endpoint gave it, and how it has fared.
        self._route: Route | None = None
        self._is_at_endpoint = False
        self._is_connected = False
        self._failures = 0
        # Where the next `find` goes: a route, the peer that is to host, or else the endpoint.
        self._better_route: Route | None = None
        self._next_host_id = ""
        self._hands_back = False
        self._stay_until = -math.inf
        self._is_daemon = False
        self._has_seen_other_run = False

        self._published: JobState | None = None
        self._server = PeerServer(node_id, security, self._report)
        self.peer_port = self._server.port

    async def find(self) -> Route:
        self._route = None
        self._is_at_endpoint = False
        self._participant.unreachable = ()
        self._participant.forget_run_if_outsider()
        route = self._better_route or await self._find()
        self._better_route = None
        self._hands_back = False
        self._route = route
        self.location = host_and_port(route.dialled, route.port)
        return route

    async def wait_until_replaced(self) -> None:
        await first_of(self._wait_to_hand_back(), self._wait_for_better_coordinator())
        self._route = None
        # Its nodes then ask around, and follow us.
        self._successor.kill()

    def on_connected(self, by_daemon: bool) -> None:
        self._at_endpoint.on_connected(by_daemon)
        self._is_daemon = by_daemon
        self._is_connected = True
        self._has_untried_successor = False
        self._failures = 0
        self._peers.silent_id = ""
        self._next_host_id = ""
        directive = self._participant.directive
        assert directive is not None
        record = directive.record
        if self._unannounced and record.host_id == self._node_id and directive.is_leading:
            self._say(
                "this node has taken over the coordinator; a new node can join with "
                f"--rdzv-endpoint {self._unannounced}"
            )
            self._unannounced = ""
        if record != self._published:
            self._published = record
            self._server.publish(record)
            peers = succession.known_peers(self._participant)
            is_peer = peers.pop(self._node_id, None) is not None
            self._watcher.watch(peers if is_peer else {})

    def on_failure(self, silent: bool) -> None:
        self._route = None
        was_frozen = self._silence() > self._spec.heartbeat_timeout + self._spec.heartbeat_interval
        if self._is_connected and was_frozen:
            # The whole job may have been suspended, and the host may wake a little later.
            self._host_after = time.monotonic() + self._spec.heartbeat_timeout
        self._is_connected = False
        self._failures += 1
        record = self._participant.record
        if silent and record:
            self._peers.silent_id = record.host_id
        if self._is_at_endpoint:
            self._at_endpoint.on_failure(silent)

    def outlives_rejection(self, reason: str) -> bool:
        if not self._participant.status.has_taken_part:
            return False
        if self._stay_until < time.monotonic():
            self._say(f"the coordinator at {self.location} turns this node away: {reason}")
        self._stay_until = time.monotonic() + _STAY_AFTER_REJECTION
        return True

    async def prepare_for_generation(self) -> None:
        await self._watcher.wait_until_watching()

    async def close(self) -> None:
        self._server.close()
        self._watcher.watch({})
        self._peers.close()
        await asyncio.gather(self._successor.stop(), self._at_endpoint.close())

    # Finding a coordinator

    async def _find(self) -> Route:
        if self._hands_back:
            self._hands_back = False
            with contextlib.suppress(UnreachableError):
                return await self._find_at_endpoint()
        await asyncio.sleep(self._peers.pause())
        if route := await self._follow_next_host():
            return route
        # The record's peers normally suffice, and reading the folder would slow a takeover.
        if self._failures > 1 or not succession.known_peers(self._participant):
            await self._peers.consult_folder()
        reports = await self._peers.ask(self._report())
        if route := await self._reach_best(reports):
            return route

        priorities = {peer_id: report.priority for peer_id, report in reports.items()}
        host_id = succession.next_host(priorities | {self._node_id: self._report().priority})
        if host_id is None:
            return await self._find_at_endpoint()
        if host_id != self._node_id:
            self._next_host_id = host_id
            raise UnreachableError(_TAKING_OVER)
        record = self._participant.record
        was_host = record is not None and record.host_id == self._node_id
        if time.monotonic() < self._host_after and not was_host:
            raise UnreachableError("it has yet to answer since this node was suspended")
        return await self._host(reports)

    async def _find_at_endpoint(self) -> Route:
        route = await self._at_endpoint.find()
        self._is_at_endpoint = True
        return route

    async def _follow_next_host(self) -> Route | None:
        """Asks only the peer that is to host, which leaves it time to. Raises until it does."""
        if not self._next_host_id:
            return None
        reports = await self._peers.ask(self._report(), only_id=self._next_host_id)
        if any(report.priority for report in reports.values()):
            raise UnreachableError(_TAKING_OVER)
        self._next_host_id = ""
        return await self._reach_best(reports)

    async def _reach_best(self, reports: dict[str, PeerReport]) -> Route | None:
        """Returns a route to the best coordinator in the reports that accepts a connection."""
        for info in succession.coordinators_to_try(self._report(), reports.values()):
            try:
                return await probe.reach(info.address, info.port, timeout=2 * CONNECT_PATIENCE)
            except UnreachableError as error:
                _log.debug("cannot follow a peer to %s: %s", info, error)
        return None

    # Leaving a coordinator that works

    async def _next_look(self) -> Directive:
        """Waits until it is time to look around, and returns the coordinator's latest word."""
        while True:
            await asyncio.sleep(_LOOK_INTERVAL + self._peers.pause())
            directive = self._participant.directive
            may_leave = not self._is_daemon and time.monotonic() >= self._stay_until
            if directive and may_leave and self._is_in_touch():
                return directive

    async def _wait_for_better_coordinator(self) -> None:
        while self._better_route is None:
            directive = await self._next_look()
            if directive.is_training:
                continue
            if directive.wait:
                await self._peers.consult_folder()
            self._better_route = await self._reach_best(await self._peers.ask(self._report()))

    async def _wait_to_hand_back(self) -> None:
        """Returns once we host in the endpoint's place, and it can have the job again."""
        while not self._hands_back:
            record = (await self._next_look()).record
            if record.host_id == self._node_id and self._successor.is_running:
                self._hands_back = await self._can_endpoint_host(record)
            elif not self._is_at_endpoint:
                self._successor.kill()
                await self._at_endpoint.host_if_vacant()

    async def _can_endpoint_host(self, record: JobState) -> bool:
        """Whether a coordinator answers there, which has no other run of this job."""
        try:
            route = await self._at_endpoint.find()
            answer = await calls.call(
                route,
                self._security,
                _DESCRIBE,
                request=codec.encode(Describe()),
                timeout=probe.CONNECT_TIMEOUT,
            )
            jobs = codec.decode(Overview, answer).jobs
        except (UnreachableError, HandshakeError, grpc.aio.AioRpcError, codec.WireError) as error:
            _log.debug("the endpoint cannot have the job back: %s", error)
            return False
        # The endpoint's name may have been pointed at this machine.
        if route.port == self._successor_port and route.own_address == route.endpoint_address:
            return False
        ours = [job for job in jobs if job.name == self._job and job.nodes]
        if any(job.generations and job.run != record.run for job in ours):
            if not self._has_seen_other_run:
                self._say(f"{self._endpoint} has started another run of this job, apart from this")
            self._has_seen_other_run = True
            return False
        return True

    # Hosting

    async def _host(self, reports: dict[str, PeerReport]) -> Route:
        """Takes the coordinator over, at the endpoint if that is on this machine."""
        self._participant.unreachable = self._peers.unreachable(reports)
        if self._failures >= _MOST_FAILURES:
            self._successor.kill()
            if self._has_untried_successor:
                self._may_host = False
                self._say(
                    "this node cannot connect to a coordinator of its own, so it will not take "
                    "over. With TLS, give --tls-server-name a name that every certificate has"
                )
                return await self._find_at_endpoint()
        elif self._at_endpoint.is_local and not self._successor.is_running:
            with contextlib.suppress(UnreachableError):
                return await self._find_at_endpoint()

        own = succession.known_peers(self._participant).get(self._node_id)
        address = own.address if own else "127.0.0.1"
        if not self._successor.is_running:
            self._failures = 0
            await self._start_successor()
            self._has_untried_successor = True
            self._unannounced = host_and_port(address, self._successor_port)
        try:
            return await probe.reach(address, self._successor_port)
        except UnreachableError:
            # Its own address may be gone with its link, or lead here only from outside.
            return await probe.reach("127.0.0.1", self._successor_port)

    async def _start_successor(self) -> None:
        # The endpoint's port if it is free, since a firewall is likeliest to let that through.
        wanted = self._endpoint.port if _is_free(self._endpoint.port) else 0
        port = await self._successor.start(host_and_port("::", wanted))
        if port is None:
            raise UnreachableError("another program has just taken its port")
        self._successor_port = port

    # For the peers

    def _is_in_touch(self) -> bool:
        # Two intervals, since one may pass between two heartbeats.
        return self._is_connected and self._silence() < 2 * self._spec.heartbeat_interval

    def _report(self) -> PeerReport:
        """Any thread may call it."""
        participant = self._participant
        route = self._route
        directive = participant.directive
        coordinator: CoordinatorInfo | None = None
        priority: tuple[int, ...] = ()
        if route and directive and self._is_in_touch():
            address = route.endpoint_address
            coordinator = succession.describe_coordinator(directive, address, route.port)
        elif self._may_host:
            priority = succession.own_priority(self._node_id, participant)
        run = succession.started_run(participant.record)
        return PeerReport(self._job, run, coordinator, priority)

    def _on_peer_exited(self, peer: Peer, last_record: JobState) -> None:
        if last_record.outcome:
            asyncio.get_running_loop().call_later(_OUTCOME_DELAY, self._end_with, last_record)
        else:
            self._participant.on_peer_exited(peer.id, last_record)
            self._on_change()

    def _end_with(self, last_record: JobState) -> None:
        if succession.has_missed_the_end(self._participant.record, last_record):
            self._on_ended(Directive(last_record))


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("", port)).close()
    except OSError:
        return False
    return True
