"""Which sizes a job runs on: those that `--nnodes` lists, less those on which it has failed."""

from dataclasses import replace

import pytest

from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.coordinator.assignment import assign_ranks
from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol.admin import Resize
from elastic.rendezvous.protocol.messages import (
    ExitProgress,
    FailedSize,
    Failure,
    JobSpec,
    NodeAssignment,
    NodeInfo,
    Outcome,
    ProgressReport,
    Size,
    SizeHistory,
    SnapshotHolder,
)
from elastic.rendezvous.protocol.stored import StoredJob
from elastic.rendezvous.server import admin, storage
from tests.unit.rendezvous.coordinator import harness
from tests.unit.rendezvous.coordinator.harness import hello

ERROR = "AssertionError: 40 % 3"


def running_job(least, most, nodes, max_restarts=1, **settings):
    return harness.running_job(least, most, nodes, max_restarts=max_restarts, **settings)


def fail(job, *names, code=1, **traits):
    for name in names:
        failure = Failure(name, 0, 0, 1, code, False, f"Traceback\n{ERROR}", job.now, False)
        job.nodes[name].report(ExitProgress.RUNNING, (replace(failure, **traits),), stopped=False)
        job.tell(name)
    job.settle()


def run_script(job, works_on, failing=sorted, **traits):
    """It fails on every other size, on the members that `failing` picks. Returns those sizes."""
    tried = []
    job.wait(3)
    while job.members and not job.record.outcome and len(job.members) not in works_on:
        tried.append(len(job.members))
        fail(job, *failing(job.members), **traits)
        job.wait(3)
    return tried


def take_steps(job, steps):
    progress_report = ProgressReport(
        job.record.generation.ticket, 0.0, first_step=0, step=steps, steps=steps
    )
    if job.coordinator.observe(min(job.members), progress_report, job.now):
        job.settle()


def fail_over(job, identity):
    """A new coordinator carries on from the stored record, and the nodes come to it."""
    data = storage.dump(StoredJob("job", job.spec, job.record, 0.0))
    job.coordinator = Coordinator(job.spec, identity, host_id="", has_storage=True)
    job.coordinator.restore(storage.load_job("a key", data, None).record, False, job.now)
    for name in reversed(job.nodes):
        job.coordinator.hello(hello(name, job.spec, job.nodes[name]), job.now)


def wait_of(job, name):
    return job.nodes[name].directive.wait


@pytest.mark.parametrize("failing", [sorted, min, max])
@pytest.mark.parametrize(("max_restarts", "tries"), [(0, 2), (3, 4), (1000, 4)])
def test_a_bad_size_is_given_up_at_no_cost_and_the_newcomer_waits(failing, max_restarts, tries):
    job = running_job(2, 3, "ab", max_restarts=max_restarts, set_aside_after=1)

    job.join("c")

    assert run_script(job, {2}, failing) == [3] * tries
    assert job.members == {"a", "b"}
    assert (job.record.restarts_spent, job.coordinator.quarantined()) == (0, {})
    assert ERROR in wait_of(job, "c").reason


@pytest.mark.parametrize("state_lost", [False, True])
def test_a_lasting_error_gives_the_size_up_at_once(state_lost):
    job = running_job(1, 2, "a")

    job.join("b")

    assert run_script(job, {1}, lasting=True, state_lost=state_lost) == [2]
    assert job.members == {"a"}


def test_a_state_that_a_loss_has_taken_ends_the_job_at_once():
    job = running_job(1, 3, "abc")

    job.kill("c")

    assert run_script(job, {3}, lasting=True, state_lost=True) == [2]
    assert job.record.outcome is Outcome.FAILED


def test_a_script_that_fails_on_every_size_ends_the_job():
    job = running_job(2, 3, "ab", max_restarts=1)

    job.join("c")

    assert run_script(job, set()) == [3, 3, 2, 2]
    assert job.record.outcome is Outcome.FAILED


