"""A real etcd for tests. Every wait is for an event, and has a deadline."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from elastic.net.security import Tls
from elastic.rendezvous.options import EtcdSettings
from tests.support.cluster import DEADLINE, free_port

_UNPACKED = Path(__file__).parents[2] / ".venv" / "etcd" / "bin"


def _program(name):
    path = shutil.which(name) or shutil.which(name, path=_UNPACKED)
    assert path, f"{name} is neither on PATH nor in .venv/etcd/bin. `make test` installs it."
    return path


def _environment():
    """etcd takes flags from ETCD_*, and would reach its peers through a proxy."""
    kept = {k: v for k, v in os.environ.items() if not re.match(r"(?i)etcd|.*_proxy$", k)}
    return kept | {"ETCDCTL_API": "3", "ETCD_UNSUPPORTED_ARCH": "arm64"}


class Member:
    def __init__(self, cluster, name, machine):
        self.cluster = cluster
        self.name = name
        self.machine = machine
        self.host = machine.address if machine else "127.0.0.1"
        self.port = free_port()
        self.endpoint = f"{self.host}:{self.port}"
        self.url = f"{'https' if cluster.certificates else 'http'}://{self.endpoint}"
        self.peer_url = f"http://{self.host}:{free_port()}"
        self.process = None
        self.frozen = False
        # Since it was last started.
        self.log = ""
        self._reader = None
        self._ended = True
        self._condition = threading.Condition()

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None and not self.frozen

    def start(self):
        """With the data it had. Waits until it serves, if enough members run for it to."""
        self.spawn()
        if 2 * len(self.cluster.running()) > len(self.cluster.members):
            self.cluster.wait_healthy()

    def spawn(self):
        assert self.process is None, f"{self.name} has been started already"
        cluster = self.cluster
        flags = {
            "name": self.name,
            "data-dir": cluster.data / self.name,
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": ",".join(f"{m.name}={m.peer_url}" for m in cluster.members),
            "initial-cluster-token": cluster.data.name,
            # The default from 3.5 on. Without it, a member that returns deposes the leader.
            "pre-vote": "true",
            "logger": "zap",
            # Other tests' writes can hold up an fsync for longer than a lease lasts.
            "unsafe-no-fsync": "true",
        }
        if files := cluster.certificates:
            flags |= {"cert-file": files.cert, "key-file": files.key}
            # Naming an authority is enough to make etcd demand a client's certificate.
            if cluster.mutual:
                flags["trusted-ca-file"] = files.ca
        self.process = subprocess.Popen(
            self.command("etcd", *(f"--{k}={v}" for k, v in flags.items()), *cluster.flags),
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self.log = ""
        self._ended = False
        self._reader = threading.Thread(target=self._read, args=[self.process.stdout], daemon=True)
        self._reader.start()

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait(DEADLINE)
            self._reader.join(DEADLINE)
            self.process = None
            self.frozen = False

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self.frozen = True

    def wait_for(self, pattern):
        """A line of its log."""
        with self._condition:
            self._condition.wait_for(lambda: self._ended or re.search(pattern, self.log), DEADLINE)
        assert re.search(pattern, self.log), f"no {pattern!r} from {self.name}:\n{self.log[-3000:]}"

    def command(self, name, *arguments):
        words = [_program(name), *map(str, arguments)]
        return self.machine.command(*words) if self.machine else words

    def etcdctl(self, *arguments, check=True, stdin=""):
        """Asks this member alone, from its own machine. Unchecked, a failure gives None."""
        flags = [f"--endpoints={self.url}", *self.cluster.etcdctl_flags]
        done = subprocess.run(
            self.command("etcdctl", *flags, *arguments),
            env=_environment(),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        assert done.returncode == 0 or not check, f"etcdctl {arguments}: {done.stderr}"
        return done.stdout if done.returncode == 0 else None

    def _read(self, lines):
        with lines:
            for line in lines:
                with self._condition:
                    self.log += line
                    self._condition.notify_all()
        with self._condition:
            self._ended = True
            self._condition.notify_all()


class EtcdCluster:
    """On loopback, or with one member on each of `machines`.

    With `certificates` it speaks TLS to clients, and demands theirs if `flags` has
    --client-cert-auth.
    """

    def __init__(self, folder, size=1, *, machines=None, certificates=None, flags=()):
        self.folder = folder
        self.certificates = certificates
        self.flags = tuple(flags)
        self.mutual = "--client-cert-auth" in self.flags
        self.members = [
            Member(self, f"etcd{index}", machine)
            for index, machine in enumerate(machines or [None] * size)
        ]
        self.endpoints = ",".join(member.endpoint for member in self.members)
        self.data = None
        self._login = {}
        self.etcdctl_flags = []
        if files := certificates:
            self.etcdctl_flags = [f"--cacert={files.ca}"]
            self.etcdctl_flags += [f"--cert={files.cert}", f"--key={files.key}"] * self.mutual

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data = Path(tempfile.mkdtemp(prefix="etcd-", dir=self.folder))
        try:
            for member in self.members:
                member.spawn()
            self.wait_healthy()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        for member in self.members:
            member.kill()
        if self.data is not None:
            shutil.rmtree(self.data)
            self.data = None
            # pytest shows this if the test has failed.
            for member in self.members:
                print(f"==== {member.name} at {member.endpoint}\n{member.log[-3000:]}")

    def settings(self, **overrides):
        """What a client needs, with the user of `enable_auth`."""
        values = {"endpoints": tuple((member.host, member.port) for member in self.members)}
        if files := self.certificates:
            values["tls"] = Tls(files.ca, files.cert, files.key) if self.mutual else Tls(files.ca)
        return EtcdSettings(**values | self._login | overrides)

    def running(self):
        return [member for member in self.members if member.running]

    def etcdctl(self, *arguments, **how):
        """Through the first member that runs, as root once `enable_auth` has been called."""
        return self.running()[0].etcdctl(*arguments, **how)

    def run_script(self, script):
        """Runs shell commands that call `etcdctl`."""
        path = f"{Path(_program('etcdctl')).parent}:{os.environ['PATH']}"
        environment = _environment() | {"PATH": path, "ETCDCTL_ENDPOINTS": self.running()[0].url}
        subprocess.run(["sh", "-ec", script], env=environment, check=True, timeout=DEADLINE)

    def wait_healthy(self, members=None):
        """Until each serves a linearizable read. Name them if some are cut off."""
        deadline = time.monotonic() + DEADLINE
        for member in members or [m for m in self.members if m.process and not m.frozen]:
            member.wait_for("serving client traffic")
            # The read blocks while there is no leader.
            while member.etcdctl("--command-timeout=2s", "get", "health", check=False) is None:
                assert member.running, f"{member.name} has ended:\n{member.log[-3000:]}"
                assert time.monotonic() < deadline, f"timed out waiting for {member.name}"

    def leader(self):
        """The member that leads a quorum, once there is one."""
        deadline = time.monotonic() + DEADLINE
        while self.running() and time.monotonic() < deadline:
            for member in self.running():
                # A leader that is cut off still claims the title, but cannot serve this read.
                if member.etcdctl("--command-timeout=1s", "get", "health", check=False) is None:
                    continue
                status = json.loads(member.etcdctl("endpoint", "status", "-w", "json"))[0]["Status"]
                if status.get("leader") == status["header"]["member_id"]:
                    return member
        raise AssertionError("etcd has no leader")

    def enable_auth(self, user, password, prefix="/elastic"):
        """The user may read and write the keys under `prefix`, and no others."""
        root = f"root:{password if user == 'root' else 'password-of-root'}"
        self.etcdctl("user", "add", root)
        self.etcdctl("user", "grant-role", "root", "root")
        if user != "root":
            self.etcdctl("user", "add", f"{user}:{password}")
            self.etcdctl("role", "add", user)
            self.etcdctl("role", "grant-permission", user, "--prefix", "readwrite", prefix)
            self.etcdctl("user", "grant-role", user, user)
        self.etcdctl("auth", "enable")
        self.etcdctl_flags.append(f"--user={root}")
        self._login = {"user": user, "password": password}
