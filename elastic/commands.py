"""Where the three commands begin, before they import anything that may be missing or too old."""

import importlib
import sys

from elastic import logs, versions
from elastic.command_parser import CommandParser

# The same for all three.
_BAD_USAGE = 2


def run() -> int:
    return _start("elastic-run", "elastic.launcher.cli")


def ckpt() -> int:
    return _start("elastic-ckpt", "elastic.checkpoint.cli.main")


def rendezvous() -> int:
    return _start("elastic-rendezvous", "elastic.rendezvous.daemon.cli")


def _start(command: str, module: str) -> int:
    # Ahead of the command's own parser, so that it answers on a broken installation too.
    early_parser = CommandParser(add_help=False)
    early_parser.add_version_flag()
    early_parser.parse_known_args([word for word in sys.argv[1:2] if word == "--version"])
    if problem := versions.dependency_problem():
        print(f"{command}: {problem}", file=sys.stderr)
        return _BAD_USAGE
    try:
        logs.configure()
    except logs.LogLevelError as error:
        print(f"{command}: {error}", file=sys.stderr)
        return _BAD_USAGE
    code: int = importlib.import_module(module).main()
    return code
