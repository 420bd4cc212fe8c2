"""Declares what a review needs of a framework's tensors, and exchanges findings between ranks."""

import contextlib
import ctypes
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from elastic.collectives.group import Group, Tensor
from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh, reduce_numbers


class TensorOperations(Protocol):
    """A framework's operations. Each works on this rank's shard, unseen by autograd."""

    def doubles(self, values: Sequence[float] | Array, device: Any) -> Tensor:
        """Returns a float64 vector on that device."""

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns a copy of all their elements as one float64 vector, without waiting for it."""

    def fill(self, tensors: Sequence[Tensor], values: Array) -> None:
        """Writes a vector like that of `concatenate` into the tensors' own memory."""

    def to_numpy(self, tensor: Tensor) -> Array:
        """Returns its values on the host."""

    def checksums(self, tensors: Sequence[Tensor]) -> list[int]:
        """Returns a number for each tensor that changes with any of its bits."""

    def start_checksums(self, tensors: Sequence[Tensor]) -> Callable[[], list[int]]:
        """Returns a function that gives their present `checksums`. Only that waits for a device."""

    def start_reading(self, scalar: Tensor) -> Callable[[], float]:
        """Does the same for the value of a tensor with no dimensions."""

    def start_reading_array(self, tensor: Tensor) -> Callable[[], Array]:
        """Does the same for `to_numpy`, of a tensor that nothing will change."""

    def copy(self, tensor: Tensor, device: Any) -> Tensor:
        """Returns its values as a contiguous tensor that the mesh's groups can carry."""

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Puts what `copy` has returned into the tensor's own memory."""

    def scale(self, tensor: Tensor, factor: float) -> None:
        """Multiplies it in place."""

    def distance(self, one: Tensor, other: Tensor) -> float:
        """Returns the largest difference at any place where both are finite."""

    def magnitude(self, tensor: Tensor) -> float:
        """Returns the largest absolute value that is finite."""

    def epsilon(self, tensor: Tensor) -> float:
        """Returns the relative rounding error of its dtype, which is 0 for integers."""

    def has_gradient(self, tensor: Tensor) -> bool: ...

    def has_sparse_gradient(self, tensor: Tensor) -> bool: ...

    def take_gradient(self, tensor: Tensor) -> Tensor | None:
        """Returns its `grad`, and leaves None there."""

    def restore_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        """Puts back what `take_gradient` has returned."""

    def weighted_sum(
        self, like: Tensor, terms: Sequence[tuple[Tensor, float]], device: Any
    ) -> Tensor:
        """Adds up gradients, each times its factor, in a dense tensor of float32 or wider."""

    def set_gradient(self, tensor: Tensor, total: Tensor, is_sparse: bool) -> None:
        """Makes a `weighted_sum` the tensor's `grad`."""


@contextlib.contextmanager
def values_kept(
    mesh: JobMesh, operations: TensorOperations, tensors: Sequence[Tensor]
) -> Iterator[None]:
    """Gives the tensors their present values again afterwards."""
    copies = [operations.copy(tensor, mesh.backend.device) for tensor in tensors]
    yield
    for tensor, values in zip(tensors, copies, strict=True):
        operations.write(tensor, values)


def broadcast_copy(
    mesh: JobMesh, operations: TensorOperations, tensor: Tensor, *, group: Group, source: int = 0
) -> Tensor:
    """Returns a copy of the tensor with the values that it has on that rank of the group."""
    values = operations.copy(tensor, mesh.backend.device)
    group.broadcast(values, source)
    return values


def checksum_at(address: int, size: int) -> int:
    """Hashes `size` bytes of host memory."""
    return xxh3_64_intdigest((ctypes.c_char * size).from_address(address)) if size else 0


def combined(checksums: Sequence[int]) -> int:
    """Hashes checksums to 32 bits, so that sums over ranks stay exact in float64."""
    return xxh3_64_intdigest(repr(checksums).encode()) >> 32


def imbalance(checksum: int, index: int, replicas: int) -> float:
    """Returns this replica's term of a sum that is 0 if all replicas have the same checksum."""
    return float(checksum * (1 - replicas) if index == 0 else checksum)


def gather(mesh: JobMesh, value: object) -> list[Any]:
    """Returns every rank's value, which JSON must be able to hold. Every rank calls it."""
    group = mesh.host_group()
    text = json.dumps(value).encode()
    (longest,) = reduce_numbers(group, [len(text)], "max")
    padded = np.frombuffer(text.ljust(int(longest)), np.uint8)
    parts = [np.empty_like(padded) for _ in range(group.size)]
    group.all_gather(parts, padded)
    return [json.loads(part.tobytes()) for part in parts]


def raise_any(mesh: JobMesh, problem: str | None) -> None:
    """Raises the lowest rank's problem on every rank, if any has one. Every rank calls it."""
    for ranks_problem in gather(mesh, problem):
        if ranks_problem is not None:
            raise TrainingError(ranks_problem)
