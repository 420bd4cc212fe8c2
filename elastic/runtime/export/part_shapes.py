"""Recognising one rank's part of a model by its tensors, whatever has become of the keys.

A tensor's size survives what scripts do before they save: copying, casting, averaging, renaming and
transposing. The sum of all sizes also survives fusing and splitting. Tensors are a part if they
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
Saved = Sequence[tuple[str, int]]

# The share of a rank's weights that a script may drop, such as a head, from what is still its part.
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
    placings: Iterable[ParamPlacement], at: Mapping[str, int], trains: Callable[[Tensor], bool]
) -> list[Weight]:
    """Lists the parameters that the rank with those coordinates will not hold."""
    return [
        Weight(
            names=placing.names,
            whole_size=size_of(tuple(placing.original.shape)),
            own_size=0,
            is_parameter=True,
            trains=trains(placing.original),
        )
        for placing in placings
        if not placing.is_held(at)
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
    """A scalar counts as nothing, since it cannot be told from a statistic."""
    return prod(shape) if shape else 0


def saved_in(items: Iterable[tuple[object, object]]) -> Saved:
    sizes = ((key, size_of(shape_of(value))) for key, value in items)
    return [(str(key) if isinstance(key, str) else "", size) for key, size in sizes if size]


class PartShapes:
    def __init__(self, own: Iterable[Weight], absent: Sequence[Weight] | None) -> None:
        """`absent` is None if other ranks have more parameters, and this one cannot know which."""
        self._own = [weight for weight in own if weight.whole_size]
        self._absent = absent
        self._lacks_weights = absent is None or bool(absent)
        self._absent_names = {name for weight in absent or () for name in weight.names}
        self._names = self._absent_names.union(*(weight.names for weight in self._own))

    def is_part(self, saved: Saved) -> bool:
        names = [self._name_in(key) for key, _ in saved]
        if not saved or self._absent_names.intersection(names):
            return False
        # The script may have gathered what tp or FSDP2 has cut, and still lack the other stages.
        gathered = [weight._replace(own_size=weight.whole_size) for weight in self._own]
        return any(self._is_only(own, saved, names) for own in (self._own, gathered))

    def has_absent_weights(self, saved: Saved) -> bool:
        """Whether the script has added all the parameters that only other ranks hold."""
        if self._absent is None:
            return any(self._name_in(key) is None for key, _ in saved)
        parameters = [weight for weight in (*self._own, *self._absent) if weight.is_parameter]
        sizes = [weight.whole_size for weight in parameters for _ in weight.names]
        needed = Counter(filter(None, sizes))
        return bool(self._absent) and needed <= Counter(size for _, size in saved)

    def _is_only(self, own: list[Weight], saved: Saved, names: list[str | None]) -> bool:
        """Whether the tensors are from `own`, and leave out something that belongs with them."""
        cut = [weight for weight in own if weight.own_size != weight.whole_size]
        if not (cut or self._lacks_weights):
            return False
        expected = self._least_selection(own, cut)
        parameters = [weight for weight in own if weight.is_parameter]
        total = sum(size for _, size in saved)
        # One tensor alone is too likely to be chance.
        if len(saved) > 1 and any(total in _totals(one) for one in (expected, parameters, own)):
            return True

        sizes = {name: weight.own_size for weight in own for name in weight.names}
        named = set()
        unnamed: Counter[int] = Counter()
        for name, (_, size) in zip(names, saved, strict=True):
            if name is not None and sizes[name] == size:
                named.add(name)
            else:
                unnamed[size] += 1
        others = unnamed - Counter(size for name, size in sizes.items() if name not in named)
        elsewhere = {weight.whole_size for weight in (*cut, *(self._absent or ()))}
        if others and (self._absent is None or not elsewhere.isdisjoint(others)):
            return False
        if any(named.intersection(weight.names) for weight in cut):
            return True
        if named and self._spans_ranks(named):
            return True

        if 2 * others.total() > len(saved) or (len(expected) < 2 and not named):
            return False
        needed = Counter(weight.own_size for weight in expected if named.isdisjoint(weight.names))
        return (needed - unnamed).total() <= (0 if named else _MAY_BE_LEFT_OUT * len(expected))

    def _least_selection(self, own: list[Weight], cut: list[Weight]) -> list[Weight]:
        """A script may save only what trains, such as adapters, unless all of that is here."""
        trained = [weight for weight in own if weight.trains]
        is_spread = self._absent is None or any(weight.trains for weight in (*cut, *self._absent))
        return trained if trained and is_spread else [one for one in own if one.is_parameter]

    def _spans_ranks(self, names: Iterable[str]) -> bool:
        """Whether the smallest module that has all these also has parameters on other ranks."""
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
                if (name := ".".join(steps[start : start + length])) in self._names:
                    return name
        return None


def _totals(weights: Sequence[Weight]) -> tuple[int, int]:
    """Returns their number of elements, with a tied weight counted once, and once for each name."""
    once = sum(weight.own_size for weight in weights)
    return once, sum(weight.own_size * len(weight.names) for weight in weights)
