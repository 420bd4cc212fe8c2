"""Checks that the ranks which hold the same shard of a parameter have the same values."""

from collections import defaultdict
from collections.abc import Mapping

from elastic.collectives.group import Group, Tensor
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh, reduce_numbers
from elastic.runtime.review.operations import (
    TensorOperations,
    broadcast_copy,
    combined,
    imbalance,
    raise_any,
)

_DIFFERS = (
    "{} is no longer the same on all ranks, so they would train different models. A forward pass "
    "has changed it by what was in its micro-batch, or on only one pipeline stage, or the script "
    "has changed it on only some ranks or with each rank's own random numbers. Change weights "
    "between steps, in the same way on every rank, and keep statistics in buffers."
)


class Replicas:
    """A model's parameters, grouped by the ranks that must agree on them."""

    def __init__(
        self, mesh: JobMesh, operations: TensorOperations, specs: Mapping[Tensor, ParamSpec]
    ) -> None:
        self._mesh = mesh
        self._operations = operations
        self._parameters: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        # In the whole model's order, so that ranks come to the groups that they share in one order.
        for parameter in sorted(specs, key=lambda parameter: specs[parameter].number):
            spec = specs[parameter]
            ranks = spec.layout.grid.through(mesh.rank, spec.summed_axes).ranks
            if len(ranks) > 1:
                self._parameters[ranks].append(parameter)

    def imbalance(self, checksums: Mapping[Tensor, int]) -> float:
        """Returns this rank's term of a sum over all ranks that is 0 if the replicas are equal."""
        total = 0.0
        for ranks, parameters in self._parameters.items():
            checksum = combined([checksums[parameter] for parameter in parameters])
            total += imbalance(checksum, ranks.index(self._mesh.rank), len(ranks))
        return total

    def reconcile(self, checksums: Mapping[Tensor, int], names: Mapping[Tensor, str]) -> None:
        """Removes differences of rounding, and refuses larger ones. Every rank calls it."""
        problem = None
        for ranks, parameters in self._parameters.items():
            group = self._mesh.world.host_group(ranks, "replicas")
            for parameter in self._unequal(group, parameters, checksums):
                if not align(self._mesh, self._operations, parameter, group=group):
                    problem = problem or _DIFFERS.format(names[parameter])
        raise_any(self._mesh, problem)

    def _unequal(
        self, group: Group, parameters: list[Tensor], checksums: Mapping[Tensor, int]
    ) -> list[Tensor]:
        terms = [
            imbalance(combined([checksums[parameter]]), group.rank, group.size)
            for parameter in parameters
        ]
        totals = zip(parameters, reduce_numbers(group, terms), strict=True)
        return [parameter for parameter, total in totals if total]


def align(mesh: JobMesh, operations: TensorOperations, tensor: Tensor, *, group: Group) -> bool:
    """Gives the tensor the values of the group's first rank, if they differ only by rounding.

    Returns whether they do on this rank. Processors of different kinds round an optimizer's step
    differently, which is no mistake of the script's. A weight that is not finite is left for
    recovery to find, which can go back to an earlier step.
    """
    first = broadcast_copy(mesh, operations, tensor, group=group)
    distance = operations.distance(tensor, first)
    if distance > rounding_error(operations, first):
        return False
    if distance:
        operations.write(tensor, first)
    return True


def rounding_error(operations: TensorOperations, tensor: Tensor) -> float:
    """Returns how far a few operations on the tensor may move an element by rounding alone."""
    epsilon = operations.epsilon(tensor)
    # In 16 bits, the wider margin would be a good part of the value.
    margin = 64 if epsilon < 1e-6 else 2
    return margin * epsilon * operations.magnitude(tensor)
