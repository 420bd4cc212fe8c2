"""All that differs between the libraries. What every one of them lacks is not listed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from elastic.collectives.library.kit import Lacks
from elastic.frameworks.torch import _compat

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
        options.group_name, options.global_ranks_in_group = name, list(ranks)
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
