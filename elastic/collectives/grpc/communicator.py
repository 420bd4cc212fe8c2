"""One group's members: how to reach them, and what has gone wrong among them."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from elastic.collectives.errors import CollectiveError, PeerLostError
from elastic.collectives.faults import Fault, FaultState
from elastic.collectives.group import Check, Group
from elastic.collectives.grpc.peers import ControlMessage, PeerManager, Reply
from elastic.collectives.grpc.transport.base import (
    PeerAddress,
    RecvChannel,
    RefusedError,
    SendChannel,
)
from elastic.concurrency.backoff import Backoff
from elastic.concurrency.threads import start_thread

# A rank that ends without saying so may have done its part of the call that others are finishing.
_DEATH_GRACE = 0.25
# How long to wait for a peer's control channel to say why its data channel has closed.
_CAUSE_TIMEOUT = 5.0
# So that a fault fits in one control message.
_LONGEST_TEXT = 4000
_MAX_BLAMED = 1000


class AddressStore(Protocol):
    """The part of a `Store` that members need in order to publish their addresses."""

    def set(self, key: str, value: str, /) -> object: ...

    def check(self, keys: list[str], /) -> bool: ...

    def get(self, key: str, /) -> bytes: ...


class Communicator(FaultState):
    """Finds a group's members in the store, opens channels to them, and shares their fault."""

    def __init__(self, group: Group, *, key: str, peers: PeerManager, store: AddressStore) -> None:
        super().__init__(group)
        self.key = key
        self.peers = peers
        self._store = store
        # Of the members that have been looked up so far.
        self.addresses: dict[int, PeerAddress] = {group.rank: peers.address}
        # `FaultDiagnosis` replaces it.
        self.on_query: Callable[[ControlMessage, Reply], None] = lambda message, reply: None
        # By member and purpose.
        self.send_channels: dict[tuple[int, str], SendChannel] = {}
        self._recv_channels: dict[tuple[int, str], RecvChannel] = {}
        self._is_closed = False
        store.set(self._address_key(group.rank), json.dumps(peers.address))
        peers.join(key, self)

    # Reaching members

    def look_up(self, rank: int) -> PeerAddress | None:
        """Returns a member's address, or None if it has not made the group yet."""
        key = self._address_key(rank)
        if rank not in self.addresses and self._store.check([key]):
            address = PeerAddress(*json.loads(self._store.get(key)))
            self.addresses[rank] = address
            self.peers.known_addresses[self.group.ranks[rank]] = address
        return self.addresses.get(rank)

    def wait_for_address(self, rank: int, check: Check) -> PeerAddress:
        """Waits for a member to make the group. Fails the group if that member has ended."""
        backoff = Backoff(pollers=self.group.size)
        while True:
            # Known from another group. Read first, since it may make this one and then end.
            known = self.peers.known_addresses.get(self.group.ranks[rank])
            ended = self.peers.peer(known.id).ended if known else None
            try:
                address = self.look_up(rank)
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                self.fail(PeerLostError, f"the store on rank 0's node has gone ({reason}).")
            if address:
                return address
            if ended:
                self.fail(PeerLostError, f"{self.name(rank)} has {ended} before making it.", [rank])
            backoff.sleep()
            check()

    def watch(self, rank: int, check: Check) -> PeerAddress:
        """Connects to a member, so that we learn of its death and of the faults that it knows."""
        address = self.wait_for_address(rank, check)
        try:
            self.peers.connect(address, check)
        except RefusedError as refusal:
            self._fail_refused(rank, refusal)
        return address

    def channel_to(self, rank: int, purpose: str, check: Check) -> SendChannel:
        """Returns a data channel to a member, which its first use opens. A fault closes it."""
        channel = self.send_channels.get((rank, purpose))
        if channel:
            return channel
        # A second channel could take the place of one that the member has yet to read.
        if self._is_closed:
            raise CollectiveError(f"group {self.group.name} has been closed.")
        address = self.watch(rank, check)
        try:
            channel = self.peers.open_send_channel(
                address, group=self.key, purpose=purpose, check=check
            )
        except RefusedError as refusal:
            self._fail_refused(rank, refusal)
        self.send_channels[rank, purpose] = channel
        if self.fault:
            channel.close()
        return channel

    def channel_from(self, rank: int, purpose: str, check: Check) -> RecvChannel:
        """Returns a data channel from a member, once that member has opened it."""
        channel = self._recv_channels.get((rank, purpose))
        if channel:
            return channel
        sender = self.watch(rank, check).id
        channel = self.peers.accept_recv_channel(sender, self.key, purpose=purpose, check=check)
        self._recv_channels[rank, purpose] = channel
        return channel

    def close(self, timeout: float) -> None:
        """Leaves the group, after waiting that long for what it has sent to arrive."""
        self._is_closed = True
        deadline = time.monotonic() + timeout
        for channel in list(self.send_channels.values()):
            channel.close(max(deadline - time.monotonic(), 0))
        self.peers.leave(self.key)
        # This frees their memory.
        self.send_channels = {}
        self._recv_channels = {}

    # Faults

    def fail_closed(self, rank: int) -> NoReturn:
        """Finds out why a data channel with a member has closed, and fails the group."""
        peer = self.peers.peer(self.addresses[rank].id)

        def is_cause_known() -> bool:
            has_left = self.key in peer.closed_groups
            return bool(self.peers.fault_of(self.key) or peer.ended or has_left)

        with self.peers.changed:
            self.peers.changed.wait_for(is_cause_known, _CAUSE_TIMEOUT)
        if peer.ended == "exited":
            text = f"{self.name(rank)} has exited, and others still need it."
        elif self.key in peer.closed_groups:
            text = f"{self.name(rank)} has closed the group, and others still need it."
        else:
            text = self._describe_death(rank)
        self.fail(PeerLostError, text, [rank])

    def on_fault(self, fault: Fault) -> None:
        """Records the fault, and closes the data channels, which wakes whoever waits on them."""
        self.fault = fault
        for channel in list(self.send_channels.values()):
            channel.close()
        self.peers.close_recv_channels(self.key)

    def on_peer_died(self, peer_id: str) -> None:
        """Fails the group shortly, if that process was still a member."""
        if self.key in self.peers.peer(peer_id).closed_groups:
            return
        for rank, address in list(self.addresses.items()):
            if address.id == peer_id:
                # No thread can start once Python is shutting down.
                with contextlib.suppress(RuntimeError):
                    start_thread(self._declare_dead, rank)

    def _publish(self, fault: Fault) -> None:
        shortened = Fault(fault.error, fault.text[:_LONGEST_TEXT], fault.ranks[:_MAX_BLAMED])
        self.peers.spread_fault(self.key, shortened)
        # Another thread's fault may have come first, and still be on its way to `on_fault`.
        self.fault = self.peers.fault_of(self.key)

    def _declare_dead(self, rank: int) -> None:
        time.sleep(_DEATH_GRACE)
        self.declare(PeerLostError, self._describe_death(rank), [rank])

    def _describe_death(self, rank: int) -> str:
        return f"{self.name(rank)} at {self.addresses[rank].host} has died (connection closed)."

    def _fail_refused(self, rank: int, refusal: RefusedError) -> NoReturn:
        text = f"{self.name(self.group.rank)} cannot connect to {self.name(rank)}: {refusal}."
        self.fail(CollectiveError, text, [rank])

    def _address_key(self, rank: int) -> str:
        return f"elastic-collectives/{self.key}/{rank}"