def test_another_newcomer_may_try_the_size_that_a_broken_one_has_failed():
    job = running_job(2, 3, "ab")
    job.join("broken")
    run_script(job, {2}, lambda _: ["broken"])

    job.join("d")

    assert job.members == {"a", "b", "d"}


def test_spares_do_not_all_take_a_turn_at_a_bad_size():
    job = running_job(2, 3, "ab")

    job.join(*"cdefghij")

    assert len(run_script(job, {2})) == 6
    assert job.members == {"a", "b"}


@pytest.mark.parametrize(("code", "times", "spent"), [(1, 1, 0), (-9, 3, 3)])
def test_one_failure_or_a_few_kills_do_not_cost_the_new_size(code, times, spent):
    job = running_job(2, 3, "ab", max_restarts=3)
    job.join("c")

    for name in "abc"[:times]:
        fail(job, name, code=code)

    assert (len(job.members), job.record.restarts_spent) == (3, spent)


def test_a_size_that_is_always_killed_is_given_up_and_its_restarts_come_back():
    job = running_job(2, 3, "ab", max_restarts=3)

    job.join("c")
    run_script(job, {2}, code=-9)

    assert (job.members, job.record.restarts_spent) == ({"a", "b"}, 0)


@pytest.mark.parametrize(("steps", "nodes", "outcome"), [(1, 2, None), (2, 0, Outcome.FAILED)])
def test_a_size_that_has_trained_is_not_given_up(steps, nodes, outcome):
    job = running_job(2, 3, "ab")
    job.join("c")

    take_steps(job, steps)
    fail(job, "a")
    fail(job, "b")

    assert (len(job.members), job.record.outcome) == (nodes, outcome)


@pytest.mark.parametrize(("seconds", "nodes", "outcome"), [(29, 2, None), (30, 0, Outcome.FAILED)])
def test_a_script_without_steps_has_trained_after_the_healthy_period(seconds, nodes, outcome):
    job = running_job(2, 3, "ab", healthy_period=30)
    job.join("c")

    job.wait(seconds)
    fail(job, "a")
    fail(job, "b")

    assert (len(job.members), job.record.outcome) == (nodes, outcome)


@pytest.mark.parametrize("least", [2, 3])
def test_crashes_that_the_restarts_allow_neither_shrink_nor_end_a_resized_job(least):
    job = running_job(least, 4, "abcd", max_restarts=3)
    job.kill("d")

    for _ in range(3):
        job.wait(100)
        fail(job, *"abc")

    assert (job.members, job.record.outcome) == (set("abc"), None)


@pytest.mark.parametrize(("works_on", "tries", "nodes"), [({2, 3}, [], 3), ({2}, [3, 3], 2)])
def test_a_size_that_had_trained_before_it_was_given_up_has_one_more_trial(works_on, tries, nodes):
    job = running_job(2, 4, "abc", healthy_period=30)
    job.join("d")
    job.wait(40)
    job.kill("d")
    assert run_script(job, {2}) == [3, 3]

    job.wait(30)
    assert len(job.members) == 3
    assert run_script(job, works_on) == tries

    job.wait(100)
    assert len(job.members) == nodes


def test_the_latest_newcomer_is_the_one_that_waits():
    job = running_job(1, 3, "a")
    job.join("b")
    job.wait(3)

    job.join("c")
    run_script(job, {1, 2}, lambda _: ["b"])

    assert job.members == {"a", "b"}


def test_a_further_node_makes_a_good_size_possible_and_a_loss_falls_past_the_bad_one():
    job = running_job(2, 4, "ab")
    job.join("c")
    run_script(job, {2, 4})

    job.join("d")
    assert (run_script(job, {2, 4}), len(job.members)) == ([], 4)
    job.kill("d")
    assert (run_script(job, {2, 4}), len(job.members)) == ([], 2)


def test_with_no_good_size_left_the_job_waits_for_nodes_with_a_deadline():
    job = running_job(3, 4, "abcd")

    job.kill("d")

    assert (run_script(job, {4}), job.members) == ([3, 3], set())
    assert wait_of(job, "a").short_of_nodes and ERROR in wait_of(job, "a").reason
    job.join("e")
    assert job.members == set("abce")


