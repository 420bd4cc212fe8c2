"""A node that has been set aside: its cool-down, and then its health command."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable

from elastic.launcher.config import Config
from elastic.launcher.processes import Processes
from elastic.phrases import seconds
from elastic.rendezvous.messages import SetAside

_LAST_WORDS = 200
_FULL_PIPE = 1 << 20
_SHORTEST_RETRY = 1.0


class _Output:
    """The end of what a command prints, which may be without end."""

    def __init__(self) -> None:
        self._source, self.sink = os.pipe()
        self._tail = b""
        os.set_blocking(self._source, False)
        asyncio.get_running_loop().add_reader(self._source, self._read)

    def last_line(self) -> str:
        self._read()
        return self._tail.decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._source)
        os.close(self._source)
        os.close(self.sink)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._tail = (self._tail + os.read(self._source, _FULL_PIPE))[-_LAST_WORDS:]


class Probation:
    def __init__(
        self,
        config: Config,
        processes: Processes,
        say: Callable[[str], None],
        report: Callable[[str, str], None],
    ) -> None:
        """`report` takes the ticket of the `SetAside`, and what is still wrong, if anything."""
        self._config, self._processes, self._say, self._report = config, processes, say, report
        self._entry: SetAside | None = None
        self._task: asyncio.Task[None] | None = None

    def follow(self, entry: SetAside | None) -> None:
        if entry != self._entry:
            if self._task is not None:
                self._task.cancel()
            self._entry = entry
            self._task = asyncio.create_task(self._serve(entry.ticket)) if entry else None

    def check(self) -> None:
        if self._task is not None and self._task.done():
            self._task.result()

    async def _serve(self, ticket: str) -> None:
        cool_down, said = self._config.conf.cool_down, ""
        await asyncio.sleep(cool_down)
        while problem := await self._examine():
            self._report(ticket, problem)
            if problem != said:
                self._say(f"stays set aside: {problem}")
            said = problem
            await asyncio.sleep(max(cool_down, _SHORTEST_RETRY))
        self._report(ticket, "")
        self._say("is no longer set aside")

    async def _examine(self) -> str:
        if not self._config.health_command:
            return ""
        timeout = self._config.conf.health_timeout
        with contextlib.closing(_Output()) as output:
            child = await self._processes.start_command(self._config.health_command, output.sink)
            try:
                await asyncio.wait([child.exit_code], timeout=timeout)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            if not child.exit_code.done():
                return f"its health command did not end in {seconds(timeout)}"
            if (code := child.exit_code.result()) == 0:
                return ""
            words = output.last_line()
        how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
        return f"its health command {how}" + f" ({words})" * bool(words)
