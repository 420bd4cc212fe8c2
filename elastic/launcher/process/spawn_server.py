"""The loop of a process that forks on the agent's request: the reaper, and the fork server.

A request is JSON with file descriptors, of which the first two become the child's stdout and
stderr. Its answer is `{"started": pid}` or `{"error": why}`. For every child that ends, adopted
ones too, the server sends `{"exited": pid, "code": code}`.
"""

import contextlib
import json
import os
import select
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any

from elastic.descriptors import memfd_create
from elastic.launcher.process import descendants

# A JSON object.
Message = dict[str, Any]

# A scheduler signals every process of a job. The workers' grace depends on these staying up.
STOP_SIGNALS = frozenset(
    signal.Signals[f"SIG{name}"]
    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_MOST_DESCRIPTORS = 8


def channel_pair() -> tuple[socket.socket, socket.socket]:
    """Makes the two ends of a channel for `send` and `receive`."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(channel: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    """Sends a message, with copies of the file descriptors."""
    # A command line can be larger than a packet, so the text travels in a file of its own.
    with open(memfd_create("elastic-message"), "w+b") as body:
        body.write(json.dumps(message).encode())
        body.seek(0)
        socket.send_fds(channel, [b"m"], [body.fileno(), *fds])


def receive(channel: socket.socket) -> tuple[Message, list[int]] | None:
    """Returns the next message and its descriptors, or None once the other side has gone."""
    try:
        _, fds, _, _ = socket.recv_fds(channel, 1, _MOST_DESCRIPTORS)
    except ConnectionError:
        return None
    if not fds:
        return None
    for fd in fds:
        os.set_inheritable(fd, False)
    with open(fds[0], "rb") as body:
        return json.load(body), fds[1:]


def shield_from_signals() -> None:
    """Keeps a scheduler's signals from this process, until `accept_signals`."""
    # Blocked and not ignored: children get back whatever handlers were installed.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def accept_signals() -> None:
    """Undoes `shield_from_signals`, in a child."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def serve(
    channel: socket.socket,
    on_note: Callable[[Message], None] = lambda _: None,
    before_waiting: Callable[[], float | None] = lambda: None,
) -> tuple[Message, list[int]] | None:
    """Forks a child for each request. In the child, returns the request and its extra descriptors.

    In the parent, returns None once the agent has gone and everything below has been killed.
    A note is a message with no descriptors, and gets no answer. `before_waiting` returns the
    longest wait, in milliseconds.
    """
    descendants.adopt_orphans()
    parent = os.getpid()
    child_exits = _ChildExitPipe()
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    poller.register(child_exits.readable, select.POLLIN)

    # The agent may go at any moment.
    with contextlib.suppress(ConnectionError):
        while True:
            for pid, code in descendants.reap_children():
                send(channel, {"exited": pid, "code": code})
            ready = dict(poller.poll(before_waiting()))
            if not ready:
                continue
            if child_exits.readable in ready:
                child_exits.clear()
                continue
            received = receive(channel)
            if received is None:
                break
            message, fds = received
            if not fds:
                on_note(message)
                continue

            answer = _fork()
            if answer is None:
                child_exits.close()
                _become_child(parent, stdout=fds[0], stderr=fds[1])
                os.close(channel.detach())
                return message, fds[2:]
            for fd in fds:
                os.close(fd)
            send(channel, answer)

    descendants.kill_descendants(parent)
    descendants.reap_children()
    return None


class _ChildExitPipe:
    """A pipe that becomes readable on SIGCHLD, so that one `poll` waits for exits and requests."""

    def __init__(self) -> None:
        self.readable, self._writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._earlier_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._writable, warn_on_full_buffer=False)

    def clear(self) -> None:
        os.read(self.readable, select.PIPE_BUF)

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._earlier_handler or signal.SIG_DFL)
        os.close(self.readable)
        os.close(self._writable)


def _fork() -> Message | None:
    """Returns the answer for the agent in the parent, and None in the child."""
    try:
        pid = descendants.fork()
    except OSError as error:
        return {"error": f"cannot fork: {error.strerror}"}
    return {"started": pid} if pid else None


def _become_child(parent: int, *, stdout: int, stderr: int) -> None:
    os.setsid()
    descendants.die_with_parent(parent)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    os.close(stdout)
    os.close(stderr)
