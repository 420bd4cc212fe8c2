"""Brings back a node that was set aside: after its cool-down, once it is healthy."""

import asyncio
import logging
from collections.abc import Callable

from elastic.formatting import seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.health.device_check import DeviceCheck
from elastic.launcher.process.spawner import ProcessSpawner
from elastic.rendezvous.protocol.messages import NodeFault, QuarantineEntry

_log = logging.getLogger(__name__)

_SHORTEST_RETRY = 1.0


class QuarantineCheck:
    """Checks this node's health in the background, while the coordinator has it set aside."""

    def __init__(
        self,
        config: LaunchConfig,
        spawner: ProcessSpawner,
        *,
        devices: DeviceCheck,
        say: Callable[[str], None],
        on_result: Callable[[str, str], None],
    ) -> None:
        """`on_result` takes the quarantine's ticket, and what is still wrong, if anything."""
        self._command = config.flags.health_command
        self._conf = config.flags.rdzv_conf
        self._spawner = spawner
        self._devices = devices
        self._say = say
        self._on_result = on_result
        self._entry: QuarantineEntry | None = None
        self._task: asyncio.Task[None] | None = None

    def set_entry(self, entry: QuarantineEntry | None) -> None:
        """Starts checking for a new entry of this node's, or stops if there is none."""
        if entry == self._entry:
            return
        _log.debug("this node's quarantine is now %s", entry)
        if self._task is not None:
            self._task.cancel()
        self._entry = entry
        self._task = None
        # Time does not cure a mismatch, and each attempt to return would stop the job.
        if entry and entry.fault is not NodeFault.MISMATCH:
            self._task = asyncio.create_task(self._check_until_healthy(entry))

    def raise_if_failed(self) -> None:
        """Raises the error of the background task, if it has ended with one."""
        if self._task is not None and self._task.done():
            self._task.result()

    async def _check_until_healthy(self, entry: QuarantineEntry) -> None:
        last_problem = ""
        await asyncio.sleep(self._conf.cool_down)
        while True:
            problem = await self._find_problem(entry)
            if entry.fault and not problem:
                # The probe was a new process, and may have seen a new build of the framework.
                await self._spawner.warm_up_afresh()
            self._on_result(entry.ticket, problem)
            if not problem:
                self._say("is no longer set aside")
                return
            if problem != last_problem:
                self._say(f"stays set aside: {problem}")
            last_problem = problem
            await asyncio.sleep(max(self._conf.cool_down, _SHORTEST_RETRY))

    async def _find_problem(self, entry: QuarantineEntry) -> str:
        if entry.fault is NodeFault.DEVICE:
            problem = await self._devices.find_problem()
            if problem:
                return problem
        if not self._command:
            return ""
        ending = await self._spawner.run_command(self._command, self._conf.health_timeout)
        if ending is None:
            return f"its health command did not end in {seconds(self._conf.health_timeout)}"
        return f"its health command {ending.summary()}" if ending.code else ""
