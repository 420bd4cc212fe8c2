"""All that differs between the libraries. What every one of them lacks is not listed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed
import torch.distributed as dist
from torch import Tensor

from elastic.collectives.group import Op
from elastic.collectives.vendor.backend import CommInitArgs, Lacks
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.distributed.polling_store import PollingStore

# One of torch's `ProcessGroupNCCL`, `ProcessGroupXCCL` and `ProcessGroupGloo`.
Backend = Any
# NCCL's watchdog ends the process, so where we keep a deadline ourselves, ours must come first.
_WATCHDOG_GRACE = 10.0


@dataclass(frozen=True)
class Library:
    name: str
    device: str
    torch_class: str
    comes_with: str
    lacks: Lacks
    # What ends the calls that it has under way, if anything does.
    stopped_by: Literal["abort", "timeout", None]

    @property
    def is_installed(self) -> bool:
        return hasattr(dist, self.torch_class)

    def construct(
        self, store: Any, name: str, ranks: Sequence[int], rank: int, timeout: float
    ) -> Backend:
        """gloo waits here for the other members, and the others in their first call."""
        kind = getattr(dist, self.torch_class)
        if self.name == "gloo":
            return kind(store, rank, len(ranks), timedelta(seconds=timeout))
        options = kind.Options()
        _compat.set_timeout(options, timedelta(seconds=timeout + _WATCHDOG_GRACE))
        options.group_name = name
        options.global_ranks_in_group = list(ranks)
        return kind(store, rank, len(ranks), options)

    def stop(self, backend: Backend, gently: bool) -> None:
        if self.stopped_by == "timeout":
            _time_out(backend)
        elif gently:
            backend.shutdown()
        elif self.stopped_by == "abort":
            backend.abort()


def _time_out(backend: Backend) -> None:
    """gloo's `abort` does nothing, but a timeout closes every connection of one interface."""
    peers = [rank for rank in range(backend.size()) if rank != backend.rank()]
    for interface in range(_compat.count_interfaces(backend)):
        # A connection that is already closed raises before it can time out.
        for peer in peers:
            with suppress(RuntimeError):
                never = backend.recv([torch.empty(1, device="cpu")], peer, interface)
                never.wait(timedelta(milliseconds=1))


_ON_A_DEVICE = Lacks(reductions=("and", "or", "xor"), idle_receives=True)
# Its own reduce-scatter is a whole all-reduce, and cannot say whether it is done.
_GLOO = Lacks(reduce_scatter=True)

LIBRARIES = {
    library.name: library
    for library in (
        Library("nccl", "cuda", "ProcessGroupNCCL", "a CUDA build of torch", _ON_A_DEVICE, "abort"),
        Library("xccl", "xpu", "ProcessGroupXCCL", "an XPU build of torch", _ON_A_DEVICE, None),
        Library("gloo", "cpu", "ProcessGroupGloo", "a build of torch with gloo", _GLOO, "timeout"),
    )
}


# MERGED
# One of torch's own groups. What is only moved goes as bytes.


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
    def __init__(self, library: Library, meeting: CommInitArgs) -> None:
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
