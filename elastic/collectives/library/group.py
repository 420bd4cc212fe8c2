"""A group over one of a framework's libraries.

On a device, a collective is done once the caller's stream is behind it.
"""

import atexit
import contextlib
import os
import threading
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from elastic.collectives.errors import AbortedError, CollectiveError
from elastic.collectives.group import Call, Group, Message, Tensor, Work
from elastic.collectives.library.buffers import Buffers
from elastic.collectives.library.folder import Folder
from elastic.collectives.library.kit import Kit
from elastic.collectives.library.links import Links
from elastic.collectives.library.mail import Letter, Mail
from elastic.collectives.library.plans import Planner
from elastic.collectives.library.works import CollectiveWork, LibraryWork, MessageWork
from elastic.dtypes import DType

# Members make their groups of one name and membership in the same order.
_made: Counter[str] = Counter()


class LibraryGroup(Group):
    def __init__(
        self, kit: Kit, name: str, ranks: Sequence[int], rank: int, store: Any, timeout: float
    ) -> None:
        """It waits for nobody, and connects to nobody, until it is used."""
        super().__init__(name, ranks, rank)
        key = xxh3_64_hexdigest(repr((name, self.ranks)).encode())
        _made[key] += 1
        folder = Folder(store, f"elastic/{kit.name}/{key}/{_made[key]}")
        self._kit, self._streams, self._pid = kit, kit.streams, os.getpid()
        self._links, self._buffers = Links(self, kit, folder, timeout), Buffers(kit.memory)
        self._faults, self._mail = self._links.faults, Mail(self._links)
        self._planner = Planner(kit, rank, self.size)
        self._under_way: deque[LibraryWork] = deque()
        self._lock = threading.Lock()
        atexit.register(self._leave)

    def dtype_of(self, tensor: Tensor) -> DType:
        memory = self._kit.memory
        dtype = memory.dtype_of(tensor)
        if (device := memory.device_of(tensor)) != memory.device:
            raise TypeError(
                f"group {self.name} is on {memory.device}, and cannot carry a tensor on "
                f"{device}. Move it, or use the back end grpc."
            )
        return dtype

    def abort(self, reason: str = "") -> None:
        why = f": {reason}" * bool(reason)
        text = f"{self._faults.name(self.rank)} has aborted the group{why}."
        self._faults.declare(AbortedError, text, [self.rank])

    def close(self) -> None:
        with contextlib.suppress(CollectiveError):
            for work in list(self._under_way):
                work.result()
        self._leave()
        atexit.unregister(self._leave)

    def _leave(self) -> None:
        """Without waiting for calls under way, which then fail."""
        if os.getpid() == self._pid:
            self._links.close(gently=all(work.done() for work in list(self._under_way)))

    def _start(self, call: Call, blocking: bool) -> Work:
        self._check_open()
        with self._streams.unrecorded():
            plan = self._planner.plan(call)
            with self._links.everyone.translated():
                launched = self._links.everyone.start(plan.step)
        work = CollectiveWork(self._links, launched, plan, call)
        if blocking:
            work.result()
        else:
            self._track(work)
        return work

    def _exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        self._check_open()
        from_anyone = any(message.peer is None for message in receives)
        if from_anyone and self._kit.lacks.idle_receives and self.size > 2:
            raise ValueError(
                f"the back end {self._kit.name} cannot receive from anyone. "
                "Name the sender, or use the back end grpc."
            )
        works: list[Work] = []
        with self._streams.unrecorded():
            for tensor, peer, tag in sends:
                data = self._buffers.pack([tensor])
                letter = Letter(peer, tag, self.dtype_of(tensor), data, self._streams.mark())
                works.append(sent := MessageWork(self._links, self._mail.send(letter), letter))
                self._track(sent)
            for tensor, peer, tag in receives:
                data, finish = self._buffers.room_for([tensor])
                letter = Letter(peer, tag, self.dtype_of(tensor), data, self._streams.mark())
                works.append(MessageWork(self._links, self._mail.receive(letter), letter, finish))
        return works

    def _track(self, work: LibraryWork) -> None:
        with self._lock:
            while self._under_way and self._under_way[0].done():
                self._under_way.popleft()
            self._under_way.append(work)

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise CollectiveError(f"group {self.name} belongs to the process that forked this one.")
        self._faults.check()
