"""Works out why a worker has failed, from its exit code and what it wrote."""

import json
import re
import signal
import time

from elastic.launcher.config.node import LaunchConfig
from elastic.rendezvous.protocol.messages import NodeFault

LONGEST_TRACEBACK = 16_000
# Paddle's exit code for "start me again".
_RESTART_EXIT_CODE = 101
MOST_FREE_RESTARTS = 10
# A generation that has run for this long has done some work.
_USEFUL_SECONDS = 60.0
_LAST_LINES = 10

_TRACEBACK_START = re.compile(
    r"^((  \+ Exception Group )?Traceback \(most recent call last\)|Fatal Python error)", re.M
)
_CHAIN_LINK = re.compile(
    r"\n\n(The above exception was the direct cause of the following exception"
    r"|During handling of the above exception, another exception occurred):\n\n\Z"
)
# What is on a warm worker's stack below the script.
FORK_SERVER_FRAME = re.compile(
    r'^  File ".*/elastic/launcher/forkserver/(entry|server)\.py", .*\n?', re.M
)
_TORCH_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.M)
_STATE_LOST = "elastic.errors.StateLostError"
_NODE_FAULTS = {
    "elastic.errors.DeviceError": NodeFault.DEVICE,
    "elastic.errors.MismatchError": NodeFault.MISMATCH,
}
_LASTING_ERRORS = ("elastic.TrainingError", _STATE_LOST, *_NODE_FAULTS)
_TRAINING_ERROR = re.compile(rf"^({'|'.join(map(re.escape, _LASTING_ERRORS))}): ", re.M)
_DEVICE_WORD = re.compile(r"cuda|\bhip|[gx]pu|nccl|driver|device", re.IGNORECASE)
_BROKEN_CONNECTION = re.compile(
    r"connection (closed|reset) by (remote )?peer|broken pipe|socket closed|DistNetworkError"
    r"|ncclRemoteError|remote process exited|connection was likely closed|connectFullMesh"
    r"|gloo.*(connection refused|timed out waiting)|collective operation timeout|PeerLostError"
    r"|TCP (send|receive) error|TIMEOUT self_rank",
    re.IGNORECASE,
)


def recorded_traceback(error_file: str) -> str:
    """Returns the traceback that torch's `@record` wrote, or nothing if it wrote none."""
    try:
        with open(error_file, encoding="utf-8") as file:
            return str(json.load(file)["message"]["extraInfo"]["py_callstack"])
    # Most scripts write no such file, and one that was killed may have written half.
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def traceback_in(stderr_tail: bytes, exit_code: int) -> str:
    """Returns the last traceback that a worker printed, with its causes, or else its last lines."""
    if exit_code in (-signal.SIGKILL, -signal.SIGTERM):
        return ""
    text = _TORCH_PREFIX.sub("", stderr_tail.decode(errors="replace"))
    # Of a progress bar, only its last state.
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    raised = exit_code == 1
    training_error = _last_training_error(text)
    if raised and training_error:
        return text[training_error.start() :].strip()

    headers = list(_TRACEBACK_START.finditer(text))
    crashed = bool(headers) and headers[-1][0].startswith("Fatal")
    if not (headers and (raised or crashed)):
        return "\n".join(text.strip().split("\n")[-_LAST_LINES:])
    start = _start_of_chain(text, [header.start() for header in headers])
    if exit_code == -signal.SIGABRT:
        # The reason for an abort is printed before the stack.
        reason = text.rfind("terminate called", 0, start)
        if reason >= 0:
            start = reason
    stack = text[start:].partition("\nExtension modules:")[0]
    return FORK_SERVER_FRAME.sub("", stack).rstrip()


def training_error_in(text: str) -> str:
    """Returns the message of a `TrainingError`, if that is the last exception in the text."""
    error = _last_training_error(text)
    return text[error.end() :].strip() if error else ""


def is_state_lost(text: str) -> bool:
    """Whether the last exception in the text is a `StateLostError`."""
    error = _last_training_error(text)
    return error is not None and error[1] == _STATE_LOST


def node_fault_in(text: str) -> NodeFault | None:
    """Returns the fault that the last exception in the text stands for, if any."""
    error = _last_training_error(text)
    return _NODE_FAULTS.get(error[1]) if error else None


def looks_secondary(traceback: str) -> bool:
    """Whether the error is that a peer went away. Source lines in the frames do not count."""
    return bool(_BROKEN_CONNECTION.search(_messages_in(traceback)))


def may_be_about_device(traceback: str) -> bool:
    """Whether a broken device could explain the error. A full one is the script's doing."""
    messages = _messages_in(traceback)
    return bool(_DEVICE_WORD.search(messages)) and "OutOfMemoryError" not in messages


def _messages_in(traceback: str) -> str:
    lines = traceback.split("\n")
    return "\n".join(line for line in lines if not line.startswith(("    ", '  File "')))


def _last_training_error(text: str) -> re.Match[str] | None:
    errors = list(_TRAINING_ERROR.finditer(text))
    if errors and not _TRACEBACK_START.search(text, errors[-1].end()):
        return errors[-1]
    return None


def _start_of_chain(text: str, starts: list[int]) -> int:
    """Goes back from the last traceback to the first of its causes."""
    start = starts.pop()
    while link := _CHAIN_LINK.search(text, 0, start):
        # A cause that was never raised has no frames, only its one line.
        start = starts.pop() if starts else text.rfind("\n", 0, link.start()) + 1
    return start


class RestartRequests:
    """Lets Paddle's workers ask for a restart, which spends none unless they ask in a loop."""

    def __init__(self, config: LaunchConfig) -> None:
        self._may_be_paddle = config.paddle is not None
        self._in_a_row = 0
        self._started_at = 0.0
        self._was_requested = False

    def on_workers_start(self) -> None:
        self._in_a_row = self._in_a_row + 1 if self._was_requested else 0
        self._started_at = time.monotonic()
        self._was_requested = False

    def grant(self, exit_code: int) -> bool:
        """Notes a worker's exit, and returns whether it gets a free restart."""
        if not self._may_be_paddle or exit_code != _RESTART_EXIT_CODE:
            return False
        if time.monotonic() - self._started_at >= _USEFUL_SECONDS:
            self._in_a_row = 0
        self._was_requested = True
        return self._in_a_row < MOST_FREE_RESTARTS
