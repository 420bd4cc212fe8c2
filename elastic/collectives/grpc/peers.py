"""One process's presence among its peers: it lets them in, and keeps a line to each that it uses.

Lines are read in the background, so news of a failure travels even through a rank that is busy.
"""

import contextlib
import json
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from elastic.collectives.grpc.settings import Settings
from elastic.collectives.grpc.transport import shm
from elastic.collectives.grpc.transport.base import (
    TICK,
    Check,
    ClosedError,
    ControlChannel,
    Hello,
    PeerAddress,
    RecvChannel,
    SendChannel,
)

if TYPE_CHECKING:
    from elastic.collectives.grpc.transport.stream import Server

PROTOCOL_VERSION = 1
FAREWELL_TIMEOUT = 2.0
# Of each kind of news, for a peer that connects later.
_REPEATED = 32

News = dict[str, Any]


class Member(Protocol):
    """A group, as its station sees it."""

    def hear(self, news: News, reply: Callable[[News], None]) -> None: ...

    def lose(self, peer: str) -> None:
        """That process has died, and may not be one of the group."""


@dataclass
class Peer:
    lines: list[ControlChannel] = field(default_factory=list)
    # "exited" or "died".
    gone: str = ""
    # The groups that it has closed.
    left: set[str] = field(default_factory=set)


