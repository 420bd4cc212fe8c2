"""One group's members: how to reach them, and what has gone wrong among them."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from elastic.collectives import errors
from elastic.collectives.errors import CollectiveError, PeerLostError
from elastic.collectives.group import Group
from elastic.collectives.grpc.peers import News, PeerManager
from elastic.collectives.grpc.transport.base import (
    Check,
    PeerAddress,
    RecvChannel,
    RefusedError,
    SendChannel,
)
from elastic.concurrency import backoff

# A rank that exits without a goodbye may have done its part of the call that others are ending.
_DEATH_GRACE = 0.25
# For its line to tell us why a link has closed.
_VERDICT_TIMEOUT = 5.0
_LONGEST_TEXT = 4000


class Store(Protocol):
    """As torch's stores are."""

    def set(self, key: str, value: str, /) -> object: ...

    def check(self, keys: list[str], /) -> bool: ...

    def get(self, key: str, /) -> bytes: ...


class Communicator:
    def __init__(self, group: Group, key: str, station: PeerManager, store: Store) -> None:
        self.group = group
        self.key = key
        self.station = station
        self._store = store
        self.fault: News | None = None
        self.contacts: dict[int, PeerAddress] = {group.rank: station.contact}
        # For news that is not a fault.
        self.on_news: Callable[[News, Callable[[News], None]], None] = lambda *_: None
        self._outlets: list[SendChannel] = []
        store.set(self._key_of(group.rank), json.dumps(station.contact))
        station.join(key, self)

    # Reaching members

    def find(self, rank: int) -> PeerAddress | None:
        if rank not in self.contacts and self._store.check([key := self._key_of(rank)]):
            self.contacts[rank] = PeerAddress(*json.loads(self._store.get(key)))
            self.station.by_rank[self.group.ranks[rank]] = self.contacts[rank]
        return self.contacts.get(rank)

    def contact(self, rank: int, check: Check) -> PeerAddress:
        began = time.monotonic()
        while True:
            # Known from another group. First, since it may make this one and then go.
            known = self.station.by_rank.get(self.group.ranks[rank])
            gone = self.station.peer(known.id).gone if known else ""
            try:
                if contact := self.find(rank):
                    return contact
            except RuntimeError as error:
                why = str(error).partition("\n")[0]
                self.fail(PeerLostError, f"the store on rank 0's node has gone ({why}).", [])
            if gone:
                self.fail(PeerLostError, f"{self.name(rank)} has {gone} before making it.", [rank])
            backoff.pause(min(max((time.monotonic() - began) / 10, 0.001), 0.05), self.group.size)
            check()

    def watch(self, rank: int, check: Check) -> PeerAddress:
        """From now on we hear if it dies, and of the faults that it knows."""
        contact = self.contact(rank, check)
        try:
            self.station.line_to(contact, check)
        except RefusedError as refusal:
            self._refused(rank, refusal)
        return contact

    def outlet(self, rank: int, lane: str, check: Check) -> SendChannel:
        try:
            outlet = self.station.outlet_to(self.watch(rank, check), self.key, lane, check)
        except RefusedError as refusal:
            self._refused(rank, refusal)
        self._outlets.append(outlet)
        if self.fault:
            outlet.close()
        return outlet

    def inlet(self, rank: int, lane: str, check: Check) -> RecvChannel:
        return self.station.inlet_from(self.watch(rank, check).id, self.key, lane, check)

    def close(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while self._outlets:
            self._outlets.pop().close(max(deadline - time.monotonic(), 0))
        self.station.leave(self.key)

    # Faults

    def check(self) -> None:
        if fault := self.fault:
            kind = getattr(errors, str(fault["error"]), CollectiveError)
            raise self.group.error(kind, fault["text"], fault["ranks"])

    def declare(self, kind: type[CollectiveError], text: str, blamed: list[int]) -> None:
        """Every member's calls then raise it, unless they have an earlier fault."""
        ranks = [self.group.ranks[rank] for rank in blamed[:1000]]
        fault = {"error": kind.__name__, "text": text[:_LONGEST_TEXT], "ranks": ranks}
        self.station.spread({"kind": "fault", "group": self.key} | fault)

    def fail(self, kind: type[CollectiveError], text: str, blamed: list[int]) -> NoReturn:
        self.declare(kind, text, blamed)
        # Another thread's fault may have come first, and be on its way to `hear`.
        self.fault = self.fault or self.station.fault_of(self.key)
        self.check()
        raise AssertionError

    def explain_closed(self, rank: int) -> NoReturn:
        """For a `ClosedError` on a link with that member."""
        station = self.station
        peer = station.peer(self.contacts[rank].id)
        with station.changed:
            station.changed.wait_for(
                lambda: station.fault_of(self.key) or peer.gone or self.key in peer.left,
                _VERDICT_TIMEOUT,
            )
        if peer.gone != "exited" and self.key not in peer.left:
            self.fail(PeerLostError, self._death_of(rank), [rank])
        how = "has exited" if peer.gone == "exited" else "has closed the group"
        self.fail(PeerLostError, f"{self.name(rank)} {how}, and others still need it.", [rank])

    def name(self, rank: int) -> str:
        return f"rank {self.group.ranks[rank]}"

    def hear(self, news: News, reply: Callable[[News], None]) -> None:
        if news["kind"] != "fault":
            self.on_news(news, reply)
            return
        self.fault = news
        # Which wakes whoever waits on them.
        for outlet in list(self._outlets):
            outlet.close()
        self.station.drop_inlets(self.key)

    def lose(self, peer: str) -> None:
        if self.key in self.station.peer(peer).left:
            return
        for rank in [rank for rank, contact in list(self.contacts.items()) if contact.id == peer]:
            fault = (PeerLostError, self._death_of(rank), [rank])
            timer = threading.Timer(_DEATH_GRACE, self.declare, fault)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):
                timer.start()

    def _death_of(self, rank: int) -> str:
        return f"{self.name(rank)} at {self.contacts[rank].address} has died (connection closed)."

    def _refused(self, rank: int, refusal: Exception) -> NoReturn:
        ours = self.name(self.group.rank)
        self.fail(
            CollectiveError, f"{ours} cannot connect to {self.name(rank)}: {refusal}.", [rank]
        )

    def _key_of(self, rank: int) -> str:
        return f"elastic-collectives/{self.key}/{rank}"
