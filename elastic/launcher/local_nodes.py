"""Runs `--local-nodes N`: N launchers on this machine, each a process that can be killed alone.

Each gets its configuration over a socket, and sends its messages back on it, so that what all of
them say is shown once.
"""

import asyncio
import dataclasses
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from elastic.descriptors import memfd_create
from elastic.formatting import count, listed
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import SIGNAL_EXIT_BASE, ExitCode, shell_exit_code
from elastic.launcher.output.console import Console
from elastic.launcher.process import descendants
from elastic.launcher.signals import handle_signals, is_forwarded

_log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1 << 24


@dataclass(frozen=True)
class ParentLink:
    """The file descriptors that a local node shares with the launcher that started it."""

    # The socket for the node's messages.
    relay: int
    # The parent writes a stop signal here before it sends it to any node.
    signal_file: int

    def pending_signal(self) -> int | None:
        """Returns the stop signal that the parent has sent to all nodes, or is about to."""
        return int.from_bytes(os.pread(self.signal_file, 1, 0)) or None


def connect_to_parent(arguments: Sequence[str]) -> tuple[LaunchConfig, ParentLink]:
    """Receives a local node's configuration, given the arguments that `LocalNodes` passed it."""
    relay, signal_file, parent_pid = map(int, arguments)
    descendants.die_with_parent(parent_pid)
    os.set_inheritable(relay, False)
    os.set_inheritable(signal_file, False)
    with open(relay, "rb", closefd=False) as stream:
        return pickle.load(stream), ParentLink(relay, signal_file)


class LocalNodes:
    """Starts the nodes, shows their messages, and passes signals on to them."""

    def __init__(self, config: LaunchConfig, console: Console) -> None:
        self._config = config
        self._console = console
        self._nodes: list[subprocess.Popen[bytes]] = []
        self._times_shown: Counter[bytes] = Counter()
        self._stop_signal: int | None = None
        self._signal_file = memfd_create("elastic-stop-signal")

    async def run(self) -> int:
        """Waits for all the nodes, and returns the exit code of the whole."""
        handle_signals(self._config, self._on_signal)
        channels = [self._start_node() for _ in range(self._config.flags.local_nodes or 0)]
        pids = [node.pid for node in self._nodes]
        self._console.say(f"started {count(len(pids), 'node')}, with pid {listed(pids)}")
        codes = await asyncio.gather(
            *(self._supervise(index, channel) for index, channel in enumerate(channels))
        )
        _log.debug("the local nodes exited with %s", codes)

        if self._stop_signal is not None:
            return SIGNAL_EXIT_BASE + self._stop_signal
        # A node that was killed says nothing about how the job ended.
        return next((code for code in ExitCode if code in codes), max(codes))

    def _start_node(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            fds = [theirs.fileno(), self._signal_file]
            arguments = [str(number) for number in (*fds, os.getpid())]
            node = subprocess.Popen(
                [sys.executable, "-P", "-m", "elastic.launcher.launch", *arguments],
                pass_fds=fds,
                # Or Ctrl-C would reach it twice, which means kill.
                start_new_session=True,
            )
        self._nodes.append(node)
        return ours

    async def _supervise(self, index: int, channel: socket.socket) -> int:
        """Sends a node its configuration, shows its messages, and returns its exit code."""
        reader, writer = await asyncio.open_unix_connection(sock=channel, limit=_LONGEST_MESSAGE)
        writer.write(pickle.dumps(self._config_of(index)))
        try:
            await self._show_messages(reader)
        except ConnectionError:
            _log.debug("local node %d was killed before it had read its configuration", index)
        writer.close()
        return shell_exit_code(await asyncio.to_thread(self._nodes[index].wait))

    def _config_of(self, index: int) -> LaunchConfig:
        flags = self._config.flags
        if flags.node_rank is not None:
            flags = dataclasses.replace(flags, node_rank=flags.node_rank + index)
        return dataclasses.replace(self._config, flags=flags)

    async def _show_messages(self, reader: asyncio.StreamReader) -> None:
        """Shows each message as often as the node that has sent it most often."""
        times_sent: Counter[bytes] = Counter()
        while True:
            line = await reader.readline()
            if not line.endswith(b"\n"):
                return
            times_sent[line] += 1
            if times_sent[line] > self._times_shown[line]:
                self._times_shown[line] += 1
                text, prefix = json.loads(line)
                self._console.say(text, prefix)

    def _on_signal(self, number: signal.Signals) -> None:
        if is_forwarded(self._config, number):
            self._signal_nodes(number)
            return
        self._stop_signal = self._stop_signal or number
        # A node may hear that another is leaving before its own signal arrives.
        os.pwrite(self._signal_file, bytes([self._stop_signal]), 0)
        self._signal_nodes(number)
        # A frozen node wakes up to leave.
        self._signal_nodes(signal.SIGCONT)

    def _signal_nodes(self, number: signal.Signals) -> None:
        for node in self._nodes:
            node.send_signal(number)
