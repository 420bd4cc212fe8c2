"""Recognises one rank's shard of a model by its tensors' sizes, whatever has become of the keys.

A tensor's size survives what scripts do before they save: copying, casting, averaging, renaming and
transposing. The sum of all sizes also survives fusing and splitting. Tensors are a shard if they
are those that this rank has, and none of them can have come from another rank.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from elastic.collectives.group import Tensor
from elastic.runtime.parallel.placement import ParamPlacement
from elastic.sharding.box import Shape

# What is being saved: each tensor's key, which is empty in a list, and its number of elements.
SavedSizes = Sequence[tuple[str, int]]

# A script may drop this fraction of a rank's weights, such as a head, and the rest is a shard.
_MAY_BE_LEFT_OUT = 0.2


class Weight(NamedTuple):
    """A parameter or a buffer."""

    names: Sequence[str]
    whole_size: int
    # Of what this rank holds.
    own_size: int
    is_parameter: bool
    trains: bool


def absent_weights(
    placements: Iterable[ParamPlacement], at: Mapping[str, int], trains: Callable[[Tensor], bool]
) -> list[Weight]:
    """Lists the parameters that the rank with those coordinates will not hold."""
    return [
        Weight(
            names=placement.names,
            whole_size=size_of(tuple(placement.original.shape)),
            own_size=0,
            is_parameter=True,
            trains=trains(placement.original),
        )
        for placement in placements
        if not placement.is_held(at)
    ]


def shape_of(value: object) -> Shape | None:
    """Returns None unless it is a tensor or an array of known size."""
    if not (hasattr(type(value), "shape") and hasattr(type(value), "dtype")):
        return None
    try:
        shape = tuple(value.shape)  # type: ignore[attr-defined]
    except RuntimeError:
        # A lazy module's parameter, or a nested tensor.
        return None
    return shape if all(type(size) is int for size in shape) else None


def size_of(shape: Shape | None) -> int:
    """Returns the number of elements, or 0 for a scalar, which cannot be told from a statistic."""
    return prod(shape) if shape else 0


def sizes_in(items: Iterable[tuple[object, object]]) -> SavedSizes:
    """Returns the key and the size of each tensor among the items."""
    sizes = ((key, size_of(shape_of(value))) for key, value in items)
    return [(str(key) if isinstance(key, str) else "", size) for key, size in sizes if size]


class ShardSizes:
    """The sizes of the weights that this rank holds of one model, and of those that it lacks."""

    def __init__(self, own: Iterable[Weight], absent: Sequence[Weight] | None) -> None:
        """`absent` is None if other ranks have more parameters, and this one cannot know which."""
        self._own = [weight for weight in own if weight.whole_size]
        self._absent = absent
        self._lacks_weights = absent is None or bool(absent)
        self._absent_names = {name for weight in absent or () for name in weight.names}
        self._names = self._absent_names.union(*(weight.names for weight in self._own))

    def is_shard(self, saved: SavedSizes) -> bool:
        """Returns whether the tensors are this rank's shard, with nothing from another rank."""
        names = [self._name_in(key) for key, _ in saved]
        if not saved or self._absent_names.intersection(names):
            return False
        # The script may have gathered the shards of tp or FSDP2, and still lack the other stages.
        gathered = [weight._replace(own_size=weight.whole_size) for weight in self._own]
        return any(self._is_only(own, saved, names) for own in (self._own, gathered))

    def has_absent_weights(self, saved: SavedSizes) -> bool:
        """Returns whether the script has added every parameter that only other ranks hold."""
        if self._absent is None:
            return any(self._name_in(key) is None for key, _ in saved)
        parameters = [weight for weight in (*self._own, *self._absent) if weight.is_parameter]
        sizes = [weight.whole_size for weight in parameters for _ in weight.names]
        needed = Counter(filter(None, sizes))
        return bool(self._absent) and needed <= Counter(size for _, size in saved)

    def _is_only(self, own: list[Weight], saved: SavedSizes, names: list[str | None]) -> bool:
        """Returns whether the tensors are from `own`, and lack something that belongs to them."""
        sharded = [weight for weight in own if weight.own_size != weight.whole_size]
        if not (sharded or self._lacks_weights):
            return False
        expected = self._smallest_useful_subset(own, sharded)
        parameters = [weight for weight in own if weight.is_parameter]
        total = sum(size for _, size in saved)
        # One tensor alone is too likely to be chance.
        if len(saved) > 1 and any(
            total in _totals(subset) for subset in (expected, parameters, own)
        ):
            return True

        # Match the tensors to this rank's weights: by name where they have one, else by size.
        sizes = {name: weight.own_size for weight in own for name in weight.names}
        named = set()
        unnamed: Counter[int] = Counter()
        for name, (_, size) in zip(names, saved, strict=True):
            if name is not None and sizes[name] == size:
                named.add(name)
            else:
                unnamed[size] += 1
        unmatched = unnamed - Counter(size for name, size in sizes.items() if name not in named)
        # One that is left over may have been gathered from another rank.
        elsewhere = {weight.whole_size for weight in (*sharded, *(self._absent or ()))}
        if unmatched and (self._absent is None or not elsewhere.isdisjoint(unmatched)):
            return False
        if any(named.intersection(weight.names) for weight in sharded):
            return True
        if named and self._spans_ranks(named):
            return True

        # No name has settled it, so nearly all the expected sizes must be there, and little else.
        if 2 * unmatched.total() > len(saved):
            return False
        if len(expected) < 2 and not named:
            return False
        needed = Counter(weight.own_size for weight in expected if named.isdisjoint(weight.names))
        missing = (needed - unnamed).total()
        may_be_missing = 0 if named else _MAY_BE_LEFT_OUT * len(expected)
        return missing <= may_be_missing

    def _smallest_useful_subset(self, own: list[Weight], sharded: list[Weight]) -> list[Weight]:
        """Returns what trains, such as adapters, if other ranks have more; else all parameters."""
        trained = [weight for weight in own if weight.trains]
        others_train = self._absent is None or any(
            weight.trains for weight in (*sharded, *self._absent)
        )
        if trained and others_train:
            return trained
        return [weight for weight in own if weight.is_parameter]

    def _spans_ranks(self, names: Iterable[str]) -> bool:
        """Returns whether the smallest module with all these has parameters on other ranks."""
        levels = map(set, zip(*(name.split(".")[:-1] for name in names), strict=False))
        shared = itertools.takewhile(lambda steps: len(steps) == 1, levels)
        prefix = "".join(f"{step}." for (step,) in shared)
        if self._absent is None:
            return not prefix
        return any(name.startswith(prefix) for name in self._absent_names)

    def _name_in(self, key: str) -> str | None:
        """Returns the longest name of a weight that the key contains."""
        steps = re.split("[./]", key)
        for length in range(len(steps), 0, -1):
            for start in range(len(steps) - length + 1):
                name = ".".join(steps[start : start + length])
                if name in self._names:
                    return name
        return None


def _totals(weights: Sequence[Weight]) -> tuple[int, int]:
    """Returns their number of elements, with a tied weight counted once, and once for each name."""
    once = sum(weight.own_size for weight in weights)
    return once, sum(weight.own_size * len(weight.names) for weight in weights)
