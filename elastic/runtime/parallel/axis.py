"""One axis of the mesh: how it divides a dimension, and the collectives that run along it."""

from typing import Protocol, Self

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.formatting import count


class Axis(Protocol):
    """Differentiable collectives along one axis. Each framework's `AxisComm` implements them."""

    size: int
    rank: int

    def local_range(self, length: int) -> tuple[int, int]:
        """Returns the start and the length of this rank's shard of a dimension."""

    def local_shard(self, whole: Tensor, dim: int) -> Tensor:
        """Returns this rank's shard along `dim`, without communicating."""

    def fan_out(self, replicated: Tensor) -> Tensor:
        """Returns the same values, and all-reduces their gradient (Megatron's `f`)."""

    def sum(self, term: Tensor) -> Tensor:
        """All-reduces, and passes the gradient through (Megatron's `g`)."""

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """All-gathers along `dim`, which is `length` long in all."""


class SequenceAxis(Axis, Protocol):
    """The axis sp."""

    def check_length(self, length: int) -> None:
        """Refuses a sequence that would leave a rank without tokens."""


class ChunkSizes:
    """Divides a dimension as `torch.chunk` does, which is how weights are sharded."""

    def __init__(self, size: int, rank: int) -> None:
        self.size = size
        self.rank = rank

    def __deepcopy__(self, _: object) -> Self:
        return self

    def lengths(self, length: int) -> list[int]:
        """Returns the length of each rank's shard."""
        longest = (length + self.size - 1) // self.size
        return [max(min(longest, length - rank * longest), 0) for rank in range(self.size)]

    def local_range(self, length: int) -> tuple[int, int]:
        """Returns the start and the length of this rank's shard."""
        lengths = self.lengths(length)
        return sum(lengths[: self.rank]), lengths[self.rank]


class EvenChunkSizes(ChunkSizes):
    """Divides a sequence evenly, where `torch.chunk` would make 9 tokens 3, 3, 3 and none."""

    def lengths(self, length: int) -> list[int]:
        return [(length + self.size - 1 - rank) // self.size for rank in range(self.size)]

    def check_length(self, length: int) -> None:
        """Refuses a sequence that would leave a rank without tokens."""
        if length < self.size:
            raise TrainingError(
                f"sp={self.size} would leave a rank none of a sequence of "
                f"{count(length, 'token')}. Pad the sequences to {self.size} or more."
            )
