"""Which loops over `step.batches` carry something from one micro-batch's loss to the next."""

import runpy

import pytest

from elastic import TrainingError
from elastic.runtime.loop.analysis.criterion_state import CriterionWatch

PRELUDE = """
import numpy as np
from unittest.mock import Mock

criterion = Mock()
queue, bank, most, total, extra = np.zeros(4), [], 0, 0, 0
for x in batches():
"""


def run_loop(body, folder):
    def batches():
        watch = CriterionWatch(is_first_step=True)
        for number in (3, 1, 2):
            yield number
            watch.check()

    script = folder / "train.py"
    script.write_text(PRELUDE + "".join(f" {line}\n" for line in body))
    runpy.run_path(str(script), {"batches": batches})


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (["criterion(x, queue).backward()", "queue[x] = x"], "queue"),
        (["criterion(x, bank).backward()", "bank.append(x)"], "bank"),
        (["most = max(most, x)", "criterion(x / most).backward()"], "most"),
        (["if x > most: most = x", "criterion(x / most).backward()"], "most"),
        (["loss = criterion(x, extra)", "extra = x", "loss.backward()"], "extra"),
    ],
)
def test_state_that_the_next_loss_reads_is_refused(tmp_path, body, name):
    with pytest.raises(TrainingError, match=f"changes {name},"):
        run_loop(body, tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        ["total += x", "bank.append(x)", "criterion(x).backward()"],
        ["total += 1", "if total < 9: criterion(x).backward()"],
        ["if x: extra = x", "criterion(x, extra).backward()"],
        ["queue[:] = x", "criterion(queue).backward()"],
        ["bank.append(x)", "criterion(bank).backward()", "bank.clear()"],
        ["queue = queue.astype('float32')", "criterion(x, queue).backward()"],
    ],
)
def test_metrics_and_scratch_space_are_accepted(tmp_path, body):
    run_loop(body, tmp_path)
