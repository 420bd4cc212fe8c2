"""`step.save`, which every rank may call, or only some."""

import time
from typing import Any

from elastic import polling
from elastic.runtime.errors import TrainingError
from elastic.runtime.recovery.folder import Stamp
from elastic.runtime.recovery.parts import Wish
from elastic.runtime.recovery.run_files import Porter

_PATIENCE, _POLL = 2.0, 0.002
# More than any number of ranks.
_GAVE_UP = 1 << 24


class Wishes:
    def __init__(
        self, store: Any, prefix: str, size: int, timeout: float, porter: Porter | None
    ) -> None:
        self.porter = porter
        self._store, self._prefix, self._size, self._timeout = store, prefix, size, timeout
        # Until a checkpoint is begun for it.
        self.wish = Wish.NONE
        # This rank has once asked where others have not.
        self.was_alone = False
        # Since the last meeting.
        self._is_new = False

    def ask(self, keep: bool) -> None:
        self.wish, self._is_new = max(self.wish, Wish.KEEP if keep else Wish.SAVE), True

    def at_meeting(self, now: Stamp, retry: Wish) -> Wish:
        """This rank's vote. `retry` is for a checkpoint that has failed."""
        if self.porter and self.porter.take_request(now):
            self.ask(keep=False)
        self.wish = max(self.wish, retry)
        self._is_new = False
        return self.wish

    def calls_meeting(self, step: int) -> bool:
        """After a step at which none is due. All that have a wish get the same answer.

        A rank with no wish goes on to the next step, so the others can meet only if there is none.
        """
        if not self._is_new or self.was_alone:
            return False
        self.was_alone = self._size > 1 and not self._have_all_come(f"{self._prefix}/{step}")
        return not self.was_alone

    def _have_all_come(self, key: str) -> bool:
        """The last to come decides, or the first to give up."""
        store, verdict, began = self._store, f"{key}/verdict", time.monotonic()
        if store.add(key, 1) == self._size:
            store.set(verdict, "yes")
        has_given_up = False
        while not store.check([verdict]):
            waited = time.monotonic() - began
            if waited > _PATIENCE and not has_given_up:
                has_given_up = True
                if store.add(key, _GAVE_UP) < _GAVE_UP + self._size:
                    store.set(verdict, "no")
            elif waited > self._timeout:
                raise TrainingError("step.save() got no answer from the other ranks.")
            polling.pause(_POLL, self._size)
        return bool(store.get(verdict) == b"yes")
