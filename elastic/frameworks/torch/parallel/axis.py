"""Moving activations along one axis of the mesh. torch supplies each move's backward pass."""

from collections.abc import Sequence

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from elastic.frameworks.torch.arrays import awaited
from elastic.runtime.parallel.shares import EvenShares, Shares
from elastic.sharding.box import strides_of


class Axis(Shares):
    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self.group = mesh, mesh.get_group()
        super().__init__(mesh.size(), mesh.get_local_rank())

    def fan_out(self, replicated: Tensor) -> Tensor:
        """The same values, for each rank to use in its own way. Their gradients are summed."""
        if not replicated.requires_grad:
            return replicated
        whole = DTensor.from_local(replicated, self._mesh, [Replicate()], run_check=False)
        return whole.to_local(grad_placements=[Partial()])

    def sum(self, term: Tensor) -> Tensor:
        """For all ranks to use alike."""
        terms = DTensor.from_local(term, self._mesh, [Partial()], run_check=False)
        return _writable(terms.redistribute(placements=[Replicate()]).to_local())

    def max(self, values: Tensor) -> Tensor:
        return awaited(collectives.all_reduce(values.detach(), "max", self.group))

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """For all ranks to use alike."""
        dim %= part.ndim
        shape = (*part.shape[:dim], length, *part.shape[dim + 1 :])
        whole = {"shape": torch.Size(shape), "stride": strides_of(shape)}
        parts = DTensor.from_local(part.contiguous(), self._mesh, [Shard(dim)], **whole)  # type: ignore[arg-type]
        gathered = parts.redistribute(placements=[Replicate()])
        return _writable(gathered.to_local())

    def exchange(self, rows: Tensor, taken: Sequence[int], given: Sequence[int]) -> Tensor:
        """An all-to-all, with so many rows from and to each rank."""
        sent = rows.contiguous()
        return awaited(collectives.all_to_all_single(sent, list(taken), list(given), self.group))

    def total(self, own: int, device: torch.device) -> int:
        return int(self.sum(torch.tensor([own], device=device)))

    def own_part(self, whole: Tensor, dim: int) -> Tensor:
        return whole.narrow(dim, *self.own_range(whole.shape[dim]))


class SequenceAxis(Axis, EvenShares):
    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """For each rank to use in its own way. Their gradients are summed."""
        copies = torch.cat([part.transpose(0, dim)] * self.size)
        rows = self.exchange(copies, self.lengths(length), [part.shape[dim]] * self.size)
        return rows.transpose(0, dim).clone(memory_format=torch.contiguous_format)


def _writable(result: Tensor) -> Tensor:
    """autograd forbids `+=` on what `to_local` gives. Nothing else reads it, so needs no copy."""
    alias: Tensor = torch.ops.aten._unsafe_view(awaited(result), result.shape)
    return alias
