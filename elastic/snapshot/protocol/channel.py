"""Sends and receives the agent's messages over one connection."""

from collections.abc import Callable
from typing import Self, TypeVar

from elastic.net.address import AgentAddress
from elastic.net.rpc import (
    SILENCE_TIMEOUT,
    ProtocolError,
    RpcConnection,
    RpcRefusedError,
    dial_agent,
    dial_peer,
)
from elastic.net.security import Security
from elastic.snapshot.protocol import codec
from elastic.snapshot.protocol.messages import Heartbeat, Message, Refusal

Reply = TypeVar("Reply", bound=Message)


class Channel:
    """Either end of a connection. Methods raise `OSError`.

    One thread may receive at a time, and any may send. Raw bytes and file descriptors go through
    `connection`.
    """

    def __init__(self, connection: RpcConnection) -> None:
        self.connection = connection

    @classmethod
    def to_agent(cls, socket_name: str) -> Self:
        """Connects to this node's agent."""
        return cls(dial_agent(socket_name))

    @classmethod
    def to_peer(
        cls, agent: AgentAddress, security: Security, timeout: float = SILENCE_TIMEOUT
    ) -> Self:
        """Connects to any node's agent, within `timeout` seconds."""
        return cls(dial_peer(agent, security, timeout))

    def send(self, message: Message) -> None:
        self.connection.send_frame(codec.encode(message))

    def receive(self) -> Message:
        return codec.decode(self.connection.receive_frame())

    def call(
        self,
        request: Message,
        reply_type: type[Reply],
        on_heartbeat: Callable[[], None] = lambda: None,
    ) -> Reply:
        """Sends a request, and waits for its reply. Raises `RpcRefusedError` for a refusal."""
        self.send(request)
        reply = self.receive()
        while isinstance(reply, Heartbeat):
            on_heartbeat()
            reply = self.receive()
        return expect(reply, reply_type)

    def close(self) -> None:
        self.connection.close()


def expect(message: Message, kind: type[Reply]) -> Reply:
    """Returns the message if it is of that kind. Raises `RpcRefusedError` or `ProtocolError`."""
    if isinstance(message, kind):
        return message
    if isinstance(message, Refusal):
        raise RpcRefusedError(message.reason)
    raise ProtocolError(f"it sent {type(message).__name__} in place of {kind.__name__}")
