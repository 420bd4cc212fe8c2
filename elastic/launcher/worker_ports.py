"""The ports that this node sets aside for one generation's workers."""

import contextlib
import socket

from elastic.launcher.errors import BrokenNodeError

_ATTEMPTS = 200


class WorkerPorts:
    def __init__(self, count: int) -> None:
        self._count = count
        self._held = contextlib.ExitStack()

    def renew(self) -> int:
        """The first of a run of ports. The last run is held until then, so that this is another."""
        why = ""
        for _ in range(_ATTEMPTS):
            with contextlib.ExitStack() as held:
                try:
                    first = _reserve(0, held)
                    for port in range(first + 1, first + self._count):
                        _reserve(port, held)
                except (OSError, OverflowError) as error:
                    why = str(error)
                    continue
                self.close()
                self._held = held.pop_all()
                return first
        raise BrokenNodeError(
            f"found no {self._count} free ports in a row for Paddle's workers ({why}). "
            "Check the limit on open files, and net.ipv4.ip_local_port_range."
        )

    def close(self) -> None:
        self._held.close()


def _reserve(port: int, held: contextlib.ExitStack) -> int:
    """It never listens. Only a server that asks to share the port, as Paddle's do, can have it."""
    reservation = held.enter_context(socket.socket())
    reservation.bind(("", port))
    # After the bind, or another node of this machine could reserve it too.
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        reservation.setsockopt(socket.SOL_SOCKET, option, 1)
    return int(reservation.getsockname()[1])
