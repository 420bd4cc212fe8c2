"""Which loops over `step.batches` carry something from one micro-batch's loss to the next."""

import contextlib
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


def run_loop(body, folder, **variables):
    def batches():
        watch = CriterionWatch(is_first_step=True)
        for number in (3, 1, 2):
            yield number
            watch.check()

    script = folder / "train.py"
    script.write_text(PRELUDE + "".join(f" {line}\n" for line in body))
    runpy.run_path(str(script), {"batches": batches, **variables})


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


LIBRARY = """
import torch

class Centred(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, x):
        loss = torch.ones((), requires_grad=True) * (x - self.centre)
        if self.training:
            self.update(x)
        return loss

    def update(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x
"""


@pytest.mark.parametrize("is_training", [True, False])
def test_a_librarys_criterion_is_read_too(tmp_path, is_training):
    library = tmp_path / "site-packages" / "losses.py"
    library.parent.mkdir()
    library.write_text(LIBRARY)
    centred = runpy.run_path(str(library))["Centred"]().train(is_training)
    refusal = pytest.raises(TrainingError, match=r"changes Centred\.centre,")

    with refusal if is_training else contextlib.nullcontext():
        run_loop(["centred(x).backward()"], tmp_path, centred=centred)
