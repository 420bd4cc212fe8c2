import random

from elastic.rendezvous.coordinator.assignment import assign_ranks
from elastic.rendezvous.protocol.messages import JobSpec, NodeInfo


def node(name, workers=1):
    return NodeInfo(str(name), str(name), workers, "127.0.0.1", "127.0.0.1")


def test_survivors_keep_their_order_whatever_comes_and_goes():
    for seed in range(300):
        rng = random.Random(seed)
        spec = JobSpec(1, 6, mesh=rng.choice(["dp=auto", "tp=2"]))
        nodes = []
        assignments = {}
        for turn in range(8):
            nodes = [n for n in nodes if rng.random() < 0.75]
            nodes += [node((turn, i), rng.randint(1, 3)) for i in range(rng.randint(0, 3))]
            rng.shuffle(nodes)
            if ranks := assign_ranks(spec, nodes, assignments):
                before = [assignments[n.id].group_rank for n in ranks.nodes if n.id in assignments]
                assert before == sorted(before), seed
                assignments = ranks.by_node()


def test_newcomers_fill_the_holes_before_they_extend_the_job():
    a, b, c, d, x, y, z = map(node, "abcdxyz")
    assignments = assign_ranks(JobSpec(1, 9), [a, b, c, d], {}).by_node()

    assert assign_ranks(JobSpec(1, 9), [b, d, x, y, z], assignments).nodes == (x, b, y, d, z)
    assert assign_ranks(JobSpec(1, 9), [b, d, x], assignments).nodes == (x, b, d)
