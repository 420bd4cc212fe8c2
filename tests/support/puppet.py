"""A worker that reports to the test, and then runs each line of Python that the test sends."""

import json
import os
import signal  # noqa: F401
import socket
import subprocess  # noqa: F401
import sys

test = socket.socket(socket.AF_UNIX)
test.connect(os.environ["PUPPET_MASTER"])


def report(value):
    test.sendall(json.dumps(value).encode() + b"\n")


report({"pid": os.getpid(), "argv": sys.argv, "environment": dict(os.environ)})
for line in test.makefile():
    exec(json.loads(line))
