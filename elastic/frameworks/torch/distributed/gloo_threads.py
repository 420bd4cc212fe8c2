"""Lets gloo's threads finish with the last collective before Python shuts down.

Such a thread wakes the caller first, and then frees the call's tensors, for which it takes the GIL.
If Python has begun to shut down by then, it ends the thread, and C++ answers that by aborting the
process. Destroying the group joins them only if nothing else holds it, and DDP does.
"""

import logging
from pathlib import Path

from elastic.concurrency.backoff import wait_until

log = logging.getLogger(__name__)

_THREAD_NAME = b"(pt_gloo_runloop"
_TIMEOUT = 2.0
# A thread that waits for the GIL is asleep too, until the first look releases that.
_IDLE_LOOKS = 2


def wait_until_idle() -> None:
    """Returns once none of them is running, or waiting for a CPU or the GIL."""
    if not wait_until(lambda: not any(_is_any_runnable() for _ in range(_IDLE_LOOKS)), _TIMEOUT):
        log.debug("a thread of gloo's is still busy as the process exits")


def _is_any_runnable() -> bool:
    for status in Path("/proc/self/task").glob("*/stat"):
        try:
            name, _, fields = status.read_bytes().rpartition(b") ")
        except OSError:
            # The thread has ended.
            continue
        if name.endswith(_THREAD_NAME) and fields.startswith(b"R"):
            return True
    return False
