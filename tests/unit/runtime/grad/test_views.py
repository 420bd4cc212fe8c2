"""A `GradientView` gives what the same lines would give on the whole gradient, or refuses."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from elastic.errors import TrainingError
from elastic.runtime.grad import views
from elastic.runtime.grad.views import NORM_TESTS, Change, GradientView


class ArraySource:
    """A gradient that one process has whole."""

    name = "weight"
    model_norms = SimpleNamespace(lacks_parameters=False)

    def __init__(self, *values, number=0):
        self.values = np.array(values, dtype=float)
        self.number = number
        self.version = 0

    def norm(self, order):
        return float(np.linalg.norm(self.values, order))

    def change(self, change):
        self.version += 1
        if change.kind == "clamp":
            self.values = self.values.clip(*change.arguments)
        else:
            self.values = self.values * (change.factor or 0.0)

    def apply_assignment(self):
        pass


def view_of(source):
    return GradientView((source,))


def test_sums_means_and_maxima_come_from_norms():
    gradient = view_of(ArraySource(3, -4))

    assert gradient.norm(2) == 5
    assert gradient.power(2).reduce("sum", size=2) == pytest.approx(25)
    assert gradient.absolute().reduce("mean", size=2) == 3.5
    assert gradient.absolute().reduce("max", size=2) == 4
    assert gradient.absolute().reduce("min", size=2) is None


def test_concatenated_gradients_reduce_as_one():
    both = views.concatenate([view_of(ArraySource(3, -4)), view_of(ArraySource(-12, number=1))])

    assert both.norm(2) == 13
    assert both.absolute().reduce("sum", size=3) == 19
    assert both.absolute().reduce("max", size=3) == 12


def test_a_stage_brings_in_the_other_stages_norms():
    other_stages_norm = 12.0
    sources = [ArraySource(3), ArraySource(4, number=1)]
    sources[0].model_norms = SimpleNamespace(
        lacks_parameters=True, gather=lambda local: [*local.values(), other_stages_norm]
    )

    assert views.concatenate([view_of(source) for source in sources]).norm(2) == 13


def test_a_copy_changes_the_gradient_only_once_it_is_assigned():
    source = ArraySource(3, -4)
    gradient = view_of(source)
    copy = gradient.copy()

    copy.change(views.scale(0.5))
    assert (gradient.norm(2), copy.norm(2)) == (5, 2.5)

    gradient.assign(copy, operation="copy_")
    assert source.values.tolist() == [1.5, -2]


def test_a_copy_is_refused_after_the_gradient_has_changed():
    gradient = view_of(ArraySource(3, -4))
    copy = gradient.copy()

    gradient.change(Change("clamp", (-1.0, 1.0)))

    with pytest.raises(TrainingError, match="after the gradient has changed"):
        copy.norm(2)


def test_what_depends_on_the_signs_is_refused():
    gradient = view_of(ArraySource(3, -4))

    with pytest.raises(TrainingError, match="sum without abs or square"):
        gradient.reduce("sum", size=2)
    with pytest.raises(TrainingError, match="the power 3"):
        gradient.power(3)


@pytest.mark.parametrize(("value", "is_finite"), [(1, True), (math.inf, False), (math.nan, False)])
def test_the_norm_tells_whether_all_elements_are_finite(value, is_finite):
    gradient = view_of(ArraySource(3, value))

    assert gradient.passes(NORM_TESTS["isfinite", "all"]) is is_finite
