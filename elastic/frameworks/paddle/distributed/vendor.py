"""Paddle's libraries, behind the `Connection` of `collectives.vendor`."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor

from elastic.collectives.group import Op
from elastic.collectives.store import Store
from elastic.collectives.vendor.backend import CommInitArgs
from elastic.collectives.vendor.lowering import Buffers
from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.arrays import view_of
from elastic.frameworks.paddle.distributed import store_relay
from elastic.frameworks.paddle.distributed.device_ops import BYTE, Memory, as_bytes
from elastic.frameworks.paddle.distributed.libraries import Library
from elastic.frameworks.paddle.distributed.stuck_threads import may_get_stuck

# Above any that Paddle gives to a script's own groups.
_FIRST_NUMBER = 1 << 20


def _draw_number(arguments: CommInitArgs, job_store: Store) -> int:
    """Returns a number that all members give the group, and that no other group of the job has."""
    if arguments.rank == 0:
        arguments.store.set("number", str(_FIRST_NUMBER + job_store.add("elastic/groups", 1)))
    arguments.poll(lambda: arguments.store.check(["number"]))
    return int(arguments.store.get("number"))


# Until each is done, with its tensors and its group: the library may still be using them.
_under_way: list["Task"] = []


class Task:
    """One of Paddle's tasks, and the local work after it. Without one, it is done already."""

    def __init__(
        self, paddle_task: Any = None, *keep_alive: object, finish: Callable[[], None] | None = None
    ) -> None:
        self._paddle_task = paddle_task
        self._keep_alive = keep_alive
        self._finish = finish
        if paddle_task is not None:
            _under_way.append(self)

    def is_completed(self) -> bool:
        return self._paddle_task is None or bool(self._paddle_task.is_completed())

    def wait(self) -> None:
        if self._paddle_task is not None:
            self._paddle_task.wait()
            _under_way.remove(self)
        if self._finish:
            self._finish()


class Connection:
    """One of Paddle's own groups. Data that is only moved, and not reduced, goes as bytes."""

    def __init__(
        self, library: Library, arguments: CommInitArgs, *, memory: Memory, job_store: Store
    ) -> None:
        self._library = library
        self._memory = memory
        self._buffers = Buffers(memory)
        self._rank = arguments.rank
        self._size = len(arguments.ranks)
        # Its groups insist on this, which a launcher for torch does not set.
        os.environ.setdefault("PADDLE_TRAINER_ID", str(arguments.ranks[arguments.rank]))
        kind, index = devices.parse(memory.device)
        if kind != "cpu":
            _compat.set_device_of_communicators(index or 0)
        number = _draw_number(arguments, job_store)
        with may_get_stuck():
            store = store_relay.relay_to(arguments.store, arguments.poll)
            self._group = library.construct(store, arguments, kind=kind, number=number)

    def broadcast(self, data: Tensor, root: int) -> Task:
        return self._launch("broadcast", as_bytes(data), root)

    def all_gather(self, whole: Tensor, part: Tensor) -> Task:
        return self._launch("all_gather_into_tensor", as_bytes(whole), as_bytes(part))

    def all_to_all(
        self, output: Tensor, data: Tensor, *, output_counts: list[int], input_counts: list[int]
    ) -> Task:
        outputs = self._split_bytes(output, output_counts)
        inputs = self._split_bytes(data, input_counts)
        if not self._library.has_all_to_all:
            return self._scatter_in_turn(outputs, inputs)
        # Not every library takes an empty part, so such a part travels as one byte.
        whole, finish = self._buffers.room_for(outputs, 1)
        output_sizes = [max(len(part), 1) for part in outputs]
        input_sizes = [max(len(part), 1) for part in inputs]
        packed = self._buffers.pack(inputs, 1)
        return self._launch(
            "all_to_all_single", whole, packed, output_sizes, input_sizes, finish=finish
        )

    def all_reduce(self, data: Tensor, op: Op) -> Task:
        return self._launch("all_reduce", data, _compat.reduce_op(op))

    def reduce(self, data: Tensor, op: Op, root: int) -> Task:
        return self._launch("reduce", data, root, _compat.reduce_op(op))

    def reduce_scatter(self, total: Tensor, terms: Tensor, op: Op) -> Task:
        return self._launch("reduce_scatter_tensor", total, terms, _compat.reduce_op(op))

    def stop(self, *, graceful: bool) -> None:
        """Does nothing, since Paddle keeps a communicator until the process ends."""

    def _launch(
        self, name: str, *arguments: object, finish: Callable[[], None] | None = None
    ) -> Task:
        blocks = not self._library.capabilities.async_calls
        with may_get_stuck():
            paddle_task = getattr(self._group, name)(*arguments, sync_op=blocks)
        return Task(None if blocks else paddle_task, self, arguments, finish=finish)

    def _split_bytes(self, whole: Tensor, counts: list[int]) -> list[Tensor]:
        empty = self._memory.empty(0, BYTE)
        size = whole.element_size()
        starts = itertools.accumulate(counts, initial=0)
        return [
            view_of(whole, [count * size], BYTE, start) if count else empty
            for start, count in zip(starts, counts, strict=False)
        ]

    def _scatter_in_turn(self, outputs: list[Tensor], inputs: list[Tensor]) -> Task:
        """Runs an all-to-all as a scatter from each rank, with the parts padded to one size."""
        widths = np.zeros(self._size, np.int64)
        widths[self._rank] = max(map(len, inputs))
        self.all_reduce(self._memory.from_numpy(widths), "sum")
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


class SingleRankConnection:
    """Stands in for a group of one rank, which Paddle does not make."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def broadcast(self, data: Tensor, root: int) -> Task:
        return Task()

    def all_gather(self, whole: Tensor, part: Tensor) -> Task:
        self._memory.copy(whole, part)
        return Task()

    def all_to_all(
        self, output: Tensor, data: Tensor, *, output_counts: list[int], input_counts: list[int]
    ) -> Task:
        return self.all_gather(output, data)

    def all_reduce(self, data: Tensor, op: Op) -> Task:
        return Task()

    def reduce(self, data: Tensor, op: Op, root: int) -> Task:
        return Task()

    def reduce_scatter(self, total: Tensor, terms: Tensor, op: Op) -> Task:
        return self.all_gather(total, terms)

    def stop(self, *, graceful: bool) -> None:
        pass
