"""The servers that nodes meet at: etcd, the daemon, and torchft's lighthouse."""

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

from crowds import MissError

DAEMON = Path(sys.executable).with_name("elastic-rendezvous")
_UNPACKED = Path(__file__).parent.parent / ".venv" / "etcd" / "bin"
ETCD = shutil.which("etcd") or shutil.which("etcd", path=_UNPACKED)
LIGHTHOUSE = shutil.which("torchft_lighthouse", path=DAEMON.parent) or shutil.which(
    "torchft_lighthouse"
)
NO_ETCD = "etcd is neither on PATH nor in .venv/etcd/bin. Run `make system-packages`."


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def etcd(folder: Path, deadline: float) -> Iterator[int]:
    """One member with stock settings. Yields its port."""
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
    with _running(command, folder / "etcd.log", "serving client traffic", deadline):
        yield port


def etcd_revision(port: int) -> int:
    """Counts every transaction that has written, whoever made it."""
    return int(_read(port, "any")["header"]["revision"])


def elected_pid(port: int, job: str) -> int:
    (entry,) = _read(port, f"/elastic/jobs/{job}/host")["kvs"]
    return int(json.loads(base64.b64decode(entry["value"]))["name"].rpartition("-")[2])


def _read(port: int, key: str) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    with contextlib.closing(connection):
        request = {"key": base64.b64encode(key.encode()).decode()}
        connection.request("POST", "/v3/kv/range", json.dumps(request))
        return json.load(connection.getresponse())


def etcd_version() -> str:
    return subprocess.check_output([str(ETCD), "--version"], text=True).split()[2]


@contextlib.contextmanager
def daemon(folder: Path, etcd_port: int | None, deadline: float) -> Iterator[tuple[int, int]]:
    """Yields its process id and port, once it leads."""
    (port,) = free_ports(1)
    storage = f"--etcd=127.0.0.1:{etcd_port}" if etcd_port else f"--data-dir={folder}"
    command = [str(DAEMON), "serve", f"--listen=127.0.0.1:{port}", storage]
    ready = "leading" if etcd_port else "listening on"
    with _running(command, folder / "daemon.log", ready, deadline) as pid:
        yield pid, port


@contextlib.contextmanager
def lighthouse(folder: Path, flags: Iterable[str], deadline: float) -> Iterator[int]:
    """torchft's. Yields its port."""
    (port,) = free_ports(1)
    command = [str(LIGHTHOUSE), f"--bind=127.0.0.1:{port}", *flags]
    with _running(command, folder / "lighthouse.log", "Lighthouse listening", deadline):
        yield port


@contextlib.contextmanager
def _running(command: list[str], log: Path, ready: str, deadline: float) -> Iterator[int]:
    # etcd and the daemon take settings from the environment.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("ETCD_", "ELASTIC_"))}
    env["ETCD_UNSUPPORTED_ARCH"] = "arm64"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            while ready not in (said := log.read_text()):
                if process.poll() is not None or time.monotonic() > deadline:
                    print(said, file=sys.stderr)
                    raise MissError(f"{Path(command[0]).name} did not start")
                time.sleep(0.02)
            yield process.pid
        finally:
            process.kill()
