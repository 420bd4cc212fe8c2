"""One of torch's own groups. What is only moved goes as bytes."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from elastic.collectives.group import Op
from elastic.collectives.library.kit import Meeting
from elastic.frameworks.torch.library.polling_store import PollingStore
from elastic.frameworks.torch.library.table import Library

_NO_TIMEOUT = timedelta(days=365)
_OPS: dict[Op, Any] = {
    "sum": c10d.ReduceOp.SUM,
    "product": c10d.ReduceOp.PRODUCT,
    "min": c10d.ReduceOp.MIN,
    "max": c10d.ReduceOp.MAX,
    "and": c10d.ReduceOp.BAND,
    "or": c10d.ReduceOp.BOR,
    "xor": c10d.ReduceOp.BXOR,
}


class Connection:
    def __init__(self, library: Library, meeting: Meeting) -> None:
        # Kept here, since the library's reference does not keep its Python half alive.
        self._store: Any = PollingStore(meeting.store, meeting.poll)
        store = c10d.PrefixStore("", self._store)
        self._library = library
        self._backend = library.construct(
            store, meeting.name, meeting.ranks, meeting.rank, meeting.timeout
        )

    def broadcast(self, data: Tensor, root: int, patiently: bool = False) -> Any:
        options = _options(c10d.BroadcastOptions, rootRank=root)
        if patiently:
            options.timeout = _NO_TIMEOUT
        return self._backend.broadcast([_bytes(data)], options)

    def all_gather(self, whole: Tensor, part: Tensor) -> Any:
        return self._backend._allgather_base(_bytes(whole), _bytes(part), c10d.AllgatherOptions())

    def all_to_all(self, output: Tensor, data: Tensor, taken: list[int], given: list[int]) -> Any:
        sizes = [[count * data.element_size() for count in counts] for counts in (taken, given)]
        options = c10d.AllToAllOptions()
        return self._backend.alltoall_base(_bytes(output), _bytes(data), *sizes, options)

    def all_reduce(self, data: Tensor, op: Op) -> Any:
        options = _options(c10d.AllreduceOptions, reduceOp=_OPS[op])
        return self._backend.allreduce([_real(data)], options)

    def reduce(self, data: Tensor, op: Op, root: int) -> Any:
        options = _options(c10d.ReduceOptions, reduceOp=_OPS[op], rootRank=root)
        return self._backend.reduce([_real(data)], options)

    def reduce_scatter(self, total: Tensor, terms: Tensor, op: Op) -> Any:
        options = _options(c10d.ReduceScatterOptions, reduceOp=_OPS[op])
        return self._backend._reduce_scatter_base(_real(total), _real(terms), options)

    def stop(self, gently: bool) -> None:
        self._library.stop(self._backend, gently)


def _bytes(whole: Tensor) -> Tensor:
    return whole.view(torch.uint8)


def _options(kind: Callable[[], Any], **fields: object) -> Any:
    options = kind()
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def _real(data: Tensor) -> Tensor:
    return torch.view_as_real(data).view(-1) if data.is_complex() else data
