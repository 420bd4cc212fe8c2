"""The ways a launcher ends, each with its exit code."""

import enum


class ExitCode(enum.IntEnum):
    """A launcher that is told to stop exits with 128 plus the signal's number instead."""

    FINISHED = 0
    SCRIPT_FAILED = 1
    BAD_USAGE = 2
    GAVE_UP_WAITING = 3
    NODE_BROKEN = 4


class LauncherError(Exception):
    """An error whose message is all that the user needs to see."""

    exit_code: ExitCode


class UsageError(LauncherError):
    exit_code = ExitCode.BAD_USAGE


class GaveUpError(LauncherError):
    exit_code = ExitCode.GAVE_UP_WAITING


class BrokenNodeError(LauncherError):
    """This node cannot go on, through no fault of the script. The job may, without it."""

    exit_code = ExitCode.NODE_BROKEN
