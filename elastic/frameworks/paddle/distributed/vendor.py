"""One of Paddle's own groups. What is only moved goes as bytes."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from elastic import dtypes
from elastic.collectives.group import Message, Op, Work
from elastic.collectives.grpc.group import GrpcGroup
from elastic.collectives.vendor.backend import CommInitArgs, VendorBackend
from elastic.collectives.vendor.group import VendorGroup
from elastic.collectives.vendor.lowering import Buffers
from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.arrays import view_of
from elastic.frameworks.paddle.distributed import store_relay
from elastic.frameworks.paddle.distributed.device_ops import BYTE, Memory, as_bytes
from elastic.frameworks.paddle.distributed.host import PaddleStager
from elastic.frameworks.paddle.distributed.libraries import Library
from elastic.frameworks.paddle.distributed.stuck_threads import may_stick

# MERGED
# A number for each of Paddle's groups, and a turn in which to make it.
#
# Paddle keeps a process's communicators in a table with no lock, and making one waits for all its
# members. So every process makes them one at a time, and in the order of their numbers.


# Above any that Paddle gives to a script's own groups.
_FIRST = 1 << 20

_unmade: list[CommInitArgs] = []


@contextlib.contextmanager
def turn(meeting: CommInitArgs, job_store: Any) -> Iterator[int]:
    """The last member to come draws the number, so one that lacks a member will get a later one."""
    _unmade.append(meeting)
    try:
        if meeting.store.add("ready", 1) == len(meeting.ranks):
            meeting.store.set("number", str(_FIRST + job_store.add("elastic/groups", 1)))
        meeting.poll(lambda: meeting.store.check(["number"]))
        number = int(meeting.store.get("number"))
        meeting.poll(lambda: all(_earliest(other) >= number for other in list(_unmade)))
        yield number
    finally:
        _unmade.remove(meeting)


def _earliest(meeting: CommInitArgs) -> float:
    """The least number that it can have, of those drawn so far."""
    if meeting.has_ended() or meeting.store.add("ready", 0) < len(meeting.ranks):
        return math.inf
    return int(meeting.store.get("number")) if meeting.store.check(["number"]) else 0


# MERGED
# A group over a library whose calls all stand in one line, as BKCL's do.
#
# Two ranks that sent to each other would each wait in their send. So messages go through the host.


class OneStreamGroup(VendorGroup):
    def __init__(
        self,
        kit: VendorBackend,
        name: str,
        ranks: Sequence[int],
        rank: int,
        store: Any,
        timeout: float,
    ) -> None:
        super().__init__(kit, name, ranks, rank, store, timeout)
        self._messages = GrpcGroup(name, ranks, rank, store, timeout, PaddleStager())
        self._messages._recent = self._recent

    def abort(self, reason: str = "") -> None:
        super().abort(reason)
        self._messages.abort(reason)

    def close(self) -> None:
        super().close()
        self._messages.close()

    def _exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        self._check_open()
        return self._messages._exchange(sends, receives)


# Until each is done, with its tensors and its group: the library may still be using them.
_under_way: list["Task"] = []


class Task:
    """With nothing of Paddle's in it, it is done."""

    def __init__(
        self, theirs: Any = None, *kept: object, then: Callable[[], None] | None = None
    ) -> None:
        self._theirs = theirs
        self._kept = kept
        self._then = then
        if theirs is not None:
            _under_way.append(self)

    def is_completed(self) -> bool:
        return self._theirs is None or bool(self._theirs.is_completed())

    def wait(self) -> None:
        if self._theirs is not None:
            self._theirs.wait()
            _under_way.remove(self)
        if self._then:
            self._then()


