"""The ways in which a launcher ends, each with its exit code."""

import enum
import logging
import os
import signal
import sys
from collections.abc import Callable

_log = logging.getLogger(__name__)

ERROR_PREFIX = "elastic-run: "
# A process that is told to stop exits with this plus the signal's number, as shells report it.
SIGNAL_EXIT_BASE = 128


class ExitCode(enum.IntEnum):
    """How a launcher ends, unless a signal tells it to stop."""

    FINISHED = 0
    SCRIPT_FAILED = 1
    BAD_USAGE = 2
    GAVE_UP_WAITING = 3
    NODE_BROKEN = 4


class LauncherError(Exception):
    """An error whose message is all that the user needs to see."""

    exit_code: ExitCode


class UsageError(LauncherError):
    """The command cannot work as it was given."""

    exit_code = ExitCode.BAD_USAGE


class GaveUpError(LauncherError):
    """The other nodes or the coordinator did not come in time."""

    exit_code = ExitCode.GAVE_UP_WAITING


class BrokenNodeError(LauncherError):
    """This node cannot go on, through no fault of the script. The job may, without it."""

    exit_code = ExitCode.NODE_BROKEN


class UnconfirmedFinishError(LauncherError):
    """The job has finished, and no coordinator has said so."""

    exit_code = ExitCode.FINISHED


def run_reporting_errors(run: Callable[[], int]) -> int:
    """Returns `run`'s exit code. An error becomes one line: a traceback would hide the script's."""
    try:
        return run()
    except KeyboardInterrupt:
        return SIGNAL_EXIT_BASE + signal.SIGINT
    except Exception as error:
        message, code = explain(error)
        print(ERROR_PREFIX + message, file=sys.stderr)
        return code


def explain(error: Exception) -> tuple[str, int]:
    """Returns the message and the exit code for an error. With `ELASTIC_DEBUG`, raises a bug."""
    if isinstance(error, LauncherError):
        return str(error), error.exit_code
    if os.environ.get("ELASTIC_DEBUG"):
        raise error
    _log.debug("the launcher broke", exc_info=error)
    message = (
        f"this node broke: {type(error).__name__}: {error}. If that names no cause that you can "
        "fix, it is a bug in elastic-run; ELASTIC_DEBUG=1 shows where."
    )
    return message, ExitCode.NODE_BROKEN


def shell_exit_code(code: int) -> int:
    """Converts a child's exit code, which is negative for a signal, to what a shell would give."""
    return code if code >= 0 else SIGNAL_EXIT_BASE - code
