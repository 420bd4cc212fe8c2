"""Watches for the notice that a cloud gives before it takes a machine back."""

import asyncio
import logging
import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from datetime import datetime
from email.utils import parsedate_to_datetime

from elastic.concurrency.threads import off_loop
from elastic.formatting import printable, seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import BrokenNodeError, shell_exit_code
from elastic.launcher.process.spawn_server import STOP_SIGNALS
from elastic.launcher.process.spawner import ProcessSpawner

_log = logging.getLogger(__name__)

_FILE_INTERVAL = 0.25
_COMMAND_INTERVAL = 1.0
# The shortest notices are of 30 s, and a command that hangs must not use them up.
_COMMAND_TIMEOUT = 10.0
_NO_NOTICE = 1
# Of a command that we or a scheduler have stopped. A restart kills all below the reaper.
_STOPPED_EXIT_CODES = {shell_exit_code(-number) for number in (*STOP_SIGNALS, signal.SIGKILL)}
_LEAST_TIME_LEFT = 2.0
_LONGEST_NOTICE = 4096


def _parse_iso_time(text: str) -> datetime:
    return datetime.fromisoformat(re.sub(" ?(UTC|GMT)", "Z", text))


_SECONDS = re.compile(r"(\d{1,9}(?:\.\d+)?) ?s")
_CLOCK = r"\d\d:\d\d(:\d\d([.,]\d+)?)?"
_ISO_ZONE = r"([+-]\d\d(:?\d\d)?|(Z|UTC|GMT)(?![+-]\d))"
_ZONE = r"(UTC|GMT|[+-]\d{4})"
_TIME_FORMATS: dict[str, Callable[[str], datetime]] = {
    rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK} ?{_ISO_ZONE}": _parse_iso_time,
    # As in HTTP and `date -R`, and as plain `date -u` writes it.
    rf"\d\d? \w{{3}} \d{{4}} {_CLOCK} {_ZONE}": parsedate_to_datetime,
    rf"\w{{3}} +\d\d? {_CLOCK} {_ZONE} \d{{4}}": parsedate_to_datetime,
}


def time_left(notice: str, now: float) -> float:
    """Returns the seconds that a notice leaves, or infinity if it does not say."""
    candidates = []
    # With a unit, since `echo 1 > FILE` is no deadline. Other lines may be a shell's warnings.
    for line in notice.splitlines():
        match = _SECONDS.fullmatch(line.strip())
        if match:
            candidates.append(float(match[1]))
    for pattern, parse in _TIME_FORMATS.items():
        for match in re.finditer(pattern, notice):
            try:
                ahead = parse(match[0]).timestamp() - now
            except ValueError:
                _log.debug("%r in a notice is not a time", match[0])
                continue
            # One that has passed says when the notice was written, as from `date > FILE`.
            if ahead > 0:
                candidates.append(ahead)
    return max(min(candidates, default=math.inf), _LEAST_TIME_LEFT)


class PreemptionWatcher:
    """Polls `--notice-file` and `--notice-command`."""

    def __init__(
        self,
        config: LaunchConfig,
        spawner: ProcessSpawner,
        *,
        say: Callable[[str], None],
        on_notice: Callable[[str, float], None],
    ) -> None:
        """`on_notice` takes where the notice came from, and the seconds that it leaves."""
        self._path = config.flags.notice_file
        self._command = config.flags.notice_command
        self._spawner = spawner
        self._say = say
        self._on_notice = on_notice
        self._has_warned = False

    async def run(self) -> None:
        """Returns once each of the two that was given has had a notice."""
        await asyncio.gather(self._watch_file(), self._watch_command())

    async def _watch_file(self) -> None:
        if not self._path:
            return
        cancelled = threading.Event()
        try:
            # On a thread that nobody joins, since a network filesystem may hang.
            notice = await off_loop(_wait_for_file, self._path, cancelled)
        finally:
            cancelled.set()
        self._on_notice(f"a notice in {printable(self._path)}", time_left(notice, time.time()))

    async def _watch_command(self) -> None:
        if not self._command:
            return
        while True:
            notice = await self._run_command()
            if notice is not None:
                self._on_notice("a notice from --notice-command", time_left(notice, time.time()))
                return
            await asyncio.sleep(_COMMAND_INTERVAL)

    async def _run_command(self) -> str | None:
        """Returns the text of the notice, if there is one."""
        try:
            ending = await self._spawner.run_command(self._command, _COMMAND_TIMEOUT)
        except BrokenNodeError:
            self._warn("could not be started")
            return None
        if ending is None:
            self._warn(f"did not end in {seconds(_COMMAND_TIMEOUT)}")
        elif ending.code == 0:
            return ending.output.strip()[-_LONGEST_NOTICE:]
        elif ending.code != _NO_NOTICE and shell_exit_code(ending.code) not in _STOPPED_EXIT_CODES:
            self._warn(ending.summary())
        return None

    def _warn(self, problem: str) -> None:
        _log.debug("--notice-command %s", problem)
        if not self._has_warned:
            self._has_warned = True
            self._say(
                f"--notice-command {problem}, so a notice may be missed. It should exit with 0 "
                f"if there is one, and with {_NO_NOTICE} if there is none"
            )


def _wait_for_file(path: str, cancelled: threading.Event) -> str:
    """Returns the file's text once it exists."""
    while not os.path.exists(path):
        cancelled.wait(_FILE_INTERVAL)
        if cancelled.is_set():
            return ""
    text = _read_notice(path)
    if text:
        return text
    # A shell makes the file first, and writes to it afterwards.
    cancelled.wait(_FILE_INTERVAL)
    return _read_notice(path)


def _read_notice(path: str) -> str:
    try:
        # Without blocking, since it may be a named pipe.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return (file.read(_LONGEST_NOTICE) or b"").decode("utf-8-sig", "replace")
    except OSError as error:
        _log.debug("cannot read the notice in %s: %s", path, error)
        return ""
