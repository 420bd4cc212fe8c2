"""Starts and stops the process of an embedded coordinator, which runs `host.py`."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable

from elastic.formatting import describe_exit_code
from elastic.net.probe import UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.client.resolver import HostingError

_log = logging.getLogger(__name__)

START_TIMEOUT = 60.0
STOP_TIMEOUT = 4.0
# From the closing of its port until its exit code is known.
_EXIT_TIMEOUT = 1.0
# -P, or a file in the user's folder could stand in for a module of ours.
_ARGUMENTS = ("-P", "-X", "faulthandler", "-m", "elastic.rendezvous.embedded.host")
# Unlike a signal from outside, these would come again.
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


class CoordinatorProcess:
    """At most one process at a time, which ends with this one."""

    def __init__(self, node_id: str, security: Security, warn: Callable[[str], None]) -> None:
        self._node_id = node_id
        self._security = security
        self._warn = warn
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def start(self, address: str) -> int | None:
        """Replaces any earlier process. Returns its port, or None if another program has that.

        Raises `HostingError`, or `UnreachableError` if it was killed.
        """
        await self._report_death()
        self.kill()
        _log.debug("hosting the coordinator on %s", address)
        # It shares our stderr, so that an error which it survives is seen too.
        self._process = subprocess.Popen(  # noqa: ASYNC220
            [sys.executable, *_ARGUMENTS, address, self._node_id],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        # If it dies, its exit code says why.
        with contextlib.suppress(OSError, TimeoutError):
            self._process.stdin.write(self._security.dump() + b"\n")
            if output := await self._read(START_TIMEOUT):
                return int(output)
        code = await self._report_death()
        self.kill()
        if code > 0 or -code in _CRASHES:
            raise HostingError(
                "this node cannot start the job's coordinator, whose error is above. "
                "Correct that, or host it on another node."
            )
        if code < 0:
            raise UnreachableError(f"the coordinator {describe_exit_code(code)} as it started")
        return None

    async def stop(self) -> None:
        """Lets it send its last messages, and ends it."""
        if self._process is not None and self._process.stdin is not None:
            # It may be dead already, and is killed if it is slow.
            with contextlib.suppress(OSError, TimeoutError):
                self._process.stdin.write(b"q")
                await self._read(STOP_TIMEOUT)
        self.kill()

    def kill(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()
            self._process = None

    async def _report_death(self) -> int:
        """Warns if the process has failed. Returns its exit code, or else 0."""
        process = self._process
        if process is None:
            return 0
        try:
            code = await asyncio.to_thread(process.wait, _EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            return 0
        if code != 0:
            name = f"the coordinator that this node hosts (pid {process.pid})"
            self._warn(f"{name} {describe_exit_code(code)}")
        return code

    async def _read(self, timeout: float) -> bytes:
        """Waits for the process to write or to exit. Returns b"" for an exit."""
        assert self._process is not None and self._process.stdout is not None
        loop = asyncio.get_running_loop()
        output = self._process.stdout.fileno()
        readable = asyncio.Event()
        loop.add_reader(output, readable.set)
        try:
            await asyncio.wait_for(readable.wait(), timeout)
        finally:
            loop.remove_reader(output)
        return os.read(output, 64)
