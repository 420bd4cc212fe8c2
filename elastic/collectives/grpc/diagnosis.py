"""After a timeout or a mismatch, asks every member what it is doing, to say who is to blame.

A member answers from its control thread, even while its script is busy. An answer has:

    reached     the number of the last collective call that it has begun
    busy        whether it is still in that call
    call        its own version of the call that was asked about
    last        its last call of any kind
"""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NoReturn

from elastic import descriptors
from elastic.collectives.errors import CallMismatchError, CollectiveTimeoutError
from elastic.collectives.grpc.communicator import Communicator
from elastic.collectives.grpc.peers import ControlMessage, Reply
from elastic.collectives.grpc.transport.base import RefusedError
from elastic.concurrency.backoff import Backoff
from elastic.concurrency.threads import start_thread
from elastic.formatting import seconds

logger = logging.getLogger(__name__)

_ANSWER_TIMEOUT = 2.0
_ASK_INTERVAL = 0.05
# Rank r waits log2(r + 1) times this before it asks, in case a lower rank asks first.
_STAGGER = 0.02
# Asking takes longer in a larger group than this, and so the others leave it more time.
_LARGE_GROUP = 128
_LINES_SHOWN = 12

Answers = dict[int, ControlMessage]


class FaultDiagnosis:
    """Asks the other members of one group, and answers them."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._group = communicator.group
        # The numbers of collective calls.
        self.last_begun = 0
        self.last_finished = 0
        self._answers: Answers = {}
        self._ask_after = 0.0
        self._slowdown = max(self._group.size / _LARGE_GROUP, 1.0)
        self._answer_timeout = _ANSWER_TIMEOUT * math.sqrt(self._slowdown)
        self._asking = threading.Lock()
        communicator.on_query = self._on_query

    def fail_mismatch(self, number: int) -> NoReturn:
        """Fails the group with each rank's version of a call. Those in a minority are blamed."""
        ranks = range(self._group.size)
        answers = self._ask(ranks, number, is_final=lambda answer: answer["reached"] >= number)
        ranks_by_call = self._group_by_activity(ranks, answers, number)
        majority = max(ranks_by_call.values(), key=len)
        blamed = sorted(set(ranks) - set(majority))
        text = f"the ranks disagree on call {number}:{self._format(ranks_by_call)}"
        self._communicator.fail(CallMismatchError, text, blamed)

    def fail_timeout(self, what: str, *, number: int, timeout: float, peer: int | None) -> NoReturn:
        """Fails the group with a list of the ranks that never arrived at a call.

        `number` is 0 for a send or a receive. `peer` is the rank that this one is waiting for.
        """
        ranks = range(self._group.size) if number or peer is None else [peer]
        answers = self._ask(ranks, number, is_final=lambda answer: True)
        arrived = {self._group.rank}
        if number:
            arrived |= {rank for rank, answer in answers.items() if answer["reached"] >= number}
        absent = [rank for rank in ranks if rank not in arrived]

        text = f"call {number}, {what}" if number else what
        text += f", has timed out after {seconds(timeout)}"
        if absent:
            text += f":{self._format(self._group_by_activity(absent, answers, number))}"
        elif peer is not None:
            name = self._communicator.name
            text += (
                f". Every rank has begun it, and {name(self._group.rank)} is waiting for "
                f"{name(peer)}. If the call is just slow, raise the timeout."
            )
        silent = [rank for rank in absent if rank not in answers]
        # A rank that is stuck in an earlier call is waiting for the same culprit.
        idle = [rank for rank in absent if rank in answers and not answers[rank].get("busy")]
        self._communicator.fail(CollectiveTimeoutError, text, silent or idle or absent)

    def _group_by_activity(
        self, ranks: Sequence[int], answers: Answers, number: int
    ) -> dict[str, list[int]]:
        ranks_by_activity = defaultdict(list)
        for rank in ranks:
            if rank in answers:
                activity = _describe_answer(answers[rank], number)
            else:
                activity = self._describe_silence(rank)
            ranks_by_activity[activity].append(rank)
        return ranks_by_activity

    def _describe_silence(self, rank: int) -> str:
        address = self._communicator.addresses.get(rank)
        if address is None:
            return "never arrived, and has not made this group"
        ended = self._communicator.peers.peer(address.id).ended
        if ended:
            return f"has {ended}"
        return "does not answer, so it is frozen, cut off, or holding the GIL"

    def _format(self, ranks_by_activity: dict[str, list[int]]) -> str:
        """Gives each of the rarest activities a line, in order of rank."""
        rarest_first = sorted(ranks_by_activity.items(), key=lambda item: len(item[1]))
        shown = sorted(rarest_first[:_LINES_SHOWN], key=lambda item: item[1])
        name = self._communicator.name
        return "".join(f"\n  {name(*ranks)}: {activity}" for activity, ranks in shown)

    def _ask(
        self, ranks: Sequence[int], number: int, *, is_final: Callable[[ControlMessage], bool]
    ) -> Answers:
        """Asks about a call until every answer is final, or time is up. Raises another's fault."""
        communicator = self._communicator
        self._let_others_ask()
        with self._asking:
            communicator.check()
            logger.debug("asking %d ranks of group %s what they do", len(ranks), self._group.name)
            deadline = time.monotonic() + self._answer_timeout
            answers = {self._group.rank: self._own_answer(number)}
            self._answers = answers
            pending = set(ranks) - {self._group.rank}
            descriptors.make_room_for(len(pending))
            for rank in sorted(pending):
                start_thread(self._connect, rank, deadline)
            question = {"kind": "ask", "group": communicator.key, "number": number}
            while pending and time.monotonic() < deadline:
                for rank in pending:
                    address = communicator.addresses.get(rank)
                    if address:
                        communicator.peers.send(address.id, question | {"rank": rank})
                time.sleep(_ASK_INTERVAL)
                communicator.check()
                pending -= {rank for rank in pending if rank in answers and is_final(answers[rank])}
            return dict(answers)

    def _let_others_ask(self) -> None:
        """Waits for our turn. Ranks meet a fault together, and it is enough that one asks."""
        delay = _STAGGER * self._slowdown * math.log2(1 + self._group.rank)
        self._ask_after = max(self._ask_after, time.monotonic() + delay)
        backoff = Backoff(longest=0.005)
        while time.monotonic() < self._ask_after:
            self._communicator.check()
            backoff.sleep()

    def _connect(self, rank: int, deadline: float) -> None:
        def check() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        try:
            address = self._communicator.look_up(rank)
            if address:
                self._communicator.peers.connect(address, check)
        except (TimeoutError, RefusedError, RuntimeError) as error:
            # The store may be on the very rank that has gone.
            logger.debug("cannot ask %s: %r", self._communicator.name(rank), error)

    def _on_query(self, message: ControlMessage, reply: Reply) -> None:
        if message["kind"] == "ask":
            self._ask_after = time.monotonic() + self._answer_timeout
            reply(message | self._own_answer(message["number"]))
        elif message["kind"] == "answer":
            self._answers[message["rank"]] = message

    def _own_answer(self, number: int) -> ControlMessage:
        recent = self._group.recent_calls()
        return {
            "kind": "answer",
            "reached": self.last_begun,
            "busy": self.last_begun > self.last_finished,
            "call": self._group.call_numbered(number) if number else None,
            "last": recent[-1] if recent else None,
        }


def _describe_answer(answer: ControlMessage, number: int) -> str:
    if number and answer["reached"] >= number:
        return str(answer.get("call") or "is past that call")
    last = answer.get("last")
    if answer.get("busy"):
        return f"never arrived, and is still in call {answer['reached']}; its last was {last}"
    if last:
        return f"never arrived; its last was {last}"
    return "never arrived; it has made no call"
