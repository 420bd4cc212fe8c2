"""Runs `elastic-run`. Imports are late, so that `--help` and a typo are answered at once."""

import os
import sys

from elastic.launcher.config.command_line import parse_flags
from elastic.launcher.errors import run_reporting_errors


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit code."""
    return run_reporting_errors(_run)


def _run() -> int:
    if os.getpid() == 1:
        from elastic.launcher.signals import fork_and_act_as_init

        fork_and_act_as_init()
    typed = parse_flags(sys.argv[1:], os.environ)
    if typed.check:
        from elastic.launcher.preflight.cli import check

        return check(typed, os.environ)
    from elastic.launcher.config.node import read_config
    from elastic.launcher.launch import launch

    return launch(read_config(typed, os.environ))
