from types import SimpleNamespace

from elastic.launcher.process import reaper, spawn_server


def test_a_reaper_that_was_frozen_too_gives_the_agent_one_chance(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    kills = []
    monkeypatch.setattr(reaper, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(
        reaper.descendants, "kill_descendants", lambda _, spare: kills.append(spare)
    )
    agents, reapers = spawn_server.channel_pair()
    with agents, reapers:
        deadline = reaper._Deadline(reapers)
        deadline.move({"deadline": 10.0, "ticket": "t", "leeway": 5.0, "spare": [7]})

        assert (deadline.enforce(), kills) == (5000, [])
        clock.now = 200.0
        deadline.enforce()

        assert kills == [[7]]
        assert spawn_server.receive(agents) == ({"overdue": "t"}, [])
