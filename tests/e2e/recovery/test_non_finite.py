"""A state that has gone to NaN never takes the place of the last good one."""

import re
import sys

import numpy as np
import pytest

import elastic
from tests.support.learning import EVERY_STEP, FOLDER, checkpoints

SCRIPT = """
import sys
import torch
import elastic

job, width = elastic.init(), int(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 1))
if width > 8:
    # Which no copy looks at on the way.
    model[0].weight.data = model[0].weight.data.T.contiguous().T
model.register_buffer("mask", torch.full((3,), -torch.inf))
model = elastic.parallelize(model, job.mesh)
# A ShardedOptimizer would skip the step.
optimizer = torch.optim.AdamW(model.parameters())
samples = torch.arange(64.0).view(16, 4).sin()
samples[11, 0] = torch.nan
data = {"dataset": samples, "global_batch": 2, "micro_batch": 1, "shuffle": False}
for step in job.steps(7, {"model": model, "optimizer": optimizer}, **data):
    step.forward_backward(model, lambda output, _: output.square().mean())
    optimizer.step()
    optimizer.zero_grad()
print("finished")
"""
ALWAYS = {"ELASTIC_CHECKPOINT_DIR": "saved", "ELASTIC_CHECKPOINT_EVERY": "1"}
ALWAYS |= {"ELASTIC_CHECKPOINT_KEEP": "1"}


def newest(cluster):
    """Its step, and whether its weights are finite."""
    path = elastic.checkpoint.latest(cluster.folder / "saved")
    weights = elastic.checkpoint.load(path)["model"]
    assert np.isinf(np.asarray(weights.pop("mask"))).all()
    is_finite = all(np.isfinite(np.asarray(weight)).all() for weight in weights.values())
    return int(re.search(r"step-(\d+)", str(path))[1]), is_finite


# The wide one is checked while the training goes on.
@pytest.mark.parametrize("width", [8, 300_000])
@pytest.mark.long_except("300000")
def test_the_job_ends_with_the_last_good_state_and_the_advice_works(cluster, width):
    command = ("--nproc-per-node", 2, *FOLDER, *EVERY_STEP)
    script = cluster.write("train.py", SCRIPT), width

    failed = cluster.run(*command, "--max-restarts", 3, *script, code=1)

    assert "have NaN or inf after 6 steps" in failed.stderr and "Traceback" not in failed.stderr
    assert "generation 2" not in failed.stderr and "finished" not in failed.stdout
    assert newest(cluster) == (5, True)

    advice = re.search(r"--skip-batches \d+:\d+", failed.stderr)[0]
    assert advice == "--skip-batches 5:6"
    cluster.run(*command, *advice.split(), *script)
    assert newest(cluster) == (7, True)


def test_workers_that_write_their_own_checkpoints_refuse_it_too(cluster):
    script = cluster.write("train.py", SCRIPT), 8

    failed = cluster.run(*script, program=[sys.executable], env=ALWAYS, code=1)

    assert "The last good one is of step 5" in failed.stderr and "Traceback" not in failed.stderr
    assert checkpoints(cluster.folder / "saved") == ["step-000005-gen-1"]
    assert newest(cluster) == (5, True)


@pytest.mark.long
def test_it_is_kept_if_the_user_says_so(cluster):
    cluster.run(*FOLDER, "--non-finite", "keep", cluster.write("train.py", SCRIPT), 8)

    assert newest(cluster) == (7, False)
