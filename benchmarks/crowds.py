"""Processes that each hold many nodes, and tell the benchmark when all of them are seated."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Literal, Self, cast

READY = "ready"
JOIN = "join"
LEAVE = "leave"
REJOIN = "rejoin"


class MissError(Exception):
    """A run that gave no figure. The message goes into the table."""


@dataclass(frozen=True)
class Seated:
    """What the nodes of one crowd were given. `at` is on the monotonic clock, which all share."""

    generation: int
    nodes: int
    ranks: tuple[int, ...]
    at: float


# Runs in the crowd's process, with its end of the pipe and the numbers of its nodes.
Life = Callable[[Connection, range], None]


class Crowd:
    def __init__(self, life: Life, numbers: range, start: Literal["spawn", "fork"]) -> None:
        context = multiprocessing.get_context(start)
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=life, args=(theirs, numbers))  # type: ignore[attr-defined]
        self._process.start()
        theirs.close()
        self.pid: int = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        self._process.join()
        self.pipe.close()

    def kill(self) -> None:
        self._process.kill()

    def tell(self, word: str) -> None:
        self.pipe.send(word)

    def hear(self, deadline: float) -> object:
        try:
            if not self.pipe.poll(max(deadline - time.monotonic(), 0)):
                raise MissError("missed the deadline")
            news = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise MissError("a process of nodes died") from None
        if isinstance(news, MissError):
            raise news
        return news

    def check_quiet(self) -> None:
        if self.pipe.poll():
            self.hear(0)
            raise MissError("a generation changed with no loss")


def split(numbers: range, most: int) -> list[range]:
    return [numbers[start::most] for start in range(min(most, len(numbers)))]


def wait_until_seated(crowds: Sequence[Crowd], nodes: int, deadline: float) -> float:
    """When the last node learnt its rank, in one generation that has all of them."""
    reports = []
    awaited = {crowd.pipe: crowd for crowd in crowds}
    while awaited:
        ready = wait(awaited, max(deadline - time.monotonic(), 0))
        crowd = awaited[cast(Connection, ready[0]) if ready else next(iter(awaited))]
        # The first generation may have started without a straggler.
        if isinstance(news := crowd.hear(deadline), Seated) and news.nodes == nodes:
            reports.append(news)
            del awaited[crowd.pipe]
    ranks = sorted(rank for report in reports for rank in report.ranks)
    if len({report.generation for report in reports}) > 1 or ranks != list(range(nodes)):
        raise MissError("the nodes disagree on the generation")
    return max(report.at for report in reports)
