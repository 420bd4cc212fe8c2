"""The order of a pipeline's passes, for every small number of stages and micro-batches."""

import itertools

import pytest

from elastic.runtime.parallel.pipeline import one_forward_one_backward


@pytest.mark.parametrize(
    "stages, micro_batches", list(itertools.product(range(2, 7), range(1, 10)))
)
def test_every_pass_runs_once_with_no_deadlock_and_few_activations(stages, micro_batches):
    schedules = [one_forward_one_backward(stage, stages, micro_batches) for stage in range(stages)]
    left = [[item for item in own if item[0] in ("forward", "backward")] for own in schedules]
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


@pytest.mark.parametrize("stages", range(2, 7))
def test_no_stages_deadlock_if_each_transfer_waits_for_both_ends(stages):
    def transfers(stage, micro_batches):
        for action, number in one_forward_one_backward(stage, stages, micro_batches):
            earlier = stage - 1 if action in ("forward", "backward") else stage
            is_gradient = action in ("backward", "receive gradients")
            if 0 <= earlier < stages - 1:
                yield earlier, is_gradient, number

    for micro_batches in range(1, 10):
        left = [list(transfers(stage, micro_batches)) for stage in range(stages)]
        while any(left):
            pairs = [(a, b) for a, b in itertools.pairwise(left) if a and b and a[0] == b[0]]
            assert pairs, f"the stages wait for each other before {left}"
            for own in pairs[0]:
                del own[0]
