"""A job's history, for what no short test has: many nodes and failures, and time that passes."""

from dataclasses import replace

import pytest

from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.messages import Directive, ExitProgress, Failure
from elastic.rendezvous.protocol.stored import StoredJob
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.admin import describe_job
from elastic.rendezvous.server.history import JobHistory
from tests.unit.rendezvous.coordinator.harness import Job, hello


class WatchedJob(Job):
    """Its history follows every pass, and Unix time is the simulated clock."""

    def __init__(self, least, most, names):
        super().__init__(least, most, max_restarts=1000, set_aside_after=0)
        self.history = JobHistory(self.coordinator)
        self.stored = StoredJob("job", self.spec, self.record, updated=0.0)
        self.join(*names)
        self.wait(2)

    @property
    def view(self):
        return describe_job(self.stored, self.coordinator)

    def obey(self, name, directive):
        self.follow()
        super().obey(name, directive)

    def settle(self):
        super().settle()
        self.follow()

    def follow(self):
        if self.history.follow() or self.record is not self.stored.record:
            self.stored = self.history.update(self.stored, self.now)

    def crash(self, name, traceback):
        failure = Failure(name, 0, 0, 1, 1, False, traceback, self.now, False)
        self.nodes[name].report(ExitProgress.RUNNING, (failure,), stopped=False)

    def restart_coordinator(self):
        self.stored = storage.load_job("job", storage.dump(self.stored), None)
        self.coordinator = Coordinator(self.spec, "next", host_id="")
        self.coordinator.restore(self.stored.record, False, self.now)
        self.history = JobHistory(self.coordinator)

    def reconnect(self):
        for name, node in self.nodes.items():
            self.coordinator.hello(hello(name, self.spec, node), self.now)
        self.settle()


def test_endless_failures_grow_neither_the_directives_nor_the_stored_job():
    job = WatchedJob(1, 1, "a")

    for number in range(150):
        job.crash("a", "\x1b模" * 8000 + f"\nOSError: {number}")
        job.tell("a")
        job.wait(0.1)

    failed = job.view.generations[:-1]
    assert [each.error for each in failed] == [f"OSError: {n}" for n in range(51, 150)]
    assert [bool(each.traceback) for each in failed] == [False] * 95 + [True] * 4
    assert len(storage.dump(job.stored)) < 150_000
    assert len(codec.encode_to_node(Directive(job.record))) < 400


def test_a_mass_loss_is_one_line_and_says_that_it_is_not_all():
    names = [f"gpu{number}" for number in range(300)]
    job = WatchedJob(300, 300, names)

    for name in names[1:]:
        job.kill(name)

    assert [each.node for each in job.view.departures] == names[-256:]
    assert "and 248 more were lost (connection closed); more went before" in job.view.reason


def test_the_next_generation_names_all_whose_loss_led_to_it_and_no_earlier_spare():
    job = WatchedJob(2, 3, "abc")
    job.join("spare")
    job.kill("spare")
    job.wait(1)
    job.silent = {"a"}
    job.kill("b")
    job.wait(6)

    job.join("d")
    job.wait(3)

    cause = "b was lost (connection closed); a was lost (no heartbeat for 5 s)"
    assert job.view.generations[1].reason == job.view.generations[0].end_reason == cause


def test_a_crash_while_the_coordinator_is_away_ends_the_generation_then():
    job = WatchedJob(1, 1, "a")
    job.wait(21)
    job.crash("a", "OSError: disk")
    job.now += 240

    job.restart_coordinator()
    job.reconnect()
    job.wait(2)

    first, second = job.view.generations
    assert (first.ended, first.error) == (pytest.approx(23), "OSError: disk")
    assert second.started >= 263


def test_an_earlier_versions_record_ends_when_it_was_last_written():
    job = WatchedJob(1, 1, "a")
    job.kill("a")
    (generation,) = job.stored.generations
    generations = (replace(generation, ended=None, end_reason=""),)
    job.stored = replace(job.stored, generations=generations, departures=(), attended=0.0)
    job.now += 240

    job.restart_coordinator()
    job.settle()

    assert job.view.generations[0].ended == 2
    assert job.view.reason.startswith("a was lost (connection closed)")
