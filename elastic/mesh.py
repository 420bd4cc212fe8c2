"""How a job's ranks are laid out over the axes of parallelism, and which nodes fit them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod

AXES = ("dp", "pp", "sharding", "sp", "tp", "ep")

# Slowest first. ep regroups the ranks of dp x sharding, and adds none of its own.
_RANK_AXES = AXES[:-1]
_ALIASES = {"mp": "tp", "sep": "sp"}
_AXIS_NAMES = "dp, pp, sharding, sp (or sep), tp (or mp) and ep"
_TOTALS_SHOWN = 4
# So that a mistyped size cannot make the search for advice a long one.
_MAX_SUGGESTED_PER_NODE = 1024


class MeshError(ValueError):
    """A mesh that is malformed or cannot fit. The message is written for the user."""


@dataclass(frozen=True)
class Mesh:
    """The size of every axis. Ranks are row-major in the order of `AXES`, with tp fastest."""

    dp: int = 1
    pp: int = 1
    sharding: int = 1
    sp: int = 1
    tp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        if min(self._sizes().values()) < 1:
            raise MeshError(f"mesh {self} has an empty axis. Every size must be 1 or more.")
        if self.dp * self.sharding % self.ep:
            raise MeshError(f"mesh {self}: {_describe_bad_ep(self.ep, self.dp * self.sharding)}")

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self._sizes().items())

    def describe(self) -> str:
        """Returns the short form for logs, such as "dp=2 tp=2"."""
        return " ".join(_short_form(self._sizes()))

    @property
    def world_size(self) -> int:
        return self.dp * self.pp * self.sharding * self.sp * self.tp

    def coordinates(self, rank: int) -> dict[str, int]:
        """Returns where `rank` sits on each of the six axes."""
        if not 0 <= rank < self.world_size:
            raise MeshError(
                f"mesh {self.describe()} has no rank {rank}. "
                f"Its ranks are 0 to {self.world_size - 1}."
            )
        sizes = self._sizes()
        coordinates = {axis: rank // self._stride(axis) % sizes[axis] for axis in _RANK_AXES}
        coordinates["ep"] = (coordinates["dp"] * self.sharding + coordinates["sharding"]) % self.ep
        return coordinates

    def group(self, axis: str, rank: int) -> tuple[int, ...]:
        """Returns the ranks along `axis` that include `rank`, in the order of their coordinate."""
        axis = _axis(axis)
        coordinates = self.coordinates(rank)
        if axis != "ep":
            stride = self._stride(axis)
            first = rank - coordinates[axis] * stride
            return tuple(first + index * stride for index in range(self._sizes()[axis]))

        # pp lies between dp and sharding, so an ep group has no single stride.
        dp_stride = self._stride("dp")
        sharding_stride = self._stride("sharding")
        origin = rank - coordinates["dp"] * dp_stride - coordinates["sharding"] * sharding_stride
        first = coordinates["dp"] * self.sharding + coordinates["sharding"] - coordinates["ep"]
        members = (divmod(data, self.sharding) for data in range(first, first + self.ep))
        return tuple(origin + dp * dp_stride + shard * sharding_stride for dp, shard in members)

    def groups(self, axis: str) -> tuple[tuple[int, ...], ...]:
        """Returns every group along `axis`, in the order of their first ranks."""
        axis = _axis(axis)
        firsts = (rank for rank in range(self.world_size) if self.coordinates(rank)[axis] == 0)
        return tuple(self.group(axis, rank) for rank in firsts)

    def _sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    def _stride(self, axis: str) -> int:
        return prod(getattr(self, name) for name in _RANK_AXES[_RANK_AXES.index(axis) + 1 :])


@dataclass(frozen=True)
class MeshSpec:
    """The meshes that a job accepts, as made by `parse`. A size of None is `auto`."""

    dp: int | None = None
    pp: int | None = 1
    sharding: int | None = 1
    sp: int | None = 1
    tp: int | None = 1
    ep: int | None = 1

    @classmethod
    def parse(cls, text: str) -> MeshSpec:
        """Reads the value of `--mesh`, such as "dp=auto,tp=2"."""
        try:
            return cls(**_read_sizes(text))
        except MeshError as error:
            raise MeshError(f"--mesh {text!r}: {error}") from None

    def __str__(self) -> str:
        return ",".join(_short_form(self._sizes()))

    def resolve(self, world_size: int) -> Mesh | None:
        """Returns the mesh of exactly `world_size` workers, or None if the spec has none."""
        if world_size < 1 or world_size % self._min_workers:
            return None
        if not self._has_auto_axis and world_size != self._min_workers:
            return None
        auto_size = world_size // self._fixed_workers
        sizes = {axis: getattr(self, axis) or auto_size for axis in _RANK_AXES}
        return Mesh(**sizes, ep=self.ep or sizes["dp"] * sizes["sharding"])

    def smallest(self) -> Mesh:
        """Returns the mesh with the fewest workers."""
        mesh = self.resolve(self._min_workers)
        assert mesh is not None
        return mesh

    def requirement(self) -> str:
        """Says what the spec asks of the world size, in words that follow "needs"."""
        if not self._has_auto_axis:
            return f"exactly {_workers(self._min_workers)}"
        if self._min_workers > 1:
            return f"a multiple of {self._min_workers} workers"
        return "any number of workers"

    def check_fits(
        self, min_nodes: int, max_nodes: int, workers_per_node: int, *, only: Sequence[int] = ()
    ) -> None:
        """Raises MeshError unless some allowed number of such nodes resolves the spec.

        `only` lists the allowed numbers, unless they are all from the least to the most.
        """
        totals: Sequence[int]
        if only:
            nnodes = ",".join(map(str, only))
            totals = [nodes * workers_per_node for nodes in only]
            fits = any(map(self.resolve, totals))
        else:
            nnodes = f"{min_nodes}:{max_nodes}" if min_nodes != max_nodes else str(min_nodes)
            totals = range(
                min_nodes * workers_per_node, max_nodes * workers_per_node + 1, workers_per_node
            )
            fits = self._max_fitting_nodes(workers_per_node, max_nodes) >= max(min_nodes, 1)
        if fits:
            return
        if totals[_TOTALS_SHOWN:]:
            given = f"{totals[0]}, {totals[1]}, ... {totals[-1]}"
        else:
            given = _join_with_or(totals)
        remedy = self._remedy(min_nodes, max_nodes, workers_per_node)
        other = "a smaller" if self._min_workers > totals[-1] else "another"
        raise MeshError(
            f"--mesh {self} needs {self.requirement()}, but --nnodes {nnodes} with "
            f"{_workers(workers_per_node)} each gives {given}. Use {remedy}, or {other} mesh."
        )

    def _remedy(self, min_nodes: int, max_nodes: int, per_node: int) -> str:
        """Returns the flags nearest to the user's that would fit."""
        if self._has_auto_axis:
            period = self._min_workers // gcd(self._min_workers, per_node)
            below = max_nodes // period * period
            return f"--nnodes {_join_with_or([below, below + period] if below else [period])}"
        if self._min_workers % per_node == 0:
            return f"--nnodes {self._min_workers // per_node}"
        sizes = range(1, _MAX_SUGGESTED_PER_NODE + 1)
        divisors = [size for size in sizes if self._min_workers % size == 0]
        divisors.sort(key=lambda size: abs(size - per_node))
        allowed = [size for size in divisors if min_nodes <= self._min_workers // size <= max_nodes]
        if allowed:
            return f"--nproc-per-node {_join_with_or(sorted(allowed[:3]))}"
        return f"--nproc-per-node {divisors[0]} with --nnodes {self._min_workers // divisors[0]}"

    def _max_fitting_nodes(self, per_node: int, limit: int) -> int:
        """Returns the most equal nodes, up to `limit`, that resolve the spec, or else 0."""
        period = self._min_workers // gcd(self._min_workers, per_node)
        if self._has_auto_axis:
            return limit // period * period
        return period if period <= limit and period * per_node == self._min_workers else 0

    def _sizes(self) -> dict[str, int | None]:
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def _has_auto_axis(self) -> bool:
        return None in (self.dp, self.pp, self.sharding, self.sp, self.tp)

    @property
    def _fixed_workers(self) -> int:
        return prod(getattr(self, axis) or 1 for axis in _RANK_AXES)

    @property
    def _min_workers(self) -> int:
        """The smallest world size. With an auto axis, the others are exactly its multiples."""
        # The auto axis must supply the factors of ep that the rest of dp x sharding lacks.
        ep = self.ep or 1
        return self._fixed_workers * ep // gcd(ep, (self.dp or 1) * (self.sharding or 1))


@dataclass(frozen=True)
class Fit:
    """A mesh, and the ascending indices of the nodes that fill it."""

    mesh: Mesh
    nodes: tuple[int, ...]


def fit(
    spec: MeshSpec,
    workers: Sequence[int],
    min_nodes: int,
    max_nodes: int,
    *,
    max_workers: int | None = None,
) -> Fit | None:
    """Picks the whole nodes that give the largest mesh, or None if no choice resolves `spec`.

    `workers` holds each node's worker count, in order of preference. Ties go to the fewest nodes,
    then to the first nodes of the list if they will do. Of nodes with equal counts, the earlier
    are always taken first.
    """
    available = Counter(workers)
    if min(available, default=1) < 1:
        raise MeshError(f"a node has {min(available)} workers. Every node needs at least one.")
    least = max(min_nodes, 1)
    most = min(max_nodes, len(workers))
    if max_workers is not None:
        most = min(most, max_workers // min(available, default=1))
    if most < least:
        return None

    if len(available) == 1:
        count = spec._max_fitting_nodes(workers[0], most)
        mesh = spec.resolve(count * workers[0])
        return Fit(mesh, tuple(range(count))) if mesh and count >= least else None

    wanted = _best_mix(spec, workers, min_nodes=least, max_nodes=most, max_workers=max_workers)
    nodes = []
    for node, size in enumerate(workers):
        if wanted[size]:
            wanted[size] -= 1
            nodes.append(node)
    mesh = spec.resolve(sum(workers[node] for node in nodes))
    return Fit(mesh, tuple(nodes)) if mesh else None


def tp_order(mesh: Mesh, workers: Sequence[int]) -> list[int]:
    """Returns indices into `workers`, in the order in which those nodes should take their ranks.

    Nodes that hold whole tp groups come first, since any other would shift the groups of all
    after it. Only a node's own count decides, so survivors keep their relative order.
    """
    return sorted(range(len(workers)), key=lambda node: workers[node] % mesh.tp != 0)


def _best_mix(
    spec: MeshSpec,
    workers: Sequence[int],
    *,
    min_nodes: int,
    max_nodes: int,
    max_workers: int | None,
) -> Counter[int]:
    """Returns how many nodes of each size give the largest mesh. It is empty if none does."""
    largest = Counter(sorted(workers, reverse=True)[:max_nodes])
    limit = _total(largest) if max_workers is None else min(max_workers, _total(largest))
    is_capped = limit < _total(largest)
    if not is_capped and spec.resolve(limit):
        return largest

    # Any other mix comes from `largest` by dropping nodes, or trading them for smaller ones. Among
    # `step` such moves, some lose a multiple of `step` together, and undoing those gives a larger
    # mesh. So the best mix of a spec that grows is fewer moves away, and the rest is settled.
    step = spec._min_workers
    moves = step - 1 if spec._has_auto_axis and not is_capped else len(workers)
    settled = Counter({size: max(count - moves, 0) for size, count in largest.items()})
    optional = {
        size: min(count, largest[size] + moves) - settled[size]
        for size, count in Counter(workers).items()
    }
    base_nodes = settled.total()
    base_workers = _total(settled)

    # Bit t of tables[i][n] says that n optional nodes of the first i sizes can hold t workers.
    tables = [[1] + [0] * min(max_nodes - base_nodes, sum(optional.values()))]
    for size, count in optional.items():
        tables.append(_with_nodes(tables[-1], size, count))

    ceiling = min(base_workers + _total(optional), limit)
    world_sizes = range(step, ceiling + 1, step)
    if not spec._has_auto_axis:
        world_sizes = world_sizes[:1]
    # Bit t says that t workers on optional nodes complete a mesh.
    resolves = sum(1 << (world - base_workers) for world in world_sizes if world >= base_workers)
    best = {
        nodes: (totals & resolves).bit_length() - 1
        for nodes, totals in enumerate(tables.pop())
        if base_nodes + nodes >= min_nodes and totals & resolves
    }
    if not best:
        return Counter()
    nodes = max(best, key=lambda nodes: (best[nodes], -nodes))
    total = best[nodes]

    # Walk back through the tables, keeping as close to the preferred nodes as the total allows.
    preferred = Counter(workers[: base_nodes + nodes])
    mix = settled.copy()
    for size, count in reversed(optional.items()):
        table = tables.pop()
        choices = range(min(count, nodes, total // size) + 1)
        nearest = sorted(choices, key=lambda taken: abs(settled[size] + taken - preferred[size]))
        taken = next(
            choice for choice in nearest if (table[nodes - choice] >> (total - choice * size)) & 1
        )
        mix[size] += taken
        nodes -= taken
        total -= taken * size
    return mix


def _with_nodes(table: list[int], size: int, count: int) -> list[int]:
    """Returns the table of reachable totals, once up to `count` nodes of `size` may be added."""
    # Bundles of 1, 2, 4, ... nodes and a remainder add up to every number from 0 to `count`.
    bundle = 1
    while count:
        bundle = min(bundle, count)
        added = [0] * bundle + [totals << (bundle * size) for totals in table[:-bundle]]
        table = [old | new for old, new in zip(table, added, strict=False)]
        count -= bundle
        bundle *= 2
    return table


def _total(nodes_by_size: Mapping[int, int]) -> int:
    return sum(size * count for size, count in nodes_by_size.items())


def _read_sizes(text: str) -> dict[str, int | None]:
    sizes: dict[str, int | None] = {}
    for entry in text.lower().split(","):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not equals:
            what = f"{name!r} has no size" if name else "an entry is empty"
            raise MeshError(f"{what}. Write AXIS=SIZE between commas, as in dp=auto,tp=2.")
        axis = _axis(name)
        if axis in sizes:
            aliases = "".join(
                f" ({alias} means {axis})" for alias, meant in _ALIASES.items() if meant == axis
            )
            raise MeshError(f"{axis} is given twice{aliases}. Keep one.")
        # int() alone would take signs, underscores and the digits of other scripts.
        if not re.fullmatch(r"auto|0{0,9}[1-9][0-9]{0,8}", value):
            raise MeshError(
                f"{name} cannot be {value!r}. Use auto, or a whole number from 1 to 999999999."
            )
        sizes[axis] = None if value == "auto" else int(value)

    autos = [axis for axis in _RANK_AXES if sizes.get(axis, 1) is None]
    if len(autos) > 1:
        raise MeshError(
            f"{' and '.join(autos)} are auto, but only one axis can take up the remaining "
            "workers. Give a size to all but one."
        )
    sizes.setdefault("dp", 1 if autos else None)
    dp = sizes["dp"]
    sharding = sizes.get("sharding", 1)
    ep = sizes.get("ep", 1)
    if dp and sharding and ep and dp * sharding % ep:
        raise MeshError(_describe_bad_ep(ep, dp * sharding))
    return sizes


def _axis(name: str) -> str:
    axis = _ALIASES.get(name, name)
    if axis not in AXES:
        raise MeshError(f"there is no axis {name!r}. The axes are {_AXIS_NAMES}.")
    return axis


def _describe_bad_ep(ep: int, data_ranks: int) -> str:
    return (
        f"ep={ep} is carved out of dp x sharding, so it must divide {data_ranks}. "
        f"Use a divisor of {data_ranks}, or change dp or sharding."
    )


def _short_form(sizes: Mapping[str, int | None]) -> list[str]:
    return [f"{axis}={size or 'auto'}" for axis, size in sizes.items() if axis == "dp" or size != 1]


def _workers(count: int) -> str:
    return "1 worker" if count == 1 else f"{count} workers"


def _join_with_or(numbers: Sequence[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
