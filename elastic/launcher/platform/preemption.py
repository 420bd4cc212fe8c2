"""Watching for the notice that a cloud gives before it takes a machine back."""

import asyncio
import contextlib
import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from datetime import datetime
from email.utils import parsedate_to_datetime

from elastic.formatting import printable, seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import BrokenNodeError
from elastic.launcher.process.spawn_server import STOP_SIGNALS
from elastic.launcher.process.spawner import ProcessSpawner, run_errand

_FILE_INTERVAL = 0.25
_COMMAND_INTERVAL = 1.0
# The shortest notices are of 30 s, and a command that hangs must not use them up.
_COMMAND_TIMEOUT = 10.0
_NO_NOTICE = 1
# By us or a scheduler, as a process or a shell tells it. A restart kills all below the keeper.
_STOPPED = {code for it in (*STOP_SIGNALS, signal.SIGKILL) for code in (-it, 128 + it)}
_LEAST_TIME = 2.0
_LONGEST_NOTICE = 4096

_SECONDS = re.compile(r"(\d{1,9}(?:\.\d+)?) ?s")
_CLOCK = r"\d\d:\d\d(:\d\d([.,]\d+)?)?"
_ZONE = r"(UTC|GMT|[+-]\d{4})"
_TIMES: dict[str, Callable[[str], datetime]] = {
    rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK} ?([+-]\d\d(:?\d\d)?|(Z|UTC|GMT)(?![+-]\d))": lambda text: (
        datetime.fromisoformat(re.sub(" ?(UTC|GMT)", "Z", text))
    ),
    # As in HTTP and `date -R`, and as plain `date -u` writes it.
    rf"\d\d? \w{{3}} \d{{4}} {_CLOCK} {_ZONE}": parsedate_to_datetime,
    rf"\w{{3}} +\d\d? {_CLOCK} {_ZONE} \d{{4}}": parsedate_to_datetime,
}


def time_left(notice: str, now: float) -> float:
    """Infinite if the notice does not say."""
    left = []
    # With a unit, since `echo 1 > FILE` is no deadline. Other lines may be a shell's warnings.
    for line in notice.splitlines():
        if match := _SECONDS.fullmatch(line.strip()):
            left.append(float(match[1]))
    for pattern, parse in _TIMES.items():
        for match in re.finditer(pattern, notice):
            with contextlib.suppress(ValueError):
                # One that has passed says when the notice was written, as from `date > FILE`.
                if (ahead := parse(match[0]).timestamp() - now) > 0:
                    left.append(ahead)
    return max(min(left, default=math.inf), _LEAST_TIME)


class PreemptionWatcher:
    def __init__(
        self,
        config: LaunchConfig,
        processes: ProcessSpawner,
        say: Callable[[str], None],
        on_notice: Callable[[str, float], None],
    ) -> None:
        """`on_notice` takes where the notice came from, and the seconds that it leaves."""
        self._config = config
        self._processes = processes
        self._say = say
        self._on_notice = on_notice
        self._loop = asyncio.get_running_loop()
        self._has_warned = False

    async def run(self) -> None:
        ended = threading.Event()
        if path := self._config.flags.notice_file:
            # On a thread that nobody waits for, since a network filesystem may hang.
            threading.Thread(target=self._watch_file, args=(path, ended), daemon=True).start()
        try:
            if self._config.flags.notice_command:
                await self._watch_command()
            await asyncio.Event().wait()
        finally:
            ended.set()

    def _watch_file(self, path: str, ended: threading.Event) -> None:
        while not os.path.exists(path):
            if ended.wait(_FILE_INTERVAL):
                return
        # A shell makes the file first, and writes to it afterwards.
        text = _read(path)
        if not text:
            if ended.wait(_FILE_INTERVAL):
                return
            text = _read(path)
        with contextlib.suppress(RuntimeError):
            source = f"a notice in {printable(path)}"
            left = time_left(text, time.time())
            self._loop.call_soon_threadsafe(self._on_notice, source, left)

    async def _watch_command(self) -> None:
        while True:
            try:
                command = self._config.flags.notice_command
                ending = await run_errand(self._processes, command, _COMMAND_TIMEOUT)
            except BrokenNodeError:
                self._warn("could not be started")
            else:
                if ending is None:
                    self._warn(f"did not end in {seconds(_COMMAND_TIMEOUT)}")
                elif ending.code == 0:
                    left = time_left(ending.output.strip()[-_LONGEST_NOTICE:], time.time())
                    return self._on_notice("a notice from --notice-command", left)
                elif ending.code != _NO_NOTICE and ending.code not in _STOPPED:
                    self._warn(ending.summary())
            await asyncio.sleep(_COMMAND_INTERVAL)

    def _warn(self, trouble: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._say(
                f"--notice-command {trouble}, so a notice may be missed. It should exit with 0 "
                f"if there is one, and with {_NO_NOTICE} if there is none"
            )


def _read(path: str) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return (file.read(_LONGEST_NOTICE) or b"").decode("utf-8-sig", "replace")
    except OSError:
        return ""
