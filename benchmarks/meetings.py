"""Each way to hold a rendezvous, set up so that its nodes wait for the word to join."""

import functools
import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import elastic_nodes
import psutil
import services
from crowds import JOIN, Crowd, split

from elastic.net.address import DaemonEndpoint
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import JobSpec

MODES = {
    "sqlite": "`elastic-rendezvous serve --data-dir`",
    "etcd": "`elastic-rendezvous serve --etcd`, with one etcd member",
    "elected": "`elastic-run --rdzv-backend etcd`, with one etcd member; the first node hosts",
    "c10d": "torchrun's `DynamicRendezvousHandler` on `C10dRendezvousBackend`",
}
# Threads that share an interpreter lock lose more of its compare-and-set races.
_MOST_C10D_PROCESSES = 128


@dataclass(frozen=True)
class Meeting:
    coordinator_pid: int
    port: int
    etcd_port: int | None
    # Those that have yet to join. The last is one node, which will be killed.
    crowds: list[Crowd]
    # The node that hosts, if one does. It has joined.
    hosts: list[Crowd]
    # If not, it could find a loss only by missing heartbeats, and is spared that wait.
    sees_losses: bool = True


def of_elastic(stack: ExitStack, mode: str, spec: JobSpec, deadline: float) -> Meeting:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="elastic-benchmark-")))
    etcd_port = None if mode == "sqlite" else stack.enter_context(services.etcd(folder, deadline))
    endpoint: elastic_nodes.Endpoint

    def start(shares: list[range]) -> list[Crowd]:
        life = functools.partial(elastic_nodes.live, endpoint, spec)
        return _ready([stack.enter_context(Crowd(life, s, "spawn")) for s in shares], deadline)

    if etcd_port and mode == "elected":
        endpoint = EtcdSettings((("127.0.0.1", etcd_port),))
        (host,) = hosts = start([range(1)])
        host.tell(JOIN)
        host.hear(deadline)
        sockets = psutil.Process(host.pid).net_connections("tcp")
        pid = host.pid
        port = next(s.laddr.port for s in sockets if s.laddr and not s.raddr)
    else:
        hosts = []
        pid, port = stack.enter_context(services.daemon(folder, etcd_port, deadline))
        endpoint = DaemonEndpoint((("127.0.0.1", port),))
    numbers = range(len(hosts), spec.max_nodes)
    shares = [*split(numbers[:-1], len(os.sched_getaffinity(0))), numbers[-1:]]
    return Meeting(pid, port, etcd_port, start(shares), hosts)


def of_c10d(stack: ExitStack, size: int, deadline: float) -> Meeting:
    # Late, since the other modes need no torch.
    import c10d_nodes

    (port,) = services.free_ports(1)
    store = Crowd(functools.partial(c10d_nodes.serve_store, port), range(0), "fork")
    _ready([stack.enter_context(store)], deadline)
    life = functools.partial(c10d_nodes.live, port, size)
    shares = [*split(range(size - 1), _MOST_C10D_PROCESSES), range(size - 1, size)]
    crowds = [stack.enter_context(Crowd(life, share, "fork")) for share in shares]
    return Meeting(store.pid, port, None, _ready(crowds, deadline), [], sees_losses=False)


def _ready(crowds: list[Crowd], deadline: float) -> list[Crowd]:
    for crowd in crowds:
        crowd.hear(deadline)
    return crowds
