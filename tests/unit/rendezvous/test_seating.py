import random

from elastic.rendezvous.coordinator.assignment import seat_nodes
from elastic.rendezvous.protocol.messages import JobSpec, NodeInfo


def node(name, workers=1):
    return NodeInfo(str(name), str(name), workers, "127.0.0.1", "127.0.0.1")


def test_survivors_keep_their_order_whatever_comes_and_goes():
    for seed in range(300):
        rng = random.Random(seed)
        spec = JobSpec(1, 6, mesh=rng.choice(["dp=auto", "tp=2"]))
        nodes = []
        seats = {}
        for turn in range(8):
            nodes = [n for n in nodes if rng.random() < 0.75]
            nodes += [node((turn, i), rng.randint(1, 3)) for i in range(rng.randint(0, 3))]
            rng.shuffle(nodes)
            if seating := seat_nodes(spec, nodes, seats):
                before = [seats[n.id].group_rank for n in seating.nodes if n.id in seats]
                assert before == sorted(before), seed
                seats = seating.seats()


def test_newcomers_fill_the_holes_before_they_extend_the_job():
    a, b, c, d, x, y, z = map(node, "abcdxyz")
    seats = seat_nodes(JobSpec(1, 9), [a, b, c, d], {}).seats()

    assert seat_nodes(JobSpec(1, 9), [b, d, x, y, z], seats).nodes == (x, b, y, d, z)
    assert seat_nodes(JobSpec(1, 9), [b, d, x], seats).nodes == (x, b, d)
