"""Python numbers from single gradients, on a rank that has only some of the model's parameters.

In `sum(p.grad.norm().item() ** 2 for p in model.parameters())` the last addition on each rank
brings in the other ranks' terms, so that the total is the whole model's.
"""

from collections.abc import Mapping
from typing import Any

from elastic.runtime.grad.model_norms import ModelNorms


class GradientNumber(float):
    """One gradient's number, or a sum of several."""

    model_norms: ModelNorms
    # By the parameter's number.
    terms: Mapping[int, float]
    # The keys from `ModelNorms.note_reading`, of the calls of `item` that it comes from.
    readings: tuple[object, ...]

    def __new__(
        cls,
        value: float,
        model_norms: ModelNorms,
        terms: Mapping[int, float],
        readings: tuple[object, ...] = (),
    ) -> "GradientNumber":
        made = super().__new__(cls, value)
        made.model_norms = model_norms
        made.terms = terms
        made.readings = readings
        return made

    @classmethod
    def read(cls, value: float, model_norms: ModelNorms, number: int) -> "GradientNumber":
        """For `item`. Functions such as `math.hypot` use a float without calling its methods."""
        return cls(value, model_norms, {number: value}, (model_norms.note_reading([number]),))

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)

    def __add__(self, other: Any) -> Any:
        total = super().__add__(other)
        if isinstance(other, GradientNumber) and not self.terms.keys() & other.terms.keys():
            terms = {**self.terms, **other.terms}
        elif isinstance(other, int | float) and other == 0:
            terms = dict(self.terms)
        else:
            return total
        readings = self.readings + getattr(other, "readings", ())
        if not self.model_norms.covers_this_rank(terms):
            return GradientNumber(total, self.model_norms, terms, readings)
        whole = sum(self.model_norms.gather(terms))
        self.model_norms.note_total(whole, readings)
        return whole

    __radd__ = __add__

    def __pow__(self, exponent: Any, modulus: None = None) -> Any:
        return self._of_same_gradient(super().__pow__(exponent))

    def __mul__(self, other: Any) -> Any:
        return self._of_same_gradient(super().__mul__(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._of_same_gradient(super().__truediv__(other))

    def _of_same_gradient(self, value: Any) -> Any:
        if not isinstance(value, float) or len(self.terms) > 1:
            return value
        terms = dict.fromkeys(self.terms, value)
        return GradientNumber(value, self.model_norms, terms, self.readings)
