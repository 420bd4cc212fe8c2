"""The logs of a script with an attached Trainer end as they would with no restart."""

import pytest

SCRIPT = """
early = open("early", "w")
print("header", file=early)

import os, signal
import elastic, torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}

class Logs(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.kept = open("kept", "w")
        print("header", file=self.kept)
        with open("closed", "w") as closed:
            print("header", file=closed)

    def on_step_end(self, args, state, control, **_):
        with open("closed", "a") as closed:
            for file in (early, self.kept, closed):
                print(state.global_step, file=file)
        if state.global_step == 6 and not os.path.exists("died"):
            open("died", "x").close()
            os.kill(os.getpid(), signal.SIGKILL)

arguments = transformers.TrainingArguments(
    "out", max_steps=7, per_device_train_batch_size=2, report_to="none", use_cpu=True
)
samples = [{"x": torch.ones(3)}] * 20
trainer = transformers.Trainer(Model(3, 1), arguments, train_dataset=samples, callbacks=[Logs()])
elastic.attach(trainer, global_batch=2)
trainer.train()
"""


@pytest.mark.long
def test_logs_that_are_opened_before_any_import_or_by_a_callback_keep_their_lines(cluster):
    (cluster.folder / "train.py").write_text(SCRIPT)

    node = cluster.run("--max-restarts", 1, "--snapshot-every", 3, "train.py")

    assert "resuming at step 3" in node.stderr
    for name in ("early", "kept", "closed"):
        assert (cluster.folder / name).read_text().split() == ["header", *"1234567"], name
