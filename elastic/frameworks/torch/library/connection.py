"""One of torch's own groups. What is only moved goes as bytes."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from elastic.collectives.group import Op
from elastic.collectives.library.kit import Meeting
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.library.polling_store import PollingStore
from elastic.frameworks.torch.library.table import Library

_dist: Any = torch.distributed
_NO_TIMEOUT = timedelta(days=365)
_OPS: dict[Op, Any] = {
    "sum": _dist.ReduceOp.SUM,
    "product": _dist.ReduceOp.PRODUCT,
    "min": _dist.ReduceOp.MIN,
    "max": _dist.ReduceOp.MAX,
    "and": _dist.ReduceOp.BAND,
    "or": _dist.ReduceOp.BOR,
    "xor": _dist.ReduceOp.BXOR,
}


class Connection:
    def __init__(self, library: Library, meeting: Meeting) -> None:
        # Kept here, since the library's reference does not keep its Python half alive.
        self._store: Any = PollingStore(meeting.store, meeting.poll)
        store = _dist.PrefixStore("", self._store)
        self._library = library
        self._backend = library.construct(
            store, meeting.name, meeting.ranks, meeting.rank, meeting.timeout
        )

    def broadcast(self, data: Tensor, root: int, patiently: bool = False) -> Any:
        options = _options(_dist.BroadcastOptions, rootRank=root)
        if patiently:
            options.timeout = _NO_TIMEOUT
        return self._backend.broadcast([_bytes(data)], options)

    def all_gather(self, whole: Tensor, part: Tensor) -> Any:
        return _compat.all_gather_single(self._backend, _bytes(whole), _bytes(part))

    def all_to_all(self, output: Tensor, data: Tensor, taken: list[int], given: list[int]) -> Any:
        sizes = [[count * data.element_size() for count in counts] for counts in (taken, given)]
        options = _dist.AllToAllOptions()
        return self._backend.alltoall_base(_bytes(output), _bytes(data), *sizes, options)

    def all_reduce(self, data: Tensor, op: Op) -> Any:
        options = _options(_dist.AllreduceOptions, reduceOp=_OPS[op])
        return self._backend.allreduce([_real(data)], options)

    def reduce(self, data: Tensor, op: Op, root: int) -> Any:
        options = _options(_dist.ReduceOptions, reduceOp=_OPS[op], rootRank=root)
        return self._backend.reduce([_real(data)], options)

    def reduce_scatter(self, total: Tensor, terms: Tensor, op: Op) -> Any:
        options = _options(_dist.ReduceScatterOptions, reduceOp=_OPS[op])
        return _compat.reduce_scatter_single(self._backend, _real(total), _real(terms), options)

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
