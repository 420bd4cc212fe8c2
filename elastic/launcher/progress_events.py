"""The `progress` events of one generation, from the page of this node's first worker."""

import asyncio
import time

from elastic.launcher.events import EventLog
from elastic.rendezvous.messages import Generation
from elastic.runtime import page as at
from elastic.runtime.page import Page

# Often at first, so that a young job has figures, and then seldom, so that the file stays small.
_FIRST_INTERVAL, _LONGEST_INTERVAL = 1.0, 60.0
_MOMENTS = {
    "entered": at.ENTERED_AT,
    "first_began": at.FIRST_BEGAN_AT,
    "first_finished": at.FIRST_FINISHED_AT,
    "last_finished": at.FINISHED_AT,
}


class ProgressEvents:
    def __init__(self, events: EventLog, generation: Generation, paths: str) -> None:
        self._events, self._generation = events, generation
        self._loop = asyncio.get_running_loop()
        with open(paths.split()[0], "r+b", buffering=0) as file:
            self._page = Page(file.fileno())
        self._timer = self._loop.call_later(_FIRST_INTERVAL, self._tick, 1)

    def close(self) -> None:
        self._timer.cancel()
        self._write("last")
        self._page.close()

    def _tick(self, number: int) -> None:
        # Nodes count alike, so those that share a file write each one once.
        self._write(str(number))
        interval = min(_FIRST_INTERVAL * 2 ** min(number - 1, 16), _LONGEST_INTERVAL)
        self._timer = self._loop.call_later(interval, self._tick, number + 1)

    def _write(self, key: str) -> None:
        cells = self._page.read()
        if not cells[at.ENTERED_AT]:
            return
        to_unix = time.time() - time.monotonic()
        moments = {
            name: round(cells[cell] + to_unix, 4) if cells[cell] else None
            for name, cell in _MOMENTS.items()
        }
        has_stepped = cells[at.HAS_STEPPED]
        self._events.write(
            "progress",
            f"{self._generation.ticket}/progress/{key}",
            generation=self._generation.number,
            first_step=int(cells[at.FIRST_INDEX]) if has_stepped else None,
            step=int(cells[at.NEXT_INDEX]) if has_stepped else None,
            steps=int(cells[at.FINISHED]),
            step_seconds=round(cells[at.SECONDS], 4),
            **moments,
            final=key == "last",
        )
