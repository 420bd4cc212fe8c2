"""The first node's lines to all nodes, on which it gives out tasks."""

import asyncio
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait

from elastic.launcher.background import in_thread
from elastic.launcher.check.brief import Brief
from elastic.launcher.snapshots.doors import Doors
from elastic.phrases import seconds
from elastic.rendezvous.security import Security
from elastic.runtime.recovery.line import SIGN_OF_LIFE_INTERVAL, Line, Message
from elastic.runtime.recovery.parts import Contact

# Like the coordinator, the hub is guarded by the job's token and TLS.
HUB_ID = "elastic-check"

_Tasks = queue.SimpleQueue[tuple[Message, Future[Message]]]


def open_doors(security: Security, serve: Callable[[Line], None], known_id: str = "") -> Doors:
    async def make() -> Doors:
        return Doors(security, serve, known_id)

    loop = asyncio.new_event_loop()
    doors = loop.run_until_complete(make())
    in_thread(loop.run_forever)
    return doors


class Hub:
    def __init__(self, brief: Brief, size: int, contact: Contact, security: Security) -> None:
        self.size = size
        # By rank: how far its clock is ahead of ours, and why it no longer takes part.
        self.clocks: dict[int, float] = {}
        self.gone: dict[int, str] = {}
        self._brief, self._changed = brief, threading.Condition()
        self._tasks: dict[int, _Tasks] = {}
        self._is_open = True
        open_doors(security, self._serve, HUB_ID).contact_at(contact.address, contact.port)

    def own_line(self) -> Line:
        ours, theirs = socket.socketpair()
        in_thread(self._serve, Line(theirs))
        return Line(ours)

    def gather(self) -> list[int]:
        """The ranks that have come in time."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._tasks) == self.size, self._brief.gathering)
            self._is_open = False
            return sorted(self._tasks)

    def ask(self, request: str, fields: Mapping[int, Message]) -> dict[int, Message]:
        """All at once. A node that does not answer is `gone` instead."""
        futures = {rank: Future[Message]() for rank in fields if rank not in self.gone}
        for rank, future in futures.items():
            self._tasks[rank].put(({"request": request, **fields[rank]}, future))
        limit = self._brief.longest_task + self._brief.silence
        wait(futures.values(), limit)
        for rank, future in futures.items():
            if not future.done():
                self.gone.setdefault(rank, f"gave no answer in {seconds(limit)}")
        return {rank: it.result() for rank, it in futures.items() if rank not in self.gone}

    def release(self) -> None:
        self._tasks[0].put(({"request": "end"}, Future()))

    def _serve(self, line: Line) -> None:
        line.socket.settimeout(self._brief.silence)
        while (hello := line.receive())["request"] == "time":
            line.send({"time": time.time()})
        rank, tasks = hello["rank"], _Tasks()
        with self._changed:
            if not self._is_open or rank in self._tasks or rank not in range(self.size):
                line.send({"error": "it has begun without this node"})
                return
            self._tasks[rank], self.clocks[rank] = tasks, float(hello["clock"])
            if len(self._tasks) == self.size:
                self._changed.notify()
        while True:
            future = None
            try:
                try:
                    task, future = tasks.get(timeout=SIGN_OF_LIFE_INTERVAL / 2)
                except queue.Empty:
                    line.send({"is_working": True})
                    continue
                line.send(task)
                future.set_result(line.outlast())
            except OSError as error:
                silent = f"hangs: it gave no sign of life for {seconds(self._brief.silence)}"
                lost = f"was lost during the check ({error.strerror or error})"
                self.gone.setdefault(rank, silent if isinstance(error, TimeoutError) else lost)
                line.close()
                # A task may have been given just now.
                (future or tasks.get()[1]).set_result({})
                return
