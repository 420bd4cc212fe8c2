"""Real launchers for scenario tests. Every wait is for an event, and has a deadline."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from elastic.launcher.process import descendants
from elastic.net.default_token import choose_security

ELASTIC_RUN = str(Path(sys.executable).with_name("elastic-run"))
PUPPET = str(Path(__file__).with_name("puppet.py"))
DEADLINE = int(os.environ.get("TEST_DEADLINE", 120))
# The same on every architecture.
_SYS_PIDFD_OPEN = 434
_port_offsets = itertools.count()


def free_port():
    """From below the range of outgoing connections, and from a block that is this process's own."""
    block = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8
    while True:
        port = 20000 + block * 1000 + (os.getpid() * 37 + next(_port_offsets)) % 1000
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def default_token():
    """That of every program which a test starts with none. `conftest.py` says where it is kept."""
    return choose_security({}).token


class Node:
    """A launcher, or any other program that a test has started, with its output so far."""

    def __init__(self, cluster, process):
        self.cluster = cluster
        self.process = process
        self.pid = process.pid
        self.name = f"{socket.gethostname()}-{process.pid}"
        self.stdout = ""
        self.stderr = ""
        self._readers = [
            cluster.in_thread(self._read, name)
            for name in ("stdout", "stderr")
            if getattr(process, name)
        ]

    def _read(self, name):
        data = b""
        with getattr(self.process, name) as stream:
            while chunk := os.read(stream.fileno(), 1 << 20):
                data += chunk
                with self.cluster.changing():
                    setattr(self, name, data.decode(errors="replace"))

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def events_file(self):
        """The file of its `--events`, which `Cluster.start` gives to every node."""
        words = [part for word in self.process.args for part in str(word).split("=", 1)]
        paths = [path for flag, path in itertools.pairwise(words) if flag == "--events"]
        assert paths, "start the node with --events"
        return self.cluster.folder / paths[-1]

    def wait_for_event(self, kind, **fields):
        """Returns its first such event, as in `wait_for_event("leave", node=b.name)`."""
        return self.cluster.wait_for_event(self.events_file, kind, **fields)

    def wait_for(self, pattern):
        """For what a worker prints, or a message that is itself under test. Else use an event."""
        return self.cluster.wait_until(lambda: re.search(pattern, self.output), repr(pattern))

    def wait(self):
        code = self.process.wait(DEADLINE)
        for reader in self._readers:
            reader.join(DEADLINE)
        return code

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait(DEADLINE)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def helper(self, word):
        """The child of the launcher that has this word in its command line."""
        found = []
        for child in psutil.Process(self.pid).children():
            # Some are short-lived.
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in " ".join(child.cmdline()):
                    found.append(child)
        (child,) = found
        return child


@dataclass(eq=False)
class Worker:
    """A worker that runs `puppet.py`: it executes what the test sends, and reports back."""

    cluster: "Cluster"
    connection: socket.socket
    process: psutil.Process
    launcher_pid: int
    argv: list
    environment: dict
    reports: list = field(default_factory=list)
    has_hung_up: bool = False

    @property
    def rank(self):
        return int(self.environment["RANK"])

    def do(self, code):
        self.connection.sendall(json.dumps(textwrap.dedent(code)).encode() + b"\n")

    def next_report(self):
        what = f"a report from rank {self.rank}"
        self.cluster.wait_until(lambda: self.reports or self.has_hung_up, what)
        assert self.reports, f"rank {self.rank} has ended without a report"
        return self.reports.pop(0)

    def ask(self, expression):
        self.do(f"report({expression})")
        return self.next_report()

    def run(self, code):
        """Like `do`, and waits until it is done."""
        self.do(code)
        assert self.ask("'done'") == "done"

    def wait_for_exit(self):
        wait_until_gone([self.process])


class Generation:
    """All the workers of one generation, in rank order."""

    def __init__(self, workers):
        self.workers = sorted(workers, key=lambda worker: worker.rank)
        assert [worker.rank for worker in self.workers] == list(range(len(workers)))

    def on(self, node):
        return [worker for worker in self.workers if worker.launcher_pid == node.pid]

    def ranks_of(self, node):
        return [worker.rank for worker in self.on(node)]

    def variable(self, name):
        """Its value, which must be the same for every worker."""
        (value,) = {worker.environment[name] for worker in self.workers}
        return value

    def finish(self):
        for worker in self.workers:
            worker.do("sys.exit(0)")


