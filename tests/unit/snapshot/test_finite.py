"""The search for values that are not finite."""

import ml_dtypes
import numpy as np
import pytest

from elastic.snapshot.client.finite import is_finite


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64]
)
def test_finite_means_what_it_does_to_numpy(dtype):
    most = ml_dtypes.finfo(dtype).max
    array = np.zeros((700, 900), dtype)
    assert is_finite(array[:0]) and is_finite(np.ones((), dtype))
    for value in (most, -most, -0.0, np.inf, -np.inf, np.nan, -np.nan):
        for place in ((0, 0), (-1, -1)):
            array[place] = value
            assert is_finite(array) == is_finite(array.T) == np.isfinite(array).all()
            array[place] = 1
