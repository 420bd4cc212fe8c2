"""Recognising one rank's part of a model by its tensors, whatever has become of the keys.

Shapes survive what scripts do before they save: copying, casting, averaging and renaming. Tensors
are a part if they are those that this rank has, and none of them can have come from another rank.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from elastic.collectives.group import Tensor
from elastic.runtime.parallel.placing import Placing
from elastic.sharding.box import Shape

# What is being saved: each tensor's key, which is empty in a list, and its shape.
Saved = Sequence[tuple[str, Shape]]


class Weight(NamedTuple):
    """A parameter or a buffer."""

    names: Sequence[str]
    whole_shape: Shape
    # Of what this rank holds.
    own_shape: Shape
    is_parameter: bool
    trains: bool


def absent_weights(
    placings: Iterable[Placing], at: Mapping[str, int], trains: Callable[[Tensor], bool]
) -> list[Weight]:
    """Lists the parameters that the rank with those coordinates will not hold."""
    return [
        Weight(
            names=placing.names,
            whole_shape=tuple(placing.original.shape),
            own_shape=(),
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


def saved_in(items: Iterable[tuple[object, object]]) -> Saved:
    """Leaves out scalars, which cannot be told from statistics."""
    shapes = ((key, shape_of(value)) for key, value in items)
    return [(str(key) if isinstance(key, str) else "", shape) for key, shape in shapes if shape]


class PartShapes:
    def __init__(self, own: Iterable[Weight], absent: Sequence[Weight] | None) -> None:
        """`absent` is None if other ranks have more parameters, and this one cannot know which."""
        self._own = [weight for weight in own if weight.whole_shape]
        self._absent = absent
        self._lacks_weights = absent is None or bool(absent)
        self._absent_names = {name for weight in absent or () for name in weight.names}
        self._names = self._absent_names.union(*(weight.names for weight in self._own))

    def is_part(self, saved: Saved) -> bool:
        names = [self._name_in(key) for key, _ in saved]
        if not saved or self._absent_names.intersection(names):
            return False
        # The script may have gathered what tp or FSDP2 has cut, and still lack the other stages.
        gathered = [weight._replace(own_shape=weight.whole_shape) for weight in self._own]
        return any(self._is_only(own, saved, names) for own in (self._own, gathered))

    def has_absent_weights(self, saved: Saved) -> bool:
        """Whether the script has added all the parameters that only other ranks hold."""
        if self._absent is None:
            return any(self._name_in(key) is None for key, _ in saved)
        parameters = [weight for weight in (*self._own, *self._absent) if weight.is_parameter]
        shapes = [weight.whole_shape for weight in parameters for _ in weight.names]
        needed = Counter(filter(None, shapes))
        return bool(self._absent) and needed <= Counter(shape for _, shape in saved)

    def _is_only(self, own: list[Weight], saved: Saved, names: list[str | None]) -> bool:
        """Whether the tensors are from `own`, and leave out something that belongs with them."""
        shapes = {name: weight.own_shape for weight in own for name in weight.names}
        named = set()
        unnamed: Counter[Shape] = Counter()
        for name, (_, shape) in zip(names, saved, strict=True):
            if name is not None and shapes[name] == shape:
                named.add(name)
            else:
                unnamed[shape] += 1

        cut = [weight for weight in own if weight.own_shape != weight.whole_shape]
        others = unnamed - Counter(shape for name, shape in shapes.items() if name not in named)
        elsewhere = {weight.whole_shape for weight in (*cut, *(self._absent or ()))}
        if others and (self._absent is None or not elsewhere.isdisjoint(others)):
            return False
        if any(named.intersection(weight.names) for weight in cut):
            return True
        if named and self._spans_ranks(named):
            return True

        if not (cut or self._lacks_weights) or 2 * others.total() > len(saved):
            return False
        expected = self._least_selection(own, cut)
        needed = Counter(weight.own_shape for weight in expected if named.isdisjoint(weight.names))
        # One shape alone is too likely to be chance.
        if not needed <= unnamed or (len(expected) < 2 and not named):
            return False
        return bool(cut) or not self._is_whole_module(list(shapes), saved)

    def _least_selection(self, own: list[Weight], cut: list[Weight]) -> list[Weight]:
        """A script may save only what trains, such as adapters, unless all of that is here."""
        trained = [weight for weight in own if weight.trains]
        is_spread = self._absent is None or any(weight.trains for weight in (*cut, *self._absent))
        return trained if trained and is_spread else [one for one in own if one.is_parameter]

    def _is_whole_module(self, own_names: list[str], saved: Saved) -> bool:
        """Whether all that this rank has is one module, and these are that module's own keys."""
        are_relative = (any(name.endswith(f".{key}") for name in own_names) for key, _ in saved)
        return not self._spans_ranks(own_names) and all(are_relative)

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
