"""Ranks that disagree, are late, are aborted, or do not belong."""

import random
import socket

import numpy as np
import pytest

from elastic.collectives.errors import (
    AbortedError,
    CallMismatchError,
    CollectiveError,
    CollectiveTimeoutError,
    PeerLostError,
)
from elastic.collectives.grpc.group import GrpcGroup
from elastic.collectives.grpc.transport.base import FRAME_BYTES
from elastic.net.security import Security, Tls
from tests.integration.collectives.threads import Ranks
from tests.support.certificates import Certificates
from tests.support.proxy import RecordingProxy

BOTH = pytest.mark.parametrize("transport", ["shared memory", "grpc"])


def parts(group, length=2):
    return [np.zeros(length) for _ in range(group.size)]


CALLS = {
    "all_reduce(float64[2], op=sum)": lambda g: g.all_reduce(np.zeros(2)),
    "all_reduce(float64[1, 2], op=sum)": lambda g: g.all_reduce(np.zeros((1, 2))),
    "all_reduce(int64[2], op=sum)": lambda g: g.all_reduce(np.zeros(2, int)),
    "all_reduce(float64[2], op=max)": lambda g: g.all_reduce(np.zeros(2), "max"),
    "all_reduce(float64[3000000], op=sum)": lambda g: g.all_reduce(np.zeros(3_000_000)),
    "broadcast(float64[2], root=0)": lambda g: g.broadcast(np.zeros(2), 0),
    "broadcast(float64[2], root=1)": lambda g: g.broadcast(np.zeros(2), 1),
    "reduce(float64[2], op=sum, root=0)": lambda g: g.reduce(np.zeros(2), 0),
    "all_gather(float64[2] x 4)": lambda g: g.all_gather(parts(g), np.zeros(2)),
    "reduce_scatter(float64[9000] x 4, op=sum)": lambda g: g.reduce_scatter(
        np.zeros(9000), parts(g, 9000)
    ),
    "gather(float64, root=0)": lambda g: g.gather(parts(g), np.zeros(2), 0),
    "scatter(float64, root=0)": lambda g: g.scatter(np.zeros(2), parts(g), 0),
    "all_to_all(float64)": lambda g: g.all_to_all(parts(g), parts(g)),
    "barrier()": lambda g: g.barrier(),
}


def all_are(kind, errors):
    assert all(type(error) is kind for error in errors), errors
    return str(errors[0])


@BOTH
def test_any_two_different_calls_raise_on_all_ranks_and_show_each_ones(transport):
    with Ranks(4, transport) as ranks:
        for seed, odd in enumerate(CALLS):
            rng = random.Random(seed)
            usual = rng.choice(sorted(set(CALLS) - {odd}))
            culprit = rng.randrange(4)

            errors = ranks.attempt(
                ranks.groups(),
                lambda g: CALLS[odd if g.rank == culprit else usual](g),  # noqa: B023
            )

            all_are(CallMismatchError, errors)
            for error in errors:
                assert f"rank {culprit}: {odd}" in str(error) and f": {usual}" in str(error), seed
                assert culprit in error.ranks


def test_one_wrong_size_in_an_all_to_all_raises_on_all_ranks():
    def call(group):
        outputs = parts(group)
        outputs[1] = np.zeros(5 if group.rank == 2 else 2)
        group.all_to_all(outputs, parts(group))

    with Ranks(4, "mixed") as ranks:
        text = all_are(CallMismatchError, ranks.attempt(ranks.groups(), call))

    assert "rank 2: all_to_all(float64), sending [2, 2, 2, 2] and receiving [2, 5, 2, 2]" in text


@BOTH
def test_a_receive_of_another_size_is_a_mismatch(transport):
    with Ranks(2, transport) as ranks:
        a, b = ranks.groups()
        a.send(np.zeros(3, np.float32), 1, tag=4)

        with pytest.raises(CallMismatchError, match="rank 0 sends 3 of float32, and rank 1 rec"):
            b.receive(np.zeros(3), 0, tag=4)


