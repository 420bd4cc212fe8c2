"""Keeping what a child process prints, so that its own error can be shown if it fails."""

import contextlib
import os
import select
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from elastic.launcher.endings import Ending

KEPT_BYTES = 256 << 10

_FULL_PIPE = 1 << 20


class OutputTail:
    """A pipe that never fills up, of which only the end is kept.

    Hand `sink` to the child inside a `with` block. The pipe closes once the child has let go of it.
    """

    def __init__(self) -> None:
        self._source, self.sink = os.pipe()
        os.set_blocking(self._source, False)
        self._kept = b""
        self._is_open = True
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, name="child output", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.sink)

    def text(self) -> str:
        """Up to what the child has written by now."""
        self._read()
        return self._kept.decode(errors="replace")

    def _follow(self) -> None:
        readable = select.poll()
        readable.register(self._source, select.POLLIN)
        while self._is_open:
            readable.poll()
            self._read()
        os.close(self._source)

    def _read(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._is_open:
                data = os.read(self._source, _FULL_PIPE)
                self._kept = (self._kept + data)[-KEPT_BYTES:]
                self._is_open = bool(data)


class ProbeResult(NamedTuple):
    stdout: str
    ending: Ending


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
    return ProbeResult(stdout.text(), Ending(code, stderr.text().strip() or stdout.text()))
