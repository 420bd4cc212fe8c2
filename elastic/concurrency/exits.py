"""Keeps the end of what a child process prints, to say why it has failed."""

import contextlib
import os
import re
import select
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from elastic.concurrency.threads import start_thread
from elastic.formatting import describe_exit_code

# Of the end of a child's output.
KEPT_BYTES = 256 << 10
# The most that a pipe can hold.
_READ_BYTES = 1 << 20

_LONGEST_LINE = 300
_REPORTED_LINES = 30
# A library that aborts gives its reason just before the stack.
_LINES_BEFORE_CRASH = 3
_CRASH = "Fatal Python error"
_TRACEBACK = "Traceback (most recent call last)"
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)


class ProcessExit(NamedTuple):
    """How a child process ended, and the end of its output."""

    # Negative for a signal.
    code: int
    output: str

    def summary(self) -> str:
        """Returns one line, such as `exited with code 1 (KeyError: 'x', at train.py:3)`."""
        status = describe_exit_code(self.code)
        cause = _cause_in(self.output)
        return f"{status} ({cause})" if cause else status

    def report(self) -> str:
        """Returns how it ended, and then its traceback or its last lines."""
        before, crash, stack = self.output.partition(_CRASH)
        lines = before.strip().splitlines()[-_REPORTED_LINES:]
        if crash:
            stack = stack.partition("\nExtension modules:")[0].rstrip()
            lines = lines[-_LINES_BEFORE_CRASH:] + (crash + stack).splitlines()[:_REPORTED_LINES]
        indented = [f"  {line[:_LONGEST_LINE]}" for line in lines if line]
        return "\n".join([describe_exit_code(self.code), *indented])


def _cause_in(output: str) -> str:
    """Returns the last line of the output, with the innermost frame if there is a stack."""
    before, crash, stack = output.partition(_CRASH)
    cause = before.strip().rpartition("\n")[2].strip()[:_LONGEST_LINE]
    if crash:
        # This kind of stack has its innermost frame first.
        frames = _FRAME.findall(stack)[:1]
    elif _TRACEBACK in before:
        frames = _FRAME.findall(before)[-1:]
    else:
        frames = []
    places = [f"at {path}:{line}" for path, line in frames]
    return ", ".join(filter(None, [cause, *places]))


class OutputTail(contextlib.AbstractContextManager["OutputTail"]):
    """A pipe that never fills up, of which only the end is kept.

    Hand `sink` to the child inside a `with` block. The pipe closes once the child has let go of it.
    """

    def __init__(self) -> None:
        self._source, self.sink = os.pipe()
        os.set_blocking(self._source, False)
        self._kept = b""
        self._is_open = True
        self._lock = threading.Lock()
        start_thread(self._read_until_closed, name="child output")

    def __exit__(self, *_: object) -> None:
        os.close(self.sink)

    def text(self) -> str:
        """Returns the end of what the child has written so far."""
        self._read()
        return self._kept.decode(errors="replace")

    def _read_until_closed(self) -> None:
        readable = select.poll()
        readable.register(self._source, select.POLLIN)
        while self._is_open:
            readable.poll()
            self._read()
        os.close(self._source)

    def _read(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._is_open:
                data = os.read(self._source, _READ_BYTES)
                self._kept = (self._kept + data)[-KEPT_BYTES:]
                self._is_open = bool(data)


class ProbeResult(NamedTuple):
    """What a command printed, and how it ended."""

    stdout: str
    ending: ProcessExit


def run_probe(
    command: Sequence[str | os.PathLike[str]],
    timeout: float,
    environ: Mapping[str, str] | None = None,
) -> ProbeResult:
    """Runs a command that asks something of the machine, and may get stuck in a driver.

    Raises `OSError` if it cannot be run, and `subprocess.TimeoutExpired`.
    """
    with OutputTail() as stdout, OutputTail() as stderr:
        process = subprocess.Popen(
            command, env=environ, stdin=subprocess.DEVNULL, stdout=stdout.sink, stderr=stderr.sink
        )
    try:
        code = process.wait(timeout)
    finally:
        process.kill()
        # A process stuck in the driver outlives SIGKILL; subprocess.run would wait for ever.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=1)
    # Some, such as nvidia-smi, print their errors on stdout.
    return ProbeResult(stdout.text(), ProcessExit(code, stderr.text().strip() or stdout.text()))
