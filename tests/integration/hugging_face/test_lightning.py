"""Lightning's `ckpt_path="last"` resumes its own run wherever that has saved, and no other."""

import re
import sys

import pytest

from tests.support.daemon import Daemon, wait_for_state

pytestmark = pytest.mark.long

SCRIPT = """
    import importlib, os, sys, time
    from pathlib import Path
    import torch

    package, *options = sys.argv[1:]
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            if self.global_rank:
                return self.layer(batch).square().mean()
            if (fold, self.current_epoch) == (1, 2) and not Path("killed").exists():
                Path("killed").touch()
                if "waits" in options:
                    print("waiting", flush=True)
                    time.sleep(600)
                os.kill(os.getpid(), 9)
            print(f"trains {fold}/{self.current_epoch}", flush=True)
            return self.layer(batch).square().mean()

        def validation_step(self, batch, index):
            pass

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def train():
        root = f"logs/{time.time_ns()}" if "timed" in options else "logs"
        root += os.environ["ELASTIC_GENERATION"] * ("renamed" in options)
        root += os.urandom(8).hex().translate(dict.fromkeys(b"0123456789", "x")) * ("random" in options)
        if "first-is-fixed" in options and fold == 0:
            root = "fixed"
        folder = f"{root}/{fold}" if "dirpath" in options else None
        saver = lightning.callbacks.ModelCheckpoint(folder, save_last="no-last" not in options)
        if "best" in options:
            saver = lightning.callbacks.ModelCheckpoint(monitor="step", mode="min", save_last=True)
        logger = lightning.loggers.CSVLogger(root)
        trainer = lightning.Trainer(
            max_epochs=3, callbacks=[saver], logger=logger, enable_progress_bar=False,
            devices=int(os.environ["WORLD_SIZE"]),
        )
        loader = torch.utils.data.DataLoader(torch.ones(1, 4))
        if fold == 0:
            trainer.validate(Model(), loader)
        trainer.fit(Model(), loader, ckpt_path="last")
        print("best:", Path(saver.best_model_path).name)
        if folder and trainer.is_global_zero:
            assert Path(folder, "last.ckpt").exists()

    if "while" in options:
        fold = int(Path("killed").exists())
        while fold < 2:
            train()
            fold += 1
        sys.exit()
    for fold in range(2):
        if "skips" in options and fold == 0 and Path("killed").exists():
            continue
        train()
"""  # noqa: E501
UNTOUCHED = """
    import sys
    from lightning.pytorch import Trainer

    before = dict(vars(Trainer)), set(sys.modules)
    if "other-release" in sys.argv:
        from lightning.pytorch.trainer.connectors import checkpoint_connector

        del checkpoint_connector._CheckpointConnector
    Trainer(logger=False, enable_checkpointing=False)
    assert dict(vars(Trainer)) == before[0]
    print(sorted(name for name in sys.modules.keys() - before[1] if name.startswith("elastic")))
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


def test_a_restart_keeps_the_best_checkpoint_in_a_relative_folder(cluster):
    node = run(cluster, "lightning.pytorch", "best", flags=["--max-restarts", 1])

    assert re.findall(r"best: (\S+)", node.stdout)[-1] == "epoch=0-step=1.ckpt"


def test_a_requeued_job_that_skips_a_finished_fit_resumes_the_right_one(cluster):
    flags = ["--checkpoint-dir", "saved"]
    first = run(cluster, "pytorch_lightning", "skips", flags=flags, code=1)

    second = run(cluster, "pytorch_lightning", "skips", flags=flags)

    assert epochs_of(first, second) == EVERY_EPOCH


@pytest.mark.parametrize(
    ("workers", "options"), [(2, ["timed", "dirpath"]), (1, ["timed", "no-last"])]
)
def test_a_restart_finds_what_lightning_does_not(cluster, workers, options):
    flags = ["--max-restarts", 1, "--nproc-per-node", workers]

    node = run(cluster, "lightning.pytorch", *options, flags=flags)

    assert epochs_of(node) == EVERY_EPOCH


def test_fits_that_cannot_be_told_apart_resume_only_by_their_own_folders(cluster):
    flags = ["--max-restarts", 1]
    resumed = run(cluster, "lightning.pytorch", "while", "dirpath", flags=flags)
    (cluster.folder / "killed").unlink()

    refused = run(cluster, "lightning.pytorch", "while", flags=flags, code=1)

    assert epochs_of(resumed) == EVERY_EPOCH
    assert epochs_of(refused) == EVERY_EPOCH[:-1]
    assert re.search("TrainingError: .*its own dirpath", refused.output)


def test_a_folder_that_the_script_has_renamed_is_not_taken_for_the_same_fits(cluster):
    flags = ["--max-restarts", 1]

    node = run(cluster, "lightning.pytorch", "renamed", "dirpath", "skips", flags=flags, code=1)

    assert re.search("TrainingError: .*its own dirpath", node.output)


@pytest.mark.parametrize("root", ["timed", "random", "random first-is-fixed"])
def test_a_spare_that_replaces_the_only_node_resumes_or_is_refused(cluster, root):
    script = (cluster.write("train.py", SCRIPT), "lightning.pytorch", *root.split(), "waits")
    daemon = Daemon(cluster)
    first = daemon.add_node("job", "1:2", "--max-restarts", 1, script=script)
    first.wait_for("waiting")
    daemon.operate("resize", "job", "1")
    spare = daemon.add_node("job", "1:2", "--max-restarts", 1, script=script)
    wait_for_state(spare, "spare")

    first.kill()

    if root == "timed":
        assert spare.wait() == 0
        assert epochs_of(first, spare) == EVERY_EPOCH
    else:
        assert spare.wait() == 1
        assert "every node of this job has been replaced" in spare.output
        assert not epochs_of(spare)


def test_a_job_whose_nodes_have_all_gone_and_come_resumes(cluster):
    script = (cluster.write("train.py", SCRIPT), "lightning.pytorch", "timed", "waits", "skips")
    daemon = Daemon(cluster)
    first = daemon.add_node("job", "1:2", script=script)
    first.wait_for("waiting")
    first.kill()
    first.wait()

    second = daemon.add_node("job", "1:2", script=script)

    assert second.wait() == 0
    assert epochs_of(first, second) == EVERY_EPOCH


def test_a_requeued_job_finds_a_folder_that_is_named_by_the_time(cluster):
    flags = ["--checkpoint-dir", "saved"]
    first = run(cluster, "lightning.pytorch", "timed", flags=flags, code=1)

    second = run(cluster, "lightning.pytorch", "timed", flags=flags)

    assert epochs_of(first, second) == EVERY_EPOCH


def test_lightning_is_left_alone_outside_a_worker_and_in_a_release_that_differs(cluster):
    script = cluster.write("train.py", UNTOUCHED)

    plain = cluster.run(script, program=[sys.executable])
    cluster.run(script, "other-release")

    assert plain.stdout == "[]\n"
