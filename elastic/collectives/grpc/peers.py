"""One process's connections to its peers, which all of its groups share.

It keeps a control channel to each peer that it uses, and reads those in the background. So word of
a fault travels even through a rank that is busy, and a closed channel shows that a peer has died.

A control message is a JSON object, whose `kind` is one of:

    fault       a group has failed; whoever first hears of it tells all of its own peers
    left        the sender has closed a group
    exited      the sender is exiting normally
    ask         what is this rank doing in a group? See `diagnosis`
    answer      the reply to that
"""

import json
import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from elastic.collectives.faults import Fault
from elastic.collectives.group import Check
from elastic.collectives.grpc.settings import Settings
from elastic.collectives.grpc.transport.base import (
    TICK,
    ClosedError,
    ControlChannel,
    Hello,
    PeerAddress,
    PeerAuthenticator,
    RecvChannel,
    SendChannel,
    Transport,
)
from elastic.collectives.grpc.transport.shm import ShmTransport
from elastic.concurrency.threads import start_thread

logger = logging.getLogger(__name__)

PROTOCOL_VERSION = 2
# How long an exiting process waits for its peers to read its last messages.
EXIT_TIMEOUT = 2.0
# How many faults, and how many closed groups, a peer that connects later is told of.
_REPLAYED = 32
_LONGEST_QUOTE = 80

ControlMessage = dict[str, Any]
Reply = Callable[[ControlMessage], None]


class GroupListener(Protocol):
    """What a group is told by its process's `PeerManager`, on any thread."""

    def on_fault(self, fault: Fault) -> None: ...

    def on_query(self, message: ControlMessage, reply: Reply, /) -> None:
        """Handles an `ask` or an `answer`."""

    def on_peer_died(self, peer_id: str) -> None:
        """Handles the death of a process, which may not be a member."""


@dataclass
class Peer:
    """What is known of another process."""

    # There are two if both sides connected at once.
    control_channels: list[ControlChannel] = field(default_factory=list)
    ended: Literal["exited", "died", None] = None
    closed_groups: set[str] = field(default_factory=set)


class _ChannelKey(NamedTuple):
    group: str
    # A group's collectives and its sends have channels of their own.
    purpose: str
    sender: str


