import random
from dataclasses import replace

from elastic.rendezvous.protocol import voters
from elastic.rendezvous.protocol.messages import JobState, Peer, VoterSet

PEERS = {name: Peer(name, name, name, 1) for name in "abcdef"}


def voter_set(number, names, **fields):
    return VoterSet(number, f"c/{number}", tuple(PEERS[name] for name in names), **fields)


def some_knowledge(rng):
    return [
        voter_set(
            number,
            "abc",
            started=rng.random() < 0.3,
            gone=tuple(sorted(rng.sample("abcd", rng.randint(0, 2)))),
            alternates=tuple(PEERS[name] for name in rng.sample("def", rng.randint(0, 2))),
            alternates_version=rng.randint(0, 2),
        )
        for number in rng.sample(range(1, 5), rng.randint(0, 3))
    ]


def test_neither_order_nor_repetition_changes_what_is_known():
    rng = random.Random(0)
    for _ in range(500):
        first, second, third = (some_knowledge(rng) for _ in range(3))

        merged = voters.merge(first, second, third)

        assert merged == voters.merge(third, voters.merge(second, first))
        assert merged == voters.merge(merged, second)


def test_a_started_generation_settles_the_proposals_up_to_its_number():
    withdrawn = replace(voter_set(2, "ab"), ticket="c/withdrawn")
    started = voter_set(2, "ac", started=True)
    later = voter_set(3, "cd")

    merged = voters.merge([voter_set(1, "abc", started=True), withdrawn, later], [started])

    assert merged == (started, later)


def test_an_exit_brings_the_proposals_that_the_peer_may_have_voted_for():
    running = voter_set(1, "abc", started=True)
    rival = voter_set(2, "bd")

    known = voters.after_exit("b", JobState("run", voter_sets=(running, rival)), (running,))

    assert [[peer.id for peer in voters.remaining(each)] for each in known] == [["a", "c"], ["d"]]


def test_the_voter_with_the_newest_record_names_who_decides_once_all_are_gone():
    running = voter_set(1, "ab", started=True)
    last_records = {
        "a": JobState("run", version=3, voter_sets=(running,), spares=(PEERS["c"],)),
        "b": JobState("run", version=4, voter_sets=(running,), spares=(PEERS["d"], PEERS["c"])),
    }

    for order in ("ab", "ba"):
        known = (running,)
        for name in order:
            known = voters.after_exit(name, last_records[name], known)

        assert voters.remaining(known[0]) == [PEERS["d"]]
