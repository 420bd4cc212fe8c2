"""`--local-nodes N`: N launchers on this machine, each a process that can be killed alone.

Each is started as `python -m elastic.launcher.local_nodes FD ...`. On that socket it gets its
configuration, and sends back its messages, so that what all of them say is shown once.
"""

import asyncio
import dataclasses
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import Counter

from elastic.descriptors import memfd_create
from elastic.formatting import count, listed
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import ExitCode
from elastic.launcher.output.console import Console
from elastic.launcher.process import descendants
from elastic.launcher.signals import handle_signals, is_passed_on


class LocalNodes:
    def __init__(self, config: LaunchConfig, console: Console) -> None:
        self._config = config
        self._console = console
        self._nodes: list[subprocess.Popen[bytes]] = []
        self._said: Counter[bytes] = Counter()
        self._stop_signal: int | None = None
        self._signal_file = memfd_create("elastic-stop-signal")

    async def run(self) -> int:
        handle_signals(self._config, self._on_signal)
        channels = [self._start(index) for index in range(self._config.flags.local_nodes or 0)]
        pids = [node.pid for node in self._nodes]
        self._console.say(f"started {count(len(pids), 'node')}, with pid {listed(pids)}")
        codes = await asyncio.gather(*map(self._follow, range(len(channels)), channels))

        if self._stop_signal is not None:
            return 128 + self._stop_signal
        # A node that was killed says nothing about how the job ended.
        return next((code for code in ExitCode if code in codes), max(codes))

    def _start(self, index: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            fds = [theirs.fileno(), self._signal_file]
            module = ["-P", "-m", "elastic.launcher.local_nodes"]
            node = subprocess.Popen(
                [sys.executable, *module, *map(str, fds), str(os.getpid())],
                pass_fds=fds,
                # Or Ctrl-C would reach it twice, which means kill.
                start_new_session=True,
            )
        self._nodes.append(node)
        return ours

    async def _follow(self, index: int, channel: socket.socket) -> int:
        config = self._config
        if config.flags.node_rank is not None:
            flags = dataclasses.replace(config.flags, node_rank=config.flags.node_rank + index)
            config = dataclasses.replace(config, flags=flags)
        reader, writer = await asyncio.open_unix_connection(sock=channel, limit=1 << 24)
        writer.write(pickle.dumps(config))
        said: Counter[bytes] = Counter()
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                said[line] += 1
                if said[line] > self._said[line]:
                    self._said[line] += 1
                    self._console.say(*json.loads(line))
        except ConnectionError:
            pass  # Killed before it had read its configuration.
        writer.close()
        code = await asyncio.to_thread(self._nodes[index].wait)
        return code if code >= 0 else 128 - code

    def _on_signal(self, number: signal.Signals) -> None:
        steps = [number]
        if not is_passed_on(self._config, number):
            self._stop_signal = self._stop_signal or number
            # A node may hear that another is leaving before its own signal arrives.
            os.pwrite(self._signal_file, bytes([self._stop_signal]), 0)
            # A frozen node wakes up to leave.
            steps = [number, signal.SIGCONT]
        for step in steps:
            for node in self._nodes:
                node.send_signal(step)


if __name__ == "__main__":
    from elastic.launcher.cli import guarded, launch

    relay, signal_file, parent = map(int, sys.argv[1:])
    descendants.die_with_parent(parent)
    os.set_inheritable(relay, False)
    os.set_inheritable(signal_file, False)
    with open(relay, "rb", closefd=False) as stream:
        sys.exit(guarded(lambda: launch(pickle.load(stream), relay, signal_file)))
