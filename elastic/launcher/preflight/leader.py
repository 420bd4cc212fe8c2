"""The first node's part: has all nodes do one test after another, and sends them the verdict."""

import itertools
import logging
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import wait

from elastic.concurrency.backoff import wait_until
from elastic.concurrency.threads import in_thread
from elastic.formatting import seconds
from elastic.launcher.preflight import pairing
from elastic.launcher.preflight.config import CheckConfig, read_json_lines
from elastic.launcher.preflight.diagnosis import CheckResults, NodeResults, find_problems
from elastic.launcher.preflight.probes import NodeInventory
from elastic.launcher.preflight.table import Table
from elastic.net.rpc import SIGN_OF_LIFE_INTERVAL, Message, RpcConnection

_log = logging.getLogger(__name__)

_BACKENDS = {"cuda": "nccl", "xpu": "xccl", "": "gloo"}
_SECOND_CHANCES = 2
# Through shared memory, on a node that is the whole job.
_MOST_LOCAL_RANKS = 8


class TaskDispatcher:
    """Gives tasks to the nodes that connect. Both ends send signs of life while the other waits."""

    def __init__(self, config: CheckConfig, size: int) -> None:
        self.size = size
        # By rank: how far its clock is ahead of ours, and why it no longer takes part.
        self.clocks: dict[int, float] = {}
        self.gone: dict[int, str] = {}
        self._config = config
        # Each with a lock, since a TLS socket serves one thread at a time.
        self._connections: dict[int, tuple[RpcConnection, threading.Lock]] = {}
        self._lock = threading.Lock()
        self._has_begun = False

    def wait_for_nodes(self) -> list[int]:
        """Returns the ranks that connect in time. Later ones are refused."""
        wait_until(lambda: len(self._connections) == self.size, self._config.join_timeout)
        with self._lock:
            self._has_begun = True
            return sorted(self._connections)

    def run(self, task: str, arguments: Mapping[int, Message]) -> dict[int, Message]:
        """Runs a task on those ranks at once. One that does not answer is `gone` instead."""
        _log.debug("task %s goes to %d nodes", task, len(arguments))
        futures = {
            rank: in_thread(self._send, rank, {"request": task, **arguments[rank]})
            for rank in arguments
            if rank not in self.gone
        }
        limit = self._config.longest_task + self._config.silence_timeout
        wait(futures.values(), limit)
        for rank, future in futures.items():
            if not future.done():
                self.gone.setdefault(rank, f"gave no answer in {seconds(limit)}")
        return {rank: future.result() for rank, future in futures.items() if rank not in self.gone}

    def serve(self, node: RpcConnection) -> None:
        """Serves one node's connection, on a thread of its own, until the node has gone."""
        node.socket.settimeout(self._config.silence_timeout)
        while (request := node.receive())["request"] == "time":
            node.send({"time": time.time()})
        rank = request["rank"]
        with self._lock:
            if self._has_begun or rank in self._connections or rank not in range(self.size):
                node.send({"error": "it has begun without this node"})
                return
            self.clocks[rank] = float(request["clock"])
            self._connections[rank] = node, threading.Lock()
        while rank not in self.gone:
            time.sleep(SIGN_OF_LIFE_INTERVAL / 2)
            self._send(rank, {"is_working": True})

    def _send(self, rank: int, message: Message) -> Message:
        """Sends a sign of life, or sends a task and returns its answer."""
        node, lock = self._connections[rank]
        try:
            with lock:
                node.send(message)
                return node.outlast() if "request" in message else {}
        except TimeoutError:
            why = f"hangs: it gave no sign of life for {seconds(self._config.silence_timeout)}"
        except OSError as error:
            why = f"was lost during the check ({error.strerror or error})"
        self.gone.setdefault(rank, why)
        return {}


def lead(config: CheckConfig, dispatcher: TaskDispatcher, generation: int) -> None:
    """Runs the whole check. Returns once every node has its verdict."""
    present = dispatcher.wait_for_nodes()
    results = _read_members(config, dispatcher.size, generation)
    CheckLeader(dispatcher, results).run(present)
    table = Table(results, find_problems(results, config), config)
    texts = {rank: table.for_all() if rank == 0 else table.for_node(rank) for rank in present}
    dispatcher.run("verdict", {r: {"passed": table.passed, "text": texts[r]} for r in present})


