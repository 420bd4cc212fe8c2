"""The coordinator's timing and its answers to orders, on a simulated clock."""

import math
from dataclasses import replace

import pytest

from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.coordinator.membership import find_malformed
from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.etcd.failover import could_end_wait
from elastic.rendezvous.protocol.messages import (
    ExitProgress,
    JobSpec,
    Outcome,
    Size,
)
from tests.unit.rendezvous.coordinator.harness import Job, hello, running_job


def test_each_arrival_renews_the_last_call():
    job = Job(2, 5)
    job.join("a", "b")
    job.wait(1.5)
    job.join("c")

    job.wait(1.9)
    assert job.number == 0
    job.wait(0.1)
    assert (job.number, job.record.generation.nodes) == (1, 3)


def test_a_node_that_never_warms_up_delays_the_others_for_a_minute():
    job = Job(2, 4)
    job.join("a", "b")
    job.join("cold", warm=False)

    job.wait(61.9)
    assert job.number == 0
    job.wait(0.1)
    assert job.record.generation.nodes == 2


def test_the_job_trains_on_until_a_newcomer_is_warm():
    job = Job(1, 2)
    job.join("a")
    job.wait(2)
    job.join("b", warm=False)

    job.wait(300)
    assert (job.number, job.record.halt) == (1, None)
    job.nodes["b"].mark_warm()
    job.tell("b")
    job.settle()
    assert (job.number, job.record.generation.reason) == (2, "b joined")


def test_the_job_grows_no_more_often_than_the_grow_interval():
    job = Job(1, 4, grow_interval=100)
    job.join("a")
    job.wait(2)
    job.join("b", "c")

    job.wait(99.9)
    assert job.nodes["b"].directive.wait.reason.endswith("grows at most every 100 s")
    job.wait(0.1)
    assert (job.number, job.record.generation.nodes) == (2, 3)


def test_a_loss_needs_no_last_call():
    job = Job(2, 4)
    job.join("a", "b", "c")
    job.wait(2)

    job.coordinator.disconnect("b", job.now)
    job.settle()

    assert (job.number, job.record.generation.nodes) == (2, 2)


def test_silence_is_a_loss_after_five_seconds():
    job = Job(1, 2)
    job.join("a", "b")
    job.silent.add("b")

    job.wait(4.9)
    assert job.number == 1
    job.wait(0.1)
    assert job.record.generation.reason == "b was lost (no heartbeat for 5 s)"


def test_a_spare_waits_out_the_grace_period_when_a_whole_generation_goes_silent():
    job = Job(1, 1, grace_period=60)
    job.join("member", "spare")
    job.silent.add("member")

    job.wait(69.9)
    assert "silent nodes of generation 1" in job.nodes["spare"].directive.wait.reason
    job.wait(0.1)
    assert job.number == 2


def test_one_closed_connection_does_not_prove_that_a_silent_generation_has_stopped():
    job = Job(2, 2, grace_period=60)
    job.join("reset", "silent", "spare", "second spare")
    job.silent |= {"reset", "silent"}
    job.kill("reset")
    del job.nodes["silent"]

    job.wait(69.9)
    assert job.number == 1
    job.wait(0.1)
    assert job.number == 2


def test_a_broken_connection_waits_a_second_for_its_cause():
    job = Job(2, 2)
    job.join("a", "b")

    job.fail("a", secondary=True)
    job.wait(0.9)
    assert job.record.halt is None
    job.wait(0.1)
    assert job.record.outcome is Outcome.FAILED


@pytest.mark.parametrize(("healthy", "outcome"), [(29, Outcome.FAILED), (30, None)])
def test_healthy_time_adds_up_across_generations_to_refill_the_restarts(healthy, outcome):
    job = Job(1, 1, max_restarts=1, healthy_period=60, last_call_timeout=0)
    job.join("a", "b")
    job.fail("a")
    job.wait(30)
    job.kill("a")
    job.wait(healthy)

    job.fail("b")

    assert job.record.outcome is outcome


def test_a_crowd_of_arrivals_costs_a_few_messages_for_each_node():
    job = Job(300, 300)

    job.join(*map(str, range(300)))

    assert job.number == 1
    assert job.messages <= 4 * 300


