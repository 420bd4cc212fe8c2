"""The other agents that this one shares snapshots with, and calls to several of them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence

from elastic.concurrency.threads import in_thread
from elastic.net.address import AgentAddress
from elastic.net.rpc import SHORT_CONNECT_TIMEOUT
from elastic.net.security import Security
from elastic.snapshot.protocol.channel import Channel, Reply
from elastic.snapshot.protocol.messages import Message

log = logging.getLogger(__name__)

_MOST_NOTIFIED_AT_ONCE = 64


class Peers:
    """Any thread may call it."""

    def __init__(self, security: Security) -> None:
        self._security = security
        # This agent's. Its id is empty until a worker has joined.
        self.own = AgentAddress("", "", 0)
        self._lock = threading.Lock()
        # For the generations whose snapshots may still be here.
        self._by_generation: dict[int, list[AgentAddress]] = {}
        # Agents outside the generation that may hold snapshots. Only rank 0's node is told.
        self._holders: list[AgentAddress] = []

    @property
    def holders(self) -> list[AgentAddress]:
        with self._lock:
            return self._holders

    def set_holders(self, holders: list[AgentAddress]) -> None:
        with self._lock:
            self._holders = holders

    def set_generation(self, generation: int, agents: Sequence[AgentAddress]) -> None:
        with self._lock:
            self._by_generation[generation] = list(agents)

    def of(self, generation: int) -> list[AgentAddress]:
        """Returns that generation's agents, in the order of their ranks."""
        with self._lock:
            return self._by_generation.get(generation, [])

    def newest(self) -> list[AgentAddress]:
        """Returns the agents of the last generation that has started here."""
        with self._lock:
            return self._by_generation.get(max(self._by_generation, default=0), [])

    def others(self, generation: int) -> list[AgentAddress]:
        return [agent for agent in self.of(generation) if agent.id != self.own.id]

    def take_outsiders(self, generation: int) -> list[AgentAddress]:
        """Returns the agents that may hold older parts and are not in that generation.

        The holders among them are forgotten.
        """
        with self._lock:
            earlier = [
                agent
                for number, agents in self._by_generation.items()
                if number < generation
                for agent in agents
                if agent.id != self.own.id
            ]
            outsiders = {agent.id: agent for agent in earlier + self._holders}
            self._holders = []
            if outsiders:
                for member in self._by_generation.get(generation, ()):
                    outsiders.pop(member.id, None)
            return list(outsiders.values())

    def forget_before(self, generation: int) -> None:
        with self._lock:
            for number in list(self._by_generation):
                if number < generation:
                    del self._by_generation[number]

    def call_first(
        self,
        agents: Sequence[AgentAddress],
        request: Message,
        reply_type: type[Reply],
        *,
        is_settled: Callable[[], bool],
    ) -> Reply | None:
        """Returns the reply of the first agent, before this one, that gives one. Blocks.

        It gives up as soon as `is_settled()`.
        """
        for agent in agents:
            if agent.id == self.own.id or is_settled():
                break
            try:
                with self._connect(agent) as channel:
                    return channel.call(request, reply_type)
            except OSError as error:
                log.debug("no reply to %s from %s: %s", request, agent.address, error)
        return None

    def notify_all(self, agents: Sequence[AgentAddress], message: Message) -> None:
        """Sends a message to those that can be reached. Blocks."""
        remaining = iter(agents)

        def notify() -> None:
            for agent in remaining:
                try:
                    with self._connect(agent) as channel:
                        channel.send(message)
                except OSError as error:
                    log.debug("cannot send %s to %s: %s", message, agent.address, error)

        # Several at a time, since each that has vanished takes seconds.
        senders = [in_thread(notify) for _ in agents[:_MOST_NOTIFIED_AT_ONCE]]
        for sender in senders:
            sender.result()

    def _connect(self, agent: AgentAddress) -> contextlib.closing[Channel]:
        return contextlib.closing(Channel.to_peer(agent, self._security, SHORT_CONNECT_TIMEOUT))
