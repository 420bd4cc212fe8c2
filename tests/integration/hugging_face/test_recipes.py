"""The manual's recipes, as they stand in its page, end with the same weights after a kill."""

import textwrap

import pytest

from tests.docs.pages import find_block
from tests.integration.hugging_face.outcomes import HERE, assert_same_weights, outcome

pytestmark = pytest.mark.long

START = """
    import json, os, signal, sys
    from pathlib import Path
    import torch

    name, *options = sys.argv[1:]
    os.makedirs(name, exist_ok=True)
    os.chdir(name)
    generation, rank = int(os.environ["ELASTIC_GENERATION"]), int(os.environ["RANK"])
    torch.manual_seed(0)
    dataset, epochs, calls = list(torch.randn(16, 4)), 3, 0

    def kill_at(call):
        global calls
        calls += 1
        if (name, generation, rank, calls) == ("killed", 1, 0, call):
            os.kill(os.getpid(), signal.SIGKILL)
"""
END = """
    weights = {key: value.tolist() for key, value in model.named_parameters()}
    Path(f"../{name}-{rank}.json").write_text(json.dumps({"weights": weights, "calls": calls}))
"""
TRAINER = """
    from transformers import Trainer
    from tuning import llama, trainer_of

    class Dying(Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            kill_at(2)
            super()._save_optimizer_and_scheduler(output_dir)

    model = llama()
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    trainer = trainer_of(model, "out", attach=False, kind=Dying, samples=64, **saving)
"""
ACCELERATE = """
    from accelerate import Accelerator, DataLoaderConfiguration

    os.environ["ACCELERATE_USE_CPU"] = "true"
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(dataset, batch_size=2, shuffle=True)

    def train_one_epoch():
        for batch in loader:
            kill_at(7)
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
"""
LIGHTNING = """
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, _):
            kill_at(7)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1)

    model, loader = Model(), torch.utils.data.DataLoader(dataset, batch_size=2)
"""
IN_STEPS = """
    from accelerate import Accelerator
    import elastic

    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=3 if "accumulation" in options else 1,
        mixed_precision="bf16" if "bfloat16" in options else "no",
    )
    if "scaler" in options:
        # As on a GPU with float16, where Accelerate makes it.
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    job, total = elastic.init(), 9
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    if "sharded" in options:
        model = accelerator.prepare(model)
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def loss_fn(output, batch):
        kill_at(11)
        return output.float().square().mean()
"""


@pytest.mark.parametrize(
    ("phrase", "prelude", "options"),
    [
        pytest.param("resume_from_checkpoint", TRAINER, (), id="trainer"),
        pytest.param("save_state", ACCELERATE, (), id="accelerate"),
        pytest.param("lightning.", LIGHTNING, (), id="lightning"),
        pytest.param("accelerator.scaler", IN_STEPS, ("accumulation", "scaler"), id="in-steps"),
        pytest.param("accelerator.scaler", IN_STEPS, ("sharded", "bfloat16"), id="sharded"),
    ],
)
def test_it_resumes_and_ends_as_if_undisturbed(cluster, phrase, prelude, options):
    recipe = find_block("hugging-face.md", phrase).text
    script = cluster.write("train.py", "".join(map(textwrap.dedent, (START, prelude, recipe, END))))
    flags = ["--nproc-per-node", 2, "--max-restarts", 1, "--snapshot-every", 1]
    if "sharded" in options:
        flags += ["--mesh", "sharding=2"]
    env = HERE | {"ACCELERATE_TORCH_DEVICE": "cpu"}

    for name in ("undisturbed", "killed"):
        cluster.run(*flags, script, name, *options, env=env)

    killed = outcome(cluster, "killed")
    undisturbed = outcome(cluster, "undisturbed")
    assert_same_weights(killed, undisturbed)
    # A run that starts again at step 0 would have those weights too.
    assert 0 < killed["calls"] < undisturbed["calls"]
