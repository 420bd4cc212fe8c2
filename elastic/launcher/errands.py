"""Running one of the user's commands for its exit code and its last words."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence

from elastic.launcher.processes import Processes

_TAIL = 2000
_LAST_WORDS = 200
_FULL_PIPE = 1 << 20


class _Output:
    """The end of what a command prints, which may be without end."""

    def __init__(self) -> None:
        self._source, self.sink = os.pipe()
        self._tail = b""
        os.set_blocking(self._source, False)
        asyncio.get_running_loop().add_reader(self._source, self._read)

    def text(self) -> str:
        self._read()
        return self._tail.decode(errors="replace").strip()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._source)
        os.close(self._source)
        os.close(self.sink)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._tail = (self._tail + os.read(self._source, _FULL_PIPE))[-_TAIL:]


async def run_errand(
    processes: Processes, command: Sequence[str], timeout: float
) -> tuple[int | None, str]:
    """Its exit code, or None if it had to be killed, and the end of its output."""
    with contextlib.closing(_Output()) as output:
        child = await processes.start_command(command, output.sink)
        try:
            await asyncio.wait([child.exit_code], timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        return child.exit_code.result() if child.exit_code.done() else None, output.text()


def describe_failure(code: int, output: str) -> str:
    words = output[-_LAST_WORDS:].rpartition("\n")[2]
    how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
    return how + f" ({words})" * bool(words)