@pytest.mark.parametrize(("outages", "members"), [(2, set("abc")), (3, set())])
def test_a_job_with_no_size_left_tries_again_while_its_restarts_allow(outages, members):
    job = running_job(3, 4, "abcd", max_restarts=10)
    job.kill("d")

    for _ in range(outages):
        assert (run_script(job, set()), job.members) == ([3] * 4, set())
        job.wait(60)

    assert (job.members, job.record.outcome) == (members, None)


def test_a_failover_does_not_begin_the_wait_for_that_retry_anew():
    job = running_job(3, 4, "abcd", max_restarts=10)
    job.kill("d")
    run_script(job, set())

    for successor in ("second", "third"):
        job.wait(25)
        fail_over(job, successor)
    assert job.members == set()

    job.wait(20)
    assert (job.members, job.record.retry_waited) == (set("abc"), 0)


def test_a_large_job_does_not_try_every_smaller_size():
    job = running_job(1, 32, [f"n{index}" for index in range(32)])

    job.kill("n0")

    assert run_script(job, {16, 32}, lasting=True) == [31, 30, 29]
    assert len(job.members) == 16


def test_a_resize_to_a_bad_size_goes_back_and_another_tries_again():
    job = running_job(2, 2, "abc")

    for _ in range(2):
        job.coordinator.resize(Size(3, 3))
        assert run_script(job, {2}) == [3, 3]
        assert job.members == {"a", "b"}


def test_a_large_newcomer_does_not_keep_the_job_from_going_back():
    workers = {"a": 1, "b": 1, "c": 4}
    nodes = [NodeInfo(name, name, workers[name], name, name) for name in workers]
    assignments = {
        node.id: NodeAssignment(rank, 0, 0, 0, "", node.id == "c")
        for rank, node in enumerate(nodes)
    }
    sizes = SizeHistory(2, 2, given_up=(FailedSize(3, 6, (), ""),))

    assert assign_ranks(JobSpec(2, 3), nodes, assignments, sizes).nodes == tuple(nodes[:2])


@pytest.mark.parametrize("failures_before", [1, 2])
def test_a_new_coordinator_carries_on_from_the_stored_record(failures_before):
    job = running_job(2, 3, "ab")
    job.join("c")
    for _ in range(failures_before):
        fail(job, *"abc")

    fail_over(job, "successor")

    assert run_script(job, {2}) == [3] * (2 - failures_before)
    assert job.members == {"a", "b"}


def test_a_list_of_sizes_is_followed_up_and_down():
    job = running_job(2, 8, "abc", node_counts=(2, 4, 8))
    assert wait_of(job, "c").reason.endswith("the next size in --nnodes 2,4,8 is 4")

    job.join(*"de")
    job.wait(3)
    assert len(job.members) == 4
    job.kill("a")
    job.kill("b")
    assert len(job.members) == 2


def test_a_node_with_another_list_is_refused():
    job = running_job(2, 8, "ab", node_counts=(2, 4, 8))

    other = hello("c", replace(job.spec, node_counts=()), Participant())

    assert "has --nnodes 2:8, but job job was started with --nnodes 2,4,8" in (
        job.coordinator.hello(other, job.now)
    )


def test_a_resize_takes_a_list():
    job = running_job(1, 3, "abc")

    answer = admin.apply_request(Resize("job", 2, 4, (2, 4)), job.coordinator)
    job.wait(3)

    assert (answer, len(job.members)) == ("job job is resized to 2,4", 2)


def test_rank_0_hears_of_the_spares_that_hold_snapshots():
    job = running_job(1, 1, "ab", max_restarts=10)
    holder = SnapshotHolder("secret", "a", 1)
    job.nodes["a"].set_snapshot_holder(holder)

    job.set_aside("a")

    assert (job.members, job.nodes["b"].directive.holders) == ({"b"}, (holder,))
