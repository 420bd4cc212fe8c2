"""A group's first fault, which every later call of every member raises."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from elastic.collectives import errors
from elastic.collectives.errors import AbortedError, CollectiveError
from elastic.collectives.group import Group
from elastic.formatting import name_ranks

logger = logging.getLogger(__name__)


class Fault(NamedTuple):
    """An error in the form in which it travels between ranks."""

    # The name of a class in `errors`.
    error: str
    text: str
    # The job's ranks that are to blame.
    ranks: list[int]


class FaultState(ABC):
    """Holds a group's first fault. Each back end has its own way to tell the other members.

    Arguments are ranks of the group. Messages and errors show ranks of the job.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.fault: Fault | None = None

    def check(self) -> None:
        """Raises the group's fault, if it has one."""
        fault = self.fault
        if fault:
            kind = getattr(errors, fault.error, CollectiveError)
            raise self.group.error(kind, fault.text, fault.ranks)

    def declare(self, kind: type[CollectiveError], text: str, blamed: Sequence[int] = ()) -> None:
        """Fails the group for every member, unless it has an earlier fault."""
        logger.debug("declaring a %s in group %s: %s", kind.__name__, self.group.name, text)
        self._publish(Fault(kind.__name__, text, [self.group.ranks[rank] for rank in blamed]))

    def fail(self, kind: type[CollectiveError], text: str, blamed: Sequence[int] = ()) -> NoReturn:
        """Declares a fault, and raises whichever fault came first."""
        self.declare(kind, text, blamed)
        self.check()
        raise AssertionError("a group that has declared a fault has none")

    def abort(self, reason: str, kind: type[CollectiveError] = AbortedError) -> None:
        """Declares that this rank has aborted the group."""
        rank = self.group.rank
        suffix = f": {reason}" if reason else ""
        self.declare(kind, f"{self.name(rank)} has aborted the group{suffix}.", [rank])

    def share(self, fault: Fault) -> None:
        """Fails the group for every member with another group's fault, unless it has its own."""
        self._publish(fault)

    def name(self, *ranks: int) -> str:
        """Names members by their ranks in the job, as in `ranks 3 and 5`."""
        return name_ranks([self.group.ranks[rank] for rank in ranks])

    @abstractmethod
    def _publish(self, fault: Fault) -> None:
        """Tells the other members, and leaves the group's first fault in `self.fault`."""
