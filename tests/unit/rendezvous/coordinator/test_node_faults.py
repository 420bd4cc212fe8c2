"""What becomes of a job when a node has no device, or differs from the others."""

import pytest

from elastic.rendezvous.coordinator import attribution
from elastic.rendezvous.protocol.messages import ExitProgress, Failure, NodeFault, Outcome
from tests.unit.rendezvous.coordinator.harness import running_job

any_fault = pytest.mark.parametrize("fault", NodeFault)


def fail(job, fault, *names):
    """All at once, and later than a lasting error on the node of rank 0."""
    for name in job.members:
        own = fault if name in names else None
        time = job.now + (name in names)
        failure = Failure(name, 0, 0, 1, 1, False, "why", time, False, lasting=True, node_fault=own)
        job.nodes[name].report(ExitProgress.RUNNING, (failure,), stopped=False)
        job.tell(name)
    job.settle()


@any_fault
def test_every_faulty_node_is_set_aside_at_once_and_at_no_cost(fault):
    job = running_job(1, 4, "abcd", max_restarts=0, set_aside_after=0)

    fail(job, fault, "a", "c")

    assert (job.number, job.members) == (2, {"b", "d"})
    assert job.record.restarts_spent == 0
    assert job.record.sizes.given_up == ()


@any_fault
def test_a_faulty_replacement_leaves_the_job_waiting_for_another(fault):
    job = running_job(2, 2, "ab", max_restarts=0)
    job.kill("b")
    job.join("faulty")

    fail(job, fault, "faulty")

    job.wait(5)
    assert (job.number, job.record.outcome) == (2, None)
    job.join("c")
    assert job.members == {"a", "c"}


@any_fault
@pytest.mark.parametrize(("least", "faulty"), [(2, "b"), (1, "ab")])
def test_a_launch_that_cannot_work_fails_at_once(fault, least, faulty):
    job = running_job(least, 2, "ab", max_restarts=0)

    fail(job, fault, *faulty)

    assert job.record.outcome is Outcome.FAILED


def test_a_lone_node_tries_its_device_again_while_it_has_restarts():
    job = running_job(1, 1, "a", max_restarts=1)

    fail(job, NodeFault.DEVICE, "a")
    assert (job.number, job.record.outcome) == (2, None)

    fail(job, NodeFault.DEVICE, "a")
    assert job.record.outcome is Outcome.FAILED


@pytest.mark.parametrize(
    ("fault", "successors"), [(NodeFault.MISMATCH, {"b"}), (NodeFault.DEVICE, set())]
)
def test_a_node_that_only_differs_takes_over_once_the_others_have_gone(fault, successors):
    job = running_job(1, 2, "ab")
    fail(job, fault, "b")
    job.fail("a")
    assert job.members == {"a"}

    job.kill("a")

    assert job.members == successors


def test_faulty_nodes_that_the_record_cannot_hold_are_told_to_leave(monkeypatch):
    monkeypatch.setattr(attribution, "MOST_SET_ASIDE", 1)
    job = running_job(1, 3, "abc")

    fail(job, NodeFault.DEVICE, "b", "c")

    assert job.members == {"a"}
    assert job.nodes["b"].leaving
