"""A worker-to-be that imports, ahead of its generation, what no fork server can hold.

Importing a build of Paddle for an accelerator chooses a device and wakes its driver, and neither
survives a fork. But a local rank's device never changes, so each can have a process waiting.
"""

import os
import signal
import socket
from typing import Any

from elastic.launcher.forkserver.preload import Preloader
from elastic.launcher.process import spawn_server


def needs_standby(module: str, objection: str) -> bool:
    holds_driver = module.startswith("paddle") and objection.startswith(
        ("keeps", "starts a thread")
    )
    return holds_driver or objection.startswith("reads FLAGS_selected_")


def stand_by(
    request: spawn_server.Message,
    fds: list[int],
    imports: list[dict[str, Any]],
    preloader: Preloader,
) -> tuple[spawn_server.Message, int]:
    """Returns a worker's request and its channel for notes, with its streams in place."""
    channel_fd, import_errors = fds
    os.environ.update(request["variables"])
    preloader.become_standby(request["variables"], import_errors)
    with socket.socket(fileno=channel_fd) as channel:
        for done, planned in enumerate(imports[: request["imports"]]):
            if (objection := preloader.import_here(planned)) is not None:
                spawn_server.send(channel, {"done": done, "objection": objection})
                os._exit(0)
        spawn_server.send(channel, {"done": request["imports"]})
        if (received := spawn_server.receive(channel)) is None:
            os._exit(0)
    request, (out, err, notes) = received
    for fd, target in ((out, 1), (err, 2)):
        os.dup2(fd, target)
        os.close(fd)
    # They were meant for an earlier generation.
    while signal.sigtimedwait(spawn_server.STOP_SIGNALS, 0):
        pass
    return request, notes
