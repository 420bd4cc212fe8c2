"""Collectives on activations along one axis of the mesh, each with its backward pass.

Paddle's own parallel layers find a C++ group by its id, so they cannot run on ours.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from elastic.collectives.group import Group, Op
from elastic.frameworks.paddle import _compat
from elastic.runtime.job_mesh import reduce_numbers
from elastic.runtime.parallel.axis import ChunkSizes, EvenChunkSizes

Collective = Callable[[Tensor], Tensor]


class _LinearCollective(PyLayer):
    """Runs `operation` forward, and its `adjoint` backward."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, operation: Collective, adjoint: Collective) -> Tensor:
        ctx.operation = operation
        ctx.adjoint = adjoint
        return operation(values.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        adjoint: Collective = ctx.adjoint
        if paddle.is_grad_enabled() and not gradient.stop_gradient:
            # Under `create_graph`. Each collective is linear, and the other's adjoint.
            return _differentiable(gradient, adjoint, ctx.operation)
        return adjoint(gradient.detach())


def _differentiable(values: Tensor, operation: Collective, adjoint: Collective) -> Tensor:
    layer: Any = _LinearCollective
    moved: Tensor = layer.apply(values, operation, adjoint)
    return moved


class AxisComm(ChunkSizes):
    """The differentiable collectives of one axis. It implements `Axis`."""

    def __init__(self, group: Group, host_group: Group | None = None) -> None:
        """Only `total` needs the `host_group`."""
        super().__init__(group.size, group.rank)
        self._group = group
        self._host_group = host_group

    def fan_out(self, replicated: Tensor) -> Tensor:
        """Returns the same values for each rank to use its own way, and sums their gradients."""
        if replicated.stop_gradient:
            return replicated
        return _differentiable(replicated, _unchanged, self._reduced)

    def sum(self, term: Tensor) -> Tensor:
        """All-reduces, for all ranks to use alike."""
        return _differentiable(term, self._reduced, _unchanged)

    def max(self, values: Tensor) -> Tensor:
        """All-reduces to the maximum, with no gradient."""
        return self._reduced(values.detach(), "max")

    def total(self, own: int) -> int:
        """Sums a number over the ranks, on the host."""
        assert self._host_group is not None
        return int(reduce_numbers(self._host_group, [own])[0])

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """All-gathers along `dim`, which is `length` long in all, for all ranks to use alike."""
        return _differentiable(
            part, partial(self._gathered, dim, length), partial(self.local_shard, dim=dim)
        )

    def exchange(
        self, rows: Tensor, receive_counts: Sequence[int], send_counts: Sequence[int]
    ) -> Tensor:
        """Runs an all-to-all, with so many rows from and to each rank."""
        operation = partial(self._exchanged, receive_counts, send_counts)
        adjoint = partial(self._exchanged, send_counts, receive_counts)
        return _differentiable(rows, operation, adjoint)

    def local_shard(self, whole: Tensor, dim: int) -> Tensor:
        """Returns a copy of this rank's shard along `dim`."""
        start, length = self.local_range(whole.shape[dim])
        return paddle.slice(whole, [dim % whole.ndim], [start], [start + length]).contiguous()

    def _reduced(self, values: Tensor, op: Op = "sum") -> Tensor:
        # A copy, since the branches of a sum share one gradient.
        values = values.contiguous().clone()
        self._group.all_reduce(values, op)
        return values

    def _gathered(self, dim: int, length: int, part: Tensor) -> Tensor:
        before = part.shape[: dim % part.ndim]
        after = part.shape[dim % part.ndim + 1 :]
        parts = [paddle.empty([*before, n, *after], part.dtype) for n in self.lengths(length)]
        self._group.all_gather(parts, part.contiguous())
        return paddle.concat(parts, dim)

    def _exchanged(
        self, receive_counts: Sequence[int], send_counts: Sequence[int], rows: Tensor
    ) -> Tensor:
        received = paddle.empty([sum(receive_counts), *rows.shape[1:]], rows.dtype)
        self._group.all_to_all(
            _row_views(received, receive_counts), _row_views(rows.contiguous(), send_counts)
        )
        return received


class SequenceAxisComm(AxisComm, EvenChunkSizes):
    """The axis sp, whose ranks each go on to compute their own part of the loss."""

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """All-gathers for each rank to use its own way, and so sums the gradients."""
        return _differentiable(
            part, partial(self._gathered, dim, length), partial(self._scattered, dim)
        )

    def with_mean_gradient(self, replicated: Tensor) -> Tensor:
        """Returns the same values, and averages their gradient over the ranks."""
        if replicated.stop_gradient:
            return replicated
        # Going forward needs no mean, since every rank has the same values and the same loss.
        return _differentiable(
            replicated, _unchanged, lambda gradient: self._reduced(gradient) / self.size
        )

    def _scattered(self, dim: int, whole: Tensor) -> Tensor:
        parts = [part.contiguous() for part in whole.split(self.lengths(whole.shape[dim]), dim)]
        local = paddle.empty_like(parts[self.rank])
        self._group.reduce_scatter(local, parts)
        return local


def _unchanged(values: Tensor) -> Tensor:
    """Returns a view, since a PyLayer that returns its own input counts as working in place."""
    return values.unsqueeze(0).squeeze(0)


def _row_views(rows: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """Splits the rows into views, also on a device where indexing would copy."""
    nothing = paddle.empty([0, *rows.shape[1:]], rows.dtype)
    bounds = pairwise(accumulate(lengths, initial=0))
    return [_compat.rows(rows, start, stop) if start < stop else nothing for start, stop in bounds]
