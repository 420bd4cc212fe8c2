"""The loop of a process that forks on the agent's request: the keeper, and the fork server.

A request is JSON with file descriptors, of which the first two become the child's stdout and
stderr. The answers are `{"started": pid}`, and `{"exited": pid, "code": code}` for every child.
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

Message = dict[str, Any]

# A scheduler signals every process of a job. The workers' grace depends on these staying up.
STOP_SIGNALS = frozenset(
    signal.Signals[f"SIG{name}"]
    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def channel_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(channel: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    # A command line can be larger than a packet, so the text travels in a file of its own.
    with open(memfd_create("elastic-message"), "w+b") as body:
        body.write(json.dumps(message).encode())
        body.seek(0)
        socket.send_fds(channel, [b"m"], [body.fileno(), *fds])


def receive(channel: socket.socket) -> tuple[Message, list[int]] | None:
    """None once the other side has gone."""
    try:
        _, fds, _, _ = socket.recv_fds(channel, 1, 8)
    except ConnectionError:
        return None
    if not fds:
        return None
    for fd in fds:
        os.set_inheritable(fd, False)
    with open(fds[0], "rb") as body:
        return json.load(body), fds[1:]


def shield_from_signals() -> None:
    # Blocked and not ignored: children get back whatever handlers were installed.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def serve(
    channel: socket.socket,
    on_note: Callable[[Message], None] = lambda _: None,
    before_waiting: Callable[[], float | None] = lambda: None,
) -> tuple[Message, list[int]] | None:
    """Returns in each child with its request, and in the parent when the agent has gone.

    By then the parent has killed everything below it. A note is a message with no descriptors,
    and gets no answer. `before_waiting` returns the longest wait, in milliseconds.
    """
    descendants.adopt_orphans()
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    earlier_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
    watched = select.poll()
    watched.register(channel, select.POLLIN)
    watched.register(wake_read, select.POLLIN)
    parent = os.getpid()

    with contextlib.suppress(ConnectionError):
        while True:
            for pid, code in descendants.reap_children():
                send(channel, {"exited": pid, "code": code})
            if not (ready := dict(watched.poll(before_waiting()))):
                continue
            if wake_read in ready:
                os.read(wake_read, 4096)
                continue
            if (request := receive(channel)) is None:
                break
            message, fds = request
            if not fds:
                on_note(message)
                continue
            try:
                pid = descendants.fork()
            except OSError as error:
                pid = -1
                send(channel, {"error": f"cannot fork: {error.strerror}"})
            if pid == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, earlier_handler or signal.SIG_DFL)
                os.setsid()
                descendants.die_with_parent(parent)
                os.dup2(fds[0], 1)
                os.dup2(fds[1], 2)
                for fd in (wake_read, wake_write, channel.detach(), *fds[:2]):
                    os.close(fd)
                return message, fds[2:]
            for fd in fds:
                os.close(fd)
            if pid > 0:
                send(channel, {"started": pid})

    descendants.kill_descendants(parent)
    descendants.reap_children()
    return None


def accept_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
