"""`elastic-run`. Imports are late, so that `--help` and a typo are answered at once."""

import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from elastic.launcher.config.command_line import parse_flags
from elastic.launcher.errors import ExitCode, LauncherError

if TYPE_CHECKING:
    from elastic.launcher.config.node import LaunchConfig

_PREFIX = "elastic-run: "


def main() -> int:
    def run() -> int:
        if os.getpid() == 1:
            from elastic.launcher.init import stay_behind_as_init

            stay_behind_as_init()
        flags = parse_flags(sys.argv[1:], os.environ)
        if flags.check:
            from elastic.launcher.preflight.cli import check

            return check(flags, os.environ)
        from elastic.launcher.config.node import read_config

        return launch(read_config(flags, os.environ))

    return guarded(run)


def guarded(run: Callable[[], int]) -> int:
    """The launcher's own traceback never shows: it would bury the script's."""
    try:
        return run()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        message, code = _explain(error)
        print(f"{_PREFIX}{message}", file=sys.stderr)
        return code


def launch(config: "LaunchConfig", relay: int | None = None, signal_file: int | None = None) -> int:
    import asyncio

    # If one of the three is closed, the next file that we open must not take its place.
    while (placeholder := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(placeholder, True)
    os.close(placeholder)
    # Workers get the environment as it was, from the config.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    return asyncio.run(_launch(config, relay, signal_file))


async def _launch(config: "LaunchConfig", relay: int | None, signal_file: int | None) -> int:
    import asyncio

    from elastic.launcher.output.console import Console
    from elastic.snapshot.server.writer_process import stall_limit

    agent = None
    console = Console(relay)
    if config.warning:
        console.say(config.warning)
    try:
        if config.flags.local_nodes and relay is None:
            from elastic.launcher.local_nodes import LocalNodes

            code = await LocalNodes(config, console).run()
        else:
            from elastic.launcher.agent import Agent

            agent = Agent(config, console, signal_file)
            code = await agent.run()
    except Exception as error:
        message, code = _explain(error)
        console.say(message, _PREFIX)
    # Someone may be reading in a pager. Ctrl-C must end that wait.
    if code <= 128:
        asyncio.get_running_loop().remove_signal_handler(signal.SIGINT)
        asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
    if code > 128 or (agent and agent.was_told_to_stop):
        await console.flush(patience=2.0, patience_with_files=2.0)
    else:
        limit = stall_limit(config.shutdown_timeout)
        await console.flush(patience=600.0, patience_with_files=limit)
    return int(code)


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, LauncherError):
        return str(error), error.exit_code
    if os.environ.get("ELASTIC_DEBUG"):
        raise error
    return (
        f"this node broke: {type(error).__name__}: {error}. If that names no cause that you can "
        "fix, it is a bug in elastic-run; ELASTIC_DEBUG=1 shows where."
    ), ExitCode.NODE_BROKEN
