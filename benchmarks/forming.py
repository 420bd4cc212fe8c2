"""One run: form a generation, hold it, kill a node, and form the next."""

import re
import subprocess
import time
from dataclasses import dataclass

import psutil
import services
from crowds import JOIN, LEAVE, REJOIN, wait_until_seated
from meetings import Meeting


@dataclass(frozen=True)
class Cost:
    seconds: float
    # The coordinator's.
    cpu_seconds: float
    bytes_sent: int
    etcd_writes: int | None


@dataclass
class Run:
    """Filled in as it goes, so that a miss keeps what came before it."""

    first: Cost | None = None
    steady: Cost | None = None
    second: Cost | None = None
    rss_before: int = 0
    rss: int = 0
    miss: str = ""


class _Meter:
    def __init__(self, meeting: Meeting) -> None:
        self._meeting = meeting
        self._revision = self._read_revision()
        self._sent = _bytes_sent(meeting.port)
        self._cpu = _cpu_seconds(meeting.coordinator_pid)
        self.started = time.monotonic()

    def cost(self, until: float) -> Cost:
        cpu = _cpu_seconds(self._meeting.coordinator_pid) - self._cpu
        peers = _bytes_sent(self._meeting.port)
        sent = sum(total - self._sent.get(peer, 0) for peer, total in peers.items())
        writes = self._read_revision() - self._revision if self._meeting.etcd_port else None
        return Cost(until - self.started, cpu, sent, writes)

    def _read_revision(self) -> int:
        return services.etcd_revision(port) if (port := self._meeting.etcd_port) else 0


def measure(run: Run, meeting: Meeting, size: int, hold: float, patience: float) -> None:
    """Raises `MissError`."""
    coordinator = psutil.Process(meeting.coordinator_pid)
    *survivors, victim = everyone = [*meeting.hosts, *meeting.crowds]
    run.rss_before = coordinator.memory_info().rss

    meter = _Meter(meeting)
    for crowd in meeting.crowds:
        crowd.tell(JOIN)
    run.first = meter.cost(wait_until_seated(everyone, size, meter.started + patience))

    # The nodes are still reporting that their workers have started.
    time.sleep(hold / 4)
    meter = _Meter(meeting)
    time.sleep(hold * 3 / 4)
    steady = meter.cost(time.monotonic())
    for crowd in everyone:
        crowd.check_quiet()
    run.steady = steady

    if not meeting.sees_losses:
        victim.tell(LEAVE)
        victim.hear(time.monotonic() + patience)
    meter = _Meter(meeting)
    victim.kill()
    if not meeting.sees_losses:
        for crowd in survivors:
            crowd.tell(REJOIN)
    run.second = meter.cost(wait_until_seated(survivors, size - 1, meter.started + patience))
    run.rss = coordinator.memory_info().rss


def _cpu_seconds(pid: int) -> float:
    """From the clock that clock_getcpuclockid(3) names, since /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def _bytes_sent(port: int) -> dict[str, int]:
    """The kernel's count of TCP payload from a port, for each peer that is connected."""
    command = ["ss", "-tinH", "state", "established", "sport", "=", f":{port}"]
    listing = subprocess.check_output(command, text=True)
    return {peer: int(n) for peer, n in re.findall(r"(\S+)\s*\n\s.*\bbytes_sent:(\d+)", listing)}
