"""Identifies this machine. It is apart from `address`, which pure code imports."""

import os
import socket
from pathlib import Path


def this_host() -> str:
    """Returns an id that is the same for all that runs on one kernel, in any container."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def this_machine() -> str:
    """Returns an id that is the same for two processes exactly when they share a loopback."""
    try:
        return f"{this_host()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()
