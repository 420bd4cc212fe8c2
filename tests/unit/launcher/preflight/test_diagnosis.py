"""Whom the check blames, in clusters larger than a test can start."""

import itertools
from collections import Counter

import pytest

from elastic.launcher.preflight import leader, pairing
from elastic.launcher.preflight.config import CheckConfig
from elastic.launcher.preflight.diagnosis import CheckResults, NodeResults, find_problems
from elastic.launcher.preflight.probes import NodeInventory
from elastic.launcher.preflight.table import Table
from elastic.rendezvous.protocol.messages import JobSpec


class Simulated:
    """A dispatcher whose nodes are healthy, but for what the arguments say by rank."""

    def __init__(self, size, slow=(), failing=(), deaf=(), own_folder=(), memory=(), clocks=()):
        self.size = size
        self.gone = {}
        self.rounds = Counter()
        self.clocks = dict.fromkeys(range(size), 0.0) | dict(clocks)
        self.slow = slow
        self.failing = failing
        self.deaf = deaf
        self.own_folder = own_folder
        self.memory = dict(memory)

    def run(self, request, tasks):
        self.rounds[request] += bool(tasks)
        self.groups = {}
        for rank, task in tasks.items():
            self.groups.setdefault(task.get("name"), set()).add(rank)
        return {rank: getattr(self, request)(rank, **task) for rank, task in tasks.items()}

    def survey(self, rank):
        return vars(
            NodeInventory(["", "host", rank], 1, str(rank), rank, 8, self.memory.get(rank, 1e12))
        )

    def reach(self, rank, peers):
        assert len(peers) <= pairing.MOST_PEERS
        return {"errors": ["timed out" * (port in self.deaf) for _, _, port in peers]}

    def write(self, rank, **_):
        return {"free": 1e12}

    def read(self, rank, ranks):
        own = self.own_folder
        return {"seen": [peer for peer in ranks if rank not in own and peer not in own]}

    def sweep(self, rank):
        return {}

    def all_reduce(self, rank, name, **_):
        if self.groups[name].intersection(self.failing):
            return {"failure": "the sum is wrong"}
        return {"speed": 1e8 if self.groups[name].intersection(self.slow) else 1e9}

    def check(self):
        spec = JobSpec(self.size, self.size)
        config = CheckConfig(
            "", "", spec, 8, None, False, "saved", "", None, False, [], 1, "", 30, 120
        )
        results = CheckResults([NodeResults(f"n{rank}") for rank in range(self.size)])
        leader.CheckLeader(self, results).run(list(range(self.size)))
        problems = find_problems(results, config)
        self.table = Table(results, problems, config)
        return {(problem.rank, problem.topic) for problem in problems}


def test_a_thousand_nodes_take_a_few_rounds_and_only_the_bad_ones_are_named():
    # Node 6 lies between two slow ones, and so is slow with either neighbour.
    cluster = Simulated(
        1024, [5, 7], [100], deaf=[200], own_folder=[0], memory={300: 1e9}, clocks={400: -9}
    )

    assert cluster.check() == {
        *[(0, "folder"), (5, "slow"), (7, "slow"), (100, "all-reduce")],
        *[(200, "network"), (300, "memory"), (400, "clock")],
    }
    assert cluster.rounds["all_reduce"] <= 6
    assert len(cluster.table.for_node(9).splitlines()) < 15
    assert cluster.table.for_all().endswith("failed on n0, n5, n7, n100, n200 and n300.")


@pytest.mark.parametrize("size", range(3, 9))
def test_one_bad_node_is_found_wherever_it_is(size):
    assert Simulated(size).check() == set()
    topics = {"slow": "slow", "failing": "all-reduce", "deaf": "network", "own_folder": "folder"}
    for rank, (fault, topic) in itertools.product(range(size), topics.items()):
        assert Simulated(size, **{fault: [rank]}).check() == {(rank, topic)}


def test_a_folder_that_nobody_shares_is_one_line():
    cluster = Simulated(20, own_folder=range(20))

    assert cluster.check() == {(rank, "folder") for rank in range(20)}
    assert cluster.table.for_all().count("--checkpoint-dir is not shared") == 1


def test_a_clock_is_worth_only_a_note():
    cluster = Simulated(3, clocks={1: 60})

    assert cluster.check() == {(1, "clock")} and cluster.table.passed
