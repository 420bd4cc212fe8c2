"""Moving activations along one axis of the mesh, forward and backward.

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
from elastic.runtime.parallel.axis import ChunkSizes, EvenChunkSizes

Collective = Callable[[Tensor], Tensor]


class _LinearCollective(PyLayer):
    @staticmethod
    def forward(context: Any, values: Tensor, operation: Collective, adjoint: Collective) -> Tensor:
        context.operation = operation
        context.adjoint = adjoint
        return operation(values.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        adjoint: Collective = context.adjoint
        if paddle.is_grad_enabled() and not gradient.stop_gradient:
            # Under `create_graph`. Each move is linear, and the other's adjoint.
            return _differentiable(gradient, adjoint, context.operation)
        return adjoint(gradient.detach())


def _differentiable(values: Tensor, operation: Collective, adjoint: Collective) -> Tensor:
    layer: Any = _LinearCollective
    moved: Tensor = layer.apply(values, operation, adjoint)
    return moved


class AxisComm(ChunkSizes):
    def __init__(self, group: Group) -> None:
        super().__init__(group.size, group.rank)
        self._group = group

    def fan_out(self, replicated: Tensor) -> Tensor:
        """The same values, for each rank to use in its own way. Their gradients are summed."""
        if replicated.stop_gradient:
            return replicated
        return _differentiable(replicated, _unchanged, self._reduced)

    def sum(self, term: Tensor) -> Tensor:
        """For all ranks to use alike."""
        return _differentiable(term, self._reduced, _unchanged)

    def max(self, values: Tensor) -> Tensor:
        return self._reduced(values.detach(), "max")

    def total(self, own: int) -> int:
        return int(self._reduced(paddle.full([1], own, "int64"))[0])

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """For all ranks to use alike."""
        return _differentiable(
            part, partial(self._gathered, dim, length), partial(self.local_shard, dim=dim)
        )

    def exchange(self, rows: Tensor, taken: Sequence[int], given: Sequence[int]) -> Tensor:
        """An all-to-all, with so many rows from and to each rank."""
        operation = partial(self._exchanged, taken, given)
        adjoint = partial(self._exchanged, given, taken)
        return _differentiable(rows, operation, adjoint)

    def local_shard(self, whole: Tensor, dim: int) -> Tensor:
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

    def _exchanged(self, taken: Sequence[int], given: Sequence[int], rows: Tensor) -> Tensor:
        received = paddle.empty([sum(taken), *rows.shape[1:]], rows.dtype)
        self._group.all_to_all(_runs(received, taken), _runs(rows.contiguous(), given))
        return received


class SequenceAxisComm(AxisComm, EvenChunkSizes):
    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """For each rank to use in its own way. Their gradients are summed."""
        return _differentiable(
            part, partial(self._gathered, dim, length), partial(self._scattered, dim)
        )

    def with_mean_gradient(self, replicated: Tensor) -> Tensor:
        """The same values. The true gradient is the mean of the ranks', and each then gets it."""
        if replicated.stop_gradient:
            return replicated
        # Going forward needs no mean, since every rank has the same values and the same loss.
        return _differentiable(
            replicated, _unchanged, lambda gradient: self._reduced(gradient) / self.size
        )

    def _scattered(self, dim: int, whole: Tensor) -> Tensor:
        parts = [it.contiguous() for it in whole.split(self.lengths(whole.shape[dim]), dim)]
        self._group.reduce_scatter(own := paddle.empty_like(parts[self.rank]), parts)
        return own


def _unchanged(values: Tensor) -> Tensor:
    """A view, since a PyLayer that returns its own input counts as working in place."""
    return values.unsqueeze(0).squeeze(0)


def _runs(rows: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """Views, also on a device where indexing would copy."""
    nothing = paddle.empty([0, *rows.shape[1:]], rows.dtype)
    bounds = pairwise(accumulate(lengths, initial=0))
    return [_compat.rows(rows, start, stop) if start < stop else nothing for start, stop in bounds]
