"""Starts the three commands, before anything that may be missing or too old is imported."""

import importlib
import sys

from elastic import logs, versions

# The same for all three.
_BAD_USAGE = 2


def run() -> int:
    """Runs `elastic-run`."""
    return _start("elastic-run", "elastic.launcher.cli")


def ckpt() -> int:
    """Runs `elastic-ckpt`."""
    return _start("elastic-ckpt", "elastic.checkpoint.cli.main")


def rendezvous() -> int:
    """Runs `elastic-rendezvous`."""
    return _start("elastic-rendezvous", "elastic.rendezvous.daemon.cli")


def _start(command: str, module: str) -> int:
    # Ahead of the command's own parser, so that it answers on a broken installation too.
    if sys.argv[1:2] == ["--version"]:
        print(versions.version_text())
        return 0
    problem = versions.dependency_problem()
    if problem:
        print(f"{command}: {problem}", file=sys.stderr)
        return _BAD_USAGE
    try:
        logs.configure()
    except logs.LogLevelError as error:
        print(f"{command}: {error}", file=sys.stderr)
        return _BAD_USAGE
    code: int = importlib.import_module(module).main()
    return code
