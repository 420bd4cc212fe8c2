"""How to reach an etcd cluster."""

from dataclasses import dataclass, field

from elastic.rendezvous.endpoint import host_and_port
from elastic.rendezvous.security import Tls

DEFAULT_PORT = 2379
DEFAULT_PREFIX = "/elastic"


@dataclass(frozen=True)
class EtcdSettings:
    endpoints: tuple[tuple[str, int], ...]
    prefix: str = DEFAULT_PREFIX
    tls: Tls | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return "etcd " + ",".join(host_and_port(*endpoint) for endpoint in self.endpoints)
