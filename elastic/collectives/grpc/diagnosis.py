"""After a timeout or a mismatch: asking every member what it is doing, to say who is to blame."""

import contextlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn

from elastic import descriptors
from elastic.collectives.errors import CallMismatchError, CollectiveTimeoutError
from elastic.collectives.grpc.communicator import Communicator
from elastic.collectives.grpc.peers import News
from elastic.collectives.grpc.transport.base import RefusedError
from elastic.formatting import name_ranks, seconds

_ANSWER_TIMEOUT = 2.0
_ASK_AGAIN = 0.05
_KINDS_SHOWN = 12
# Asking takes longer in a larger group than this, and so the others leave it more time.
_ASKED_AT_ONCE = 128


class FaultDiagnosis:
    def __init__(self, circle: Communicator) -> None:
        self._circle = circle
        # The numbers of the last collective call that this rank has begun, and has finished.
        self.reached = self.finished = 0
        self._answers: dict[int, News] = {}
        self._others_ask_until = 0.0
        self._slowness = max(circle.group.size / _ASKED_AT_ONCE, 1.0)
        self._patience = _ANSWER_TIMEOUT * math.sqrt(self._slowness)
        self._asking = threading.Lock()
        circle.on_news = self._hear

    def on_mismatch(self, number: int) -> NoReturn:
        answers = self._ask_all(number, lambda answer: answer["reached"] >= number)
        calls: dict[str, list[int]] = defaultdict(list)
        for rank in range(self._circle.group.size):
            calls[self._doing(rank, answers, number)].append(rank)
        most = max(calls.values(), key=len)
        odd = [rank for ranks in calls.values() if ranks is not most for rank in ranks]
        text = f"the ranks disagree on call {number}:{self._lines(calls)}"
        self._circle.fail(CallMismatchError, text, sorted(odd))

    def on_timeout(self, number: int, what: str, waited: float, peer: int | None) -> NoReturn:
        """`number` is 0 for a send or receive. `peer` is whom this rank is waiting for."""
        circle = self._circle
        ranks = list(range(circle.group.size)) if number or peer is None else [peer]
        answers = self._ask_all(number, lambda _: True, ranks)
        late: dict[str, list[int]] = defaultdict(list)
        for rank in ranks:
            arrived = number and rank in answers and answers[rank]["reached"] >= number
            if not arrived and rank != circle.group.rank:
                late[self._doing(rank, answers, number)].append(rank)
        text = f"{f'call {number}, ' * bool(number)}{what}, has timed out after {seconds(waited)}"
        # One that is stuck in an earlier call is waiting for the same culprit.
        absent = sorted(rank for ranks in late.values() for rank in ranks)
        silent = [rank for rank in absent if rank not in answers]
        blamed = silent or [rank for rank in absent if not answers[rank].get("busy")] or absent
        if not late and peer is not None:
            text += f". Every rank has begun it, and {circle.name(circle.group.rank)} is waiting "
            text += f"for {circle.name(peer)}. If the call is just slow, raise the timeout."
        circle.fail(CollectiveTimeoutError, text + f":{self._lines(late)}" * bool(late), blamed)

    def _doing(self, rank: int, answers: dict[int, News], number: int) -> str:
        circle = self._circle
        if (answer := answers.get(rank)) is None:
            if (contact := circle.contacts.get(rank)) is None:
                return "never arrived, and has not made this group"
            if gone := circle.station.peer(contact.id).gone:
                return f"has {gone}"
            return "does not answer, so it is frozen, cut off, or holding the GIL"
        if number and answer["reached"] >= number:
            return str(answer.get("call") or "is past that call")
        last = answer.get("last")
        if answer.get("busy"):
            return f"never arrived, and is still in call {answer['reached']}; its last was {last}"
        return "never arrived; " + (f"its last was {last}" if last else "it has made no call")

    def _lines(self, ranks_by_text: dict[str, list[int]]) -> str:
        names = self._circle.group.ranks
        rarest_first = sorted(ranks_by_text.items(), key=lambda item: len(item[1]))
        shown = sorted(rarest_first[:_KINDS_SHOWN], key=lambda item: item[1])
        return "".join(
            f"\n  {name_ranks([names[r] for r in ranks])}: {text}" for text, ranks in shown
        )

    def _ask_all(
        self, number: int, is_final: Callable[[News], bool], ranks: list[int] | None = None
    ) -> dict[int, News]:
        circle = self._circle
        own = circle.group.rank
        # Ranks meet a fault together, and it is enough that one of them asks.
        turn = time.monotonic() + 0.02 * self._slowness * math.log2(1 + own)
        self._others_ask_until = max(self._others_ask_until, turn)
        while time.monotonic() < self._others_ask_until:
            circle.check()
            time.sleep(0.005)

        with self._asking:
            circle.check()
            deadline = time.monotonic() + self._patience
            self._answers = answers = {own: self._answer(number)}
            others = set(range(circle.group.size) if ranks is None else ranks) - {own}
            descriptors.make_room_for(len(others))
            for rank in sorted(others):
                threading.Thread(target=self._connect, args=[rank, deadline], daemon=True).start()
            while others and time.monotonic() < deadline:
                for rank in others & circle.contacts.copy().keys():
                    question = {"kind": "ask", "group": circle.key, "number": number, "rank": rank}
                    circle.station.tell(circle.contacts[rank].id, question)
                time.sleep(_ASK_AGAIN)
                circle.check()
                others = {r for r in others if not (r in answers and is_final(answers[r]))}
            return dict(answers)

    def _connect(self, rank: int, deadline: float) -> None:
        def check() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        # The store may be on the very rank that has gone.
        with contextlib.suppress(TimeoutError, RefusedError, RuntimeError):
            if contact := self._circle.find(rank):
                self._circle.station.line_to(contact, check)

    def _hear(self, news: News, reply: Callable[[News], None]) -> None:
        if news["kind"] == "ask":
            self._others_ask_until = time.monotonic() + self._patience
            reply(news | self._answer(news["number"]))
        elif news["kind"] == "answer":
            self._answers[news["rank"]] = news

    def _answer(self, number: int) -> News:
        group = self._circle.group
        call = group.call_numbered(number) if number else None
        last = next(reversed(group.recent_calls()), None)
        busy = self.reached > self.finished
        return {"kind": "answer", "reached": self.reached, "busy": busy, "call": call, "last": last}
