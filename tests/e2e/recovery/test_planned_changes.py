"""A join, a drain, a resize or SIGTERM lets the step finish, and no step is done twice."""

import signal

import pytest

import elastic
from tests.support.daemon import operate, wait_for_state
from tests.support.learning import (
    EVERY_STEP,
    finish,
    learner,
    no_step_was_repeated,
    snapshot_buffers,
    start,
    step_in,
    steps_done,
    train,
)

STOPPED = 128 + signal.SIGTERM
# So that only a hand-over can have brought the last steps along.
SELDOM = ("--snapshot-every", 10**6, "--snapshot-replicas", 0)


def test_a_join_a_notice_a_resize_and_a_drain_repeat_no_step(cluster):
    def join():
        return cluster.add_node("1:3", *SELDOM, script=learner())

    where = ("--endpoint", cluster.endpoint)
    a = join()
    train(cluster, 1)
    b = join()
    train(cluster, 2)
    c = join()
    train(cluster, 3)
    a.signal(signal.SIGTERM)
    assert a.wait() == STOPPED
    train(cluster, 4)
    # The node that becomes a spare serves its pieces, and lets go of them afterwards.
    operate(cluster, "resize", "job", "1", *where)
    train(cluster, 5)
    cluster.wait_until(lambda: not snapshot_buffers(c), "the spare to let go", recheck=0.02)
    operate(cluster, "resize", "job", "1:2", *where)
    train(cluster, 6)
    operate(cluster, "drain", "job", c.name, *where)
    assert c.wait() == STOPPED
    train(cluster, 7)

    finish(cluster, b)
    assert no_step_was_repeated(cluster)
    output = "".join(node.output for node in (a, b, c))
    assert output.count("has finished") == 1 and "Traceback" not in output


def test_a_value_that_only_rank_0_has_changed_does_not_spoil_a_hand_over(cluster):
    hooks = {"before": "state['best'] = 0", "late": "at(0, 2) and state.update(best=7)"}
    nodes = start(cluster, 2, "1:2", *SELDOM, after="print('best is', state['best'])", **hooks)
    train(cluster, 1)
    leaves, stays = sorted(nodes, key=lambda node: "did step" not in node.stdout)

    leaves.signal(signal.SIGTERM)

    assert leaves.wait() == STOPPED
    train(cluster, 2)
    finish(cluster, stays)
    assert no_step_was_repeated(cluster) and "best is 7" in stays.stdout


@pytest.mark.parametrize("workers_too", [False, True])
@pytest.mark.long_except("True")
def test_when_every_node_gets_sigterm_the_job_resumes_from_its_last_step(cluster, workers_too):
    flags = (*SELDOM, "--checkpoint-dir", "saved")
    nodes = start(cluster, 2, "2", *flags)
    train(cluster, 1)

    # As Slurm does.
    others = [process for node in nodes for process in node.descendants()] * workers_too
    for process in (*(node.process for node in nodes), *others):
        process.send_signal(signal.SIGTERM)

    assert [node.wait() for node in nodes] == [STOPPED] * 2
    assert not any("has finished" in node.stdout for node in nodes)
    done = len(steps_done(cluster))
    assert step_in(elastic.checkpoint.latest(cluster.folder / "saved")) == done
    again = cluster.run(*flags, *learner(settings=f"total = {done + 2}"))
    assert f"resuming at step {done}, from {cluster.folder}/saved/" in again.stderr
    assert no_step_was_repeated(cluster)


def test_notices_that_come_one_after_another_lose_nothing(cluster):
    wait = """
print("starting", job.generation)
while job.generation == 2 and not os.path.exists("go"): time.sleep(0.01)
"""
    a, b, c = start(cluster, 3, "1:3", *SELDOM, before=wait)
    train(cluster, 1)
    b.signal(signal.SIGTERM)
    a.wait_for("starting 2")
    c.wait_for("starting 2")

    # It holds the only copy of its own pieces and of b's, and its worker has yet to read them.
    c.signal(signal.SIGTERM)
    a.wait_for_event("leave", node=c.name)
    (cluster.folder / "go").touch()

    train(cluster, 3)
    finish(cluster, a)
    assert no_step_was_repeated(cluster)


def test_a_spare_that_replaces_every_member_waits_for_their_checkpoint(cluster):
    flags = (*SELDOM, "--checkpoint-dir", "saved", "--grow-interval=never")
    first = cluster.add_node("1:2", *flags, script=learner())
    train(cluster, 1)
    spare = cluster.add_node("1:2", *flags, script=learner())
    wait_for_state(spare, "spare")

    first.signal(signal.SIGTERM)

    train(cluster, 2)
    finish(cluster, spare)
    assert no_step_was_repeated(cluster)


@pytest.mark.long
def test_a_node_that_freezes_during_a_hand_over_is_not_waited_for(cluster):
    flags = (*EVERY_STEP, "--shutdown-timeout", 3600)
    a, b = start(cluster, 2, "1:2", *flags, early="at(None, 6) and hang()")
    b.wait_for("hanging")
    operate(cluster, "resize", "job", "1", "--endpoint", cluster.endpoint)
    wait_for_state(a, "member", "resized")

    b.signal(signal.SIGSTOP)

    assert a.wait_for_event("resume", source="memory")["step"] in (5, 6)
    finish(cluster, a)


def test_if_the_step_cannot_finish_in_time_the_last_snapshot_serves(cluster):
    flags = (*EVERY_STEP, "--shutdown-timeout", 0.5)
    a, b = start(cluster, 2, "1:2", *flags, early="at(None, 6) and hang()")
    b.wait_for("hanging")

    b.signal(signal.SIGTERM)

    assert b.wait() == STOPPED
    assert "the step did not finish in time, so the last snapshot serves" in b.stderr
    assert a.wait_for_event("resume", source="memory")["step"] in (5, 6)
    finish(cluster, a)


def test_a_step_that_is_longer_than_the_grace_period_is_warned_of_at_once(cluster):
    script = learner(settings="total = 3; step_time = 0.1")

    node = cluster.run("--shutdown-timeout", 0.05, *script)

    assert node.stderr.count("of --shutdown-timeout, so SIGTERM may lose steps") == 1


def test_sigterm_to_one_worker_alone_is_a_failure_that_loses_no_step(cluster):
    script = learner(settings="total = 40", early="at(1, 3) and os.kill(os.getpid(), 15)")

    node = cluster.run("--nproc-per-node", 2, "--max-restarts", 1, *SELDOM, *script)

    assert "was killed by SIGTERM" in node.stderr
    assert steps_done(cluster) == list(range(40))
