import math

import pytest

from elastic.rendezvous import attendance, coordinator
from tests.rendezvous.simulation import simulate

BATCH = 500


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(first, marks=[pytest.mark.long] * (first >= 3_000))
        for first in range(0, 30_000, BATCH)
    ],
)
def test_no_schedule_of_faults_breaks_a_promise(first):
    generations = sum(len(simulate(seed).started) for seed in range(first, first + BATCH))

    assert generations > BATCH


def forget_promises(monkeypatch):
    forgetful = property(lambda self: 0, lambda self, value: None)
    monkeypatch.setattr(coordinator.Coordinator, "_highest_number", forgetful, raising=False)


def start_while_silent_nodes_may_train(monkeypatch):
    never = property(lambda self: None, lambda self, value: None)
    monkeypatch.setattr(attendance.Attendance, "silent_since", never, raising=False)


def blame_before_everyone_has_answered(monkeypatch):
    monkeypatch.setattr(attendance.Attendance, "over_at", lambda self: -math.inf)


def never_evict(monkeypatch):
    monkeypatch.setattr(coordinator.Coordinator, "disconnect", lambda *_: None)
    monkeypatch.setattr(coordinator.Coordinator, "_evict_silent", lambda *_: math.inf)


@pytest.mark.parametrize(
    ("bug", "symptom"),
    [
        (forget_promises, "a number was used twice"),
        (start_while_silent_nodes_may_train, "two generations are training at once"),
        (blame_before_everyone_has_answered, "spent a restart"),
        (never_evict, "is not training on them"),
    ],
)
def test_the_simulation_finds_a_planted_bug(monkeypatch, bug, symptom):
    bug(monkeypatch)

    def shows_it(seed):
        try:
            simulate(seed)
        except AssertionError as error:
            return symptom in str(error)
        return False

    assert any(map(shows_it, range(3_000)))
