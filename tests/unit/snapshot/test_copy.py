"""The compiled copy, and what stands in for it."""

import platform
import random

import ml_dtypes
import numpy as np
import pytest

from elastic.dtypes import BY_NAME
from elastic.snapshot.client import copy as streaming_copy


def seen_finite(array, copy=streaming_copy.copy):
    target = np.empty(array.nbytes + 16, np.uint8)
    address = target.ctypes.data + -target.ctypes.data % 16
    return copy(address, array.ctypes.data, array.nbytes, BY_NAME[array.dtype.name])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel is for x86-64")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_finite_means_what_it_does_to_numpy(dtype):
    rng = random.Random(0)
    most = ml_dtypes.finfo(dtype).max
    answers = set()
    for length in range(1, 40):
        array = np.ones(length, dtype)
        for place in range(length):
            bits = np.frombuffer(rng.randbytes(array.itemsize), dtype)[0]
            for array[place] in (most, -most, -0.0, np.inf, -np.inf, np.nan, -np.nan, bits, 1):
                answers.add(answer := seen_finite(array))
                with np.errstate(invalid="ignore"):
                    assert answer == np.isfinite(array).all()
    assert answers == {True, False}


def test_it_vouches_for_nothing_that_it_has_not_looked_at():
    without_kernel = streaming_copy.load(streaming_copy.LIBRARY.with_name("missing.so"))

    assert not seen_finite(np.ones(64, np.float32), without_kernel)
    assert not seen_finite(np.full(64, np.nan, np.complex64))


@pytest.mark.parametrize("name", [streaming_copy.LIBRARY.name, "missing.so"])
def test_it_copies_its_bytes_and_no_others_at_any_alignment(name):
    copy = streaming_copy.load(streaming_copy.LIBRARY.with_name(name))
    rng = random.Random(0)
    source = np.frombuffer(rng.randbytes(5000), np.uint8)
    for size in [*range(200), 4096, 4097]:
        for into in (0, 16, rng.randrange(64)):
            out_of = rng.randrange(64)
            target = np.zeros_like(source)
            expected = np.zeros_like(source)
            expected[into:][:size] = source[out_of:][:size]

            copy(target.ctypes.data + into, source.ctypes.data + out_of, size, BY_NAME["uint8"])

            assert np.array_equal(target, expected)
