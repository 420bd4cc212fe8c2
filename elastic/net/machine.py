"""Identifies this machine. It is apart from `address`, which pure code imports."""

import os
import socket
from pathlib import Path


def this_machine() -> str:
    """Returns an id that is the same for two processes exactly when they share a loopback."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()
