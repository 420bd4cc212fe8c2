"""torch's NCCL, XCCL, gloo and plug-ins, behind the `Connection` of `collectives.vendor`."""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from elastic.collectives.group import Op
from elastic.collectives.vendor.backend import Capabilities, CommInitArgs
from elastic.collectives.vendor.communicator import STOP_TIMEOUT
from elastic.concurrency.threads import in_thread
from elastic.frameworks.torch import _compat

log = logging.getLogger(__name__)

# torch's stubs leave out much of it.
_dist: Any = torch.distributed
# A `ProcessGroup`, or a back end such as `ProcessGroupNCCL`, and one of its works.
TorchGroup = Any
TorchWork = Any

# NCCL's watchdog ends the process, so where we keep a deadline ourselves, ours must come first.
_WATCHDOG_GRACE = 10.0
_OPS: dict[Op, object] = {
    "sum": dist.ReduceOp.SUM,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
    "xor": dist.ReduceOp.BXOR,
}

# The groups of `torch.distributed` whose communicators ours use too, by library and ranks.
shared_groups: dict[tuple[str, tuple[int, ...]], TorchGroup] = {}


@dataclass(frozen=True)
class Library:
    """All that differs between the libraries."""

    name: str
    device: str
    # None for a plug-in's.
    torch_class: str | None
    # What to install in order to get it.
    comes_with: str
    capabilities: Capabilities
    # What ends the calls that it has under way, if anything does.
    stopped_by: Literal["abort", "timeout", None]

    @property
    def is_installed(self) -> bool:
        return self.torch_class is None or hasattr(dist, self.torch_class)

    def construct(self, store: object, arguments: CommInitArgs) -> TorchGroup:
        """Makes a group. gloo waits for the members here, and the others in their first call."""
        size = len(arguments.ranks)
        timeout = timedelta(seconds=arguments.timeout + _WATCHDOG_GRACE)
        if self.torch_class is None:
            return _compat.make_plugin_backend(
                self.name,
                store,
                group_name=arguments.name,
                ranks=arguments.ranks,
                rank=arguments.rank,
                timeout=timeout,
            )
        group_class = getattr(dist, self.torch_class)
        if self.name == "gloo":
            return group_class(store, arguments.rank, size, timedelta(seconds=arguments.timeout))
        options = group_class.Options()
        _compat.set_timeout(options, timeout)
        options.group_name = arguments.name
        options.global_ranks_in_group = list(arguments.ranks)
        return group_class(store, arguments.rank, size, options)

    def stop(self, group: TorchGroup, *, graceful: bool) -> None:
        """Destroys a group, as far as this library can."""
        if self.stopped_by == "timeout":
            _provoke_timeout(_compat.backend_on_host(group))
        elif graceful:
            group.shutdown()
        elif self.stopped_by == "abort":
            group.abort()


def _provoke_timeout(group: TorchGroup) -> None:
    """Stops gloo. Its `abort` does nothing, but a timeout closes an interface's connections."""
    peers = [rank for rank in range(group.size()) if rank != group.rank()]
    for interface in range(_compat.count_interfaces(group)):
        # A connection that is already closed raises before it can time out.
        for peer in peers:
            with suppress(RuntimeError):
                never = group.recv([torch.empty(1, device="cpu")], peer, interface)
                never.wait(timedelta(milliseconds=1))


_ON_A_DEVICE = Capabilities(bitwise_reductions=False)

LIBRARIES = {
    "nccl": Library(
        name="nccl",
        device="cuda",
        torch_class="ProcessGroupNCCL",
        comes_with="a CUDA build of torch",
        capabilities=_ON_A_DEVICE,
        stopped_by="abort",
    ),
    "xccl": Library(
        name="xccl",
        device="xpu",
        torch_class="ProcessGroupXCCL",
        comes_with="an XPU build of torch",
        capabilities=_ON_A_DEVICE,
        stopped_by=None,
    ),
    "gloo": Library(
        name="gloo",
        device="cpu",
        torch_class="ProcessGroupGloo",
        comes_with="a build of torch with gloo",
        # Its own reduce-scatter is a whole all-reduce, and cannot say whether it is done.
        capabilities=Capabilities(reduce_scatter=False),
        stopped_by="timeout",
    ),
}