def test_a_node_that_fails_twice_in_a_row_is_set_aside():
    job = running_job(2, 3, "abc")

    job.fail("b")
    assert job.members == {"a", "b", "c"}
    job.fail("b")
    job.wait(60)

    assert job.members == {"a", "c"}
    assert "failed 2 times in a row" in job.coordinator.quarantined()["b"].reason


def test_nodes_that_take_turns_to_fail_are_not_set_aside():
    job = running_job(2, 3, "abc")

    for name in "abab":
        job.fail(name)

    assert job.members == {"a", "b", "c"}
    assert job.record.restarts_spent == 4


@pytest.mark.parametrize(
    ("least", "settings"), [(2, {}), (1, {"set_aside_after": 0}), (1, {"mesh": "dp=auto,pp=2"})]
)
def test_a_node_is_not_set_aside_if_it_is_needed_or_that_is_turned_off(least, settings):
    job = running_job(least, 2, "ab", **settings)

    for _ in range(4):
        job.fail("b")

    assert (job.members, job.coordinator.quarantined()) == ({"a", "b"}, {})


def test_a_long_healthy_run_clears_a_strike():
    job = running_job(1, 2, "ab", healthy_period=30)
    job.fail("b")
    job.wait(30)

    job.fail("b")

    assert job.members == {"a", "b"}


def test_a_node_returns_once_it_is_healthy():
    job = running_job(1, 2, "ab")
    job.set_aside("b")

    job.check_health("b", "its GPU is gone")
    job.wait(10)
    assert job.members == {"a"}
    job.check_health("b")

    assert (job.members, job.coordinator.quarantined()) == ({"a", "b"}, {})


def test_an_old_clean_bill_of_health_does_not_count_again():
    job = running_job(1, 2, "ab")
    job.set_aside("b")
    job.check_health("b")

    job.set_aside("b")
    job.wait(10)

    assert job.members == {"a"}


@pytest.mark.parametrize(("problem", "members"), [("", {"a", "b"}), ("its GPU is gone", set())])
def test_a_node_set_aside_is_recalled_in_need_unless_it_is_unhealthy(problem, members):
    job = running_job(2, 3, "abc")
    job.set_aside("b")
    if problem:
        job.check_health("b", problem)

    job.kill("c")
    job.wait(3)

    assert job.members == members


def test_a_drained_member_gives_its_seat_to_a_spare_at_no_cost():
    job = running_job(2, 2, "abc")
    assignment = job.coordinator.assignments["a"].group_rank

    job.coordinator.drain("a")
    job.settle()

    assert (job.number, job.coordinator.assignments["c"].group_rank) == (2, assignment)
    assert job.record.generation.reason == "a is leaving (drained)"
    assert job.record.restarts_spent == 0


def test_draining_a_spare_disturbs_no_member():
    job = running_job(2, 2, "abc")

    job.coordinator.drain("c")
    job.wait(10)

    assert job.nodes["c"].leaving
    assert (job.number, job.record.halt) == (1, None)


@pytest.mark.parametrize(
    ("size", "number", "members"),
    [(Size(1, 2), 2, "ab"), (Size(1, 4), 2, "abcd"), (Size(3, 3), 1, "abc"), (Size(5, 6), 1, "")],
)
def test_a_resize_restarts_the_job_only_if_it_must(size, number, members):
    job = running_job(2, 3, "abcd")

    job.coordinator.resize(size)
    job.wait(3)

    assert (job.number, job.members) == (number, set(members))
    assert job.record.restarts_spent == 0


def test_a_resize_withdraws_a_proposal_of_the_old_size():
    job = Job(3, 3)
    job.join("a", "b")
    job.silent.add("b")
    job.join("c")

    job.coordinator.resize(Size(1, 1))
    job.silent.clear()
    job.settle()

    assert (job.number, job.members) == (1, {"a"})


def test_a_stop_waits_for_every_members_workers():
    job = running_job(2, 2, "ab")
    job.silent.add("b")

    job.coordinator.stop()
    job.settle()
    assert (job.nodes["a"].working, job.record.outcome) == (False, None)
    job.obey("b", job.coordinator.table.nodes["b"].last_directive)
    job.settle()

    assert (job.nodes["b"].working, job.record.outcome) == (False, Outcome.STOPPED)


