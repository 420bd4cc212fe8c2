"""Asks other launchers for their reports, and watches for their exits. See `peer_server.py`."""

import asyncio
import contextlib
import functools
import logging
import select
import socket
import time
from collections.abc import Callable, Collection, Mapping

from elastic.concurrency.backoff import Backoff
from elastic.concurrency.threads import off_loop
from elastic.net import probe
from elastic.net.address import AgentAddress
from elastic.net.probe import UnreachableError
from elastic.net.rpc import RpcConnection, dial_peer, keep_alive
from elastic.net.security import Security
from elastic.rendezvous.embedded.peer_server import REPORT, WATCH
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.messages import JobState, Peer, PeerReport

_log = logging.getLogger(__name__)

# How long a survey waits for a machine to accept a connection, and then for its launcher, which
# may be busy. A later answer counts in the next survey.
CONNECT_PATIENCE = 0.2
_ANSWER_PATIENCE = 1.0
_REPORT_LIFETIME = 1.5
# A process that exits closes its sockets one after another.
_CLOSING_CHECKS = 10
_CLOSING_INTERVAL = 0.02
# The first byte of TCP_INFO, once the other end has closed the connection and not reset it.
_CLOSE_WAIT = b"\x08"


class PeerSurvey:
    """Asks peers for their reports, without waiting long for any."""

    def __init__(self, security: Security) -> None:
        self._security = security
        # By the peer's id.
        self._requests: dict[str, asyncio.Task[None]] = {}
        self._reports: dict[str, tuple[float, PeerReport]] = {}
        # The ids of the peers whose machines have accepted our latest connection.
        self.accepting: set[str] = set()

    async def ask(self, peers: Collection[Peer], silent_id: str = "") -> dict[str, PeerReport]:
        """Returns the reports by id. The peer of `silent_id` is known to have been silent."""
        new = {}
        for peer in peers:
            request = self._requests.get(peer.id)
            if request is None or request.done():
                self.accepting.discard(peer.id)
                new[peer.id] = asyncio.create_task(self._request(peer))
        self._requests |= new
        if new:
            await asyncio.wait(new.values(), timeout=CONNECT_PATIENCE)
        busy = [new[peer_id] for peer_id in new.keys() & self.accepting if peer_id != silent_id]
        if busy:
            await asyncio.wait(busy, timeout=_ANSWER_PATIENCE)

        oldest = time.monotonic() - _REPORT_LIFETIME
        asked = {peer.id for peer in peers}
        return {
            peer_id: report
            for peer_id, (received, report) in self._reports.items()
            if peer_id in asked and received > oldest
        }

    def close(self) -> None:
        for request in self._requests.values():
            request.cancel()

    async def _request(self, peer: Peer) -> None:
        try:
            await probe.reach(peer.address, peer.port)
            self.accepting.add(peer.id)
            report = await off_loop(self._read_report, peer)
        except (UnreachableError, OSError, codec.WireError) as error:
            _log.debug("no report from %s: %s", peer.name, error)
            self._reports.pop(peer.id, None)
        else:
            self._reports[peer.id] = (time.monotonic(), report)

    def _read_report(self, peer: Peer) -> PeerReport:
        with contextlib.closing(_dial(peer, self._security, REPORT)) as connection:
            connection.socket.settimeout(probe.CONNECT_TIMEOUT)
            return codec.decode(PeerReport, connection.receive_frame())


class PeerWatcher:
    """Calls `on_exit` with a peer and its last record, once it is proved to have exited.

    The proof is a connection that its kernel has closed in good order, and a port that is then
    no longer open. Silence, a reset and a refusal alone may all be the network's doing.
    """

    def __init__(self, security: Security, on_exit: Callable[[Peer, JobState], None]) -> None:
        self._security = security
        self._on_exit = on_exit
        # By the peer's id: its task, and what is set once the first try has got a record or failed.
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._tried: dict[str, asyncio.Event] = {}

    def watch(self, peers: Mapping[str, Peer]) -> None:
        """Watches these, by id, and no others."""
        for peer_id in self._tasks.keys() - peers.keys():
            self._tasks.pop(peer_id).cancel()
            self._tried.pop(peer_id).set()
        for peer_id in peers.keys() - self._tasks.keys():
            tried = asyncio.Event()
            self._tried[peer_id] = tried
            self._tasks[peer_id] = asyncio.create_task(self._watch(peers[peer_id], tried))

    async def wait_until_watching(self) -> None:
        """Gives new connections a moment, so that the very next exit has its proof."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_PATIENCE):
                for tried in list(self._tried.values()):
                    await tried.wait()

    async def _watch(self, peer: Peer, tried: asyncio.Event) -> None:
        backoff = Backoff(first=0.05, longest=2.0, growth=2)
        while True:
            try:
                last_record = await self._follow(peer, tried)
                if await _has_closed_its_port(peer):
                    break
            except (OSError, codec.WireError) as error:
                _log.debug("not watching %s for now: %s", peer.name, error)
            tried.set()
            await asyncio.sleep(backoff.next_delay())
        _log.debug("%s has exited", peer.name)
        self._on_exit(peer, last_record)

    async def _follow(self, peer: Peer, tried: asyncio.Event) -> JobState:
        """Returns the peer's last record once it has closed the connection. Raises `OSError`."""
        connection = await off_loop(_dial, peer, self._security, WATCH)
        loop = asyncio.get_running_loop()
        on_first = functools.partial(loop.call_soon_threadsafe, tried.set)
        try:
            return codec.decode(JobState, await off_loop(_read_last_frame, connection, on_first))
        finally:
            # If this is cancelled, that wakes the thread, which closes the socket.
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)


def _dial(peer: Peer, security: Security, request: bytes) -> RpcConnection:
    address = AgentAddress(peer.id, peer.address, peer.port)
    connection = dial_peer(address, security, probe.CONNECT_TIMEOUT)
    try:
        connection.send_frame(request)
    except OSError:
        connection.close()
        raise
    return connection


def _read_last_frame(connection: RpcConnection, on_first: Callable[[], object]) -> bytes:
    with contextlib.closing(connection):
        keep_alive(connection.socket)
        connection.socket.settimeout(None)
        frame = connection.receive_frame()
        on_first()
        readable = select.poll()
        readable.register(connection.socket, select.POLLIN)
        while True:
            readable.poll()
            # Before the read, which with TLS cannot tell a close from a reset, and answers either.
            state = connection.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)
            try:
                frame = connection.receive_frame()
            except OSError:
                if state == _CLOSE_WAIT:
                    return frame
                raise


async def _has_closed_its_port(peer: Peer) -> bool:
    """A proxy on the way closes connections too, but it still accepts new ones."""
    for _ in range(_CLOSING_CHECKS):
        try:
            await probe.reach(peer.address, peer.port, timeout=CONNECT_PATIENCE)
        except UnreachableError:
            return True
        await asyncio.sleep(_CLOSING_INTERVAL)
    return False
