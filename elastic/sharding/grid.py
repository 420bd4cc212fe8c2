"""Ranks set out in an array: a whole mesh, a part of one, or a framework's device mesh."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from elastic.mesh import Mesh
from elastic.sharding.box import Shape, strides_of


class LayoutError(ValueError):
    """A layout that makes no sense, or not for this shape."""


@dataclass(frozen=True)
class Grid:
    names: tuple[str, ...]
    shape: Shape
    # In row-major order.
    ranks: tuple[int, ...]

    def __post_init__(self) -> None:
        sized = len(self.names) == len(self.shape) and min(self.shape, default=1) > 0
        if not (sized and prod(self.shape) == len(self.ranks) == len(self._places)):
            raise LayoutError(f"a grid of shape {list(self.shape)} needs one rank for each place")

    def __hash__(self) -> int:
        return self._hash

    @classmethod
    def of_ranks(cls, ranks: Iterable[int]) -> "Grid":
        members = tuple(ranks)
        return cls(("ranks",), (len(members),), members)

    @classmethod
    def of_mesh(cls, mesh: Mesh) -> "Grid":
        """Without ep, which has no ranks of its own."""
        names = ("dp", "pp", "sharding", "sp", "tp")
        sizes = tuple(getattr(mesh, name) for name in names)
        return cls(names, sizes, tuple(range(mesh.world_size)))

    def __contains__(self, rank: int) -> bool:
        return rank in self._places

    def coordinates(self, rank: int) -> Shape:
        place = self._places[rank]
        return tuple(place // step % n for step, n in zip(self.strides, self.shape, strict=True))

    def place(self, coordinates: Sequence[int]) -> int:
        """An index into `ranks`."""
        return sum(at * step for at, step in zip(coordinates, self.strides, strict=True))

    def only(self, axis: int, coordinate: int) -> "Grid":
        """The ranks at one coordinate, such as a pipeline stage. The axis stays, with size 1."""
        ranges = [[coordinate] if a == axis else range(n) for a, n in enumerate(self.shape)]
        ranks = tuple(self.ranks[self.place(at)] for at in itertools.product(*ranges))
        return Grid(self.names, tuple(map(len, ranges)), ranks)

    @cached_property
    def strides(self) -> Shape:
        return strides_of(self.shape)

    @cached_property
    def _places(self) -> dict[int, int]:
        return {rank: place for place, rank in enumerate(self.ranks)}

    @cached_property
    def _hash(self) -> int:
        return hash((self.names, self.shape, self.ranks))
