"""What a script can do with a gradient that no rank has whole. It knows no framework.

A framework puts a placeholder in `p.grad`, and turns each operation on it into a call of a
`GradientView`. Norms come from the ranks' sums, and changes go to each rank's own slice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NoReturn, Protocol

from elastic.errors import TrainingError


class Change(NamedTuple):
    """An operation on each element, with the same arguments on every rank."""

    kind: Literal["zero", "scale", "clamp", "nan_to_num"]
    # The factor; the two bounds; or what replaces NaN and the two infinities.
    arguments: tuple[float | None, ...] = ()

    @property
    def factor(self) -> float | None:
        return self.arguments[0] if self.kind == "scale" else None


ZERO = Change("zero")


def scale(factor: float) -> Change:
    return Change("scale", (factor,))


class GradientSource(Protocol):
    """One parameter's gradient, from a backward pass until the next."""

    name: str
    # Its parameter's place in the whole model.
    number: int
    # Grows with each change.
    version: int

    def norm(self, order: float) -> float: ...

    def change(self, change: Change) -> None: ...

    def collect(self) -> None:
        """Takes up whatever the script has assigned to the parameter's `grad`."""


@dataclass(eq=False)
class GradientView:
    """A gradient itself, or something that the script has computed from one or several."""

    sources: tuple[GradientSource, ...]
    # For a copy, its sources' versions when it was made. None for the gradient itself.
    versions: tuple[int, ...] | None = None
    # Made to the copy, and not to the gradient unless the copy is assigned to `grad`.
    changes: list[Change] = field(default_factory=list)
    # If set, each element is the absolute value of the changed gradient's, to this power.
    exponent: float | None = None

    def copy(self) -> "GradientView":
        self._check_is_current()
        versions = tuple(source.version for source in self.sources)
        return GradientView(self.sources, versions, list(self.changes), self.exponent)

    def change(self, change: Change) -> None:
        """In place."""
        self._check_is_current()
        if self.exponent is not None:
            self.refuse(f"{change.kind} after abs or a power")
        if self.versions is None:
            self.sources[0].change(change)
        else:
            self.changes.append(change)

    def absolute(self) -> "GradientView":
        copy = self.copy()
        copy.exponent = self.exponent or 1.0
        return copy

    def power(self, exponent: float) -> "GradientView":
        if exponent <= 0 or (self.exponent is None and exponent % 2):
            self.refuse(f"the power {exponent:g}")
        copy = self.copy()
        copy.exponent = (self.exponent or 1.0) * exponent
        return copy

    def norms(self, order: float) -> list[float]:
        """Returns the norm of each source's part of it."""
        self._check_is_current()
        if not order > 0:
            self.refuse(f"a norm of order {order:g}")
        factor = 1.0
        for change in self.changes:
            if change.factor is None and change != ZERO:
                self.refuse(f"a norm of a copy after {change.kind}")
            factor *= abs(change.factor or 0.0)
        exponent = self.exponent or 1.0
        norms = [source.norm(order * exponent) * factor for source in self.sources]
        return [power_of(norm, exponent) for norm in norms]

    def sums(self) -> list[float]:
        return self._of_absolute_values("sum").norms(1.0)

    def maxima(self) -> list[float]:
        return self._of_absolute_values("max").norms(math.inf)

    def become_gradient(self, source: GradientSource) -> None:
        """The script has assigned it to the `grad` of that source's parameter."""
        if self.sources != (source,) or self.exponent is not None:
            self.refuse(f"assignment to the grad of {source.name}")
        if self.versions is None:
            return
        self._check_versions()
        changes = self.changes
        self.versions = None
        self.changes = []
        for change in changes:
            source.change(change)

    def refuse(self, operation: str) -> NoReturn:
        raise TrainingError(
            f"under ShardedOptimizer no rank has the whole gradient of {self.sources[0].name}, and "
            f"its grad does not support {operation}. It supports norms, scaling by a number, "
            "clamping, zeroing and None. For anything else use a plain optimizer, or a hook from "
            "register_hook."
        )

    def _of_absolute_values(self, operation: str) -> "GradientView":
        if self.exponent is None:
            self.refuse(f"{operation} without abs or square")
        return self

    def _check_is_current(self) -> None:
        for source in self.sources:
            source.collect()
        self._check_versions()

    def _check_versions(self) -> None:
        if self.versions not in (None, tuple(source.version for source in self.sources)):
            self.refuse("using a copy after the gradient has changed")


def concatenate(views: Sequence[GradientView]) -> GradientView:
    copies = [view.copy() for view in views]
    first = copies[0]
    if any((copy.changes, copy.exponent) != (first.changes, first.exponent) for copy in copies):
        first.refuse("concatenating copies that were changed in different ways")
    sources = tuple(source for copy in copies for source in copy.sources)
    versions = tuple(source.version for source in sources)
    return GradientView(sources, versions, first.changes, first.exponent)


def power_of(base: float, exponent: float) -> float:
    """As a tensor's power, which overflows to infinity where Python's raises."""
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return math.inf