class PeerManager:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.changed = threading.Condition()
        self.by_rank: dict[int, PeerAddress] = {}
        self._left: dict[str, News] = {}
        self._peers: dict[str, Peer] = {}
        self._members: dict[str, Member] = {}
        self._inlets: dict[tuple[str, str, str], RecvChannel] = {}
        # By group, also for those that this process has yet to join.
        self._faults: dict[str, News] = {}
        self._dialling: dict[str, threading.Lock] = {}
        self._closing = False
        self._id = own = secrets.token_hex(16)
        name = f"elastic-collectives/{secrets.token_hex(8)}"
        self._server: Server | None = None
        if settings.spans_nodes:
            # Late, since gRPC's threads are of no use to a job on one node.
            from elastic.collectives.grpc.transport import stream

            self._server = stream.Server(settings.address, settings.security, self)
        self._listener = shm.Listener(name, self)
        port = self._server.port if self._server else 0
        self.contact = PeerAddress(own, settings.node or own, name, settings.address, port)

    # For groups

    def join(self, group: str, member: Member) -> None:
        with self.changed:
            if not self._members:
                self.by_rank.clear()  # A new world may have other ranks.
            self._members[group], fault = member, self._faults.get(group)
        if fault:
            member.hear(fault, lambda _: None)

    def leave(self, group: str) -> None:
        with self.changed:
            self._members.pop(group, None)
            self.tell_all(self._left.setdefault(group, {"kind": "left", "group": group}))
        self.drop_inlets(group)

    def fault_of(self, group: str) -> News | None:
        return self._faults.get(group)

    def peer(self, process: str) -> Peer:
        return self._peers.setdefault(process, Peer())

    def line_to(self, contact: PeerAddress, check: Check) -> None:
        """Makes sure of one, so that we hear of that process's end. Raises `RefusedError`."""
        peer = self.peer(contact.id)
        dialling = self._dialling.setdefault(contact.id, threading.Lock())
        while not (peer.lines or peer.gone):
            if not dialling.acquire(timeout=TICK):
                check()
                continue
            try:
                if not peer.lines:
                    self.take_line({"from": contact.id}, self._dial(contact, {}, check, "line"))
            except ClosedError:
                self._on_end(contact.id)
            finally:
                dialling.release()

    def outlet_to(self, contact: PeerAddress, group: str, lane: str, check: Check) -> SendChannel:
        outlet: SendChannel = self._dial(contact, {"group": group, "lane": lane}, check, "outlet")
        return outlet

    def inlet_from(self, process: str, group: str, lane: str, check: Check) -> RecvChannel:
        peer = self.peer(process)
        while True:
            with self.changed:
                if inlet := self._inlets.get((group, lane, process)):
                    return inlet
                # It is welcomed only once it is in the table, so none is still on its way.
                if peer.gone or group in peer.left or group in self._faults:
                    raise ClosedError
                self.changed.wait(TICK)
            check()

    def drop_inlets(self, group: str) -> None:
        with self.changed:
            dropped = [self._inlets.pop(key) for key in list(self._inlets) if key[0] == group]
        for inlet in dropped:
            inlet.close()

    def tell(self, process: str, news: News) -> None:
        for line in self.peer(process).lines[:1]:
            line.send(json.dumps(news).encode())

    def tell_all(self, news: News) -> None:
        """On every line, so that it comes before the end of each."""
        data = json.dumps(news).encode()
        for peer in list(self._peers.values()):
            for line in list(peer.lines):
                line.send(data)

    def spread(self, fault: News) -> None:
        """The first fault of a group is the one that counts."""
        with self.changed:
            if self._faults.setdefault(fault["group"], fault) is not fault:
                return
            member = self._members.get(fault["group"])
            self.tell_all(fault)
        if member:
            member.hear(fault, lambda _: None)
        with self.changed:
            self.changed.notify_all()

    def close(self) -> None:
        self._closing = True
        self.tell_all({"kind": "exited"})
        # They hang up once they have read it.
        with self.changed:
            peers = self._peers.values()
            self.changed.wait_for(lambda: not any(p.lines for p in peers), FAREWELL_TIMEOUT)
        for line in [line for peer in list(peers) for line in peer.lines]:
            line.close()
        for group in {key[0] for key in list(self._inlets)}:
            self.drop_inlets(group)
        self._listener.close()
        if self._server:
            self._server.close()

    # For transports

    def refusal(self, hello: Hello) -> str | None:
        settings = self.settings
        token = str(hello.get("token") or "")
        if not settings.security.accepts(token.encode(errors="replace")):
            return "the token is wrong or missing"
        for name, ours in self._introduction().items():
            if name not in ("from", "token") and hello.get(name) != ours:
                return f"its {name} is {ours!r}, and ours is {str(hello.get(name))[:80]!r}"
        if hello.get("to") != self._id or not isinstance(hello.get("from"), str):
            return "another process has its address now"
        return None

    def take_inlet(self, hello: Hello, inlet: RecvChannel) -> None:
        key = str(hello.get("group")), str(hello.get("lane")), hello["from"]
        with self.changed:
            if is_welcome := key[0] not in self._faults and key[0] not in self._left:
                self._inlets[key] = inlet
                self.changed.notify_all()
        if not is_welcome:
            inlet.close()

    def take_line(self, hello: Hello, line: ControlChannel) -> None:
        with self.changed:
            self.peer(hello["from"]).lines.append(line)
            earlier = [*self._faults.values()][-_REPEATED:] + [*self._left.values()][-_REPEATED:]
            for news in earlier + [{"kind": "exited"}] * self._closing:
                line.send(json.dumps(news).encode())
        listening = threading.Thread(target=self._listen, args=[hello["from"], line], daemon=True)
        listening.name = "elastic-line"
        listening.start()

    def _introduction(self) -> Hello:
        settings = self.settings
        ours = {
            "protocol": PROTOCOL_VERSION,
            "job": settings.job,
            "generation": settings.generation,
        }
        return ours | {"from": self._id, "token": settings.security.token}

    def _dial(self, contact: PeerAddress, hello: Hello, check: Check, kind: str) -> Any:
        hello = self._introduction() | hello | {"to": contact.id}
        if contact.node == self.contact.node:
            return getattr(shm, f"dial_{kind}")(contact.socket, hello, check)
        return getattr(self._server, f"dial_{kind}")(contact, hello, check)

    def _listen(self, process: str, line: ControlChannel) -> None:
        peer = self.peer(process)
        with contextlib.suppress(ClosedError, ValueError, KeyError, TypeError):
            while (news := json.loads(line.receive()))["kind"] != "exited":
                if news["kind"] == "fault":
                    self.spread(news)
                elif news["kind"] == "left":
                    with self.changed:
                        peer.left.add(news["group"])
                        self.changed.notify_all()
                elif member := self._members.get(news["group"]):
                    member.hear(news, lambda reply: line.send(json.dumps(reply).encode()))
                elif news["kind"] == "ask":
                    line.send(json.dumps(news | {"kind": "answer", "reached": 0}).encode())
            peer.gone = "exited"
        line.close()
        with self.changed:
            peer.lines.remove(line)
        self._on_end(process)

    def _on_end(self, process: str) -> None:
        peer = self.peer(process)
        with self.changed:
            # Another line may yet have its goodbye.
            died = not (peer.gone or peer.lines)
            peer.gone = "died" if died else peer.gone
            members = list(self._members.values())
            self.changed.notify_all()
        for member in members if died and not self._closing else ():
            member.lose(process)
