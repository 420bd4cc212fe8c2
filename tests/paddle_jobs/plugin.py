"""Builds `host_device.cc`, a plug-in that gives Paddle four devices whose memory is the host's."""

import importlib.util
import subprocess
from pathlib import Path

from tests.cluster import DEADLINE

KIND = "host_dev"


def build(folder):
    """The variables with which Paddle loads it."""
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    source = Path(__file__).with_name("host_device.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    flags += [f"-isystem{paddle}/include", f"-L{paddle}/libs", f"-Wl,-rpath,{paddle}/libs"]
    command = ["g++", *flags, source, "-lphi_core", "-o", folder / "libhost_device.so"]
    subprocess.run(command, check=True, timeout=DEADLINE)
    return {"CUSTOM_DEVICE_ROOT": str(folder)}