@BOTH
def test_a_timeout_names_the_ranks_that_never_arrived_and_their_last_call(transport):
    with Ranks(5, transport) as ranks:
        groups = ranks.groups(ranks=[4, 3, 2, 1, 0])
        ranks.run(groups, lambda group: group.broadcast(np.zeros(1), 0))
        for group in groups:
            group.timeout = 1

        errors = ranks.attempt(groups[::2], lambda group: group.all_reduce(np.zeros(1)))

        text = all_are(CollectiveTimeoutError, errors)
        assert "call 2, all_reduce(float64[1], op=sum), has timed out after 1 s" in text
        assert "ranks 3 and 1: never arrived; its last was call 1: broadcast(" in text
        assert {error.ranks for error in errors} == {(3, 1)}
        with pytest.raises(CollectiveTimeoutError, match="ranks 3 and 1"):
            groups[1].all_reduce(np.zeros(1))


def test_a_timeout_names_a_rank_that_never_made_the_group_or_never_sent():
    with Ranks(2, "shared memory") as ranks:
        alone, _ = ranks.groups("first", timeout=0.2)
        del ranks.store[next(key for key in ranks.store if key.endswith("/1"))]
        waiting, _ = ranks.groups("second", timeout=0.2)

        with pytest.raises(CollectiveTimeoutError, match="rank 1: never arrived, and has not made"):
            alone.barrier()
        with pytest.raises(CollectiveTimeoutError, match=r"tag 7, .*\n  rank 1: never arrived"):
            waiting.receive(np.zeros(1), 1, tag=7)


@BOTH
def test_abort_ends_every_call_on_every_rank_and_spares_other_groups(transport):
    with Ranks(3, transport) as ranks:
        groups = ranks.groups("doomed")
        others = ranks.groups("other")
        ranks.run(groups, lambda group: group.barrier())
        a, b, c = groups
        works = [a.all_reduce(np.zeros(9_000_000), blocking=False) for _ in range(2)]
        works += [b.receive(np.zeros(1), None, blocking=False)]
        works += [b.send(np.zeros(9_000_000), 2, blocking=False)]

        c.abort("out of patience")

        text = all_are(AbortedError, [work.exception(60) for work in works])
        assert "in group doomed, rank 2 has aborted the group: out of patience." in text
        assert "The last calls of rank 0 there:\n  call 1: barrier()\n  call 2: all_reduce(" in text
        ranks.run(others, lambda group: group.barrier())


@BOTH
def test_a_rank_that_leaves_early_is_named(transport):
    with Ranks(3, transport) as ranks:
        *staying, leaving = groups = ranks.groups()
        ranks.run(groups, lambda group: group.barrier())
        leaving.close()

        errors = ranks.attempt(staying, lambda group: group.barrier())

        assert "rank 2 has closed the group" in all_are(PeerLostError, errors)
        with pytest.raises(CollectiveError, match="group g has been closed"):
            leaving.barrier()


@BOTH
def test_a_rank_that_closed_a_group_before_any_traffic_is_named(transport):
    with Ranks(2, transport) as ranks:
        staying, leaving = ranks.groups()
        leaving.close()

        with pytest.raises(PeerLostError, match="rank 1 has closed the group"):
            staying.barrier()


@BOTH
def test_messages_outlive_their_sender_and_a_later_group_does_not_wait_for_it(transport):
    with Ranks(2, transport) as ranks:
        ours, theirs = ranks.groups()
        for number in range(20):
            theirs.send(np.array([number]), 0)
        ranks.processes.pop().close()

        for number in range(20):
            got = np.zeros(1, int)
            ours.receive(got, 1)
            assert got == number
        with pytest.raises(PeerLostError, match="rank 1 has exited before making it"):
            GrpcGroup("later", [0, 1], 0, ranks.store, process=ranks.processes[0]).barrier()


def test_calls_that_are_queued_on_one_strided_array_see_each_others_results():
    with Ranks(2, "shared memory") as ranks:
        arrays = [np.ones((4, 8))[:, ::2] for _ in range(2)]
        pairs = zip(ranks.groups(), arrays, strict=True)
        works = [g.all_reduce(array, blocking=False) for g, array in pairs for _ in range(2)]

        assert not any(work.exception(60) for work in works)
        assert np.unique(arrays).tolist() == [4]


