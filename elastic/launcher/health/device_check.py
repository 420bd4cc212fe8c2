"""Finds out whether this node's devices work, also for a script that never calls us.

It asks the script's framework, in a process of its own. In a worker the question would initialize
the driver, after which the script could neither fork nor set `CUDA_VISIBLE_DEVICES`.
"""

import asyncio
import logging
from collections.abc import Sequence

from elastic.concurrency.exits import ProcessExit
from elastic.concurrency.threads import off_loop
from elastic.formatting import seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.config.paddle import script_imports
from elastic.launcher.process.spawner import ProcessSpawner
from elastic.launcher.workers.failure import may_be_about_device, node_fault_in, training_error_in
from elastic.launcher.workers.group import WorkerGroup
from elastic.runtime import devices

_log = logging.getLogger(__name__)

_PROBE = "elastic.launcher.health.device_probe"
# The whole job waits for the probe that follows a failure.
_TIMEOUT_AFTER_FAILURE = 60.0
# How the name of a package starts that shows a script to use the framework.
_PACKAGES = {"torch": "torch|accelerate|lightning|pytorch_lightning", "paddle": "paddle"}
# A script that trains with one of these may have a CPU build of torch, for its data loaders.
_OTHER_FRAMEWORKS = "jax|flax|tensorflow"


class DeviceCheck:
    """Probes the devices beside new workers, after a failure, and before the node returns."""

    def __init__(self, config: LaunchConfig, spawner: ProcessSpawner) -> None:
        self._config = config
        self._spawner = spawner
        self._has_worker_per_device = _has_worker_per_device(config)
        self._task: asyncio.Task[None] | None = None

    def watch(self, group: WorkerGroup) -> None:
        """Fails the workers if the framework lists no device. They do not wait for the answer."""
        if self._has_worker_per_device:
            # It uses none of them: a GPU in exclusive mode admits one process.
            timeout = self._config.flags.rdzv_conf.health_timeout
            self._task = asyncio.create_task(self._check(group, indices=(), timeout=timeout))

    async def examine_failure(self, group: WorkerGroup) -> None:
        """Tries each device, once the workers have stopped, if one may be why they failed."""
        if not (self._has_worker_per_device and group.failures):
            return
        first = group.failures[0]
        if first.lasting or first.secondary or not may_be_about_device(first.traceback):
            return
        check = self._check(group, indices=self._indices(), timeout=_TIMEOUT_AFTER_FAILURE)
        self._task = asyncio.create_task(check)
        await asyncio.wait([self._task])

    async def find_problem(self) -> str:
        """Says why the node still lacks a working device for each worker, or returns ""."""
        timeout = self._config.flags.rdzv_conf.health_timeout
        arguments = ["--required", *await off_loop(self._frameworks)]
        ending = await self._probe(arguments, self._indices(), timeout)
        if ending is None:
            return f"its devices did not answer in {seconds(timeout)}"
        if ending.code == 0:
            return ""
        return training_error_in(ending.output) or f"the test of its devices {ending.summary()}"

    def cancel(self) -> None:
        """Stops the probe of `watch` or `examine_failure`."""
        if self._task is not None:
            self._task.cancel()
        self._task = None

    def raise_if_failed(self) -> None:
        """Raises the error of the background task, if it has ended with one."""
        if self._task is not None and self._task.done():
            self._task.result()

    async def _check(self, group: WorkerGroup, *, indices: Sequence[int], timeout: float) -> None:
        frameworks = await off_loop(self._frameworks)
        if not frameworks:
            return
        ending = await self._probe(frameworks, indices, timeout)
        # Any other ending proves nothing. The workers' Python may not even have us installed.
        if ending and node_fault_in(ending.output):
            group.blame_device(ending.output)

    async def _probe(
        self, arguments: list[str], indices: Sequence[int], timeout: float
    ) -> ProcessExit | None:
        command = [self._config.command.python, "-P", "-m", _PROBE, *arguments]
        command += [f"--device={index}" for index in indices]
        ending = await self._spawner.run_command(command, timeout)
        _log.debug("%s: %s", command, ending)
        return ending

    def _frameworks(self) -> list[str]:
        """Returns those with which the script may train. It reads the script."""
        command = self._config.command
        if script_imports(command, _OTHER_FRAMEWORKS):
            return []
        return [
            name
            for name, packages in _PACKAGES.items()
            if name in self._spawner.frameworks or script_imports(command, packages)
        ]

    def _indices(self) -> list[int]:
        """Returns the workers' devices, among those that are visible."""
        config = self._config
        # A process sees only one of several MIG instances.
        if "MIG-" in config.environment.get("CUDA_VISIBLE_DEVICES", ""):
            return [0]
        if config.paddle and config.paddle.devices.by_worker:
            return [int(own.partition(",")[0]) for own in config.paddle.devices.by_worker]
        return list(range(config.workers))


def _has_worker_per_device(config: LaunchConfig) -> bool:
    """Whether the command shows that the script is meant for devices. A number does not."""
    if config.counted in devices.DEVICE_KINDS:
        return True
    if config.counted != "auto" and not devices.slurm_gpus(config.environment):
        return False
    return any(devices.why_expected(build, config.environment) for build in devices.DEVICE_FILES)
