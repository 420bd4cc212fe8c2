"""How much of a dimension each rank of an axis has."""

from typing import Self

from elastic.errors import TrainingError
from elastic.formatting import count


class ChunkSizes:
    def __init__(self, size: int, rank: int) -> None:
        self.size = size
        self.rank = rank

    def __deepcopy__(self, _: object) -> Self:
        return self

    def lengths(self, length: int) -> list[int]:
        """Of each rank's part, as a layout cuts weights."""
        step = -(-length // self.size)
        return [max(min(step, length - rank * step), 0) for rank in range(self.size)]

    def own_range(self, length: int) -> tuple[int, int]:
        """The start and the length of this rank's part."""
        lengths = self.lengths(length)
        return sum(lengths[: self.rank]), lengths[self.rank]


class EvenChunkSizes(ChunkSizes):
    """Of a sequence, since a layout's way would cut 9 tokens into 3, 3, 3 and none."""

    def lengths(self, length: int) -> list[int]:
        return [(length + self.size - 1 - rank) // self.size for rank in range(self.size)]

    def check_length(self, length: int) -> None:
        if length < self.size:
            raise TrainingError(
                f"sp={self.size} would leave a rank none of a sequence of "
                f"{count(length, 'token')}. Pad the sequences to {self.size} or more."
            )
