"""Running one of the user's commands for its exit code and its last words."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence

from elastic.launcher.child_output import OutputTail
from elastic.launcher.endings import Ending
from elastic.launcher.processes import Processes


async def run_errand(processes: Processes, command: Sequence[str], timeout: float) -> Ending | None:
    """None if it had to be killed."""
    with OutputTail() as output:
        child = await processes.start_command(command, output.sink)
    try:
        await asyncio.wait([child.exit_code], timeout=timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    return Ending(child.exit_code.result(), output.text()) if child.exit_code.done() else None
