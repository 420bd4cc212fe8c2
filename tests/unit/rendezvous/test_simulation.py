import math
from collections import Counter
from dataclasses import replace

import pytest

from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.coordinator import assignment, attribution, size_trial
from elastic.rendezvous.coordinator.generation import GenerationState
from elastic.rendezvous.coordinator.quorum import Quorum
from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.etcd.election import LeaderLease
from elastic.rendezvous.protocol import voters
from tests.unit.rendezvous.simulation import etcd, simulate
from tests.unit.rendezvous.simulation.failover import FailoverResolver, Folder
from tests.unit.rendezvous.simulation.invariants import DurableInvariants
from tests.unit.rendezvous.simulation.server import Registry
from tests.unit.rendezvous.simulation.world import Task

BATCH = 500
SCHEDULES = {"embedded": 500, "failover": 500, "etcd": 0, "daemon": 0}
LONG_SCHEDULES = 10_000

# The least number of schedules in a batch that must get that far.
REACHED = {
    "generation started after a failover": 75,
    "node set aside": 20,
    "generation started after a size was given up": 10,
    "node trained again after its cool-down": 3,
}
REACHED_WITH_FAILOVER = {
    "generation started after a failover": 200,
    "node set aside": 15,
    "generation started after a size was given up": 10,
    "coordinator moved": 200,
    "job handed back": 150,
    "witness stood in for a majority": 5,
    "witness taken by a rival": 2,
    "quorum forced": 5,
}
REACHED_WITH_ETCD = REACHED | {
    "lease of the host expired": 150,
    "reply to a write lost": 30,
    "late request": 75,
    "frozen with a write in hand": 30,
    "Resize acknowledged": 30,
    "Drain acknowledged": 30,
}


@pytest.mark.parametrize(
    ("mode", "first"),
    [
        pytest.param(mode, first, marks=[pytest.mark.long] * (first >= schedules))
        for mode, schedules in SCHEDULES.items()
        for first in range(0, LONG_SCHEDULES, BATCH)
    ],
)
def test_no_schedule_of_faults_breaks_an_invariant(mode, first):
    reached = Counter()
    for seed in range(first, first + BATCH):
        reached.update(simulate(mode, seed).world.seen.keys())

    wanted = {"embedded": REACHED, "failover": REACHED_WITH_FAILOVER}.get(mode, REACHED_WITH_ETCD)
    assert not {what: reached[what] for what, least in wanted.items() if reached[what] < least}


@pytest.mark.long_except("etcd")
@pytest.mark.parametrize("mode", ["etcd", "daemon"])
def test_no_schedule_of_the_first_few_breaks_an_invariant(mode):
    stories = [simulate(mode, seed).world.seen for seed in range(150)]

    assert set(REACHED_WITH_ETCD) <= {what for seen in stories for what in seen}


@pytest.mark.parametrize("mode", SCHEDULES)
def test_a_seed_tells_the_same_story_every_time(mode):
    for seed in range(5):
        assert simulate(mode, seed).world.story == simulate(mode, seed).world.story


def forget_acknowledgements(monkeypatch):
    forgetful = property(lambda self: 0, lambda self, value: None)
    monkeypatch.setattr(Coordinator, "_highest_number", forgetful, raising=False)


def start_while_silent_nodes_may_train(monkeypatch):
    never = property(lambda self: None, lambda self, value: None)
    monkeypatch.setattr(GenerationState, "silent_since", never, raising=False)


def blame_before_everyone_has_answered(monkeypatch):
    monkeypatch.setattr(GenerationState, "over_at", lambda *_, **__: -math.inf)


def never_evict(monkeypatch):
    monkeypatch.setattr(Coordinator, "disconnect", lambda *_: None)
    monkeypatch.setattr(Coordinator, "_evict_silent", lambda *_: math.inf)


def never_set_aside(monkeypatch):
    settle = attribution.attribute_failure
    monkeypatch.setattr(
        attribution, "attribute_failure", lambda *past: settle(*past[:2], lambda node: False)
    )


def never_end_a_cool_down(monkeypatch):
    monkeypatch.setattr(Participant, "report_health", lambda *_: None)


def never_give_up_a_size(monkeypatch):
    monkeypatch.setattr(size_trial, "counts_against_size", lambda *_: False)


def give_up_a_size_at_once(monkeypatch):
    monkeypatch.setattr(size_trial, "MOST_FAILURES_TO_GIVE_UP", 1)


def form_a_size_that_was_given_up(monkeypatch):
    monkeypatch.setattr(assignment, "find_failed_size", lambda *_: None)


