"""A job of many nodes in one process, in which the work of one rank can be counted.

The ranks are threads that run the real code. Only the agents are stand-ins, which keep parts in
memory and speak the real protocol.
"""

import contextlib
import os
import sys
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import elastic
from elastic.descriptors import memfd_create
from elastic.net.address import AgentAddress
from elastic.net.rpc import AGENT_VARIABLE
from elastic.net.security import Security
from elastic.runtime.recovery import context
from elastic.snapshot.client.catalog import SnapshotCatalog
from elastic.snapshot.config import read_recovery_config
from elastic.snapshot.metadata import NO_SNAPSHOT, Inventory
from elastic.snapshot.persist.writer import CheckpointWriter
from elastic.snapshot.protocol import channel, codec, messages
from tests.support.cluster import DEADLINE

WORKERS = 2
_PACKAGE = str(Path(elastic.__file__).parent)
_CONFIG = read_recovery_config({}, {})


class LargeJob:
    def __init__(self, nodes, monkeypatch):
        self.size = nodes * WORKERS
        # In the order of their ranks.
        self.agents = [Agent(node) for node in range(nodes)]
        self._counts = Counter()
        self._lock = threading.Lock()
        self._rank = threading.local()
        monkeypatch.setattr(channel, "dial_agent", lambda name: self._dial(name, is_local=True))
        monkeypatch.setattr(channel, "dial_peer", lambda agent, *_: self._dial(agent.id, False))
        # Each thread has an environment and a group of its own.
        monkeypatch.setattr(context, "os", self._rank)
        monkeypatch.setattr(context, "GrpcGroup", lambda *_: self._rank.group)
        monkeypatch.setattr(context, "GroupByteGather", lambda group: group)
        process = SimpleNamespace(settings=SimpleNamespace(security=Security()))
        monkeypatch.setattr(context, "this_process", lambda: process)

    def replace_node(self, node):
        self.agents[node] = Agent(node, name="spare")

    def on_ranks(self, work, counted):
        """Runs `work(context)` on all ranks. Returns what it costs each of the `counted` ones."""
        barrier = threading.Barrier(self.size, timeout=DEADLINE)
        rounds = {}

        def run_with_all(rank):
            numbers = iter(range(sys.maxsize))

            def all_gather(data, timeout):
                gathered = rounds.setdefault(next(numbers), [b""] * self.size)
                gathered[rank] = data
                barrier.wait()
                return gathered

            try:
                self._run_rank(work, rank, all_gather)
            except threading.BrokenBarrierError:
                if not barrier.broken:
                    raise
            except BaseException:
                barrier.abort()
                raise

        with ThreadPoolExecutor(self.size) as pool:
            list(pool.map(run_with_all, range(self.size)))
        assert not barrier.broken

        # Again, alone, since threads fill each other's caches.
        def run_alone(rank):
            recorded = iter(rounds.values())

            def all_gather(data, timeout):
                gathered = next(recorded)
                self.count("rounds")
                self.count("bytes", sum(map(len, gathered)))
                return gathered

            self._run_rank(work, rank, all_gather)

        return [self.cost_of(run_alone, rank) for rank in counted]

    def cost_of(self, function, *arguments):
        """Calls it as a new process would, and returns what it has cost.

        That is lines of the package, bytes of messages, rounds among the ranks and agents called.
        """
        for name, module in list(sys.modules.items()):
            if name.startswith("elastic.") and module is not codec:
                for value in list(vars(module).values()):
                    getattr(value, "cache_clear", lambda: None)()
        lines = []

        def on_line(frame, event, argument):
            lines.append(None)
            return on_line

        def on_call(frame, event, argument):
            return on_line if frame.f_code.co_filename.startswith(_PACKAGE) else None

        self._counts.clear()
        with _tracing(on_call):
            function(*arguments)
        return self._counts + Counter(lines=len(lines))

    def count(self, what, amount=1):
        with self._lock:
            self._counts[what] += amount

    def _run_rank(self, work, rank, all_gather):
        self._rank.environ = {AGENT_VARIABLE: self.agents[rank // WORKERS].address.id}
        self._rank.group = SimpleNamespace(rank=rank, size=self.size, all_gather=all_gather)
        sizes = SimpleNamespace(world_size=self.size)
        backend = SimpleNamespace(device="cpu", store=None)
        mesh = SimpleNamespace(rank=rank, sizes=sizes, backend=backend)
        work(context.RecoveryContext(mesh, generation=2, timeout=DEADLINE))

    def _dial(self, agent_id, is_local):
        self.count("agents called", not is_local)
        for agent in self.agents:
            if agent.address.id == agent_id:
                return _Connection(self, agent)
        raise ConnectionRefusedError


class Agent:
    def __init__(self, node, name="node"):
        self.address = AgentAddress(f"{name}-{node:04}", "127.0.0.1", 1)
        self.first_rank = node * WORKERS
        # By rank: its metadata and its bytes.
        self.parts = {}
        # The task and the result of this agent's writer. It is run once, so as not to be counted.
        self.task = None
        self.result = None

    @property
    def inventory(self):
        parts = [part for part, _ in self.parts.values()]
        return Inventory(self.address, parts, parts[0].snapshot if parts else NO_SNAPSHOT, 0)

    def writer(self, task):
        own_id = self.address.id
        catalog = SnapshotCatalog(own_id, own_id, Security(), [self.inventory])
        return CheckpointWriter(task, catalog)

    def write_share(self, share):
        if self.result is None:
            folder = str(Path(share.target).parent)
            self.task = writer_task(folder, share.snapshot, share)
            self.result = self.writer(self.task).run()
        return self.result


def writer_task(folder, snapshot, share=None):
    return messages.WriterTask("", Security().dump(), folder, 1, False, snapshot, share)


class _Connection:
    """Stands for an `RpcConnection`, and answers as the agent would."""

    is_local = False

    def __init__(self, job, agent):
        self._job = job
        self._agent = agent
        self._replies = deque()
        self._buffer = None

    def send_frame(self, data):
        self._job.count("bytes", len(data))
        with _tracing(None, only_this_thread=True):
            if (reply := self._answer(codec.decode(data))) is not None:
                self._replies.appendleft(codec.encode(reply))

    def receive_frame(self):
        data = self._replies.popleft()
        self._job.count("bytes", len(data))
        return data

    def read_into(self, out):
        out[:] = self._replies.popleft()

    def receive_file(self):
        return os.dup(self._buffer)

    def close(self):
        pass

    def _answer(self, request):
        agent = self._agent
        match request:
            case messages.Join():
                return messages.NodeInfo("run", _CONFIG, [], agent.first_rank, agent.inventory)
            case messages.AcquireBuffer(size=size):
                self._buffer = memfd_create("part")
                os.ftruncate(self._buffer, size)
                return messages.BufferAcquired(number=0, kept=[])
            case messages.Seal(part, receivers):
                with open(self._buffer, "rb") as buffer:
                    data = buffer.read()
                agent.parts[part.rank] = part, data
                copy = part._replace(is_copy=True)
                for other in self._job.agents:
                    if other.address in receivers:
                        other.parts[part.rank] = copy, data[copy.first_byte :]
                return None
            case messages.GetInventory():
                return agent.inventory
            case messages.OpenPart(rank=rank):
                return messages.PartOpened(rank in agent.parts)
            case messages.ReadPart(_, rank, start, size):
                _, data = agent.parts[rank]
                self._replies.append(data[start : start + size])
                return messages.Done()
            case messages.WriteShare():
                return agent.write_share(request)
        raise NotImplementedError(request)


@contextlib.contextmanager
def _tracing(function, only_this_thread=False):
    before = sys.gettrace(), threading.gettrace()
    sys.settrace(function)
    if not only_this_thread:
        threading.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
