"""Serves what a script does with a gradient that no rank has whole.

A framework puts a placeholder in `p.grad`, and turns each operation on it into a call of a
`GradientView`. Norms come from the ranks' sums, and changes go to each rank's own shard.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NoReturn, Protocol

import numpy as np

from elastic.errors import TrainingError
from elastic.runtime.grad.model_norms import ModelNorms

# The questions, as in `grad.isnan().any()`, that the gradient's norm can answer.
NORM_TESTS: dict[tuple[str, str], Callable[[float], bool]] = {
    ("isnan", "any"): math.isnan,
    ("isinf", "any"): math.isinf,
    ("isfinite", "all"): math.isfinite,
    ("is_not_finite", "any"): lambda norm: not math.isfinite(norm),
}


class Change(NamedTuple):
    """An operation on each element, with the same arguments on every rank."""

    kind: Literal["zero", "scale", "clamp", "nan_to_num"]
    # The factor; the two bounds; or what replaces NaN and the two infinities.
    arguments: tuple[float | None, ...] = ()

    @property
    def factor(self) -> float | None:
        """What it multiplies by, or None for another kind of change."""
        return self.arguments[0] if self.kind == "scale" else None


ZERO = Change("zero")


def scale(factor: float) -> Change:
    """Returns the change that multiplies by the factor."""
    return Change("scale", (factor,))


class GradientSource(Protocol):
    """One parameter's gradient, from a backward pass until the next."""

    name: str
    # Its parameter's place in the whole model.
    number: int
    # Grows with each change.
    version: int

    @property
    def model_norms(self) -> ModelNorms:
        """Those of the parameter's model."""

    def norm(self, order: float) -> float:
        """Returns a vector norm of the whole gradient."""

    def change(self, change: Change) -> None:
        """Changes this rank's shard in place."""

    def apply_assignment(self) -> None:
        """Applies whatever the script has assigned to the parameter's `grad`."""


@dataclass(eq=False)
class GradientView:
    """A gradient itself, or a copy that the script has computed from one or several.

    A copy holds no values either. It records what has been done to it.
    """

    sources: tuple[GradientSource, ...]
    # For a copy, its sources' versions when it was made. None for the gradient itself.
    versions: tuple[int, ...] | None = None
    # Made to the copy, and not to the gradient unless the copy is assigned to `grad`.
    changes: list[Change] = field(default_factory=list)
    # If set, each element is the absolute value of the changed gradient's, to this power.
    exponent: float | None = None

    # Element-wise operations

    def copy(self) -> "GradientView":
        """Returns a copy, which stays valid until the gradient changes."""
        self._check_is_current()
        return GradientView(
            self.sources,
            versions=_versions_of(self.sources),
            changes=list(self.changes),
            exponent=self.exponent,
        )

    def change(self, change: Change) -> None:
        """Changes the gradient, or this copy, in place."""
        self._check_is_current()
        if self.exponent is not None:
            self.refuse(f"{change.kind} after abs or a power")
        if self.versions is None:
            self.sources[0].change(change)
        else:
            self.changes.append(change)

    def absolute(self) -> "GradientView":
        """Returns a copy with each element's absolute value."""
        copy = self.copy()
        copy.exponent = self.exponent or 1.0
        return copy

    def power(self, exponent: float) -> "GradientView":
        """Returns a copy with each element to that power, if the result has no sign."""
        keeps_sign = self.exponent is None and exponent % 2
        if exponent <= 0 or keeps_sign:
            self.refuse(f"the power {exponent:g}")
        copy = self.copy()
        copy.exponent = (self.exponent or 1.0) * exponent
        return copy

    # Reductions

    def norms(self, order: float) -> list[float]:
        """Returns the norm of each source's part of the view."""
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

    def norm(self, order: float) -> float:
        """Returns the norm of all elements. Several sources stand for the whole model's."""
        norms = self.norms(order)
        if len(norms) == 1:
            return norms[0]
        model_norms = self.sources[0].model_norms
        if model_norms.lacks_parameters:
            numbers = [source.number for source in self.sources]
            norms = model_norms.gather(dict(zip(numbers, norms, strict=True)))
        with np.errstate(over="ignore"):
            return float(np.linalg.norm(norms, order))

    def reduce(self, operation: str, size: int) -> float | None:
        """Returns the sum, mean or max of all `size` elements, or None for any other operation."""
        if operation == "sum":
            return self._unsigned("sum").norm(1.0)
        if operation == "mean" and len(self.sources) == 1:
            return self._unsigned("sum").norm(1.0) / size
        if operation == "max":
            return self._unsigned("max").norm(math.inf)
        return None

    def passes(self, test: Callable[[float], bool]) -> bool:
        """Answers one of `NORM_TESTS`."""
        return test(sum(self.norms(2.0)))

    # Assignments

    def assign(self, value: "GradientView", operation: str) -> None:
        """Sets the gradient's elements, as in `p.grad.data = p.grad.data / 2`."""
        for source in self.sources:
            source.apply_assignment()
        if self.versions is not None:
            self.refuse(operation)
        value.become_gradient(self.sources[0])

    def become_gradient(self, source: GradientSource) -> None:
        """Applies a copy's changes to the source, to whose `grad` the script has assigned it."""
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
        """Raises the error for an operation that would need the gradient's elements."""
        raise TrainingError(
            f"under ShardedOptimizer no rank has the whole gradient of {self.sources[0].name}, and "
            f"its grad does not support {operation}. It supports norms, scaling by a number, "
            "clamping, zeroing and None. For anything else use a plain optimizer, or a hook from "
            "register_hook."
        )

    def _unsigned(self, operation: str) -> "GradientView":
        """Returns the view, if its elements have no sign. Only then can a norm stand in."""
        if self.exponent is None:
            self.refuse(f"{operation} without abs or square")
        return self

    def _check_is_current(self) -> None:
        for source in self.sources:
            source.apply_assignment()
        self._check_versions()

    def _check_versions(self) -> None:
        if self.versions not in (None, _versions_of(self.sources)):
            self.refuse("using a copy after the gradient has changed")


def concatenate(views: Sequence[GradientView]) -> GradientView:
    """Returns a copy of the elements of all the views."""
    copies = [view.copy() for view in views]
    first = copies[0]
    if any(copy.changes != first.changes or copy.exponent != first.exponent for copy in copies):
        first.refuse("concatenating copies that were changed in different ways")
    sources = tuple(source for copy in copies for source in copy.sources)
    return GradientView(
        sources, versions=_versions_of(sources), changes=first.changes, exponent=first.exponent
    )


def power_of(base: float, exponent: float) -> float:
    """Returns the power as a tensor would, which overflows to infinity where Python raises."""
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return math.inf


def _versions_of(sources: Sequence[GradientSource]) -> tuple[int, ...]:
    return tuple(source.version for source in sources)
