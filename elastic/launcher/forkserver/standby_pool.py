"""Keeps a standby for each local rank: a future worker that imports what cannot be forked.

Importing a build of Paddle for an accelerator chooses a device and wakes its driver, and neither
survives a fork. But a local rank's device never changes, so each can have a process waiting.
This is the agent's side. `server.py` has the standby's.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import IO

from elastic.concurrency.exits import KEPT_BYTES, OutputTail, ProcessExit
from elastic.descriptors import memfd_create
from elastic.launcher.errors import BrokenNodeError
from elastic.launcher.process import spawn_server
from elastic.launcher.process.spawn_client import ChildProcess

_log = logging.getLogger(__name__)

# New workers have the machine to themselves for this long.
_HEAD_START = 2.0
# From the closing of its channel until the fork server tells of its exit.
_EXIT_TIMEOUT = 1.0


@dataclass
class _Standby:
    child: ChildProcess
    channel: socket.socket
    output: OutputTail
    # Its stderr during imports, which it prints once it is a worker.
    import_errors: IO[bytes]

    def close(self) -> None:
        self.channel.close()
        self.import_errors.close()

    def ending(self) -> ProcessExit:
        fd = self.import_errors.fileno()
        start = max(os.fstat(fd).st_size - KEPT_BYTES, 0)
        printed = os.pread(fd, KEPT_BYTES, start).decode(errors="replace")
        return ProcessExit(self.child.exit_code.result(), printed + self.output.text())


class StandbyPool:
    """Starts standbys, turns them into workers, and replaces them."""

    def __init__(
        self,
        modules: Sequence[str],
        variables: Sequence[dict[str, str]],
        *,
        fork: Callable[[spawn_server.Message, Sequence[int]], Awaitable[ChildProcess]],
        say: Callable[[str], None],
        timeout: float,
    ) -> None:
        """`variables` has those of each local rank that no generation changes."""
        self.skip_reasons: dict[str, str] = {}
        self._modules = list(modules)
        self._variables = variables
        self._fork = fork
        self._timeout = timeout
        self._say = say
        # All may die of one cause, which is shown once.
        self._last_death = ""
        self._waiting: dict[int, _Standby] = {}
        self._refilling: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()

    @property
    def pids(self) -> list[int]:
        return [standby.child.pid for standby in self._waiting.values()]

    async def fill(self) -> None:
        """Starts the missing ones, and waits until they are ready or clearly never will be."""
        if self._refilling:
            self._hurry.set()
            await self._refilling
            self._refilling = None
        for local_rank, standby in list(self._waiting.items()):
            if standby.child.exit_code.done():
                self._drop(local_rank)
        await self._start_missing()

    def refill_soon(self) -> None:
        """Starts the missing ones in the background, after the new workers' head start."""

        async def refill() -> None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), _HEAD_START)
            try:
                await self._start_missing()
            except (BrokenNodeError, OSError) as error:
                # `fill` tries again, and reports what is wrong.
                _log.debug("cannot start the standbys yet: %s", error)

        if self._modules and not self._refilling:
            self._hurry.clear()
            self._refilling = asyncio.create_task(refill())

    def wake(
        self, local_rank: int, request: spawn_server.Message, fds: Sequence[int]
    ) -> ChildProcess | None:
        """Makes the local rank's standby a worker. Returns None if it has none."""
        standby = self._waiting.get(local_rank)
        if standby is None:
            return None
        try:
            spawn_server.send(standby.channel, request, fds)
        except OSError:
            # It has died, which is reported once its exit code is known.
            return None
        del self._waiting[local_rank]
        standby.close()
        return standby.child

    def close(self) -> None:
        if self._refilling:
            self._refilling.cancel()
        for local_rank in list(self._waiting):
            self._drop(local_rank)

    async def _start_missing(self) -> None:
        ranks = range(len(self._variables))
        await asyncio.gather(*(self._start(rank) for rank in ranks if rank not in self._waiting))

    async def _start(self, local_rank: int) -> None:
        """Starts one. If it must not hold some import, starts another that stops short of that."""
        has_died = False
        while self._modules:
            wanted = len(self._modules)
            variables = self._variables[local_rank]
            request = {"kind": "standby", "variables": variables, "imports": wanted}
            standby = await self._fork_standby(request)
            self._waiting[local_rank] = standby
            answer = await self._answer(standby.channel)
            if answer and answer["done"] == wanted:
                self._watch(local_rank, standby)
                return
            if answer is None:
                await asyncio.wait([standby.child.exit_code], timeout=_EXIT_TIMEOUT)
            if answer is None and standby.child.exit_code.done():
                ending = standby.ending()
                if has_died or ending.code != -signal.SIGKILL:
                    self._report_death(local_rank, ending)
            self._drop(local_rank)
            if answer is None and not has_died:
                # It may have been swept away with a generation, before its pid was known.
                has_died = True
                continue
            answer = answer or {"done": 0, "skip_reason": "hangs or crashes"}
            if answer["done"] < len(self._modules):
                self.skip_reasons = {self._modules[answer["done"]]: answer["skip_reason"]}
                del self._modules[answer["done"] :]

    async def _fork_standby(self, request: spawn_server.Message) -> _Standby:
        ours, theirs = spawn_server.channel_pair()
        with theirs, OutputTail() as output, contextlib.ExitStack() as unless_started:
            unless_started.enter_context(ours)
            errors = unless_started.enter_context(open(memfd_create("elastic-import-output"), "rb"))
            fds = [output.sink, output.sink, theirs.fileno(), errors.fileno()]
            child = await self._fork(request, fds)
            unless_started.pop_all()
        return _Standby(child, ours, output, errors)

    def _watch(self, local_rank: int, standby: _Standby) -> None:
        def on_exit(_: object) -> None:
            # Otherwise it has become a worker, or we have killed it.
            if self._waiting.get(local_rank) is standby:
                self._report_death(local_rank, standby.ending())

        standby.child.exit_code.add_done_callback(on_exit)

    def _report_death(self, local_rank: int, ending: ProcessExit) -> None:
        if ending.summary() != self._last_death:
            self._say(f"the standby for local rank {local_rank} {ending.report()}")
        self._last_death = ending.summary()

    async def _answer(self, channel: socket.socket) -> spawn_server.Message | None:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        fd = channel.fileno()
        loop.add_reader(fd, readable.set)
        try:
            await asyncio.wait_for(readable.wait(), self._timeout)
        except TimeoutError:
            return None
        finally:
            # Unless it was closed meanwhile, and its number may be another's.
            if channel.fileno() == fd:
                loop.remove_reader(fd)
        received = spawn_server.receive(channel)
        return received[0] if received else None

    def _drop(self, local_rank: int) -> None:
        standby = self._waiting.pop(local_rank)
        asyncio.get_running_loop().remove_reader(standby.channel)
        standby.close()
        if not standby.child.exit_code.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(standby.child.pid, signal.SIGKILL)
