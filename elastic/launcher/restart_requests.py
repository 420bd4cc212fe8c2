"""Paddle's exit code for "start me again", which spends no restart unless it comes in a loop."""

import time

from elastic.launcher.config import Config

RESTART_ME = 101
MOST_IN_A_ROW = 10
# A generation that has run for this long has done some work.
_WORTHWHILE = 60.0


class RestartRequests:
    def __init__(self, config: Config) -> None:
        self._is_known = config.paddle is not None
        self._in_a_row = 0
        self._started = 0.0
        self._granted = False

    def workers_start(self) -> None:
        self._in_a_row = self._in_a_row + 1 if self._granted else 0
        self._started, self._granted = time.monotonic(), False

    def grants(self, exit_code: int) -> bool:
        if not self._is_known or exit_code != RESTART_ME:
            return False
        if time.monotonic() - self._started >= _WORTHWHILE:
            self._in_a_row = 0
        self._granted = True
        return self._in_a_row < MOST_IN_A_ROW
