"""What can be learnt about a worker that has failed."""

import json
import re
import signal
import time

from elastic.launcher.config.node import LaunchConfig

# MERGED
# Paddle's exit code for "start me again", which spends no restart unless it comes in a loop.


RESTART_ME = 101
MOST_IN_A_ROW = 10
# A generation that has run for this long has done some work.
_WORTHWHILE = 60.0


class RestartRequests:
    def __init__(self, config: LaunchConfig) -> None:
        self._is_known = config.paddle is not None
        self._in_a_row = 0
        self._started = 0.0
        self._granted = False

    def workers_start(self) -> None:
        self._in_a_row = self._in_a_row + 1 if self._granted else 0
        self._started = time.monotonic()
        self._granted = False

    def grants(self, exit_code: int) -> bool:
        if not self._is_known or exit_code != RESTART_ME:
            return False
        if time.monotonic() - self._started >= _WORTHWHILE:
            self._in_a_row = 0
        self._granted = True
        return self._in_a_row < MOST_IN_A_ROW


LONGEST_TRACEBACK = 16_000
_LAST_LINES = 10
_TRACEBACK_START = re.compile(
    r"^((  \+ Exception Group )?Traceback \(most recent call last\)|Fatal Python error)", re.M
)
_CHAIN_LINK = re.compile(
    r"\n\n(The above exception was the direct cause of the following exception"
    r"|During handling of the above exception, another exception occurred):\n\n\Z"
)
# What is on a warm worker's stack below the script.
_OUR_FRAME = re.compile(r'^  File ".*/elastic/launcher/forkserver/(entry|server)\.py", .*\n?', re.M)
_TORCH_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.M)
_STATE_LOST = "elastic.errors.StateLostError"
_TRAINING_ERROR = re.compile(rf"^(elastic\.TrainingError|{re.escape(_STATE_LOST)}): ", re.M)
_BROKEN_CONNECTION = re.compile(
    r"connection (closed|reset) by (remote )?peer|broken pipe|socket closed|DistNetworkError"
    r"|ncclRemoteError|remote process exited|connection was likely closed|connectFullMesh"
    r"|gloo.*(connection refused|timed out waiting)|collective operation timeout|PeerLostError"
    r"|TCP (send|receive) error|TIMEOUT self_rank",
    re.IGNORECASE,
)


def recorded_traceback(error_file: str) -> str:
    """What torch's `@record` wrote."""
    try:
        with open(error_file, encoding="utf-8") as file:
            return str(json.load(file)["message"]["extraInfo"]["py_callstack"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def traceback_in(stderr_tail: bytes, exit_code: int) -> str:
    """The last traceback that the worker printed, with its causes, or else its last words."""
    if exit_code in (-signal.SIGKILL, -signal.SIGTERM):
        return ""
    text = _TORCH_PREFIX.sub("", stderr_tail.decode(errors="replace"))
    # Of a progress bar, only its last state.
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    if exit_code == 1 and (error := _last_training_error(text)):
        return text[error.start() :].strip()
    starts = list(_TRACEBACK_START.finditer(text))
    if starts and (exit_code == 1 or starts[-1][0].startswith("Fatal")):
        start = _start_of_chain(text, [match.start() for match in starts])
        if exit_code == -signal.SIGABRT:
            # The reason for an abort is printed before the stack.
            start = max(text.rfind("terminate called", 0, start), 0) or start
        stack = text[start:].partition("\nExtension modules:")[0]
        return _OUR_FRAME.sub("", stack).rstrip()
    return "\n".join(text.strip().split("\n")[-_LAST_LINES:])


def training_error_in(text: str) -> str:
    """Its message, if that is the last exception."""
    error = _last_training_error(text)
    return text[error.end() :].strip() if error else ""


def tells_of_lost_state(text: str) -> bool:
    error = _last_training_error(text)
    return error is not None and error[1] == _STATE_LOST


def _last_training_error(text: str) -> re.Match[str] | None:
    errors = list(_TRAINING_ERROR.finditer(text))
    if errors and not _TRACEBACK_START.search(text, errors[-1].end()):
        return errors[-1]
    return None


def _start_of_chain(text: str, starts: list[int]) -> int:
    start = starts.pop()
    while link := _CHAIN_LINK.search(text, 0, start):
        # A cause that was never raised has no frames, only its one line.
        start = starts.pop() if starts else text.rfind("\n", 0, link.start()) + 1
    return start


def looks_secondary(traceback: str) -> bool:
    """Whether the error is that a peer went away. Source lines in the frames do not count."""
    messages = [line for line in traceback.split("\n") if not line.startswith("    ")]
    return bool(_BROKEN_CONNECTION.search("\n".join(messages)))