class PeerManager:
    """Accepts and opens connections, and spreads faults. A `group` here is a group's key."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Guards the tables, and is notified when a channel, a fault or a peer's end arrives.
        self.changed = threading.Condition()
        # By rank in the job, as found by any group.
        self.known_addresses: dict[int, PeerAddress] = {}
        self._peers: dict[str, Peer] = {}
        self._connect_locks: dict[str, threading.Lock] = {}
        self._recv_channels: dict[_ChannelKey, RecvChannel] = {}
        self._listeners: dict[str, GroupListener] = {}
        # An ordered set.
        self._closed_groups: dict[str, None] = {}
        # Also of groups that this process has yet to join.
        self._faults: dict[str, Fault] = {}
        self._is_closing = False
        self._id = secrets.token_hex(16)

        security = settings.security.among_nodes()
        authenticator = PeerAuthenticator(security.token, self._id)
        self._remote: Transport | None = None
        port = 0
        if settings.spans_nodes:
            # Late, since gRPC's threads are of no use to a job on one node.
            from elastic.collectives.grpc.transport.stream import GrpcTransport

            remote = GrpcTransport(settings.address, security, authenticator, acceptor=self)
            self._remote = remote
            port = remote.port
        socket_name = f"elastic-collectives/{secrets.token_hex(8)}"
        self._local = ShmTransport(socket_name, authenticator, self)
        self.address = PeerAddress(
            id=self._id,
            node=settings.node or self._id,
            socket=socket_name,
            host=settings.address,
            port=port,
        )

    # For groups

    def join(self, group: str, listener: GroupListener) -> None:
        """Registers a group, and tells it of a fault that has arrived ahead of it."""
        with self.changed:
            if not self._listeners:
                # A new world may have other ranks.
                self.known_addresses.clear()
            self._listeners[group] = listener
            fault = self._faults.get(group)
        if fault:
            listener.on_fault(fault)

    def leave(self, group: str) -> None:
        """Unregisters a group, and tells every peer."""
        with self.changed:
            self._listeners.pop(group, None)
            self._closed_groups[group] = None
            self._send_to_all(_left_message(group))
        self.close_recv_channels(group)

    def fault_of(self, group: str) -> Fault | None:
        return self._faults.get(group)

    def peer(self, peer_id: str) -> Peer:
        return self._peers.setdefault(peer_id, Peer())

    def connect(self, address: PeerAddress, check: Check) -> None:
        """Opens a control channel to a process, unless there is one. Raises `RefusedError`."""
        peer = self.peer(address.id)
        lock = self._connect_locks.setdefault(address.id, threading.Lock())
        while not (peer.control_channels or peer.ended):
            if not lock.acquire(timeout=TICK):
                check()
                continue
            try:
                if not peer.control_channels:
                    transport = self._transport_to(address)
                    channel = transport.open_control_channel(address, self._hello(), check)
                    self.add_control_channel({"from": address.id}, channel)
            except ClosedError:
                self._on_disconnect(address.id)
            finally:
                lock.release()

    def open_send_channel(
        self, address: PeerAddress, *, group: str, purpose: str, check: Check
    ) -> SendChannel:
        """Opens a data channel to a process. Raises `ClosedError` or `RefusedError`."""
        hello = self._hello() | {"group": group, "lane": purpose}
        return self._transport_to(address).open_send_channel(address, hello, check)

    def accept_recv_channel(
        self, peer_id: str, group: str, *, purpose: str, check: Check
    ) -> RecvChannel:
        """Waits for a process to open a data channel. Raises `ClosedError` if it never will."""
        peer = self.peer(peer_id)
        while True:
            with self.changed:
                channel = self._recv_channels.get(_ChannelKey(group, purpose, peer_id))
                if channel:
                    return channel
                # A sender goes on only once its channel is in the table, so none is on its way.
                if peer.ended or group in peer.closed_groups or group in self._faults:
                    raise ClosedError
                self.changed.wait(TICK)
            check()

    def close_recv_channels(self, group: str) -> None:
        with self.changed:
            keys = [key for key in self._recv_channels if key.group == group]
            channels = [self._recv_channels.pop(key) for key in keys]
        for channel in channels:
            channel.close()

    def send(self, peer_id: str, message: ControlMessage) -> None:
        """Sends a control message, if there is a channel to that process."""
        # A slice, since another thread may remove the channel.
        for channel in self.peer(peer_id).control_channels[:1]:
            channel.send(_encode(message))

    def spread_fault(self, group: str, fault: Fault) -> None:
        """Tells every peer and our own group of a fault, unless that group has an earlier one."""
        with self.changed:
            if group in self._faults:
                return
            self._faults[group] = fault
            listener = self._listeners.get(group)
            self._send_to_all(_fault_message(group, fault))
        if listener:
            listener.on_fault(fault)
        with self.changed:
            self.changed.notify_all()

    def close(self) -> None:
        """Tells every peer that this process exits, so that none takes that for its death."""
        self._is_closing = True
        self._send_to_all({"kind": "exited"})
        # A peer closes its channel once it has read that.
        with self.changed:
            self.changed.wait_for(lambda: not self._control_channels(), EXIT_TIMEOUT)
        for channel in self._control_channels():
            channel.close()
        for group in {key.group for key in list(self._recv_channels)}:
            self.close_recv_channels(group)
        self._local.close()
        if self._remote:
            self._remote.close()

    # For transports

    def reason_to_refuse(self, hello: Hello) -> str | None:
        """Says why a caller is not of this job and generation, or returns None if it is."""
        for name, ours in self._job_identity().items():
            theirs = hello.get(name)
            if theirs != ours:
                # The caller shows this, so "its" is this process.
                return f"its {name} is {ours!r}, and ours is {str(theirs)[:_LONGEST_QUOTE]!r}"
        if not isinstance(hello.get("from"), str):
            return "the caller has not said who it is"
        return None

    def add_recv_channel(self, hello: Hello, channel: RecvChannel) -> None:
        """Keeps a data channel for its group, or closes it if that group has ended."""
        key = _ChannelKey(str(hello.get("group")), str(hello.get("lane")), hello["from"])
        with self.changed:
            if key.group not in self._faults and key.group not in self._closed_groups:
                self._recv_channels[key] = channel
                self.changed.notify_all()
                return
        channel.close()

    def add_control_channel(self, hello: Hello, channel: ControlChannel) -> None:
        """Tells a new peer what it has missed, and starts to read its messages."""
        peer_id = hello["from"]
        with self.changed:
            self.peer(peer_id).control_channels.append(channel)
            for group, fault in list(self._faults.items())[-_REPLAYED:]:
                channel.send(_encode(_fault_message(group, fault)))
            for group in list(self._closed_groups)[-_REPLAYED:]:
                channel.send(_encode(_left_message(group)))
            if self._is_closing:
                channel.send(_encode({"kind": "exited"}))
        start_thread(self._read_messages, peer_id, channel, name="elastic-control")

    def _job_identity(self) -> Hello:
        return {
            "protocol": PROTOCOL_VERSION,
            "job": self._settings.job,
            "generation": self._settings.generation,
        }

    def _hello(self) -> Hello:
        return self._job_identity() | {"from": self._id}

    def _transport_to(self, address: PeerAddress) -> Transport:
        if address.node == self.address.node:
            return self._local
        assert self._remote, "a job of one node has a peer on another"
        return self._remote

    def _control_channels(self) -> list[ControlChannel]:
        peers = list(self._peers.values())
        return [channel for peer in peers for channel in list(peer.control_channels)]

    def _send_to_all(self, message: ControlMessage) -> None:
        """Sends on every channel, so that the message comes before the end of each."""
        data = _encode(message)
        for channel in self._control_channels():
            channel.send(data)

    def _read_messages(self, peer_id: str, channel: ControlChannel) -> None:
        peer = self.peer(peer_id)

        def reply(message: ControlMessage) -> None:
            channel.send(_encode(message))

        try:
            while True:
                message = json.loads(channel.receive())
                if message["kind"] == "exited":
                    peer.ended = "exited"
                    break
                self._handle(peer, message, reply)
        except ClosedError:
            logger.debug("the control channel to process %s has closed", peer_id)
        finally:
            channel.close()
            with self.changed:
                peer.control_channels.remove(channel)
            self._on_disconnect(peer_id)

    def _handle(self, peer: Peer, message: ControlMessage, reply: Reply) -> None:
        group = message["group"]
        listener = self._listeners.get(group)
        if message["kind"] == "fault":
            self.spread_fault(group, Fault(message["error"], message["text"], message["ranks"]))
        elif message["kind"] == "left":
            with self.changed:
                peer.closed_groups.add(group)
                self.changed.notify_all()
        elif listener:
            listener.on_query(message, reply)
        elif message["kind"] == "ask":
            reply(message | {"kind": "answer", "reached": 0})

    def _on_disconnect(self, peer_id: str) -> None:
        peer = self.peer(peer_id)
        with self.changed:
            # While another channel is open, its `exited` may yet come.
            has_died = not (peer.ended or peer.control_channels)
            if has_died:
                peer.ended = "died"
            listeners = list(self._listeners.values())
            self.changed.notify_all()
        if has_died and not self._is_closing:
            logger.debug("process %s has died", peer_id)
            for listener in listeners:
                listener.on_peer_died(peer_id)


def _fault_message(group: str, fault: Fault) -> ControlMessage:
    return {"kind": "fault", "group": group, **fault._asdict()}


def _left_message(group: str) -> ControlMessage:
    return {"kind": "left", "group": group}


def _encode(message: ControlMessage) -> bytes:
    return json.dumps(message).encode()
