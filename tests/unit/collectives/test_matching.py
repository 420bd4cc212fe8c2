"""The matching of messages with receives, and the first fault, which both back ends share."""

import numpy as np
import pytest

from elastic import dtypes
from elastic.collectives.errors import AbortedError, CallMismatchError, CollectiveError
from elastic.collectives.faults import FaultState
from elastic.collectives.group import Group
from elastic.collectives.grpc.matching import MessageMatcher, P2POp

INT64 = dtypes.BY_NAME["int64"]


class IdleGroup(Group):
    dtype_of = abort = close = _start = _exchange = None


class LocalFaults(FaultState):
    def _publish(self, fault):
        self.fault = self.fault or fault


@pytest.fixture
def faults():
    """Of the first member of a group whose ranks in the job are 4, 5 and 6."""
    return LocalFaults(IdleGroup("g", [4, 5, 6], 0))


@pytest.fixture
def matcher(faults):
    return MessageMatcher(faults, max_unexpected_bytes=2500)


def op(peer, tag=0, length=0):
    return P2POp(peer, tag, INT64, np.zeros(length, np.int64))


def test_a_receive_takes_the_oldest_message_of_its_sender_and_tag(matcher):
    other_tag, other_sender, first, second = messages = [op(1, 9), op(2), op(1), op(1)]
    for message in messages:
        assert matcher.deliver(message) is None

    assert matcher.post(op(1)) is first
    assert matcher.post(op(1)) is second
    assert matcher.post(op(1)) is None
    assert matcher.post(op(None)) is other_sender
    assert matcher.post(op(None, 9)) is other_tag


def test_a_message_goes_to_the_oldest_receive_that_accepts_it(matcher):
    from_two, from_anyone, from_one = receives = [op(2), op(None), op(1)]
    for receive in receives:
        matcher.post(receive)

    assert matcher.oldest_receive(1) is from_one
    assert matcher.deliver(op(1)) is from_anyone
    assert matcher.take_receive(1, 0) is from_one
    assert matcher.take_all_receives() == [from_two]


def test_a_receive_from_anyone_needs_only_the_last_sender(matcher):
    matcher.post(op(None))

    assert not matcher.lose_sender(1)
    assert matcher.lose_sender(2)


def test_a_lost_sender_is_needed_only_while_a_receive_waits(matcher):
    assert not matcher.lose_sender(1)
    assert not matcher.lose_sender(2)

    matcher.post(op(1))

    assert matcher.lose_sender(1)


def test_a_message_of_another_length_blames_both_ranks(matcher):
    with pytest.raises(CallMismatchError, match="rank 6 sends 3 of int64, and rank 4") as caught:
        matcher.check_fit(op(2, length=2), sender=2, dtype=INT64, count=3)

    assert caught.value.ranks == (6, 4)


def test_even_empty_messages_cannot_pile_up(matcher):
    for _ in range(3):
        matcher.check_room(1, 0)
        matcher.deliver(op(1))

    with pytest.raises(CollectiveError, match="rank 4 holds 3 kB"):
        matcher.check_room(1, 0)


def test_a_later_failure_raises_the_first_fault(faults):
    faults.abort("enough")

    with pytest.raises(AbortedError, match="rank 4 has aborted the group: enough"):
        faults.fail(CallMismatchError, "too late")