def library_named(name: str, device: torch.device) -> Library:
    """Returns one of torch's own libraries, or else a plug-in's, which is taken to be like NCCL."""
    return LIBRARIES.get(name) or Library(
        name=name,
        device=device.type,
        torch_class=None,
        comes_with="the device's plug-in",
        capabilities=_ON_A_DEVICE,
        stopped_by="abort",
    )


def abort_process_groups() -> None:
    """Aborts all groups of `torch.distributed` at once, since aborts can wait for each other."""

    def abort(group: TorchGroup) -> None:
        try:
            group.abort()
        except RuntimeError as error:
            log.debug("cannot abort one of torch's groups: %s", error)

    groups = _compat.process_groups()
    wait([in_thread(abort, group, name="elastic-stop") for group in groups], STOP_TIMEOUT)


class PollingStore(_dist.Store):  # type: ignore[misc]
    """The store as a library gets it, whose waits poll and end with the group.

    A wait in a `TCPStore` holds its one connection, which an abort on another thread needs.
    """

    def __init__(self, arguments: CommInitArgs) -> None:
        super().__init__()
        self._store = arguments.store
        self._poll = arguments.poll

    def wait(self, keys: list[str], timeout: object = None) -> None:
        self._poll(lambda: self.check(keys))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)

    def delete_key(self, key: str) -> bool:
        return self._store.delete_key(key)


class Connection:
    """One of torch's own groups. Data that is only moved, and not reduced, goes as bytes."""

    def __init__(self, library: Library, arguments: CommInitArgs) -> None:
        self._library = library
        key = (library.name, tuple(arguments.ranks))
        self._is_shared = not arguments.purpose and key in shared_groups
        if self._is_shared:
            self._group = shared_groups[key]
            return
        # Kept here, since the library's reference does not keep its Python half alive.
        self._store = PollingStore(arguments)
        self._group = library.construct(_dist.PrefixStore("", self._store), arguments)

    def broadcast(self, data: Tensor, root: int) -> TorchWork:
        options = _options(_dist.BroadcastOptions, rootRank=root)
        return self._group.broadcast([_bytes(data)], options)

    def all_gather(self, whole: Tensor, part: Tensor) -> TorchWork:
        return _compat.all_gather_single(self._group, _bytes(whole), _bytes(part))

    def all_to_all(
        self, output: Tensor, data: Tensor, *, output_counts: list[int], input_counts: list[int]
    ) -> TorchWork:
        output_sizes = [count * data.element_size() for count in output_counts]
        input_sizes = [count * data.element_size() for count in input_counts]
        return self._group.alltoall_base(
            _bytes(output), _bytes(data), output_sizes, input_sizes, _dist.AllToAllOptions()
        )

    def all_reduce(self, data: Tensor, op: Op) -> TorchWork:
        options = _options(_dist.AllreduceOptions, reduceOp=_OPS[op])
        return self._group.allreduce([_real(data)], options)

    def reduce(self, data: Tensor, op: Op, root: int) -> TorchWork:
        options = _options(_dist.ReduceOptions, reduceOp=_OPS[op], rootRank=root)
        return self._group.reduce([_real(data)], options)

    def reduce_scatter(self, total: Tensor, terms: Tensor, op: Op) -> TorchWork:
        options = _options(_dist.ReduceScatterOptions, reduceOp=_OPS[op])
        return _compat.reduce_scatter_single(self._group, _real(total), _real(terms), options)

    def stop(self, *, graceful: bool) -> None:
        # `destroy_process_group` shuts a shared one down.
        if not (graceful and self._is_shared):
            self._library.stop(self._group, graceful=graceful)


def _bytes(whole: Tensor) -> Tensor:
    return whole.view(torch.uint8)


def _options(kind: Callable[[], Any], **fields: object) -> Any:
    options = kind()
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def _real(data: Tensor) -> Tensor:
    return torch.view_as_real(data).view(-1) if data.is_complex() else data
