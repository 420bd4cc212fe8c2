"""The agent's handle on its standbys, of which there is one for each local rank."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from elastic.launcher import spawner

if TYPE_CHECKING:
    from elastic.launcher.processes import Child

# New workers have the machine to themselves for this long.
_HEAD_START = 2.0


@dataclass
class _Standby:
    child: "Child"
    channel: socket.socket


class Standbys:
    def __init__(
        self,
        modules: Sequence[str],
        variables: Sequence[dict[str, str]],
        fork: Callable[[spawner.Message, int], Awaitable["Child"]],
        timeout: float,
    ) -> None:
        """`variables` has those of each local rank that no generation changes."""
        self.objections: dict[str, str] = {}
        self._modules, self._variables = list(modules), variables
        self._fork, self._timeout = fork, timeout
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

    def wake(self, local_rank: int, request: spawner.Message, fds: Sequence[int]) -> "Child | None":
        if (standby := self._waiting.pop(local_rank, None)) is None:
            return None
        with standby.channel, contextlib.suppress(OSError):
            spawner.send(standby.channel, request, fds)
            return standby.child
        return None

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
            ours, theirs = spawner.channel_pair()
            with theirs, contextlib.ExitStack() as unless_started:
                unless_started.enter_context(ours)
                child = await self._fork(request, theirs.fileno())
                unless_started.pop_all()
            self._waiting[local_rank] = _Standby(child, ours)
            answer = await self._answer(ours)
            if answer and answer["done"] == wanted:
                return
            self._drop(local_rank)
            if answer is None and not has_died:
                # It may have been swept away with a generation, before its pid was known.
                has_died = True
                continue
            answer = answer or {"done": 0, "objection": "hangs or crashes"}
            if answer["done"] < len(self._modules):
                self.objections = {self._modules[answer["done"]]: answer["objection"]}
                del self._modules[answer["done"] :]

    async def _answer(self, channel: socket.socket) -> spawner.Message | None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(fd := channel.fileno(), readable.set)
        try:
            await asyncio.wait_for(readable.wait(), self._timeout)
        except TimeoutError:
            return None
        finally:
            if channel.fileno() == fd:
                loop.remove_reader(fd)
        received = spawner.receive(channel)
        return received[0] if received else None

    def _drop(self, local_rank: int) -> None:
        standby = self._waiting.pop(local_rank)
        asyncio.get_running_loop().remove_reader(standby.channel)
        standby.channel.close()
        if not standby.child.exit_code.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(standby.child.pid, signal.SIGKILL)
