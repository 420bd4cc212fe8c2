"""The compiled copy, and what stands in for it."""

import ctypes
import platform
import random

import numpy as np
import pytest

from elastic.checkpoint import streaming_copy


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel is for x86-64")
def test_the_install_has_compiled_it():
    assert streaming_copy.copy is not ctypes.memmove


@pytest.mark.parametrize("name", [streaming_copy.LIBRARY.name, "missing.so"])
def test_it_copies_its_bytes_and_no_others_at_any_alignment(name):
    copy, rng = streaming_copy.load(streaming_copy.LIBRARY.with_name(name)), random.Random(0)
    source = np.frombuffer(rng.randbytes(5000), np.uint8)
    for size in [*range(200), 4096, 4097]:
        into, out_of = rng.randrange(64), rng.randrange(64)
        target, expected = np.zeros_like(source), np.zeros_like(source)
        expected[into:][:size] = source[out_of:][:size]

        copy(target.ctypes.data + into, source.ctypes.data + out_of, size)

        assert np.array_equal(target, expected)