class Cluster:
    """Starts launchers on loopback, and checks at the end that they have left nothing behind."""

    program = (ELASTIC_RUN,)
    python = sys.executable

    def __init__(self, folder):
        self.folder = folder
        self.nodes = []
        self.workers = []
        self.endpoint = f"127.0.0.1:{free_port()}"
        self._condition = threading.Condition()
        # Short, for the socket's sake.
        self._own = Path(tempfile.mkdtemp(prefix="cluster-"))
        self.temporary = self._own / "tmp"
        self.temporary.mkdir()
        self._listener = socket.create_server(str(self._own / "s"), family=socket.AF_UNIX)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PET_", "OMP_", "TORCHELASTIC_", "PYTHON", "ELASTIC_", "SLURM"))
        }
        self.environment = inherited | {
            "PUPPET_MASTER": str(self._own / "s"),
            "TMPDIR": str(self.temporary),
            "TORCHINDUCTOR_CACHE_DIR": str(self._own / "inductor"),
            "GLOO_SOCKET_IFNAME": "lo",
            # Hundreds of jobs end unfinished here. The tests of rescues turn it on.
            "ELASTIC_RESCUE_DIR": "off",
        }
        # Whatever a launcher leaves behind becomes our child, and is found.
        descendants.adopt_orphans()
        self._others = {process.pid for process in descendants.living_descendants(os.getpid())}
        self.in_thread(self._accept)

    # Starting

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return str(path)

    def launch(self, *arguments, env=None, program=program, **options):
        environment = {k: v for k, v in (self.environment | (env or {})).items() if v is not None}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [*program, *map(str, arguments)], cwd=self.folder, env=environment, **pipes | options
        )
        self.nodes.append(Node(self, process))
        return self.nodes[-1]

    def run(self, *arguments, code=0, **options):
        node = self.launch(*arguments, **options)
        assert node.wait() == code
        return node

    def add_node(self, nnodes, *flags, conf="", script=(PUPPET,), **options):
        # No last call unless the test is about it: it could only make a test slower.
        conf = f"last_call_timeout=0,{conf}"
        rendezvous = ["--rdzv-endpoint", self.endpoint, "--rdzv-id", "job", "--rdzv-conf", conf]
        return self.launch("--nnodes", nnodes, *rendezvous, *flags, *script, **options)

    def start(self, count, nnodes, *flags, conf="", **options):
        """Nodes in rank order, all in generation 1. The first hosts the coordinator."""
        nodes = []
        for index in range(count):
            events = self.folder / f"events-{len(self.nodes)}.jsonl"
            nodes.append(self.add_node(nnodes, "--events", events, *flags, conf=conf, **options))
            if index < count - 1:
                nodes[-1].wait_for_event("join", node=nodes[-1].name)
        return nodes

    # Waiting

    def wait_for_generation(self, number, job=None, launcher=None):
        """Fails at once if `launcher` exits first."""

        def whole():
            assert not launcher or launcher.process.poll() is None, "the launcher has exited"
            workers = [
                worker
                for worker in self.workers
                if worker.environment["ELASTIC_GENERATION"] == str(number)
                and job in (None, worker.environment["TORCHELASTIC_RUN_ID"])
            ]
            size = int(workers[0].environment["WORLD_SIZE"]) if workers else -1
            return workers if len(workers) >= size else None

        recheck = 0.5 if launcher else None
        return Generation(self.wait_until(whole, f"generation {number}", recheck))

    def wait_for_event(self, path, kind, **fields):
        """Returns the first event of that kind, with those fields, in a file of `--events`."""
        wanted = {"event": kind, **fields}

        def first_match():
            events = read_events(self.folder / path)
            return next((event for event in events if wanted.items() <= event.items()), None)

        # Nothing announces that a file has grown.
        return self.wait_until(first_match, f"the event {wanted}", recheck=0.01)

    def wait_until(self, condition, what, recheck=None):
        with self._condition:
            for _ in range(int(DEADLINE / (recheck or DEADLINE))):
                if result := self._condition.wait_for(condition, recheck or DEADLINE):
                    return result
        raise AssertionError(f"timed out waiting for {what}")

    def take_reports(self, timeout):
        """The next of each worker that has one, with that worker."""
        with self._condition:
            self._condition.wait_for(lambda: any(w.reports for w in self.workers), timeout)
            return [(worker, worker.reports.pop(0)) for worker in self.workers if worker.reports]

    @contextlib.contextmanager
    def changing(self):
        with self._condition:
            yield
            self._condition.notify_all()

    def in_thread(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        return thread

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.in_thread(self._listen, self._listener.accept()[0])

    def _listen(self, connection):
        with connection, connection.makefile() as lines, contextlib.suppress(OSError, psutil.Error):
            if not (first := lines.readline()):
                return
            hello = json.loads(first)
            process = psutil.Process(hello["pid"])
            launcher = _launcher_pid_of(process)
            worker = Worker(
                self, connection, process, launcher, hello["argv"], hello["environment"]
            )
            with self.changing():
                self.workers.append(worker)
            try:
                for line in lines:
                    with self.changing():
                        worker.reports.append(json.loads(line))
            finally:
                with self.changing():
                    worker.has_hung_up = True

    # Ending

    def close(self):
        """Kills only the launchers. That nothing else is left is part of every test."""
        for node in self.nodes:
            node.process.kill()
            node.process.wait()
        try:
            wait_until_gone(descendants.living_descendants(os.getpid(), self._others), timeout=30)
            assert [path.name for path in self.temporary.glob("elastic-*")] == []
        finally:
            descendants.kill_descendants(os.getpid(), self._others)
            descendants.reap_children()
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
            shutil.rmtree(self._own)
            # pytest shows this if the test has failed.
            for node in self.nodes:
                node.wait()
                print(f"==== {node.name}: {node.process.args}\n{node.output[-6000:]}")


def _launcher_pid_of(worker):
    """Or 0. A fork server's last process may still be exiting, and then the search begins again."""
    while True:
        try:
            for parent in worker.parents():
                if "elastic.launcher.process.reaper" in parent.cmdline():
                    return parent.ppid()
            return 0
        except psutil.NoSuchProcess as error:
            if error.pid == worker.pid:
                raise


def pidfd_open(pid):
    """conda-forge's Python has no `os.pidfd_open`."""
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_OPEN, pid, 0)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor


def wait_until_gone(processes, timeout=DEADLINE):
    for process in processes:
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            descriptor = pidfd_open(process.pid)
            try:
                if process.is_running() and not select.select([descriptor], [], [], timeout)[0]:
                    raise AssertionError(f"still running: {process.pid} {process.cmdline()}")
            finally:
                os.close(descriptor)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def read_events(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]
