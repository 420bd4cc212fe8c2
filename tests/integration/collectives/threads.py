"""Ranks as threads, each with a `Process` of its own, on real sockets and real shared memory."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from elastic.collectives.grpc.group import GrpcGroup, Process
from elastic.collectives.grpc.settings import Settings
from tests.support.cluster import DEADLINE

NODES = {
    "shared memory": lambda rank: "one",
    "grpc": lambda rank: "",
    # Not side by side, so that the ring has an order of its own.
    "mixed": lambda rank: f"node{rank % 2}",
}


class Store(dict):
    def set(self, key, value):
        self[key] = value.encode()

    def check(self, keys):
        return all(key in self for key in keys)


class Ranks(contextlib.AbstractContextManager):
    def __init__(self, size, transport, odd_one=None, **settings):
        """`odd_one` has the settings in which the last rank differs."""
        self.size = size
        self.store = Store()
        every = [
            Settings(
                node=NODES[transport](rank), spans_nodes=transport != "shared memory", **settings
            )
            for rank in range(size)
        ]
        every[-1] = replace(every[-1], **odd_one or {})
        self.processes = [Process(own) for own in every]
        self.pool = ThreadPoolExecutor(4 * size)

    def __exit__(self, *error):
        for process in self.processes:
            for group in list(process.groups):
                group.abort()
        list(self.pool.map(Process.close, self.processes))
        self.pool.shutdown()

    def groups(self, name="g", ranks=None, timeout=DEADLINE):
        ranks = range(self.size) if ranks is None else ranks
        return [
            GrpcGroup(name, ranks, index, self.store, timeout, process=self.processes[rank])
            for index, rank in enumerate(ranks)
        ]

    def attempt(self, groups, work):
        """Each rank's result, or its exception."""
        runs = [self.pool.submit(work, group) for group in groups]
        return [run.exception(DEADLINE) or run.result() for run in runs]

    def run(self, groups, work):
        runs = [self.pool.submit(work, group) for group in groups]
        return [run.result(DEADLINE) for run in runs]
