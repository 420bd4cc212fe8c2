"""The agent's end of the channel to a `spawn_server`: the reaper, or the fork server."""

import asyncio
import contextlib
import select
import socket
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from elastic.formatting import seconds
from elastic.launcher.process import spawn_server
from elastic.launcher.process.spawn_server import Message

_ANSWER_TIMEOUT = 60.0


@dataclass(frozen=True)
class ChildProcess:
    """A process that a spawn server has started. Its exit code is negative for a signal."""

    pid: int
    exit_code: asyncio.Future[int]


class SpawnError(Exception):
    """The server did not do what it was asked. The message can follow a colon."""


class ServerDiedError(SpawnError):
    """The server's channel has closed."""

    def __init__(self) -> None:
        super().__init__("it has died")


class SpawnClient:
    """Sends requests, whose answers come in the same order, and hears of exits."""

    def __init__(
        self,
        channel: socket.socket,
        children: dict[int, ChildProcess],
        on_change: Callable[[], None],
    ) -> None:
        """Clients share `children`, since the reaper inherits those of a dead fork server."""
        self.alive = True
        # The ticket of the last generation whose workers it killed at their deadline.
        self.overdue_ticket = ""
        # Takes the pid and exit code of a process that it has adopted, and did not start.
        self.on_orphan_exit: Callable[[int, int], None] = lambda *_: None
        self._channel = channel
        self._children = children
        self._on_change = on_change
        # Each gets None if the server dies first.
        self._answers: deque[asyncio.Future[Message | None]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(channel, self.read_pending)

    async def spawn(self, request: Message, fds: Sequence[int]) -> ChildProcess:
        """Has the server start a process, or raises a `SpawnError`."""
        answer = await self.call(request, fds)
        child: ChildProcess = answer["child"]
        return child

    async def call(
        self, request: Message, fds: Sequence[int] = (), timeout: float = _ANSWER_TIMEOUT
    ) -> Message:
        """Sends a request and returns its answer, or raises a `SpawnError`."""
        try:
            spawn_server.send(self._channel, request, fds)
        except OSError:
            raise ServerDiedError from None
        pending: asyncio.Future[Message | None] = self._loop.create_future()
        self._answers.append(pending)
        try:
            answer = await asyncio.wait_for(pending, timeout)
        except TimeoutError:
            raise SpawnError(f"it did not answer in {seconds(timeout)}") from None
        if answer is None:
            raise ServerDiedError
        if "error" in answer:
            raise SpawnError(answer["error"])
        return answer

    def notify(self, note: Message) -> None:
        """Sends a message that gets no answer."""
        # If it has died, the reader finds out.
        with contextlib.suppress(OSError):
            spawn_server.send(self._channel, note)

    def read_pending(self) -> None:
        """Handles every message that has arrived, without waiting for more."""
        if not self.alive:
            return
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        while self.alive and poller.poll(0):
            received = spawn_server.receive(self._channel)
            if received is None:
                self.close()
            else:
                self._handle(received[0])
            self._on_change()

    def close(self) -> None:
        """Closes the channel, on which the server kills all below it and exits."""
        if not self.alive:
            return
        self.alive = False
        self._loop.remove_reader(self._channel)
        self._channel.close()
        while self._answers:
            self._deliver(None)

    def _handle(self, message: Message) -> None:
        if "exited" in message:
            child = self._children.pop(message["exited"], None)
            if child:
                child.exit_code.set_result(message["code"])
            else:
                self.on_orphan_exit(message["exited"], message["code"])
        elif "overdue" in message:
            self.overdue_ticket = message["overdue"]
        elif "started" in message:
            # Here, and not in the caller: the exit may be the very next message.
            child = ChildProcess(message["started"], self._loop.create_future())
            self._children[child.pid] = child
            self._deliver({"child": child})
        else:
            self._deliver(message)

    def _deliver(self, answer: Message | None) -> None:
        pending = self._answers.popleft()
        # Its caller may have given up.
        if not pending.done():
            pending.set_result(answer)
