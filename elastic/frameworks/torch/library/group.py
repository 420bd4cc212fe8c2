"""A group over one of torch's libraries.

On a device, a collective is done once the caller's stream is behind it, as in `torch.distributed`.
Only barriers, sends and receives make the host wait.
"""

import atexit
import contextlib
import os
import threading
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore
from xxhash import xxh3_64_hexdigest

from elastic.collectives.errors import AbortedError, CollectiveError
from elastic.collectives.group import Call, Group, Message, Tensor, Work
from elastic.dtypes import DType
from elastic.frameworks.torch.host import dtype_of
from elastic.frameworks.torch.library.buffers import pack, room_for
from elastic.frameworks.torch.library.links import Links
from elastic.frameworks.torch.library.mail import Letter, Mail
from elastic.frameworks.torch.library.plans import Planner
from elastic.frameworks.torch.library.streams import Streams
from elastic.frameworks.torch.library.table import Library
from elastic.frameworks.torch.library.works import CollectiveWork, LibraryWork, MessageWork

# Members make their groups of one name and membership in the same order.
_made: Counter[str] = Counter()


class LibraryGroup(Group):
    def __init__(
        self,
        library: Library,
        device: torch.device,
        name: str,
        ranks: Sequence[int],
        rank: int,
        store: Any,
        timeout: float,
    ) -> None:
        """It waits for nobody, and connects to nobody, until it is used."""
        super().__init__(name, ranks, rank)
        key = xxh3_64_hexdigest(repr((name, self.ranks)).encode())
        _made[key] += 1
        store = PrefixStore(f"elastic/{library.name}/{key}/{_made[key]}", store)
        self._library, self._streams, self._pid = library, Streams(device), os.getpid()
        self._links = Links(self, library, self._streams, store, timeout)
        self._faults, self._mail = self._links.faults, Mail(self._links)
        self._planner = Planner(library.lacks, self._streams.device, rank, self.size)
        self._under_way: deque[LibraryWork] = deque()
        self._lock = threading.Lock()
        atexit.register(self._leave)

    def dtype_of(self, tensor: Tensor) -> DType:
        dtype = dtype_of(tensor)
        if tensor.device != self._streams.device:
            raise TypeError(
                f"group {self.name} is on {self._streams.device}, and cannot carry a tensor on "
                f"{tensor.device}. Move it, or use the back end grpc."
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
        with torch.inference_mode():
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
        if from_anyone and self._library.lacks.idle_receives and self.size > 2:
            raise ValueError(
                f"the back end {self._library.name} cannot receive from anyone. "
                "Name the sender, or use the back end grpc."
            )
        works: list[Work] = []
        with torch.inference_mode():
            for tensor, peer, tag in sends:
                letter = Letter(peer, tag, pack([tensor]), self._streams.mark())
                works.append(sent := MessageWork(self._links, self._mail.send(letter), letter))
                self._track(sent)
            for tensor, peer, tag in receives:
                data, finish = room_for([tensor])
                letter = Letter(peer, tag, data, self._streams.mark())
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