class CheckLeader:
    """Decides who does which test, and fills in the results. A task that fails has a `failure`."""

    def __init__(self, dispatcher: TaskDispatcher, results: CheckResults) -> None:
        self._dispatcher = dispatcher
        self._results = results
        self._nodes = results.nodes
        # Of the nodes that still take part.
        self._live: dict[int, NodeInventory] = {}
        self._group_names = (f"check-{number}" for number in itertools.count(1))

    def run(self, present: list[int]) -> None:
        self._survey(present)
        self._test_links()
        self._test_folder()
        self._test_all_reduce()

    def _run(self, task: str, arguments: dict[int, Message]) -> dict[int, Message]:
        answers = self._dispatcher.run(task, arguments)
        for rank, why in list(self._dispatcher.gone.items()):
            self._nodes[rank].absence = why
            self._live.pop(rank, None)
        return answers

    def _survey(self, present: list[int]) -> None:
        for rank in set(range(len(self._nodes))) - set(present):
            self._nodes[rank].absence = f"did not connect to {self._nodes[0].name}"
        for rank, answer in self._run("survey", {rank: {} for rank in present}).items():
            node = self._nodes[rank]
            node.clock = self._dispatcher.clocks[rank]
            if "failure" in answer:
                node.absence = f"cannot go on: {answer['failure']}"
                continue
            try:
                self._live[rank] = NodeInventory(**answer)
            except TypeError:
                node.absence = "has another version of elastic-run"
            node.inventory = self._live.get(rank)

    def _test_links(self) -> None:
        peers = pairing.peers_of_each(list(self._live))
        tasks = {rank: {"peers": [self._live[p].server for p in peers[rank]]} for rank in peers}
        for rank, answer in self._run("reach", tasks).items():
            errors = answer.get("errors") or [answer.get("failure", "")] * len(peers[rank])
            self._nodes[rank].link_errors = dict(zip(peers[rank], errors, strict=True))

    def _test_folder(self) -> None:
        nonce = secrets.randbits(48)
        first = min(self._live, default=0)
        writers = []
        tasks = {rank: {"nonce": nonce, "is_first": rank == first} for rank in self._live}
        for rank, answer in self._run("write", tasks).items():
            node = self._nodes[rank]
            node.has_folder = "has_none" not in answer
            node.free_space = answer.get("free")
            node.folder_failure = answer.get("failure", "")
            self._results.newest_checkpoint += answer.get("newest", 0)
            if "free" in answer:
                writers.append(rank)
        reads = {rank: {"ranks": peers} for rank, peers in pairing.peers_of_each(writers).items()}
        for rank, answer in self._run("read", reads).items():
            self._nodes[rank].seen = answer.get("seen", [])
            self._nodes[rank].folder_failure = answer.get("failure", "")
        # Only one, since it lists the folder. Each of the others removes its own file at its end.
        self._run("sweep", {rank: {} for rank in writers[:1]})

    def _test_all_reduce(self) -> None:
        """Tests each node alone, then pairs, and then all that have passed."""
        results = self._results
        results.backend = self._choose_backend()
        _log.debug("all-reduce is tested over %s", results.backend)
        ranks = [rank for rank in self._live if self._can_take_part(rank)]
        if results.backend != "grpc" and len(ranks) > 1:
            # Or a broken device would keep its partners waiting, and look like a broken link.
            for (rank,), answer in self._all_reduce([[rank] for rank in ranks]).items():
                self._nodes[rank].local_failure = answer.get("failure", "")
            ranks = [rank for rank in ranks if not self._nodes[rank].local_failure]
        ranks = pairing.without_broken_links(ranks, results.links())
        speeds = self._test_pairs([rank for rank in ranks if rank in self._live])
        if len(ranks) > 1:
            spans_machines = len({node.machine for node in self._live.values()}) > 1
            slow = set(pairing.suspects(speeds)) if spans_machines else set()
            ranks = [rank for rank in speeds if speeds[rank] and rank not in slow]
        ranks = [rank for rank in ranks if rank in self._live]
        results.final_nodes = ranks
        results.final_size = sum(self._workers_on(rank, len(ranks)) for rank in ranks)
        if len(ranks) == len(speeds) == 2:
            results.final_speed = speeds[ranks[0]]
        elif results.final_size > 1 or (ranks and results.backend != "grpc"):
            (answer,) = self._all_reduce([ranks]).values()
            results.final_speed = answer.get("speed", 0.0)
            results.final_failure = answer.get("failure", "")

    def _test_pairs(self, ranks: list[int]) -> dict[int, float]:
        """Returns each node's best speed with any partner."""
        speeds = dict.fromkeys(ranks, 0.0) if len(ranks) > 1 else {}
        tried = Counter[int]()

        def test(pairs: Sequence[pairing.Pair]) -> None:
            pairs = [pair for pair in pairs if all(rank in self._live for rank in pair)]
            for (one, other), answer in self._all_reduce(pairs).items():
                for rank, partner in [(one, other), (other, one)]:
                    tried[rank] += 1
                    speeds[rank] = max(speeds[rank], answer.get("speed", 0.0))
                    if "failure" in answer:
                        self._nodes[rank].pair_failures[partner] = answer["failure"]
            for rank in speeds.keys() - self._live.keys():
                del speeds[rank]

        for pairs in pairing.ring_rounds(ranks):
            test(pairs)
        for _ in range(_SECOND_CHANCES):
            test(pairing.second_chances(speeds, tried))
        for rank in tried.keys() & speeds.keys():
            self._nodes[rank].speed = speeds[rank]
        return speeds

    def _all_reduce(self, groups: Sequence[Sequence[int]]) -> dict[tuple[int, ...], Message]:
        """Runs one in each group, at the same time. A group's answer is a failure if it has any."""
        tasks = {}
        for group in groups:
            counts = [self._workers_on(rank, len(group)) for rank in group]
            host = self._live[group[0]]
            task: Message = {"backend": self._results.backend, "name": next(self._group_names)}
            task |= {"store": host.server, "port": host.store_port, "size": sum(counts)}
            starts = itertools.accumulate(counts, initial=0)
            for rank, workers, start in zip(group, counts, starts, strict=False):
                tasks[rank] = {**task, "ranks": list(range(start, start + workers))}
        answers = self._run("all_reduce", tasks)
        by_group = {}
        for group in groups:
            own = [answers.get(rank, {"failure": "a node has gone"}) for rank in group]
            by_group[tuple(group)] = next((a for a in own if "failure" in a), own[0])
        return by_group

    def _choose_backend(self) -> str:
        """Takes that of most nodes. A device in use may be the real job's, and is left alone."""
        if not self._live or any(node.has_busy_gpu for node in self._live.values()):
            return "grpc"
        return Counter(map(_backend_of, self._live.values())).most_common(1)[0][0]

    def _can_take_part(self, rank: int) -> bool:
        node = self._live[rank]
        backend = self._results.backend
        has_devices = backend == "gloo" or node.workers <= node.device_count
        return backend == "grpc" or (_backend_of(node) == backend and has_devices)

    def _workers_on(self, rank: int, nodes: int) -> int:
        workers = self._live[rank].workers
        if self._results.backend != "grpc":
            return workers
        return min(workers, _MOST_LOCAL_RANKS) if nodes == 1 else 1


def _backend_of(node: NodeInventory) -> str:
    return _BACKENDS.get(node.device_kind, "grpc") if node.uses_torch else "grpc"


def _read_members(config: CheckConfig, size: int, generation: int) -> CheckResults:
    """Names the nodes from the launcher's events, which have even those that cannot reach us."""

    def names() -> list[str]:
        starts = [e for e in read_json_lines(config.events) if e["event"] == "generation"]
        return [n["name"] for e in starts if e["generation"] == generation for n in e["nodes"]]

    wait_until(names, config.connect_timeout)
    known = names() or [f"rank {rank}" for rank in range(size)]
    results = CheckResults([NodeResults(name) for name in known])
    for event in read_json_lines(config.events):
        loss = re.fullmatch(r"(.+?) ((was lost|is leaving) \(.*)", event.get("reason", ""))
        if loss:
            results.lost[loss[1]] = loss[2].replace("is leaving", "left", 1)
    return results
