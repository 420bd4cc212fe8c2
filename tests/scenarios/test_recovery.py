"""A `job.steps` loop gets its state back after a failure. The learner checks that it is right."""

from tests.learning import TOGETHER, finish, learner, start, steps_done, train

EVERY_STEP = ("--snapshot-every", 1)


def test_a_killed_worker_resumes_from_its_own_nodes_memory(cluster):
    script = learner(settings="total = 9", late="at(1, 5) and die()")

    node = cluster.run("--nproc-per-node", 3, "--max-restarts", 1, *EVERY_STEP, *script)

    assert "resuming at step 5, from memory" in node.stderr
    assert steps_done(cluster, 2) == [5, 6, 7, 8]


def test_a_lost_nodes_pieces_come_from_a_peer_onto_fewer_nodes_and_then_newcomers(cluster):
    a, b, c = start(cluster, 3, "2:3", *EVERY_STEP)
    train(cluster, 1)

    b.kill()
    train(cluster, 2)
    a.kill()
    others = [cluster.add_node("2:3", *EVERY_STEP, conf=TOGETHER, script=learner()) for _ in "de"]
    train(cluster, 3)

    finish(cluster, c, *others)
    assert c.stderr.count("from memory") == 2
    for before, after in [(1, 2), (2, 3)]:
        assert steps_done(cluster, after)[0] >= steps_done(cluster, before)[-1] - 1
