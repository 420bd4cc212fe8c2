"""Checkpoints that have fallen due, until they are seen in the folder.

A copy or a write may fail, and the node that writes may be lost. So none of them is trusted:
rank 0 looks, and asks again for what is missing. Every snapshot carries the list over a restart.
"""

import time
from collections.abc import Sequence

from elastic.runtime.recovery.folder import Due, Stamp
from elastic.runtime.recovery.parts import Wish
from elastic.runtime.recovery.run_files import Porter

# In seconds, between attempts that fail. It doubles, since a write to a full disk is costly.
_FIRST_DELAY, _LONGEST_DELAY = 1.0, 300.0


class PendingCheckpoints:
    """Every rank has the same list. Only rank 0 has a porter, and votes on what has arrived."""

    def __init__(self, inherited: Sequence[Sequence[int]], porter: Porter | None) -> None:
        self._porter = porter
        # A later state serves for an earlier one, so only the latest of each kind counts.
        self._due = {Wish(wish): Due(Wish(wish), Stamp(*stamp)) for wish, *stamp in inherited}
        # When the job was first seen with no write under way that could serve each.
        self._idle_since: dict[Due, float] = {}
        self._retry_at = 0.0
        self._delay = _FIRST_DELAY

    @property
    def listed(self) -> list[list[int]]:
        """For `Progress.pending`."""
        return [[due.wish, *due.stamp] for due in self._due.values()]

    def add(self, stamp: Stamp, keep: bool) -> None:
        for wish in [Wish.SAVE, Wish.KEEP] if keep else [Wish.SAVE]:
            self._due[wish] = Due(wish, stamp)
        self._publish()

    def arrived(self) -> int:
        """The kinds that are in the folder, as a sum of `Wish`es."""
        found = self._porter.last_look.found if self._porter else frozenset()
        return sum(due.wish for due in self._due.values() if due in found)

    def to_retry(self) -> Wish:
        """The highest kind that is known to be missing, when it is time for another attempt."""
        now = time.monotonic()
        if self._porter is None or now < self._retry_at:
            return Wish.NONE
        look = self._porter.last_look
        missing = [
            due.wish
            for due, idle_since in self._idle_since.items()
            if due in look.missing and look.began > idle_since
        ]
        if not missing:
            return Wish.NONE
        self._retry_at = now + self._delay
        self._delay = min(2 * self._delay, _LONGEST_DELAY)
        return max(missing)

    def settle(self, now: Stamp, arrived: int, is_saving: bool) -> None:
        """Takes in a meeting's votes."""
        self._due = {wish: due for wish, due in self._due.items() if not wish & arrived}
        if arrived and not self._due:
            self._retry_at = 0.0
            self._delay = _FIRST_DELAY
        for due in self._due.values():
            # One of this very step may not have been begun yet.
            if not is_saving and due.stamp < now:
                self._idle_since.setdefault(due, time.monotonic())
        self._publish()

    def _publish(self) -> None:
        awaited = frozenset(self._due.values())
        self._idle_since = {due: at for due, at in self._idle_since.items() if due in awaited}
        if self._porter:
            self._porter.awaited = awaited
