"""Defines how a node finds its coordinator, and finds it among the daemon's replicas.

The other resolvers can also host a coordinator, and are in `embedded/` and `etcd/`.
"""

import abc
import asyncio
import math
import time

from elastic.net import probe
from elastic.net.address import DaemonEndpoint
from elastic.net.probe import Route, UnreachableError

UNPROTECTED_WARNING = (
    "the coordinator listens on {} with no token, so anyone who can reach it can join or stop "
    "the job; leave out --insecure to close it"
)

# A node that loses the leader has one heartbeat timeout to find the next.
_REPLICA_CONNECT_TIMEOUT = 1.0
# A frozen replica still accepts connections, and each try costs a heartbeat timeout.
_SILENT_REPLICA_PENALTY = 10.0


class RefusedError(Exception):
    """Waiting will not help. The message says what will."""


class HostingError(Exception):
    """The coordinator that this node is to host fails as it starts."""


class EndpointTakenError(UnreachableError):
    """Another program holds the endpoint on this machine."""


class Resolver(abc.ABC):
    """Finds a job's coordinator. Subclasses give `find`, and whichever of the rest they need."""

    def __init__(self, endpoint: object) -> None:
        self.description = str(endpoint)
        # Where the coordinator is now, as an operator would give it.
        self.location = self.description
        # As in `NodeInfo`.
        self.peer_port = 0

    @abc.abstractmethod
    async def find(self) -> Route:
        """Returns a route to try. Raises `UnreachableError`, `RefusedError` or `HostingError`."""

    async def wait_until_replaced(self) -> None:
        """Returns if the coordinator that was last found is known to have a successor."""
        await asyncio.Event().wait()

    def on_connected(self, by_daemon: bool) -> None:  # noqa: B027
        """Is told that what was last found has sent a directive, which the participant has."""

    def on_failure(self, silent: bool) -> None:  # noqa: B027
        """Is told that what was last found did not answer as a coordinator, or no longer does."""

    def outlives_rejection(self, reason: str) -> bool:
        """Is told that the coordinator turns this node away. Returns whether another may not."""
        return False

    async def prepare_for_generation(self) -> None:  # noqa: B027
        """Returns once this node may acknowledge a proposal."""

    async def close(self) -> None:  # noqa: B027
        """Stops the coordinator that this node hosts, if it hosts one."""


class DaemonResolver(Resolver):
    """Tries the daemon's replicas, of which one leads. The one that failed last is tried last."""

    def __init__(self, endpoint: DaemonEndpoint) -> None:
        super().__init__(endpoint)
        self._retry_at = dict.fromkeys(endpoint.addresses, -math.inf)
        self._current = endpoint.addresses[0]

    async def find(self) -> Route:
        errors = []
        timeout = _REPLICA_CONNECT_TIMEOUT if len(self._retry_at) > 1 else probe.CONNECT_TIMEOUT
        for address in sorted(self._retry_at, key=self._retry_at.__getitem__):
            self._current = address
            try:
                return await probe.reach(*address, timeout=timeout)
            except UnreachableError as error:
                self.on_failure(silent=not isinstance(error, probe.PortClosedError))
                errors.append(error)
        raise errors[0]

    def on_failure(self, silent: bool) -> None:
        penalty = _SILENT_REPLICA_PENALTY if silent else 0.0
        self._retry_at[self._current] = time.monotonic() + penalty
