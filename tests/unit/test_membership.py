"""A worker's place in its job, from its launcher's variables."""

from elastic import membership
from elastic.membership import Membership

BOTH = {"RANK": "1", "WORLD_SIZE": "2", "PADDLE_TRAINER_ID": "4", "PADDLE_TRAINERS_NUM": "8"}


def test_with_no_launcher_a_process_is_alone():
    assert Membership.from_environment({"RANK": "", "ELASTIC_MESH": ""}) == Membership()


def test_paddles_variables_count_only_for_paddle():
    assert Membership.from_environment(BOTH, "torch") == Membership(rank=1, world_size=2)
    assert Membership.from_environment(BOTH, "paddle") == Membership(rank=4, world_size=8)


def test_it_follows_the_environment_until_the_job_is_joined(monkeypatch):
    monkeypatch.setattr(membership, "_joined", None)
    monkeypatch.setenv("RANK", "3")
    assert membership.current().rank == 3

    membership.join(Membership(rank=5, generation=2))

    assert membership.current() == Membership(rank=5, generation=2)
