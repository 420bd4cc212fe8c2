"""Ranks set out in an array: a whole mesh, a part of one, or a framework's device mesh."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from math import gcd, prod

from elastic.mesh import Mesh
from elastic.sharding.box import Shape, strides_of

_WORTH_SHARING = 64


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
        if len(self.ranks) >= _WORTH_SHARING:
            object.__setattr__(self, "ranks", _shared(self.ranks))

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

    @staticmethod
    @cache
    def of_stages(mesh: Mesh, stages: tuple[int, ...], of_experts: bool = False) -> "Grid":
        """The ranks of some pipeline stages. For experts, ep is an axis of its own."""
        whole = Grid.of_mesh(mesh)
        data = mesh.dp * mesh.sharding
        sizes = {"dp": mesh.dp, "pp": len(stages), "sharding": mesh.sharding}
        if of_experts:
            # ep takes what it can out of sharding, and the rest out of dp.
            sharding = mesh.sharding // gcd(mesh.sharding, mesh.ep)
            sizes |= {"dp": data // mesh.ep // sharding, "sharding": sharding, "ep": mesh.ep}
        per_dp = data // sizes["dp"]
        ranks: list[int] = []
        for dp, stage, inner in itertools.product(range(sizes["dp"]), stages, range(per_dp)):
            outer, shard = divmod(dp * per_dp + inner, mesh.sharding)
            first = whole.place((outer, stage, shard, 0, 0))
            ranks += range(first, first + mesh.sp * mesh.tp)
        sizes |= {"sp": mesh.sp, "tp": mesh.tp}
        return Grid(tuple(sizes), tuple(sizes.values()), tuple(ranks))

    def size_of(self, name: str) -> int:
        """1 for an axis that it lacks."""
        return self.shape[self.names.index(name)] if name in self.names else 1

    def through(self, rank: int, names: Sequence[str]) -> "Grid":
        """The ranks that differ from `rank` only on those axes. The others stay, with size 1."""
        places = enumerate(zip(self.names, self.coordinates(rank), strict=True))
        return self.at({axis: at for axis, (name, at) in places if name not in names})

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
        return self.at({axis: coordinate})

    def at(self, coordinates: Mapping[int, int]) -> "Grid":
        """The same, for several axes at once."""
        return _part_of(self, tuple(map(coordinates.get, range(len(self.shape)))))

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
def _shared(ranks: tuple[int, ...]) -> tuple[int, ...]:
    """Grids are compared for every tensor, which takes no time where they have one tuple."""
    return ranks


@lru_cache(maxsize=1024)
def _part_of(grid: Grid, fixed: tuple[int | None, ...]) -> Grid:
    ranges = [range(n) if at is None else [at] for n, at in zip(grid.shape, fixed, strict=True)]
    places = [0]
    for along, stride in zip(ranges, grid.strides, strict=True):
        places = [place + at * stride for place in places for at in along]
    return Grid(grid.names, tuple(map(len, ranges)), tuple(grid.ranks[at] for at in places))
