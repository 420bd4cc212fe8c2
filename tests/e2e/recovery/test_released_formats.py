"""Jobs go on from folders that were written in each released format."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import storage_path
from tests.support.learning import FOLDER, checkpoints, learner, step_in, steps_done

DATA = Path(__file__).parents[2] / "data"
# With 2 steps and seed 0, it wrote `format-2`.
ADAPTED = """
import sys
import peft, torch
import elastic

job, total, seed = elastic.init(), *map(int, sys.argv[1:])
torch.manual_seed(seed)
config = peft.LoraConfig(r=1, target_modules=["0"])
model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(3, 2)), config)
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(trained, 0.1)
for step in job.steps(total, {"model": model, "optimizer": optimizer}):
    loss = model(torch.eye(3)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("loss", loss.item())
"""
MASKED = """
import sys
import torch
import elastic

job = elastic.init()
mask = torch.nn.Parameter(torch.tensor([0.0, -torch.inf]))
for step in job.steps(int(sys.argv[1]), {"model": torch.nn.ParameterList([mask])}):
    pass
"""


def test_format_1_resumes_on_another_number_of_ranks(cluster):
    saved = shutil.copytree(DATA / "format-1", cluster.folder / "saved")

    cluster.run("--nproc-per-node", 3, *FOLDER, *learner(settings="total=6"))

    assert steps_done(cluster) == [4, 5]
    assert "step-000004-gen-1" in checkpoints(saved)
    assert step_in(saved / "step-000006-gen-2") == 6


def test_format_2_resumes_with_its_frozen_weights(cluster):
    shutil.copytree(DATA / "format-2", cluster.folder / "saved")
    script = cluster.write("train.py", ADAPTED)

    env = {"ELASTIC_CHECKPOINT_DIR": "saved"}
    run = cluster.run(script, 4, 9, program=[sys.executable], env=env)

    # The last two of four steps with seed 0.
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]
    assert losses == pytest.approx([0.1162878, 0.1084351], rel=1e-5)


def test_an_infinite_mask_is_allowed_after_a_checkpoint_that_lists_no_exempt_tensors(cluster):
    script = cluster.write("train.py", MASKED)
    alone = {"program": [sys.executable], "env": {"ELASTIC_CHECKPOINT_DIR": "saved"}}
    cluster.run(script, 2, **alone)
    checkpoint = storage_path(str(cluster.folder / "saved" / "step-000002-gen-1"))
    # As in `format-1`.
    saved = index.read_index(checkpoint)
    del saved.job["exempt"]
    (checkpoint / index.NAME).replace_with(saved.to_bytes())

    cluster.run(script, 4, **alone)

    assert "step-000004-gen-2" in checkpoints(cluster.folder / "saved")
