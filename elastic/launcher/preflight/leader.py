"""The first node's part: it has the tests done one after another, and gives the verdict."""

import asyncio
import contextlib
import itertools
import json
import queue
import re
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

from elastic.concurrency.threads import in_thread
from elastic.formatting import seconds
from elastic.launcher.preflight import pairing
from elastic.launcher.preflight.config import CheckConfig
from elastic.launcher.preflight.diagnosis import CheckResults, NodeResults, Table, find
from elastic.launcher.preflight.probes import NodeInventory
from elastic.net.rpc import SIGN_OF_LIFE_INTERVAL, AgentAddress, Message, RpcConnection
from elastic.net.rpc_server import RpcServer
from elastic.net.security import Security

# MERGED
# The first node's lines to all nodes, on which it gives out tasks.


# Like the coordinator, the hub is guarded by the job's token and TLS.
HUB_ID = "elastic-check"

_Tasks = queue.SimpleQueue[tuple[Message, Future[Message]]]


def open_doors(
    security: Security, serve: Callable[[RpcConnection], None], known_id: str = ""
) -> RpcServer:
    async def make() -> RpcServer:
        return RpcServer(security, serve, known_id)

    loop = asyncio.new_event_loop()
    doors = loop.run_until_complete(make())
    in_thread(loop.run_forever)
    return doors


