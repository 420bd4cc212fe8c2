"""Runs the agent, or the nodes of `--local-nodes`, on an event loop, and flushes their output.

Run as a module, it is one of the nodes of `--local-nodes`.
"""

import asyncio
import os
import signal
import sys

from elastic import logs
from elastic.launcher import local_nodes
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import ERROR_PREFIX, SIGNAL_EXIT_BASE, explain, run_reporting_errors
from elastic.launcher.local_nodes import LocalNodes, ParentLink
from elastic.launcher.output.console import Console

# How long the last output may wait for its reader: after a signal to stop, and otherwise.
_HURRIED_FLUSH_TIMEOUT = 2.0
_FLUSH_TIMEOUT = 600.0


def launch(config: LaunchConfig, parent: ParentLink | None = None) -> int:
    """Runs the launcher until it ends, and returns its exit code."""
    _occupy_standard_descriptors()
    # Workers get the environment as it was, from the config.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    return asyncio.run(_run(config, parent))


def _occupy_standard_descriptors() -> None:
    """If stdin, stdout or stderr is closed, the next file that we open must not take its place."""
    while True:
        placeholder = os.open(os.devnull, os.O_RDWR)
        if placeholder > 2:
            os.close(placeholder)
            return
        os.set_inheritable(placeholder, True)


async def _run(config: LaunchConfig, parent: ParentLink | None) -> int:
    # Late, like the agent below.
    from elastic.snapshot.server.writer_process import stall_limit

    console = Console(relay=parent.relay if parent else None)
    if config.warning:
        console.say(config.warning)
    agent = None
    try:
        if config.flags.local_nodes and parent is None:
            code = await LocalNodes(config, console).run()
        else:
            # Late, since it imports gRPC, which reads its verbosity then.
            from elastic.launcher.agent import Agent

            agent = Agent(config, console, parent)
            code = await agent.run()
    except Exception as error:
        message, code = explain(error)
        console.say(message, ERROR_PREFIX)

    ended_by_signal = code > SIGNAL_EXIT_BASE
    if not ended_by_signal:
        # Someone may be reading in a pager. Ctrl-C must end that wait.
        asyncio.get_running_loop().remove_signal_handler(signal.SIGINT)
        asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
    if ended_by_signal or (agent and agent.was_told_to_stop):
        await console.flush(_HURRIED_FLUSH_TIMEOUT, file_timeout=_HURRIED_FLUSH_TIMEOUT)
    else:
        await console.flush(_FLUSH_TIMEOUT, file_timeout=stall_limit(config.shutdown_timeout))
    return int(code)


def _run_local_node() -> int:
    logs.configure()
    config, parent = local_nodes.connect_to_parent(sys.argv[1:])
    return launch(config, parent)


if __name__ == "__main__":
    sys.exit(run_reporting_errors(_run_local_node))
