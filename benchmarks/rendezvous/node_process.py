"""Processes that each hold many nodes, and report when all of those have their ranks."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Literal, Self, cast

from benchmarks.support.errors import RunFailedError

# To a process.
JOIN = "join"
LEAVE = "leave"
REJOIN = "rejoin"
# From a process, which may also send a `RankReport` or a `RunFailedError`.
READY = "ready"


@dataclass(frozen=True)
class RankReport:
    """The ranks that the nodes of one process were given."""

    generation: int
    nodes: int  # in the whole generation
    ranks: tuple[int, ...]
    at: float  # on the monotonic clock, which all processes share


# Runs in the new process, with its end of the pipe and the numbers of its nodes.
Main = Callable[[Connection, range], None]


class NodeProcess:
    """The benchmark's handle on one such process."""

    def __init__(self, main: Main, numbers: range, start_method: Literal["spawn", "fork"]) -> None:
        context = multiprocessing.get_context(start_method)
        self.pipe, child_end = context.Pipe()
        self._process = context.Process(target=main, args=(child_end, numbers))  # type: ignore[attr-defined]
        self._process.start()
        child_end.close()
        self.pid: int = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        self._process.join()
        self.pipe.close()

    def kill(self) -> None:
        self._process.kill()

    def send(self, command: str) -> None:
        self.pipe.send(command)

    def receive(self, deadline: float) -> object:
        """Returns the process's next message, or raises it if it is an error."""
        try:
            if not self.pipe.poll(max(deadline - time.monotonic(), 0)):
                raise RunFailedError("missed the deadline")
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise RunFailedError("a process of nodes died") from None
        if isinstance(message, RunFailedError):
            raise message
        return message

    def check_quiet(self) -> None:
        """Raises if the process has sent anything more."""
        if self.pipe.poll():
            self.receive(deadline=0)
            raise RunFailedError("a generation changed with no loss")


def wait_for_generation(processes: Sequence[NodeProcess], nodes: int, deadline: float) -> float:
    """Waits for one generation of all the nodes, and returns when the last got its rank."""
    reports = []
    pending = {process.pipe: process for process in processes}
    while pending:
        ready = wait(pending, max(deadline - time.monotonic(), 0))
        if not ready:
            raise RunFailedError("missed the deadline")
        process = pending[cast(Connection, ready[0])]
        message = process.receive(deadline)
        # The first generation may have started without a straggler.
        if isinstance(message, RankReport) and message.nodes == nodes:
            reports.append(message)
            del pending[process.pipe]
    ranks = sorted(rank for report in reports for rank in report.ranks)
    if len({report.generation for report in reports}) > 1 or ranks != list(range(nodes)):
        raise RunFailedError("the nodes disagree on the generation")
    return max(report.at for report in reports)
