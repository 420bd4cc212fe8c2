"""Which machine this is."""

import os
import socket
from pathlib import Path


def this_machine() -> str:
    """The same for two processes exactly when they share a loopback."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()
