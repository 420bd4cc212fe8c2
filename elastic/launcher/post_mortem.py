"""What can be learnt about a worker that has failed."""

import json
import re
import signal

LONGEST_TRACEBACK = 16_000
_LAST_LINES = 10
_TRACEBACK_START = re.compile(r"^(Traceback \(most recent call last\)|Fatal Python error)", re.M)
_TORCH_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.M)
_BROKEN_CONNECTION = re.compile(
    r"connection (closed|reset) by (remote )?peer|broken pipe|socket closed|DistNetworkError"
    r"|ncclRemoteError|remote process exited|connection was likely closed|connectFullMesh"
    r"|gloo.*(connection refused|timed out waiting)|collective operation timeout",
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
    """The last traceback that the worker printed, or else its last words."""
    if exit_code in (-signal.SIGKILL, -signal.SIGTERM):
        return ""
    text = _TORCH_PREFIX.sub("", stderr_tail.decode(errors="replace"))
    # Of a progress bar, only its last state.
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    starts = list(_TRACEBACK_START.finditer(text))
    if starts and (exit_code == 1 or starts[-1][0].startswith("Fatal")):
        start = starts[-1].start()
        if exit_code == -signal.SIGABRT:
            # The reason for an abort is printed before the stack.
            start = max(text.rfind("terminate called", 0, start), 0) or start
        return text[start:].partition("\nExtension modules:")[0].strip()
    return "\n".join(text.strip().split("\n")[-_LAST_LINES:])


def looks_secondary(traceback: str) -> bool:
    """Whether the error is that a peer went away. Source lines in the frames do not count."""
    messages = [line for line in traceback.split("\n") if not line.startswith("    ")]
    return bool(_BROKEN_CONNECTION.search("\n".join(messages)))
