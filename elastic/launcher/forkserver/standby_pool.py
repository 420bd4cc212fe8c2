"""The agent's handle on its standbys, of which there is one for each local rank."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import IO

from elastic.concurrency.exits import KEPT_BYTES, OutputTail, ProcessExit
from elastic.descriptors import memfd_create
from elastic.launcher.process import spawn_server
from elastic.launcher.process.spawn_client import ChildProcess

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
        self.objections: dict[str, str] = {}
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
        """Returns once all are ready, or it is clear that they never will be."""
        if self._refilling:
            self._hurry.set()
            await self._refilling
            self._refilling = None
        for local_rank, standby in list(self._waiting.items()):
            if standby.child.exit_code.done():
                self._drop(local_rank)
        await self._start_missing()

    def refill_soon(self) -> None:
        async def refill() -> None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), _HEAD_START)
            # `fill` tries again, and reports what is wrong.
            with contextlib.suppress(Exception):
                await self._start_missing()

        if self._modules and not self._refilling:
            self._hurry.clear()
            self._refilling = asyncio.create_task(refill())

    def wake(
        self, local_rank: int, request: spawn_server.Message, fds: Sequence[int]
    ) -> ChildProcess | None:
        if (standby := self._waiting.get(local_rank)) is None:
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
        """One that meets an import that it must not hold is replaced by one that stops short."""
        has_died = False
        while wanted := len(self._modules):
            variables = self._variables[local_rank]
            request = {"kind": "standby", "variables": variables, "imports": wanted}
            standby = self._waiting[local_rank] = await self._fork_standby(request)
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
            answer = answer or {"done": 0, "objection": "hangs or crashes"}
            if answer["done"] < len(self._modules):
                self.objections = {self._modules[answer["done"]]: answer["objection"]}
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
        loop.add_reader(fd := channel.fileno(), readable.set)
        try:
            await asyncio.wait_for(readable.wait(), self._timeout)
        except TimeoutError:
            return None
        finally:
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
