"""The order of a pipeline's passes, for every small number of stages and micro-batches."""

import itertools

import pytest

from elastic.runtime.parallel.pipeline import one_forward_one_backward


@pytest.mark.parametrize(
    "stages, micro_batches", list(itertools.product(range(2, 7), range(1, 10)))
)
def test_every_pass_runs_once_with_no_deadlock_and_few_activations(stages, micro_batches):
    left = [list(one_forward_one_backward(stage, stages, micro_batches)) for stage in range(stages)]
    done = set()

    def is_ready(stage, direction, number):
        if direction == "forward":
            return stage == 0 or (stage - 1, "forward", number) in done
        has_gradient = stage == stages - 1 or (stage + 1, "backward", number) in done
        return has_gradient and (stage, "forward", number) in done

    ticks = 0
    while any(left):
        ready = [stage for stage, own in enumerate(left) if own and is_ready(stage, *own[0])]
        assert ready, f"the stages wait for each other before {left}"
        for stage in ready:
            done.add((stage, *left[stage].pop(0)))
            held = sum(1 if way == "forward" else -1 for at, way, _ in done if at == stage)
            assert held <= stages - stage
        ticks += 1

    assert len(done) == 2 * stages * micro_batches
    # No schedule with whole passes takes fewer.
    assert ticks == 2 * (micro_batches + stages - 1)
