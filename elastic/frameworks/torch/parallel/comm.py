"""Collectives on activations along one axis of the mesh, each with its backward pass.

The backward passes are ours because torch's differ between releases: before 2.11 its functional
all-to-all has none, and silently gives no gradient. Each is written as another of these
collectives, so that it can be differentiated in turn. Under torch.compile they launch through
torch's functional collectives, which cause no graph break on any back end.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from elastic.collectives.group import Group
from elastic.frameworks.torch import _compat
from elastic.runtime.job_mesh import reduce_numbers
from elastic.runtime.parallel.axis import ChunkSizes, EvenChunkSizes


class AxisComm(ChunkSizes):
    """The differentiable collectives of one axis. It implements `Axis`."""

    def __init__(
        self, mesh: DeviceMesh, host_group: Group | None = None, *, name: str | None = None
    ) -> None:
        """Only `total` needs the `host_group`.

        A compiled graph holds `name`. The group's own name has its ranks, and would miss caches.
        """
        super().__init__(mesh.size(), mesh.get_local_rank())
        self.group = mesh.get_group()
        self.group_name = name or self.group.group_name
        if name:
            _compat.name_group(self.group, name)
        self._host_group = host_group

    def fan_out(self, replicated: Tensor) -> Tensor:
        """Returns the same values for each rank to use its own way, and sums their gradients."""
        if not replicated.requires_grad:
            return replicated
        return _FanOut.apply(replicated, self)  # type: ignore[no-untyped-call,no-any-return]

    def sum(self, term: Tensor) -> Tensor:
        """All-reduces, for all ranks to use alike."""
        return _Sum.apply(term, self)  # type: ignore[no-untyped-call,no-any-return]

    def max(self, values: Tensor) -> Tensor:
        """All-reduces to the maximum, with no gradient."""
        return _all_reduce(values.detach(), "max", self)

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """All-gathers along `dim`, which is `length` long in all, for all ranks to use alike."""
        return _Gather.apply(part, self, dim, length)  # type: ignore[no-untyped-call,no-any-return]

    def exchange(
        self, rows: Tensor, receive_counts: Sequence[int], send_counts: Sequence[int]
    ) -> Tensor:
        """Runs an all-to-all, with so many rows from and to each rank."""
        return _Exchange.apply(rows, self, list(receive_counts), list(send_counts))  # type: ignore[no-untyped-call,no-any-return]

    @_compat.never_compiled
    def total(self, own: int) -> int:
        """Sums a number over the ranks, on the host."""
        assert self._host_group is not None
        return int(reduce_numbers(self._host_group, [own])[0])

    def local_shard(self, whole: Tensor, dim: int) -> Tensor:
        """Returns a view of this rank's shard along `dim`."""
        return whole.narrow(dim, *self.local_range(whole.shape[dim]))


class SequenceAxisComm(AxisComm, EvenChunkSizes):
    """The axis sp, whose ranks each go on to compute their own part of the loss."""

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """All-gathers for each rank to use its own way, and so sums the gradients."""
        copies = torch.cat([part.transpose(0, dim)] * self.size)
        rows = self.exchange(copies, self.lengths(length), [part.shape[dim]] * self.size)
        return rows.transpose(0, dim).clone(memory_format=torch.contiguous_format)

    def with_mean_gradient(self, replicated: Tensor) -> Tensor:
        """Returns the same values, and averages their gradient over the ranks."""
        if not replicated.requires_grad:
            return replicated
        return _MeanGradient.apply(replicated, self)  # type: ignore[no-untyped-call,no-any-return]


def _all_reduce(term: Tensor, op: str, axis: AxisComm) -> Tensor:
    if torch.compiler.is_compiling():
        return _compat.traceable_collective("all_reduce", term.contiguous(), op, axis.group_name)
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, getattr(dist.ReduceOp, op.upper()), group=axis.group)
    return total


def _all_gather(part: Tensor, axis: AxisComm) -> Sequence[Tensor]:
    if torch.compiler.is_compiling():
        rows = _compat.traceable_collective(
            "all_gather_into_tensor", part, axis.size, axis.group_name
        )
        return rows.view(axis.size, *part.shape).unbind()
    parts = [torch.empty_like(part) for _ in range(axis.size)]
    dist.all_gather(parts, part, group=axis.group)
    return parts


def _all_to_all(
    rows: Tensor, receive_counts: list[int], send_counts: list[int], axis: AxisComm
) -> Tensor:
    if torch.compiler.is_compiling():
        return _compat.traceable_collective(
            "all_to_all_single", rows, receive_counts, send_counts, axis.group_name
        )
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    dist.all_to_all_single(received, rows, receive_counts, send_counts, group=axis.group)
    return received


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replicated: Tensor, axis: AxisComm) -> Tensor:
        ctx.axis = axis
        return replicated.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        axis: AxisComm = ctx.axis
        return axis.fan_out(axis.sum(gradient)) / axis.size, None


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replicated: Tensor, axis: AxisComm) -> Tensor:
        ctx.axis = axis
        return replicated.view_as(replicated)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.axis.sum(gradient), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, axis: AxisComm) -> Tensor:
        ctx.axis = axis
        return _all_reduce(term, "sum", axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.axis.fan_out(gradient), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, axis: AxisComm, dim: int, length: int) -> Tensor:
        ctx.axis = axis
        ctx.dim = dim
        # gloo gathers only parts of one size, and the first rank's is the longest.
        lengths = axis.lengths(length)
        shape = list(part.shape)
        shape[dim] = lengths[0] - part.shape[dim]
        padded = torch.cat([part, part.new_zeros(shape)], dim) if shape[dim] else part
        parts = _all_gather(padded.contiguous(), axis)
        return torch.cat([parts[rank].narrow(dim, 0, n) for rank, n in enumerate(lengths)], dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        axis: AxisComm = ctx.axis
        return axis.local_shard(axis.fan_out(gradient), ctx.dim), None, None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, axis: AxisComm, receive_counts: list[int], send_counts: list[int]
    ) -> Tensor:
        ctx.axis = axis
        ctx.receive_counts = receive_counts
        ctx.send_counts = send_counts
        return _all_to_all(rows.contiguous(), receive_counts, send_counts, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.axis.exchange(gradient, ctx.send_counts, ctx.receive_counts), None, None, None
