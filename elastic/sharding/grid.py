"""Ranks set out in an array: a whole mesh, a part of one, or a framework's device mesh."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from math import gcd, prod

from elastic.mesh import Mesh
from elastic.sharding.box import Shape, strides_of

# From this many ranks on, equal grids share one tuple of them.
_MIN_RANKS_TO_INTERN = 64


class LayoutError(ValueError):
    """A layout that makes no sense, or not for this shape."""


@dataclass(frozen=True)
class Grid:
    """Ranks arranged along named axes. An `axis` is an index into `names`."""

    names: tuple[str, ...]
    shape: Shape
    # In row-major order.
    ranks: tuple[int, ...]

    def __post_init__(self) -> None:
        is_sized = len(self.names) == len(self.shape) and min(self.shape, default=1) > 0
        if not (is_sized and prod(self.shape) == len(self.ranks) == len(self._places)):
            raise LayoutError(f"a grid of shape {list(self.shape)} needs one rank for each place")
        if len(self.ranks) >= _MIN_RANKS_TO_INTERN:
            object.__setattr__(self, "ranks", _interned(self.ranks))

    def __hash__(self) -> int:
        return self._hash

    @classmethod
    def of_ranks(cls, ranks: Iterable[int]) -> "Grid":
        """Makes a grid with one axis."""
        members = tuple(ranks)
        return cls(("ranks",), (len(members),), members)

    @classmethod
    def of_mesh(cls, mesh: Mesh) -> "Grid":
        """Makes the grid of a whole mesh. It leaves out ep, which has no ranks of its own."""
        names = ("dp", "pp", "sharding", "sp", "tp")
        sizes = tuple(getattr(mesh, name) for name in names)
        return cls(names, sizes, tuple(range(mesh.world_size)))

    @staticmethod
    @cache
    def of_stages(mesh: Mesh, stages: tuple[int, ...], of_experts: bool = False) -> "Grid":
        """Makes the grid of some pipeline stages. For experts, ep is an axis of its own."""
        whole = Grid.of_mesh(mesh)
        data_ranks = mesh.dp * mesh.sharding
        sizes = {"dp": mesh.dp, "pp": len(stages), "sharding": mesh.sharding}
        if of_experts:
            # ep takes what it can out of sharding, and the rest out of dp.
            sharding = mesh.sharding // gcd(mesh.sharding, mesh.ep)
            sizes |= {"dp": data_ranks // mesh.ep // sharding, "sharding": sharding, "ep": mesh.ep}
        per_dp = data_ranks // sizes["dp"]
        ranks: list[int] = []
        for dp, stage, inner in itertools.product(range(sizes["dp"]), stages, range(per_dp)):
            outer, shard = divmod(dp * per_dp + inner, mesh.sharding)
            first = whole.place((outer, stage, shard, 0, 0))
            ranks += range(first, first + mesh.sp * mesh.tp)
        sizes |= {"sp": mesh.sp, "tp": mesh.tp}
        return Grid(tuple(sizes), tuple(sizes.values()), tuple(ranks))

    def size_of(self, name: str) -> int:
        """Returns the size of an axis, or 1 if there is no such axis."""
        return self.shape[self.names.index(name)] if name in self.names else 1

    def through(self, rank: int, names: Sequence[str]) -> "Grid":
        """Returns the ranks that differ from `rank` only on those axes. The others get size 1."""
        coordinates = self.coordinates(rank)
        others = [axis for axis, name in enumerate(self.names) if name not in names]
        return self.at({axis: coordinates[axis] for axis in others})

    def __contains__(self, rank: int) -> bool:
        return rank in self._places

    def coordinates(self, rank: int) -> Shape:
        """Returns a rank's index on each axis."""
        place = self._places[rank]
        axes = zip(self.strides, self.shape, strict=True)
        return tuple(place // stride % size for stride, size in axes)

    def place(self, coordinates: Sequence[int]) -> int:
        """Returns the index into `ranks` of those coordinates."""
        return sum(index * stride for index, stride in zip(coordinates, self.strides, strict=True))

    def at(self, coordinates: Mapping[int, int]) -> "Grid":
        """Returns the ranks with those coordinates, by axis. Those axes get size 1."""
        return _subgrid(self, tuple(map(coordinates.get, range(len(self.shape)))))

    @cached_property
    def strides(self) -> Shape:
        return strides_of(self.shape)

    @cached_property
    def _places(self) -> dict[int, int]:
        return {rank: place for place, rank in enumerate(self.ranks)}

    @cached_property
    def _hash(self) -> int:
        return hash((self.names, self.shape, self.ranks))


@lru_cache(maxsize=256)
def _interned(ranks: tuple[int, ...]) -> tuple[int, ...]:
    """Returns one tuple for equal ones, which makes comparing grids for every tensor quick."""
    return ranks


@lru_cache(maxsize=1024)
def _subgrid(grid: Grid, fixed: tuple[int | None, ...]) -> Grid:
    shape = []
    places = [0]
    for size, stride, coordinate in zip(grid.shape, grid.strides, fixed, strict=True):
        kept = range(size) if coordinate is None else [coordinate]
        shape.append(len(kept))
        places = [place + index * stride for place in places for index in kept]
    return Grid(grid.names, tuple(shape), tuple(grid.ranks[place] for place in places))
