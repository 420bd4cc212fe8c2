"""Lightning's `ckpt_path="last"` resumes its own run with no `dirpath`, and no other."""

import re

import pytest

pytestmark = pytest.mark.long

SCRIPT = """
    import importlib, os, sys
    from pathlib import Path
    import torch

    package, *options = sys.argv[1:]
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            if (fold, self.current_epoch) == (1, 2) and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), 9)
            print(f"trains {fold}/{self.current_epoch}", flush=True)
            return self.layer(batch).square().mean()

        def validation_step(self, batch, index):
            pass

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def train():
        saver = lightning.callbacks.ModelCheckpoint(save_last="no-last" not in options)
        logger = lightning.loggers.CSVLogger("logs")
        trainer = lightning.Trainer(
            max_epochs=3, callbacks=[saver], logger=logger, enable_progress_bar=False
        )
        loader = torch.utils.data.DataLoader(torch.ones(1, 4))
        if fold == 0:
            trainer.validate(Model(), loader)
        trainer.fit(Model(), loader, ckpt_path="last")

    for fold in range(2):
        if "skips" in options and fold == 0 and Path("killed").exists():
            continue
        for _ in [None] * (2 if "twice" in options else 1):
            train()
"""
EVERY_EPOCH = ["0/0", "0/1", "0/2", "1/0", "1/1", "1/2"]


def run(cluster, *arguments, flags=(), code=0):
    script = cluster.write("train.py", SCRIPT)
    return cluster.run("--standalone", *flags, script, *arguments, code=code)


def epochs_of(*nodes):
    return re.findall(r"trains (\S+)", "".join(node.stdout for node in nodes))


def test_a_restart_goes_on_and_a_new_launch_begins_anew(cluster):
    for _ in range(2):
        node = run(cluster, "lightning.pytorch", flags=["--max-restarts", 1, "--rdzv-id", "same"])

        assert epochs_of(node) == EVERY_EPOCH


def test_a_requeued_job_that_skips_a_finished_fit_resumes_the_right_one(cluster):
    flags = ["--checkpoint-dir", "saved"]
    first = run(cluster, "pytorch_lightning", "skips", flags=flags, code=1)

    second = run(cluster, "pytorch_lightning", "skips", flags=flags)

    assert epochs_of(first, second) == EVERY_EPOCH


@pytest.mark.parametrize(("option", "fix"), [("no-last", "save_last=True"), ("twice", "dirpath")])
def test_what_could_not_resume_is_refused(cluster, option, fix):
    node = run(cluster, "lightning.pytorch", option, code=1)

    assert re.search(f"TrainingError: .*{fix}", node.output)