def go_on_with_any_voter(monkeypatch):
    def count(self, voter_set, poll):
        poll.voter_ids.update(peer.id for peer in voter_set.voters if self._can_vote(peer.id))

    monkeypatch.setattr(Quorum, "_count", count)


def forget_open_proposals(monkeypatch):
    learn = Quorum.learn
    monkeypatch.setattr(
        Quorum, "learn", lambda self, known: learn(self, [each for each in known if each.started])
    )


def take_an_exit_without_its_votes(monkeypatch):
    after_exit = voters.after_exit

    def without_them(peer_id, last_record, known):
        return after_exit(peer_id, replace(last_record, voter_sets=()), known)

    monkeypatch.setattr(voters, "after_exit", without_them)


def let_a_majority_skip_the_witness(monkeypatch):
    claim = Folder.claim

    def only_if_outvoted(self, ballot, record):
        return claim(self, ballot, record) if ballot.outvoted_in else ("", ())

    monkeypatch.setattr(Folder, "claim", only_if_outvoted)


def take_any_folder_for_a_witness(monkeypatch):
    monkeypatch.setattr(Folder, "is_shared", lambda *_: True)


def never_look_for_a_rival(monkeypatch):
    monkeypatch.setattr(FailoverResolver, "_look_around", lambda self, _: self._node.sleep(0))


def remove_the_fence(monkeypatch):
    monkeypatch.setattr(LeaderLease, "fence", lambda self: {})


def remove_the_fence_and_look_only_for_harm(monkeypatch):
    remove_the_fence(monkeypatch)
    monkeypatch.setattr(DurableInvariants, "check_writer", lambda *_: None)


def let_a_late_write_undo_a_newer_one(monkeypatch):
    commit = etcd.Client.commit

    def with_the_fence_alone(self, guards, *changes):
        fence = {key: revision for key, revision in guards.items() if not key.endswith("/record")}
        return commit(self, fence, *changes)

    monkeypatch.setattr(etcd.Client, "commit", with_the_fence_alone)


def publish_before_saving(monkeypatch):
    async def hastily(self, job, batch):
        Task(self.process, self.save(job))
        self.publish(job, batch)

    monkeypatch.setattr(Registry, "save_and_publish", hastily)


# Where to begin the search for a bug that few schedules show. This only saves time.
LIKELY_SEEDS = {
    ("etcd", start_while_silent_nodes_may_train): 769,
    ("failover", forget_open_proposals): 76,
    ("failover", take_an_exit_without_its_votes): 269,
    ("failover", let_a_majority_skip_the_witness): 21,
    ("failover", take_any_folder_for_a_witness): 72,
}


@pytest.mark.parametrize(
    ("mode", "bug", "symptom"),
    [
        ("embedded", forget_acknowledgements, "a number was used twice"),
        ("embedded", start_while_silent_nodes_may_train, "two generations are training at once"),
        ("embedded", blame_before_everyone_has_answered, "spent a restart"),
        ("embedded", never_evict, "is not training on them"),
        ("embedded", never_set_aside, "is not training on them"),
        ("embedded", never_end_a_cool_down, "is not training on them"),
        ("embedded", never_give_up_a_size, "a bad size"),
        ("embedded", give_up_a_size_at_once, "one unlucky failure"),
        ("embedded", form_a_size_that_was_given_up, "was tried again"),
        ("failover", go_on_with_any_voter, "a number was used twice"),
        ("failover", forget_open_proposals, "a number was used twice"),
        ("failover", take_an_exit_without_its_votes, "a number was used twice"),
        ("failover", let_a_majority_skip_the_witness, "a number was used twice"),
        ("failover", take_any_folder_for_a_witness, "a number was used twice"),
        ("failover", never_look_for_a_rival, "is not training on them"),
        ("etcd", start_while_silent_nodes_may_train, "two generations are training at once"),
        ("etcd", remove_the_fence, "a deposed host wrote to etcd"),
        ("daemon", remove_the_fence, "a deposed host wrote to etcd"),
        pytest.param(
            "daemon",
            remove_the_fence_and_look_only_for_harm,
            "the record in etcd went back",
            marks=pytest.mark.long,
        ),
        ("etcd", let_a_late_write_undo_a_newer_one, "the record in etcd went back"),
        ("etcd", publish_before_saving, "an acknowledged order was lost"),
    ],
)
def test_the_simulation_finds_a_planted_bug(monkeypatch, mode, bug, symptom):
    bug(monkeypatch)

    def shows_it(seed):
        try:
            simulate(mode, seed)
        except AssertionError as story:
            return symptom in str(story.__cause__)
        return False

    first = LIKELY_SEEDS.get((mode, bug), 0)
    assert any(map(shows_it, range(first, first + 3_000)))
