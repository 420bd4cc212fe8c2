from types import SimpleNamespace

from elastic.launcher import keeper, spawner


def test_a_keeper_that_was_frozen_too_gives_the_agent_one_chance(monkeypatch):
    clock, kills = SimpleNamespace(now=100.0), []
    monkeypatch.setattr(keeper, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(
        keeper.descendants, "kill_descendants", lambda _, spare: kills.append(spare)
    )
    agents, keepers = spawner.channel_pair()
    with agents, keepers:
        deadline = keeper._Deadline(keepers)
        deadline.move({"deadline": 10.0, "ticket": "t", "leeway": 5.0, "spare": [7]})

        assert (deadline.enforce(), kills) == (5000, [])
        clock.now = 200.0
        deadline.enforce()

        assert kills == [[7]]
        assert spawner.receive(agents) == ({"overdue": "t"}, [])
