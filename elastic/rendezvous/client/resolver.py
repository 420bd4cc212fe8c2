"""How a node finds its coordinator, whoever hosts it."""

import asyncio
import math
import time

from elastic.net import probe
from elastic.net.address import DaemonEndpoint
from elastic.net.probe import Route, UnreachableError

UNPROTECTED = (
    "the coordinator listens on {} with no token, so anyone who can reach it can join or stop "
    "the job; set ELASTIC_TOKEN or --token-file on every node"
)


class RefusedError(Exception):
    """Waiting will not help. The message says what will."""


class HostingError(Exception):
    """The coordinator that this node is to host fails as it starts."""


class EndpointTakenError(UnreachableError):
    """Another program holds the endpoint on this machine."""


class Resolver:
    """Subclasses give `find`, and whichever of the rest they need."""

    def __init__(self, description: object) -> None:
        self.description = str(description)

    async def find(self) -> Route:
        """Raises `UnreachableError`, `RefusedError` or `HostingError`."""
        raise NotImplementedError

    async def replaced(self) -> None:
        """Returns if the coordinator that was last found is known to have a successor."""
        await asyncio.Event().wait()

    def on_connected(self, by_daemon: bool) -> None:
        """What was last found has answered."""

    def on_failure(self, silent: bool) -> None:
        """What was last found did not answer as a coordinator, or no longer does."""

    async def close(self) -> None:
        pass


class DaemonResolver(Resolver):
    """Replicas of the daemon, of which one leads."""

    # A node that loses the leader has one heartbeat timeout to find the next.
    _CONNECT_TIMEOUT = 1.0
    _SHUN_SILENT_FOR = 10.0

    def __init__(self, endpoint: DaemonEndpoint) -> None:
        super().__init__(endpoint)
        self._retry_at = dict.fromkeys(endpoint.addresses, -math.inf)
        self._current = endpoint.addresses[0]

    async def find(self) -> Route:
        errors = []
        timeout = self._CONNECT_TIMEOUT if len(self._retry_at) > 1 else probe.CONNECT_TIMEOUT
        for address in sorted(self._retry_at, key=self._retry_at.__getitem__):
            self._current = address
            try:
                return await probe.reach(*address, timeout=timeout)
            except UnreachableError as error:
                self.on_failure(silent=not isinstance(error, probe.PortClosedError))
                errors.append(error)
        raise errors[0]

    def on_failure(self, silent: bool) -> None:
        # A frozen replica still accepts connections, and each try costs a heartbeat timeout.
        self._retry_at[self._current] = time.monotonic() + self._SHUN_SILENT_FOR * silent
