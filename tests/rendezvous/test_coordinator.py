"""The coordinator's timing, which only a simulated clock can pin."""

import math
from dataclasses import replace

import pytest

from elastic.rendezvous.admission import malformed
from elastic.rendezvous.coordinator import Coordinator
from elastic.rendezvous.messages import (
    PROTOCOL_VERSION,
    Directive,
    Failure,
    Halt,
    Hello,
    JobSpec,
    NodeInfo,
    Outcome,
    Progress,
    Proposal,
    Store,
)
from elastic.rendezvous.participant import Participant


def hello(name, spec, participant):
    info = NodeInfo(name, name, 1, "127.0.0.1", "127.0.0.1")
    return Hello(PROTOCOL_VERSION, "job", spec, info, 1, participant.status, participant.record)


class Job:
    """Nodes that answer at once, over a network that takes no time."""

    def __init__(self, least, most, **settings):
        self.spec = JobSpec(least, most, **settings)
        self.coordinator = Coordinator(self.spec, "c", host_id="")
        self.nodes, self.silent = {}, set()
        self.now = 0.0
        self.messages = 0

    @property
    def record(self):
        return self.coordinator.record

    @property
    def number(self):
        return self.record.generation.number if self.record.generation else 0

    def join(self, *names, warm=True):
        for name in names:
            node = self.nodes[name] = Participant()
            if warm:
                node.warmed()
            assert self.coordinator.hello(hello(name, self.spec, node), self.now) is None
            self.settle()

    def tell(self, name):
        self.coordinator.update(name, self.nodes[name].status, self.now)

    def fail(self, name, secondary=False):
        failure = Failure(name, 0, 0, 1, 1, False, "", self.now, secondary)
        self.nodes[name].report(Progress.RUNNING, (failure,), stopped=False)
        self.tell(name)
        self.settle()

    def wait(self, duration):
        for _ in range(round(duration * 10)):
            self.now = round(self.now + 0.1, 1)
            for name in self.nodes.keys() - self.silent:
                self.coordinator.heartbeat(name, self.now)
            self.settle()

    def settle(self):
        self.coordinator.advance(self.now)
        while outbox := self.coordinator.take_outbox():
            for name, message in outbox:
                if isinstance(message, Directive) and name not in self.silent:
                    self.messages += 1
                    self.obey(name, message)
            self.coordinator.advance(self.now)

    def obey(self, name, directive):
        node = self.nodes[name]
        node.receive(directive)
        match action := node.next_action():
            case Proposal():
                node.promise(action, Store(name, 1, True))
            case Halt():
                node.report(node.status.work.progress, node.status.work.failures, stopped=True)
        self.tell(name)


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
    job.nodes["b"].warmed()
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
    job = Job(1, 2, max_restarts=1, healthy_period=60, last_call_timeout=0)
    job.join("a")
    job.fail("a")
    job.wait(30)
    job.join("b")
    job.wait(healthy)

    job.fail("b")

    assert job.record.outcome is outcome


def test_a_crowd_of_arrivals_costs_a_few_messages_for_each_node():
    job = Job(300, 300)

    job.join(*map(str, range(300)))

    assert job.number == 1
    assert job.messages <= 4 * 300


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"protocol_version": 99}, "speaks protocol 99"),
        ({"job": "j" * 257}, "a job id must have 1 to 256 characters"),
        ({"spec": JobSpec(3, 2)}, "--nnodes must be within"),
        ({"spec": JobSpec(1, 2, mesh="zz=1")}, "zz"),
        ({"spec": JobSpec(1, 2, heartbeat_timeout=math.nan)}, "out of range"),
    ],
)
def test_a_malformed_hello_is_refused(change, reason):
    good = hello("a", JobSpec(1, 2), Participant())

    assert malformed(good) is None
    assert reason in malformed(replace(good, **change))
