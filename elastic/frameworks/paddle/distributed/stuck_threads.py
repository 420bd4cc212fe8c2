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

_SET_TERMINATE = "_ZSt13set_terminatePFvvE"
# In case it is the main thread that falls asleep.
_EXIT_TIMEOUT = 60

_inside: list[threading.Thread] = []


@contextlib.contextmanager
def may_stick() -> Iterator[None]:
    _inside.append(thread := threading.current_thread())
    try:
        yield
    finally:
        _inside.remove(thread)


@atexit.register
def _let_sleep() -> None:
    if any(thread.is_alive() for thread in list(_inside)):
        ctypes.CDLL("libstdc++.so.6")[_SET_TERMINATE](ctypes.CDLL(None).pause)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_TIMEOUT)
