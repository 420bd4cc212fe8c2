"""Skipped batches, the flags that steer, and the search for what is not finite."""

import random

import ml_dtypes
import numpy as np
import pytest

from elastic import TrainingError
from elastic.snapshot import skips
from elastic.snapshot.client.finite import is_finite
from elastic.snapshot.config import read_recovery_config


@pytest.mark.parametrize("seed", range(30))
def test_steps_take_the_batches_that_are_left_in_order_however_often_the_job_resumes(seed):
    rng = random.Random(seed)
    before = ()
    trained = []
    for _ in range(6):
        starts = [rng.randrange(80) for _ in range(rng.randrange(3))]
        given = skips.merge((start, start + rng.randrange(1, 6)) for start in starts)
        named = {batch for start, stop in given for batch in range(start, stop)}
        now, late = skips.resume(before, len(trained), given)
        expected = [b for b in range(max(trained, default=-1) + 1, 200) if b not in named]
        too_late = {batch for start, stop in late for batch in range(start, stop)}
        assert named & set(trained) <= too_late <= named
        assert bool(late) == bool(named & set(trained))

        trained += expected[: rng.randrange(12)]

        assert [skips.batch_of(index, now) for index in range(len(trained))] == trained
        before = skips.passed(now, len(trained))
        assert [skips.batch_of(index, before) for index in range(len(trained))] == trained


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        *(("skip_batches", text, "ranges such as") for text in ("5", "9:3", "1:2,", "-1:4", "٣:٤")),
        ("resume_from", "100", "needs --checkpoint-dir"),
        ("checkpoint_milestones", "0", "whole number"),
        ("checkpoint_milestones", "5", "needs --checkpoint-dir"),
        ("non_finite", "ignore", "stop or keep"),
    ],
)
def test_a_bad_flag_is_named(flag, text, message):
    with pytest.raises(TrainingError, match=f"--{flag.replace('_', '-')} .*{message}"):
        read_recovery_config({}, {flag: text})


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
