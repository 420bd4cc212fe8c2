"""Runs one measurement: forms a generation, holds it, kills a node, and forms the next."""

import re
import subprocess
import time
from dataclasses import dataclass

import psutil

from benchmarks.rendezvous.modes import Cluster
from benchmarks.rendezvous.node_process import JOIN, LEAVE, REJOIN, wait_for_generation
from benchmarks.support import services


@dataclass(frozen=True)
class Cost:
    """The length of one period, and what the coordinator used in it."""

    seconds: float
    cpu_seconds: float
    bytes_sent: int
    etcd_writes: int | None


@dataclass
class Run:
    """One measurement. It is filled in as it goes, so that a failure keeps what came before."""

    first: Cost | None = None
    idle: Cost | None = None
    after_loss: Cost | None = None
    rss_growth: int = 0  # the coordinator's, in bytes
    failure: str = ""


class _Meter:
    """Counts what the coordinator uses from now on."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._revision = self._etcd_revision()
        self._sent = _bytes_sent(cluster.port)
        self._cpu = _cpu_seconds(cluster.coordinator_pid)
        self.started_at = time.monotonic()

    def cost(self, until: float) -> Cost:
        cpu = _cpu_seconds(self._cluster.coordinator_pid) - self._cpu
        by_peer = _bytes_sent(self._cluster.port)
        return Cost(
            seconds=until - self.started_at,
            cpu_seconds=cpu,
            bytes_sent=sum(total - self._sent.get(peer, 0) for peer, total in by_peer.items()),
            etcd_writes=self._etcd_revision() - self._revision if self._cluster.etcd_port else None,
        )

    def _etcd_revision(self) -> int:
        port = self._cluster.etcd_port
        return services.etcd_revision(port) if port else 0


def measure(run: Run, cluster: Cluster, *, size: int, hold: float, timeout: float) -> None:
    """Fills in `run`, or raises `RunFailedError`. The first generation stands for `hold` s."""
    coordinator = psutil.Process(cluster.coordinator_pid)
    everyone = [*cluster.hosts, *cluster.waiting]
    *survivors, victim = everyone
    rss_before = coordinator.memory_info().rss

    meter = _Meter(cluster)
    for process in cluster.waiting:
        process.send(JOIN)
    formed_at = wait_for_generation(everyone, size, meter.started_at + timeout)
    run.first = meter.cost(formed_at)

    # The nodes are still reporting that their workers have started.
    time.sleep(hold / 4)
    meter = _Meter(cluster)
    time.sleep(hold * 3 / 4)
    idle = meter.cost(time.monotonic())
    for process in everyone:
        process.check_quiet()
    run.idle = idle

    if not cluster.detects_losses:
        victim.send(LEAVE)
        victim.receive(time.monotonic() + timeout)
    meter = _Meter(cluster)
    victim.kill()
    if not cluster.detects_losses:
        for process in survivors:
            process.send(REJOIN)
    formed_at = wait_for_generation(survivors, size - 1, meter.started_at + timeout)
    run.after_loss = meter.cost(formed_at)
    run.rss_growth = coordinator.memory_info().rss - rss_before


def _cpu_seconds(pid: int) -> float:
    """Reads the clock that clock_getcpuclockid(3) names, since /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def _bytes_sent(port: int) -> dict[str, int]:
    """Reads the kernel's count of TCP payload from a port, for each peer that is connected."""
    command = ["ss", "-tinH", "state", "established", "sport", "=", f":{port}"]
    listing = subprocess.check_output(command, text=True)
    return {peer: int(n) for peer, n in re.findall(r"(\S+)\s*\n\s.*\bbytes_sent:(\d+)", listing)}