@BOTH
def test_a_receiver_that_is_slow_holds_the_sender_back(transport):
    with Ranks(2, transport) as ranks:
        sender, _ = ranks.groups(timeout=2)
        frame = np.zeros(FRAME_BYTES, np.uint8)
        sent = 0

        with pytest.raises(CollectiveTimeoutError):
            for sent in range(1000):  # noqa: B007
                sender.send(frame, 1)

        assert 4 <= sent <= 24


def test_messages_that_nobody_asks_for_do_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr("elastic.collectives.grpc.p2p.MAX_UNEXPECTED_BYTES", 10_000)
    with Ranks(2, "shared memory") as ranks:
        a, b = ranks.groups()
        for _ in range(3):
            a.send(np.zeros(1000), 1, tag=1)

        with pytest.raises(CollectiveError, match="messages that it has not asked for"):
            b.receive(np.zeros(1), 0, tag=2)


@BOTH
@pytest.mark.parametrize(
    ("odd_one", "why"),
    [
        ({"job": "other"}, "its job is 'job', and ours is 'other'"),
        ({"generation": "1"}, "its generation is '2', and ours is '1'"),
        ({"security": Security("barley")}, "the token is wrong or missing"),
        ({"security": Security()}, "the token is wrong or missing"),
    ],
)
def test_a_process_of_another_job_or_with_a_wrong_token_is_refused(transport, odd_one, why):
    with Ranks(
        2, transport, odd_one, job="job", generation="2", security=Security("sesame")
    ) as ranks:
        ours, outsider = ranks.groups()

        with pytest.raises(CollectiveError, match=f"rank 1 cannot connect to rank 0: {why}"):
            outsider.send(np.zeros(1), 0)

        assert ours._communicator.fault is None and not ranks.processes[0].peers._recv_channels


def test_the_token_does_not_cross_between_ranks():
    with Ranks(2, "grpc", job="the-job", security=Security("open sesame")) as ranks:
        peers = ranks.processes[0].peers
        with RecordingProxy(peers.address.port) as proxy:
            peers.address = peers.address._replace(port=proxy.port)
            ranks.run(ranks.groups(), lambda group: group.all_reduce(np.ones(1)))

    assert proxy.has_seen("the-job")
    assert not proxy.has_seen("open sesame")


def test_tls_is_used_and_a_peer_without_it_gets_nowhere(tmp_path):
    files = Certificates(tmp_path)
    security = Security("sesame", Tls(files.ca, files.cert, files.key, mutual=True))

    with Ranks(3, "grpc", {"security": Security("sesame")}, security=security) as ranks:
        port = ranks.processes[0].peers.address.port
        with socket.create_connection(("127.0.0.1", port)) as garbage:
            garbage.sendall(random.Random(0).randbytes(10_000))
        ranks.run(ranks.groups("secure", [0, 1]), lambda group: group.all_reduce(np.ones(1)))

        with pytest.raises(CollectiveError, match="rank 0"):
            ranks.groups("plain", [0, 2])[1].send(np.zeros(1), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.all_reduce(np.zeros(1), "mean"), "there is no reduction 'mean'"),
        (lambda g: g.all_reduce(np.zeros(1, int), "avg"), "avg is not defined for int64"),
        (lambda g: g.all_reduce(np.zeros(1), "xor"), "xor is not defined for float64"),
        (lambda g: g.all_reduce([1.0]), "cannot carry a list"),
        (lambda g: g.all_reduce(np.broadcast_to(1.0, 3)), "read-only"),
        (lambda g: g.broadcast(np.zeros(1), 1), "the root must be from 0 to 0, not 1"),
        (lambda g: g.send(np.zeros(1), -1), "the peer must be from 0 to 0"),
        (lambda g: g.all_gather([], np.zeros(1)), "a part for each of 1 ranks, not 0"),
        (lambda g: g.all_gather([np.zeros(2)], np.zeros(1)), "does not fit its tensor"),
        (lambda g: g.all_gather([np.zeros(1, int)], np.zeros(1)), "needs one dtype"),
    ],
)
def test_a_bad_call_is_refused_and_costs_nothing(call, message):
    with Ranks(1, "shared memory") as ranks:
        (group,) = ranks.groups()

        with pytest.raises((TypeError, ValueError), match=message):
            call(group)

        group.barrier()