class Connection:
    def __init__(
        self, library: Library, memory: Memory, job_store: Any, meeting: CommInitArgs
    ) -> None:
        self._library = library
        self._memory = memory
        self._buffers = Buffers(memory)
        self._rank = meeting.rank
        self._size = len(meeting.ranks)
        # Its groups insist on this, which a launcher for torch does not set.
        os.environ.setdefault("PADDLE_TRAINER_ID", str(meeting.ranks[meeting.rank]))
        kind, index = devices.parse(memory.device)
        if kind != "cpu":
            _compat.set_device_of_communicators(index or 0)
        with turn(meeting, job_store) as number, may_stick():
            store = store_relay.store_for(meeting)
            self._group = library.construct(
                store, kind, self._rank, self._size, number, meeting.timeout
            )
            if kind != "cpu":
                # The first call makes the communicator.
                first = self.all_reduce(memory.zeros(1, dtypes.BY_NAME["int32"]), "sum")
                meeting.poll(first.is_completed)
                first.wait()

    def broadcast(self, data: Tensor, root: int, patiently: bool = False) -> Task:
        return self._launch("broadcast", as_bytes(data), root)

    def all_gather(self, whole: Tensor, part: Tensor) -> Task:
        return self._launch("all_gather_into_tensor", as_bytes(whole), as_bytes(part))

    def all_to_all(self, output: Tensor, data: Tensor, taken: list[int], given: list[int]) -> Task:
        outputs = self._cut(output, taken)
        inputs = self._cut(data, given)
        if not self._library.has_all_to_all:
            return self._scatter_in_turn(outputs, inputs)
        # Not every library takes an empty part, so such a part travels as one byte.
        whole, finish = self._buffers.room_for(outputs, 1)
        sizes = [[max(len(part), 1) for part in parts] for parts in (outputs, inputs)]
        packed = self._buffers.pack(inputs, 1)
        return self._launch("all_to_all_single", whole, packed, *sizes, then=finish)

    def all_reduce(self, data: Tensor, op: Op) -> Task:
        return self._launch("all_reduce", data, _compat.reduce_op(op))

    def reduce(self, data: Tensor, op: Op, root: int) -> Task:
        return self._launch("reduce", data, root, _compat.reduce_op(op))

    def reduce_scatter(self, total: Tensor, terms: Tensor, op: Op) -> Task:
        return self._launch("reduce_scatter_tensor", total, terms, _compat.reduce_op(op))

    def stop(self, gently: bool) -> None:
        """Paddle has no way to, and keeps the communicator until the process ends."""

    def _launch(self, name: str, *arguments: object, then: Any = None) -> Task:
        blocks = self._library.lacks.launches
        with may_stick():
            theirs = getattr(self._group, name)(*arguments, sync_op=blocks)
        return Task(None if blocks else theirs, self, arguments, then=then)

    def _cut(self, whole: Tensor, counts: list[int]) -> list[Tensor]:
        nothing = self._memory.empty(0, BYTE)
        size = whole.element_size()
        starts = itertools.accumulate(counts, initial=0)
        return [
            view_of(whole, [count * size], BYTE, start) if count else nothing
            for start, count in zip(starts, counts, strict=False)
        ]

    def _scatter_in_turn(self, outputs: list[Tensor], inputs: list[Tensor]) -> Task:
        """A scatter needs parts of one size, which only its root knows."""
        widths = np.zeros(self._size, np.int64)
        widths[self._rank] = max(map(len, inputs))
        self.all_reduce(self._memory.holding(widths), "sum")
        for root, width in enumerate(widths.tolist()):
            if width:
                own, finish = self._buffers.room_for([outputs[root]], width)
                if root == self._rank:
                    parts = self._buffers.pack(inputs, width)
                else:
                    parts = self._memory.empty(width * self._size, BYTE)
                self._launch("scatter_tensor", own, parts, root)
                finish()
        return Task()


class Alone:
    """For a group of one, of which Paddle makes none."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def broadcast(self, data: Tensor, root: int, patiently: bool = False) -> Task:
        return Task()

    def all_gather(self, whole: Tensor, part: Tensor) -> Task:
        self._memory.copy(whole, part)
        return Task()

    def all_to_all(self, output: Tensor, data: Tensor, taken: list[int], given: list[int]) -> Task:
        return self.all_gather(output, data)

    def all_reduce(self, data: Tensor, op: Op) -> Task:
        return Task()

    def reduce(self, data: Tensor, op: Op, root: int) -> Task:
        return Task()

    def reduce_scatter(self, total: Tensor, terms: Tensor, op: Op) -> Task:
        return self.all_gather(total, terms)

    def stop(self, gently: bool) -> None:
        pass