class TaskDispatcher:
    def __init__(
        self, brief: CheckConfig, size: int, contact: AgentAddress, security: Security
    ) -> None:
        self.size = size
        # By rank: how far its clock is ahead of ours, and why it no longer takes part.
        self.clocks: dict[int, float] = {}
        self.gone: dict[int, str] = {}
        self._brief = brief
        self._changed = threading.Condition()
        self._tasks: dict[int, _Tasks] = {}
        self._is_open = True
        open_doors(security, self._serve, HUB_ID).contact_at(contact.address, contact.port)

    def own_line(self) -> RpcConnection:
        ours, theirs = socket.socketpair()
        in_thread(self._serve, RpcConnection(theirs))
        return RpcConnection(ours)

    def gather(self) -> list[int]:
        """The ranks that have come in time."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._tasks) == self.size, self._brief.gathering)
            self._is_open = False
            return sorted(self._tasks)

    def ask(self, request: str, fields: Mapping[int, Message]) -> dict[int, Message]:
        """All at once. A node that does not answer is `gone` instead."""
        futures = {rank: Future[Message]() for rank in fields if rank not in self.gone}
        for rank, future in futures.items():
            self._tasks[rank].put(({"request": request, **fields[rank]}, future))
        limit = self._brief.longest_task + self._brief.silence
        wait(futures.values(), limit)
        for rank, future in futures.items():
            if not future.done():
                self.gone.setdefault(rank, f"gave no answer in {seconds(limit)}")
        return {rank: it.result() for rank, it in futures.items() if rank not in self.gone}

    def release(self) -> None:
        self._tasks[0].put(({"request": "end"}, Future()))

    def _serve(self, line: RpcConnection) -> None:
        line.socket.settimeout(self._brief.silence)
        while (hello := line.receive())["request"] == "time":
            line.send({"time": time.time()})
        rank = hello["rank"]
        tasks = _Tasks()
        with self._changed:
            if not self._is_open or rank in self._tasks or rank not in range(self.size):
                line.send({"error": "it has begun without this node"})
                return
            self._tasks[rank] = tasks
            self.clocks[rank] = float(hello["clock"])
            if len(self._tasks) == self.size:
                self._changed.notify()
        while True:
            future = None
            try:
                try:
                    task, future = tasks.get(timeout=SIGN_OF_LIFE_INTERVAL / 2)
                except queue.Empty:
                    line.send({"is_working": True})
                    continue
                line.send(task)
                future.set_result(line.outlast())
            except OSError as error:
                silent = f"hangs: it gave no sign of life for {seconds(self._brief.silence)}"
                lost = f"was lost during the check ({error.strerror or error})"
                self.gone.setdefault(rank, silent if isinstance(error, TimeoutError) else lost)
                line.close()
                # A task may have been given just now.
                (future or tasks.get()[1]).set_result({})
                return


_BACKENDS = {"cuda": "nccl", "xpu": "xccl", "": "gloo"}
_SECOND_CHANCES = 2
# Through shared memory, on a node that is the whole job.
_MOST_OWN_RANKS = 8


def lead(brief: CheckConfig, hub: TaskDispatcher, generation: int) -> None:
    present = hub.gather()
    results = _who_is_here(brief, hub.size, generation)
    CheckLeader(hub, results).run(present)
    table = Table(results, find(results, brief), brief)
    texts = {rank: table.for_all() if rank == 0 else table.for_node(rank) for rank in present}
    hub.ask("verdict", {rank: {"passed": table.passed, "text": it} for rank, it in texts.items()})
    hub.release()


class CheckLeader:
    def __init__(self, hub: TaskDispatcher, results: CheckResults) -> None:
        self._hub = hub
        self._results = results
        self._nodes = results.nodes
        self._facts: dict[int, NodeInventory] = {}
        self._names = (f"check-{number}" for number in itertools.count(1))

    def run(self, present: list[int]) -> None:
        self._survey(present)
        self._reach()
        self._test_folder()
        self._test_all_reduce()

    def _ask(self, request: str, fields: dict[int, Message]) -> dict[int, Message]:
        answers = self._hub.ask(request, fields)
        for rank, why in list(self._hub.gone.items()):
            self._nodes[rank].absence = why
            self._facts.pop(rank, None)
        return answers

    def _survey(self, present: list[int]) -> None:
        for rank in set(range(len(self._nodes))) - set(present):
            self._nodes[rank].absence = f"did not connect to {self._nodes[0].name}"
        for rank, answer in self._ask("survey", {rank: {} for rank in present}).items():
            node = self._nodes[rank]
            node.clock = self._hub.clocks[rank]
            try:
                node.facts = self._facts[rank] = NodeInventory(**answer)
            except TypeError:
                other = "has another version of elastic-run"
                node.absence = (
                    f"cannot go on: {answer['trouble']}" if "trouble" in answer else other
                )

    def _reach(self) -> None:
        ranks = list(self._facts)
        peers = {rank: pairing.peers_of(place, ranks) for place, rank in enumerate(ranks)}
        tasks = {rank: {"peers": [self._facts[it].contact for it in peers[rank]]} for rank in ranks}
        for rank, answer in self._ask("reach", tasks).items():
            errors = answer.get("errors") or [answer.get("trouble", "")] * len(peers[rank])
            self._nodes[rank].dialled = dict(zip(peers[rank], errors, strict=True))

    def _test_folder(self) -> None:
        mark = secrets.randbits(48)
        first = min(self._facts, default=0)
        writers = []
        tasks = {rank: {"mark": mark, "leads": rank == first} for rank in self._facts}
        for rank, answer in self._ask("write", tasks).items():
            node = self._nodes[rank]
            node.has_folder = "has_none" not in answer
            node.free_space = answer.get("free")
            node.folder_trouble = answer.get("trouble", "")
            self._results.newest_checkpoint += answer.get("newest", 0)
            writers += [rank] * ("free" in answer)
        reads = {rank: {"ranks": pairing.peers_of(i, writers)} for i, rank in enumerate(writers)}
        for rank, answer in self._ask("read", reads).items():
            self._nodes[rank].seen = answer.get("seen", [])
            self._nodes[rank].folder_trouble = answer.get("trouble", "")
        # Only one, since it lists the folder. Each of the others removes its own file at its end.
        self._ask("sweep", {rank: {} for rank in writers[:1]})

    def _test_all_reduce(self) -> None:
        results = self._results
        results.backend = self._choose_backend()
        ranks = [rank for rank in self._facts if self._can_take_part(rank)]
        if results.backend != "grpc" and len(ranks) > 1:
            # Or a broken device would keep its partners waiting, and look like a broken link.
            for (rank,), answer in self._all_reduce([[rank] for rank in ranks]).items():
                self._nodes[rank].own_trouble = answer.get("trouble", "")
            ranks = [rank for rank in ranks if not self._nodes[rank].own_trouble]
        ranks = pairing.without_broken_links(ranks, results.broken_links())
        speeds = self._test_pairs([rank for rank in ranks if rank in self._facts])
        if len(ranks) > 1:
            slow = set(pairing.suspects(speeds)) if self._spans_machines() else set()
            ranks = [rank for rank in speeds if speeds[rank] and rank not in slow]
        results.whole = ranks = [rank for rank in ranks if rank in self._facts]
        results.whole_ranks = sum(self._ranks_on(rank, len(ranks)) for rank in ranks)
        if len(ranks) == len(speeds) == 2:
            results.whole_speed = speeds[ranks[0]]
        elif results.whole_ranks > 1 or (ranks and results.backend != "grpc"):
            (answer,) = self._all_reduce([ranks]).values()
            results.whole_speed = answer.get("speed", 0.0)
            results.whole_trouble = answer.get("trouble", "")

    def _test_pairs(self, ranks: list[int]) -> dict[int, float]:
        """Returns each node's best."""
        speeds = dict.fromkeys(ranks if ranks[1:] else (), 0.0)
        tried = Counter[int]()

        def test(pairs: Sequence[pairing.Pair]) -> None:
            pairs = [pair for pair in pairs if all(rank in self._facts for rank in pair)]
            for (one, other), answer in self._all_reduce(pairs).items():
                for rank, partner in [(one, other), (other, one)]:
                    tried[rank] += 1
                    speeds[rank] = max(speeds[rank], answer.get("speed", 0.0))
                    if "trouble" in answer:
                        self._nodes[rank].pair_troubles[partner] = answer["trouble"]
            for rank in speeds.keys() - self._facts.keys():
                del speeds[rank]

        for pairs in pairing.ring_rounds(ranks):
            test(pairs)
        for _ in range(_SECOND_CHANCES):
            test(pairing.second_chances(speeds, tried))
        for rank in tried.keys() & speeds.keys():
            self._nodes[rank].speed = speeds[rank]
        return speeds

    def _all_reduce(self, groups: Sequence[Sequence[int]]) -> dict[tuple[int, ...], Message]:
        """All at the same time. A group's answer is its first trouble, if it has any."""
        tasks = {}
        for group in groups:
            counts = [self._ranks_on(rank, len(group)) for rank in group]
            first = self._facts[group[0]]
            task: Message = {"backend": self._results.backend, "name": next(self._names)}
            task |= {"store": first.contact, "port": first.port, "size": sum(counts)}
            starts = itertools.accumulate(counts, initial=0)
            for rank, ranks, start in zip(group, counts, starts, strict=False):
                tasks[rank] = {**task, "first": start, "ranks": ranks}
        answers = self._ask("all_reduce", tasks)
        gone = {"trouble": "a node has gone"}
        return {
            tuple(group): max((answers.get(it, gone) for it in group), key=lambda a: "trouble" in a)
            for group in groups
        }

    def _choose_backend(self) -> str:
        """That of most nodes. A device in use may be the real job's, and is left alone."""
        if any(self._nodes[rank].has_busy_device for rank in self._facts):
            return "grpc"
        wanted = Counter(_backend_of(facts) for facts in self._facts.values())
        return wanted.most_common(1)[0][0] if wanted else "grpc"

    def _can_take_part(self, rank: int) -> bool:
        facts = self._facts[rank]
        backend = self._results.backend
        has_devices = backend == "gloo" or facts.workers <= facts.device_count
        return backend == "grpc" or (_backend_of(facts) == backend and has_devices)

    def _ranks_on(self, rank: int, nodes: int) -> int:
        workers = self._facts[rank].workers
        if self._results.backend != "grpc":
            return workers
        return min(workers, _MOST_OWN_RANKS) if nodes == 1 else 1

    def _spans_machines(self) -> bool:
        return len({facts.machine for facts in self._facts.values()}) > 1


def _backend_of(facts: NodeInventory) -> str:
    return _BACKENDS.get(facts.device_kind, "grpc") if facts.uses_torch else "grpc"


def _who_is_here(brief: CheckConfig, size: int, generation: int) -> CheckResults:
    """From the launcher's events, which have the names even of nodes that cannot reach this one."""
    deadline = time.monotonic() + brief.connect_timeout
    names = list[str]()
    while True:
        events = _read_events(brief.events)
        for event in events:
            if event["event"] == "generation" and event["generation"] == generation:
                names = [node["name"] for node in event["nodes"]]
        if names or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    results = CheckResults([NodeResults(it) for it in names or map("rank {}".format, range(size))])
    for event in events:
        if found := re.fullmatch(r"(.+?) ((was lost|is leaving) \(.*)", event.get("reason", "")):
            results.lost[found[1]] = found[2].replace("is leaving", "left", 1)
    return results


def _read_events(path: str) -> list[Any]:
    events = []
    with open(path, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                events.append(json.loads(line))
    return events
