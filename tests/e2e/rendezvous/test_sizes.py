"""A size on which the script cannot run, and a state that only a node with no ranks holds."""

import pytest

from tests.support.cluster import read_events
from tests.support.daemon import operate, wait_for_state
from tests.support.learning import (
    EVERY_STEP,
    TOGETHER,
    finish,
    learner,
    snapshot_buffers,
    start,
    steps_done,
    train,
)

UNMERGED = "state['position'] = elastic.PerRank(rank)"


def test_a_plain_script_goes_back_from_a_size_on_which_it_fails(cluster):
    flags = ("--max-restarts", 0, "--events", "events.jsonl")
    a = cluster.add_node("1:2", *flags)
    cluster.wait_for_generation(1)

    b = cluster.add_node("1:2", *flags)
    for number in (2, 3):
        cluster.wait_for_generation(number).on(b)[0].do("assert False, 'an odd batch'")

    back = cluster.wait_for_generation(4)
    assert back.on(a) == back.workers
    wait_for_state(b, "spare", "an odd batch")
    back.finish()
    assert (a.wait(), b.wait()) == (0, 0)
    events = read_events(cluster.folder / "events.jsonl")
    assert [event["generation"] for event in events if event["event"] == "size_given_up"] == [3]


def test_a_state_that_cannot_be_restored_on_the_new_size_is_kept(cluster):
    script = learner(before=UNMERGED)
    a = cluster.add_node("1:2", script=script)
    train(cluster, 1)

    b = cluster.add_node("1:2", script=script)
    train(cluster, 3)

    finish(cluster, a, b)
    assert steps_done(cluster) == list(range(len(steps_done(cluster))))
    assert "merge function" in a.stderr and "merge function" in b.stderr


@pytest.mark.long
def test_after_a_loss_the_state_waits_for_a_size_that_works(cluster):
    a, b = start(cluster, 2, "1:2", *EVERY_STEP, "--max-restarts=1", before="assert size == 2")
    train(cluster, 1)

    b.kill()
    wait_for_state(a, "waiting", "AssertionError")
    c = cluster.add_node("1:2", "--max-restarts=1", conf=TOGETHER, script=learner())
    train(cluster, 4)

    finish(cluster, a, c)
    assert steps_done(cluster, 4)[0] >= steps_done(cluster, 1)[-1] - 1


@pytest.mark.long
def test_the_wait_for_a_size_that_works_ends_with_the_error(cluster):
    a, b = cluster.start(2, "1:2", "--max-restarts=1", conf=f"{TOGETHER},join_timeout=5")
    cluster.wait_for_generation(1)

    b.kill()
    for number in (2, 3):
        cluster.wait_for_generation(number).workers[0].do("assert False, 'an odd batch'")

    assert a.wait() == 3
    assert "an odd batch" in a.stderr.splitlines()[-1]


@pytest.mark.long
def test_a_list_of_sizes_is_followed_shown_and_resized(cluster):
    cluster.add_node("1,3")
    cluster.wait_for_generation(1)
    wait_for_state(cluster.add_node("3, 1"), "spare")
    where = ("--endpoint", cluster.endpoint)
    assert "1/1,3" in operate(cluster, "status", *where).stdout

    operate(cluster, "resize", "job", "4, 2", *where)

    assert len(cluster.wait_for_generation(2).workers) == 2


def test_a_spare_fetches_the_state_from_the_only_member_which_is_set_aside(cluster):
    flags = ("--mesh", "dp=1", *EVERY_STEP)
    script = learner(late="job.generation == 1 and os.path.exists('die') and die()")
    member = cluster.add_node("1:2", *flags, conf="set_aside_after=1", script=script)
    train(cluster, 1)
    spare = cluster.add_node("1:2", *flags, conf="set_aside_after=1", script=script)
    wait_for_state(spare, "spare")

    (cluster.folder / "die").touch()
    train(cluster, 2)

    assert "generation 2 did step" in spare.stdout
    assert steps_done(cluster, 2)[0] >= steps_done(cluster, 1)[-1] - 1
    cluster.wait_until(lambda: not snapshot_buffers(member), "its memory to be freed", recheck=0.02)
    finish(cluster, member, spare)
