"""A node that has been set aside: its cool-down, and then its health command."""

import asyncio
from collections.abc import Callable

from elastic.formatting import seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.process.spawner import ProcessSpawner, run_errand
from elastic.rendezvous.protocol.messages import QuarantineEntry

_SHORTEST_RETRY = 1.0


class QuarantineCheck:
    def __init__(
        self,
        config: LaunchConfig,
        processes: ProcessSpawner,
        say: Callable[[str], None],
        report: Callable[[str, str], None],
    ) -> None:
        """`report` takes the quarantine's ticket, and what is still wrong, if anything."""
        self._config = config
        self._processes = processes
        self._say = say
        self._report = report
        self._entry: QuarantineEntry | None = None
        self._task: asyncio.Task[None] | None = None

    def follow(self, entry: QuarantineEntry | None) -> None:
        if entry != self._entry:
            if self._task is not None:
                self._task.cancel()
            self._entry = entry
            self._task = asyncio.create_task(self._serve(entry.ticket)) if entry else None

    def check(self) -> None:
        if self._task is not None and self._task.done():
            self._task.result()

    async def _serve(self, ticket: str) -> None:
        cool_down = self._config.flags.rdzv_conf.cool_down
        said = ""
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
        if not self._config.flags.health_command:
            return ""
        timeout = self._config.flags.rdzv_conf.health_timeout
        ending = await run_errand(self._processes, self._config.flags.health_command, timeout)
        if ending is None:
            return f"its health command did not end in {seconds(timeout)}"
        return f"its health command {ending.summary()}" if ending.code else ""
