"""Builds `host_device.cc`, a plug-in that gives Paddle four devices whose memory is the host's."""

import functools
import importlib.util
import subprocess
import tempfile
from pathlib import Path

from tests.support.cluster import DEADLINE

KIND = "host_dev"


def build(folder):
    """The variables with which Paddle loads it."""
    (folder / "libhost_device.so").write_bytes(_library())
    return {"CUSTOM_DEVICE_ROOT": str(folder)}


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
