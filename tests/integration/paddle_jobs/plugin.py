"""Builds `host_device.cc`, a plug-in that gives Paddle four strict devices."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

from tests.support.cluster import DEADLINE

KIND = "host_dev"
LIBRARY = "libhost_device.so"
_PRODUCT = f"{Path(__file__).parents[3]}/elastic/"
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_size_t)


class Entry(NamedTuple):
    # `wait`, `query`, or a copy: `to_host`, `to_device` or `within`, perhaps after `blocking_`.
    kind: str
    size: int
    is_on_main_thread: bool
    # Our innermost calls. Empty if the script has asked for it itself.
    where: str


def build(folder):
    """The variables with which Paddle loads it."""
    (folder / LIBRARY).write_bytes(_library())
    return {"CUSTOM_DEVICE_ROOT": str(folder)}


@contextlib.contextmanager
def recording():
    """In a worker, yields a list that gets an `Entry` for each wait and each copy."""
    entries = []

    @_Listener
    def note(kind, size):
        frames = traceback.walk_stack(sys._getframe().f_back)
        stack = traceback.StackSummary.extract(frames, lookup_lines=False)[::-1]
        callers = [frame for frame in stack if "/site-packages/paddle/" not in frame.filename]
        calls = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in callers[:-6:-1]]
        is_ours = bool(callers) and callers[-1].filename.startswith(_PRODUCT)
        is_main = threading.current_thread() is threading.main_thread()
        # Polling until the device is done is a wait too.
        kind = b"wait" if any(frame.name == "poll_device" for frame in stack) else kind
        entries.append(Entry(kind.decode(), size, is_main, " < ".join(calls) * is_ours))

    library = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY))
    library.host_device_listen(note)
    try:
        yield entries
    finally:
        library.host_device_listen(None)


@functools.cache
def _library():
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    source = Path(__file__).with_name("host_device.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    flags += [f"-isystem{paddle}/include", f"-L{paddle}/libs", f"-Wl,-rpath,{paddle}/libs"]
    # Paddle unloads it at exit, when one of its threads may still be waiting.
    flags += ["-Wl,-z,nodelete"]
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "built")
        command = ["g++", *flags, source, "-lphi_core", "-o", built]
        subprocess.run(command, check=True, timeout=DEADLINE)
        return built.read_bytes()
