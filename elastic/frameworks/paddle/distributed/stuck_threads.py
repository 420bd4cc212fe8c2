"""Threads that are still inside a library when the program ends, which nothing can call back.

Python ends one that returns while it shuts down, and C++ answers that by aborting the process.
So such a thread is put to sleep instead, as Python does itself from 3.14 on.
"""

import atexit
import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator

# `std::set_terminate`
_SET_TERMINATE = "_ZSt13set_terminatePFvvE"
# In case it is the main thread that falls asleep.
_EXIT_TIMEOUT = 60

_in_library: list[threading.Thread] = []


@contextlib.contextmanager
def may_get_stuck() -> Iterator[None]:
    """Marks a call into a library, which may still be running when the program ends."""
    thread = threading.current_thread()
    _in_library.append(thread)
    try:
        yield
    finally:
        _in_library.remove(thread)


@atexit.register
def _sleep_instead_of_aborting() -> None:
    if any(thread.is_alive() for thread in list(_in_library)):
        ctypes.CDLL("libstdc++.so.6")[_SET_TERMINATE](ctypes.CDLL(None).pause)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_TIMEOUT)
