"""Which batch each step takes, when some are skipped."""

import random

import pytest

from elastic.snapshot import skips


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