def test_a_stop_does_not_wait_out_the_grace_period():
    job = running_job(1, 1, ["member", "spare"])
    job.silent.add("member")
    job.wait(6)

    job.coordinator.stop()
    job.settle()

    assert job.record.outcome is Outcome.STOPPED


def test_a_job_that_waits_for_nodes_can_be_stopped():
    job = Job(2, 2)
    job.join("a")

    job.coordinator.stop()
    job.settle()

    assert job.nodes["a"].record.outcome is Outcome.STOPPED


@pytest.mark.parametrize(
    ("order", "field", "value"),
    [
        (lambda coordinator: coordinator.resize(Size(1, 1)), "resized", Size(1, 1)),
        (Coordinator.stop, "stop_ordered", True),
    ],
)
def test_an_order_outlives_the_record_that_a_survivor_brings_later(order, field, value):
    job = running_job(2, 2, "ab")
    successor = Coordinator(job.spec, "successor", host_id="")

    order(successor)
    successor.hello(hello("a", job.spec, job.nodes["a"]), job.now)

    assert successor.record.generation == job.record.generation
    assert getattr(successor.record, field) == value


def test_a_host_may_be_deposed_only_while_it_is_short_of_nodes():
    job = Job(2, 4, last_call_timeout=30)

    job.join("a")
    assert could_end_wait(job.record, None)
    job.join("b", warm=False)
    assert not could_end_wait(job.record, None)
    job.nodes["b"].mark_warm()
    job.tell("b")
    job.wait(29)
    assert (job.number, could_end_wait(job.record, None)) == (0, False)
    job.wait(1)
    assert (job.number, could_end_wait(job.record, None)) == (1, False)
    job.kill("b")
    assert could_end_wait(job.record, None)


def test_a_member_may_depose_a_host_that_has_lost_every_member_and_a_spare_may_not():
    job = running_job(2, 2, ["a", "b", "spare"])
    work = job.nodes["a"].status.worker_group
    job.silent.add("a")
    job.wait(1)
    job.silent.add("b")

    job.wait(4.5)
    assert job.record.halt and not could_end_wait(job.record, work)
    job.wait(1)
    assert could_end_wait(job.record, work)
    assert not could_end_wait(job.record, None)


@pytest.mark.parametrize(("run", "number"), [("c", 2), ("another run", 1)])
def test_nodes_know_better_than_storage_that_has_gone_back(run, number):
    job = running_job(2, 3, "abc")
    snapshot = replace(job.record, run=run, version=99)
    job.kill("c")
    job.coordinator = Coordinator(job.spec, "successor", host_id="", has_storage=True)

    job.coordinator.restore(snapshot, False, job.now)
    for name, node in job.nodes.items():
        job.coordinator.hello(hello(name, job.spec, node), job.now)
    job.wait(10)

    assert job.number == number
    assert job.record.version > snapshot.version
    assert [node.working for node in job.nodes.values()] == [number == 2] * 2


def test_only_the_last_node_to_finish_knows_by_itself_that_the_job_has():
    job = running_job(3, 3, "abc")

    for name, node in job.nodes.items():
        assert not node.finished
        node.report(ExitProgress.ALL_SUCCEEDED, (), stopped=False)
        assert (node.finished, node.finished_last) == (True, name == "c")
        job.tell(name)
        job.settle()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"protocol_version": 99}, "speaks protocol 99"),
        ({"job": "j" * 257}, "a job id must have 1 to 256 characters"),
        ({"spec": JobSpec(3, 2)}, "--nnodes must be within"),
        ({"spec": JobSpec(1, 4, node_counts=(4, 0))}, "--nnodes must be within"),
        ({"spec": JobSpec(1, 2, mesh="zz=1")}, "zz"),
        ({"spec": JobSpec(1, 2, heartbeat_timeout=math.nan)}, "out of range"),
    ],
)
def test_a_malformed_hello_is_refused(change, reason):
    good = hello("a", JobSpec(1, 2), Participant())

    assert find_malformed(good) is None
    assert reason in find_malformed(replace(good, **change))
