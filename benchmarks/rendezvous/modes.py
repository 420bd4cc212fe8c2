"""Sets up each kind of rendezvous, with its nodes waiting for the command to join."""

import functools
import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.rendezvous import elastic_nodes
from benchmarks.rendezvous.node_process import JOIN, NodeProcess
from benchmarks.support import services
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
_MAX_C10D_PROCESSES = 128


@dataclass(frozen=True)
class Cluster:
    """A running coordinator and its nodes."""

    coordinator_pid: int
    port: int
    # Those that have yet to join. The last holds one node, which will be killed.
    waiting: list[NodeProcess]
    # The node that hosts, if one does. It has joined.
    hosts: list[NodeProcess] = field(default_factory=list)
    etcd_port: int | None = None
    # If not, it could find a loss only by missing heartbeats, and is spared that wait.
    detects_losses: bool = True


def start_elastic(stack: ExitStack, mode: str, *, spec: JobSpec, deadline: float) -> Cluster:
    """Starts one of our modes. `stack` stops it."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="elastic-benchmark-")))
    etcd_port = None if mode == "sqlite" else stack.enter_context(services.etcd(folder, deadline))
    endpoint: elastic_nodes.Endpoint

    def start(shares: list[range]) -> list[NodeProcess]:
        main = functools.partial(elastic_nodes.run, endpoint, spec)
        started = [stack.enter_context(NodeProcess(main, share, "spawn")) for share in shares]
        _wait_until_ready(started, deadline)
        return started

    if etcd_port and mode == "elected":
        endpoint = EtcdSettings((("127.0.0.1", etcd_port),))
        hosts = start([range(1)])
        hosts[0].send(JOIN)
        hosts[0].receive(deadline)
        pid = hosts[0].pid
        sockets = psutil.Process(pid).net_connections("tcp")
        port = next(s.laddr.port for s in sockets if s.laddr and not s.raddr)
    else:
        hosts = []
        pid, port = stack.enter_context(services.daemon(folder, etcd_port, deadline))
        endpoint = DaemonEndpoint((("127.0.0.1", port),))
    cores = len(os.sched_getaffinity(0))
    waiting = start(_split(range(len(hosts), spec.max_nodes), cores))
    return Cluster(pid, port, waiting=waiting, hosts=hosts, etcd_port=etcd_port)


def start_c10d(stack: ExitStack, size: int, deadline: float) -> Cluster:
    """Starts torchrun's rendezvous. `stack` stops it."""
    # Late, since the other modes need no torch.
    from benchmarks.rendezvous import c10d_nodes

    (port,) = services.free_ports(1)
    serve = functools.partial(c10d_nodes.serve_store, port)
    store = stack.enter_context(NodeProcess(serve, range(0), "fork"))
    _wait_until_ready([store], deadline)
    main = functools.partial(c10d_nodes.run, port, size)
    shares = _split(range(size), _MAX_C10D_PROCESSES)
    waiting = [stack.enter_context(NodeProcess(main, share, "fork")) for share in shares]
    _wait_until_ready(waiting, deadline)
    return Cluster(store.pid, port, waiting=waiting, detects_losses=False)


def _split(numbers: range, processes: int) -> list[range]:
    """Shares the nodes among at most that many processes, and one more for the last node."""
    survivors = numbers[:-1]
    shares = [survivors[first::processes] for first in range(min(processes, len(survivors)))]
    return [*shares, numbers[-1:]]


def _wait_until_ready(processes: list[NodeProcess], deadline: float) -> None:
    for process in processes:
        process.receive(deadline)
