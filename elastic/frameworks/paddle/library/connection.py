"""One of Paddle's own groups. What is only moved goes as bytes."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor

from elastic import dtypes
from elastic.collectives.group import Op
from elastic.collectives.library.buffers import Buffers
from elastic.collectives.library.kit import Meeting
from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.arrays import view_of
from elastic.frameworks.paddle.library import numbering, relay
from elastic.frameworks.paddle.library.memory import BYTE, Memory, as_bytes
from elastic.frameworks.paddle.library.stuck_threads import may_stick
from elastic.frameworks.paddle.library.table import Library

# Until each is done, with its tensors and its group: the library may still be using them.
_under_way: list["Task"] = []


class Task:
    """With nothing of Paddle's in it, it is done."""

    def __init__(
        self, theirs: Any = None, *kept: object, then: Callable[[], None] | None = None
    ) -> None:
        self._theirs, self._kept, self._then = theirs, kept, then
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
    def __init__(self, library: Library, memory: Memory, job_store: Any, meeting: Meeting) -> None:
        self._library, self._memory, self._buffers = library, memory, Buffers(memory)
        self._rank, self._size = meeting.rank, len(meeting.ranks)
        # Its groups insist on this, which a launcher for torch does not set.
        os.environ.setdefault("PADDLE_TRAINER_ID", str(meeting.ranks[meeting.rank]))
        kind, index = devices.parse(memory.device)
        if kind != "cpu":
            _compat.set_device_of_communicators(index or 0)
        with numbering.turn(meeting, job_store) as number, may_stick():
            store = relay.store_for(meeting)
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
        outputs, inputs = self._cut(output, taken), self._cut(data, given)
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
        nothing, size = self._memory.empty(0, BYTE), whole.element_size()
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
