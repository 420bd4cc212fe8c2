"""Collectives on activations along one axis of the mesh, each with its backward pass.

The backward passes are ours because torch's differ between releases: before 2.11 its functional
all-to-all has none, and silently gives no gradient. Each is written as another of these
collectives, so that it can be differentiated in turn.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from elastic.runtime.parallel.axis import ChunkSizes, EvenChunkSizes


class AxisComm(ChunkSizes):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh.size(), mesh.get_local_rank())
        self.group = mesh.get_group()

    def fan_out(self, replicated: Tensor) -> Tensor:
        """The same values, for each rank to use in its own way. Their gradients are summed."""
        if not replicated.requires_grad:
            return replicated
        return _FanOut.apply(replicated, self)  # type: ignore[no-untyped-call,no-any-return]

    def sum(self, term: Tensor) -> Tensor:
        """An all-reduce, for all ranks to use alike."""
        return _Sum.apply(term, self)  # type: ignore[no-untyped-call,no-any-return]

    def max(self, values: Tensor) -> Tensor:
        """An all-reduce with no gradient."""
        largest = values.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.group)
        return largest

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """An all-gather along `dim`, of that `length` in all, for all ranks to use alike."""
        return _Gather.apply(part, self, dim, length)  # type: ignore[no-untyped-call,no-any-return]

    def exchange(self, rows: Tensor, taken: Sequence[int], given: Sequence[int]) -> Tensor:
        """An all-to-all, with so many rows from and to each rank."""
        return _Exchange.apply(rows, self, list(taken), list(given))  # type: ignore[no-untyped-call,no-any-return]

    def total(self, own: int, device: torch.device) -> int:
        return int(self.sum(torch.tensor([own], device=device)))

    def local_shard(self, whole: Tensor, dim: int) -> Tensor:
        return whole.narrow(dim, *self.local_range(whole.shape[dim]))


class SequenceAxisComm(AxisComm, EvenChunkSizes):
    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """For each rank to use in its own way. Their gradients are summed."""
        copies = torch.cat([part.transpose(0, dim)] * self.size)
        rows = self.exchange(copies, self.lengths(length), [part.shape[dim]] * self.size)
        return rows.transpose(0, dim).clone(memory_format=torch.contiguous_format)

    def with_mean_gradient(self, replicated: Tensor) -> Tensor:
        """The same values. The true gradient is the mean of the ranks', and each then gets it."""
        if not replicated.requires_grad:
            return replicated
        return _MeanGradient.apply(replicated, self)  # type: ignore[no-untyped-call,no-any-return]


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, replicated: Tensor, axis: AxisComm) -> Tensor:
        context.axis = axis
        return replicated.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        axis: AxisComm = context.axis
        return axis.fan_out(axis.sum(gradient)) / axis.size, None


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, replicated: Tensor, axis: AxisComm) -> Tensor:
        context.axis = axis
        return replicated.view_as(replicated)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.axis.sum(gradient), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, term: Tensor, axis: AxisComm) -> Tensor:
        context.axis = axis
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=axis.group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.axis.fan_out(gradient), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, axis: AxisComm, dim: int, length: int) -> Tensor:
        context.axis = axis
        context.dim = dim
        # gloo gathers only parts of one size, and the first rank's is the longest.
        lengths = axis.lengths(length)
        shape = list(part.shape)
        shape[dim] = lengths[0] - part.shape[dim]
        padded = torch.cat([part, part.new_zeros(shape)], dim) if shape[dim] else part
        padded = padded.contiguous()
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group=axis.group)
        return torch.cat([parts[rank].narrow(dim, 0, n) for rank, n in enumerate(lengths)], dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        axis: AxisComm = context.axis
        return axis.local_shard(axis.fan_out(gradient), context.dim), None, None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, axis: AxisComm, taken: list[int], given: list[int]
    ) -> Tensor:
        context.axis = axis
        context.taken = taken
        context.given = given
        received = rows.new_empty(sum(taken), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), taken, given, group=axis.group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.axis.exchange(gradient, context.given, context.taken), None, None, None
