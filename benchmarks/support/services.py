"""Runs the servers that nodes rendezvous at: etcd, the daemon, and torchft's lighthouse.

Each `deadline` is a time on the monotonic clock, by which the server must have started.
"""

import base64
import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.support.errors import RunFailedError
from benchmarks.support.paths import PROGRAMS, ROOT
from elastic.concurrency.backoff import wait_until
from elastic.net.security import TOKEN_VARIABLE

DAEMON = PROGRAMS / "elastic-rendezvous"
ETCD = shutil.which("etcd") or shutil.which("etcd", path=ROOT / ".venv" / "etcd" / "bin")
LIGHTHOUSE = shutil.which("torchft_lighthouse", path=PROGRAMS) or shutil.which("torchft_lighthouse")
NO_ETCD = "etcd is neither on PATH nor in .venv/etcd/bin. Run `make system-packages`."


def free_ports(count: int) -> list[int]:
    """Finds that many different ports that are free on loopback."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def etcd(folder: Path, deadline: float) -> Iterator[int]:
    """Runs one etcd member with stock settings, and yields its port."""
    port, peer_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    peer_url = f"http://127.0.0.1:{peer_port}"
    flags = {
        "data-dir": folder / "etcd",
        "listen-client-urls": url,
        "advertise-client-urls": url,
        "listen-peer-urls": peer_url,
        "initial-advertise-peer-urls": peer_url,
        "initial-cluster": f"default={peer_url}",
    }
    command = [str(ETCD), "--logger=zap", *(f"--{name}={value}" for name, value in flags.items())]
    with _server(command, folder / "etcd.log", ready="serving client traffic", deadline=deadline):
        yield port


def etcd_version() -> str:
    """Asks the etcd program for its version."""
    return subprocess.check_output([str(ETCD), "--version"], text=True).split()[2]


def etcd_revision(port: int) -> int:
    """Counts every transaction that has written, whoever made it."""
    return int(_etcd_range(port, "any")["header"]["revision"])


def elected_pid(port: int, job: str) -> int:
    """Returns the process id of the agent that etcd has as the job's host."""
    (entry,) = _etcd_range(port, f"/elastic/jobs/{job}/host")["kvs"]
    node_name = json.loads(base64.b64decode(entry["value"]))["name"]
    return int(node_name.rpartition("-")[2])


def _etcd_range(port: int, key: str) -> dict[str, Any]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    with contextlib.closing(connection):
        request = {"key": base64.b64encode(key.encode()).decode()}
        connection.request("POST", "/v3/kv/range", json.dumps(request))
        return dict(json.load(connection.getresponse()))


@contextlib.contextmanager
def daemon(folder: Path, etcd_port: int | None, deadline: float) -> Iterator[tuple[int, int]]:
    """Runs `elastic-rendezvous serve`, and yields its process id and port once it leads."""
    (port,) = free_ports(1)
    storage = f"--etcd=127.0.0.1:{etcd_port}" if etcd_port else f"--data-dir={folder}"
    command = [str(DAEMON), "serve", f"--listen=127.0.0.1:{port}", storage]
    ready = "leading" if etcd_port else "listening on"
    with _server(command, folder / "daemon.log", ready=ready, deadline=deadline) as pid:
        yield pid, port


@contextlib.contextmanager
def lighthouse(folder: Path, flags: Iterable[str], deadline: float) -> Iterator[int]:
    """Runs torchft's lighthouse, and yields its port."""
    (port,) = free_ports(1)
    command = [str(LIGHTHOUSE), f"--bind=127.0.0.1:{port}", *flags]
    log = folder / "lighthouse.log"
    with _server(command, log, ready="Lighthouse listening", deadline=deadline):
        yield port


@contextlib.contextmanager
def _server(command: list[str], log: Path, *, ready: str, deadline: float) -> Iterator[int]:
    """Runs a server, and yields its process id once its log has the text `ready`."""
    # etcd and the daemon take settings from the environment.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("ETCD_", "ELASTIC_"))}
    env[TOKEN_VARIABLE] = os.environ.get(TOKEN_VARIABLE, "")
    env["ETCD_UNSUPPORTED_ARCH"] = "arm64"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            timeout = deadline - time.monotonic()
            wait_until(lambda: ready in log.read_text() or process.poll() is not None, timeout)
            if ready not in log.read_text():
                print(log.read_text(), file=sys.stderr)
                raise RunFailedError(f"{Path(command[0]).name} did not start")
            yield process.pid
        finally:
            process.kill()
